"""Converting between namings, both ways. tests/peers/test_families.py has transformers judge the logits."""

import json
from dataclasses import replace

import pytest
import torch
from cases import case
from mixtures import MIXTURES, Mixture
from safetensors.torch import save_file

import ckptlab
from ckptlab import CkptlabError
from ckptlab.engine.tensors import read_tensor
from ckptlab.models.megatron_args import megatron_args
from ckptlab.transforms.convert import from_huggingface, to_huggingface
from ckptlab.view.expressions import narrow, stack, unstacked

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
DENSE = case("megatron-dist-tp2-pp2-tied-distopt")
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def values(view):
    return {(name, state): read_tensor(tensor) for name, state, tensor in view.items()}


def config_of(name, folder):
    return to_huggingface(Mixture(name).open(folder)._view).config if name in MIXTURES else SIZES | {"model_type": name}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_comes_back_with_its_names_values_and_arguments(name, tmp_path):
    mixture = Mixture(name)
    out = mixture.open(tmp_path).merge(tmp_path / "hf", format="hf", progress=False, sync=False).path
    back = from_huggingface(ckptlab.open(out)._view, "megatron")
    want = {key if ".linear_fc" not in key else ungrouped(key): tensor for key, tensor in mixture.weights.items()}
    torch.testing.assert_close({key: tensor for (key, _), tensor in values(back).items()}, want, atol=0, rtol=0)
    args = json.loads(json.dumps(megatron_args(back.config)))
    ignored = {"vocab_size", "num_query_groups", "moe_router_dtype"}  # the saved ones are unset, or unused
    assert {key: mixture.args[key] for key in args.keys() - ignored} == {
        key: args[key] for key in args.keys() - ignored
    }
    assert all(tensor.is_copy for _, _, tensor in back.items()) == (name != "gpt_oss")  # whose experts are transposed


def ungrouped(name):
    stem = name.rstrip("0123456789")
    return name if stem == name else stem.replace(".experts.", f".experts.local_experts.{name[len(stem) :]}.")


def test_the_local_spec_keeps_its_norms_apart(tmp_path):
    view = Mixture("deepseek_v3").open(tmp_path)._view
    te, local = ({*from_huggingface(view, "megatron", spec).states} for spec in ("te", "local"))
    assert {name for name in local - te if name.startswith("decoder.layers.0.")} == {
        f"decoder.layers.0.{norm}.weight"
        for norm in ("pre_mlp_layernorm", "self_attention.q_layernorm", "self_attention.kv_layernorm")
    }
    assert not any("layer_norm_weight" in name for name in local)


def test_prediction_layers_follow_the_models_own_and_may_be_left_out(tmp_path):
    mixture = Mixture("deepseek_v3")
    view = to_huggingface(mixture.open(tmp_path)._view)
    for ours, theirs in {"eh_proj": "mtp.layers.0.eh_proj", "shared_head.head": "output_layer"}.items():
        assert torch.equal(
            read_tensor(view.tensor(f"model.layers.2.{ours}.weight")), mixture.weights[f"{theirs}.weight"]
        )
    without = replace(view, states={name: held for name, held in view.states.items() if ".layers.2." not in name})
    counts = [megatron_args(from_huggingface(one, "megatron").config)["mtp_num_layers"] for one in (view, without)]
    assert counts == [1, None]


def test_moments_move_as_their_weights_do():
    view = DENSE.open()._view
    converted = to_huggingface(view)
    fused = DENSE.moments()["decoder.layers.1.self_attention.linear_qkv.weight", "exp_avg"]
    keys = read_tensor(converted.tensor("model.layers.1.self_attn.k_proj.weight", "exp_avg"))
    assert torch.equal(keys, fused.view(2, 8, 8)[:, 4:6].reshape(4, 8))
    torch.testing.assert_close(values(from_huggingface(converted, "megatron", "local")), values(view), atol=0, rtol=0)


def test_gpt_oss_without_a_window_still_names_one(tmp_path):
    config = to_huggingface(Mixture("gpt_oss").open(tmp_path, window_size=None)._view).config
    assert (config["sliding_window"], {*config["layer_types"]}) == (131072, {"full_attention"})
    assert megatron_args(config)["window_size"] is None


def test_metas_rotary_order_is_restored():
    view = case("torch-llama2-tp2").open()._view
    want = {key: tensor for key, tensor in values(view).items() if key[0] != "rope.freqs"}
    torch.testing.assert_close(values(from_huggingface(view, "meta")), want, atol=0, rtol=0)


def test_a_tensor_cannot_be_fused_from_trained_and_frozen_parts():
    view = to_huggingface(DENSE.open()._view)
    frozen = replace(view, states={**view.states, "model.layers.0.self_attn.k_proj.weight": ("weight",)})
    with pytest.raises(CkptlabError, match=r"optimizer state for only some of .*q_proj"):
        from_huggingface(frozen, "megatron")


