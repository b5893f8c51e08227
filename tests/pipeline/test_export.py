"""A merge's options, and Hugging Face folders. tests/peers/test_export.py has transformers judge their logits."""

import argparse
import json

import pytest
import torch
from cases import assert_same, case
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError
from ckptlab.cli import main
from ckptlab.errors import CkptlabWarning

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.errors.CkptlabWarning")
ZERO, HUB, META = case("ds-zero2-bf16-dp4-accum2"), case("hf-sharded-safetensors"), case("torch-llama2-tp2")
MEGATRON, GPT = case("megatron-dist-tp2-pp2-tied-distopt"), case("ds3d-gpt-qkv-thirds-tp2")
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.fixture
def merged(tmp_path):
    def merge(checkpoint, **options):
        return checkpoint.merge(tmp_path / "out", progress=False, sync=False, overwrite=True, **options).path

    return merge


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def megatron(folder, weights=None, **args):
    """MEGATRON's model on one rank, with other weights or args."""
    args = MEGATRON.facts["config"] | {"group_query_attention": True, "tensor_model_parallel_size": 1} | args
    saved = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 1}
    (rank := folder / "iter_0000001/mp_rank_00").mkdir(parents=True)
    torch.save(saved | {"model": weights or MEGATRON.weights()}, rank / "model_optim_rng.pt")
    return ckptlab.open(rank.parent)


def test_torch_format_keeps_ties(merged):
    got = torch.load(merged(MEGATRON.open(), format="torch") / "pytorch_model.bin", weights_only=True)
    assert_same(got, MEGATRON.weights())
    assert got[EMBEDDING].data_ptr() == got["output_layer.weight"].data_ptr()


@pytest.mark.parametrize(("format", "load"), [("safetensors", load_file), ("torch", torch.load)])
@pytest.mark.parametrize(("size", "limit"), [(9000, 9000), ("9kB", 9000), ("8.5 KiB", 8704), ("1B", 1)])
def test_shards_keep_to_their_size_and_are_indexed(merged, format, load, size, limit):
    out = merged(ZERO.open(), format=format, max_shard_size=size)
    index = json.loads(next(out.glob("*.index.json")).read_text())
    shards = {name: load(out / name) for name in set(index["weight_map"].values())}
    assert len(shards) > 1
    assert all(len(one) == 1 or sum(t.nbytes for t in one.values()) <= limit for one in shards.values())
    assert_same({name: shards[file][name] for name, file in index["weight_map"].items()}, ZERO.weights())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in ZERO.weights().values())


def test_patterns_and_states_choose_the_tensors(merged):
    names = [name for name in ZERO.weights() if ".mlp." in name and ".0." not in name]
    options = {"include": "*.mlp.*", "exclude": ["*.0.*"]}
    one = weights_in(merged(ZERO.open(), states="exp_avg", **options))
    assert_same(one, {name: ZERO.moments()[name, "exp_avg"] for name in names})
    both = weights_in(merged(ZERO.open(), states=["master", "exp_avg"], **options))
    assert_same(both, {f"{n}::exp_avg": one[n] for n in names} | {f"{n}::master": ZERO.weights()[n] for n in names})


@pytest.mark.parametrize(("size", "rows"), [(True, 19), (21, 21)])
def test_trimming_cuts_only_the_vocabulary(merged, size, rows):
    want = MEGATRON.weights()
    want |= {name: want[name][:rows] for name in (EMBEDDING, "output_layer.weight")}
    assert_same(weights_in(merged(MEGATRON.open(), trim_vocab=size)), want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf"}, "format='gguf' for .* Give 'safetensors', 'torch' or 'hf'"),
        ({"max_shard_size": "5 parsecs"}, "such as '5GB'"),
        ({"max_shard_size": 0}, "from 1"),
        ({"exclude": "mlp"}, "matches exclude='mlp'"),
        ({"exclude": "*"}, "no weights to merge"),
        ({"include": 3}, "a list of them"),
        ({"states": "momentum"}, "no state 'momentum'"),
        ({"trim_vocab": 25}, "has 24 tokens"),
        ({"trim_vocab": "yes"}, "a number of tokens"),
        ({"config": {}}, "Use format='hf'"),
        ({"format": "hf", "states": "exp_avg"}, "weights alone"),
        ({"format": "hf", "config": "absent.json"}, "a JSON file's path"),
        ({"format": "hf", "config": {"hidden_size": 9}}, "hidden_size=9, but"),
        ({"format": "hf", "config": {"model_type": "gpt2"}}, "no known family of model_type 'gpt2' has rotary"),
        ({"format": "hf", "exclude": "*.1.mlp.linear_fc2.*"}, "lacks the weight of mlp_out in layer 1"),
        ({"format": "hf", "exclude": "*.layers.1.*"}, "trained with 2 layers"),
    ],
)
def test_bad_options_are_refused_before_any_file(merged, tmp_path, options, message):
    with pytest.raises(CkptlabError, match=message):
        merged(MEGATRON.open(), **options)
    assert not list(tmp_path.iterdir())


