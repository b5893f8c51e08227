"""Decoding quantised weights, against what their own libraries decode."""

import contextlib
import math
import random
from concurrent.futures import ProcessPoolExecutor

import forks
import pytest
import torch
from cases import assert_same, case, contents, identical
from quantised import DECODED, MODULE, QUIET, UNDECODED, config, edited, folder, from_fp8, truth, weights
from safetensors.torch import save_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning
from ckptlab.engine.tensors import read_tensor
from ckptlab.transforms.dequantize import dequantized
from ckptlab.view.expressions import cast, flat
from ckptlab.view.lowering import lowered

WEIGHT = f"{MODULE}.weight"


def plain(path, out, dtype=None, **options):
    return ckptlab.open(path).merge(out, dtype, dequantize=True, **QUIET, **options).path


@pytest.mark.parametrize("name", DECODED)
def test_values_are_the_librarys(tmp_path, name):
    want = truth(name)
    exact = plain(folder(name), tmp_path / "exact", "fp32", format="hf")
    assert_same(weights(exact), {key: value.float() for key, value in want.items()})
    assert config(exact) == {"model_type": "tiny", "dtype": "float32", "torch_dtype": "float32"}
    assert_same(
        weights(plain(folder(name), tmp_path / "usual")), {key: value.bfloat16() for key, value in want.items()}
    )


@pytest.mark.parametrize("name", DECODED)
def test_any_box_or_range_is_that_part_of_the_whole(name):
    view, seeded = dequantized(ckptlab.open(folder(name))._view), random.Random(name)
    ((logical, want),) = ((key, value.float()) for key, value in truth(name).items() if "norm" not in key)
    tensor = cast(view.tensor(logical), "float32")
    for _ in range(8):
        ends = [sorted(seeded.sample(range(size + 1), 2)) for size in want.shape]
        offset, size = zip(*((start, stop - start) for start, stop in ends), strict=True)
        box = want[tuple(slice(*pair) for pair in ends)]
        assert identical(read_tensor(tensor.part(offset, size)), box)
        start, stop = sorted(seeded.sample(range(want.numel() + 1), 2))
        assert identical(read_tensor(flat(tensor, start, stop)), want.flatten()[start:stop])


@pytest.mark.parametrize("name", ["fp8", "packed4-asymmetric", "mxfp4", "nf4-nested"])
def test_a_part_reads_only_its_own_codes(name):
    view = dequantized(ckptlab.open(folder(name))._view)
    (tensor,) = (one for key, one in view.tensors().items() if "norm" not in key)
    size = (*[1] * (len(tensor.shape) - 1), tensor.shape[-1])
    reads = [node for node in lowered(tensor.part((0,) * len(size), size)).nodes() if not node.inputs]
    assert sum(read.nbytes for read in reads) < sum(one.nbytes for one in weights(folder(name)).values()) / 3


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
@pytest.mark.parametrize("count", [127, 128])
@pytest.mark.parametrize("sign", [0, 128])
def test_every_fp8_code_has_torchs_value(tmp_path, count, sign):
    codes = (torch.arange(count) + sign).byte().view(torch.float8_e4m3fn)[None]
    source = edited(folder("fp8"), tmp_path / "in", {WEIGHT: codes, f"{WEIGHT}_scale_inv": torch.full((1, 1), 3.0)})
    got = weights(plain(source, tmp_path / "out", "fp32"))[WEIGHT]
    torch.testing.assert_close(got, codes.float() * 3, rtol=0, atol=0, equal_nan=True)


def test_workers_in_other_processes_give_the_same_bytes(tmp_path):
    with ProcessPoolExecutor(1, forks.context()) as pool:
        for name, again in {"packed4-ordered": "fp8", "nf4-nested": None, "mxfp4": None}.items():
            far = plain(folder(name), tmp_path / f"far {name}", quantize=again, executor=pool)
            near = plain(folder(name), tmp_path / name, quantize=again)
            assert contents(far) == contents(near)