def test_stacking_and_unstacking_are_copies(tmp_path):
    save_file({"w": (whole := torch.arange(24.0).view(2, 3, 4))}, tmp_path / "w.safetensors")
    stored = ckptlab.open(tmp_path / "w.safetensors")._view.tensor("w")
    swapped = narrow(stack([unstacked(stored, 1), unstacked(stored, 0)]), 2, 1, 2)
    assert swapped.is_copy
    assert torch.equal(read_tensor(swapped), whole.flip(0)[..., 1:3])


@pytest.mark.parametrize(
    ("name", "args", "quoted"),
    [
        ("qwen2_moe", {"moe_router_topk_scaling_factor": 2.0}, "moe_router_topk_scaling_factor=2.0"),
        ("qwen2_moe", {"moe_router_score_function": "sigmoid"}, "moe_router_score_function='sigmoid'"),
        ("qwen2_moe", {"moe_apply_probs_on_input": True}, "moe_apply_probs_on_input"),
        ("qwen2_moe", {"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ("qwen2_moe", {"activation_func_clamp_value": 3.0}, "activation_func_clamp_value=3.0"),
        ("qwen2_moe", {"window_size": (4, 0)}, "window_size"),
        ("qwen2_moe", {"qk_layernorm": True}, "qk_layernorm"),
        ("deepseek_v3", {"moe_router_num_groups": 4, "moe_router_group_topk": 2}, "moe_router_group_topk=2"),
        ("deepseek_v3", {"layernorm_epsilon": 1e-5}, "layernorm_epsilon=1e-05"),
        ("deepseek_v3", {"mscale_all_dim": 1.0, "rotary_scaling_factor": 4.0}, "mscale_all_dim"),
        ("gpt_oss", {"glu_linear_offset": 0.5}, "glu_linear_offset=0.5"),
        ("gpt_oss", {"moe_router_pre_softmax": True}, "moe_router_pre_softmax=True"),
        ("gpt_oss", {"window_attn_skip_freq": [1]}, "window_attn_skip_freq"),
    ],
)
def test_an_argument_without_a_counterpart_is_refused_by_name_until_corrected(name, args, quoted, tmp_path):
    mixture = Mixture(name)
    view = mixture.open(tmp_path, **args)._view
    with pytest.raises(CkptlabError, match=quoted):
        to_huggingface(view)
    config = to_huggingface(view, {"args": {key: mixture.args.get(key) for key in args}}).config
    assert (config["model_type"], "args" in config) == (name, False)


@pytest.mark.parametrize(
    ("name", "keys", "quoted"),
    [
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "linear"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 3.0}}, "attention_factor"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "by layer type"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0}}, "low_freq_factor"),
        ("llama", {"attention_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("llama", {"hidden_size": "wide"}, "hidden_size='wide'"),
        ("llama", {"rope_theta": "high"}, "rope_theta='high'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("gemma2", {}, "gemma2"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek_v3", {"n_group": 4, "topk_group": 2}, "moe_router_group_topk=2"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("qwen2_moe", {"use_sliding_window": True}, "use_sliding_window=True"),
    ],
)
def test_a_key_that_megatron_cannot_compute_is_refused_by_name(name, keys, quoted, tmp_path):
    with pytest.raises(CkptlabError, match=quoted):
        megatron_args({**config_of(name, tmp_path), **keys})


@pytest.mark.parametrize(
    ("name", "keys", "args"),
    [
        ("mistral", {}, {"window_size": (4095, 0), "window_attn_skip_freq": None}),
        ("mistral", {"sliding_window": None}, {"window_size": None}),
        ("gpt_oss", {"layer_types": None}, {"window_attn_skip_freq": 2}),
        (
            "gpt_oss",
            {"rope_scaling": None, "rope_parameters": {"rope_theta": 1e4}},
            {"position_embedding_type": "rope"},
        ),
        ("qwen2", {"sliding_window": 9}, {"window_size": None, "add_qkv_bias": True, "add_bias_linear": False}),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 2}, {"window_attn_skip_freq": [0, 0, 1, 1]}),
        ("qwen3", {"rope_scaling": YARN}, {"position_embedding_type": "yarn", "kv_channels": 128, "mscale": 1.0}),
        ("qwen2_moe", {"decoder_sparse_step": 2}, {"moe_layer_freq": [0, 1], "moe_router_pre_softmax": True}),
    ],
)
def test_a_config_means_what_transformers_takes_it_to(name, keys, args, tmp_path):
    assert megatron_args({**config_of(name, tmp_path), **keys}).items() >= args.items()


def test_an_export_warns_of_a_head_of_its_own_under_a_config_that_ties_it(tmp_path):
    untied = ckptlab.open(Mixture("qwen2_moe").open(tmp_path).merge(tmp_path / "hf", format="hf").path)
    with pytest.warns(ckptlab.CkptlabWarning, match="has its own 'lm_head.weight'"):
        out = untied.merge(tmp_path / "tied", format="hf", config={"tie_word_embeddings": True}).path
    assert set(ckptlab.diff(untied, out)["kind"]) == {"equal"}
