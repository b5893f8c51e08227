"""Time the work on the largest checkpoints, against a dense model's and against their own opening.

The checkpoints are hollow. Times leave out imports, which would flatter each ratio.
"""

import json
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from harness import HERE, arguments, machine, measure, synthetic_zero

RANKS, GPUS = 512, 256
DENSE, MIXTURE, TENSORS, DCP = "70B, ZeRO-3", "DeepSeek-V3, ZeRO-3", "135,000 tensors", "70B, DCP"
OPENING = ("open", "tensors", "layers")
PLANNING = ("open", "ranks", "tensors", "transfers", "layouts")
PROCESSES = {  # each has a checkpoint, and takes these steps after it is open
    (DENSE, "Python"): PLANNING[1:],
    (MIXTURE, "Python"): PLANNING[1:],
    (TENSORS, "Python"): ("tensors", "layers", "layouts"),
    (MIXTURE, "explorer"): ("tensors", "layers", "overview", "shards"),
    (TENSORS, "explorer"): ("tensors", "layers", "overview"),
    (DCP, "explorer"): ("tensors", "layers", "overview"),
}


def take_steps(path: str, log: str, *steps: str) -> None:
    """Open a checkpoint, take the steps, and write the seconds of each to `log`."""
    import ckptlab
    from ckptlab import bundled

    warnings.simplefilter("ignore")
    sample = ckptlab.open(bundled.samples()["deepspeed-zero3"])  # its steps import all that is needed
    sample.layouts(2), sample.reshape().transfers
    explorer = ckptlab.explore(sample) if "overview" in steps else None

    def overview() -> None:
        """Draw the header and the first tab. The quick check, which would follow them, is left out."""
        ck.check = sample.check
        explorer.load(ck)

    def shards() -> None:
        """Show the first page of the shards, and then search them."""
        tab = explorer.select("Tensors")
        tab.which.value = "Shards"
        tab.wait().rows.table.query = "master 17"

    work: dict[str, Callable[[], object]] = {
        "transfers": lambda: ck.reshape(dp=GPUS).transfers,
        "layouts": lambda: ck.layouts(GPUS),
        "overview": overview,
        "shards": shards,
    }
    started = time.perf_counter()
    ck = ckptlab.open(path)
    seconds = {"open": time.perf_counter() - started}
    for step in steps:
        started = time.perf_counter()
        work[step]() if step in work else getattr(ck, step)
        seconds[step] = time.perf_counter() - started
    Path(log).write_text(json.dumps(seconds))


def checkpoints(scratch: Path) -> dict[str, Path]:
    paths = {TENSORS: scratch / "experts", DCP: scratch / "dcp"}
    for path in paths.values():
        measure([sys.executable, HERE / "synthetic_many.py", path.name, path])
    for name, size in ((DENSE, "70b"), (MIXTURE, "deepseek-v3")):
        paths[name] = synthetic_zero(scratch / size, "--stage", 3, "--dp", RANKS, "--size", size, "--hollow")
    return paths


def main() -> None:
    args = arguments(__doc__).parse_args()
    print(machine())
    times, peaks = defaultdict(lambda: defaultdict(list)), defaultdict(float)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        paths, log = checkpoints(Path(scratch)), Path(scratch, "seconds.json")
        for process, steps in [*PROCESSES.items()] * args.rounds:
            whole = measure([sys.executable, __file__, "--steps", paths[process[0]], log, *steps])
            peaks[process] = max(peaks[process], whole.megabytes)
            for step, seconds in json.loads(log.read_text()).items():
                times[process][step].append(seconds)

    def total(name: str, place: str, steps: Iterable[str]) -> float:
        return sum(statistics.median(times[name, place][step]) for step in steps)

    for (name, place), steps in times.items():
        each = ", ".join(f"{step} {total(name, place, [step]):.2f}" for step in steps)
        print(f"{name} in {place}: {peaks[name, place]:.0f} MB; seconds: {each}")
    ratios = {
        f"{MIXTURE} / {DENSE} (10)": total(MIXTURE, "Python", PLANNING) / total(DENSE, "Python", PLANNING),
        f"{TENSORS}: layouts / opening (1)": total(TENSORS, "Python", ["layouts"]) / total(TENSORS, "Python", OPENING),
    }
    for name in (MIXTURE, TENSORS, DCP):
        first_view = total(name, "explorer", [*OPENING, "overview"])
        ratios[f"{name}: first view / opening (2)"] = first_view / total(name, "explorer", OPENING)
        ratios[f"{name}: first view / open alone"] = first_view / total(name, "explorer", ["open"])
    print("\nRatios (target). Opening is open, tensors and layers.")
    for name, ratio in ratios.items():
        print(f"{name:52}{ratio:6.2f}")


if __name__ == "__main__":
    take_steps(*sys.argv[2:]) if sys.argv[1:2] == ["--steps"] else main()
