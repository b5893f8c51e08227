"""The order of ZeRO's flat buffers after a reshape, held to the order that DeepSpeed built for the same model."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from cases import case

import ckptlab
from ckptlab import CkptlabError
from ckptlab.formats.deepspeed import optimizer_writer
from ckptlab.sharding import plan as placement
from ckptlab.sharding import zero
from ckptlab.storage.containers import sniffing
from ckptlab.storage.folders import locate

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
INPUTS = Path(__file__).parents[1] / "inputs/zero-order"
ZERO2, ZERO3 = INPUTS / "routers-zero2-dp2", INPUTS / "routers-zero3-dp2"


def saved(folder, pattern="*mp_rank_00_model_states.pt"):
    return sniffing.load(locate(min(folder.rglob(pattern)))[1])


def flat_order(folder):
    return [list(shapes) for shapes in saved(folder)["param_shapes"]]


def reshaped(source, out, format="deepspeed", hints=None, **degrees):
    plan = ckptlab.open(source, hints=hints).reshape(**degrees)
    return plan.write(out, format, verify=True, progress=False, sync=False).path


def findings(source, **degrees):
    problems = ckptlab.open(source).reshape(**degrees).write(format="deepspeed", dry_run=True).problems
    return [(row.severity, row.code) for row in problems.itertuples() if row.severity != "info"]


def edited(source, tmp_path, edit):
    """A copy of a step in which `edit` has changed each rank's model states."""
    copy = Path(shutil.copytree(source, tmp_path / "edited"))
    for path in copy.rglob("*model_states.pt"):
        state = torch.load(path)
        edit(state)
        torch.save(state, path)
    return copy


@pytest.mark.parametrize(
    ("source", "degrees", "truth"),
    [
        ("routers-zero3-dp2", {"zero_stage": 2}, "routers-zero2-dp2"),
        ("routers-zero3-dp2", {"dp": 3}, "routers-zero3-dp3"),
        ("round-robin-zero2-dp2", {"dp": 3, "zero_stage": 1}, "round-robin-zero1-dp3"),
    ],
)
def test_the_order_is_deepspeeds_own(tmp_path, source, degrees, truth):
    assert flat_order(reshaped(INPUTS / source, tmp_path / "out", **degrees)) == flat_order(INPUTS / truth)


@pytest.mark.parametrize("format", ["deepspeed", "universal"])
def test_an_output_still_shows_its_fp32_modules(tmp_path, format):
    first = reshaped(ZERO3, tmp_path / "first", format, dp=5)
    assert flat_order(reshaped(first, tmp_path / "three", dp=3)) == flat_order(INPUTS / "routers-zero3-dp3")
    assert flat_order(reshaped(first, tmp_path / "two", zero_stage=2)) == flat_order(ZERO2)


def test_without_the_trainer_only_a_hint_puts_fp32_modules_back(tmp_path):
    source = shutil.copytree(ZERO3, tmp_path / "run", ignore=shutil.ignore_patterns("trainer_state.json"))
    assert findings(source, dp=3) == []
    decayed, rest = flat_order(ZERO2)
    for hints in (None, {"optimizer_groups": [decayed[::-1], rest]}, {"optimizer_groups": [decayed[1:], rest]}):
        with pytest.raises(CkptlabError, match=r"mlp.gate.weight.*optimizer_groups.*universal"):
            reshaped(source, tmp_path / "out", hints=hints, zero_stage=2)
    assert findings(reshaped(source, tmp_path / "universal", "universal"), zero_stage=2) == [("error", "unknown-order")]
    given = [sorted(decayed, key=lambda name: "mlp.gate." not in name), rest]
    assert flat_order(reshaped(source, tmp_path / "out", hints={"optimizer_groups": given}, zero_stage=2)) == given


def test_stage_3_is_refused_where_the_files_show_fp32_modules_and_do_not_list_them(tmp_path):
    assert findings(ZERO2, zero_stage=3) == [("error", "fp32-modules")]
    assert findings(ZERO2, zero_stage=1) == []
    assert findings(reshaped(ZERO2, tmp_path / "universal", "universal", zero_stage=3)) == [("error", "fp32-modules")]


