"""A function for each command. Each calls the public interface, prints, and returns the exit status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from ckptlab.api.checkpoint import Checkpoint, open
from ckptlab.api.options import DEGREES, REPORT_OPTIONS, RESHAPE_OPTIONS, WRITE_OPTIONS
from ckptlab.basics.display import printable
from ckptlab.basics.options import Option, literal, options_of
from ckptlab.basics.units import plural
from ckptlab.cli.printing import findings_text, records, rounded, run_text, say, scan_text, show
from ckptlab.engine.options import JobOptions
from ckptlab.errors import CkptlabError
from ckptlab.formats.writers import WRITERS, own_format
from ckptlab.pipeline.merge import merge_options
from ckptlab.storage.remote.hub import HubModel
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.urls import without_secrets
from ckptlab.transforms import matching

FOUND_FAULT = 1
FACTS = ("path", "format", "step", "architecture", "dtypes", "trainable", "assumptions", "metadata")
TABLES = ("layers", "ranks", "tensors", "files", "shards", "lost")
JOB_OPTIONS = [*options_of(JobOptions), *options_of(Output)]


def _settings(given: Sequence[str], flag: str) -> dict[str, Any]:
    if not all("=" in setting for setting in given):  # it is not repeated, as it may be a secret
        raise CkptlabError(f"A {flag} has no value. Write it as KEY=VALUE.")
    return {key: literal(text) for key, _, text in (setting.partition("=") for setting in given)}


def _storage_options(args: argparse.Namespace) -> dict[str, Any] | None:
    return _settings(args.storage_options or (), "--storage-option") or None


def _values(args: argparse.Namespace, options: Iterable[Option]) -> dict[str, Any]:
    return {option.name: getattr(args, option.name, None) for option in options}


def _opening(args: argparse.Namespace) -> dict[str, Any]:
    return {"hints": _settings(args.hint, "--hint"), "storage_options": _storage_options(args)}


def _open(args: argparse.Namespace, source: str | None = None) -> Checkpoint:
    path = args.source if source is None else source
    return open(path, args.tag, **_opening(args), rescue=getattr(args, "rescue", False))


def _running(args: argparse.Namespace) -> dict[str, Any]:
    return {"progress": sys.stderr.isatty(), "executor": args.executor}


def lab(args: argparse.Namespace) -> int:
    from ckptlab import launch

    return launch.lab(args.path, port=args.port, browser=not args.no_browser, storage_options=_storage_options(args))


def inspect(args: argparse.Namespace) -> int:
    ck = _open(args)
    facts = {key: getattr(ck, key) for key in FACTS}
    of = args.name, args.state, args.rank
    asked = [*(args.show or ()), *["shards"] * any(one is not None for one in of)]
    names = asked or ["layers", "ranks", *["lost"] * args.rescue]
    tables = {name: ck._shards.of(*of) if name == "shards" else getattr(ck, name) for name in names}
    show(args, ck, tables, bool(asked), topology=vars(ck.topology), **facts)
    return 0


def check(args: argparse.Namespace) -> int:
    from ckptlab.api import checking

    found = checking.check(args.source, args.deep, tag=args.tag, **_opening(args), **_running(args))
    path = without_secrets(args.source)
    text = findings_text(path, found, args.deep)
    show(args, text, {"findings": found} if args.json else {}, True, path=path, deep=args.deep, **found.attrs)
    return FOUND_FAULT if "error" in set(found["severity"]) else 0


def scan(args: argparse.Namespace) -> int:
    from ckptlab.api import scanning

    rows = scanning.scan(args.source, args.deep, **_opening(args), **_running(args))
    path = without_secrets(args.source)
    show(args, scan_text(path, rows), {"checkpoints": rows} if args.json else {}, True, path=path)
    return FOUND_FAULT if "error" in set(rows["verdict"]) else 0


def run(args: argparse.Namespace) -> int:
    from ckptlab.api.run import open_run

    opened = open_run(args.source, **_opening(args))
    if args.report:  # first, so that a place that is taken is refused before the run is read
        writing = {"overwrite": args.overwrite, "storage_options": _storage_options(args), "device": args.device}
        say("wrote", opened.report(args.report, sample=args.sample, **writing, **_running(args)))
    found = opened.check(args.sample, device=args.device, **_running(args))
    if args.newest_good:
        print(f"ckptlab: {printable(found.attrs['verdict'])}", file=sys.stderr)
        if (path := found.attrs["newest_good"]) is None:
            return FOUND_FAULT
        show(args, path, {}, True, path=opened.path, **found.attrs)
        return 0
    tables = {"findings": found, "steps": opened.steps, "history": opened.history(args.sample)} if args.json else {}
    show(args, run_text(opened.path, opened.steps, found), tables, True, path=opened.path, **found.attrs)
    return FOUND_FAULT if "error" in set(found["severity"]) else 0


def _job_options(args: argparse.Namespace, own: Iterable[Option]) -> dict[str, Any]:
    return _values(args, (*own, *JOB_OPTIONS)) | _running(args) | {"storage_options": _storage_options(args)}


def merge(args: argparse.Namespace) -> int:
    result = _open(args).merge(args.out, **_job_options(args, merge_options()))
    show(args, result, {}, True, **vars(result))
    return 0


def average(args: argparse.Namespace) -> int:
    from ckptlab.api import averaging

    checkpoints = [_open(args, source) for source in args.source]
    result = averaging.average(checkpoints, args.out, args.weights, **_job_options(args, merge_options()))
    show(args, result, {}, True, **vars(result))
    return 0


def combine(args: argparse.Namespace) -> int:
    from ckptlab.api import combining
    from ckptlab.transforms.combine import OPTIONS

    models = [source if HubModel.named(source) else _open(args, source) for source in args.source]
    options = _job_options(args, [*OPTIONS, *merge_options()])
    if args.base and not HubModel.named(args.base):  # it has the models' hints, and is not of their step
        options["base"] = open(args.base, **_opening(args))
    result = combining.combine(models, args.out, **options)
    show(args, result, {}, True, **vars(result))
    return 0


def reshape(args: argparse.Namespace) -> int:
    ck = _open(args)
    own = own_format(ck._index)  # so that the preview is of what the same line writes, given OUT
    options = _values(args, RESHAPE_OPTIONS)
    options["format"] = args.format or (own if own in WRITERS else None)
    plan = ck.reshape(**options)
    if args.out and not args.dry_run:
        result = plan.write(args.out, **_job_options(args, WRITE_OPTIONS))
        show(args, result, {}, True, **vars(result))
        return 0
    subject: Any = plan.write(args.out, args.format, dry_run=True) if args.dry_run or args.format else plan
    tables = {name: getattr(subject, name) for name in ("ranks" if subject is plan else "files", "problems")}
    show(args, subject, tables, False, topology=vars(plan.topology))
    return FOUND_FAULT if "error" in set(subject.problems["severity"]) else 0


def stats(args: argparse.Namespace) -> int:
    ck = _open(args)
    matched = matching(ck.path, ck._view.states, "include", args.include)
    names = [name for name in ck.tensors["name"].unique() if name in matched] if args.include else None
    frame = ck.stats(names, args.state, args.by, device=args.device, **_running(args))
    broken = int((frame["nans"] + frame["infs"] > 0).sum())
    summary = f"{ck.path}: {plural(len(frame), 'row')}, " + f"{broken or 'none'} with NaN or infinity"
    tables = {} if args.json else {"statistics": rounded(frame.drop(columns="layer", errors="ignore"))}
    show(args, printable(summary), tables, True, path=ck.path, by=args.by, stats=records(frame))
    return 0


def diff(args: argparse.Namespace) -> int:
    from ckptlab.api import comparing

    a, b = (_open(args, source) for source in args.source)
    frame = comparing.diff(a, b, args.state, allow=args.allow or (), device=args.device, **_running(args))
    kinds, refused = frame["kind"].value_counts().to_dict(), frame[~frame["allowed"]]
    summary = "Tensors: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    if args.allow:
        summary += f"\nNot allowed: {len(refused) or 'none'}"
    if kinds.keys() <= {"only_a", "only_b"}:
        summary += "\nThe two have no name in common, so nothing was compared."
    columns = ["name", "kind", "detail", "max_abs_diff", "relative_diff"]
    if args.allow:  # a cast or padding may be all that is not allowed
        columns += [f"{fact}_{side}" for fact in ("dtype", "shape") for side in "ab"]
    tables = {} if args.json or refused.empty else {"differences": rounded(refused[columns], 3)}
    show(args, summary, tables, False, a=a.path, b=b.path, kinds=kinds, tensors=records(frame))
    return FOUND_FAULT if len(refused) else 0


def report(args: argparse.Namespace) -> int:
    from ckptlab.api import reporting

    degrees, parts = _values(args, DEGREES).values(), _values(args, REPORT_OPTIONS)
    output = Output(args.out, args.overwrite, True, _storage_options(args))
    if all(degree is None for degree in degrees):
        job = JobOptions(args.device, **_running(args))
        path, findings = reporting.report_on(args.source, args.tag, _opening(args)["hints"], output, parts, job)
    elif any(parts.values()):
        raise CkptlabError("A report of a reshape reads no data. Drop --deep, --stats and --diff, or the degrees.")
    else:
        plan = _open(args).reshape(*degrees)
        path = plan.report(args.out, overwrite=args.overwrite, storage_options=output.storage_options)
        findings = plan.problems
    errors = int((findings["severity"] == "error").sum())
    show(args, f"Wrote {path}" + f", with {plural(errors, 'error')}" * bool(errors), {}, True, path=path, errors=errors)
    return FOUND_FAULT if errors else 0
