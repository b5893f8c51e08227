"""The manual's examples run, its links lead somewhere, and it has every public name and column."""

import doctest
import functools
import inspect
import re
import shutil
from pathlib import Path

import pytest

import ckptlab
from ckptlab import bundled
from ckptlab.cli.arguments import parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"`([^`]+)`")
SIGNATURE = re.compile(r"(ckptlab|ck|plan)\.([\w.]+)\((.*?)(,? ?\.\.\.)?\)")

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def documented():
    """Every word that the manual sets as code. The architecture is no part of the manual."""
    pages = [page for page in PAGES if page.name != "architecture.md"]
    code = " ".join(span for page in pages for span in CODE.findall(prose(page)) + FENCED.findall(read(page)))
    return set(re.findall(r"\w+", code)) | set(re.findall(r"--[\w-]+", code))


@pytest.fixture(scope="module")
def ck():
    return ckptlab.open(bundled.samples()["deepspeed-3d-gpt"])


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(read(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_ckpts", tmp_path / "sample_ckpts", copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    text, namespace = read(page), {"ckptlab": ckptlab}
    for example in EXAMPLE.finditer(text):
        line = text.count("\n", 0, example.start(1))
        if example[1].startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(example[1], namespace, page.name, str(page), line)
            assert not doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed
            namespace |= session.globs
        else:
            exec(compile("\n" * line + example[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def public_names(thing):
    """Its attributes, and the arguments of those that are functions."""
    lookup = getattr if inspect.ismodule(thing) else inspect.getattr_static  # the package loads its names on use
    for name in getattr(thing, "__all__", None) or dir(thing):
        if not name.startswith("_"):
            yield name
            member = lookup(thing, name)
            if inspect.isfunction(member):
                arguments = inspect.signature(member).parameters.values()
                yield from (one.name for one in arguments if one.name != "self" and "*" not in str(one)[:1])


def test_every_public_name_is_documented(documented, ck, tmp_path):
    plan, programs = ck.reshape(dp=1), ckptlab.open_programs(bundled.programs())
    job = ckptlab.background(ck.merge, tmp_path / "merged")
    things = [ckptlab, ck, ck.plot, ck.topology, plan, plan.plot, plan.write(dry_run=True), job, job.result()]
    things += [programs, programs.plot, ckptlab.zero_config({})]
    missing = {f"{type(thing).__name__}: {name}" for thing in things for name in set(public_names(thing)) - documented}
    assert not missing, sorted(missing)


def parameters(signature):
    """Each parameter's name, default and kind."""
    return [str(one.replace(annotation=one.empty)) + f" {one.kind.name}" for one in signature.parameters.values()]


def test_the_signatures_in_the_reference_are_true(ck):
    """A signature is given whole, or up to a `...` that stands for the rest."""
    plan = ck.reshape(dp=1)
    owners = {"ckptlab": ckptlab, "ck": ck, "plan": plan}
    spans = (" ".join(span.split()) for span in CODE.findall(prose(ROOT / "docs/reference.md")))
    calls = [call for span in spans if (call := SIGNATURE.fullmatch(span))]
    assert len(calls) > 30
    false = []
    for call in calls:
        owner, path, listed, rest = call.groups()
        actual = parameters(inspect.signature(functools.reduce(getattr, path.split("."), owners[owner])))
        written = parameters(inspect.signature(eval(f"lambda {listed}: None")))
        if written != (actual[: len(written)] if rest else actual):
            false.append(f"{call[0]} is {actual}")
    assert not false, "\n".join(false)


def test_every_command_and_flag_is_documented(documented):
    commands = next(action.choices for action in parser()._actions if action.choices)
    flags = {flag for command in commands.values() for flag in re.findall(r"--[\w-]+", command.format_usage())}
    assert sorted({*commands, *flags} - documented) == []


def test_every_column_is_documented(documented, ck):
    plan, programs = ck.reshape(dp=1), ckptlab.open_programs(bundled.programs())
    frames = [ck.tensors, ck.layers, ck.shards, ck.ranks, ck.files, ck.lost, ck.check(), ck.memory()]
    frames += [ck.optimizer_groups.loc[:, :"names"]]  # the rest are the run's own settings
    frames += [ck.traffic(paper=True, bandwidth=1e9), ck.layouts(2, "80GB", illegal=True)]
    frames += [ck.stats(), ck.stats(by="rank"), ckptlab.diff(ck, ck), ckptlab.scan(ck.path)]
    frames += [plan.ranks, plan.layers, plan.shards, plan.transfers, plan.sources, plan.problems]
    frames += [plan.write(dry_run=True).files, ckptlab.zero_config({}).table, ckptlab.zero_config({}).check()]
    frames += [programs.ops, programs.owners, programs.fuse(), programs.check(), programs.traffic()]
    by_state = {f"{state}_bytes" for state in ck.tensors["state"]}  # the manual's <state>_bytes
    assert sorted({column for frame in frames for column in frame} - by_state - documented) == []
