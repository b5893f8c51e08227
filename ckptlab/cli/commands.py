"""A function for each command. Each calls the public interface, prints, and returns the exit status."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from ckptlab import averaging
from ckptlab.checkpoint import Checkpoint, open
from ckptlab.cli.printing import show
from ckptlab.errors import HintError

FOUND_FAULT = 1
TABLES = ("layers", "ranks", "tensors", "files", "shards")


def _open(args: argparse.Namespace, source: str | None = None) -> Checkpoint:
    hints = {}
    for hint in args.hint:
        key, equals, text = hint.partition("=")
        if not equals:
            raise HintError(f"The hint {hint!r} for {args.source} has no value. Write it as KEY=VALUE.")
        hints[key] = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(ValueError):
            hints[key] = json.loads(text)
    return open(args.source if source is None else source, args.tag, hints)


def lab(args: argparse.Namespace) -> int:
    from ckptlab import launch

    return launch.lab(args.path, port=args.port, browser=not args.no_browser)


def inspect(args: argparse.Namespace) -> int:
    ck = _open(args)
    facts = {key: getattr(ck, key) for key in ("path", "format", "step", "assumptions", "metadata")}
    tables = {name: getattr(ck, name) for name in args.show or TABLES[:2]}
    show(args, ck, tables, bool(args.show), topology=vars(ck.topology), **facts)
    return 0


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
