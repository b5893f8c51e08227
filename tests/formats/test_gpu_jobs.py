"""What is built on Megatron and needs a GPU. Real files are edited, or laid out, after each program's source."""

import argparse
import dataclasses
import io
import json
import pickle
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from cases import assert_same, case, identical
from damage import verdicts
from formats.test_megatron import BUCKETS, FLAT, FLATTENED, STEP, WithoutMegatron, edit

import ckptlab

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning", "ignore:torch.distributed is")


def as_config(args):
    same = ("num_layers", "hidden_size", "num_attention_heads", "normalization", "position_embedding_type")
    config = {key: value for key, value in vars(args).items() if key in same or key.endswith("model_parallel_size")}
    return config | {
        "_target_": "some.Provider",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "gated_linear_unit": True,
        "num_query_groups": args.num_query_groups,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "transformer_impl": "local",
        "layernorm_epsilon": 1e-7,
        "rotary_base": 500000,
        "seq_length": 99,
    }


def bridge(folder, **settings):
    args = []
    path = edit(case(FLATTENED).copy(folder), "common.pt", lambda saved: args.append(saved.pop("args"))).path
    config = {"model": as_config(args[0]) | settings, "checkpoint": {"save_rng": True, "save": "/runs/a"}}
    (path / STEP / "run_config.yaml").write_text(yaml.safe_dump(config))
    return ckptlab.open(path)


def test_an_export_takes_its_settings_from_bridges_run_config(tmp_path):
    bridge(tmp_path, scale_factor=32.0, low_freq_factor=1.0).merge(tmp_path / "hf", format="hf", progress=False)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["rms_norm_eps"], config["rope_theta"], config["max_position_embeddings"]) == (1e-7, 500000, 99)
    assert config["rope_scaling"]["factor"] == 32


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"activation_func": {"_target_": "torch.nn.functional.relu"}}, "relu|glu_activation"),
        ({"scale_factor": 8.0, "old_context_len": 4096}, "old_context_len|rope_bands"),
    ],
)
def test_an_export_refuses_what_bridges_run_config_adds(tmp_path, settings, named):
    with pytest.raises(ckptlab.CkptlabError, match=named):
        bridge(tmp_path, **settings).merge(tmp_path / "hf", format="hf", progress=False)


def test_a_reshape_carries_bridges_run_config_with_the_new_degrees(tmp_path):
    ck = bridge(tmp_path, transformer={"tensor_model_parallel_size": 2})
    ck.reshape(tp=1).write(tmp_path / "out", verify=True, progress=False)
    before, after = (
        yaml.safe_load((tmp_path / step / "run_config.yaml").read_text()) for step in (ck.path, f"out/{STEP}")
    )
    degree = {"tensor_model_parallel_size": 1}
    assert after["model"] == before["model"] | degree | {"transformer": degree}
    assert after["checkpoint"] == {"save_rng": False, "save": "/runs/a"}


def test_nemo_keeps_its_folders_its_step_and_its_list_of_optimizers(tmp_path):
    name, args = FLATTENED, []

    def as_lightning(saved):
        args.append(saved.pop("args"))
        saved |= {"global_step": saved.pop("iteration"), "optimizer": [saved["optimizer"]]}

    (context := tmp_path / "run/model--step=2-last/context").mkdir(parents=True)
    (edit(case(name).copy(tmp_path), "common.pt", as_lightning).path / STEP).rename(context.with_name("weights"))
    (context / "model.yaml").write_text(yaml.safe_dump({"config": as_config(args[0])}))
    ck = ckptlab.open(tmp_path / "run")
    assert (ck.step, len(ck.optimizer_groups)) == (3, len(case(name).open().optimizer_groups))
    assert_same(ck.state_dict(), case(name).weights())
    ck.reshape(tp=1).write(tmp_path / "out", verify=True, progress=False)
    assert sorted(one.name for one in tmp_path.glob("out/*/*")) == ["context", "weights"]
    common = torch.load(tmp_path / "out/model--step=2-last/weights/common.pt", weights_only=False)
    assert isinstance(common["optimizer"], list)


