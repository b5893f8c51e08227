"""Writing FP8 in blocks. tests/peers has transformers load the result."""

import forks
import pytest
import torch
from cases import assert_same, case, identical
from quantised import MODULE, QUIET, assert_nearest, config, edited, folder, from_fp8, truth, weights

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning

WEIGHT = f"{MODULE}.weight"
SHARDS = case("ds3d-autotp-llama-tp2-dp2-zero2")
LLAMA = case("hf-sharded-safetensors")


def fp8(source, out, **options):
    return ckptlab.open(source).merge(out, quantize="fp8", **QUIET, **options).path


def saved(tmp_path, state):
    torch.save(state, tmp_path / "plain.pt")
    return tmp_path / "plain.pt"


def test_what_transformers_quantised_gets_its_codes_and_scales_again(tmp_path):
    got, want = weights(fp8(saved(tmp_path, truth("fp8")), tmp_path / "out")), weights(folder("fp8"))
    assert identical(got[WEIGHT], want[WEIGHT])
    torch.testing.assert_close(got[f"{WEIGHT}_scale_inv"], want[f"{WEIGHT}_scale_inv"], rtol=3e-7, atol=0)


@pytest.mark.parametrize("task_bytes", [900, 40_000, 2**24])
def test_codes_and_scales_agree_however_tasks_are_cut(tmp_path, set_limits, task_bytes):
    set_limits(task_bytes=task_bytes, output_slice_bytes=task_bytes // 2)
    weight = torch.randn(131, 260) * torch.logspace(-3, 3, 260)
    weight[:128, :128], weight[128:, 256:] = 0, 1e-30
    got = weights(fp8(saved(tmp_path, {WEIGHT: weight}), tmp_path / "out"))
    assert got[f"{WEIGHT}_scale_inv"][0, 0] == 1
    assert_nearest(got, WEIGHT, weight)


def test_training_shards_are_rounded_once_from_their_masters(tmp_path):
    options = {"format": "hf", "config": {"model_type": "llama"}, "keep_dtype": "*.o_proj.*", "quantize": "fp8"}
    out = SHARDS.open().merge(tmp_path / "out", "bf16", **options, **QUIET).path
    got, settings = weights(out), config(out)["quantization_config"]
    for name, master in SHARDS.weights().items():
        if "_proj" in name and "o_proj" not in name:
            assert_nearest(got, name, master)
        elif name in got:
            assert identical(got[name], master if "o_proj" in name else master.bfloat16())
    assert (settings["quant_method"], settings["weight_block_size"]) == ("fp8", [128, 128])
    assert {"lm_head", "model.layers.0.self_attn.o_proj"} < set(settings["modules_to_not_convert"])
    assert "Made by quantize" in repr(ckptlab.open(out))


def test_what_published_models_keep_plain_stays_plain(tmp_path):
    coded = [
        "self_attn.kv_a_proj_with_mqa",
        "mlp.experts.3.gate_proj",
        "mlp.shared_experts.up_proj",
        "moe.experts.0.w1",
    ]
    kept = ["mlp.gate", "mlp.router", "mlp.shared_expert_gate", "eh_proj", "shared_head.head", "embed_tokens"]
    coded, kept = ([f"model.layers.61.{name}" for name in names] for names in (coded, kept))
    kept += ["lm_head", "model.visual.blocks.0.attn.proj", "transformer.h.0.attn.c_proj"]
    source = saved(tmp_path, {f"{name}.weight": torch.randn(2, 3) for name in coded + kept})
    out = fp8(source, tmp_path / "out", format="hf", config={"model_type": "tiny"})
    assert {name for name in weights(out) if "scale" in name} == {f"{name}.weight_scale_inv" for name in coded}
    assert sorted(config(out)["quantization_config"]["modules_to_not_convert"]) == sorted(kept)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.float32, {"scale_fmt": "ue8m0", "weight_block_size": [64, 64]})],
)
def test_like_quantises_exactly_what_the_base_does(tmp_path, dtype, settings):
    made = fp8(LLAMA.path, tmp_path / "made", format="hf", keep_dtype="*.layers.0.*")
    scales = {name: one.to(dtype) for name, one in weights(made).items() if "scale" in name}
    settings = config(made)["quantization_config"] | settings
    base = edited(made, tmp_path / "base", scales, quantization_config=settings)
    run = case("hf-trainer")
    with pytest.raises(CkptlabError, match="or quantize='fp8'"):
        run.open().merge(tmp_path / "out", like=base, **QUIET)
    out = fp8(run.path, tmp_path / "out", like=base)
    got, kinds = weights(out), lambda path: {name: (one.dtype, one.shape) for name, one in weights(path).items()}
    assert (kinds(out), config(out)) == (kinds(base), config(base))
    for name in scales:
        assert_nearest(got, plain := name.removesuffix("_scale_inv"), run.weights()[plain])
        assert (got[name].frexp().mantissa == 0.5).all() == ("scale_fmt" in settings)
    plain = run.open().merge(tmp_path / "plain", like=base, dequantize=True, **QUIET).path
    assert kinds(plain) == kinds(LLAMA.path)
    assert config(plain) == {key: value for key, value in config(base).items() if key != "quantization_config"}


def test_weights_that_are_the_bases_own_keep_their_codes(tmp_path):
    base = ckptlab.open(folder("fp8"))
    assert_same(
        weights(base.merge(tmp_path / "out", like=base, dequantize=True, quantize="fp8", **QUIET).path),
        weights(base.path),
    )


def test_a_job_that_is_killed_resumes_to_the_same_bytes(tmp_path, set_limits):
    script = """if True:
        import os, sys, ckptlab
        stop = lambda done, total: done > total / 2 and os._exit(9)
        ckptlab.open(sys.argv[1]).merge(sys.argv[2], dequantize=True, quantize="fp8", sync=False, progress=stop)
    """
    source = folder("nf4-nested")
    assert forks.status(script, source, tmp_path / "out", CKPTLAB_LIMITS="task_bytes=2000") == 9
    set_limits(task_bytes=2000)
    result = ckptlab.open(source).merge(tmp_path / "out", dequantize=True, quantize="fp8", **QUIET)
    assert result.resumed_bytes > 0
    assert_nearest(weights(result.path), WEIGHT, truth("nf4-nested")[WEIGHT])


def test_another_scheme_becomes_fp8_in_one_job(tmp_path):
    with pytest.raises(CkptlabError, match="quantised already"):
        fp8(folder("nf4-nested"), tmp_path / "out")
    out = fp8(folder("nf4-nested"), tmp_path / "out", dequantize=True, format="hf")
    assert_nearest(weights(out), WEIGHT, truth("nf4-nested")[WEIGHT])
    assert from_fp8(weights(out)).keys() == truth("nf4-nested").keys()
    assert config(out)["quantization_config"]["quant_method"] == "fp8"


def test_what_cannot_be_quantised_is_refused(tmp_path):
    for source, options, words in [
        (SHARDS.path, {"states": "exp_avg"}, "weights alone"),
        (case("hf-peft-lora").path, {}, "adapters"),
        (LLAMA.path, {"include": "*norm*"}, "nothing to quantise"),
        (folder("packed8"), {"like": folder("packed8"), "dequantize": True}, "pack-quantized"),
    ]:
        with pytest.raises(CkptlabError, match=words):
            fp8(source, tmp_path / "out", **options)


def test_a_weight_that_is_not_finite_is_reported(tmp_path):
    with pytest.warns(CkptlabWarning, match="NaN or infinity"):
        fp8(saved(tmp_path, {WEIGHT: torch.tensor([[1.0, torch.inf]])}), tmp_path / "out")
