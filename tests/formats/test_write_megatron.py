"""Writing Megatron's formats. A round trip must give back the files that Megatron itself wrote."""

import types

import numpy as np
import pytest
import torch
from cases import assert_same, case, identical
from formats.test_megatron import BUCKETS, EXPERTS, FLAT, FLATTENED, STEP, UNEVEN, VIRTUAL, WithoutMegatron, edit

import ckptlab
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.formats import detect
from ckptlab.storage.containers.plain import nested

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.errors.CkptlabWarning")
LEGACY, DIST = "megatron-legacy", "megatron-dist"
MODEL_FILE = "model_optim_rng.pt"


def write(source, out, format, **degrees):
    source.reshape(**degrees).write(out, format, verify=True, sync=False, progress=False)
    return ckptlab.open(out)


def load(path):
    loader = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutMegatron)
    return torch.load(path, weights_only=False, pickle_module=loader)


def leaves(path, data=True):
    """What a file holds beside its args, by its path of keys."""

    def leaf(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, data and value.tolist()
        return value.tolist() if isinstance(value, np.ndarray) else value

    found = ((keys, value) for keys, value in nested(load(path)) if keys[:1] != ("args",))
    return {keys: type(value) if isinstance(value, dict | list | tuple) else leaf(value) for keys, value in found}


def args_of(out):
    return detect.read(out).training.config


def errors(source, format, **degrees):
    problems = source.reshape(**degrees).write(format=format, dry_run=True).problems
    return {row.code: row.message for row in problems.itertuples() if row.severity == "error"}


def rename(saved, old, new):
    for key in [key for key in saved if key.startswith("model")]:
        saved[key] = type(saved[key])((name.replace(old, new), value) for name, value in saved[key].items())


@pytest.mark.parametrize("format", [LEGACY, DIST])
@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        (VIRTUAL, {"tp": 1, "zero_stage": 1}),
        (VIRTUAL, {"tp": 1, "pp": 3, "dp": 5}),
        (UNEVEN, {"tp": 2, "pp": 1, "dp": 3, "zero_stage": 1}),
        (FLAT, {"ep": 4, "dp": 8}),
        (FLAT, {"tp": 2, "zero_stage": 0}),
        (FLAT, {"ep": 1, "dp": 7}),
        (BUCKETS, {"tp": 1, "pp": 1, "zero_stage": 0}),
        (EXPERTS, {"ep": 4, "dp": 4}),
        (FLATTENED, {"tp": 1, "dp": 3}),
    ],
)
def test_a_reshape_has_the_true_tensors_and_the_previewed_ranks(tmp_path, name, degrees, format):
    source, truth = case(name).open(), case(name)
    written, plan = write(source, tmp_path / "out", format, **degrees), source.reshape(**degrees)
    assert (written.format, written.topology, written.step) == (format, plan.topology, 3)
    vocabulary = truth.facts["config"]["vocab_size"]
    wanted = {(name, None): tensor for name, tensor in truth.weights().items()} | truth.moments()
    for (name, state), tensor in wanted.items():
        rows = vocabulary if "word_embeddings" in name or "output_layer" in name else None
        assert identical(written.tensor(name, state)[:rows].to(tensor.dtype), tensor[:rows]), (name, state)
    assert format == DIST or written.ranks.equals(plan.ranks)


@pytest.mark.parametrize("name", [VIRTUAL, UNEVEN, FLAT])
def test_through_torch_dist_and_back_gives_megatrons_own_files(tmp_path, name):
    source = case(name)
    write(write(source.open(), tmp_path / "dist", DIST), tmp_path / "back", LEGACY)
    paths = sorted(path.relative_to(source.path) for path in source.path.rglob("*.pt"))
    assert sorted(path.relative_to(tmp_path / "back") for path in (tmp_path / "back").rglob("*.pt")) == paths
    for path in paths:
        data = path.name == MODEL_FILE  # the gaps in a flat buffer are uninitialised
        assert leaves(tmp_path / "back" / path, data) == leaves(source.path / path, data)


@pytest.mark.parametrize("name", [BUCKETS, EXPERTS])
def test_through_legacy_and_back_gives_megatrons_own_keys(tmp_path, name):
    def keys(folder):
        saved = detect.read(folder).framework_state
        return saved.slots, set(saved.generators), saved.generators_by_data_rank

    write(write(case(name).open(), tmp_path / "legacy", LEGACY), tmp_path / "back", DIST)
    assert keys(tmp_path / "back") == keys(case(name).path)


def test_args_have_the_new_degrees_and_the_generators_are_left_out(tmp_path):
    with pytest.warns(CkptlabWarning, match="--no-load-rng"):
        write(case(VIRTUAL).open(), tmp_path / "out", None, tp=1, pp=4, dp=3)
    args = args_of(tmp_path / "out")
    degrees = [args[f"{axis}_parallel_size"] for axis in ("tensor_model", "pipeline_model", "data", "expert_tensor")]
    assert (degrees, args["world_size"], args["padded_vocab_size"]) == ([1, 4, 3, 1], 12, 20)
    assert args["virtual_pipeline_model_parallel_size"] is None
    assert "rng_state" not in ckptlab.open(tmp_path / "out").metadata
    assert (tmp_path / "out" / "latest_checkpointed_iteration.txt").read_text() == "3"


def test_the_generators_fit_another_dp(tmp_path):
    assert "rng_state" in write(case(UNEVEN).open(), tmp_path / "out", "megatron", dp=5).metadata


@pytest.mark.parametrize(
    ("bounds", "wanted"),
    [([0, 1, 4], [1, 3, None]), ([0, 2, 4], [None, None, None]), ([0, 2, 3, 4], [2, 1, None])],
)
def test_uneven_stages_are_put_in_args(tmp_path, bounds, wanted):
    write(case(UNEVEN).open(), tmp_path / "out", LEGACY, stage_bounds=bounds)
    keys = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout")
    assert [args_of(tmp_path / "out")[key] for key in keys] == wanted


