"""The explorer on URLs. The store is in memory, and opens only to its key."""

import re
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from widgets.test_widgets import cells, messages, run, type_path

from ckptlab import bundled
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.errors import CkptlabError
from ckptlab.widgets import MergeTab, explore
from ckptlab.widgets.parts import descendants

SAMPLES = bundled.samples()
SECRET = "s3cr3t"
OPTIONS = {"key": SECRET}


class LockedFileSystem(MemoryFileSystem):
    """The key is an option, a URL's password or its query."""

    protocol = "locked"

    def __init__(self, key=None):
        if key != SECRET:
            raise PermissionError(13, "Access denied")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(path):
        return OPTIONS if SECRET in path else {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^locked://(.*@)?|\?.*", "", path))


fsspec.register_implementation("locked", LockedFileSystem, clobber=True)


@pytest.fixture
def top(tmp_path, monkeypatch):
    """The URL of a folder with two runs and some programs."""
    monkeypatch.chdir(tmp_path)
    memory, folder = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"
    for name, source in (("two", SAMPLES["deepspeed-zero2"]), ("three", SAMPLES["deepspeed-zero3"])):
        memory.put(str(source), f"{folder}/{name}", recursive=True)
    memory.put(str(bundled.programs()), f"{folder}/programs", recursive=True)
    yield f"locked://{folder}"
    memory.rm(folder, recursive=True)


def state(widget):
    """All that is sent to the page, and so may be saved with the notebook."""
    return "".join(str(one.get_state()) for one in descendants(widget))


def test_a_run_at_a_url_has_its_tab_and_its_report(top, tmp_path):
    fsspec.filesystem("memory").put(str(bundled.run()), f"{top.removeprefix('locked://')}/run", recursive=True)
    explorer = explore(f"{top}/run/checkpoint-30", OPTIONS)
    tab = explorer.select("Run")
    assert tab.findings.attrs["newest_good"] == f"{top}/run/checkpoint-50"
    assert f"open_run('{top}/run', storage_options=storage_options)" in tab.code.source
    assert SECRET not in state(explorer) + tab.run.report(tmp_path / "incident.md").read_text()
    with pytest.raises(CkptlabError, match="source"):
        tab.run.report(f"{top}/run/incident.md")


def test_every_tab_shows_a_url_with_python_that_names_the_options(top):
    explorer = explore(f"{top}/three", OPTIONS)
    for title in explorer.tabs:
        tab = explorer.select(title)
        assert 'role="alert"' not in messages(tab), title
        assert f"ckptlab.open('{top}/three/global_step3', storage_options=storage_options)" in tab.code.source
    exec(explorer.tabs["Ranks"].code.source, names := {"storage_options": OPTIONS})
    assert names["ck"].tensors.equals(explorer.checkpoint.tensors)
    assert SECRET not in state(explorer)
    explorer.load(SAMPLES["hf-sharded"])
    assert "storage_options" not in explorer.select("Ranks").code.source


def test_without_the_options_the_store_refuses(top):
    assert "Access denied" in messages(explore(f"{top}/three"))


def test_the_browser_walks_a_url(top):
    explorer = explore(f"{top}/three/global_step3", OPTIONS)
    explorer.header.toggles["Browse"].value = True
    browser = explorer.header.browser
    explorer.wait()
    assert browser.folder.value == f"{top}/three"
    browser.buttons["Up"].click()
    explorer.wait()
    assert cells(browser.folders.table, "folder") == ["programs", "three", "two"]
    assert cells(browser.found.table, "checkpoint")[-2:] == ["three/global_step3", "two/global_step3"]
    assert f"ckptlab.scan('{top}', storage_options=storage_options)" in browser.code.source
    browser.folders.table.pick(2)
    explorer.wait()
    assert SECRET not in state(explorer)
    browser.found.table.pick(0)
    explorer.wait()
    assert explorer.checkpoint.path == f"{top}/two/global_step3"


def test_the_browser_takes_a_typed_url(top):
    explorer = explore(SAMPLES["hf-sharded"])
    explorer.header.toggles["Browse"].value = True
    browser, url = explorer.header.browser, top.replace("locked", "memory")
    for typed in (f"{url}/nowhere", f"{url}/two/"):
        explorer.wait()
        message, browser.folder.value = messages(browser), typed
        browser.buttons["Go"].click()
    explorer.wait()
    assert "nowhere does not exist" in message
    assert (messages(browser), cells(browser.found.table, "verdict")) == ("", ["good"])


def test_damage_at_a_url_is_listed(top):
    memory = fsspec.filesystem("memory")
    memory.rm(memory.glob(f"{top.removeprefix('locked://')}/two/*/*pp_rank_1_*"))
    assert "missing-file" in cells(explore(f"{top}/two", OPTIONS).header.faults.table, "code")


def test_other_steps_and_programs_get_the_options_and_output_is_local(top, tmp_path):
    explorer = explore(f"{top}/three", OPTIONS)
    health, merge, traffic = map(explorer.select, ("Health", "Merge", "Traffic"))
    health.other.value = merge.others.value = f"{top}/two"
    assert "ckptlab-info" in run(health.comparer)
    assert "ckptlab-success" in run(merge.writer)
    assert (tmp_path / "ckptlab-output" / "three-global_step3-merged" / "model.safetensors").exists()
    traffic.which.value, traffic.programs.folder.value = "Paddle programs", f"{top}/programs"
    traffic.programs.button.click()
    explorer.wait()
    assert traffic.programs.programs.path == f"{top}/programs"
    for tab, name in ((health, "two"), (merge, "two"), (traffic, "programs")):
        assert f"'{top}/{name}', storage_options=storage_options)" in tab.code.source
    assert SECRET not in state(explorer)


@pytest.mark.parametrize("form", [f"locked://me:{SECRET}@{{}}", f"locked://{{}}?signature={SECRET}"])
def test_a_secret_in_a_url_is_used_and_not_shown(top, form):
    place = top.removeprefix("locked:///")
    explorer = explore(form.format(f"{place}/three"))
    assert explorer.header.path.value == f"locked://{place}/three"
    explorer.header.button.click()
    explorer.wait()
    health, merge = map(explorer.select, ("Health", "Merge"))
    health.other.value = merge.others.value = form.format(f"{place}/two")
    for _ in range(2):
        assert "ckptlab-info" in run(health.comparer)
    assert "ckptlab-success" in run(merge.writer)
    assert "nowhere" in type_path(explorer, form.format("nowhere"))
    assert SECRET not in state(explorer)


def test_an_output_url_is_passed_on_as_it_is(top, monkeypatch):
    outs, url = [], f"locked://me:{SECRET}@bucket//out"
    monkeypatch.setattr(Checkpoint, "merge", lambda _, out, **__: outs.append(out))
    monkeypatch.setattr(Checkpoint, "report", lambda _, out, **__: outs.append(out))
    tab = MergeTab(f"{top}/three", OPTIONS)
    tab.out.value = url
    run(tab.writer)
    header = explore(tab.checkpoint).header
    header.toggles["Report"].value = True
    header.report.out.value = f"{url}.html?version=1.0"
    header.report.format.label = "JSON"
    run(header.report.writer)
    assert outs == [url, f"{url}.json?version=1.0"]
    assert SECRET not in state(tab) + state(header)
