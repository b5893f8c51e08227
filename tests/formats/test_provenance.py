"""An output says how it was computed."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import ckptlab
from ckptlab.api.merging import merge_view

QUIET = {"progress": False, "sync": False}


@pytest.fixture
def source(tmp_path):
    save_file({"b": torch.ones(4), "a": torch.ones(4)}, tmp_path / "source.safetensors")
    return ckptlab.open(tmp_path / "source.safetensors")


@pytest.mark.parametrize("options", [{}, {"format": "torch"}, {"max_shard_size": 16}])
def test_the_record_is_read_back_shown_and_replaced_with_its_output(tmp_path, source, options):
    merge_view(source._view.recording("doubling", times=2), out := tmp_path / "out", **options, **QUIET)
    step = {"method": "doubling", "sources": [source.path], "settings": {"times": 2}}
    assert ckptlab.open(out).metadata["ckptlab"] == {"version": 1, "steps": [step]}
    assert f"Made by doubling (times=2) from {source.path}" in repr(ckptlab.open(out))
    source.merge(out, overwrite=True, **options, **QUIET)
    assert "ckptlab" not in ckptlab.open(out).metadata


def test_the_record_is_in_the_header_and_has_no_credentials(tmp_path, source):
    view = source._view.recording("x", ["s3://me:secret@bucket/a"], base="https://host/b?token=secret")
    (file,) = merge_view(view, tmp_path / "out", **QUIET).files
    with safe_open(file, "pt") as opened:
        (step,) = json.loads(opened.metadata()["ckptlab"])["steps"]
    assert (step["sources"], step["settings"]) == (["s3://bucket/a"], {"base": "https://host/b"})


@pytest.mark.parametrize("text", ["{", "3", '{"version": 2, "steps": 1}', '{"version": 1, "steps": [{"a": 1}]}'])
def test_a_record_that_cannot_be_read_does_not_stop_the_opening(tmp_path, text):
    save_file({"a": torch.ones(4)}, tmp_path / "model.safetensors", {"ckptlab": text})
    assert "Made by" not in repr(ckptlab.open(tmp_path))
