"""Finding the checkpoint that a user means, and refusing what is not one."""

import gc
import json
import re
import shutil
from argparse import Namespace

import pytest
import torch
from cases import assert_same, case
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, bundled

RUN = case("ds-run-three-tags")


@pytest.mark.parametrize("step", [2, 9])
def test_a_tag_a_step_folder_and_a_rank_file_name_the_same_step(step):
    tag = f"global_step{step}"
    truth = load_file(RUN.folder / f"weights.{tag}.safetensors")
    for ck in (RUN.open(tag=tag), *map(ckptlab.open, (RUN.path / tag, *(RUN.path / tag).iterdir()))):
        assert ck.step == step
        assert_same(ck.state_dict(), truth)


def test_a_bare_number_is_the_tag_of_that_step(tmp_path):
    assert RUN.open(tag="9").step == RUN.open(tag=9).step == ckptlab.open(RUN.path / "global_step9", "9").step == 9
    with pytest.raises(ckptlab.CkptlabError, match="no tag '0'"):  # not the end of global_step10
        RUN.open(tag="0")
    run = RUN.copy(tmp_path)
    (run.path / "global_step2").rename(run.path / "other_step9")
    with pytest.raises(ckptlab.CkptlabError, match="no tag '9'"):
        run.open(tag="9")


def test_a_config_opens_its_folder_and_other_text_is_not_called_damaged(tmp_path):
    folder = bundled.samples()["hf-sharded"]
    assert ckptlab.open(folder / "config.json").path == ckptlab.open(folder).path
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ckptlab.CkptlabError, match="holds no tensors") as raised:
        ckptlab.open(tmp_path / "tokenizer.json")
    assert not isinstance(raised.value, ckptlab.errors.DamagedError)


