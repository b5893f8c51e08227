"""Folds of adapters that PEFT wrote, against its own merge_and_unload."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from cases import assert_same
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError
from ckptlab.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

RUNS = Path(__file__).parent.parent / "inputs/peft"
FOLD = {"format": "hf", "lora": "fold", "progress": False, "sync": False}
ADAPTER, PREFIX = "adapter/adapter_model.safetensors", "base_model.model."


def weights(folder):
    return load_file(folder / "model.safetensors")


def config(folder):
    return json.loads((folder / "config.json").read_text())


def copied(name, tmp_path):
    return shutil.copytree(RUNS / name, tmp_path / name)


def rewrite(file, change):
    save_file({name: one.clone() for name, one in change(load_file(file)).items()}, file.with_name("new"))
    file.with_name("new").replace(file)


def record(run, **keys):
    file = run / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize("task_bytes", [700, 2**20])
@pytest.mark.parametrize("name", [one.name for one in sorted(RUNS.iterdir()) if one.is_dir()])
def test_a_fold_is_merge_and_unload(tmp_path, set_limits, name, task_bytes):
    set_limits(task_bytes=task_bytes)
    out = ckptlab.open(RUNS / name / "adapter").merge(tmp_path / "out", base=RUNS / name / "base", **FOLD).path
    torch.testing.assert_close(weights(out), weights(RUNS / name / "merged"))
    for key in ("architectures", "vocab_size", "id2label", "tie_word_embeddings"):
        assert config(out).get(key) == config(RUNS / name / "merged").get(key)


@pytest.mark.parametrize("options", [{"trim_vocab": True}, {"like": RUNS / "experts/base"}])
def test_a_base_with_a_trainers_names_is_converted(tmp_path, options):
    base = ckptlab.open(RUNS / "experts/base").reshape().write(tmp_path / "base", "megatron-dist").path
    options = options | FOLD | {"base": base, "config": {"args": {"moe_expert_capacity_factor": None}}}
    out = ckptlab.open(RUNS / "experts/adapter").merge(tmp_path / "out", **options).path
    assert "args" not in config(out)
    torch.testing.assert_close(weights(out), weights(RUNS / "experts/merged"))
    assert config(out)["vocab_size"] == config(RUNS / "experts/merged")["vocab_size"]


def test_a_fold_is_rounded_once_to_another_dtype(tmp_path):
    adapter = ckptlab.open(RUNS / "experts/adapter")
    wide = weights(adapter.merge(tmp_path / "wide", "fp64", **FOLD).path)
    narrow = weights(adapter.merge(tmp_path / "narrow", "bf16", keep_dtype="*.w2.*", **FOLD).path)
    assert_same(narrow, {name: one.float() if ".w2." in name else one.bfloat16() for name, one in wide.items()})


def test_a_live_model_folds_with_only_its_scales_given(tmp_path):
    scales = {"lora_alpha": 5, "alpha_pattern": {"gate_up_proj": 10}, "use_rslora": False}
    live = ckptlab.open(RUNS / "experts/live")
    torch.testing.assert_close(
        weights(live.merge(tmp_path / "out", adapter_config=scales, **FOLD).path), weights(RUNS / "experts/merged")
    )
    with pytest.raises(CkptlabError, match="target_parameters"):
        live.merge(tmp_path / "adapter", lora="extract", adapter_config=scales)


def test_a_live_model_folds_into_a_base_on_disk(tmp_path):
    given = {"adapter_config": RUNS / "experts/adapter", "base": RUNS / "experts/base"}
    out = ckptlab.open(RUNS / "experts/live").merge(tmp_path / "out", **given, **FOLD).path
    torch.testing.assert_close(weights(out), weights(RUNS / "experts/merged"))


def test_the_recorded_base_is_an_assumption(tmp_path):
    assert main(["merge", str(RUNS / "experts/adapter"), str(tmp_path / "out"), "--lora", "fold"]) == 0
    torch.testing.assert_close(weights(tmp_path / "out"), weights(RUNS / "experts/merged"))
    result = ckptlab.open(RUNS / "experts/adapter").merge(tmp_path / "again", **FOLD)
    assert any(f"The base is {RUNS / 'experts/base'}" in text for text in result.assumptions)


@pytest.mark.parametrize("name", ["/gone/with/the/node", "memory://elsewhere/model", "./gone"])
def test_a_recorded_base_that_is_no_folder_is_not_followed(tmp_path, name):
    record(run := copied("experts", tmp_path), base_model_name_or_path=name)
    with pytest.raises(CkptlabError, match=r"no folder on this machine\. Give its path as base") as error:
        ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD)
    assert error.value.option == "base"


def test_a_recorded_hub_id_is_opened_at_its_revision(tmp_path, monkeypatch):
    record(run := copied("experts", tmp_path), base_model_name_or_path="org/model", revision="v2")
    indexes = {"org/model@v2": ckptlab.open(run / "base")._index}
    monkeypatch.setattr("ckptlab.transforms.lora.recorded.read_model", lambda given, _: indexes[given])
    out = ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD).path
    torch.testing.assert_close(weights(out), weights(run / "merged"))


def test_an_adapter_of_the_language_model_folds_into_the_whole(tmp_path):
    run = copied("experts-in-llava", tmp_path)
    rewrite(
        run / ADAPTER,
        lambda saved: {name.replace(".language_model", ""): one for name, one in saved.items() if "vision" not in name},
    )
    want = weights(run / "merged") | {name: one for name, one in weights(run / "base").items() if "vision" in name}
    torch.testing.assert_close(weights(ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD).path), want)


def test_a_base_with_the_published_vision_prefix_keeps_it(tmp_path):
    def published(saved):
        return {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in saved.items()}

    rewrite((run := copied("experts-in-llava", tmp_path)) / "base/model.safetensors", published)
    out = ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD).path
    torch.testing.assert_close(weights(out), published(weights(run / "merged")))


def test_tensors_in_a_file_beside_the_adapter_are_put_in(tmp_path):
    run, bias = copied("experts-in-llava", tmp_path), torch.arange(8.0)
    torch.save({f"{PREFIX}model.multi_modal_projector.linear_1.bias": bias}, run / "adapter/non_lora_trainables.bin")
    out = ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD).path
    torch.testing.assert_close(weights(out), weights(run / "merged") | {"multi_modal_projector.linear_1.bias": bias})


@pytest.mark.parametrize("are_equal", [True, False])
def test_saved_tables_stay_tied_only_if_they_agree(tmp_path, are_equal):
    record(run := copied("added-saved", tmp_path), modules_to_save=None)
    table = torch.arange(27 * 8.0).view(27, 8)
    tables = {f"{PREFIX}model.embed_tokens.weight": table, f"{PREFIX}lm_head.weight": table + (not are_equal)}
    rewrite(run / ADAPTER, lambda saved: {name: one for name, one in saved.items() if "lora_" in name} | tables)
    out = ckptlab.open(run / "adapter").merge(tmp_path / "out", trim_vocab=True, **FOLD).path
    assert (config(out)["tie_word_embeddings"], config(out)["vocab_size"]) == (are_equal, 27)
    assert weights(out)["model.embed_tokens.weight"].equal(table)
    assert "lm_head.weight" not in weights(out) if are_equal else weights(out)["lm_head.weight"].equal(table + 1)


def test_the_users_labels_are_kept(tmp_path):
    labels = {"id2label": {"0": "reward"}}
    result = ckptlab.open(RUNS / "bare-bert/adapter").merge(tmp_path / "out", config=labels, **FOLD)
    assert config(result.path)["id2label"] == labels["id2label"]
    assert not any("LABEL_0" in text for text in result.assumptions)


@pytest.mark.parametrize(
    ("name", "file", "lost", "message"),
    [
        ("experts", "base/model.safetensors", "experts.1.w3", "lacks some of the tensors that transformers joins"),
        ("dora-conv1d", ADAPTER, "c_attn.lora_magnitude", "lacks DoRA's lora_magnitude_vector"),
        ("bare-bert", ADAPTER, "classifier", "has that head"),
        ("tokens-added-alone", ADAPTER, "token_adapter", "lacks trainable_tokens_delta"),
    ],
)
def test_a_missing_part_is_refused(tmp_path, name, file, lost, message):
    run = copied(name, tmp_path)
    rewrite(run / file, lambda saved: {key: one for key, one in saved.items() if lost not in key})
    with pytest.raises(CkptlabError, match=message):
        ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD)


def test_a_head_without_the_added_tokens_is_refused(tmp_path):
    run = copied("experts", tmp_path)
    rewrite(run / ADAPTER, lambda saved: saved | {f"{PREFIX}model.embed_tokens.weight": torch.ones(30, 8)})
    with pytest.raises(CkptlabError, match=r"30 tokens in .* not the rows of 'lm_head.weight'"):
        ckptlab.open(run / "adapter").merge(tmp_path / "out", **FOLD)
