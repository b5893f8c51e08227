"""Race a deep check against one thread's zlib.crc32 of the same files, and time the header check of a hollow 70B."""

import sys
import tempfile
from pathlib import Path

from harness import CKPTLAB, arguments, machine, race, show, synthetic_zero

CRC = """
import pathlib, sys, zlib
buffer = memoryview(bytearray(2**20))
for path in pathlib.Path(sys.argv[1]).rglob("*.pt"):
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            zlib.crc32(buffer[:count])
"""


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", default="300m")
    parser.add_argument("--hollow-size", default="70b")
    parser.add_argument("--hollow-ranks", type=int, default=1024)
    args = parser.parse_args()
    print(machine())
    for stage in (2, 3):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            source = synthetic_zero(Path(scratch, "source"), "--stage", stage, "--size", args.size)
            contenders = {
                "ckptlab": ([*CKPTLAB, "check", source, "--deep"], None),
                "its start-up": ([sys.executable, "-c", "import ckptlab.cli.arguments, pandas"], None),
                "crc32": ([sys.executable, "-c", CRC, source], None),
                "crc32's start-up": ([sys.executable, "-c", "import pathlib, zlib"], None),
            }
            results = race(contenders, args.rounds)
            show(f"Deep check of ZeRO-{stage}, {args.size} parameters", results)
            ours, our_start, theirs, their_start = (measure.seconds for measure in results.values())
            print(f"Start-up aside, it takes {(ours - our_start) / (theirs - their_start):.2f} times a pass of crc32.")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        options = ("--stage", 3, "--size", args.hollow_size, "--dp", args.hollow_ranks, "--hollow")
        contenders = {"ckptlab": ([*CKPTLAB, "check", synthetic_zero(Path(scratch, "hollow"), *options)], None)}
        show(f"Header check, {args.hollow_size} on {args.hollow_ranks:,} ranks", race(contenders, args.rounds))


if __name__ == "__main__":
    main()
