"""DeepSpeed's traps: what the files do not say, and how that is shown."""

import collections
import pickle
import types

import pytest
import torch
from cases import assert_same, case, identical

import ckptlab
from ckptlab import CkptlabError


def test_zero3_has_masters_and_no_weights_but_frozen_ones():
    frame = case("ds-zero3-lora-dp3").open().tensors
    states = frame.groupby(frame["name"].str.contains("lora_"))["state"].agg(set)
    assert states.to_dict() == {False: {"weight"}, True: {"master", "exp_avg", "exp_avg_sq"}}


def test_a_tie_that_only_the_storage_shows_is_counted_once():
    frame = case("ds-0.9-zero2-bf16-dp3").open().tensors
    alias = frame[frame["name"] == "lm_head.weight"]
    assert set(alias["tied_to"]) == {"transformer.wte.weight"}
    assert alias["bytes"].sum() == 0


def test_each_ranks_batch_norm_statistics_are_copies():
    shards = case("ds-zero3-buffers-dp3").open().shards
    assert list(shards[shards["name"] == "blocks.0.1.running_mean"]["role"]) == ["primary", "copy", "copy"]


@pytest.mark.parametrize("name", ["ds-zero0-bf16-dp2", "ds-zero0-fp16-fused-dp2"])
def test_nameless_masters_are_named_by_rounding_with_no_hint(name):
    ck = case(name).open(hints=None)
    assert ck.assumptions == []
    assert_same(ck.state_dict(), case(name).weights())
    assert all(identical(ck.tensor(*key), want) for key, want in case(name).moments().items())


def test_a_merge_warns_of_masters_that_it_cannot_name(tmp_path):
    copy = case("ds-zero0-fp16-fused-dp2").copy(tmp_path)
    saved = torch.load(path := copy.file("*model_states.pt"), weights_only=False)
    saved["optimizer"]["fp32_groups_flat"][0].data.neg_()
    torch.save(saved, path)
    with pytest.warns(ckptlab.CkptlabWarning, match="masters do not round"):
        copy.open(hints=None).merge(tmp_path / "out", progress=False)


def test_uneven_stages_are_found_from_the_size_of_each_optimizer():
    plain = case("ds3d-plain-pp3-dp2")
    bounds, layers = plain.facts["truth"]["stage_bounds"], plain.open().layers
    assert [bounds[row.pp_rank] <= int(row.layer) < bounds[row.pp_rank + 1] for row in layers.itertuples()] == [
        True
    ] * 8


def test_the_qkv_order_is_an_assumption_that_a_merge_repeats(tmp_path):
    thirds = case("ds3d-gpt-qkv-thirds-tp2")
    assert thirds.open().assumptions == []
    with pytest.warns(ckptlab.CkptlabWarning, match="qkv_layout='blocks'"):
        result = thirds.open(hints=None).merge(tmp_path / "out", progress=False)
    assert "qkv_layout" in result.assumptions[0]


def test_drifted_norms_are_reported():
    assert any(
        "differ between tensor ranks" in text for text in case("ds3d-bloom-tp2-pp2-dp2-drift").open().assumptions
    )


def test_without_optimizer_files_the_weights_open_and_that_is_said(tmp_path):
    copy = case("ds-0.9-zero2-bf16-dp3").copy(tmp_path)
    for file in list(copy.path.rglob("*optim_states.pt")):
        file.unlink()
    assert "weights alone" in copy.open().assumptions[0]
    assert_same(copy.open().state_dict(), {name: value.bfloat16() for name, value in copy.weights().items()})


@pytest.fixture
def unknown_model(tmp_path):
    """Two tensor ranks of a model whose names follow no convention."""
    whole = {"mix.weight": torch.randn(4, 6), "gain": torch.randn(4)}
    for rank, part in enumerate(whole["mix.weight"].chunk(2, 1)):
        state = {"module": whole | {"mix.weight": part}, "mp_world_size": 2, "dp_world_size": 1}
        torch.save(state, tmp_path / f"mp_rank_{rank:02d}_model_states.pt")
    return tmp_path, whole


def test_a_cut_with_no_evidence_is_refused_until_it_is_hinted(unknown_model):
    path, whole = unknown_model
    with pytest.raises(CkptlabError, match=r"'mix\.weight'.*'split_axis'"):
        ckptlab.open(path)
    assert_same(ckptlab.open(path, hints={"split_axis": {"mix.*": 1}}).state_dict(), whole)


@pytest.mark.parametrize(("axes", "message"), [({"gain": 0}, "leaves it out"), ({"mix.weight": 2}, "cannot be")])
def test_a_hint_that_the_files_contradict_is_refused(unknown_model, axes, message):
    with pytest.raises(CkptlabError, match=message):
        ckptlab.open(unknown_model[0], hints={"split_axis": axes})


