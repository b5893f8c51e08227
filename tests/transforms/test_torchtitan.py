"""Exports of real torchtitan checkpoints are held to its own adapters, and imports to the keys that it saved."""

import json

import pytest
import titans
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckptlab
from ckptlab import bundled
from ckptlab.engine.tensors import LazyTensors
from ckptlab.transforms.convert import to_huggingface
from ckptlab.view.view import View

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning", "ignore:torch.distributed is disabled")

CURRENT = ["0.3.0-llama", "0.3.0-qwen3", "0.3.0-qwen3_moe"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return titans.unpacked(tmp_path_factory.mktemp("torchtitan"))


def step(runs, name):
    return next((runs / name).glob("step-*"))


def export(source, out, config, **options):
    result = ckptlab.open(source).merge(out, format="hf", config=config, **options)
    return load_file(out / "model.safetensors"), json.loads((out / "config.json").read_text()), result


def saved_keys(folder):
    items = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
    return {key: getattr(item, "size", None) for key, item in items}


def edited(source, out, change):
    """Save a copy of a checkpoint's weights, after `change` has had them."""
    weights = {key: torch.empty(size) for key, size in saved_keys(source).items() if size and "optimizer" not in key}
    dcp.load(weights, checkpoint_id=source, no_dist=True)
    change(weights)
    dcp.save(weights, checkpoint_id=out, no_dist=True)
    return out


@pytest.mark.parametrize("name", [name for name in CURRENT + titans.OTHER_RELEASES if name != "0.2.2-gpt_oss"])
def test_an_export_is_torchtitans_own_and_equals_its_source(runs, tmp_path, name):
    tensors, _, _ = export(step(runs, name), tmp_path / "hf", titans.config_of(name))
    torch.testing.assert_close(tensors, load_file(runs / name / "exported.safetensors"), rtol=0, atol=0)
    rows = ckptlab.diff(step(runs, name), tmp_path / "hf")
    assert {*rows["kind"]} == {"equal"}


def test_the_fused_moments_follow_their_weights(runs):
    view = to_huggingface(View.of(ckptlab.open(step(runs, "0.3.0-llama"))._index), titans.CONFIGS["llama"])
    moments = dict(LazyTensors(view.in_state("exp_avg"), "moments"))
    torch.testing.assert_close(moments, load_file(runs / "0.3.0-llama/exp_avg.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("release", ["0.2.2", "0.3.0", "0.4.0"])
def test_what_no_file_records_is_assumed_unless_a_whole_config_says(runs, tmp_path, release):
    source = step(runs, f"{release}-llama")
    _, config, result = export(source, tmp_path / "guessed", titans.CONFIGS["llama"])
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["num_key_value_heads"]) == (5e5, 8, 2)
    assert any("rope_theta=500000.0, rope_scaling=" in text for text in result.assumptions)
    del config["rope_scaling"]
    _, config, result = export(source, tmp_path / "told", config)
    assert config["rope_scaling"] is None
    assert any("has rope_scaling=None, where torchtitan's usual" in text for text in result.assumptions)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("0.3.0-llama", {}, "number of attention heads"),
        ("0.3.0-llama", {"num_attention_heads": 4, "model_type": "qwen3"}, "qk_norm"),
        ("0.3.0-llama", {"num_attention_heads": 4, "tie_word_embeddings": True}, "tie_word_embeddings=True"),
        ("0.3.0-qwen3", {"model_type": "llama"}, "qk_norm"),
        ("0.3.0-qwen3_moe", {}, "how many experts"),
        ("0.4.0-deepseek_v3", titans.ROUTED, "sigmoid or a softmax"),
        ("0.4.0-deepseek_v3", titans.CONFIGS["deepseek_v3"] | {"scoring_func": "softmax"}, "scoring_func"),
        ("0.4.0-deepseek_v3", titans.ROUTED | {"model_type": "deepseek_v2"}, "routing bias that is not zero"),
    ],
)
def test_what_would_be_a_guess_or_another_model_is_refused(runs, tmp_path, name, config, message):
    with pytest.raises(ckptlab.CkptlabError, match=message):
        export(step(runs, name), tmp_path / "hf", config)


def test_a_trained_routing_bias_is_dropped_only_on_purpose(runs, tmp_path):
    bias = "layers.1.moe.expert_bias_E"
    source = edited(step(runs, "0.3.0-qwen3_moe"), tmp_path / "run", lambda weights: weights[bias][-1:].add_(1e-3))
    with pytest.raises(ckptlab.CkptlabError, match=f"not zero, '{bias}'"):
        export(source, tmp_path / "hf", titans.ROUTED)
    export(source, tmp_path / "hf", titans.ROUTED, exclude="*.expert_bias*")
    rows = ckptlab.diff(source, tmp_path / "hf")
    assert [*rows[rows["kind"] != "equal"]["name"]] == [bias]


