"""What `lab` does before there is a page. tests/browser starts it for real."""

import ast
import json
import shutil
import socket
import subprocess
import sys

import fsspec
import nbformat
import pytest

from ckptlab import bundled, launch
from ckptlab.errors import CkptlabError
from ckptlab.launch import lab
from ckptlab.launch.notebook import choose_folder, write_copy


def edit(path, change):
    notebook = nbformat.read(path, as_version=4)
    change(notebook.cells)
    nbformat.write(notebook, path)


def test_the_bundled_notebook_is_valid_and_has_no_output():
    notebook = nbformat.read(bundled.notebook("explore"), as_version=4)
    nbformat.validate(notebook)
    assert notebook.cells[0].outputs == []


def test_the_path_is_quoted_in_the_copy(tmp_path):
    source = '/runs/it\'s a "run"\\\n'
    code = nbformat.read(write_copy(tmp_path, source), as_version=4).cells[0].source
    assert [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)] == [source]


def test_a_copy_that_was_only_run_is_used_again(tmp_path):
    first = write_copy(tmp_path, "/one")
    edit(first, lambda cells: cells[0].outputs.append(nbformat.v4.new_output("stream", text="output")))
    edit(first, lambda cells: cells.append(nbformat.v4.new_code_cell("")))
    assert write_copy(tmp_path, "/two") == first
    assert "/two" in first.read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda path: edit(path, lambda cells: cells.append(nbformat.v4.new_code_cell("ck.tensors"))),
        lambda path: nbformat.write(nbformat.v4.new_notebook(), path),
        lambda path: path.write_text("not a notebook"),
    ],
    ids=["a new cell", "another notebook", "another file"],
)
def test_what_the_user_changed_is_never_overwritten(tmp_path, change):
    first = write_copy(tmp_path, None)
    change(first)
    theirs = first.read_bytes()
    assert write_copy(tmp_path, None).name == "ckptlab-explore-2.ipynb"
    assert first.read_bytes() == theirs


def test_the_notebook_is_not_put_inside_the_checkpoint(tmp_path, monkeypatch):
    step = tmp_path / "run" / "step"
    step.mkdir(parents=True)
    monkeypatch.chdir(step)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert choose_folder(None) == step
    assert choose_folder(str(step.parent)) == tmp_path


def test_the_notebook_is_not_put_inside_the_run_of_a_step(tmp_path, monkeypatch):
    run = shutil.copytree(bundled.samples()["deepspeed-zero2"], tmp_path / "run")
    monkeypatch.chdir(run)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert choose_folder(str(run / "global_step3")) == tmp_path
    assert choose_folder(str(next(run.rglob("*_model_states.pt")))) == tmp_path


def test_a_missing_path_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CkptlabError, match="nowhere does not exist"):
        lab("nowhere", browser=False)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory = fsspec.filesystem("memory")
    memory.pipe("/launch-test?signature=s3cr3t", b"")
    yield "memory://launch-test?signature=s3cr3t"
    memory.rm_file("/launch-test?signature=s3cr3t")


def test_credentials_reach_the_kernel_and_not_the_notebook(url, monkeypatch):
    def stop(notebook, _, environment):
        started.extend([notebook, environment])
        raise KeyboardInterrupt

    started = []
    monkeypatch.setattr(launch, "running_server", stop)
    monkeypatch.setenv("FSSPEC_MEMORY_KEY", "outranked")
    monkeypatch.setitem(fsspec.config.conf, "memory", {"key": "outranked", "region": "kept"})
    lab(url, browser=False, storage_options={"key": "s3cr3t", "client": {"retries": 2}})
    notebook, environment = started
    assert "s3cr3t" not in notebook.read_text()
    cell = nbformat.read(notebook, as_version=4).cells[0].source.replace("ckptlab.explore", "str")
    code = f"{cell}\nimport fsspec, json\nprint(json.dumps([explorer, fsspec.filesystem('memory').storage_options]))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert json.loads(printed) == [url, {"key": "s3cr3t", "client": {"retries": 2}, "region": "kept"}]


def test_options_that_cannot_reach_the_kernel_are_refused(url, tmp_path):
    for path, options, cause in ((None, {"key": "k"}, "Give a URL"), (url, {"session": object()}, "plain values")):
        with pytest.raises(CkptlabError, match=cause):
            lab(path, browser=False, storage_options=options)
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CkptlabError, match="port is in use"):
        lab(port=taken.getsockname()[1], browser=False)