def test_hub_names_pass_through_with_their_tokenizer(merged, tmp_path):
    source = HUB.copy(tmp_path)
    (source.path / "tokenizer.json").write_text("{}")
    out = merged(source.open(), format="hf", dtype="fp16")
    assert_same(weights_in(out), {n: t.half() for n, t in HUB.weights().items() if n != "lm_head.weight"})
    assert config_in(out) == config_in(source.path) | {"dtype": "float16", "torch_dtype": "float16"}
    assert (out / "tokenizer.json").read_text() == "{}"


def test_hub_names_without_a_config_ask_for_one_and_must_fit_it(merged, tmp_path):
    config, path = HUB.path / "config.json", tmp_path / "weights.safetensors"
    save_file(HUB.weights() | {"value_head.weight": torch.ones(2)}, path)
    with pytest.raises(CkptlabError, match="give its config"):
        merged(ckptlab.open(path), format="hf")
    with pytest.raises(CkptlabError, match=r"no place in LlamaForCausalLM: value_head\.weight"):
        merged(ckptlab.open(path), format="hf", config=config)
    with pytest.raises(CkptlabError, match=r"lacks model\.norm\.weight"):
        merged(ckptlab.open(path), format="hf", config=config, exclude=["value*", "model.norm.*"])
    assert config_in(merged(ckptlab.open(path), format="hf", config=config, exclude="value*"))["model_type"] == "llama"


def test_fused_tensors_come_apart_under_either_norm_name(merged, tmp_path):
    truth, got = MEGATRON.weights(), weights_in(merged(MEGATRON.open(), format="hf"))
    q, k, v = truth["decoder.layers.1.self_attention.linear_qkv.weight"].view(2, 8, 8).split([4, 2, 2], 1)
    gate, up = truth["decoder.layers.1.mlp.linear_fc1.weight"].chunk(2)
    want = {"self_attn.q": q, "self_attn.k": k, "self_attn.v": v, "mlp.gate": gate, "mlp.up": up}
    assert all(torch.equal(got[f"model.layers.1.{name}_proj.weight"], t.reshape(-1, 8)) for name, t in want.items())
    assert "lm_head.weight" not in got
    engine = {
        name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
            "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
        ): tensor
        for name, tensor in truth.items()
    }
    assert_same(weights_in(merged(megatron(tmp_path, engine), format="hf")), got)


def test_transposes_and_rotary_order_hold_in_small_tasks(merged, set_limits):
    set_limits(task_bytes=500)
    got = weights_in(merged(GPT.open(), format="hf"))["transformer.h.1.attn.c_attn.weight"]
    assert torch.equal(got, GPT.weights()["3.self_attention.query_key_value.weight"].T)
    got = weights_in(merged(META.open(), format="hf"))["model.layers.0.self_attn.k_proj.weight"]
    assert torch.equal(got, META.weights()["layers.0.attention.wk.weight"][[0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]])


def test_unrecorded_settings_are_warned_of_until_given(merged, tmp_path):
    with pytest.warns(CkptlabWarning, match="rope_theta=10000.0"):
        merged(MEGATRON.open(), format="hf")
    given = {"rope_theta": 5e5, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
    result = MEGATRON.open().merge(tmp_path / "given", format="hf", config=given, progress=False)
    assert result.assumptions == ()
    assert config_in(result.path).items() >= given.items()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"rotary_percent": 0.5}, "rotary_percent=0.5"),
        ({"layernorm_zero_centered_gamma": True}, "layernorm_zero_centered_gamma"),
        ({"position_embedding_type": "yarn"}, "has no rotary_scaling_factor"),
        ({"position_embedding_type": "mrope"}, "no known family has mrope positions"),
        ({"normalization": "LayerNorm"}, "Llama needs norm = rmsnorm"),
    ],
)
def test_a_model_that_no_family_expresses_is_refused_by_name(merged, tmp_path, args, message):
    with pytest.raises(CkptlabError, match=message):
        merged(megatron(tmp_path, **args), format="hf")


