"""The command line. Exit 0; 1 for an error among the findings; 2 with one line for bad input."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ckptlab.checkpoint import Checkpoint, open
from ckptlab.display import printable
from ckptlab.errors import CkptlabError, CkptlabWarning, HintError
from ckptlab.units import format_bytes

JSON_VERSION = 1
FOUND_FAULT, BAD_INPUT, INTERRUPTED = 1, 2, 130
TABLES = ("layers", "ranks", "tensors", "files", "shards")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CkptlabError(f"{message}. See `{self.prog} --help`.")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def parser() -> Parser:
    top = Parser(prog="ckptlab", description="Explore and merge distributed training checkpoints.")
    verbs = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    source = Parser(add_help=False)
    source.add_argument("source", metavar="SRC", help="a run's folder, a step's folder or a file")
    source.add_argument("--tag", help="which step of a run; by default the one that `latest` names")
    source.add_argument(
        "--hint", action="append", default=[], metavar="KEY=VALUE", help="what the files do not say; VALUE may be JSON"
    )
    source.add_argument("--json", action="store_true", help="print the result as JSON")

    verb = verbs.add_parser("lab", help="open the explorer in JupyterLab")
    verb.add_argument("path", nargs="?", metavar="PATH", help="the checkpoint to show; by default a sample")
    verb.add_argument("--port", type=int, help="the port on 127.0.0.1")
    verb.add_argument("--no-browser", action="store_true", help="only print the address")
    verb.set_defaults(run=lab)

    verb = verbs.add_parser("inspect", parents=[source], help="print a summary and tables")
    verb.add_argument("--show", action="append", choices=TABLES, help="a table, in full; by default layers and ranks")
    verb.set_defaults(run=inspect)

    job = Parser(add_help=False)
    job.add_argument("--device", default="auto", help="where casts run: auto, cpu, cuda or cuda:N")
    job.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    job.add_argument("--no-sync", action="store_true", help="do not wait for the output to reach the disk")

    verb = verbs.add_parser("merge", parents=[source, job], help="write the whole weights to OUT/model.safetensors")
    verb.add_argument("out", metavar="OUT", help="a new folder")
    verb.add_argument("--dtype", help="bf16, fp16, fp32 or fp64; by default each tensor's most precise copy")
    verb.set_defaults(run=merge)

    verb = verbs.add_parser("reshape", parents=[source, job], help="preview another layout, or write it to OUT")
    verb.add_argument("out", nargs="?", metavar="OUT", help="a new folder; without it, a preview")
    for degree in ("tp", "pp", "dp", "ep", "zero-stage"):
        verb.add_argument(f"--{degree}", type=int, metavar="N", help="by default the source's")
    verb.add_argument("--stage-bounds", type=_numbers, metavar="0,N,...", help="where each stage starts, and the end")
    verb.add_argument("--format", help="deepspeed, universal, dcp or megatron[-legacy|-dist]; by default the source's")
    verb.add_argument("--dry-run", action="store_true", help="list the files and the format's problems")
    verb.add_argument("--verify", action="store_true", help="compare every byte of the output with the source")
    verb.set_defaults(run=reshape)
    return top


def _open(args: argparse.Namespace) -> Checkpoint:
    hints = {}
    for hint in args.hint:
        key, equals, text = hint.partition("=")
        if not equals:
            raise HintError(f"The hint {hint!r} for {args.source} has no value. Write it as KEY=VALUE.")
        hints[key] = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(ValueError):
            hints[key] = json.loads(text)
    return open(args.source, args.tag, hints)


def _strict(value: Any) -> Any:
    """JSON has no infinity, and DeepSpeed's settings do."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _print_json(**content: Any) -> None:
    print(json.dumps(_strict({"version": JSON_VERSION, **content}), indent=1, default=str))


def _table(frame: Any, most: int | None) -> str:
    import pandas as pd

    def cell(column: str, value: Any) -> str:
        if not isinstance(value, tuple) and pd.isna(value):
            return "-"
        if column.endswith("bytes"):
            return format_bytes(value)
        return f"{value:,}" if column in ("parameters", "numel") else printable(str(value))

    if frame.empty:
        return "none"
    shown = frame.head(most) if most else frame
    cells = {printable(column): [cell(column, value) for value in shown[column]] for column in shown}
    rest = f"\n... and {len(frame) - len(shown):,} more rows; --json prints them all" * (len(shown) < len(frame))
    return pd.DataFrame(cells).to_string(index=False) + rest


def lab(args: argparse.Namespace) -> int:
    from ckptlab import launch

    return launch.lab(args.path, port=args.port, browser=not args.no_browser)


def _show(args: argparse.Namespace, subject: object, tables: Mapping[str, Any], in_full: bool, **facts: Any) -> None:
    if args.json:
        _print_json(**facts, **{name: json.loads(frame.to_json(orient="records")) for name, frame in tables.items()})
        return
    print(subject)
    for name, frame in tables.items():
        if name != "problems":  # the subject prints them
            print(f"\n{name.capitalize()}\n{_table(frame, None if in_full else 40)}")


def inspect(args: argparse.Namespace) -> int:
    ck = _open(args)
    facts = {key: getattr(ck, key) for key in ("path", "format", "step", "assumptions", "metadata")}
    tables = {name: getattr(ck, name) for name in args.show or TABLES[:2]}
    _show(args, ck, tables, bool(args.show), topology=vars(ck.topology), **facts)
    return 0


def _job_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "device": args.device,
        "overwrite": args.overwrite,
        "sync": not args.no_sync,
        "progress": sys.stderr.isatty(),
    }


def merge(args: argparse.Namespace) -> int:
    result = _open(args).merge(args.out, args.dtype, **_job_options(args))
    _show(args, result, {}, True, **vars(result))
    return 0


def reshape(args: argparse.Namespace) -> int:
    plan = _open(args).reshape(args.tp, args.pp, args.dp, args.ep, args.zero_stage, stage_bounds=args.stage_bounds)
    if args.out and not args.dry_run:
        result = plan.write(args.out, args.format, verify=args.verify, **_job_options(args))
        _show(args, result, {}, True, **vars(result))
        return 0
    subject: Any = plan.write(format=args.format, dry_run=True) if args.dry_run or args.format else plan
    tables = {name: getattr(subject, name) for name in ("ranks" if subject is plan else "files", "problems")}
    _show(args, subject, tables, False, topology=vars(plan.topology))
    return FOUND_FAULT if "error" in set(subject.problems["severity"]) else 0


def _say(kind: str, message: object) -> None:
    print(f"ckptlab: {kind}: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Warnings take one line, and a scheduler's SIGTERM cleans up as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", CkptlabWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parser().parse_args(argv)
        with _as_a_command():
            return args.run(args)
    except CkptlabError as error:
        _say("error", error)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("ckptlab: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as in `ckptlab inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
