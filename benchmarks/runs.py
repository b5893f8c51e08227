"""Race a run's `history` against `stats` on each of its steps: in full, sampled, and from the cache.

Subtract from each row the start-up of what it imports: `stats` imports torch, and `history` on the CPU does not.
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import arguments, machine, race, show, synthetic_zero

OPENING = "import ckptlab, glob, sys; "
STATS = "[ckptlab.open(step).stats(device='cpu', progress=False) for step in glob.glob(sys.argv[1] + '/global_step*')]"
HISTORY = "assert len(ckptlab.open_run(sys.argv[1]).history(sample={}, device='cpu', progress=False))"
PROGRAMS = {
    "start-up": "import pandas; ckptlab.open_run",
    "start-up with torch": "import pandas, torch; ckptlab.open",
    "stats": STATS,
    "history": HISTORY.format(False),
    "history, sampled": HISTORY.format(True),
    "history, cached": "import os; os.environ['XDG_CACHE_HOME'] += '-kept'; " + HISTORY.format(False),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", default="300m")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        run, cache = Path(scratch, "run"), Path(scratch, "cache")
        os.environ["XDG_CACHE_HOME"] = str(cache)  # the race empties it before each contender
        for step in range(1, args.steps + 1):
            synthetic_zero(run, "--stage", 3, "--size", args.size, "--step", 1000 * step)
        contenders = {name: ([sys.executable, "-c", OPENING + code, run], cache) for name, code in PROGRAMS.items()}
        show(f"{args.steps} steps of ZeRO-3, {args.size} parameters", race(contenders, args.rounds), ours="stats")


if __name__ == "__main__":
    main()
