"""Time whole processes that open a 70B ZeRO-3 checkpoint, whose tensor bytes are holes in sparse files."""

import sys
import tempfile
from pathlib import Path

from harness import arguments, machine, race, show, synthetic_zero

OPEN = "import sys, ckptlab; ck = ckptlab.open(sys.argv[1]); ck.ranks; ck.tensors"
PEER = (
    "import sys; from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read;"
    "read(sys.argv[1], lazy_mode=True)"
)


def main() -> None:
    args = arguments(__doc__).parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        hollow = ("--stage", 3, "--size", "70b", "--hollow")
        small, large = (synthetic_zero(Path(scratch, str(dp)), "--dp", dp, *hollow) for dp in (128, 1024))
        contenders = {
            "imports alone": ([sys.executable, "-c", "import ckptlab.api.checkpoint, pandas"], None),
            "128 ranks": ([sys.executable, "-c", OPEN, small], None),
            "1,024 ranks": ([sys.executable, "-c", OPEN, large], None),
            "DeepSpeed, lazy, 128 ranks": ([args.peer_python, "-c", PEER, small], None),
        }
        show("Opening, with ranks and tensors", race(contenders, args.rounds), ours="128 ranks")


if __name__ == "__main__":
    main()