@pytest.mark.parametrize(
    "settings",
    [{"data_types": {"keep_in_fp32_modules": []}}, {"zero_optimization": {"offload_param": {"device": "cpu"}}}],
    ids=str,
)
def test_a_config_can_rule_out_fp32_modules(tmp_path, settings):
    source = edited(ZERO2, tmp_path, lambda state: state["ds_config"].update(settings))
    assert flat_order(reshaped(source, tmp_path / "out", zero_stage=3)) == flat_order(ZERO2)


def test_a_list_of_fp32_modules_does_not_rule_them_out_after_a_stay_at_stage_2(tmp_path):
    listed = {"data_types": {"keep_in_fp32_modules": ["gate.weight", "e_score_correction_bias"]}}
    source = edited(ZERO3, tmp_path, lambda state: state["ds_config"].update(listed))
    assert findings(reshaped(source, tmp_path / "out", zero_stage=2), zero_stage=3) == [("error", "fp32-modules")]


@pytest.mark.parametrize(("model_type", "warns"), [("llama", False), ("t5", False), ("deepseek_v2", True)])
def test_a_model_that_may_have_fp32_modules_gets_a_warning(tmp_path, model_type, warns):
    source = shutil.copytree(INPUTS / "round-robin-zero2-dp2", tmp_path / "run")
    (source / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert findings(source, zero_stage=3) == [("warning", "fp32-modules")] * warns


@pytest.mark.parametrize(("size", "expected"), [("900", []), (10**9, [("error", "unknown-order")])])
def test_sub_groups_must_follow_from_the_saved_config(tmp_path, size, expected):
    source = edited(ZERO3, tmp_path, lambda state: state["ds_config"]["zero_optimization"].update(sub_group_size=size))
    assert findings(source, dp=3) == findings(source, zero_stage=2) == expected


def test_round_robin_order_starts_where_bf16_optimizer_ends(tmp_path):
    ck = case("ds3d-bloom-tp2-pp2-dp2-drift").open()
    run = ck._index.framework_state.job  # its files pickle Megatron's classes, so torch cannot edit them
    for config in (run.config, *(part.engine["ds_config"] for part in run.parts)):
        config["zero_optimization"]["round_robin_gradients"] = True
    zero0, zero1 = (ck.reshape(zero_stage=n).write(tmp_path / str(n), progress=False).path for n in (0, 1))
    assert flat_order(zero0) == flat_order(case("ds3d-bloom-tp2-pp2-dp2-drift").folder)
    assert flat_order(zero1) == [names[::2] + names[1::2] for names in flat_order(zero0)]


def test_a_group_that_is_all_frozen_keeps_its_place(tmp_path):
    source = INPUTS / "frozen-group-zero3-dp2"
    theirs, ours = (
        saved(folder, "*optim_states.pt")["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"]
        for folder in (source, reshaped(source, tmp_path / "out", dp=3))
    )
    assert [group["params"] for group in theirs] == [[], [0]]
    assert ours == theirs


def test_a_parameter_without_state_is_not_given_a_place(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2))
    model[0].weight.requires_grad = False
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    with pytest.raises(CkptlabError, match=r"no state for 0.weight"):
        reshaped(tmp_path / "run.pt", tmp_path / "out", dp=2, zero_stage=2)
    for format, stage in (("deepspeed", 0), ("dcp", None)):
        output = ckptlab.open(reshaped(tmp_path / "run.pt", tmp_path / format, format, zero_stage=stage))
        assert torch.equal(output.tensor("0.weight"), model[0].weight)


def test_an_ep_that_would_regroup_the_experts_is_refused():
    source = INPUTS / "two-and-four-experts-zero2-dp1"
    assert findings(source, dp=4, ep=2) == []
    assert findings(source, dp=4, ep=4) == [("error", "unknown-order")]


@pytest.mark.parametrize(
    ("source", "module", "name", "fault"),
    [
        (
            "routers-zero3-dp2",
            optimizer_writer,
            "sub_groups",
            lambda group, _, *rest: zero.sub_groups(group, (), *rest),
        ),
        ("routers-zero3-dp2", optimizer_writer, "sub_group_size", lambda _: 10**9),
        ("round-robin-zero2-dp2", placement, "round_robin", lambda names, _: names),
    ],
    ids=["dtypes", "sub_group_size", "round robin"],
)
def test_a_write_catches_right_tensors_in_wrong_places(tmp_path, monkeypatch, source, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(CkptlabError, match=r"failed its own check.*universal"):
        reshaped(INPUTS / source, tmp_path / "out", dp=3)
    assert os.listdir(tmp_path) == []
