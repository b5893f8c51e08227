"""What a cast leaves alone, and what a job says of the values that it computes on."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import assert_same, case
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning
from ckptlab.cli import main

QUIET = {"progress": False, "sync": False}
FP8, INT = torch.float8_e4m3fn, torch.int32


def saved(folder, dtypes, seed=0, **config):
    generator = torch.manual_seed(seed)
    state = {name: (torch.rand(4, 1, generator=generator) * 9).to(dtype) for name, dtype in dtypes.items()}
    folder.mkdir()
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return state


@pytest.mark.parametrize(
    "parts",
    [
        {"x.weight": FP8, "x.weight_scale_inv": torch.float32, "x.input_scale": torch.float32},
        {"x.experts.up_proj": FP8, "x.experts.up_proj_scale_inv": torch.float32, "attn.k_scale": torch.float32},
        {"x.qweight": INT, "x.qzeros": INT, "x.scales": torch.float16},
        {"x.weight_packed": INT, "x.weight_scale": torch.float16},
        {"x.weight": torch.int8, "x.SCB": torch.float32},
        {"x.weight": torch.float16, "x.weight.absmax": torch.float32, "x.weight.nested_absmax": torch.float32},
        {"x.experts.down_proj": FP8, "x.experts.down_proj_activation_scale": torch.float32},
        {"x.weight._data": FP8, "x.weight._scale": torch.float32},
        {"x.W_q": torch.uint8, "x.scale": torch.float16, "x.zero": torch.float16},
        dict.fromkeys(["0.mlp.gate.weight", "0.mlp.moe_statics.e_score_correction_bias"], torch.float32),
        dict.fromkeys(["x.gate.weight", "x.gate.e_score_correction_bias", "x.router.expert_bias"], torch.float32),
    ],
    ids=["fp8", "fp8 experts", "gptq", "packed", "int8", "nf4 in fp16", "static", "quanto", "hqq", "ernie", "routers"],
)
def test_a_cast_leaves_quantised_weights_and_router_biases_alone(tmp_path, parts):
    plain = dict.fromkeys(["x.bias", "x.lora_A.weight", "norm.weight", "logit_scale"], torch.float32)
    state = saved(tmp_path / "in", parts | plain)
    result = ckptlab.open(tmp_path / "in").merge(tmp_path / "out", "bf16", **QUIET)
    assert_same(load_file(result.files[0]), state | {name: state[name].bfloat16() for name in plain})
    assert set(result.not_cast) == {name for name, dtype in parts.items() if dtype in (torch.float32, torch.float16)}
    assert result.not_cast[0] in repr(result)


def test_codes_without_their_scales_are_known_from_the_config(tmp_path):
    state = saved(tmp_path / "in", {"x.weight": torch.bfloat16}, quantization_config={"load_in_4bit": True})
    assert_same(load_file(ckptlab.open(tmp_path / "in").merge(tmp_path / "out", "fp32", **QUIET).files[0]), state)


def test_codes_in_a_floats_dtype_have_no_mean(tmp_path):
    for seed in (0, 1):
        saved(tmp_path / str(seed), {"x.weight": torch.bfloat16, "x.weight.absmax": torch.float32}, seed)
    with pytest.raises(CkptlabError, match="is quantised"):
        ckptlab.average([tmp_path / "0", tmp_path / "1"], tmp_path / "out", **QUIET)


@pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
@pytest.mark.parametrize("pattern", ["*.linear_fc2.*", "*.down_proj.*"])
def test_keep_dtype_takes_the_names_of_the_source_or_the_output(tmp_path, pattern):
    source = case("megatron-dist-tp2-pp2-tied-distopt").path
    flags = ["--format", "hf", "--dtype", "fp16", "--keep-dtype", pattern]
    assert main(["merge", str(source), str(tmp_path / "out"), *flags]) == 0
    got = load_file(tmp_path / "out/model.safetensors")
    assert all(one.dtype == (torch.float32 if "down" in name else torch.float16) for name, one in got.items())


def test_keep_dtype_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(CkptlabError, match="matches keep_dtype='gate'"):
        case("hf-sharded-safetensors").open().merge(tmp_path / "out", "fp16", keep_dtype="gate", **QUIET)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("job", ["cast", "widen", "average", "fold", "executor"])
def test_a_job_that_computes_names_what_is_not_finite(tmp_path, job, value):
    state = {"x.base_layer.weight": torch.ones(4, 3), "x.lora_A.default.weight": torch.ones(2, 3)}
    state |= {"x.lora_B.default.weight": torch.ones(4, 2), "fine.weight": torch.ones(3)}
    state["x.base_layer.weight"][2, 1] = value
    save_file(state, tmp_path / "in.safetensors")
    ck, out = ckptlab.open(tmp_path / "in.safetensors"), tmp_path / "out"
    scale = {"lora_alpha": 2, "use_rslora": False}
    with pytest.warns(CkptlabWarning, match="NaN or infinity") as warned, ThreadPoolExecutor(2) as pool:
        result = {
            "cast": lambda: ck.merge(out, "bf16", **QUIET),
            "widen": lambda: ck.merge(out, "fp64", **QUIET),
            "average": lambda: ckptlab.average([ck, ck], out, **QUIET),
            "fold": lambda: ck.merge(out, lora="fold", adapter_config=scale, **QUIET),
            "executor": lambda: ck.merge(out, "bf16", executor=pool, **QUIET),
        }[job]()
    assert result.non_finite == ("x.base_layer.weight",)
    assert "x.base_layer.weight" in str(warned[0].message)


def test_a_healthy_cast_warns_of_nothing(tmp_path):
    with warnings.catch_warnings(action="error"):
        result = case("hf-sharded-safetensors").open().merge(tmp_path / "out", "fp16", **QUIET)
    assert result.non_finite == result.not_cast == ()
