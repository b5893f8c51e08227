"""PyTorch's distributed checkpoints, per-rank DTensor files and Meta's Llama, beyond the contract."""

import json
import pickle
import shutil
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import assert_same, case, identical
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

import ckptlab
from ckptlab import CkptlabError
from ckptlab.formats import detect
from ckptlab.storage.containers import envelopes, nested_zip

pytestmark = [
    pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]
GRID, TITAN, SHARDS = "dcp-fsdp2-dp2-tp2", "dcp-titan-tied", "dcp-safetensors-dp2-tp2"
DTENSORS, LLAMA = "torch-dtensor-hsdp-tied", "torch-llama2-tp2"
QUERY = "layers.0.attention.wq.weight"


def save(state, folder, **options):
    dcp.save(state, checkpoint_id=folder, no_dist=True, **options)
    return folder


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture
def grid(tmp_path):
    return case(GRID).copy(tmp_path)


@pytest.mark.parametrize(
    ("name", "format", "topology"),
    [
        (GRID, "dcp", "tp=2 pp=1 dp=2"),
        (SHARDS, "dcp-safetensors", "tp=2 pp=1 dp=2"),
        (DTENSORS, "dtensor", "tp=1 pp=1 dp=4"),
        (LLAMA, "meta-llama", "tp=2 pp=1"),
    ],
)
def test_the_files_show_their_format_and_degrees(name, format, topology):
    ck = ckptlab.open(case(name).folder / "checkpoint")
    assert (ck.format, str(ck.topology)) == (format, topology)


def test_chunks_show_ranks_cuts_and_buffers():
    index = detect.read(case(GRID).path)
    assert index.coordinates[:, [0, 2]].tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]
    names = (QUERY, "layers.0.attention.wo.weight", "norm.weight")
    assert [index.cuts[name].axis for name in names] == [0, 1, None]
    assert (index.training.framework, index.training.buffers) == ("fsdp", {"positions", "batches_seen"})


def test_torchtitans_flat_settings_make_groups_and_its_state_is_metadata():
    index = detect.read(case(TITAN).folder / "checkpoint")
    (group,) = index.training.groups
    assert QUERY in group.names
    assert group.settings["initial_lr"] == 0.01
    assert (index.step, index.metadata["lr_scheduler"]["last_epoch"]) == (3, 3)


def test_a_hint_marks_the_tie_that_dcp_does_not():
    assert case(TITAN).open(hints={}).tensors["tied_to"].isna().all()
    ck = case(TITAN).open(hints={"ties": {"output.weight": "tok_embeddings.weight"}})
    assert identical(ck.tensor("output.weight", "exp_avg"), case(TITAN).moments()["output.weight", "exp_avg"])


def test_opening_leaves_the_chunks_closed(monkeypatch):
    envelopes.envelope_of.cache_clear()
    opened, load_zip = [], nested_zip.load_zip
    monkeypatch.setattr(nested_zip, "load_zip", lambda *args: opened.append(args) or load_zip(*args))
    ck = case(GRID).open()
    assert len(ck.shards) > 100
    assert len(opened) == 1  # one step count


@pytest.mark.parametrize("writer", ["torch", "ckptlab"])
def test_chunks_that_are_alike_are_parsed_once(tmp_path, monkeypatch, writer):
    state = {f"w{number}": torch.randn(3, 3) for number in range(9)} | {"turned": torch.randn(3, 3).T}
    folder = save(state, tmp_path / "ck")
    if writer == "ckptlab":
        folder = ckptlab.open(folder).reshape().write(tmp_path / "ours", progress=False, sync=False).path
    opened, load_zip = [], nested_zip.load_zip
    monkeypatch.setattr(nested_zip, "load_zip", lambda *args: opened.append(args) or load_zip(*args))
    assert_same(ckptlab.open(folder).state_dict(), state)
    assert len(opened) <= 3


def test_a_chunk_whose_end_was_never_written_is_refused_after_a_sound_one(tmp_path):
    (path,) = save({"a": torch.ones(3, 3), "b": torch.ones(3, 3)}, tmp_path / "ck").glob("*.distcp")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    ck = ckptlab.open(tmp_path / "ck")
    assert identical(ck.tensor("a"), torch.ones(3, 3))
    with pytest.raises(CkptlabError, match="cut short or damaged"):
        ck.tensor("b")


def test_chunks_saved_with_other_strides_read_right(tmp_path):
    whole = torch.arange(120.0).reshape(4, 5, 6)
    state = {"permuted": whole.permute(2, 0, 1), "transposed": whole[0].clone().T}
    ck = ckptlab.open(save(state, tmp_path / "ck"))
    assert_same(ck.state_dict(), state)
    for index in [(slice(1, 5), slice(1, 3), slice(2, 4)), (slice(2, 3), slice(1, 4)), (3, 2)]:
        assert identical(ck.tensor("permuted", index=index), state["permuted"][index])
    ck.merge(tmp_path / "out", progress=False, sync=False)
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), state)


