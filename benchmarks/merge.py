"""Race `ckptlab merge` against each framework's own tool, with `cp` of the output as the limit. No peer syncs."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import CKPTLAB, Command, arguments, machine, measure, race, require_same_tensors, show, synthetic_zero


class Row(NamedTuple):
    title: str
    stage: int = 3
    peer: str | None = None
    dtype: str | None = None
    reshape: tuple[str, ...] = ()  # makes the source from the synthetic ZeRO checkpoint
    size: str | None = None


ROWS = {
    "zero2": Row("ZeRO-2", 2, "zero_to_fp32"),
    "zero3": Row("ZeRO-3", 3, "zero_to_fp32"),
    "zero2-bf16": Row("ZeRO-2 to bf16", 2, "zero_to_torch", "bf16"),
    "zero3-bf16": Row("ZeRO-3 to bf16", 3, "zero_to_torch", "bf16"),
    "dcp": Row("DCP", peer="dcp_to_torch_save", reshape=("--format", "dcp")),
    "tp4": Row("tp=4", reshape=("--format", "dcp", "--tp", "4", "--dp", "1")),
    "tiny": Row("100,000 tensors of four elements", peer="safetensors"),
    "3b": Row("ZeRO-3", size="3b"),
}
WITH_MOMENTS = (
    "import sys, ckptlab; ck = ckptlab.open(sys.argv[1]);"
    "ck.merge(sys.argv[2], states=['weight', 'exp_avg', 'exp_avg_sq'], sync=False, progress=False)"
)
TINY = (
    "import sys, numpy; from safetensors.numpy import save_file; rows = numpy.random.rand(100_000, 4).astype('f4');"
    "save_file({f'model.layers.{n % 61}.mlp.experts.{n // 61}.w': row for n, row in enumerate(rows)}, sys.argv[1])"
)
LOAD_AND_SAVE = (
    "import os, sys; from safetensors.torch import load_file, save_file; os.mkdir(sys.argv[2]);"
    "save_file(load_file(sys.argv[1]), sys.argv[2] + '/model.safetensors')"
)


def make_source(row: Row, size: str, hollow: bool, scratch: Path) -> Path:
    if row.peer == "safetensors":
        measure([sys.executable, "-c", TINY, scratch / "model.safetensors"])
        return scratch / "model.safetensors"
    zero = synthetic_zero(scratch / "zero", "--stage", row.stage, "--size", size, *["--hollow"] * hollow)
    if not row.reshape:
        return zero
    measure([*CKPTLAB, "reshape", zero, scratch / "reshaped", "--no-sync", *row.reshape])
    shutil.rmtree(zero)
    return scratch / "reshaped"


def peer_command(row: Row, python: str, source: Path, out: Path) -> Command:
    if row.peer == "safetensors":
        return [sys.executable, "-c", LOAD_AND_SAVE, source, out]
    if row.peer == "dcp_to_torch_save":  # it has no way to leave out the optimizer's state
        script = (
            "import os, sys; from torch.distributed.checkpoint.format_utils import dcp_to_torch_save;"
            "os.mkdir(sys.argv[2]); dcp_to_torch_save(sys.argv[1], sys.argv[2] + '/model.pt')"
        )
        return [python, "-c", script, next(source.rglob(".metadata")).parent, out]
    dtype = ["--dtype", row.dtype] if row.dtype else []
    return [python, "-m", f"deepspeed.utils.{row.peer}", "--safe_serialization", *dtype, source, out]


def run(row: Row, args: argparse.Namespace, scratch: Path) -> None:
    size = row.size or args.size
    source = make_source(row, size, args.hollow, scratch)
    ours, theirs, spare = (scratch / name for name in ("ours", "theirs", "spare"))
    merge = [*CKPTLAB, "merge", source, *(["--dtype", row.dtype] if row.dtype else [])]
    contenders: dict[str, tuple[Command, Path]] = {
        "ckptlab": ([*merge, "--no-sync", ours], ours),
        "cp of the output": (["cp", "-r", "--reflink=never", ours, spare], spare),
        "ckptlab, synced": ([*merge, spare], spare),
    }
    if args.against:  # run from that folder, Python imports its package
        contenders["the other checkout"] = (["env", "-C", args.against, *merge, "--no-sync", spare], spare)
    if row.peer == "dcp_to_torch_save":
        contenders["ckptlab, with the moments"] = ([sys.executable, "-c", WITH_MOMENTS, source, spare], spare)
    if row.peer == "safetensors" or (row.peer and not args.no_peers):
        contenders[row.peer] = (peer_command(row, args.peer_python, source, theirs), theirs)
    model = "" if row.peer == "safetensors" else f", {size} parameters, 4 ranks" + ", hollow" * args.hollow
    show(row.title + model, race(contenders, args.rounds))
    if any(theirs.glob("*.safetensors")):
        require_same_tensors(ours, theirs)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--size", default="300m", help="of every row but tiny and 3b")
    parser.add_argument("--hollow", action="store_true", help="sources are sparse files, which take no disk")
    parser.add_argument("--no-peers", action="store_true", help="leave out the frameworks' own tools")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also race another version of ckptlab")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    print(machine())
    for name in args.rows or ROWS:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            run(ROWS[name], args, Path(scratch))


if __name__ == "__main__":
    main()
