"""Race `stats` and `diff` against one single-threaded pass of zlib.crc32 over the checkpoint's files.

Subtract the start-up row from `stats` and from the diff that finds changes. The equal diff does not import torch.
"""

import sys
import tempfile
from pathlib import Path

from harness import arguments, machine, race, show, synthetic_zero

CRC = """
import pathlib, sys, zlib
buffer = memoryview(bytearray(2**20))
for path in filter(pathlib.Path.is_file, pathlib.Path(sys.argv[1]).rglob("*")):
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            zlib.crc32(buffer[:count])
"""
CALLS = {
    "start-up": "import pandas, torch",
    "stats": "ck.stats(progress=False)",
    "stats by rank": "ck.stats(by='rank', progress=False)",
    "diff, equal": "assert set(ckptlab.diff(ck, sys.argv[1], progress=False).kind) == {'equal'}",
    "diff, all different": "assert 'equal' not in set(ckptlab.diff(ck, ck.state_dict('exp_avg'), progress=False).kind)",
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", default="300m")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source = synthetic_zero(Path(scratch, "source"), "--stage", 3, "--size", args.size)
        opening = "import ckptlab, sys; ck = ckptlab.open(sys.argv[1]); "
        programs = {"crc32": CRC} | {name: opening + call for name, call in CALLS.items()}
        contenders = {name: ([sys.executable, "-c", program, source], None) for name, program in programs.items()}
        show(f"ZeRO-3, {args.size} parameters, 4 ranks", race(contenders, args.rounds), ours="crc32")


if __name__ == "__main__":
    main()
