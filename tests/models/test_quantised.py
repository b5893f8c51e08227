"""A quantised weight is known as one tensor: in tables, counts, checks and reshapes."""

import pytest
import torch
from cases import case, identical
from quantised import DECODED, MODULE, QUIET, UNDECODED, edited, folder, from_fp8, truth, weights

import ckptlab
from ckptlab import CkptlabError
from ckptlab.models.quantised import quantised_weights

BY_COLUMNS = {"split_axis": {"*.down_proj.weight": 1}}


def errors(path, **options):
    found = ckptlab.check(path, progress=False, **options)
    return found[found["severity"] == "error"]


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("name", [*DECODED, *UNDECODED])
def test_tables_show_the_plain_weight_and_count_its_parameters(tmp_path, name, has_config):
    path = folder(name) if has_config else edited(folder(name), tmp_path / "in", quantization_config=None)
    ck, plain = ckptlab.open(path), truth(name)
    parts = ck.tensors[ck.tensors["name"] != "model.norm.weight"]
    (logical,), (_,) = set(parts["logical_name"]), set(parts["scheme"])
    assert parts["logical_shape"].dropna().tolist() == [tuple(plain[logical].shape)]
    assert dict(zip(ck.tensors["name"], ck.tensors["shape"], strict=True)) == {
        k: v.shape for k, v in weights(path).items()
    }
    assert (
        ck.layers["parameters"].sum()
        == ck.reshape(dp=2).layers["parameters"].sum()
        == sum(map(torch.numel, plain.values()))
    )
    assert errors(path, deep=True).empty


@pytest.mark.parametrize("name", [*DECODED, *UNDECODED])
def test_each_of_many_like_modules_is_recognised_as_it_would_be_in_a_small_model(tmp_path, name):
    def recognised(label, state):
        path = edited(folder(name), tmp_path / label, state)
        return quantised_weights(ckptlab.open(path)._index)

    saved = weights(folder(name))
    layers = [{key.replace(".0.", f".{n}."): one.clone() for key, one in saved.items()} for n in range(9, 14)]
    for state in layers[2:4]:  # two lack the same part
        del state[max(key for key in state if "layers" in key)]
    for key in (key for key in layers[4] if key.endswith("weight_shape")):  # this differs only in its values
        layers[4][key][-1] -= 1
    together = recognised("all", saved | {key: one for state in layers for key, one in state.items()})
    alone = [recognised(str(n), saved | state) for n, state in enumerate(layers)]
    assert len(alone[1]) == 2
    assert together == {key: weight for found in alone for key, weight in found.items()}


def test_schemes_have_their_own_names():
    named = {name: ckptlab.open(folder(name)).summary["Quantised"] for name in (*UNDECODED, "fp8", "mxfp4", "fp4")}
    assert list(named) == list(named.values())
    assert ckptlab.open(folder("fp8")).summary["Parameters"] == "26.1k"
    assert case("hf-trainer").open().tensors[["scheme", "logical_name", "logical_shape"]].isna().all(axis=None)


def test_a_runs_history_is_of_the_real_values(tmp_path):
    for step in (1, 2):
        edited(folder("nf4-in-bf16"), tmp_path / f"run/checkpoint-{step}")
    row, want = (
        ckptlab.open_run(tmp_path / "run").history(progress=False).iloc[0],
        truth("nf4-in-bf16")[f"{MODULE}.weight"],
    )
    assert (row["parameters"], row["non_finite"]) == (want.numel(), 0)
    assert row["norm"] == pytest.approx(want.norm().item(), rel=1e-4)


def test_codes_that_look_like_nan_are_no_damage_and_a_nan_scale_is(tmp_path):
    state = weights(folder("nf4-in-bf16"))
    assert state[f"{MODULE}.weight"].isnan().any()
    state[f"{MODULE}.weight.absmax"][3] = torch.nan
    found = errors(edited(folder("nf4-in-bf16"), tmp_path / "in", state), deep=True)
    assert found[["code", "name"]].values.tolist() == [["not-finite", f"{MODULE}.weight.absmax"]]


@pytest.mark.parametrize(
    "name", ["fp8", "int8-asymmetric", "packed4-asymmetric", "mxfp4", "mxfp4-packed", "nf4-nested", *UNDECODED]
)
def test_any_part_that_is_lost_or_misshapen_is_damage(tmp_path, name):
    state = weights(folder(name))
    for part in state.keys() - {"model.norm.weight", f"{MODULE}.weight_format", f"{MODULE}.g_idx"}:
        lost = edited(folder(name), tmp_path / f"lost {part}", {part: None})
        assert errors(lost)["code"].tolist() == ["bad-quantisation"], part
        if state[part].numel() > 2:
            cut = edited(folder(name), tmp_path / f"cut {part}", {part: state[part][: len(state[part]) // 2]})
            assert errors(cut)["code"].tolist() == ["bad-quantisation"], part


@pytest.fixture(scope="module")
def fp8_llama(tmp_path_factory):
    """One layer, whose widths two ranks can share in whole blocks, and four cannot."""
    path = tmp_path_factory.mktemp("llama")
    names = {"self_attn.q_proj": (256, 130), "self_attn.o_proj": (130, 256), "mlp.up_proj": (256, 130)}
    plain = {
        f"model.layers.0.{name}.weight": torch.randn(shape) * torch.rand(shape[1]) for name, shape in names.items()
    }
    torch.save(plain, path / "plain.pt")
    return ckptlab.open(path / "plain.pt").merge(path / "fp8", quantize="fp8", **QUIET).path


def test_a_reshape_cuts_scales_with_their_codes(fp8_llama):
    plan, whole = ckptlab.open(fp8_llama).reshape(tp=2), from_fp8(weights(fp8_llama))
    assert "error" not in set(plan.problems["severity"])
    for rank in (0, 1):
        for name, shard in from_fp8(dict(plan.state_dict(rank))).items():
            assert identical(shard, whole[name].chunk(2, int("o_proj" in name))[rank])


def test_a_scale_of_a_whole_row_goes_to_every_rank_that_shares_the_row():
    state = ckptlab.open(folder("int8-rows"), hints=BY_COLUMNS).reshape(tp=2).state_dict(1)
    assert (state[f"{MODULE}.weight"] * state[f"{MODULE}.weight_scale"]).equal(
        truth("int8-rows")[f"{MODULE}.weight"][:, 20:]
    )


@pytest.mark.parametrize("name", [None, "packed4-asymmetric", "nf4-nested", "gptq"])
def test_a_reshape_that_would_part_codes_from_scales_is_refused(tmp_path, fp8_llama, name):
    plan = ckptlab.open(folder(name) if name else fp8_llama, hints=BY_COLUMNS if name else None).reshape(tp=4)
    assert "quantised-cut" in set(plan.problems.query("severity == 'error'")["code"])
    for use in (lambda: plan.state_dict(0), lambda: plan.write(tmp_path / "out", "universal", **QUIET)):
        with pytest.raises(CkptlabError, match="cannot cut the scales"):
            use()
