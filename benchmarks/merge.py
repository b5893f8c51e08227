"""Race `ckptlab merge` against DeepSpeed's zero_to_fp32, with `cp` of the output as the limit. Nobody syncs."""

import tempfile
from pathlib import Path

from harness import CKPTLAB, arguments, machine, race, require_same_tensors, show, synthetic_zero


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", default="300m")
    args = parser.parse_args()
    print(machine())
    for stage in (2, 3):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            source, ours, theirs, copy = (Path(scratch, name) for name in ("source", "ours", "theirs", "copy"))
            synthetic_zero(source, "--stage", stage, "--size", args.size)
            peer = [args.peer_python, "-m", "deepspeed.utils.zero_to_fp32", "--safe_serialization", source, theirs]
            contenders = {
                "ckptlab": ([*CKPTLAB, "merge", source, ours, "--no-sync"], ours),
                "zero_to_fp32": (peer, theirs),
                "cp of the output": (["cp", "-r", "--reflink=never", ours, copy], copy),
            }
            show(f"ZeRO-{stage}, {args.size} parameters, 4 ranks", race(contenders, args.rounds))
            require_same_tensors(ours, theirs)


if __name__ == "__main__":
    main()
