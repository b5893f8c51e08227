"""Megatron's traps, refusals and damage. What needs a GPU or an old release is imitated by editing real files."""

import io
import pickle
import re
import shutil
import types
from pathlib import Path

import pytest
import torch
from cases import assert_same, case, identical, load_file
from damage import verdicts

import ckptlab
from ckptlab.analysis.checks.pieces import each_piece
from ckptlab.core.shards import ShardSpec
from ckptlab.errors import DamagedError, HintError, UnsupportedError
from ckptlab.formats import detect
from ckptlab.formats.megatron import names
from ckptlab.models.conventions import FUSED_NORMS
from ckptlab.models.experts import expert_number
from ckptlab.models.layers import layers_of

VIRTUAL, UNEVEN = "megatron-legacy-tp2-pp2-vpp2-tied", "megatron-legacy-uneven-pp3"
FLAT, BUCKETS = "megatron-legacy-moe-ep2-distopt", "megatron-dist-tp2-pp2-tied-distopt"
EXPERTS, FLATTENED = "megatron-dist-moe-ep2", "megatron-0.13-dist-tp2-dp2"
SAMPLE = Path(__file__).parents[2] / "sample_ckpts" / "megatron-dist"
STEP = "iter_0000003"


class WithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        return str if module.startswith("megatron") else super().find_class(module, name)


def edit(copy, pattern, change):
    for path in copy.path.rglob(pattern):
        loader = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutMegatron)
        saved = torch.load(path, weights_only=False, pickle_module=loader)
        change(saved)
        torch.save(saved, path)
    return copy


def edit_ranks(name, folder, change):
    return edit(case(name).copy(folder), "model_optim_rng.pt", change)


def edit_models(name, folder, change):
    def each(saved):
        saved |= {key: change(model) for key, model in saved.items() if key.startswith("model")}

    return edit_ranks(name, folder, each)


def renamed(tensors, rename):
    return {rename(name): tensor for name, tensor in tensors.items()}


def states(ck):
    return set(ck.tensors["state"])


@pytest.mark.parametrize("name", [VIRTUAL, FLAT, BUCKETS, FLATTENED])
def test_optimizer_state_is_named_with_no_assumption(name):
    ck = case(name).open()
    assert (states(ck), ck.assumptions) == ({"weight", "master", "exp_avg", "exp_avg_sq"}, [])


@pytest.mark.parametrize("name", [VIRTUAL, BUCKETS])
def test_the_snapshot_describes_the_job(name):
    found = detect.read(case(name).path)
    assert found.format == f"megatron-{name.split('-')[1]}"
    assert found.coordinates.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0]]
    assert found.cuts["decoder.layers.1.mlp.linear_fc1.weight"] == ShardSpec(0, (1, 1))
    assert found.cuts["decoder.layers.1.mlp.linear_fc2.weight"] == ShardSpec(1)
    assert (found.model.heads, found.model.kv_heads, found.model.vocab_size, found.model.gated) == (4, 2, 19, True)
    assert found.table.ties == {names.OUTPUT: names.EMBEDDING}
    training = found.training
    assert (training.dtype, training.pipeline_shared) == ("bfloat16", {names.EMBEDDING})
    assert training.always_partitioned == (name == BUCKETS)
    assert training.config == found.metadata["args"]
    decayed, plain = training.groups
    assert (decayed.settings["weight_decay"], plain.settings["weight_decay"], plain.settings["step"]) == (0.01, 0, 3)
    assert set(plain.names) == {name for name in case(name).weights() if "norm" in name}


@pytest.mark.parametrize(("name", "stages"), [(VIRTUAL, [0, 1, 0, 1]), (UNEVEN, [0, 1, 1, 2]), (BUCKETS, [0, 1])])
def test_layers_are_on_their_stages(name, stages):
    layers = case(name).open().layers
    assert list(layers[layers["layer"].astype(str).str.isdigit()]["pp_rank"]) == stages


