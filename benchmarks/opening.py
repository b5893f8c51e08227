"""Time the opening of large checkpoints against each format's own library. Their tensor bytes are holes."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from harness import HERE, arguments, machine, measure, race, show, synthetic_zero

OPEN = "import sys, ckptlab; ck = ckptlab.open(sys.argv[1]); ck.ranks; ck.tensors"
DEEPSPEED = (
    "import sys; from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read;"
    "read(sys.argv[1], lazy_mode=True)"
)
TIMED = """import glob, sys, time; {}
path, started = sys.argv[1], time.perf_counter()
{}
with open(sys.argv[2], "a") as log: print(time.perf_counter() - started, file=log)"""
OURS = "import ckptlab.api.checkpoint"
LISTING = """found = {}
for file in glob.glob(path + "/*.safetensors"):
    with safe_open(file, "numpy") as saved:
        for name in saved.keys():
            tensor = saved.get_slice(name)
            found[name] = tensor.get_dtype(), tensor.get_shape()"""
MANY = {  # a title, and each contender's imports and work; the peer is first
    "dcp": (
        "A 70B DCP of 128 ranks, against read_metadata",
        {
            "torch": (
                "from torch.distributed.checkpoint import FileSystemReader",
                "found = FileSystemReader(path).read_metadata()",
            ),
            "ckptlab": (OURS, "ck = ckptlab.open(path)"),
        },
    ),
    "experts": (
        "135,000 tensors in FP8, with tensors and layers, against the names, dtypes and shapes from safetensors",
        {
            "listing": ("import numpy; from safetensors import safe_open", LISTING),
            "ckptlab": (f"{OURS}, pandas", "ck = ckptlab.open(path); ck.tensors; ck.layers"),
        },
    ),
}


def zero(scratch: Path, args: argparse.Namespace) -> None:
    hollow = ("--stage", 3, "--size", "70b", "--hollow")
    small, large = (synthetic_zero(scratch / str(dp), "--dp", dp, *hollow) for dp in (128, 1024))
    contenders = {
        "imports alone": ([sys.executable, "-c", f"{OURS}, pandas"], None),
        "128 ranks": ([sys.executable, "-c", OPEN, small], None),
        "1,024 ranks": ([sys.executable, "-c", OPEN, large], None),
        "DeepSpeed, lazy, 128 ranks": ([args.peer_python, "-c", DEEPSPEED, small], None),
    }
    show("A 70B under ZeRO-3, with ranks and tensors", race(contenders, args.rounds), ours="128 ranks")


def many(kind: str, scratch: Path, rounds: int) -> None:
    """Show whole processes, and then their work alone, since a peer may spend much of its time on imports."""
    (title, programs), path = MANY[kind], scratch / kind
    measure([sys.executable, HERE / "synthetic_many.py", kind, path])
    logs, peer = {name: scratch / f"{kind}-{name}.log" for name in programs}, next(iter(programs))
    commands = {name: [sys.executable, "-c", TIMED.format(*programs[name]), path, logs[name]] for name in programs}
    whole = race({name: (command, None) for name, command in commands.items()}, rounds)
    work = {name: statistics.median(map(float, log.read_text().split()[1:])) for name, log in logs.items()}
    show(f"{title}: whole processes", whole, ours=peer)
    show("The same, without imports and exit", {name: whole[name]._replace(seconds=work[name]) for name in whole}, peer)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=["zero", *MANY], default=["zero", *MANY])
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        for kind in args.only:
            zero(Path(scratch), args) if kind == "zero" else many(kind, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
