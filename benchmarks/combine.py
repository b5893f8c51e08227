"""Race `ckptlab combine` against mergekit on the CPU, on two fine-tunes of a synthetic Llama. Neither syncs.

The row `wide` runs ckptlab alone, with an embedding eight times as large, to show that its memory does not grow.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import CKPTLAB, HERE, Command, arguments, machine, measure, race, show

SETTINGS: dict[str, dict[str, float]] = {"linear": {}, "slerp": {"t": 0.3}, "ties": {"density": 0.5}}
ROWS, WEIGHTS, WIDE_VOCAB = (*SETTINGS, "wide"), (0.6, 0.4), 256_000
COMPARE = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file
def read(out):
    return {name: one for file in Path(out).glob("*.safetensors") for name, one in load_file(file).items()}
ours, theirs = map(read, sys.argv[1:3])
if ours.keys() != theirs.keys():
    sys.exit("The names differ.")
same = sum(int((ours[name] == theirs[name]).sum()) for name in ours) / sum(map(torch.numel, ours.values()))
Path(sys.argv[3]).write_text(f"{same:.2%} of the elements equal mergekit's.")
"""


def ours(method: str, models: Path, out: Path) -> Command:
    flags = [f"--{name}={value}" for name, value in SETTINGS[method].items()]
    flags += [f"--weights={WEIGHTS[0]},{WEIGHTS[1]}"] * (method != "slerp")
    flags += [f"--base={models / 'base'}"] * (method == "ties")
    sources = [models / "tuned-1", models / "tuned-2"]
    return [*CKPTLAB, "combine", *sources, out, "--method", method, *flags, "--format=hf", "--device=cpu", "--no-sync"]


def theirs(method: str, models: Path, out: Path, program: Path) -> Command:
    listed = [
        {"model": str(models / f"tuned-{number}"), "parameters": {} if method == "slerp" else {"weight": weight}}
        for number, weight in enumerate(WEIGHTS, 1)
    ]
    config = {"merge_method": method, "models": listed, "parameters": SETTINGS[method]}
    if method != "linear":
        config["base_model"] = str(models / ("base" if method == "ties" else "tuned-1"))
    (file := models / f"{method}.yaml").write_text(json.dumps(config))  # JSON is YAML
    return ["env", "HF_HUB_OFFLINE=1", program, file, out, "--no-copy-tokenizer", "--no-write-model-card"]


def make_models(out: Path, args: argparse.Namespace, *more: object) -> Path:
    if not out.exists():
        measure([sys.executable, HERE / "synthetic_tunes.py", out, "--size", args.size, "--dtype", args.dtype, *more])
    return out


def run(row: str, args: argparse.Namespace, scratch: Path) -> None:
    title, our_out, their_out = f"{args.size} parameters in {args.dtype}", scratch / "ours", scratch / "theirs"
    if row == "wide":
        models = make_models(scratch / "wide", args, "--vocab", WIDE_VOCAB)
        results = race({method: (ours(method, models, our_out), our_out) for method in SETTINGS}, args.rounds)
        show(f"{title}, but for a vocabulary of {WIDE_VOCAB:,}", results, ours="linear")
        return
    models = make_models(scratch / "models", args)
    contenders = {"ckptlab": (ours(row, models, our_out), our_out)}
    if not args.no_peers:
        contenders["mergekit"] = (theirs(row, models, their_out, args.mergekit), their_out)
    show(f"{row}, {title}", race(contenders, args.rounds))
    if not args.no_peers:
        measure([sys.executable, "-c", COMPARE, our_out, their_out, scratch / "verdict"])
        print((scratch / "verdict").read_text())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--size", default="300m")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--mergekit", type=Path, default=HERE.parent / "build/mergekit/bin/mergekit-yaml")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        for row in args.rows or ROWS:
            run(row, args, Path(scratch))


if __name__ == "__main__":
    main()
