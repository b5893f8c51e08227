"""Each rank's own torch.save of FSDP 1's ShardedTensors, which torch writes here on two CPU ranks."""

import forks
import pytest
import torch
from cases import assert_same

import ckptlab

JOB = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, StateDictType

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1))
torch.save(model.state_dict(), f"whole{rank}.pt")
model = FSDP(model, device_id=torch.device("cpu"))
with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
    torch.save(model.state_dict(), f"step/model_world_size_2_rank_{rank}.pt")
dist.destroy_process_group()
"""


def test_sharded_tensors_are_joined_though_a_rank_holds_none_of_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step").mkdir()
    ranks = [forks.start(JOB, rank, tmp_path, GLOO_SOCKET_IFNAME="lo") for rank in "01"]
    try:
        for rank in ranks:
            rank.join(120)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    ck = ckptlab.open(tmp_path / "step")
    assert_same(ck.state_dict(), torch.load(tmp_path / "whole0.pt"))
    assert (ck.topology.dp, ck.assumptions) == (2, [])
    (tmp_path / "step/model_world_size_2_rank_1.pt").unlink()
    with pytest.raises(ckptlab.CkptlabError, match="is missing"):
        ckptlab.open(tmp_path / "step")
