"""ModelScope's work folder, and PLUG."""

import pytest
import torch
from cases import assert_same, case

import ckptlab

PLUG = case("modelscope-plug-tp2-dp2")


@pytest.fixture
def work_folder(tmp_path):
    """With the hard links that the hook makes, and git cannot keep."""
    folder = PLUG.copy(tmp_path).path
    (folder / "output" / "model").mkdir()
    for file in (folder / "epoch_10").glob("mp_rank_*"):
        (folder / "output" / "model" / file.name).hardlink_to(file)
    return folder


def test_metadata_has_the_trainers_counters_and_the_filled_settings():
    ck = PLUG.open()
    assert (ck.format, ck.metadata["epoch"], ck.metadata["iteration"]) == ("modelscope", 9, 10)
    assert ck.metadata["ds_config"]["zero_optimization"]["reduce_bucket_size"] == 144


def test_plug_has_six_groups_and_weights_outside_them():
    ck = PLUG.open()
    assert list(ck.optimizer_groups["weight_decay"] > 0) == [True, False] * 3
    assert "bert.pooler.dense.weight" not in set(ck.optimizer_groups["names"].explode())
    assert ck.tensor("bert.pooler.dense.weight").dtype == torch.float16


def test_links_count_once(work_folder):
    files = ckptlab.open(work_folder).files.set_index("file")
    assert files.loc["output/model/mp_rank_01_model_states.pt", "link_to"] == "epoch_10/mp_rank_01_model_states.pt"
    on_disk = {path.stat().st_ino: path.stat().st_size for path in work_folder.rglob("*") if path.is_file()}
    assert files["bytes"].sum() == sum(on_disk.values())


def test_output_opens_as_weights_alone(work_folder):
    ck = ckptlab.open(work_folder / "output")
    assert_same(ck.state_dict(), {name: value.half() for name, value in PLUG.weights().items()})


def test_a_release_of_bare_state_dicts_knows_its_degree_from_the_configuration(work_folder):
    for file in sorted((work_folder / "output" / "model").iterdir()):
        file.unlink()
    torch.save({"bert.pooler.dense.weight": torch.ones(2, 2)}, file.with_name("mp_rank_00_model_states.pt"))
    with pytest.raises(ckptlab.CkptlabError, match=r"mp_rank_01_model_states\.pt is missing"):
        ckptlab.open(work_folder / "output")


def megatron_hook(folder, tag, step):
    """Save two tensor ranks as MegatronHook does, and return the whole weights."""
    whole = {"mlp.dense_h_to_4h.weight": torch.randn(12, 4), "mlp.dense_4h_to_h.weight": torch.randn(4, 12)}
    for rank in range(2):
        own = {name: tensor.chunk(2, axis)[rank].clone() for axis, (name, tensor) in enumerate(whole.items())}
        state = {at: {"step": step, "exp_avg": 2 * tensor} for at, tensor in enumerate(own.values())}
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": [0, 1]}]}
        torch.save(own, folder / f"{tag}_mp_rank_0{rank}_model_states.pt")
        trainer = {"meta": {"iter": step}, "optimizer": optimizer}
        torch.save(trainer, folder / f"{tag}_mp_rank_0{rank}_trainer_state.pth")
    return whole


def test_megatron_hooks_flat_files_are_steps_of_tensor_ranks(tmp_path):
    older, newer = megatron_hook(tmp_path, "epoch_9", 90), megatron_hook(tmp_path, "epoch_10", 100)
    ck = ckptlab.open(tmp_path)
    assert (ck.step, ck.topology.tp) == (100, 2)
    assert_same(ck.state_dict(), newer)
    assert_same(ck.state_dict("exp_avg"), {name: 2 * tensor for name, tensor in newer.items()})
    assert_same(ckptlab.open(tmp_path / "epoch_9_mp_rank_01_model_states.pt").state_dict(), older)
    with pytest.warns(ckptlab.CkptlabWarning):
        out = ck.reshape(tp=1, zero_stage=0).write(tmp_path.with_name("from-flat"), verify=True, progress=False)
    assert_same(ckptlab.open(out.path).state_dict(), newer)
    (tmp_path / "epoch_10_mp_rank_01_model_states.pt").unlink()
    with pytest.raises(ckptlab.CkptlabError, match=r"epoch_10_mp_rank_01_model_states\.pt is missing"):
        ckptlab.open(tmp_path)
