"""A step as dataframes: by rank, with the split between nodes; and by pair of ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ckptlab.analysis.frames import TEXT, frame_of
from ckptlab.analysis.traffic.collectives import Collective
from ckptlab.analysis.traffic.step import StepTraffic, at_capacity
from ckptlab.basics.units import format_bytes
from ckptlab.core.regions import Ints
from ckptlab.errors import CkptlabError

COLUMNS = dict.fromkeys(("axis", "op", "what"), TEXT)
COLUMNS |= dict.fromkeys(("calls", "payload_bytes", "wire_bytes", "paper_bytes"), "int64")


def by_rank(step: StepTraffic, paper: bool = False, bandwidth: Any = None) -> pd.DataFrame:
    shown = _shown(step, paper)
    rows = [(c.ring.axis, c.op, c.what, c.calls, c.payload_bytes, c.wire_bytes, c.paper_bytes) for _, c in shown]
    frame = frame_of(rows, COLUMNS)
    if has_experts := any(call.ring.axis == "ep" for _, call in shown):
        frame["capacity_bytes"] = [call.wire_bytes for _, call in _shown(at_capacity(step), paper)]
    frame = frame.loc[frame.index.repeat([len(ranks) for ranks, _ in shown])]
    frame.insert(0, "rank", step.run.rank_numbers[_joined([ranks for ranks, _ in shown])])
    if per_node := step.run.workload.gpus_per_node:
        nodes = step.run.rank_numbers // per_node
        shares = _joined([_share_across(call, ranks, nodes) for ranks, call in shown])
        across = np.rint(frame["wire_bytes"].to_numpy() * shares).astype(np.int64)
        frame = frame.assign(inside_bytes=frame["wire_bytes"] - across, across_bytes=across)
    if bandwidth is not None:
        frame["seconds"] = _seconds(frame, bandwidth)
    frame = frame.drop(columns=[] if paper else ["paper_bytes"]).sort_values("rank", kind="stable", ignore_index=True)
    frame.attrs["caveats"] = list(step.run.caveats())  # the notes on settings that change nothing, or the framework
    frame.attrs["notes"] = [*step.notes, *([_on_experts(frame, step)] if has_experts else [])]
    return frame


def _shown(step: StepTraffic, paper: bool) -> list[tuple[Ints, Collective]]:
    return [(ranks, call) for ranks, calls in step.calls for call in calls if paper or call.payload_bytes]


def _on_experts(frame: pd.DataFrame, step: StepTraffic) -> str:
    by_rank = frame[frame["axis"] == "ep"].groupby("rank")[["wire_bytes", "capacity_bytes"]].sum()
    even, full = map(format_bytes, by_rank.max())
    factor = step.run.workload.capacity_factor
    capacity = "every token, as no capacity factor is known" if factor is None else f"{factor:g} times its share"
    return (
        f"With tokens spread evenly, a rank sends {even} to and from experts. "
        f"At full capacity it sends {full}: each expert then takes {capacity}."
    )


def by_pair(step: StepTraffic) -> pd.DataFrame:
    """What each rank sends to each other, with one ring through each group."""
    sources, targets, sizes = [], [], []
    for ranks, call in ((ranks, call) for ranks, calls in step.calls for call in calls if call.wire_bytes):
        receivers = call.receivers(ranks)
        sources.append(ranks.repeat(receivers.shape[1]))
        targets.append(receivers.ravel())
        sizes.append(np.full(receivers.size, round(call.wire_bytes / receivers.shape[1])))
    numbers = step.run.rank_numbers
    columns = {"source_rank": numbers[_joined(sources)], "target_rank": numbers[_joined(targets)]}
    frame = pd.DataFrame(columns).assign(bytes=_joined(sizes)).groupby(list(columns), as_index=False).sum()
    frame.attrs["notes"] = step.notes
    return frame


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, np.int64), *arrays])


def _share_across(call: Collective, ranks: Ints, nodes: Ints) -> NDArray[np.float64]:
    """Return the share of each rank's bytes that leaves its node.

    NCCL runs several rings, so the ranks of a group share its hops between nodes evenly.
    """
    everyone, ring = np.arange(len(nodes)), call.ring
    if call.op in ("send", "recv"):
        return (nodes[ring.member(ranks, 1)] != nodes[ranks]).astype(float)
    members = everyone[np.isin(ring.first(everyone), ring.first(ranks))] if ring.axis != "pp" else ranks
    if call.op == "all_to_all":
        places = ring.first(everyone) * len(nodes) + nodes
        together = np.unique(places[members], return_counts=True)
        return (ring.size - together[1][together[0].searchsorted(places[ranks])]) / (ring.size - 1)
    crosses, first = nodes[ring.member(members, 1)] != nodes[members], ring.first(members)
    hops = np.bincount(first, crosses)[ring.first(ranks)]
    return np.asarray(hops / np.bincount(first)[ring.first(ranks)])


def _seconds(frame: pd.DataFrame, bandwidth: Any) -> pd.Series:
    speeds = list(bandwidth) if isinstance(bandwidth, list | tuple) else [bandwidth]
    if len(speeds) == 1:
        return frame["wire_bytes"] / float(speeds[0])
    if "across_bytes" not in frame:
        raise CkptlabError("Two bandwidths need the size of a node. Give gpus_per_node.", None, "gpus_per_node")
    return (frame["inside_bytes"] / float(speeds[0])).clip(lower=frame["across_bytes"] / float(speeds[1]))
