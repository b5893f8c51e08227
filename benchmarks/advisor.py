"""Time traffic, memory and layouts on a hollow 70B checkpoint of 1,024 ranks, once it is open."""

import statistics
import tempfile
import time
from pathlib import Path

from harness import arguments, machine, synthetic_zero

import ckptlab

STEP = {"micro_batch": 1, "seq_len": 4096}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--checkpoint", type=Path, help="one that exists, in place of a new one")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        options = ("--stage", 3, "--dp", 1024, "--size", "70b", "--hollow")
        checkpoint = ckptlab.open(args.checkpoint or synthetic_zero(Path(scratch, "hollow"), *options))
        calls = {
            "traffic": lambda: checkpoint.traffic(**STEP),
            "memory": lambda: checkpoint.memory(**STEP),
            "layouts(1024)": lambda: checkpoint.layouts(1024, **STEP),
        }
        print(f"{'seconds':16}{'first':>8}{'median':>8}")  # the first call of all also imports pandas
        for name, call in calls.items():
            seconds = []
            for _ in range(args.rounds):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
            print(f"{name:16}{seconds[0]:8.2f}{statistics.median(seconds):8.2f}", flush=True)


if __name__ == "__main__":
    main()