def test_moments_without_masters_rest_on_a_stated_order():
    ck = case(UNEVEN).open()
    assert "optimizer_groups" in " ".join(ck.assumptions)
    assert all(identical(ck.tensor(*key), want) for key, want in case(UNEVEN).moments().items())


@pytest.mark.parametrize("name", [FLAT, EXPERTS])
def test_experts_are_numbered_across_their_ranks(name):
    shards = case(name).open().shards
    experts = shards[shards["name"].str.contains("local_experts")]
    assert {(expert_number(row.name), row.ep_rank) for row in experts.itertuples()} == {
        (0, 0),
        (1, 0),
        (2, 1),
        (3, 1),
    }


def test_any_of_its_files_or_folders_opens_the_whole_step():
    legacy, dist = case(UNEVEN).path, case(EXPERTS).path
    for path in (legacy / names.TRACKER, legacy / STEP, legacy / STEP / "mp_rank_00_001", case(UNEVEN).file("*.pt")):
        assert ckptlab.open(path).topology.pp == 3
    assert ckptlab.open(dist / STEP / "common.pt").format == "megatron-dist"


def test_the_tracker_may_name_a_release_or_a_lost_step(tmp_path):
    run = case(UNEVEN).copy(tmp_path).path
    (run / STEP).rename(run / "release")
    assert ckptlab.open(run).path == str(run / "release")  # it records the step that the tracker names
    (run / names.TRACKER).write_text("4")
    with pytest.raises(ckptlab.CkptlabError, match=r"not there.*release"):
        ckptlab.open(run)
    (run / names.TRACKER).write_text("release\n")
    assert ckptlab.open(run).format == "megatron-legacy"


def fused(name):
    for theirs, local in FUSED_NORMS.items():
        name = name.replace(local, theirs)
    return name


def grouped(name):
    return re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.weight)", r"\2\1", name)


def test_transformer_engines_names_are_kept_and_its_extra_state_is_no_weight(tmp_path):
    def change(model):
        extra = {name: torch.ones(5, dtype=torch.uint8) for name in model if name.endswith("_extra_state")}
        return renamed(model | extra | {"decoder.final_layernorm._extra_state": io.BytesIO(b"fp8")}, fused)

    ck = edit_models(VIRTUAL, tmp_path, change).open()
    assert_same(ck.state_dict(), renamed(case(VIRTUAL).weights(), fused))
    assert ck.assumptions == []


def test_grouped_experts_have_one_name_in_both_formats(tmp_path):
    legacy = edit_models(FLAT, tmp_path, lambda model: renamed(model, grouped))
    assert_same(legacy.open().state_dict(), renamed(case(FLAT).weights(), grouped))
    engine = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}
    dist = edit(case(EXPERTS).copy(tmp_path), "common.pt", lambda saved: vars(saved["args"]).update(engine))
    assert_same(dist.open().state_dict(), renamed(case(EXPERTS).weights(), lambda name: fused(grouped(name))))


def before_core(name):
    modules = {"decoder": "encoder", "linear_qkv": "query_key_value", "linear_proj": "dense"}
    modules |= {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h"}
    return ".".join(["language_model", *(modules.get(part, part) for part in name.split("."))])


def nested_as_before_core(model):
    old = {"language_model": {}}
    for name, tensor in model.items():
        if name == names.OUTPUT:
            old["word_embeddings_for_head"] = {"weight": tensor}
        elif tensor is not None:
            _, module, rest = before_core(name).split(".", 2)
            old["language_model"].setdefault(module, {})[rest] = tensor
    return old


def test_a_model_from_before_megatron_core_is_read_from_version_2(tmp_path):
    old = edit_models(VIRTUAL, tmp_path, nested_as_before_core)
    want = {before_core(name): value for name, value in case(VIRTUAL).weights().items() if name != names.OUTPUT}
    assert_same(old.open().state_dict(), want)
    edit(old, "*.pt", lambda saved: saved.update(checkpoint_version=1.0))
    with pytest.raises(UnsupportedError, match=r"checkpoint_version 1\.0"):
        old.open()


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("decoder.layers.0.mlp.experts.weight1", UnsupportedError, "GroupedMLP"),
        ("decoder.layers.0.mixer.in_proj.weight", UnsupportedError, "Mamba"),
        ("decoder.layers.0.adapter.weight", HintError, "split_axis"),
    ],
)
def test_shards_that_nothing_joins_are_refused(name, error, words, tmp_path):
    with pytest.raises(error, match=words):
        edit_models(VIRTUAL, tmp_path, lambda model: model | {name: torch.randn(4, 4)}).open()


