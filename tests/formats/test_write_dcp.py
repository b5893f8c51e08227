"""Writing DCP. The output is loaded with torch.distributed.checkpoint itself."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import assert_same, case, identical
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning
from ckptlab.formats.dcp.files import NewAlias, NewChunk, dcp_files
from ckptlab.formats.output import NewTensor
from ckptlab.view.expressions import zeros

pytestmark = [
    pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]
GRID = "dcp-fsdp2-dp2-tp2"


def write(checkpoint, out, **degrees):
    checkpoint.reshape(**degrees).write(out, "dcp", verify=True, sync=False, progress=False)
    return out


def save(state, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def metadata(folder):
    return dcp.FileSystemReader(folder).read_metadata()


def loaded(folder, scratch):
    dcp_to_torch_save(folder, scratch / "whole.pt")
    return torch.load(scratch / "whole.pt", weights_only=False)


def leaves(value, path=()):
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}
    return {path: (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value}


def blank_model(weights, ties):
    model, made = nn.Module(), {}
    for name, weight in weights.items():
        owner, (*parents, leaf) = model, name.split(".")
        for part in parents:
            owner = owner._modules.setdefault(part, nn.Module())
        owner.register_parameter(leaf, made.setdefault(ties.get(name, name), nn.Parameter(torch.zeros_like(weight))))
    return model


@pytest.mark.parametrize("name", ["ds-zero2-bf16-dp4-accum2", "ds-zero0-fp16-fused-dp2", "ds-0.16-zero3-bf16-dp4"])
def test_a_deepspeed_run_goes_on_under_torchs_adamw(name, tmp_path):
    source = case(name)
    index, weights = source.open()._index, source.weights()
    model = blank_model({name: weights[name] for name in index.table.by_name}, index.table.ties)
    parameters, groups = dict(model.named_parameters()), index.training.groups
    optimizer = torch.optim.AdamW([{"params": [parameters[name] for name in group.names]} for group in groups])

    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=None)
    dcp.load(state, checkpoint_id=write(source.open(), tmp_path / "out", dp=3))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    assert_same(model.state_dict(), weights)
    assert state["step"] == source.facts["step"]
    for live, saved in zip(optimizer.param_groups, groups, strict=True):
        assert [live[key] for key in ("lr", "weight_decay")] == [saved.settings[key] for key in ("lr", "weight_decay")]
    for name, parameter in parameters.items():
        assert all(
            identical(optimizer.state[parameter][m], source.moments()[name, m]) for m in ("exp_avg", "exp_avg_sq")
        )
        parameter.grad = torch.ones_like(parameter)
    counts = {float(own["step"]) for own in optimizer.state.values()}
    optimizer.step()
    assert len(counts) == 1
    assert {float(own["step"]) - 1 for own in optimizer.state.values()} == counts
    assert counts.pop() >= source.facts["step"]


@pytest.mark.parametrize(("name", "degrees"), [(GRID, {"tp": 1, "dp": 5}), ("dcp-titan-tied", {"dp": 1})])
def test_a_dcp_source_keeps_every_key_path_and_value(name, degrees, tmp_path):
    checkpoint = case(name).open()
    source, out = checkpoint._index.path, write(checkpoint, tmp_path / "out", **degrees)
    assert metadata(out).planner_data == metadata(source).planner_data
    assert leaves(loaded(out, tmp_path)) == leaves(loaded(source, tmp_path))


def test_chunks_are_those_that_fsdp2_saved_at_the_same_degrees(tmp_path):
    def chunks(folder):
        return {
            key: sorted((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)
            for key, entry in metadata(folder).state_dict_metadata.items()
            if hasattr(entry, "chunks")
        }

    out = write(case(GRID).open(), tmp_path / "out")
    assert chunks(out) == chunks(case(GRID).path)
    assert str(ckptlab.open(out).topology) == "tp=2 pp=1 dp=2"


def test_fused_weights_and_stages_are_spread_over_their_ranks(tmp_path):
    source = case("ds3d-gpt-qkv-thirds-tp2")
    out = write(source.open(), tmp_path / "out", pp=2, dp=3)
    assert_same(loaded(out, tmp_path)["model"], source.weights())
    shards = ckptlab.open(out).shards
    stages = (shards["rank"] // 6).groupby(shards["name"], observed=True).agg(set)
    assert {tuple(own) for own in stages} == {(0,), (1,)}
    assert (
        shards[shards["name"].str.contains("query_key_value.weight")]
        .groupby("name", observed=True)["rank"]
        .nunique()
        .min()
        == 6
    )


def test_a_trainers_folders_and_side_files_are_kept(tmp_path):
    source, weight = tmp_path / "checkpoint-3", torch.arange(8.0).view(4, 2)
    save({"model": {"w": weight}}, source / "pytorch_model_fsdp_0")
    state = {name: {"step": torch.tensor(step), "exp_avg": weight + 1} for name, step in (("w", 3.0), ("lost", 2.0))}
    save({"optimizer": {"state": state, "param_groups": [{"lr": 0.5, "params": ["w"]}]}}, source / "optimizer_0")
    save({"model": {"critic": weight}}, source / "pytorch_model_fsdp_1")
    (source / "trainer_state.json").write_text('{"global_step": 3}')
    torch.save({}, source / "rng_state.pth")

    out = write(ckptlab.open(source), tmp_path / "out", dp=2)
    assert {path.name for path in out.iterdir()} == {path.name for path in source.iterdir()} - {"rng_state.pth"}
    for part in ("pytorch_model_fsdp_0", "pytorch_model_fsdp_1", "optimizer_0"):
        assert leaves(loaded(out / part, tmp_path)) == leaves(loaded(source / part, tmp_path))
    assert ckptlab.open(out).step == 3


def test_odd_tensors_load(tmp_path):
    source = case("torch-odd-tensors")
    out = write(source.open(), tmp_path / "out", dp=3)
    assert_same(loaded(out, tmp_path)["model"], source.weights())
    assert_same(dict(ckptlab.open(out).state_dict()), source.weights())


def test_a_tie_is_stored_once_and_read_back_as_a_tie(tmp_path):
    weight = torch.arange(6.0).view(3, 2)
    torch.save({"ema": {"a": weight, "b": weight}, "model": {"a": weight + 1.0}}, tmp_path / "tied.pt")
    out = write(ckptlab.open(tmp_path / "tied.pt", hints={"weights_key": "ema"}), tmp_path / "out", dp=2)
    assert_same(loaded(out, tmp_path)["model"], {"a": weight, "b": weight})
    assert ckptlab.open(out)._index.table.ties == {"b": "a"}


def test_unnamed_state_stays_unnamed_with_a_warning(tmp_path):
    copy = case("hf-trainer").copy(tmp_path)
    copy.file("config.json").unlink()  # which alone names the family, and so the optimizer's order
    source = copy.open(hints=None)
    with pytest.warns(CkptlabWarning, match="A resume will not use"):
        written = ckptlab.open(write(source, tmp_path / "out", dp=2))
    assert source.state_dict("unnamed")
    assert_same(dict(written.state_dict("unnamed")), dict(source.state_dict("unnamed")))
    assert (written.step, written.metadata["scheduler"]) == (source.step, source.metadata["scheduler"])


def test_settings_that_were_never_saved_are_warned_of():
    dry_run = case("paddle-distcp-tp2-sharding2-split-bf16").open().reshape().write(format="dcp", dry_run=True)
    assert {"default-settings", "default-step"} <= set(dry_run.problems["code"])


@pytest.mark.parametrize("name", ["dcp-safetensors-dp2-tp2", "torch-dtensor-hsdp-tied"])
def test_formats_without_a_writer_offer_dcp(name, tmp_path):
    with pytest.raises(CkptlabError, match="Give format='dcp'"):
        case(name).open().reshape().write(tmp_path / "out")


def test_adams_step_is_carried_from_per_rank_files(tmp_path):
    source = case("torch-dtensor-hsdp-tied")
    plan = source.open().reshape(dp=2)
    assert "default-step" not in set(plan.write(format="dcp", dry_run=True).problems["code"])
    state = loaded(write(source.open(), tmp_path / "out", dp=2), tmp_path)["optimizer"]["state"]
    assert {float(own["step"]) for own in state.values()} == {source.facts["step"]}


def test_torch_reads_the_metadata_of_very_many_large_chunks():
    rows, ranks = 2**29, 300  # offsets pass 32 bits, and the shared values pass the memo's short slots
    tensor = NewTensor.of(zeros((rows, 8)))
    whole = (rows * ranks, 8)
    chunks = [NewChunk(key, whole, (rank * rows, 0), tensor, rank) for key in "ab" for rank in range(ranks)]
    *data, metadata = dcp_files([*chunks, NewAlias("tied", "b")], ranks)
    read = pickle.loads(metadata.segments[0])
    for key in ("a", "b", "tied"):
        boxes = [(chunk.offsets, chunk.sizes) for chunk in read.state_dict_metadata[key].chunks]
        assert boxes == [((rank * rows, 0), (rows, 8)) for rank in range(ranks)]
        place = read.storage_data[MetadataIndex(key, (299 * rows, 0))]
        half = data[299].nbytes // 2
        assert (place.relative_path, place.offset, place.length) == ("__299_0.distcp", half * (key != "a"), half)
    assert len(read.storage_data) == 3 * ranks and metadata.nbytes < 100 * len(read.storage_data)
