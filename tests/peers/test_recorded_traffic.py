"""The recordings of Megatron's traffic are what Megatron-Core does. CKPTLAB_RECORD=1 writes them anew."""

import os

import pytest
from cases import case
from megatron_traffic import RUNS, keep, recorded


@pytest.mark.parametrize("name", RUNS)
def test_megatron_makes_the_recorded_calls(peer, name):
    run = RUNS[name]
    degrees, config = run.layout, case(run.case).facts["config"]
    world = degrees["tp"] * degrees["pp"] * degrees.pop("dp")
    by_rank = peer("on_megatron.traffic.record", config, ranks=world, **degrees, **run.theirs)
    calls = [[rank, *call] for rank, own in enumerate(by_rank) for call in own]
    if os.environ.get("CKPTLAB_RECORD"):
        keep(name, calls)
    if run.ours.keys() & {"top_k", "capacity_factor"} == {"top_k"}:  # the router's choices depend on rounding
        assert {tuple(call[:2]) for call in calls} == {tuple(call[:2]) for call in recorded()[name]}
    else:
        assert calls == recorded()[name]