def test_stages_need_a_layout_where_args_have_no_other_words(tmp_path):
    copy = edit(
        case(UNEVEN).copy(tmp_path), MODEL_FILE, lambda s: delattr(s["args"], "decoder_first_pipeline_num_layers")
    )
    write(copy.open(), tmp_path / "out", LEGACY, stage_bounds=[0, 1, 4])
    assert args_of(tmp_path / "out")["pipeline_model_parallel_layout"] == "Et|tttL"
    edit(copy, MODEL_FILE, lambda saved: delattr(saved["args"], "pipeline_model_parallel_layout"))
    assert "stage_bounds" in errors(copy.open(), LEGACY, stage_bounds=[0, 1, 4])["stages"]


def test_a_fused_optimizers_step_the_loss_scale_and_extra_states_are_carried(tmp_path):
    def change(saved):
        inner = saved["optimizer"]["optimizer"]
        inner["state"] = {at: {k: v for k, v in one.items() if k != "step"} for at, one in inner["state"].items()}
        inner["param_groups"] = [group | {"step": 3} for group in inner["param_groups"]]
        saved["optimizer"]["grad_scaler"] = {"scale": torch.tensor([512.0]), "growth_tracker": 7}
        saved["model1"]["decoder.layers.0.mlp.linear_fc2._extra_state"] = torch.tensor([saved["args"].rank // 2])

    source = edit(case(VIRTUAL).copy(tmp_path), MODEL_FILE, change).open()
    write(write(source, tmp_path / "dist", DIST, zero_stage=1), tmp_path / "out", LEGACY, tp=1, pp=1, zero_stage=0)
    saved = load(tmp_path / "out" / STEP / "mp_rank_00" / MODEL_FILE)
    inner = saved["optimizer"]["optimizer"]
    assert [group["step"] for group in inner["param_groups"]] == [3, 3]
    assert "step" not in inner["state"][0]
    assert saved["optimizer"]["grad_scaler"] == {"scale": 512, "growth_tracker": 7}
    assert [saved["model"][f"decoder.layers.{n}.mlp.linear_fc2._extra_state"] for n in range(4)] == [None, None, 0, 1]
    assert saved["opt_param_scheduler"] == source.metadata["opt_param_scheduler"]
    assert [group.scalars for group in detect.read(tmp_path / "out").training.groups] == [{"step": 3}] * 2


def test_grouped_experts_move_between_ranks(tmp_path):
    def change(saved):
        for number in range(2):
            for linear in ("linear_fc1", "linear_fc2"):
                rename(saved, f"local_experts.{number}.{linear}.weight", f"{linear}.weight{number}")
            rename(saved, f"local_experts.{number}.", "")
        saved["args"].moe_grouped_gemm, saved["args"].transformer_impl = True, "transformer_engine"

    source = edit(case(FLAT).copy(tmp_path), MODEL_FILE, change).open()
    written = write(write(source, tmp_path / "dist", DIST, ep=1), tmp_path / "out", LEGACY, ep=4, dp=4)
    assert_same(written.state_dict(), source.state_dict())
    model = load(tmp_path / "out" / STEP / "mp_rank_00_003" / MODEL_FILE)["model"]
    own = sorted(key.partition(".experts.")[2] for key in model if ".experts." in key)
    assert own == [f"linear_fc{n}.{last}" for n in (1, 2) for last in ("_extra_state", "weight0")]


def test_an_order_that_is_not_known_needs_the_hint(tmp_path):
    copy = edit(case(VIRTUAL).copy(tmp_path), MODEL_FILE, lambda saved: rename(saved, "pre_mlp_", "odd_"))
    groups = [list(group.names) for group in detect.read(copy.path).training.groups]
    sharded = write(copy.open(), tmp_path / "dist", DIST)
    assert "'megatron-dist'" in errors(sharded, LEGACY)["unknown-order"]
    assert "'optimizer_groups'" in errors(sharded, LEGACY)["unknown-order"]
    write(ckptlab.open(tmp_path / "dist", hints={"optimizer_groups": groups}), tmp_path / "out", LEGACY)
    file = f"{STEP}/mp_rank_01_001/{MODEL_FILE}"
    assert leaves(tmp_path / "out" / file) == leaves(copy.path / file)


def test_buckets_whose_padding_is_not_known_are_refused(tmp_path):
    copy = edit(case(FLAT).copy(tmp_path), MODEL_FILE, lambda s: setattr(s["args"], "overlap_grad_reduce", True))
    assert "overlap_grad_reduce" in errors(copy.open(), LEGACY)["unknown-order"]
    assert errors(copy.open(), DIST) == {}


@pytest.mark.parametrize("format", [LEGACY, DIST])
def test_other_sources_and_zero_stages_are_refused_before_any_file(tmp_path, format):
    with pytest.raises(CkptlabError, match="'dcp' or 'universal'"):
        write(case("ds-zero0-bf16-dp2").open(), tmp_path / "out", LEGACY)
    with pytest.raises(CkptlabError, match="no ZeRO stage 2"):
        write(case(FLAT).open(), tmp_path / "out", format, zero_stage=2)
    assert list(tmp_path.iterdir()) == []


def test_a_model_from_before_megatron_core_is_refused(tmp_path):
    def change(saved):
        for old, new in {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h", "linear_proj": "dense"}.items():
            rename(saved, old, new)

    source = edit(case(UNEVEN).copy(tmp_path), MODEL_FILE, change).open()
    assert "not Megatron-Core's" in errors(source, DIST)["not-megatron"]
