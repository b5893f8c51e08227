"""GPT-NeoX, which needs a GPU: its files are laid out after its source."""

import json
from pathlib import Path

import pytest
import torch
from cases import assert_same, case, identical
from damage import verdicts

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
BIASES = ("2.attention.dense.bias", "2.mlp.linear2.bias")
CONFIG = '{\n  # a comment\n  "model-parallel-size": 2,\n  "gpt-j-residual": true,\n  "lr": 1e-4,\n}'


def saved(folder, config=CONFIG, mlp="linear1", qkv_blocks=1):
    """Write a layer on two tensor ranks, and return it whole."""
    cuts = {"attention.query_key_value.weight": (0, qkv_blocks), "attention.dense.weight": (1, 1)}
    cuts |= {f"mlp.{mlp}.weight": (0, 2), "mlp.linear2.weight": (1, 1)}
    shapes = [(24 if qkv_blocks == 1 else 16, 8), (8, 8), (24, 8), (8, 12)]
    whole = {f"2.{name}": torch.randn(shape) for name, shape in zip(cuts, shapes, strict=True)}
    addends = {name: torch.randint(-99, 99, (2, 8)) / 8 for name in BIASES}
    (step := folder / "global_step2").mkdir(parents=True)
    for rank in range(2):
        module = {name: both[rank].clone() for name, both in addends.items()}
        for name, (axis, blocks) in cuts.items():
            tensor = whole[f"2.{name}"]
            parts = tensor.split(blocks) if isinstance(blocks, list) else tensor.chunk(blocks, axis)
            module[f"2.{name}"] = torch.cat([part.chunk(2, axis)[rank] for part in parts], axis)
        engine = {"mp_world_size": 2, "dp_world_size": 1, "global_steps": 2, "args": {"num_attention_heads": 4}}
        torch.save(engine | {"ds_config": {}, "module": module}, step / f"mp_rank_0{rank}_model_states.pt")
    if config:
        (step / "configs").mkdir()
        (step / "configs/model.yml").write_text(config)
    return whole | {name: both.sum(0) for name, both in addends.items()}


def test_row_biases_are_summed_and_a_gated_mlp_is_joined_by_halves(tmp_path):
    whole = saved(tmp_path)
    ck = ckptlab.open(tmp_path)
    assert_same(ck.state_dict(), whole)
    assert verdicts(ck.check(deep=True, progress=False)) == set()
    assert ck.metadata["neox_config"]["lr"] == 1e-4


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_the_new_ranks_biases_add_up_to_the_same(tmp_path, tp):
    whole = saved(tmp_path / "in")
    ckptlab.open(tmp_path / "in").reshape(tp=tp).write(tmp_path / "out", verify=True, progress=False)
    modules = [torch.load(file, weights_only=False)["module"] for file in tmp_path.glob("out/*/mp_rank_*")]
    assert all(torch.equal(sum(module[name] for module in modules), whole[name]) for name in BIASES)
    written = ckptlab.open(tmp_path / "out")
    assert written.metadata["neox_config"]["model_parallel_size"] == tp
    assert_same(written.state_dict(), whole)


def test_without_its_settings_the_residual_is_an_assumption(tmp_path):
    saved(tmp_path, None)
    assert any("gpt_j_residual" in text for text in ckptlab.open(tmp_path).assumptions)


def test_grouped_queries_lie_in_blocks(tmp_path):
    whole = saved(tmp_path, json.dumps({"num_kv_heads": 2, "gpt_j_residual": True}), qkv_blocks=[8, 4, 4])
    assert_same(ckptlab.open(tmp_path).state_dict(), whole)


def test_a_hint_that_fits_no_name_is_refused(tmp_path):
    saved(tmp_path, mlp="fused")
    axes = {"*query_key_value.*": 0, "*fused.weight": 0, "*dense.weight": 1, "*linear2.weight": 1}
    with pytest.raises(ckptlab.CkptlabError, match="'gated' fits no name"):
        ckptlab.open(tmp_path, hints={"split_axis": axes, "gated": True})


def test_settings_build_no_objects_and_aliases_stay_bounded(tmp_path):
    doubling = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
    saved(tmp_path, f"made: !!python/object/apply:os.mkdir ['{tmp_path}/made']\nk0: &k0 [1]\n{doubling}")
    with ckptlab.limits(pickle_entries=1000):
        assert "os.mkdir" in ckptlab.open(tmp_path).metadata["neox_config"]["made"]
    assert not (tmp_path / "made").exists()


def test_masters_in_flat_partitions_are_summed_too_and_moments_are_not(tmp_path):
    source = case("ds3d-gpt-qkv-thirds-tp2")
    copy = source.copy(tmp_path)
    (configs := Path(copy.open().path, "configs")).mkdir()
    (configs / "model.yml").write_text("gpt_j_residual: true")
    ck, summed = copy.open(), [name for name in source.weights() if name.endswith("4h_to_h.bias")]
    assert summed
    assert_same(ck.state_dict(), {name: one * (1 + (name in summed)) for name, one in source.weights().items()})
    assert all(identical(ck.tensor(*key), want) for key, want in source.moments().items())
    ck.reshape(dp=3).write(tmp_path / "out", verify=True, progress=False)
    written = ckptlab.open(tmp_path / "out", hints={"qkv_layout": "blocks"})
    assert_same(written.state_dict(), dict(ck.state_dict()))
    assert verdicts(written.check(deep=True, progress=False)) == set()