@pytest.mark.parametrize("extra", ["decoder.layers.0.mlp.router.weight", "decoder.final_layernorm.bias"])
def test_a_tensor_with_no_place_is_never_dropped(merged, tmp_path, extra):
    with pytest.raises(CkptlabError, match=f"no place in .*{extra}"):
        merged(megatron(tmp_path, MEGATRON.weights() | {extra: torch.ones(8)}), format="hf")


def test_the_command_has_the_options(tmp_path):
    flags = ["--format", "hf", "--max-shard-size", "1kB", "--state", "weight", "--config", '{"eos_token_id": 2}']
    assert main(["merge", str(MEGATRON.path), str(tmp_path / "out"), *flags, "--trim-vocab", "--no-sync"]) == 0
    assert config_in(tmp_path / "out").items() >= {"eos_token_id": 2, "vocab_size": 19, "dtype": "bfloat16"}.items()
    assert (tmp_path / "out/model.safetensors.index.json").exists()


def with_config(tmp_path, **changes):
    source = HUB.copy(tmp_path)
    config = {key: value for key, value in config_in(source.path).items() if "rope" not in key} | changes
    (source.path / "config.json").write_text(json.dumps(config))
    return source.open()


LINEAR, PLAIN = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "default"}


@pytest.mark.parametrize(
    ("saved", "given", "theta", "scaling"),
    [
        ({"rope_parameters": LINEAR | {"rope_theta": 5e5}}, {"rope_theta": "1e6"}, 1e6, LINEAR),
        ({"rope_parameters": PLAIN | {"rope_theta": 5e5}}, {"rope_scaling": LINEAR}, 5e5, LINEAR),
        ({"rope_parameters": LINEAR | {"rope_theta": 5e5}}, {"rope_scaling": None}, 5e5, None),
        ({"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": PLAIN}, 5e5, None),
        ({"rope_theta": 5e5, "rope_scaling": None}, {"rope_parameters": LINEAR | {"rope_theta": 9}}, 9, LINEAR),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_rotary_setting_changes_alone_in_both_spellings(merged, tmp_path, saved, given, theta, scaling, nested):
    source = with_config(tmp_path, **({"text_config": saved} if nested else saved))
    config = config_in(merged(source, format="hf", config=given))
    config = config["text_config"] if nested else config
    assert (config["rope_theta"], config["rope_scaling"]) == (theta, scaling)
    assert config["rope_parameters"] == (scaling or PLAIN) | {"rope_theta": theta}


@pytest.mark.parametrize("family", [{}, {"model_type": "unheard-of", "architectures": ["UnheardOfForCausalLM"]}])
@pytest.mark.parametrize("key", ["hidden_size", "vocab_size", "num_key_value_heads", "intermediate_size", "head_dim"])
def test_sizes_that_the_tensors_prove_cannot_be_overridden(merged, tmp_path, family, key):
    source, size = with_config(tmp_path, **family), config_in(HUB.path)[key]
    with pytest.raises(CkptlabError, match=r"Give config the true sizes|have another size"):
        merged(source, format="hf", config={key: 2 * size})
    assert config_in(merged(source, format="hf", config={key: str(size)}))[key] == size


def test_a_huge_config_is_refused_unread(merged, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(CkptlabError, match=r"huge\.json.*larger than"):
        merged(HUB.open(), format="hf", config=tmp_path / "huge.json")


def test_numbers_typed_as_text_are_numbers_under_any_key(merged):
    given = {"eos_token_id": ["1", "2"], "pad_token_id": "0", "rms_norm_eps": ".00001", "name": "7", "act": "e"}
    meant = given | {"eos_token_id": [1, 2], "pad_token_id": 0, "rms_norm_eps": 1e-5}
    assert config_in(merged(MEGATRON.open(), format="hf", config=given)).items() >= meant.items()
    with pytest.raises(CkptlabError, match="Give a number"):
        merged(MEGATRON.open(), format="hf", config={"rope_theta": [1]})
