"""Megatron-Core's real collectives in one step, as peers/test_recorded_traffic.py records them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

RECORDINGS = Path(__file__).parent / "inputs/megatron-traffic.json"
STEP = {"micro_batch": 2, "seq_len": 8, "accumulation": 4}
DENSE, MIXTURE = "megatron-dist-tp2-pp2-tied-distopt", "megatron-legacy-moe-ep2-distopt"
SHARED = {"sequence_parallel": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
ROUTED = {"moe_token_dispatcher_type": "alltoall", "moe_router_topk": 2}
FULL = ROUTED | {"moe_expert_capacity_factor": 1.5, "moe_pad_expert_input_to_capacity": True}


class Run(NamedTuple):
    case: str
    degrees: dict
    theirs: Mapping = {}  # settings in Megatron's words
    ours: Mapping = {}  # the same, for `traffic`

    @property
    def layout(self):
        return {"tp": 1, "pp": 1, "dp": 1, "ep": 1, "zero_stage": 0} | self.degrees


RUNS = {
    "tp": Run(DENSE, {"tp": 2}),
    "tp, sequence parallel": Run(DENSE, {"tp": 2}, SHARED, SHARED),
    "tp, recomputed": Run(DENSE, {"tp": 2}, RECOMPUTED, {"recompute": True}),
    "tp, sequence parallel, recomputed": Run(DENSE, {"tp": 2}, SHARED | RECOMPUTED, SHARED | {"recompute": True}),
    "pp": Run(DENSE, {"pp": 2}),
    "tp and pp": Run(DENSE, {"tp": 2, "pp": 2}),
    "tp and pp, sequence parallel": Run(DENSE, {"tp": 2, "pp": 2}, SHARED, SHARED),
    "dp": Run(DENSE, {"dp": 2}),
    "distributed optimizer": Run(DENSE, {"dp": 3, "zero_stage": 1}),
    "distributed optimizer and pp": Run(DENSE, {"pp": 2, "dp": 2, "zero_stage": 1}),
    "ep": Run(MIXTURE, {"dp": 4, "ep": 2, "zero_stage": 1}, ROUTED, {"top_k": 2}),
    "ep, at capacity": Run(MIXTURE, {"dp": 2, "ep": 2}, FULL, {"top_k": 2, "capacity_factor": 1.5}),
    "ep and tp": Run(
        MIXTURE, {"tp": 2, "dp": 2, "ep": 2}, FULL | SHARED, {"top_k": 2, "capacity_factor": 1.5} | SHARED
    ),
}


def recorded():
    """Return each run's calls, as rows of the rank, op, group, dtype, bytes of one call and number of calls."""
    return json.loads(RECORDINGS.read_text())


def keep(name, calls):
    runs = (recorded() if RECORDINGS.exists() else {}) | {name: calls}
    listed = (f"{json.dumps(name)}: [\n" + ",\n".join(map(json.dumps, runs[name])) + "\n]" for name in runs)
    RECORDINGS.write_text("{\n" + ",\n".join(listed) + "\n}\n")
