"""Racing whole processes: wall time and peak memory, the contenders taking turns within one run."""

from __future__ import annotations

import argparse
import compileall
import os
import platform
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CKPTLAB = [sys.executable, "-m", "ckptlab"]
PEER_ENVIRONMENT = {"DS_ACCELERATOR": "cpu"}
Command = Sequence[object]


class Measure(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=HERE.parent / ".venv-peers/bin/python", help="has the frameworks")
    parser.add_argument("--scratch", type=Path, help="where checkpoints are made; by default the system's choice")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, {platform.system()}, Python {platform.python_version()}"


def measure(command: Command) -> Measure:
    """A child's peak memory starts from its parent's, so this process must stay small: it imports no torch."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | PEER_ENVIRONMENT)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    return Measure(seconds, usage.ru_maxrss * 1024 / 1e6)


def race(contenders: Mapping[str, tuple[Command, Path | None]], rounds: int) -> dict[str, Measure]:
    """Each contender is a command and the output that it writes. Gives median times and the highest peaks.

    One untimed round warms the page cache. Dirty pages are flushed between runs, so that none pays for another's,
    and the order changes with each round, so that none always follows the same one.
    """
    compileall.compile_dir(HERE.parent / "ckptlab", quiet=1)  # as pip does for an installed package, and for the peers
    results: dict[str, list[Measure]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        order = random.Random(number).sample(list(contenders), len(contenders)) if number else contenders
        for name in order:
            command, out = contenders[name]
            os.sync()
            if out is not None:  # last, as a virtual machine gives idle memory back and is slow to regain it
                shutil.rmtree(out, ignore_errors=True)
            results[name].append(measure(command))
    return {
        name: Measure(statistics.median(m.seconds for m in runs[1:]), max(m.megabytes for m in runs[1:]))
        for name, runs in results.items()
    }


def show(title: str, results: Mapping[str, Measure], ours: str = "ckptlab") -> None:
    print(f"\n{title}\n{'':28}{'seconds':>9}{'peak MB':>9}{'time / ' + ours:>18}")
    for name, (seconds, megabytes) in results.items():
        print(f"{name:28}{seconds:9.2f}{megabytes:9.0f}{seconds / results[ours].seconds:18.2f}", flush=True)


def synthetic_zero(out: Path, *options: object) -> Path:
    measure([sys.executable, HERE / "synthetic_zero.py", out, *options])
    return out


def require_same_tensors(ours: Path, theirs: Path) -> None:
    measure([sys.executable, HERE / "same_tensors.py", ours, theirs])
    print("The outputs are equal bit for bit.")
