"""Importing another framework's model into Megatron. In tests/peers, the real Megatron-Core resumes from it."""

import itertools
import json
import shutil

import pytest
import torch
from cases import case, identical
from damage import verdicts
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, bundled
from ckptlab.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SAMPLES, DIST = bundled.samples(), "megatron-dist"
QUIET = {"progress": False, "sync": False}
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The Hugging Face folder of the Qwen3-MoE that Megatron itself saved as a sample."""
    out = tmp_path_factory.mktemp("mixture") / "hf"
    return ckptlab.open(SAMPLES["megatron-qwen3-moe"]).merge(out, format="hf", trim_vocab=True, **QUIET).path


def flags_of(result):
    """Return each flag with its value, or with True."""
    words = [*result.launch_flags, "--"]
    pairs = itertools.pairwise(words)
    return {flag: value.startswith("--") or value for flag, value in pairs if flag.startswith("--")}


def findings(plan, severity):
    return dict(plan.problems.query("severity == @severity")[["code", "message"]].to_numpy().tolist())


def edited(source, folder, weights=lambda tensors: None, **config):
    copy = shutil.copytree(source, folder / "edited")
    weights(tensors := load_file(copy / "model.safetensors"))
    save_file(tensors, copy / "model.safetensors")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | config))
    return ckptlab.open(copy)


def test_an_import_has_the_tensors_and_the_args_that_megatron_saved(mixture, tmp_path):
    real = ckptlab.open(SAMPLES["megatron-qwen3-moe"])
    plan = ckptlab.open(mixture).reshape(tp=2, ep=2)
    ours = ckptlab.open(plan.write(tmp_path / "out", DIST, layer_spec="local", verify=True, **QUIET).path)
    assert list(ours.state_dict()) == list(real.state_dict())
    for name, tensor in real.state_dict().items():
        rows = 93 if name in (EMBEDDING, "output_layer.weight") else None
        assert identical(ours.tensor(name)[:rows], tensor[:rows]), name
    assert ours.tensor(EMBEDDING).shape[0] == 256 and not ours.tensor(EMBEDDING)[93:].any()
    args = real.metadata["args"]
    differing = {key for key, value in ours.metadata["args"].items() if args.get(key, value) != value}
    assert differing == {"make_vocab_size_divisible_by", "padded_vocab_size"}
    assert set(real._index.framework_state.extra_states) <= set(ours._index.framework_state.extra_states)


@pytest.mark.parametrize("degrees", [{}, {"tp": 2, "pp": 2, "ep": 4}, {"ep": 2, "dp": 6, "layer_spec": "local"}])
def test_an_import_checks_clean_and_reshapes_and_exports_again(mixture, tmp_path, degrees):
    plan = ckptlab.open(mixture).reshape(**degrees, format="megatron")
    assert not findings(plan, "warning")
    first = ckptlab.open(plan.write(tmp_path / "first", **QUIET).path)
    assert first.topology == plan.topology and first.path.endswith("release")
    assert verdicts(first.check(deep=True, progress=False)) == set()
    again = first.reshape(tp=1, pp=2, dp=2, ep=2).write(tmp_path / "again", "megatron-legacy", **QUIET)
    assert again.launch_flags == ()
    ckptlab.open(again.path).merge(tmp_path / "hf", format="hf", trim_vocab=True, **QUIET)
    assert set(ckptlab.diff(mixture, tmp_path / "hf", progress=False)["kind"]) == {"equal"}


def test_the_special_tokens_come_back(mixture, tmp_path):
    tokens = {"bos_token_id": 0, "eos_token_id": [2, 7], "pad_token_id": 0, "sep_token_id": 5}
    result = edited(mixture, tmp_path, **tokens).reshape().write(tmp_path / "a", DIST, **QUIET)
    config = ckptlab.open(ckptlab.open(result.path).merge(tmp_path / "b", format="hf", **QUIET).path).metadata["config"]
    assert config.items() >= tokens.items()
    assert "token-id" not in " ".join(map(str, result.launch_flags[2:]))


def test_the_preview_is_of_the_imported_model(mixture, tmp_path):
    ck = ckptlab.open(mixture)
    plan = ck.reshape(tp=2, pp=2, ep=2, format=DIST)
    assert plan.transfers["bytes"].sum() == plan.sources["bytes"].sum() == ck.tensors["bytes"].sum()
    last = plan.state_dict(7)
    assert "decoder.layers.1.pre_mlp_layernorm.weight" in last and EMBEDDING not in last
    gate, up = (ck.tensor(f"model.layers.1.mlp.experts.3.{role}_proj.weight")[6:] for role in ("gate", "up"))
    assert identical(last["decoder.layers.1.mlp.experts.local_experts.3.linear_fc1.weight"], torch.cat([gate, up]))
    report = json.loads(plan.report(tmp_path / "plan.json").read_text())
    assert report["facts"]["source_topology"] == vars(ck.topology) and len(plan.memory()) == 8
    dry, result = plan.write(tmp_path / "out", dry_run=True), plan.write(tmp_path / "out", **QUIET)
    assert (dry.bytes, dry.launch_flags) == (result.bytes, result.launch_flags)


def test_the_command_prints_the_flags(mixture, tmp_path, capsys):
    assert main(["reshape", str(mixture), str(tmp_path / "a b"), "--tp=2", "--ep=2", "--format", DIST]) == 0
    printed = capsys.readouterr().out
    assert f"Launch with: --load '{tmp_path}/a b' --num-layers 2 " in printed
    for flag in ("--sequence-parallel", "--disable-bias-linear", "--norm-epsilon 1e-06", "--padded-vocab-size 256"):
        assert f" {flag} " in printed


@pytest.mark.parametrize(
    ("degrees", "code"),
    [
        ({"tp": 3}, "heads"),
        ({"ep": 3}, "experts"),
        ({"ep": 2, "dp": 3}, "experts-and-data"),
        ({"pp": 3}, "stages"),
        ({"zero_stage": 2}, "zero-stage"),
        ({"config": {"model_type": "olmoe", "architectures": ["OlmoeForCausalLM"]}}, "not-megatron"),
        ({"config": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, "not-megatron"),
        ({"layer_spec": "local", "format": "dcp"}, "not-an-import"),
    ],
)
def test_what_megatron_would_refuse_is_refused(mixture, tmp_path, degrees, code):
    plan = ckptlab.open(mixture).reshape(**{"format": DIST} | degrees)
    assert code in findings(plan, "error")
    with pytest.raises(CkptlabError, match="Cannot write"):
        plan.write(tmp_path / "out", **QUIET)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_experts_per_tok": 1, "norm_topk_prob": True}, "moe_router_topk=1"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.0}}, "'attention_factor': 1"),
    ],
)
def test_a_refusal_names_the_setting(mixture, config, cause):
    assert cause in findings(ckptlab.open(mixture).reshape(format=DIST, config=config), "error")["not-megatron"]


def test_a_tied_head_that_was_saved_twice_is_dropped_only_if_it_is_a_copy(mixture, tmp_path):
    assert "has its own 'lm_head.weight'" in findings(tied(mixture), "error")["not-megatron"]
    copy = shutil.copytree(mixture, tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, copy / "model.safetensors")
    assert not findings(tied(copy), "error") and not findings(tied(copy), "warning")


def tied(folder):
    return ckptlab.open(folder).reshape(format=DIST, config={"tie_word_embeddings": True})


def test_layers_of_two_dtypes_are_stacked_in_the_wider(mixture, tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight"
    source = edited(mixture, tmp_path, lambda tensors: tensors.update({name: tensors[name].bfloat16()}))
    ours = ckptlab.open(source.reshape().write(tmp_path / "out", DIST, verify=True, **QUIET).path)
    assert identical(ours.tensor("decoder.layers.0.self_attention.linear_proj.weight"), source.tensor(name).float())


@pytest.mark.parametrize(("pp", "counts"), [(2, [6, 5]), (3, [4, 4, 3]), (4, [3, 3, 3, 2]), (7, [3, 1, 1, 1, 1, 1, 3])])
def test_only_the_first_and_the_last_stage_differ(mixture, tmp_path, pp, counts):
    def deepen(tensors):
        first = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name}
        tensors |= {n.replace("layers.0", f"layers.{i}"): t.clone() for n, t in first.items() for i in range(2, 11)}

    plan = edited(mixture, tmp_path, deepen, num_hidden_layers=11).reshape(pp=pp, format=DIST)
    assert plan.layers[plan.layers["layer"].str.isdecimal()].groupby("pp_rank").size().tolist() == counts
    flags = flags_of(plan.write(dry_run=True))
    assert [int(flags[f"--decoder-{end}-pipeline-num-layers"]) for end in ("first", "last")] == [counts[0], counts[-1]]


def test_a_flag_that_is_on_by_default_is_only_ever_switched_off():
    flags = flags_of(ckptlab.open(SAMPLES["deepspeed-3d-gpt"]).reshape(format=DIST).write(dry_run=True))
    assert flags["--position-embedding-type"] == "learned_absolute"
    assert not flags.keys() & {"--add-bias-linear", "--disable-bias-linear", "--bias-gelu-fusion"}


def test_a_zero_run_brings_its_masters_moments_and_groups(tmp_path):
    ck = ckptlab.open(SAMPLES["deepspeed-zero3"])
    plan = ck.reshape(tp=2, format=DIST)
    assert plan.topology.zero_stage == 1 and findings(plan, "warning").keys() == {"schedule", "padding"}
    result = plan.write(tmp_path / "out", verify=True, **QUIET)
    ours = ckptlab.open(result.path)
    for state in ("master", "exp_avg", "exp_avg_sq"):
        halves = [ck.tensor(f"model.layers.1.mlp.{role}_proj.weight", state) for role in ("gate", "up")]
        assert identical(ours.tensor("decoder.layers.1.mlp.linear_fc1.weight", state), torch.cat(halves))
    assert identical(ours.tensor(EMBEDDING, "weight"), ours.tensor(EMBEDDING, "master").bfloat16())
    groups = [(g.settings["step"], g.settings["lr"], g.settings["weight_decay"]) for g in ours._index.training.groups]
    assert groups == [(3, 0.003, 0.1), (3, 0.003, 0.0)]
    assert (ours.step, ours.metadata["opt_param_scheduler"]["num_steps"]) == (3, 24)
    wanted = {"--lr": "0.003", "--lr-decay-style": "constant", "--global-batch-size": "8", "--bf16": True}
    assert flags_of(result).items() >= (wanted | {"--use-distributed-optimizer": True}).items()
    assert ours.check(deep=True, progress=False).attrs["can_resume"]


def test_the_trainers_schedule_goes_on():
    plan = ckptlab.open(SAMPLES["hf-trainer"]).reshape(pp=2, format=DIST)
    wanted = {"--lr": "0.01", "--lr-decay-style": "linear", "--train-iters": "3", "--clip-grad": "1.0"}
    assert flags_of(plan.write(dry_run=True)).items() >= wanted.items()
    assert findings(plan, "warning").keys() == {"assumption", "padding"}


def test_a_given_schedule_is_held_to_the_saved_rate():
    def planned(**schedule):
        return ckptlab.open(SAMPLES["deepspeed-zero3"]).reshape(format=DIST, schedule=schedule)

    plan = planned(lr=0.005, min_lr=0.001, lr_decay_style="cosine", lr_warmup_iters=1, train_iters=5)  # half way down
    assert findings(plan, "warning").keys() == {"padding"}
    assert flags_of(plan.write(dry_run=True)).items() >= {"--lr": "0.005", "--min-lr": "0.001"}.items()
    warned = findings(planned(lr_decay_style="linear", train_iters=6), "warning")
    assert "0.0015 at step 3; the source had 0.003" in warned["schedule"]
    assert "needs train_iters" in findings(planned(lr_decay_style="linear"), "error")["not-megatron"]
    assert "Did you mean 'train_iters'" in findings(planned(train_iter=6), "error")["not-megatron"]


def with_optimizer(folder, change):
    copy = shutil.copytree(SAMPLES["hf-trainer"], folder / "run")
    (file,) = copy.rglob("optimizer.pt")
    change(saved := torch.load(file))
    torch.save(saved, file)
    return ckptlab.open(copy).reshape(format=DIST)


def test_settings_that_megatrons_groups_cannot_keep_are_named(tmp_path):
    plan = with_optimizer(tmp_path, lambda saved: saved["param_groups"][1].update(weight_decay=0.3))
    message = findings(plan, "warning")["groups"]
    assert "5 parameters" in message and "weight_decay=0.0, where the source had weight_decay=0.3" in message


def test_another_optimizer_is_refused(tmp_path):
    def as_lion(saved):
        for state in saved["state"].values():
            del state["exp_avg_sq"]

    assert "import those weights" in findings(with_optimizer(tmp_path, as_lion), "error")["not-megatron"]


def test_a_run_with_adapters_is_refused():
    assert "LoRA" in findings(case("ds-zero3-lora-dp3").open().reshape(format=DIST), "error")["not-megatron"]


def test_the_advisor_offers_megatron_for_the_layouts_that_cut_the_model(mixture):
    frame = ckptlab.open(mixture).layouts(4, "80GB")
    cuts = (frame["tp"] * frame["pp"] * frame["ep"] > 1) & (frame["zero_stage"] < 2)
    assert cuts.any() and (frame["format"] == DIST).tolist() == cuts.tolist()