@pytest.mark.parametrize("name", UNDECODED)
def test_other_schemes_are_refused_by_name_and_compared_as_stored(tmp_path, name):
    with pytest.raises(CkptlabError, match=f"quantised with {name}"):
        plain(folder(name), tmp_path / "out")
    with pytest.warns(CkptlabWarning, match="taken as stored"):
        assert set(ckptlab.diff(folder(name), folder(name), progress=False)["kind"]) == {"equal"}
    cast = ckptlab.open(folder(name)).merge(tmp_path / "cast", "fp64", **QUIET)
    assert_same(weights(cast.path), {k: v.double() if "norm" in k else v for k, v in weights(folder(name)).items()})


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({}, {"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ({WEIGHT: None, f"{WEIGHT}_scale_inv": None}, {"quant_method": "hqq"}, "hqq"),
        ({}, {"quant_method": "fp8", "transform_config": {"config_groups": {"R4": {}}}}, "rotates"),
        ({WEIGHT: torch.ones(192, 136)}, {"quant_method": "fp8"}, "no scheme"),
        ({f"{WEIGHT}_scale_inv": torch.ones(3, 3)}, None, "config.json"),
        ({f"{WEIGHT}_scale_inv": None}, {"quant_method": "fp8"}, "weight_scale_inv' is missing"),
        ({WEIGHT: None}, {"quant_method": "fp8"}, "codes that go with"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot be decoded")
def test_what_cannot_be_decoded_is_refused(tmp_path, tensors, settings, words):
    with pytest.raises(CkptlabError, match=words):
        plain(edited(folder("fp8"), tmp_path / "in", tensors, quantization_config=settings), tmp_path / "out")


def test_without_a_config_the_blocks_are_an_assumption(tmp_path):
    with pytest.warns(CkptlabWarning, match="no quantization_config"):
        out = plain(edited(folder("fp8"), tmp_path / "in", quantization_config=None), tmp_path / "out", "fp32")
    assert identical(weights(out)[WEIGHT], truth("fp8")[WEIGHT])


def test_a_selection_goes_by_plain_names_and_activation_scales_are_left_out(tmp_path):
    extra = {f"{MODULE}.input_scale": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    source = edited(folder("packed8"), tmp_path / "in", extra)
    assert weights(plain(source, tmp_path / "all")).keys() == truth("packed8").keys()
    assert list(weights(plain(source, tmp_path / "some", include="*_proj.weight"))) == [WEIGHT]
    with pytest.raises(CkptlabError, match="means nothing without"):
        ckptlab.open(source).merge(tmp_path / "out", format="hf", exclude="*_scale", **QUIET)


def test_stacked_experts_stay_with_their_scales(tmp_path):
    experts, codes = "model.layers.0.mlp.experts", torch.randn(2, 130, 8).to(torch.float8_e4m3fn)
    stack = {f"{experts}.down_proj": codes, f"{experts}.down_proj_scale_inv": torch.rand(2, 2, 1)}
    source = edited(
        folder("fp8"), tmp_path / "in", dict.fromkeys(weights(folder("fp8"))) | stack, model_type="qwen3_moe"
    )
    assert_same(weights(ckptlab.open(source).merge(tmp_path / "kept", format="hf", **QUIET).path), stack)
    assert_same(weights(plain(source, tmp_path / "stack", "fp32")), from_fp8(stack))


def test_a_plain_model_keeps_its_bytes_and_a_decoded_one_says_how_it_was_made(tmp_path):
    source = case("hf-sharded-safetensors")
    assert contents(plain(source.path, tmp_path / "a")) == contents(source.open().merge(tmp_path / "b", **QUIET).path)
    assert "Made by dequantize (schemes=['nf4'])" in repr(ckptlab.open(plain(folder("nf4-odd"), tmp_path / "c")))


@pytest.mark.parametrize("name", ["fp8", "packed4-asymmetric", "nf4-in-bf16"])
def test_statistics_and_diffs_are_of_the_real_values(name):
    ck, want = ckptlab.open(folder(name)), truth(name)
    found = ck.stats(progress=False).set_index("name")
    assert set(found.index) == want.keys()
    assert found.loc[WEIGHT, "norm"] == pytest.approx(want[WEIGHT].norm().item(), rel=1e-5)
    by_rank = ck.stats(by="rank", progress=False)
    assert by_rank["norm"].tolist() == pytest.approx([math.hypot(*found["norm"])], rel=1e-5)
    stored = ck.stats(ck.tensors["name"], progress=False)
    assert list(stored["name"]) == list(ck.tensors["name"])
    assert stored["numel"].max() == sum(ck.plot.histogram(WEIGHT, progress=False).data[0].y) == want[WEIGHT].numel()
    before = want | {WEIGHT: want[WEIGHT] + 0.001 * torch.randn_like(want[WEIGHT])}
    rows = ckptlab.diff(ck, before, progress=False).set_index("name")
    assert rows["kind"].to_dict() == {WEIGHT: "changed", "model.norm.weight": "equal"}
    assert rows.loc[WEIGHT, "diff_norm"] == pytest.approx((before[WEIGHT] - want[WEIGHT]).norm().item(), rel=1e-4)


def test_an_average_takes_real_values_or_none(tmp_path):
    scale = f"{WEIGHT}_scale_inv"
    pair = [folder("fp8"), edited(folder("fp8"), tmp_path / "tripled", {scale: weights(folder("fp8"))[scale] * 3})]
    with pytest.raises(CkptlabError, match="dequantize=True"):
        ckptlab.average(pair, tmp_path / "out", **QUIET)
    mean = ckptlab.average(pair, tmp_path / "mean", dtype="fp32", dequantize=True, format="hf", **QUIET).path
    combined = ckptlab.combine(pair, tmp_path / "combined", method="linear", dtype="fp32", format="hf", **QUIET).path
    for out in (mean, combined):
        torch.testing.assert_close(weights(out)[WEIGHT], truth("fp8")[WEIGHT] * 2)
        assert "quantization_config" not in config(out)


@pytest.mark.parametrize("name", ["nf4-nested", "packed4-asymmetric"])
def test_an_adapter_folds_into_its_quantised_base(tmp_path, name):
    want = truth(name)[WEIGHT]
    a, b = torch.randn(2, want.shape[1]), torch.randn(want.shape[0], 2)
    (adapter := tmp_path / "adapter").mkdir()
    factors = {f"base_model.model.{MODULE}.lora_{key}.weight": one for key, one in {"A": a, "B": b}.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    options = {"lora": "fold", "base": folder(name), "format": "hf"}
    with pytest.raises(CkptlabError, match="dequantize=True"):
        ckptlab.open(adapter).merge(tmp_path / "out", **options, **QUIET)
    out = plain(adapter, tmp_path / "out", "fp32", **options)
    assert weights(out).keys() == truth(name).keys()
    torch.testing.assert_close(weights(out)[WEIGHT], want + 3 * b @ a)
    assert "quantization_config" not in config(out)


def test_an_fp8_model_imports_into_megatron_in_one_job(tmp_path):
    fp8 = case("hf-sharded-safetensors").open().merge(tmp_path / "fp8", format="hf", quantize="fp8", **QUIET).path
    plan = ckptlab.open(fp8).reshape(pp=2, format="megatron-dist")
    with pytest.raises(CkptlabError, match="dequantize=True"):
        plan.write(tmp_path / "out", **QUIET)
    imported = plan.write(tmp_path / "out", dequantize=True, verify=True, **QUIET).path
    back = ckptlab.open(imported).merge(tmp_path / "back", format="hf", trim_vocab=True, **QUIET).path
    assert_same(weights(back), {name: one.bfloat16() for name, one in from_fp8(weights(fp8)).items()})


@pytest.mark.parametrize(("model_type", "is_turned"), [("gpt2", True), ("gpt_bigcode", False)])
def test_a_conv1d_in_nf4_gets_its_own_axes_back(tmp_path, model_type, is_turned):
    module, stored = "transformer.h.0.mlp.c_proj", weights(folder("nf4-nested"))
    renamed = {name.replace(MODULE, module): one for name, one in stored.items()}
    source = edited(folder("nf4-nested"), tmp_path / "nf4", dict.fromkeys(stored) | renamed, model_type=model_type)
    result, want = ckptlab.open(source).merge(tmp_path / "out", dequantize=True, **QUIET), truth("nf4-nested")
    got, want = weights(result.path)[f"{module}.weight"], want[f"{MODULE}.weight"]
    assert got.equal((want.T if is_turned else want).to(got.dtype))


@pytest.mark.parametrize(
    ("plain_shapes", "is_turned", "warning"),
    [
        ({"attn.c_attn.bias": (12,), "attn.c_proj.bias": (4,)}, True, "decoded as GPT-2's Conv1D"),
        ({"attn.c_attn.bias": (8,), "attn.c_proj.bias": (4,)}, False, "decoded as linear"),  # GPTBigCode's one key
        ({"attn.c_attn.weight": (4, 12)}, True, None),
        ({"attn.c_attn.weight": (12, 4), "attn.c_attn.bias": (12,), "attn.c_proj.bias": (4,)}, False, None),
    ],
)
def test_without_a_config_a_conv1d_is_proved_or_assumed(tmp_path, plain_shapes, is_turned, warning):
    module, stored = "transformer.h.0.mlp.c_proj", weights(folder("nf4-nested"))
    tensors = {name.replace(MODULE, module): one for name, one in stored.items()}
    tensors |= {f"transformer.h.0.{name}": torch.ones(shape) for name, shape in plain_shapes.items()}
    save_file(tensors, tmp_path / "nf4.safetensors")
    with pytest.warns(CkptlabWarning, match=warning) if warning else contextlib.nullcontext():
        result = ckptlab.open(tmp_path / "nf4.safetensors").merge(tmp_path / "out", "fp32", dequantize=True, **QUIET)
    want = truth("nf4-nested")[WEIGHT]
    assert weights(result.path)[f"{module}.weight"].equal(want.T if is_turned else want)
    assert len(result.assumptions) == bool(warning)