def test_layers_sort_in_model_order():
    layers = case("hf-sharded-safetensors").open().layers.sample(frac=1, random_state=0).sort_values("layer")
    assert list(layers["layer"]) == ["embedding", "0", "1", "model.norm", "head"]
    assert layers["parameters"].sum() == 8880  # as transformers counted them, in the index


def test_experts_lie_with_the_ranks_that_hold_them():
    shards = case("ds3d-moe-ep2-dp4-zero2").open().shards
    for expert, ep_rank in ((0, 0), (1, 0), (2, 1), (3, 1)):
        assert set(shards[shards["name"].str.contains(f"deepspeed_experts.{expert}.")]["ep_rank"]) == {ep_rank}


def test_autotp_shards_may_be_unequal():
    ck = case("ds3d-autotp-llama-tp2-dp2-zero2").open()
    weight = ck.shards.query("name == 'model.layers.0.self_attn.q_proj.weight' and state == 'weight'")
    assert list(weight["shape"]) == [(16, 24), (8, 24)]
    assert ck.assumptions == []


def test_optimizer_groups_say_which_parameters_decay():
    source = case("ds-0.16-zero3-bf16-dp4")  # its sub groups are no groups
    groups, weights = source.open().optimizer_groups, source.weights()
    assert list(groups["weight_decay"]) == [0.1, 0.0]
    assert set(groups["names"][0]) == {name for name, value in weights.items() if value.ndim == 2}
    assert groups["parameters"].sum() == sum(value.numel() for value in weights.values())
    assert groups["betas"][0] == [0.9, 0.999]


def assert_swap_is_seen(run):
    first, second = (next(run.rglob(f"*rank_{rank}_mp*optim_states.pt")) for rank in (1, 2))
    aside = first.rename(run / "aside")
    second.rename(first)
    aside.rename(second)
    findings = ckptlab.check(run)
    assert set(findings["file"][findings["code"] == "foreign-file"]) == {str(first), str(second)}
    with pytest.raises(CkptlabError, match="own name back"):
        ckptlab.open(run)


@pytest.mark.parametrize("name", ["ds-0.16-zero3-bf16-dp4", "ds-zero2-bf16-dp4-accum2"])
def test_swapped_optimizer_files_show_by_the_names_in_their_zips(name, tmp_path):
    assert_swap_is_seen(case(name).copy(tmp_path).path)


def test_swapped_optimizer_files_with_nameless_zips_show_by_their_slices(tmp_path):
    case("ds-0.9-zero2-bf16-dp3").open().reshape(dp=4).write(tmp_path / "out", progress=False)
    assert_swap_is_seen(tmp_path / "out")


def as_early_release(name, folder, listing):
    """Edit a save as up to 0.5, where the optimizer files have the names, as `listing` gives them."""
    copy = case(name).copy(folder)
    loader = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutDeepSpeed)
    for path in sorted(copy.path.rglob("*_states.pt"), key=lambda path: "optim" in path.name):
        saved = torch.load(path, weights_only=False, pickle_module=loader) | {"ds_version": "0.5.2"}
        if "module" in saved:
            shapes = saved.pop("param_shapes")
        else:
            saved["optimizer_state_dict"].pop("param_slice_mappings", None)
            saved["param_shapes"] = listing(shapes)
        torch.save(saved, path)
    return copy.path


class WithoutDeepSpeed(pickle.Unpickler):
    def find_class(self, module, name):
        if not module.startswith("deepspeed"):
            return super().find_class(module, name)
        return int if name == "ZeroStageEnum" else collections.UserDict if name != "fragment_address" else Address


class Address:
    pass


def one_list(groups):
    return {name: shape for group in groups for name, shape in group.items()}


@pytest.mark.parametrize("listing", [list, one_list])
@pytest.mark.parametrize("name", ["ds-0.9-zero2-bf16-dp3", "ds-0.16-zero3-bf16-dp4"])
def test_early_releases_name_the_parameters_in_the_optimizer_files(tmp_path, name, listing):
    ck = ckptlab.open(as_early_release(name, tmp_path, listing))
    assert_same(ck.state_dict(), case(name).weights())
    assert all(identical(ck.tensor(*key), want) for key, want in case(name).moments().items())


@pytest.mark.parametrize("listing", [lambda groups: None, lambda groups: dict(reversed(one_list(groups).items()))])
def test_early_masters_that_cannot_be_named_leave_the_weights(tmp_path, listing):
    ck = ckptlab.open(as_early_release(name := "ds-0.9-zero2-bf16-dp3", tmp_path, listing))
    assert set(ck.tensors["state"]) == {"weight", "unnamed"}
    assert_same(ck.state_dict(), {key: value.bfloat16() for key, value in case(name).weights().items()})