def test_the_trainers_two_folders_are_one_checkpoint(tmp_path):
    model, optimizer = trained()
    names, saved = list(model.state_dict()), optimizer.state_dict()
    saved["state"] = {names[position]: state for position, state in saved["state"].items()}
    saved["param_groups"][0]["params"] = names
    step = tmp_path / "checkpoint-7"
    save({"model": model.state_dict()}, step / "pytorch_model_fsdp_0")
    save({"optimizer": saved}, step / "optimizer_0")
    (step / "trainer_state.json").write_text('{"global_step": 7}')
    ck = ckptlab.open(tmp_path)
    assert (ck.step, ck.assumptions) == (7, [])
    assert identical(ck.tensor("1.bias", "exp_avg"), optimizer.state[model[1].bias]["exp_avg"])


def test_state_keyed_by_position_is_named_as_an_assumption(tmp_path):
    model, optimizer = trained()
    ck = ckptlab.open(save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path))
    assert identical(ck.tensor("1.weight", "exp_avg"), optimizer.state[model[1].weight]["exp_avg"])
    assert "optimizer_groups" in ck.assumptions[0]


def test_a_second_model_is_unnamed_unless_the_hint_chooses_it(tmp_path):
    ours, average = {"a.weight": torch.zeros(2)}, {"a.weight": torch.ones(2)}
    folder = save({"model": ours, "ema": average}, tmp_path)
    assert_same(ckptlab.open(folder).state_dict(), ours)
    assert "weights_key" in ckptlab.open(folder).assumptions[0]
    assert_same(ckptlab.open(folder, hints={"weights_key": "ema"}).state_dict(), average)


def test_each_ranks_own_metadata_is_joined(tmp_path):
    for rank in range(3):
        one = save({"shared": torch.ones(2), f"own{rank}": torch.full((2,), rank + 0.0)}, tmp_path / "one")

        def renumber(metadata, rank=rank):
            for info in metadata.storage_data.values():
                info.relative_path = f"__{rank}_0.distcp"

        edit_metadata(one, renumber)
        (one / ".metadata").rename(tmp_path / f"__{rank}.metadata")
        (one / "__0_0.distcp").rename(tmp_path / f"__{rank}_0.distcp")
    ck = ckptlab.open(tmp_path)
    assert [ck.tensor(name).tolist() for name in ("shared", "own2")] == [[1, 1], [2, 2]]
    (tmp_path / "__2.metadata").unlink()
    with pytest.raises(CkptlabError, match=r"__2\.metadata is missing"):
        ckptlab.open(tmp_path)


@pytest.mark.parametrize("change", [list.pop, lambda chunks: chunks.append(chunks[0])], ids=["gap", "overlap"])
def test_a_dropped_or_doubled_chunk_fails_on_reading(grid, change, tmp_path):
    edit_metadata(grid.path, lambda metadata: change(metadata.state_dict_metadata[f"app.model.{QUERY}"].chunks))
    ck = grid.open()
    assert identical(ck.tensor("norm.weight"), grid.weights()["norm.weight"])
    for read in (lambda: ck.tensor(QUERY), lambda: ck.merge(tmp_path / "out", progress=False)):
        with pytest.raises(CkptlabError, match="wq"):
            read()


def test_a_chunk_that_is_not_what_the_metadata_lists_fails_on_reading(grid):
    def retype(metadata):
        metadata.state_dict_metadata[f"app.model.{QUERY}"].properties.dtype = torch.int32

    edit_metadata(grid.path, retype)
    with pytest.raises(CkptlabError, match="metadata lists int32"):
        grid.open().tensor(QUERY)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (GRID, ".metadata"),
        (GRID, "__3_0.distcp"),
        (SHARDS, "shard-00002-*"),
        (SHARDS, "shard-00004-*"),
        (DTENSORS, "model_*_rank_3.pt"),
        (DTENSORS, "optim_*_rank_0.pt"),
        (LLAMA, "consolidated.00.pth"),
        (LLAMA, "consolidated.01.pth"),
    ],
)
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_missing_or_cut_file_is_a_fault_that_names_it(name, file, damage, tmp_path):
    copy = case(name).copy(tmp_path)
    path = copy.file(file)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    else:
        path.unlink()
    assert [fault.file for fault in detect.read(copy.path).faults] == [str(path)]
    with pytest.raises(CkptlabError, match=path.name):
        copy.open()


def test_that_no_last_safetensors_shard_is_lost_is_an_assumption_that_the_hint_checks():
    assert "'dp'" in case(SHARDS).open().assumptions[0]
    assert case(SHARDS).open(hints={"dp": 2}).assumptions == []
    with pytest.raises(CkptlabError, match="last ranks"):
        case(SHARDS).open(hints={"dp": 3})