def test_without_latest_the_highest_step_is_opened_and_that_is_said(tmp_path):
    run = RUN.copy(tmp_path)
    (run.path / "latest").unlink()
    assert run.open().step == 10
    assert "global_step10 was opened" in run.open().assumptions[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_latest_as_an_editor_saved_it(tmp_path, encoding):
    run = RUN.copy(tmp_path)
    (run.path / "latest").write_bytes(" global_step9\r\n".encode(encoding))
    assert run.open().step == 9


def test_a_trainers_output_folder_opens_its_checkpoint():
    assert ckptlab.open(case("hf-trainer").path.parent).step == 3


def test_a_latest_that_is_a_path_into_its_own_run_is_no_guess(tmp_path):
    run = RUN.copy(tmp_path)
    for text in ("./global_step9/", str(run.path / "global_step9")):
        (run.path / "latest").write_text(text)
        assert (run.open().step, run.open().assumptions) == (9, [])


def test_a_renamed_step_is_a_guess_that_a_merge_repeats(tmp_path):
    run = RUN.copy(tmp_path)
    (run.path / "global_step10").rename(run.path / "best")
    with pytest.warns(ckptlab.CkptlabWarning, match="names 'global_step10'.*best records that step"):
        run.open().merge(tmp_path / "out", progress=False)


def save_model(folder, step, state=None):
    """Save a model that only its head tells from those of other steps."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"layers.{n:03}.weight": torch.ones(2, 4) for n in range(200)}
    save_file(weights | {"score.weight": torch.full((2, 4), float(step))}, folder / "model.safetensors")
    if state is not None:
        (folder / "trainer_state.json").write_text(json.dumps(state))


@pytest.mark.parametrize(
    ("saved", "recorded", "ends_with_best", "opened", "is_guess"),
    [
        (10, None, False, 10, False),
        (10, 2, False, 10, False),
        (12, 12, False, 12, False),
        (9, None, True, 9, False),
        (9, None, False, 10, True),
        (2, None, True, 10, True),
        (1, 1, False, 10, True),
        (1, None, False, 1, True),
    ],
)
def test_a_model_beside_the_steps(tmp_path, saved, recorded, ends_with_best, opened, is_guess):
    for step in (2, 9, 10):
        folder = tmp_path / f"checkpoint-{step}"
        save_model(folder, step, {"global_step": step, "best_model_checkpoint": "out/checkpoint-9"})
        torch.save(Namespace(load_best_model_at_end=ends_with_best), folder / "training_args.bin")
    save_model(tmp_path, saved, recorded and {"global_step": recorded})
    ck, itself = ckptlab.open(tmp_path), ckptlab.open(tmp_path, tag=".")
    assert ck.tensor("score.weight")[0, 0] == opened
    assert ["checkpoint-10" in text for text in ck.assumptions] == [True] * is_guess
    assert (itself.tensor("score.weight")[0, 0], itself.assumptions) == (saved, [])
    assert ckptlab.scan(tmp_path).set_index("path")["step"].fillna(0)[str(tmp_path)] == (recorded or 0)


@pytest.mark.parametrize("name", ["ds-0.16-zero3-bf16-dp4", "dcp-fsdp2-dp2-tp2"])
def test_a_final_model_is_known_by_the_shards_of_the_last_step(tmp_path, name):
    shutil.copytree(case(name).path, tmp_path / "checkpoint-3")
    for scale, is_guess in ((1, False), (1.1, True)):
        weights = {key: (value * scale).bfloat16() for key, value in case(name).weights().items()}
        save_file(weights, tmp_path / "model.safetensors")
        ck = ckptlab.open(tmp_path)
        assert (ck.format, bool(ck.assumptions)) == ("huggingface", is_guess)


def test_per_node_folders_open_as_one(tmp_path):
    source = case("ds-zero3-lora-dp3")
    nodes = [source.copy(tmp_path / node).path for node in "ab"]
    for node, absent in zip(nodes, ("*pp_rank_2_*", "*pp_rank_[01]_*"), strict=True):
        for file in list(node.rglob(absent)):
            file.unlink()
    assert_same(ckptlab.open(nodes).state_dict(), source.weights())


def test_a_missing_path(tmp_path):
    with pytest.raises(CkptlabError, match=r"nowhere does not exist\. Give"):
        ckptlab.open(tmp_path / "nowhere")


def test_a_folder_that_is_no_checkpoint_says_what_it_has_and_what_was_sought(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(CkptlabError, match=r"notes\.txt.*Looked for.*DeepSpeed"):
        ckptlab.open(tmp_path)


def test_two_runs_in_one_folder_are_for_the_user_to_choose(tmp_path):
    for name in ("run1", "run2"):
        shutil.copytree(RUN.path, tmp_path / name)
    with pytest.raises(CkptlabError, match="one of run1, run2"):
        ckptlab.open(tmp_path)


@pytest.mark.parametrize(
    "text", ["global_step11", "", "../elsewhere", "best_epoch_2", "ckpt_ep2", "../other/global_step2"]
)
def test_a_latest_that_names_nothing_lists_the_steps(tmp_path, text):
    run = RUN.copy(tmp_path)
    (run.path / "latest").write_text(text)
    with pytest.raises(CkptlabError, match=r"latest names.*global_step10, global_step9"):
        run.open()


@pytest.mark.parametrize(
    "name",
    [
        "ds-0.16-zero3-bf16-dp4",
        "ds-zero3-lora-dp3",
        "ds-0.9-zero2-bf16-dp3",
        "ds3d-moe-ep2-dp4-zero2",
        "ds3d-bloom-tp2-pp2-dp2-drift",
        "ds3d-plain-pp3-dp2",
        "hf-sharded-bin",
        "hf-sharded-safetensors",
    ],
)
def test_each_rank_file_is_named_when_cut_or_missing(tmp_path, name):
    copy = case(name).copy(tmp_path)
    files = [path for path in copy.path.rglob("*") if path.suffix in (".pt", ".bin", ".safetensors")]
    for file in files:
        data = file.read_bytes()
        file.write_bytes(data[: len(data) // 2])
        with pytest.raises(CkptlabError, match=re.escape(file.name)):
            copy.open()
        file.unlink()
        without_numbers = "plain" in name and file.name.startswith("layer")  # nothing lists a plain pipeline's layers
        if not (without_numbers and not torch.load(case(name).file(file.name))):  # one without state is no loss
            with pytest.raises(CkptlabError, match="layer_" if without_numbers else re.escape(file.name)):
                copy.open()
        file.write_bytes(data)
    assert len(files) >= 3


def test_an_optimizer_file_of_another_run_is_refused(tmp_path):
    copy = case("ds-0.16-zero3-bf16-dp4").copy(tmp_path)
    victim = copy.file("*pp_rank_1_*optim*")
    shutil.copy(case("ds-zero3-buffers-dp3").file("*pp_rank_1_*optim*"), victim)
    with pytest.raises(CkptlabError, match=re.escape(victim.name)):
        copy.open()


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    copy = case("hf-sharded-safetensors").copy(tmp_path)
    copy.file("*.index.json").write_text(json.dumps({"weight_map": {"w": "../weights.safetensors"}}))
    with pytest.raises(CkptlabError, match="outside the checkpoint's folder"):
        copy.open()


def test_zero3_placeholders_are_not_taken_for_a_model(tmp_path):
    save_file({"a.weight": torch.empty(0), "b.weight": torch.empty(0)}, tmp_path / "model.safetensors")
    with pytest.raises(CkptlabError, match="placeholders"):
        ckptlab.open(tmp_path)


@pytest.mark.parametrize(
    ("hints", "message"),
    [({"head": 4}, "Did you mean 'heads'"), ({"heads": 0}, "from 1"), ({"qkv_layout": "thirds"}, "per_head")],
)
def test_a_bad_hint(hints, message):
    with pytest.raises(CkptlabError, match=message):
        RUN.open(hints=hints)


def test_a_known_hint_that_is_not_needed_changes_nothing():
    assert_same(RUN.open(hints={"heads": 2, "vocab_size": 5, "split_axis": {"x": 0}}).state_dict(), RUN.weights())


def test_a_wrong_name_state_or_index():
    ck = RUN.open()
    with pytest.raises(CkptlabError, match=r"Did you mean 'lm_head\.weight'"):
        ck.tensor("lm_head.wieght")
    with pytest.raises(CkptlabError, match="exp_avg_sq"):
        ck.tensor("lm_head.weight", "momentum")
    for index in (10**6, (0, 0, 0), slice(None, None, -1), "a"):
        with pytest.raises(CkptlabError, match="is no index"):
            ck.tensor("lm_head.weight", index=index)
    assert ck.state_dict().get("absent") is None


def test_text_from_a_checkpoint_prints_as_text(tmp_path):
    torch.save({"model": {"w": torch.ones(1)}, "<img>\x1b[2J": {"w": torch.ones(1)}}, tmp_path / "file.pt")
    ck = ckptlab.open(tmp_path / "file.pt")
    assert "&lt;img&gt;" in ck._repr_html_()
    assert "\x1b" not in repr(ck)


@pytest.mark.parametrize("is_running", [True, False])
def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(tmp_path, is_running):
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    gc.enable() if is_running else gc.disable()
    try:
        with pytest.raises(CkptlabError):
            ckptlab.open(tmp_path)
        assert gc.isenabled() == is_running
    finally:
        gc.enable()