def test_a_whole_config_leaves_nothing_to_assume(runs, tmp_path):
    source = step(runs, "0.4.0-deepseek_v3")
    _, config, _ = export(source, tmp_path / "guessed", titans.CONFIGS["deepseek_v3"])
    assert not export(source, tmp_path / "told", config)[2].assumptions


def test_groups_that_torchtitan_ranks_in_another_way_are_pointed_out(runs, tmp_path):
    config = titans.ROUTED | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    config |= {"n_group": 8, "topk_group": 3}
    result = export(step(runs, "0.4.0-deepseek_v3"), tmp_path / "hf", config, exclude="*.expert_bias*")[2]
    assert any("by its best 2 scores" in text for text in result.assumptions)


def test_like_gives_the_config_and_the_tie(runs, tmp_path):
    base, config, _ = export(step(runs, "0.3.0-qwen3"), tmp_path / "base", {})
    source = edited(step(runs, "0.3.0-qwen3"), tmp_path / "run", lambda _: None)
    tensors, own, _ = export(source, tmp_path / "hf", None, like=tmp_path / "base")
    torch.testing.assert_close(tensors, base, rtol=0, atol=0)
    assert own == config
    assert config["tie_word_embeddings"]


@pytest.mark.parametrize("name", ["0.3.0-qwen3_moe", "0.4.0-qwen3_moe", "0.2.2-qwen3_moe"])
def test_an_import_has_torchtitans_keys_and_exports_again(runs, tmp_path, name):
    tensors, config, _ = export(step(runs, name), tmp_path / "hf", titans.ROUTED | {"rope_theta": 5e6})
    plan = ckptlab.open(tmp_path / "hf").reshape(dp=3, tp=2, format="torchtitan")
    assert {"model-settings", "routing-bias"} <= {*plan.problems["code"]}
    assert len(plan.ranks) == 6
    flags = plan.write(tmp_path / "out", verify=True).launch_flags
    assert flags[:3] == ("--checkpoint.enable", "--checkpoint.initial_load_path", str(tmp_path / "out"))
    assert saved_keys(tmp_path / "out") == saved_keys(step(runs, "0.3.0-qwen3_moe"))
    again, own, _ = export(tmp_path / "out", tmp_path / "again", None)
    torch.testing.assert_close(again, tensors, rtol=0, atol=0)
    assert own == config


def test_an_import_takes_expert_ranks_and_a_vocabulary_that_tp_does_not_divide(tmp_path):
    source = ckptlab.open(bundled.samples()["megatron-qwen3-moe"])  # 93 tokens, at tp=2 and ep=2
    plan = source.reshape(format="torchtitan")
    assert not {"assumed-cut", "unknown-cut"} & {*plan.problems["code"]}
    assert plan.write(tmp_path / "out", verify=True).launch_flags[-2:] == ("--parallelism.expert_parallel_degree", "2")
    source.merge(tmp_path / "hf", format="hf", trim_vocab=True)
    assert {*ckptlab.diff(tmp_path / "hf", tmp_path / "out")["kind"]} == {"equal"}
    assert "experts" in {*source.reshape(dp=3, ep=3, format="torchtitan").problems["code"]}


def test_the_hint_for_heads_needs_none_for_the_keys(runs, tmp_path):
    source = ckptlab.open(step(runs, "0.3.0-llama"), hints={"heads": 4})
    source.merge(tmp_path / "hf", format="hf")
    truth = load_file(runs / "0.3.0-llama/exported.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), truth, rtol=0, atol=0)
    assert "unnamed-state" not in {*source.reshape(dp=2).problems["code"]}


@pytest.mark.parametrize("name", ["0.3.0-llama", "0.3.0-qwen3"])
def test_a_run_keeps_its_keys_in_a_reshape_and_through_megatron(runs, tmp_path, name):
    source, keys = ckptlab.open(step(runs, name)), saved_keys(step(runs, name))
    source.reshape(dp=2).write(tmp_path / "cut", "torchtitan", verify=True)
    assert saved_keys(tmp_path / "cut") == keys
    source.reshape().write(tmp_path / "megatron", "megatron-dist", config=titans.config_of(name))
    result = ckptlab.open(tmp_path / "megatron").reshape().write(tmp_path / "back", "torchtitan", verify=True)
    assert saved_keys(tmp_path / "back") == {key: size for key, size in keys.items() if "dataloader" not in key}
    assert result.launch_flags[-2:] == ("--checkpoint.exclude_from_loading", "dataloader")
    assert ckptlab.open(tmp_path / "back").step == 2
