"""`ckptlab stats`, `ckptlab diff --allow`, and the facts that `inspect` gives."""

import json
import shutil

import pytest
import torch
from cases import CASES
from safetensors.torch import save_file

import ckptlab
from ckptlab import bundled
from ckptlab.cli import main

WEIGHT = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
PADDED = torch.cat([WEIGHT, torch.zeros(2, 4)])


def saved(path, **tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path.with_suffix(".safetensors"))
    return str(path.with_suffix(".safetensors"))


def test_stats_keeps_small_numbers_and_counts_nan(tmp_path, capsys):
    path = saved(tmp_path / "model", tiny=torch.full((4,), 1e-20), bad=torch.tensor([torch.nan]))
    assert main(["stats", path]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("2 rows, 1 with NaN", "2e-20"))
    assert main(["stats", path, "--include", "t*", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["stats"]
    assert (row["name"], row["norm"]) == ("tiny", pytest.approx(2e-20, rel=1e-5, abs=0))
    assert main(["stats", path, "--include", "none*"]) == 2


def test_stats_by_rank(capsys):
    words = ["stats", str(bundled.samples()["deepspeed-zero2"]), "--by", "rank", "--state", "exp_avg", "--json"]
    assert main(words) == 0
    assert [row["rank"] for row in json.loads(capsys.readouterr().out)["stats"]] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("other", "allow", "status"),
    [
        ({"w": WEIGHT.bfloat16()}, [], 1),
        ({"w": WEIGHT.bfloat16()}, ["rounding"], 0),
        ({"w": WEIGHT + 1e-3}, ["rounding"], 1),
        ({"w": WEIGHT + 1e-3}, ["changed"], 2),
        ({"w": WEIGHT}, ["roundin"], 2),
        ({"w": PADDED.bfloat16()}, ["rounding"], 1),
        ({"w": PADDED.bfloat16()}, ["rounding,padding"], 0),
        ({"w": WEIGHT.T.bfloat16()}, ["transposed"], 1),
        ({"w": WEIGHT.T.bfloat16()}, ["transposed", "rounding"], 0),
        ({"w": WEIGHT, "v": WEIGHT + 1}, ["only_b"], 0),
        ({"v": WEIGHT}, ["only_a,only_b"], 1),
    ],
)
def test_diff_allows_only_what_is_named(tmp_path, other, allow, status):
    flags = [word for kinds in allow for word in ("--allow", kinds)]
    assert main(["diff", saved(tmp_path / "a", w=WEIGHT), saved(tmp_path / "b", **other), *flags]) == status


def test_inspect_gives_the_architecture_the_dtype_and_the_trainable_count(capsys):
    assert main(["inspect", str(bundled.samples()["hf-trainer"]), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    parameters = sum(row["parameters"] for row in facts["layers"])
    assert (facts["architecture"], facts["dtypes"], facts["trainable"]) == ("LlamaForCausalLM", ["float32"], parameters)


def test_a_loss_that_was_logged_earlier_says_so(tmp_path):
    step = shutil.copytree(bundled.samples()["hf-trainer"], tmp_path / "run", copy_function=shutil.copyfile)
    path = next(step.rglob("trainer_state.json"))
    state = json.loads(path.read_text())
    path.write_text(json.dumps(state | {"log_history": [{"step": 1, "loss": 2.5}, {"step": 2, "eval_loss": 9.0}]}))
    ck = ckptlab.open(path.parent)
    assert (ck.loss, ck.summary["Loss"]) == (2.5, "2.5 at step 1")


def test_what_is_not_saved_is_not_shown(tmp_path):
    ck = ckptlab.open(saved(tmp_path / "model", **{"model.layers.0.self_attn.q_proj.weight": WEIGHT.half()}))
    assert ck.summary["Dtype"] == "float16"
    assert ck.summary.keys().isdisjoint({"Architecture", "Trainable", "Loss"})


@pytest.mark.parametrize("one", CASES, ids=lambda one: one.name)
def test_the_trainable_count_is_what_the_live_optimizer_held_or_unknown(one):
    ck = one.open()
    moments = ck.tensors.query("state == 'exp_avg' and bytes > 0")  # a tied weight's are saved once
    held = [
        value for (name, state), value in one.moments().items() if state == "exp_avg" and name in set(moments["name"])
    ]
    assert not held or ck.trainable in (None, sum(value.numel() for value in held))


def test_state_whose_parameters_are_unknown_still_gives_the_trainable_count(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    optimizer = torch.optim.Adam(model[1].parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "tuned.pt")
    ck = ckptlab.open(tmp_path / "tuned.pt")
    assert "exp_avg" not in set(ck.tensors["state"]) and ck.trainable == 12
