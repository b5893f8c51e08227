"""torch.save and safetensors files, written by the real libraries."""

import argparse
import enum
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from cases import assert_same, case, identical
from safetensors.torch import load_file, save_file, save_model

import ckptlab
from ckptlab import CkptlabError


def saved(tmp_path, value, **options):
    torch.save(value, tmp_path / "file.pt", **options)
    return ckptlab.open(tmp_path / "file.pt")


class Runs:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_no_code_runs_and_the_tensors_still_read(tmp_path, zipped, protocol):
    mark, weight = tmp_path / "mark", torch.randn(3, 4)
    calls = [Runs(os.mkdir, str(mark)), Runs(exec, f"open({str(mark)!r}, 'w')")]
    options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
    assert_same(saved(tmp_path, {"model": {"w": weight}, "hooks": calls}, **options).state_dict(), {"w": weight})
    assert not mark.exists()


def test_saved_settings_become_plain_data(tmp_path):
    args = argparse.Namespace(colour=Colour.RED, dtype=torch.bfloat16, lr=np.float32(0.5), sizes=np.arange(3))
    ck = saved(tmp_path, {"model": {"w": torch.ones(2)}, "args": args, "step": torch.tensor(7)})
    assert ck.metadata["args"] == {"colour": "red", "dtype": "torch.bfloat16", "lr": 0.5, "sizes": [0, 1, 2]}
    assert ck.step == 7


def test_opening_and_merging_import_neither_torch_nor_pandas_and_patch_nothing(tmp_path):
    script = (
        "import pickle, sys; before = dict(vars(pickle)); import ckptlab;"
        "ckptlab.open(sys.argv[1]).merge(sys.argv[2], progress=False);"
        "assert dict(vars(pickle)) == before; print(sorted({'torch', 'pandas', 'plotly'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", script, case("ds-zero0-bf16-dp2").path, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_file_that_was_zipped_again_reads_and_merges_right(tmp_path):
    weights = {"big": torch.randn(700, 900).t(), "small": torch.arange(5)}
    torch.save(weights, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as old, zipfile.ZipFile(tmp_path / "again.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    ck = ckptlab.open(tmp_path / "again.pt")
    assert identical(ck.tensor("big", index=(slice(None), slice(600, 650))), weights["big"][:, 600:650])
    assert_same(load_file(ck.merge(tmp_path / "out", progress=False).files[0]), weights)


def test_views_with_flags_are_resolved(tmp_path):
    z = torch.randn(5, dtype=torch.complex64)
    views = {"conj": z.conj(), "both": z.clone().conj()._neg_view(), "int": torch.arange(4)._neg_view()}
    assert_same(saved(tmp_path, views).state_dict(), views)


def test_a_pickled_module_gives_its_state_dict(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    assert_same(saved(tmp_path, model).state_dict(), model.state_dict())


def test_wrapper_prefixes_are_dropped(tmp_path):
    weights = {"module._orig_mod.a.weight": torch.ones(2), "module._orig_mod.b.weight": torch.zeros(2)}
    assert list(saved(tmp_path, weights).state_dict()) == ["a.weight", "b.weight"]


def test_a_second_set_of_weights_is_named_and_can_be_chosen(tmp_path):
    ck = saved(tmp_path, {"model": {"w": torch.zeros(2)}, "ema": {"w": torch.ones(2)}})
    assert "'ema'" in ck.assumptions[0]
    assert ck.tensor("w").tolist() == [0, 0]
    assert ckptlab.open(ck.path, hints={"weights_key": "ema"}).tensor("w").tolist() == [1, 1]


def test_a_tie_that_save_model_dropped_comes_back(tmp_path):
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 3), "b": torch.nn.Linear(3, 3)})
    model["b"].weight = model["a"].weight
    save_model(model, tmp_path / "tied.safetensors")
    assert_same(ckptlab.open(tmp_path / "tied.safetensors").state_dict(), model.state_dict())


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod"])
def test_a_dropped_tie_of_a_wrapped_model_comes_back(wrapper, tmp_path):
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 3), "b": torch.nn.Linear(3, 3)})
    model["b"].weight = model["a"].weight
    save_model(torch.nn.ModuleDict({wrapper: model}), tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert_same(ckptlab.open(path).state_dict(), model.state_dict())


def trained(*groups):
    optimizer = torch.optim.Adam([{"params": group} for group in groups])
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def test_positional_state_follows_names_then_the_hint_then_an_assumption(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    backwards = list(model.named_parameters())[::-1]
    for members, hints in (
        (backwards, None),
        ([p for _, p in backwards], {"optimizer_groups": [["1.weight", "0.weight"]]}),
    ):
        optimizer = trained(members)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "file.pt")
        ck = ckptlab.open(tmp_path / "file.pt", hints=hints)
        assert identical(ck.tensor("0.weight", "exp_avg"), optimizer.state[model[0].weight]["exp_avg"])
        assert ck.assumptions == []
    assert "optimizer_groups" in ckptlab.open(tmp_path / "file.pt").assumptions[0]
    with pytest.raises(CkptlabError, match="does not fit"):
        ckptlab.open(tmp_path / "file.pt", hints={"optimizer_groups": [["0.weight"]]})


def test_state_that_could_be_either_parameters_stays_unnamed(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    ck = saved(tmp_path, {"model": model.state_dict(), "optimizer": trained([model[1].weight]).state_dict()})
    assert set(ck.tensors["state"]) == {"weight", "unnamed"}


def test_a_sparse_tensor_is_refused_and_not_dropped(tmp_path):
    with pytest.raises(CkptlabError, match=r"'sparse'.*not read"):
        saved(tmp_path, {"dense": torch.ones(2), "sparse": torch.eye(3).to_sparse()})


def test_the_container_is_told_by_content(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "misnamed.pt")
    assert ckptlab.open(tmp_path / "misnamed.pt").format == "safetensors"


@pytest.mark.parametrize("name", ["torch-legacy", "torch-odd-tensors", "hf-peft-lora"])
def test_a_file_cut_anywhere_is_an_error_that_names_it(tmp_path, name):
    source = next(
        path for path in (case(name).folder / "checkpoint").iterdir() if path.suffix in (".pt", ".safetensors")
    )
    data = source.read_bytes()
    for length in (0, 3, 9, 20, 300, len(data) // 2, len(data) - 1):
        (tmp_path / "cut.pt").write_bytes(data[:length])
        with pytest.raises(CkptlabError, match=r"cut\.pt"):
            ckptlab.open(tmp_path / "cut.pt")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (pickle.dumps([1]), "file.pt")],
)
def test_what_is_no_checkpoint_says_why(tmp_path, content, cause):
    (tmp_path / "file.pt").write_bytes(content)
    with pytest.raises(CkptlabError, match=cause):
        ckptlab.open(tmp_path / "file.pt")


def test_a_file_saved_over_after_opening_is_not_read_at_stale_offsets(tmp_path):
    ck = saved(tmp_path, {"w": torch.zeros(4)})
    torch.save({"other": torch.ones(9), "w": torch.ones(4)}, tmp_path / "next.pt")
    shutil.move(tmp_path / "next.pt", tmp_path / "file.pt")
    with pytest.raises(CkptlabError, match="changed since"):
        ck.tensor("w")
