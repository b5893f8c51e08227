"""A head that the config ties, and that was saved with values of its own."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import assert_same
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab.core import tied_copies
from ckptlab.errors import HintError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CONFIG = {"model_type": "unheard_of", "architectures": ["OddForCausalLM"], "tie_word_embeddings": True}
QUIET = {"progress": False, "sync": False}
SAVERS = {
    "safetensors": lambda tensors, folder: save_file(tensors, folder / "model.safetensors"),
    "dcp": lambda tensors, folder: dcp.save({"model": tensors}, checkpoint_id=folder, no_dist=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=SAVERS)
def saved(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tied_copies, "SLAB_BYTES", 1000)

    def save(changed_row=None):
        embedding = torch.arange(8000.0).reshape(1000, 8)
        tensors = {EMBEDDING: embedding, HEAD: embedding.clone()}
        if changed_row is not None:
            tensors[HEAD][changed_row, -1] += 1
        (folder := tmp_path / f"row-{changed_row}").mkdir()
        SAVERS[request.param](tensors, folder)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        return folder, tensors

    return save


@pytest.mark.parametrize("row", [500, 999])
def test_a_head_that_differs_in_one_late_row_is_never_lost(saved, tmp_path, row):
    (folder, tensors), out = saved(row), tmp_path / "out"
    ck = ckptlab.open(folder)
    for job in (
        lambda: ck.merge(out, **QUIET),
        lambda: ck.merge(out, format="hf", **QUIET),
        lambda: ck.reshape(dp=2, format="dcp").write(out, **QUIET),
        lambda: ckptlab.diff(saved()[0], ck),
    ):
        with pytest.raises(HintError, match="differ further on"):
            job()
        assert not out.exists()
    ckptlab.open(folder, hints={"ties": {}}).merge(out, **QUIET)
    assert_same(load_file(out / "model.safetensors"), tensors)


def test_a_true_copy_is_written_once(saved, tmp_path):
    folder, tensors = saved()
    ck = ckptlab.open(folder)
    ck.merge(tmp_path / "out", format="hf", **QUIET)
    assert_same(load_file(tmp_path / "out/model.safetensors"), {EMBEDDING: tensors[EMBEDDING]})