def test_norms_that_are_narrower_than_the_embedding_show_that_the_last_fsdp_rank_is_lost(tmp_path):
    whole = {"model.embed_tokens.weight": torch.randn(32, 8), "model.norm.weight": torch.randn(8)}
    for rank in range(4):
        own = {name: tensor.chunk(4)[rank].clone() for name, tensor in whole.items()}
        places = {name: {"saved_offsets": [rank * len(part), 0][: part.ndim]} for name, part in own.items()}
        path = tmp_path / f"shard-{rank + 1:05d}-model-00001-of-00001.safetensors"
        save_file(own, path, {"DCP_SHARDING_INFO": json.dumps(places)})
    assert_same(ckptlab.open(tmp_path).state_dict(), whole)
    path.unlink()
    with pytest.raises(CkptlabError, match="norms of 6 elements"):
        ckptlab.open(tmp_path)
    assert ckptlab.open(tmp_path, hints={"dp": 3}).tensor("model.norm.weight").shape == (6,)


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("relative_path", "../__0_0.distcp", "outside the checkpoint's folder"),
        ("relative_path", "{parent}/__0_0.distcp", "outside the checkpoint's folder"),
        ("transform_descriptors", ["stream.zstd/1"], "stream.zstd"),
    ],
)
def test_paths_that_leave_the_folder_and_transformed_streams_are_refused(grid, field, value, complaint):
    shutil.copy(grid.path / "__0_0.distcp", grid.folder)
    value = value.format(parent=grid.folder) if isinstance(value, str) else value
    edit_metadata(grid.path, lambda metadata: setattr(next(iter(metadata.storage_data.values())), field, value))
    with pytest.raises(CkptlabError, match=complaint):
        grid.open()


def test_other_ways_of_writing_are_refused_by_name(tmp_path):
    state = {"model": {"weight": torch.ones(4, 4)}}
    writer = dcp.FileSystemWriter(tmp_path / "a", serialization_format=SerializationFormat.SAFETENSORS)
    with pytest.raises(CkptlabError, match="SAFETENSORS"):
        ckptlab.open(save(state, tmp_path / "a", storage_writer=writer))
    with pytest.raises(CkptlabError, match="flatten_state_dict"):
        ckptlab.open(save(state, tmp_path / "b", planner=dcp.DefaultSavePlanner(flatten_state_dict=False)))


def test_a_partial_dtensor_is_refused(tmp_path):
    copy = case(DTENSORS).copy(tmp_path)
    path = copy.file("model_*_rank_0.pt")
    path.write_bytes(path.read_bytes().replace(b"types\nReplicate\n", b"types\n__Partial\n"))
    with pytest.raises(CkptlabError, match="Partial"):
        copy.open()


def test_local_state_dicts_are_refused(tmp_path):
    for rank in range(2):
        torch.save({"_flat_param": torch.randn(8)}, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    with pytest.raises(CkptlabError, match="LOCAL_STATE_DICT"):
        ckptlab.open(tmp_path)


def test_llama_3_with_more_ranks_than_key_heads(tmp_path):
    whole = case(LLAMA).weights()
    for rank in range(4):
        own = {}
        for name, tensor in whole.items():
            if name.endswith(("wk.weight", "wv.weight")):
                tensor = tensor.chunk(2)[rank // 2]
            elif tensor.ndim == 2:
                tensor = tensor.chunk(4, int(name.endswith(("wo.weight", "w2.weight"))))[rank]
            own[name] = tensor.clone()
        torch.save(own, tmp_path / f"consolidated.{rank:02d}.pth")
    (tmp_path / "params.json").write_text(json.dumps({"dim": 24, "n_heads": 4, "n_kv_heads": 2}))
    ck = ckptlab.open(tmp_path)
    assert_same(ck.state_dict(), whole)
    assert ck.assumptions == []


@pytest.mark.parametrize(("module", "is_read"), [("torchao.float8.fsdp_utils", True), ("elsewhere", False)])
def test_torchaos_training_wrapper_is_read_as_its_tensor(tmp_path, monkeypatch, module, is_read):
    """The class has the shape of torchao's, and torch pickles it."""

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            made._tensor, made._precomputed_scale = inner, torch.tensor(2.0)
            return made

        @classmethod
        def __torch_dispatch__(cls, function, types, args, kwargs=None):
            return cls(function(args[0]._tensor, *args[1:], **(kwargs or {})))

    Wrapper.__module__, Wrapper.__qualname__ = module, "Wrapper"
    for name in (module, module.partition(".")[0]):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(Wrapper=Wrapper))
    weight = torch.randn(4, 3)
    torch.save({"w": Wrapper(weight)}, tmp_path / "model.pt")
    if is_read:
        assert torch.equal(ckptlab.open(tmp_path).tensor("w"), weight)
    else:
        with pytest.raises(ckptlab.CkptlabError, match="kind of tensor that is not read"):
            ckptlab.open(tmp_path)


def test_safetensors_shards_that_differ_in_dtype_are_refused(tmp_path):
    path = case(SHARDS).copy(tmp_path).path
    file = sorted(path.rglob("shard-*.safetensors"))[-1]
    with safe_open(file, "pt") as saved:
        metadata = saved.metadata()
    save_file({name: tensor.double() for name, tensor in load_file(file).items()}, file, metadata)
    with pytest.raises(CkptlabError, match=r"in one shard and \w+ in another"):
        ckptlab.open(path)