def test_legacy_experts_with_a_tensor_degree_of_their_own_are_refused(tmp_path):
    copy = edit_ranks(FLAT, tmp_path, lambda saved: setattr(saved["args"], "expert_tensor_parallel_size", 2))
    with pytest.raises(UnsupportedError, match="expert_tensor_parallel_size"):
        copy.open()


def test_the_zarr_backend_is_refused(tmp_path):
    copy = case(EXPERTS).copy(tmp_path)
    copy.file("metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(UnsupportedError, match="zarr"):
        copy.open()


def test_without_args_legacy_folders_give_the_degrees_unless_there_are_experts(tmp_path):
    ck = edit_ranks(VIRTUAL, tmp_path, lambda saved: saved.pop("args")).open()
    assert_same(ck.state_dict(), case(VIRTUAL).weights())
    assert (ck.topology.tp, ck.topology.pp, ck.topology.dp) == (2, 2, None)
    with pytest.raises(UnsupportedError, match="stage or an expert rank"):
        edit_ranks(FLAT, tmp_path, lambda saved: saved.pop("args")).open()


def test_without_args_torch_dist_still_names_its_buckets(tmp_path):
    ck = edit(case(BUCKETS).copy(tmp_path), "common.pt", dict.clear).open()
    assert_same(ck.state_dict(), renamed(case(BUCKETS).weights(), fused))
    assert (ck.topology.tp, ck.topology.pp, ck.topology.dp, ck.step) == (2, 2, None, 3)


def test_masters_that_do_not_round_to_the_weights_are_unnamed(tmp_path):
    def shift(saved):
        for buffer in (buffer for one in saved if one for buffer in one[0].values()):
            buffer["param"] = buffer["param"].roll(1)

    flat = edit(case(FLAT).copy(tmp_path), "distrib_optim.pt", shift)
    keyed = edit_ranks(VIRTUAL, tmp_path, lambda saved: saved["optimizer"]["fp32_from_fp16_params"][0][0].data.neg_())
    for copy in (flat, keyed):
        ck = copy.open()
        assert states(ck) == {"weight", "unnamed"}
        assert "unnamed" in ck.assumptions[0]
        assert all(identical(ck.tensor(name), want.bfloat16()) for name, want in copy.weights().items())


@pytest.mark.parametrize("source", [SAMPLE, case(BUCKETS).path], ids=["by name", "in buckets"])
def test_torch_dist_masters_that_do_not_round_are_unnamed(source, tmp_path):
    master = ckptlab.open(source).tensor(names.EMBEDDING, "master")[0].numpy().tobytes()
    for path in Path(shutil.copytree(source, tmp_path / "run")).rglob("*.distcp"):
        path.write_bytes(path.read_bytes().replace(master, bytes(len(master))))
    ck = ckptlab.open(tmp_path / "run")
    assert states(ck) == {"weight", "unnamed"}
    with pytest.warns(ckptlab.CkptlabWarning, match="masters do not round"):
        ck.merge(tmp_path / "out", progress=False)


def through_fp8(weight, recipe):
    """Round a matrix as Megatron saves an FP8 parameter: with one scale, or with a power of two for each row."""
    scale = 448 / weight.float().abs().amax((0, 1) if recipe == "tensor" else 1, keepdim=True)
    scale = scale if recipe == "tensor" else 2 ** scale.log2().floor()
    return ((weight.float() * scale).to(torch.float8_e4m3fn).float() / scale).to(weight.dtype)


def with_fp8_weights(source, folder, change):
    """Copy a torch_dist checkpoint, and pass each stored chunk of a linear layer's weight through `change`."""
    index = detect.read(source)
    shutil.copytree(source, folder)
    for piece in each_piece(index, index.table.pieces()):
        if piece.info.state == "weight" and re.search(r"linear_\w+\.weight", piece.info.name):
            path, record = folder / Path(piece.file.path).relative_to(source), piece.own().copies[0].record
            data, end = bytearray(path.read_bytes()), record.start + record.length
            chunk = torch.load(io.BytesIO(data[record.start : end]))
            torch.save(change(chunk.flatten(0, -2)).view(chunk.shape).clone(), saved := io.BytesIO())
            assert len(saved.getvalue()) == record.length
            data[record.start : end] = saved.getvalue()
            path.write_bytes(data)
    return ckptlab.open(folder)


@pytest.mark.parametrize("recipe", ["tensor", "rows"])
@pytest.mark.parametrize(
    "source", [SAMPLE, case(FLATTENED).path, case(BUCKETS).path], ids=["gathered", "by name", "in buckets"]
)
def test_fp8_parameters_merge_as_their_masters(source, recipe, tmp_path):
    clean, ck = ckptlab.open(source), with_fp8_weights(source, tmp_path / "run", lambda w: through_fp8(w, recipe))
    name = "decoder.layers.0.mlp.linear_fc2.weight"
    assert not identical(ck.tensor(name, "weight"), clean.tensor(name, "weight"))
    assert (ck.assumptions, verdicts(ck.check(deep=True, progress=False))) == ([], set())
    ck.merge(tmp_path / "out", progress=False)
    assert_same(load_file(tmp_path / "out/model.safetensors"), clean.state_dict("master"))


@pytest.mark.parametrize(
    "change", [lambda w: w * 1.02, lambda w: through_fp8(w * 1.2, "tensor")], ids=["near, not FP8", "FP8, not near"]
)
def test_other_weights_do_not_pass_for_fp8_parameters(change, tmp_path):
    assert states(with_fp8_weights(case(BUCKETS).path, tmp_path / "run", change)) == {"weight", "unnamed"}


def test_a_step_whose_optimizer_files_were_deleted_opens_as_weights(tmp_path):
    copy = case(FLAT).copy(tmp_path)
    for path in list(copy.path.rglob("distrib_optim.pt")):
        path.unlink()
    assert states(copy.open()) == {"weight"}
    assert "weights alone" in copy.open().assumptions[0]


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "cut"])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        (VIRTUAL, "mp_rank_00_000/model_optim_rng.pt"),
        (UNEVEN, "mp_rank_00_002/model_optim_rng.pt"),
        (FLAT, "mp_rank_00_001/model_optim_rng.pt"),
        (FLAT, "mp_rank_00_001/distrib_optim.pt"),
        (BUCKETS, "__2_0.distcp"),
        (BUCKETS, ".metadata"),
        (BUCKETS, "common.pt"),
        (BUCKETS, "metadata.json"),
    ],
)
def test_a_missing_or_cut_file_is_named(name, file, cut, tmp_path):
    copy = case(name).copy(tmp_path)
    path = copy.path / STEP / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]) if cut else path.unlink()
    with pytest.raises(DamagedError, match=re.escape(file)):
        copy.open()


def test_layers_after_a_lost_stage_keep_their_numbers(tmp_path):
    copy = case(UNEVEN).copy(tmp_path)
    shutil.rmtree(copy.path / STEP / "mp_rank_00_001")
    found = detect.read(copy.path)
    assert [(fault.code, fault.rank) for fault in found.faults] == [("missing-file", 1)]
    assert layers_of(found.table).blocks == ["0", "3"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda saved: saved.update(iteration=2), "iteration 2"),
        (lambda saved: [saved["model"].pop(name) for name in list(saved["model"]) if ".1." in name], "holds 3 layers"),
    ],
)
def test_a_file_of_another_save_is_damage(change, words, tmp_path):
    with pytest.raises(DamagedError, match=words):
        edit(case(UNEVEN).copy(tmp_path), "mp_rank_00_001/*.pt", change).open()
