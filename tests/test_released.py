"""What a release promised: the bytes that it wrote, and its public names, parameters, columns and flags.

`python tests/test_released.py` records them anew. That is right only for a new release, or to correct a wrong result.
"""

import argparse
import hashlib
import inspect
import json
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from cases import CASES, Case, case, contents
from sweeps import VARIED, sweep

import ckptlab
import ckptlab.bundled
import ckptlab.errors
import ckptlab.plots
from ckptlab.cli.arguments import parser

RECORDS = Path(__file__).parent / "released"
LARGER_CORPUS = Path(__file__).parents[2] / "shared/corpus"
EVERY_CASE = {one.name: one for one in (*(Case(p.parent) for p in LARGER_CORPUS.glob("*/case.json")), *CASES)}
QUIET = {"progress": False, "sync": False}
JOBS = {
    "merge": lambda ck, out: ck.merge(out, **QUIET),
    "merge to bf16": lambda ck, out: ck.merge(out, "bf16", "torch", **QUIET),
    "export": lambda ck, out: ck.merge(out, format="hf", **QUIET),
    "reshape": lambda ck, out: ck.reshape().write(out, **QUIET),
    "reshape to tp=1, dp=3": lambda ck, out: ck.reshape(tp=1, dp=3).write(out, **QUIET),
}


def meaning(name, content):
    """Return a file's bytes, or all that torch reads from DCP's metadata, which a pickle can spell in many ways."""
    if not name.endswith(".metadata"):
        return content
    read = vars(pickle.loads(content))
    places = sorted((str(vars(index)), str(vars(place))) for index, place in read["storage_data"].items())
    return repr(read | {"storage_data": places}).encode()


def hashes(one, folder):
    """Return a hash of each job's output. A job that is refused is left out."""
    found, checkpoint = {}, one.open()
    for job, run in JOBS.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                files = contents(run(checkpoint, folder / job).path)
        except ckptlab.CkptlabError:
            continue
        whole = b"".join(name.encode() + meaning(name, files[name]) for name in sorted(files))
        found[job] = hashlib.sha256(whole).hexdigest()[:16]
    return found


def described(name, thing):
    """Yield a line for a public thing, and for each of its parameters or columns."""
    yield name
    if hasattr(thing, "columns"):
        yield from (f"{name}[{column}]" for column in thing.columns)
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        for position, one in enumerate(inspect.signature(thing).parameters.values()):
            default = "" if one.default is one.empty else f"={one.default!r}"
            place = f"{position}: " * (one.kind is one.POSITIONAL_OR_KEYWORD)
            if one.kind is not one.VAR_KEYWORD:
                yield f"{name}({place}{one.name}{default})"


def public_surface(folder):
    ck = case("ds-zero2-bf16-dp4-accum2").open()
    plan, programs = ck.reshape(dp=2), ckptlab.open_programs(ckptlab.bundled.programs())
    job = ckptlab.background(ck.merge, folder / "merged")
    holders = {"ck": ck, "ck.plot": ck.plot, "ck.topology": ck.topology, "plan": plan, "plan.plot": plan.plot}
    holders |= {"result": job.result(), "job": job, "dry_run": plan.write(dry_run=True), "zero": ck.zero_config()}
    holders |= {"programs": programs, "programs.plot": programs.plot}
    things = {f"ckptlab.{name}": getattr(ckptlab, name) for name in ckptlab.__all__}
    things |= {f"ckptlab.errors.{name}": one for name, one in vars(ckptlab.errors).items() if name.endswith("Error")}
    things |= {f"ckptlab.bundled.{name}": getattr(ckptlab.bundled, name) for name in ("samples", "programs")}
    things |= {"ckptlab.plots.diff_by_layer": ckptlab.plots.diff_by_layer}
    for label, holder in holders.items():
        things |= {f"{label}.{name}": getattr(holder, name) for name in dir(holder) if not name.startswith("_")}
    sizes, quiet = {"micro_batch": 1, "seq_len": 8}, {"progress": False}
    things |= {"check()": ck.check(), "stats()": ck.stats(**quiet), "stats(by rank)": ck.stats(by="rank", **quiet)}
    things |= {"diff()": ckptlab.diff(ck, ck, **quiet), "scan()": ckptlab.scan(ck.path, **quiet)}
    things |= {"traffic()": ck.traffic(**sizes), "memory()": ck.memory(**sizes), "layouts()": ck.layouts(4, **sizes)}
    lines = [line for name, thing in things.items() for line in described(name, thing)]
    (verbs,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for verb, own in verbs.choices.items():
        lines += [f"$ ckptlab {verb} {flag}" for one in own._actions for flag in one.option_strings or [one.metavar]]
    return sorted(lines)


@pytest.mark.parametrize("name", sweep(sorted(EVERY_CASE), VARIED))
def test_jobs_write_the_bytes_that_they_did(name, tmp_path):
    recorded = json.loads((RECORDS / "hashes.json").read_text()).get(name)
    if recorded is None:
        pytest.skip("the case is newer than the release")
    found = hashes(EVERY_CASE[name], tmp_path)
    assert {job: found.get(job) for job in recorded} == recorded


@pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
def test_nothing_public_is_gone(tmp_path):
    assert set((RECORDS / "public.txt").read_text().splitlines()) - set(public_surface(tmp_path)) == set()


def test_the_documented_modules_need_no_import_of_their_own():
    script = "import ckptlab; print(ckptlab.bundled.samples.__name__, ckptlab.plots.diff_by_layer.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "samples diff_by_layer\n"


def test_no_hint_is_gone():
    names = "heads kv_heads vocab_size dp qkv_layout gated split_axis optimizer_groups ties weights_key"
    assert case("torch-legacy").open(hints=dict.fromkeys(names.split())).format == "torch"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: hashes(EVERY_CASE[name], Path(scratch, name)) for name in sorted(EVERY_CASE)}
        (RECORDS / "hashes.json").write_text(json.dumps(found, indent=1) + "\n")
        (RECORDS / "public.txt").write_text("\n".join(public_surface(Path(scratch))) + "\n")
