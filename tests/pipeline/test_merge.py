"""Merging: casts, progress, and what is left when it goes wrong."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch
from cases import assert_same, case, fingerprint
from safetensors.torch import load_file

import ckptlab
from ckptlab import CkptlabError
from ckptlab.core.regions import spans
from ckptlab.engine.steps import Layout
from ckptlab.errors import CancelledError
from ckptlab.formats.weight_files import weight_files

SOURCE = case("ds-zero3-buffers-dp3")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(autouse=True)
def small_tasks(set_limits):
    set_limits(task_bytes=1000)


def merged(ck, out, **options):
    return load_file(ck.merge(out, **{"progress": False} | options).files[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), (torch.float16,) * 2, ("float64", torch.float64)]
)
def test_casts_are_torchs_and_leave_integers_alone(tmp_path, name, dtype, device):
    want = {key: value.to(dtype) if value.is_floating_point() else value for key, value in SOURCE.weights().items()}
    assert_same(merged(SOURCE.open(), tmp_path / "out", dtype=name, device=device), want)


def test_a_value_that_overflows_is_an_error_that_names_the_tensor(tmp_path):
    torch.save({"fine": torch.tensor([torch.inf, torch.nan]), "large": torch.tensor([1.0, 7e4])}, tmp_path / "file.pt")
    with pytest.raises(CkptlabError, match="'large' holds 7e"):
        merged(ckptlab.open(tmp_path / "file.pt"), tmp_path / "out", dtype="fp16")
    assert os.listdir(tmp_path) == ["file.pt"]


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"device": "tpu"}, {"device": "cuda:99"}, {"format": "gguf"}])
def test_a_bad_option_writes_nothing(tmp_path, options):
    with pytest.raises(CkptlabError, match=next(iter(options.values()))):
        merged(SOURCE.open(), tmp_path / "out", **options)
    assert os.listdir(tmp_path) == []


def test_progress_rises_to_the_size_of_the_output(tmp_path, capsys):
    seen = []
    result = SOURCE.open().merge(tmp_path / "a", progress=lambda *state: seen.append(state))
    assert seen == sorted(seen)
    assert seen[-1] == (result.bytes, result.bytes)
    SOURCE.open().merge(tmp_path / "b")
    assert "100%" in capsys.readouterr().err


def test_a_cancelled_merge_leaves_nothing(tmp_path):
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        SOURCE.open().merge(tmp_path / "new" / "out", cancel=cancel, progress=lambda *_: cancel.set())
    assert os.listdir(tmp_path) == []


def test_an_interrupted_merge_keeps_the_output_that_it_would_replace(tmp_path):
    merged(SOURCE.open(), tmp_path / "out")
    before = fingerprint(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SOURCE.open().merge(tmp_path / "out", "bf16", overwrite=True, progress=interrupt)
    assert fingerprint(tmp_path) == before


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_a_disk_that_fills_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwrite", failing(errno.ENOSPC))
    with pytest.raises(CkptlabError, match="Free some space"):
        merged(SOURCE.open(), tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_too_little_disk_is_refused_before_starting(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CkptlabError, match="has 10 B free"):
        merged(SOURCE.open(), tmp_path / "out")


def test_a_source_cut_after_opening_fails_the_merge(tmp_path):
    copy = SOURCE.copy(tmp_path)
    ck, file = copy.open(), copy.file("*pp_rank_1_*optim*")
    os.truncate(file, 1000)
    with pytest.raises(CkptlabError, match=file.name):
        merged(ck, tmp_path / "out")
    assert os.listdir(tmp_path) == [copy.name]


def test_an_existing_output_is_replaced_only_on_request(tmp_path):
    (tmp_path / "out").mkdir()
    merged(SOURCE.open(), tmp_path / "out")  # an empty folder is no loss
    with pytest.raises(CkptlabError, match="already exists"):
        merged(SOURCE.open(), tmp_path / "out")
    assert merged(SOURCE.open(), tmp_path / "out", dtype="bf16", overwrite=True)["head.weight"].dtype == torch.bfloat16
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("out", [".", "..", "global_step3", "merged", "latest", "../../link", "../../link/merged"])
def test_the_source_is_never_written_to(tmp_path, out):
    copy = SOURCE.copy(tmp_path)
    (tmp_path / "link").symlink_to(copy.path)
    before = fingerprint(tmp_path)
    with pytest.raises(CkptlabError, match="never changed"):
        merged(copy.open(), copy.path / out, overwrite=True)
    assert fingerprint(tmp_path) == before


def test_the_folder_that_a_linked_source_points_into_is_never_replaced(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    torch.save({"w": torch.ones(2)}, tmp_path / "blobs" / "abc")
    (tmp_path / "snapshot" / "pytorch_model.bin").symlink_to(tmp_path / "blobs" / "abc")
    with pytest.raises(CkptlabError, match="holds the source"):
        merged(ckptlab.open(tmp_path / "snapshot"), tmp_path / "blobs", overwrite=True)


def test_tasks_are_bounded_plain_data(set_limits):
    set_limits(task_bytes=4000)
    (file,) = weight_files(SOURCE.open()._view.in_state(None).tensors(), "safetensors", None)
    layout = Layout(file.segments)
    made = [step for span in spans(0, file.nbytes, 4000) for step in layout.steps(*span, False)[0]]
    assert sum(step.nbytes for step in made) == file.nbytes
    assert max(step.nbytes for step in made) <= 4000
    assert pickle.loads(pickle.dumps(made)) == made


def test_memory_does_not_grow_with_a_strided_tensor(tmp_path, set_limits):
    set_limits(task_bytes=2**18, scratch_bytes=2**18)
    weight = torch.randn(2048, 2048).t()
    torch.save({"w": weight}, tmp_path / "file.pt")
    tracemalloc.start()
    try:
        result = ckptlab.open(tmp_path / "file.pt").merge(tmp_path / "out", progress=False, sync=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2
    assert_same(load_file(result.files[0]), {"w": weight})


def test_a_plain_merge_imports_no_other_reader_and_no_transform_that_it_does_not_apply(tmp_path):
    script = "import sys, ckptlab; ckptlab.open(sys.argv[1]).merge(sys.argv[2], progress=False); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script, SOURCE.path, tmp_path], text=True).split())
    assert {"ckptlab.formats.deepspeed.reader", "ckptlab.transforms.select"} <= imported
    readers = {f"ckptlab.formats.{name}" for name in ("dcp.reader", "megatron.legacy", "paddle.static", "modelscope")}
    assert not imported & {*readers, "ckptlab.transforms.lora", "ckptlab.transforms.like"}
