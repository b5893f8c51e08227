"""A function for each command. Each calls the public interface, prints, and returns the exit status."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from ckptlab.checkpoint import Checkpoint, open
from ckptlab.cli.printing import findings_text, scan_text, show
from ckptlab.errors import HintError
from ckptlab.units import plural

FOUND_FAULT = 1
TABLES = ("layers", "ranks", "tensors", "files", "shards", "lost")


def _hints(args: argparse.Namespace) -> dict[str, Any]:
    hints = {}
    for hint in args.hint:
        key, equals, text = hint.partition("=")
        if not equals:
            raise HintError(f"The hint {hint!r} for {args.source} has no value. Write it as KEY=VALUE.")
        hints[key] = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(ValueError):
            hints[key] = json.loads(text)
    return hints


def _open(args: argparse.Namespace, source: str | None = None) -> Checkpoint:
    path = args.source if source is None else source
    return open(path, args.tag, _hints(args), rescue=getattr(args, "rescue", False))


def lab(args: argparse.Namespace) -> int:
    from ckptlab import launch

    return launch.lab(args.path, port=args.port, browser=not args.no_browser)


def inspect(args: argparse.Namespace) -> int:
    ck = _open(args)
    facts = {key: getattr(ck, key) for key in ("path", "format", "step", "assumptions", "metadata")}
    tables = {name: getattr(ck, name) for name in args.show or (*TABLES[:2], *["lost"] * args.rescue)}
    show(args, ck, tables, bool(args.show), topology=vars(ck.topology), **facts)
    return 0


def check(args: argparse.Namespace) -> int:
    from ckptlab import checking

    found = checking.check(args.source, args.deep, tag=args.tag, hints=_hints(args), progress=sys.stderr.isatty())
    text = findings_text(args.source, found, args.deep)
    show(args, text, {"findings": found} if args.json else {}, True, path=args.source, deep=args.deep)
    return FOUND_FAULT if "error" in set(found["severity"]) else 0


def scan(args: argparse.Namespace) -> int:
    from ckptlab import scanning

    rows = scanning.scan(args.source, args.deep, hints=_hints(args), progress=sys.stderr.isatty())
    show(args, scan_text(args.source, rows), {"checkpoints": rows} if args.json else {}, True, path=args.source)
    return FOUND_FAULT if "error" in set(rows["verdict"]) else 0


def _job_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "device": args.device,
        "overwrite": args.overwrite,
        "sync": not args.no_sync,
        "progress": sys.stderr.isatty(),
    }


def merge(args: argparse.Namespace) -> int:
    keys = ("max_shard_size", "include", "exclude", "states", "trim_vocab", "config", "lora", "base", "adapter_config")
    chosen = {key: getattr(args, key) for key in keys}
    result = _open(args).merge(args.out, args.dtype, args.format, **chosen, **_job_options(args))
    show(args, result, {}, True, **vars(result))
    return 0


def average(args: argparse.Namespace) -> int:
    from ckptlab import averaging

    checkpoints = [_open(args, source) for source in args.source]
    result = averaging.average(checkpoints, args.out, args.weights, args.dtype, **_job_options(args))
    show(args, result, {}, True, **vars(result))
    return 0


def reshape(args: argparse.Namespace) -> int:
    plan = _open(args).reshape(args.tp, args.pp, args.dp, args.ep, args.zero_stage, stage_bounds=args.stage_bounds)
    if args.out and not args.dry_run:
        result = plan.write(args.out, args.format, verify=args.verify, **_job_options(args))
        show(args, result, {}, True, **vars(result))
        return 0
    subject: Any = plan.write(format=args.format, dry_run=True) if args.dry_run or args.format else plan
    tables = {name: getattr(subject, name) for name in ("ranks" if subject is plan else "files", "problems")}
    show(args, subject, tables, False, topology=vars(plan.topology))
    return FOUND_FAULT if "error" in set(subject.problems["severity"]) else 0


def diff(args: argparse.Namespace) -> int:
    from ckptlab import comparing

    a, b = (_open(args, source) for source in args.source)
    frame = comparing.diff(a, b, args.state, device=args.device, progress=sys.stderr.isatty())
    kinds, different = frame["kind"].value_counts().to_dict(), frame[frame["kind"] != "equal"]
    shown = different[["name", "kind", "detail"]].assign(
        **{size: different[size].map("{:.3g}".format, "ignore") for size in ("max_abs_diff", "relative_diff")}
    )
    summary = "Tensors: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")  # to_json would round small sizes to 0
    tables = {} if args.json or different.empty else {"differences": shown}
    show(args, summary, tables, False, a=a.path, b=b.path, kinds=kinds, tensors=rows)
    return FOUND_FAULT if len(different) else 0


def report(args: argparse.Namespace) -> int:
    ck, degrees = _open(args), (args.tp, args.pp, args.dp, args.ep, args.zero_stage)
    plan = ck.reshape(*degrees) if any(degree is not None for degree in degrees) else None
    path = (plan or ck).report(args.out, overwrite=args.overwrite)
    errors = int(((plan.problems if plan else ck.check())["severity"] == "error").sum())
    show(args, f"Wrote {path}" + f", with {plural(errors, 'error')}" * bool(errors), {}, True, path=path, errors=errors)
    return FOUND_FAULT if errors else 0
