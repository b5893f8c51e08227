"""Folders and files that hold more than one model's weights, or less: nothing is passed over in silence."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import assert_same, case, identical
from damage import verdicts
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import ckptlab
from ckptlab import CkptlabError

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.distributed|single process)")


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))


def trained(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    return get_optimizer_state_dict(model, optimizer)


def save_torch(state, path):
    torch.save(state, path)


def save_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)


NESTINGS = {
    "composer": lambda model, adam: {"state": {"model": model, "optimizers": {"Adam": adam}}},
    "own keys": lambda model, adam: {"a": {"b": {"policy": model}, "c": {"d": {"adam": adam}}}},
    "twice wrapped": lambda model, adam: {"model": {"state_dict": model, "adam": adam}},
    "beside a tensor": lambda model, adam: {"generator": model, "opt": adam, "losses": torch.ones(5)},
}


@pytest.mark.parametrize("save", [save_torch, save_dcp])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_weights_are_found_at_any_depth(tmp_path, nesting, save):
    model = network()
    adam = trained(model)
    save(NESTINGS[nesting](model.state_dict(), adam) | {"rng": [{"torch": torch.get_rng_state()}]}, tmp_path / "saved")
    ck = ckptlab.open(tmp_path / "saved")
    assert_same(ck.state_dict(), model.state_dict())
    assert_same(ck.state_dict("exp_avg"), {name: state["exp_avg"] for name, state in adam["state"].items()})
    assert ["'losses'" in text for text in ck.assumptions] == [True] * (nesting == "beside a tensor")


@pytest.mark.parametrize("save", [save_torch, save_dcp])
def test_a_dotted_key_picks_one_of_two_nested_models(tmp_path, save):
    model, ema = network().state_dict(), network().state_dict()
    save({"state": {"model": model, "algorithms": {"ema": ema}}}, tmp_path / "saved")
    ck = ckptlab.open(tmp_path / "saved")
    assert_same(ck.state_dict(), model)
    assert "'state.algorithms.ema'" in ck.assumptions[0]
    assert_same(ckptlab.open(ck.path, hints={"weights_key": "state.algorithms.ema"}).state_dict(), ema)


def test_the_parts_of_a_model_stay_together(tmp_path):
    model = torch.nn.ModuleDict({"net": network(), "head": network()})
    torch.save({"model": {name: part.state_dict() for name, part in model.items()}}, tmp_path / "parts.pt")
    torch.save({"run": {"anything": model}}, tmp_path / "module.pt")
    for name in ("parts.pt", "module.pt"):
        assert_same(ckptlab.open(tmp_path / name).state_dict(), model.state_dict())


def test_state_dicts_under_keys_that_say_nothing(tmp_path):
    first, second = network().state_dict(), network().state_dict()
    torch.save({"G": first, "D": second}, tmp_path / "gan.pt")
    assert "'G', 'D' are read as the parts of one model" in ckptlab.open(tmp_path / "gan.pt").assumptions[0]
    torch.save({"G_ema": second, "G": first}, tmp_path / "ema.pt")
    assert_same(ckptlab.open(tmp_path / "ema.pt").state_dict(), first)


def test_a_file_beside_the_steps_is_named(tmp_path):
    save_dcp(network().state_dict(), tmp_path / "step_1")
    torch.save(network().state_dict(), tmp_path / "final.pt")
    assert "not final.pt" in ckptlab.open(tmp_path).assumptions[0]


def test_the_ranks_of_adapters_are_not_those_of_a_job(tmp_path):
    for rank in (8, 16):
        torch.save({"lora_A.weight": torch.randn(rank, 4)}, tmp_path / f"lora_rank{rank}.pt")
    assert ckptlab.scan(tmp_path)["verdict"].tolist() == ["good", "good"]


def test_tensors_that_a_reader_passes_over_are_named(tmp_path):
    copy = case("ds-zero0-bf16-dp2").copy(tmp_path)
    file = copy.file("*model_states.pt")
    torch.save(torch.load(file, weights_only=False) | {"ema": {"w": torch.ones(3)}}, file)
    ck = copy.open()
    assert ck.files["unused"].dropna().tolist() == ["ema.w"]
    assert "ema.w" in ck.check().set_index("code").loc["unused-tensors", "message"]
    assert "ema.w" in ck.merge(tmp_path / "out", progress=False).unused[0]


def test_optimizer_bin_is_read_and_checked(tmp_path):
    model = network()
    adam = trained(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(model.state_dict(), tmp_path / "pytorch_model_fsdp.bin")
    torch.save(adam, tmp_path / "optimizer.bin")
    ck = ckptlab.open(tmp_path)
    assert identical(ck.tensor("1.bias", "exp_avg"), adam["state"]["1.bias"]["exp_avg"])
    assert ck.assumptions == []
    os.truncate(tmp_path / "optimizer.bin", 900)
    assert verdicts(ckptlab.check(tmp_path)) == {("error", "damaged-file")}


def test_an_unused_file_is_still_checked(tmp_path):
    for name in ("model.safetensors", "model_1.safetensors"):
        save_file(network().state_dict(), tmp_path / name)
    os.truncate(tmp_path / "model_1.safetensors", 400)
    assert verdicts(ckptlab.check(tmp_path)) == {("warning", "damaged-side-file")}


def test_an_adapter_beside_its_base_is_named_and_can_be_opened(tmp_path):
    adapter = case("hf-peft-lora").copy(tmp_path)
    save_file(network().state_dict(), adapter.path / "model.safetensors")
    with pytest.warns(ckptlab.CkptlabWarning, match="without the adapter.*adapter_config.json"):
        adapter.open().merge(tmp_path / "out", progress=False)
    named = ckptlab.open(adapter.path / "adapter_config.json")
    assert_same(named.state_dict(), adapter.weights())
    assert named.assumptions == []


def save_shards(folder, weights, stem, index):
    homes = {name: f"{stem}-{at + 1:05d}-of-{len(weights):05d}.safetensors" for at, name in enumerate(weights)}
    for name, home in homes.items():
        save_file({name: weights[name]}, folder / home)
    (folder / index).write_text(json.dumps({"weight_map": homes}))
    return folder / index, folder / home


def test_of_several_sets_of_weights_the_named_one_is_read(tmp_path):
    full, half, old = network().state_dict(), network().half().state_dict(), network().state_dict()
    for weights, names in (
        (half, ("unet.fp16", "unet.safetensors.index.fp16.json")),
        (full, ("unet", "unet.safetensors.index.json")),
    ):
        paths = save_shards(tmp_path, weights, *names)
        assert_same(ckptlab.open(tmp_path).state_dict(), weights)
    assert "unet.fp16-00001" in ckptlab.open(tmp_path).assumptions[0]
    save_file(old, tmp_path / "model.safetensors")
    assert_same(ckptlab.open(tmp_path).state_dict(), old)
    for path in paths:
        assert_same(ckptlab.open(path).state_dict(), full)
    assert_same(ckptlab.open(tmp_path / "unet.fp16-00002-of-00004.safetensors").state_dict(), half)


def test_a_lone_file_is_preferred_to_its_variant_and_its_optimizer(tmp_path):
    model = network()
    save_file(model.state_dict(), tmp_path / "vae.safetensors")
    save_file(network().half().state_dict(), tmp_path / "vae.fp16.safetensors")
    torch.save(trained(network()), tmp_path / "optimizer.pt")
    ck = ckptlab.open(tmp_path)
    assert_same(ck.state_dict(), model.state_dict())
    assert "optimizer.pt, vae.fp16.safetensors" in ck.assumptions[0]


@pytest.mark.parametrize("pattern", ["checkpoint_{}.pt", "step9_part{}.pt", "weights-{}-of-4.pt"])
def test_numbered_files_with_other_names_are_one_model(tmp_path, pattern):
    weights = network().state_dict()
    for number, name in enumerate(weights, 1):
        torch.save({name: weights[name]}, tmp_path / pattern.format(number))
    assert_same(ckptlab.open(tmp_path).state_dict(), weights)
    assert verdicts(ckptlab.check(tmp_path)) == set()
    assert verdicts(ckptlab.check(tmp_path / pattern.format(4))) == {("warning", "part-of-model")}
    (tmp_path / pattern.format(2)).unlink()
    assert verdicts(ckptlab.check(tmp_path)) == {("warning", "part-of-model")}


@pytest.mark.parametrize("pattern", ["iter_{}_model_mp_{}.pt", "ckpt_{}_rank{}.pt", "ep0-ba{}-rank{}.pt"])
def test_files_of_ranks_are_joined_by_a_hint_and_are_no_steps(tmp_path, pattern):
    for step in (9, 10):
        whole = {"w": torch.randn(4, 6), "norm": torch.randn(6)}
        for rank in range(2):
            torch.save({"model": whole | {"w": whole["w"].chunk(2, 1)[rank]}}, tmp_path / pattern.format(step, rank))
    with pytest.raises(CkptlabError, match=r"2 ranks.*split_axis"):
        ckptlab.open(tmp_path)
    assert_same(ckptlab.open(tmp_path, hints={"split_axis": {"w": 1}}).state_dict(), whole)
    assert "good" not in set(ckptlab.scan(tmp_path)["verdict"])


def test_ranks_that_saved_the_same_model_are_each_whole(tmp_path):
    weights = network().state_dict()
    for rank in range(2):
        torch.save(weights, tmp_path / f"ckpt_rank{rank}.pt")
    assert_same(ckptlab.open(tmp_path).state_dict(), weights)
    assert verdicts(ckptlab.check(tmp_path / "ckpt_rank1.pt")) == set()


@pytest.mark.parametrize(
    ("save", "pattern", "link"),
    [(save_dcp, "step_{}", "LATEST"), (save_torch, "epoch_{}.pth", "latest.pth"), (save_torch, "{}.pt", "latest")],
)
def test_a_link_to_the_latest_is_a_pointer(tmp_path, save, pattern, link):
    steps = {step: network().state_dict() for step in (1, 2, 3)}
    for step, weights in steps.items():
        save({"model": weights}, tmp_path / pattern.format(step))
    (tmp_path / link).symlink_to(pattern.format(2))
    (tmp_path / "best").symlink_to(pattern.format(1))
    for ck in map(ckptlab.open, (tmp_path, tmp_path / link)):
        assert_same(ck.state_dict(), steps[2])
        assert ck.assumptions == []
    assert len(ckptlab.scan(tmp_path)) == len(steps)
    (tmp_path / pattern.format(2)).rename(tmp_path / pattern.format(4))
    assert verdicts(ckptlab.check(tmp_path)) == {("error", "bad-latest")}


def test_the_trainers_highest_step_is_no_guess_once_it_is_saved_whole(tmp_path):
    for step in (3, 12):
        shutil.copytree(case("hf-trainer").path, tmp_path / f"checkpoint-{step}")
    ck = ckptlab.open(tmp_path)
    assert ck.path.endswith("checkpoint-12") and not any("newest" in text for text in ck.assumptions)
    (tmp_path / "checkpoint-12/trainer_state.json").unlink()
    assert "does not name the newest" in ckptlab.open(tmp_path).assumptions[0]


@pytest.mark.parametrize("side_file", ["config.json", "notes.txt"])
def test_a_model_in_another_format_is_unknown_and_not_damaged(tmp_path, side_file):
    (step := tmp_path / "checkpoint-5").mkdir()
    (step / "flax_model.msgpack").write_bytes(b"\x81\xa1w\x01")
    (step / side_file).write_text("{}")
    assert ckptlab.scan(tmp_path)["verdict"].tolist() == ["unknown"]
    with pytest.raises(ckptlab.errors.UnsupportedError, match=r"flax_model\.msgpack"):
        ckptlab.open(step)


@pytest.mark.filterwarnings("error::ckptlab.CkptlabWarning")
def test_dropping_module_is_said_without_a_warning_and_can_be_undone(tmp_path):
    weights = torch.nn.ModuleDict({"module": network()}).state_dict()
    torch.save(weights, tmp_path / "model.pt")
    assert "'module.'" in ckptlab.open(tmp_path / "model.pt").merge(tmp_path / "out", progress=False).assumptions[0]
    assert_same(ckptlab.open(tmp_path / "model.pt", hints={"keep_module": True}).state_dict(), weights)


@pytest.mark.parametrize("save", [save_dcp, lambda state, path: save_file(state["model"], path / "model.safetensors")])
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_weight_that_was_stored_twice_counts_once(tmp_path, save, is_equal):
    embedding = torch.randn(8, 4)
    weights = {"transformer.wte.weight": embedding, "lm_head.weight": embedding + (not is_equal)}
    (step := tmp_path / "step").mkdir()
    save({"model": weights}, step)
    if save is save_dcp:
        assert ["'ties'" in text for text in ckptlab.open(step).assumptions] == [True] * is_equal
    (step / "config.json").write_text(json.dumps({"architectures": ["ALMHeadModel"], "tie_word_embeddings": True}))
    ck = ckptlab.open(step)
    assert ck.layers["parameters"].sum() == (32 if is_equal else 64)
    assert_same(load_file(ck.merge(tmp_path / "out", progress=False).files[0]), weights)


@pytest.mark.parametrize("pattern", ["hf_model_000{part}_{epoch}.pt", "w{epoch}.{part}.pt"])
def test_parts_of_several_epochs_are_never_whole_models(tmp_path, pattern):
    for epoch in range(2):
        for part, (name, tensor) in enumerate(network().state_dict().items(), 1):
            torch.save({name: tensor}, tmp_path / pattern.format(part=part, epoch=epoch))
    rows = ckptlab.scan(tmp_path)
    assert set(rows["verdict"]) == {"warning"} and not rows["newest_good"].any()
    with pytest.raises(CkptlabError, match="holds 2 checkpoints"):
        ckptlab.open(tmp_path)


@pytest.mark.parametrize("is_steps", [True, False])
def test_a_bare_number_counts_steps_only_if_names_repeat_along_it(tmp_path, is_steps):
    for first in range(2):
        weights = {f"{0 if is_steps else first}.{second}.weight": torch.randn(2, 2) for second in range(2)}
        for second, name in enumerate(weights):
            torch.save({name: weights[name]}, tmp_path / f"ckpt_{first}_{second}.pt")
    read = ckptlab.open(tmp_path).state_dict()
    assert len(read) == (2 if is_steps else 4)
    assert_same({name: read[name] for name in weights}, weights)


def test_an_optimizer_alone_is_not_the_step_to_use(tmp_path):
    model = network()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save({"optimizer": trained(model), "epochs_run": 1}, tmp_path / "recipe_state.pt")
    rows = ckptlab.scan(tmp_path)
    assert rows[["newest_good", "can_resume"]].values.tolist() == [[True, False], [False, False]]


def test_steps_that_keep_their_models_in_subfolders(tmp_path):
    for step in (5, 10):
        for part in ("unet", "unet_ema"):
            (folder := tmp_path / f"checkpoint-{step}" / part).mkdir(parents=True)
            save_file(network().state_dict(), folder / "diffusion_pytorch_model.safetensors")
        torch.save(trained(network()), folder.parent / "optimizer.bin")
        torch.save({"last_epoch": step}, folder.parent / "scheduler.bin")
    rows = ckptlab.scan(tmp_path)
    assert [path.split("/")[-3] for path in rows["path"][rows["newest_good"]]] == ["checkpoint-10"] * 2
    with pytest.raises(CkptlabError, match=r"no model\. Open one of unet/, unet_ema/"):
        ckptlab.open(folder.parent)


def test_a_sharded_export_in_a_subfolder_is_no_leftover(tmp_path):
    copy = case("dcp-safetensors-dp2-tp2").copy(tmp_path)
    (export := copy.file("*.safetensors").parent / "consolidated").mkdir()
    save_shards(export, network().state_dict(), "model", "model.safetensors.index.json")
    assert verdicts(ckptlab.check(copy.path, hints=copy.hints)) == set()


def test_an_index_of_another_save_is_blamed_and_the_shards_still_open(tmp_path):
    weights = network().state_dict()
    index, _ = save_shards(tmp_path, weights, "model", "model.safetensors.index.json")
    index.write_text(index.read_text().replace("of-00004", "of-00009"))
    with pytest.raises(CkptlabError, match=r"left from another save.*open .*model-00001-of-00004"):
        ckptlab.open(tmp_path)
    assert_same(ckptlab.open(tmp_path / "model-00001-of-00004.safetensors").state_dict(), weights)
