"""The dataframes of a job's programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd

from ckptlab.analysis.frames import TEXT, frame_of
from ckptlab.analysis.programs import collectives as comm
from ckptlab.analysis.programs.collectives import CollectiveOp, SentTensor
from ckptlab.analysis.programs.ranks import RankProgram
from ckptlab.analysis.programs.rings import Rings
from ckptlab.basics.units import plural, some

MIB = 2**20
WHOLE, NULLABLE = "int64", "Int64"
OPS = {"rank": WHOLE, "op": TEXT, "variable": TEXT, "bytes": NULLABLE, "ring": WHOLE, "root": NULLABLE}
OPS |= {"axis": TEXT, "what": TEXT, "block": WHOLE, "position": WHOLE, "type": TEXT}
OWNERS = {"variable": TEXT, "gradient": TEXT, "rank": WHOLE, "sharding_rank": NULLABLE}
OWNERS |= {"bytes": NULLABLE, "cast_of": TEXT}
FUSED = {"rank": WHOLE, "group": WHOLE, "variables": object, "dtype": TEXT, "bytes": NULLABLE}


def ops(ranks: Sequence[RankProgram]) -> pd.DataFrame:
    rows = (
        (rank.rank, c.op, c.variable, c.bytes(), c.ring, c.root, c.axis, c.what, c.block, c.position, c.type)
        for rank in ranks
        for c in rank.collectives
    )
    return frame_of(rows, OPS)


def owners(ranks: Sequence[RankProgram], rings: Rings | None) -> pd.DataFrame:
    rows = []
    for rank in ranks:
        reduces = [one for one in rank.live if one.op == "reduce" and one.what == comm.GRADIENTS]
        gradients = {name.partition("@")[0]: name for one in reduces for name in one.names}
        place = _sharding_rank(rank, reduces[0].axis, rings) if reduces else 0
        for one in rank.owned:
            gradient, parameter = gradients.get(one.name, one.name + comm.GRADIENT), comm.parameter_of(one.name)
            cast_of = None if parameter == one.name else parameter
            rows.append((one.name, gradient, rank.rank, place, one.bytes(), cast_of))
    return frame_of(rows, OWNERS)


def _sharding_rank(rank: RankProgram, axis: str, rings: Rings | None) -> int | None:
    return rings.place(rank.rank, axis) if rings and axis in rings.degrees else rank.place_on(axis)


def fused(ranks: Sequence[RankProgram], mb: float) -> pd.DataFrame:
    rows = []
    for rank in ranks:
        reduced = [tensor for one in rank.live if one.op == "reduce" and one.block == 0 for tensor in one.tensors]
        for number, (group, size) in enumerate(_groups(reduced, mb * MIB)):
            rows.append((rank.rank, number, [tensor.name for tensor in group], group[0].dtype, size))
    return frame_of(rows, FUSED)


def _groups(tensors: Sequence[SentTensor], limit: float) -> Iterator[tuple[list[SentTensor], int | None]]:
    """Runs of one dtype within `limit` bytes. A tensor that is larger, or of unknown size, stands alone."""
    group: list[SentTensor] = []
    total: int | None = None
    for tensor in tensors:
        size = tensor.bytes()
        if total is not None and size is not None and total + size <= limit and tensor.dtype == group[0].dtype:
            group.append(tensor)
            total += size
            continue
        if group:
            yield group, total
        group, total = [tensor], size
    if group:
        yield group, total


def traffic(ranks: Sequence[RankProgram], rings: Rings, micro_batch: int | None, accumulation: int) -> pd.DataFrame:
    rows, unknown = [], 0
    for rank in ranks:
        for one in rank.live:
            size, members = one.bytes(micro_batch), rings.members(rank.rank, one.axis)
            if size is None or members is None:
                unknown += 1
                continue
            once = one.block != 0 if rank.merges_gradients else one.in_update
            calls = 1 if once else accumulation
            payload, wire = _volume(one, size, len(members))
            rows.append((rank.rank, one.axis, one.op, one.what, calls, calls * payload, calls * wire))
    keys = {"rank": WHOLE, "axis": TEXT, "op": TEXT, "what": TEXT}
    frame = frame_of(rows, keys | {"calls": WHOLE, "payload_bytes": WHOLE, "wire_bytes": float})
    frame = frame.groupby(list(keys), sort=False, as_index=False).sum().round().astype({"wire_bytes": WHOLE})
    frame.attrs["notes"] = []
    if unknown:
        advice = "" if micro_batch else " Give micro_batch for a first dimension of -1."
        frame.attrs["notes"].append(f"Left out: {plural(unknown, 'op')} of unknown size or ring.{advice}")
    if uncounted := sorted({kind for rank in ranks for kind in rank.uncounted}):
        frame.attrs["notes"].append(f"Left out: what is exchanged inside {some(uncounted)}.")
    if absent := rings.world - len(ranks):
        frame.attrs["notes"].append(f"Left out: {plural(absent, 'rank')} with no program in the folder.")
    return frame


def _volume(one: CollectiveOp, size: int, peers: int) -> tuple[int, float]:
    """The full buffer, and what a rank sends of it under a ring algorithm."""
    if one.op in ("send", "recv"):
        return size // one.parts, size // one.parts * (one.op == "send")
    payload = size * peers if one.op == "all_gather" and one.type != "partial_allgather" else size
    return payload, payload * (peers - 1) / peers * (2 if one.op == "all_reduce" else 1)