def remainder(master):
    return master.view(torch.int32).to(torch.int16)


def with_remainders(name, folder):
    copy = case(name).copy(folder)
    if name == FLAT:  # it is gathered into floats

        def each(saved):
            for key, value in list(saved.items() if isinstance(saved, dict) else enumerate(saved)):
                if key == "param":
                    saved[key] = remainder(value).float()
                elif isinstance(value, dict | list):
                    each(value)

        return edit(copy, "distrib_optim.pt", each).path
    step = copy.path / STEP
    metadata = WithoutMegatron(io.BytesIO((step / ".metadata").read_bytes())).load()
    for index, place in metadata.storage_data.items():
        if re.fullmatch(r"optimizer\.(.*\.param|state\.(fp32_)?param\..*)", index.fqn):
            with (step / place.relative_path).open("r+b") as file:
                file.seek(place.offset)
                master = torch.load(io.BytesIO(file.read(place.length)))
                torch.save(remainder(master), chunk := io.BytesIO())
                end, length = file.seek(0, io.SEEK_END), file.write(chunk.getvalue())
            metadata.storage_data[index] = dataclasses.replace(place, offset=end, length=length)
            metadata.state_dict_metadata[index.fqn].properties.dtype = torch.int16
    vars(metadata).pop("all_local_plans", None)
    (step / ".metadata").write_bytes(pickle.dumps(metadata))
    return copy.path


@pytest.mark.parametrize("name", [BUCKETS, FLAT])
def test_remainders_complete_the_masters_and_come_through_a_reshape(tmp_path, name):
    ck = ckptlab.open(with_remainders(name, tmp_path))
    assert set(ck.tensors["state"]) == {"weight", "master_remainder", "exp_avg", "exp_avg_sq"}
    assert all(identical(ck.tensor(*key), want) for key, want in case(name).moments().items())
    for key, master in case(name).weights().items():
        is_tie = remainder(master) == -(2**15)  # which these weights round to even, and the real optimizer up
        assert torch.equal(ck.tensor(key)[~is_tie], master[~is_tie])
    assert verdicts(ck.check(deep=True, progress=False)) == set()
    ck.reshape(pp=1).write(tmp_path / "out", "megatron-dist", verify=True, progress=False)
    assert_same(ckptlab.open(tmp_path / "out").state_dict(), dict(ck.state_dict()))


def test_megatron_fsdps_halves_are_joined_and_written_back_apart(tmp_path):
    fused, other = "decoder.layers.0.mlp.linear_fc1.weight", "decoder.layers.0.mlp.linear_fc2.weight"
    weights, moments = ({fused: torch.randn(12, 8), other: torch.randn(8, 6)} for _ in range(2))

    def halved(tensors, prefix):
        gate, up = (half.clone() for half in tensors[fused].chunk(2))
        return {f"{prefix}{fused}_w": gate, f"{prefix}{fused}_v": up, prefix + other: tensors[other]}

    state = {key: {"exp_avg": one, "step": torch.tensor(3.0)} for key, one in halved(moments, "module.module.").items()}
    settings = {f"module.module.{name}": {"lr": 0.1, "betas": (0.9, 0.95)} for name in weights}
    saved = {"model": halved(weights, "module."), "optimizer": {"state": state, "param_to_group_meta": settings}}
    dcp.save(saved | {"args": argparse.Namespace(swiglu=True), "iteration": 3}, checkpoint_id=tmp_path / STEP)
    ck = ckptlab.open(tmp_path / STEP)
    assert_same(ck.state_dict(), weights)
    assert_same(ck.state_dict("exp_avg"), moments)
    assert (ck.step, list(ck.optimizer_groups["lr"])) == (3, [0.1])
    ck.reshape(dp=2).write(tmp_path / "out", verify=True, progress=False)
    loaded = {"model": {key: torch.zeros_like(one) for key, one in saved["model"].items()}}
    dcp.load(loaded, checkpoint_id=tmp_path / "out")
    assert_same(loaded["model"], saved["model"])
