"""Paddle's readers, beyond what the contract holds them to. Paddle wrote the corpus; pickle wrote the rest."""

import contextlib
import json
import pickle
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from cases import assert_same, case

import ckptlab
from ckptlab import bundled
from ckptlab.errors import CkptlabError, DamagedError, HintError, UnsupportedError
from ckptlab.formats import detect
from ckptlab.storage.containers import paddle_program, paddle_records
from ckptlab.storage.folders import locate

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning", "ignore::DeprecationWarning")
STATIC = case("paddle-static-sharding2-combined")
FLEET = case("paddle-fleet-tp2-sharding2-bf16")
DISTCP = case("paddle-distcp-tp2-sharding2-split-bf16")
SPLIT = bundled.samples()["paddle-sharding"]
NAMES = "StructuredToParameterName@@"


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def save(path, value, protocol=4):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def load(path):
    return pickle.loads(path.read_bytes())


def array(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def same(tensor, want):
    return tensor.shape == want.shape and np.array_equal(tensor.numpy(), want)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.fixture
def editing(monkeypatch):
    """Opens a distributed checkpoint's metadata with classes of Paddle's names, and saves it again."""
    parts = ["paddle", "distributed", "flex_checkpoint", "dcp", "metadata"]
    for end in range(len(parts)):
        module = types.ModuleType(".".join(parts[: end + 1]))
        monkeypatch.setitem(sys.modules, module.__name__, module)
    for name in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex"):
        setattr(module, name, type(name, (), {"__module__": module.__name__}))

    @contextlib.contextmanager
    def edit(path):
        metadata = load(path)
        yield metadata
        save(path, metadata)

    return edit


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_arrays_of_every_protocol_and_order(tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(paddle_records, "DECODE_STEP", 1001)
    arrays = {"w": array(40, 50), "b": array(3), "t": array(4, 5).T, "flag": np.array(True), "none": array(0, 2)}
    ck = ckptlab.open(save(tmp_path / "weights.anything", arrays, protocol))
    assert ck.format == "paddle"
    assert all(same(ck.tensor(name), want) for name, want in arrays.items())
    assert same(ck.tensor("w", index=(slice(17, 33), slice(3, 9))), arrays["w"][17:33, 3:9])


@pytest.mark.parametrize("protocol", [2, 3])
def test_slices_of_a_big_array_are_joined(tmp_path, protocol):
    whole = array(6, 5)
    slices = {f"w@@.{number}": part for number, part in enumerate(np.split(whole.ravel(), [13, 26]))}
    table = {"UnpackBigParamInfor@@": {"w": {"OriginShape": whole.shape, "slices": list(slices)}}}
    ck = ckptlab.open(save(tmp_path / "m.pdparams", slices | table, protocol))
    assert same(ck.tensor("w"), whole)
    assert same(ck.tensor("w", index=slice(3, 6)), whole[3:])
    with pytest.raises(DamagedError, match="do not add up"):
        ckptlab.open(save(tmp_path / "m.pdparams", slices | {"w@@.2": array(3)} | table, protocol))


def test_eval_is_never_run(tmp_path):
    weight, witness = array(2, 3), tmp_path / "witness"
    saved = {"w": Call(eval, "data", {"data": weight}), "note": Call(eval, f"open({str(witness)!r}, 'w')")}
    ck = ckptlab.open(save(tmp_path / "model.pdparams", saved))
    assert same(ck.tensor("w"), weight)
    assert not witness.exists()


def test_a_nested_save_joins_its_optimizer_by_internal_names(tmp_path):
    weight, moment = array(2, 3), array(2, 3, seed=1)
    optimizer = {
        "linear_0.w_0_moment1_0": Call(tuple, ("linear_0.w_0_moment1_0", moment)),
        "linear_9.w_0_moment1_0": Call(tuple, ("linear_9.w_0_moment1_0", array(4))),
    }
    saved = {"model": {"fc.weight": Call(tuple, ("linear_0.w_0", weight))}, "opt": optimizer, "step": np.int64(7)}
    ck = ckptlab.open(save(tmp_path / "latest.pdparams", saved))
    assert (ck.step, list(ck.state_dict())) == (7, ["fc.weight"])
    assert same(ck.tensor("fc.weight", "exp_avg"), moment)
    assert list(ck.state_dict("unnamed")) == ["opt.linear_9.w_0_moment1_0"]


@pytest.mark.parametrize("opened", ["", "model.pdparams", "model.pdopt"])
def test_an_optimizer_file_belongs_with_its_weights(tmp_path, opened):
    save(tmp_path / "model.pdparams", {"fc.weight": array(2, 3), NAMES: {"fc.weight": "linear_0.w_0"}})
    state = {"linear_0.w_0_velocity_0": array(2, 3, seed=1), "LR_Scheduler": {"last_epoch": 2}}
    save(tmp_path / "model.pdopt", state)
    ck = ckptlab.open(tmp_path / opened)
    assert same(ck.tensor("fc.weight", "velocity"), array(2, 3, seed=1))
    assert (ck.metadata["LR_Scheduler"], ck.step, ck.assumptions) == ({"last_epoch": 2}, None, [])


def test_a_master_of_another_step_is_reported(tmp_path):
    save(tmp_path / "model.pdparams", {"w": array(8).astype("float16"), NAMES: {"w": "linear_0.w_0"}})
    save(tmp_path / "model.pdopt", {"master_weights": {"linear_0.w_0": array(8, seed=1)}})
    assert "different steps" in ckptlab.open(tmp_path).assumptions[0]


def test_a_tie_needs_one_internal_name_and_equal_values(tmp_path):
    weights = {"a": array(4, 2), "b": array(4, 2), "c": array(4, 2, seed=1)}
    ck = ckptlab.open(save(tmp_path / "m.pdparams", weights | {NAMES: dict.fromkeys(weights, "embedding_0.w_0")}))
    assert ck.tensors.dropna(subset="tied_to")[["name", "tied_to"]].to_numpy().tolist() == [["b", "a"]]


@pytest.mark.parametrize(
    ("name", "extra", "complaint"),
    [
        ("m.pdparams", np.array(["text"]), "type <U4"),
        ("m.pdparams", array(2).astype(">f4"), "type >f4"),
        ("model_state-00001-of-00002.pdparams", 0, "one part"),
        ("model_state.tp00_shard00.pdparams", 0, "save_sharded_model"),
        ("optimizer.moe01.pdopt", 0, "'moe'"),
    ],
)
def test_what_is_not_read_is_refused_by_name(tmp_path, name, extra, complaint):
    with pytest.raises(UnsupportedError, match=complaint):
        ckptlab.open(save(tmp_path / name, {"w": array(2), "extra": extra}))


@pytest.mark.parametrize("tail", [b"\x8e" + b"\x7f" * 8, b"\x8d" + b"\x7f" * 8])
def test_sizes_are_checked_before_anything_is_allocated(tmp_path, tail):
    path = tmp_path / "m.pdparams"
    path.write_bytes(pickle.dumps({"w": array(2)}, 4)[:-1] + tail)
    with pytest.raises(DamagedError, match="cut short"):
        ckptlab.open(path)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (FLEET, "model_state.tp01.pdparams"),
        (FLEET, "optimizer.tp01_shard01.pdopt"),
        (DISTCP, "3_0.distcp"),
        (DISTCP, "0.metadata"),
        (STATIC, "linear_13.w_0"),
        (STATIC, "linear_13.w_0_moment2_0"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize("size", [None, 0, 700])
def test_a_missing_or_cut_file_is_one_fault_that_names_it(tmp_path, source, name, size):
    copy = source.copy(tmp_path)
    cut(copy.path / name, size) if size is not None else (copy.path / name).unlink()
    with pytest.raises(DamagedError, match=name):
        copy.open()
    assert [fault.file for fault in detect.read(copy.path, hints=copy.hints).faults] == [str(copy.path / name)]


def test_fleet_records_its_degrees_and_its_step():
    index = detect.read(FLEET.path, hints=FLEET.hints)
    assert (index.format, str(index.topology), index.step) == ("paddle-fleet", "tp=2 pp=1 dp=2 ZeRO-1", 3)
    assert (index.training.dtype, index.training.buffers) == ("bfloat16", {"positions"})
    assert index.cuts["layers.0.out_proj.weight"].axis == 0


def test_fleet_asks_for_axes_that_it_cannot_tell():
    with pytest.raises(HintError, match="split_axis"):
        FLEET.open(hints=None)


def test_paddlenlps_names_are_cut_as_in_out_weights(tmp_path):
    whole = {"l.0.q_proj.weight": array(4, 6), "l.0.o_proj.weight": array(6, 4)}
    for rank in range(2):
        shards = {name: np.split(value, 2, value.shape.index(6))[rank].copy() for name, value in whole.items()}
        save(tmp_path / f"model_state.tp0{rank}.pdparams", shards)
    ck = ckptlab.open(tmp_path)
    assert all(same(ck.tensor(name), want) for name, want in whole.items())
    assert "split_axis" in ck.assumptions[0]


def test_stages_reuse_internal_names_but_not_keys(tmp_path):
    for stage in range(2):
        weights = {f"{stage}.weight": array(3, seed=stage), "shared_layers.embed.weight": array(2, 2)}
        save(tmp_path / f"model_state.pp0{stage}.pdparams", weights | {NAMES: {f"{stage}.weight": "linear_0.w_0"}})
        save(tmp_path / f"optimizer.pp0{stage}.pdopt", {"linear_0.w_0_moment1_0": array(3, seed=5 + stage)})
    ck = ckptlab.open(tmp_path)
    assert same(ck.tensor("1.weight", "exp_avg"), array(3, seed=6))
    assert ck.shards.query("role == 'replica'")["name"].tolist() == ["shared_layers.embed.weight"]
    save(tmp_path / "model_state.pp01.pdparams", {"0.weight": array(3, seed=1)})
    with pytest.raises(UnsupportedError, match="number their layers"):
        ckptlab.open(tmp_path)


def test_split_moments_are_joined_and_trimmed():
    ck, weights = ckptlab.open(SPLIT), load(SPLIT / "model_state.pdparams")
    shards = [load(path) for path in sorted(SPLIT.glob("*.pdopt"))]
    for name in weights[NAMES].keys() - {"positions"}:
        key, weight = f"{weights[NAMES][name]}_moment2_0", weights[name]
        flat = np.concatenate([shard[key] for shard in shards if key in shard])
        assert same(ck.tensor(name, "exp_avg_sq"), flat[: weight.size].reshape(weight.shape))
    assert ck.assumptions == []


def test_a_lost_last_shard_does_not_pass_unseen(tmp_path):
    folder = shutil.copytree(SPLIT, tmp_path / "split")
    (folder / "optimizer.shard03.pdopt").unlink()
    assert "last ranks' files are missing" in ckptlab.open(folder).assumptions[0]  # it ended between two parameters
    path, key = folder / "optimizer.shard01.pdopt", "linear_2.w_0_moment1_0"
    save(path, load(path) | {key: load(path)[key][:512]})
    with pytest.raises(DamagedError, match="last sharding rank"):
        ckptlab.open(folder)
    whole = FLEET.copy(tmp_path)
    with pytest.raises(DamagedError, match="tp00_shard02"):
        whole.open(hints=whole.hints | {"dp": 3})


@pytest.mark.parametrize(("tag", "key"), [("tp", "tensor_parallel_degree"), ("pp", "pipeline_parallel_degree")])
def test_that_no_last_tensor_rank_or_stage_is_lost_is_an_assumption_that_a_config_checks(tmp_path, tag, key):
    for rank in range(2):
        name = f"{rank * (tag == 'pp')}.q_proj.weight"
        save(tmp_path / f"model_state.{tag}0{rank}.pdparams", {name: array(4, 2, seed=rank)})
    hints = {"split_axis": {"*": 1}}
    assert [key in text for text in ckptlab.open(tmp_path, hints=hints).assumptions] == [True]
    (tmp_path / "config.json").write_text(f'{{"{key}": 2}}')
    assert ckptlab.open(tmp_path, hints=hints).assumptions == []
    (tmp_path / "config.json").write_text(f'{{"{key}": 3}}')
    with pytest.raises(DamagedError, match=f"{tag}02"):
        ckptlab.open(tmp_path, hints=hints)


def test_group_sharded_stage_3_joins_slices_and_keeps_whole_state(tmp_path):
    weights = {"w": array(3, 3), "b": array(3), NAMES: {"w": "linear_0.w_0", "b": "linear_0.b_0"}}
    for rank, piece in enumerate(np.split(array(16, seed=1), 2)):
        save(tmp_path / f"rank_{rank}/model.pdmodel", weights)
        state = {"slice@linear_0.w_0_moment1_0": piece, "linear_0.b_0_moment1_0": array(3, seed=2)}
        save(tmp_path / f"rank_{rank}/model.pdopt", state)
    ck = ckptlab.open(tmp_path)
    assert (ck.topology.dp, ck.topology.zero_stage) == (2, 3)
    assert same(ck.tensor("w", "exp_avg"), array(16, seed=1)[:9].reshape(3, 3))
    assert same(ck.tensor("b", "exp_avg"), array(3, seed=2))
    assert "one rank's part" in ckptlab.open(tmp_path / "rank_1").assumptions[0]
    save(tmp_path / "rank_1/model.pdmodel", weights | {"w": array(3, 3, seed=3)})
    with pytest.raises(DamagedError, match="other weights"):
        ckptlab.open(tmp_path)


@pytest.mark.parametrize("lost", [1, 2])
def test_a_gap_in_a_distributed_tensor_is_an_error(tmp_path, editing, lost):
    copy, key = DISTCP.copy(tmp_path), "word_embeddings.weight"
    with editing(copy.path / "0.metadata") as metadata:
        for index in [index for index in metadata.storage_metadata if index.tensor_key == key][:lost]:
            path = copy.path / metadata.storage_metadata.pop(index)
            save(path, {name: value for name, value in load(path).items() if name != key})
    ck = copy.open()
    with pytest.raises(DamagedError, match=key):
        ck.tensor(key, "weight")
    assert ck.tensor("norm.bias", "weight").dtype == torch.bfloat16


def test_a_path_that_leaves_the_folder_is_refused(tmp_path, editing):
    copy = DISTCP.copy(tmp_path)
    shutil.move(copy.path / "0_0.distcp", copy.folder)
    with editing(copy.path / "0.metadata") as metadata:
        stored = metadata.storage_metadata
        stored.update({index: "../0_0.distcp" for index, name in stored.items() if name == "0_0.distcp"})
    with pytest.raises(DamagedError, match="outside the checkpoint's folder"):
        copy.open()


def test_new_data_under_old_metadata_is_refused(tmp_path):
    copy = DISTCP.copy(tmp_path)
    shutil.copy(copy.path / "1_0.distcp", copy.path / "0_0.distcp")
    with pytest.raises(DamagedError, match="second save"):
        copy.open()


def test_one_of_several_saves_is_chosen_by_its_metadata(tmp_path):
    copy = DISTCP.copy(tmp_path)
    shutil.copy(copy.path / "0.metadata", copy.path / "1.metadata")
    assert "1.metadata was opened" in copy.open().assumptions[0]
    assert_same(ckptlab.open(copy.path / "0.metadata").state_dict(), copy.weights())


def test_static_writers_are_those_that_paddle_had_or_are_unknown():
    files = STATIC.open().files
    assert set(files["file"][files["rank"] == 1]) == set(STATIC.facts["files_by_rank"]["1"])
    unaided = STATIC.open(hints=None)
    assert unaided.topology.dp is None
    assert unaided.shards.query("file != 'persistables'")["rank"].isna().all()
    assert unaided.metadata["learning_rate_0"] == pytest.approx(0.01)
    with pytest.raises(HintError, match="disagree"):
        STATIC.open(hints=STATIC.hints | {"dp": 4})


def test_rank_0s_combined_file_alone_says_that_it_is_a_part():
    assert "first rank's shard" in ckptlab.open(STATIC.path / "persistables").assumptions[0]


def test_a_combined_file_needs_its_own_program(tmp_path):
    copy = case("paddle-inference").copy(tmp_path)
    program = json.loads((copy.path / "model.json").read_text())
    program["program"]["regions"][0]["blocks"][0]["ops"][1]["A"][3] = "a name that sorts first"
    (copy.path / "model.json").write_text(json.dumps(program))
    with pytest.raises(DamagedError, match="in number, shape or dtype"):
        copy.open()
    (copy.path / "model.json").unlink()
    with pytest.raises(CkptlabError, match="no program"):
        copy.open()


def test_a_program_has_its_variables_ops_and_attributes(tmp_path):
    path = shutil.copy(STATIC.path / "rank_0.pdmodel", tmp_path / "model")
    program = paddle_program.load(locate(path)[1])
    assert (program.variable("tokens").shape, program.variable("tokens").dtype) == ((-1, 8), "int64")
    reduces = {op.inputs["X"][0]: op.attrs for op in program.blocks[0].ops if op.type == "c_reduce_sum"}
    attrs = reduces["embedding_0.w_0@GRAD"]
    assert (attrs["ring_id"], attrs["root_id"], attrs["op_role"]) == (1, 0, 1)
    assert next(op for op in program.blocks[0].ops if op.type == "adam").attrs["beta1"] == pytest.approx(0.9)
    cut(path, 5000)
    with pytest.raises(DamagedError, match="whole Paddle program"):
        paddle_program.load(locate(path)[1])
