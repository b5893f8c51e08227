"""Whether the ranks of each ring make the same calls in the same order. If not, the job hangs or mixes up data."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ckptlab.analysis.programs import collectives as comm
from ckptlab.analysis.programs.collectives import CollectiveOp
from ckptlab.analysis.programs.ranks import RankProgram
from ckptlab.analysis.programs.rings import Rings
from ckptlab.basics.findings import Finding

COPY_NUMBER = re.compile(rf"{comm.RECEIVED}_[0-9]+")


class Call(NamedTuple):
    """What the ranks must agree on."""

    op: str
    names: tuple[str, ...]
    bytes: int | None
    root: int | None


Side = tuple[RankProgram, list[CollectiveOp]]


def _call(one: CollectiveOp) -> Call:
    named = one.axis in (comm.SHARDING, comm.DP) and one.what != comm.SCALARS  # others differ by rank, and may
    names = tuple(COPY_NUMBER.sub("", name) for name in one.names) if named else ()
    return Call("send" if one.op == "recv" else one.op, names, one.bytes(), one.root)


def disagreements(ranks: Sequence[RankProgram], rings: Rings) -> Iterator[Finding]:
    calls: dict[tuple[range, int], dict[int, list[CollectiveOp]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for one in rank.live:
            if members := rings.members(rank.rank, one.axis):
                calls[members, one.ring][rank.rank].append(one)
    programs = {rank.rank: rank for rank in ranks}
    for (members, ring), by_rank in calls.items():
        if all(one.op in ("send", "recv") for made in by_rank.values() for one in made):
            if all(member in programs for member in members):
                yield from _unpaired(ring, [(programs[rank], made) for rank, made in by_rank.items()])
        else:
            yield from _odd_ones(ring, [(programs[rank], by_rank[rank]) for rank in members if rank in programs])


def _odd_ones(ring: int, sides: Sequence[Side]) -> Iterator[Finding]:
    """Find the ranks whose calls differ from the majority's. In a tie, a rank with no fault of its own is right."""
    sides = sorted(sides, key=lambda side: bool(side[0].faults))
    sequences = [tuple(map(_call, made)) for _, made in sides]
    usual = Counter(sequences).most_common(1)[0][0]
    for side, sequence in zip(sides, sequences, strict=True):
        if sequence != usual:
            yield from _first_difference(ring, side, sides[sequences.index(usual)])


def _unpaired(ring: int, sides: Sequence[Side]) -> Iterator[Finding]:
    """Find a send that has no receive of its size."""
    ends = []
    for op in ("send", "recv"):
        found = [(rank, one) for rank, made in sides for one in made if one.op == op]
        ends.append((found[0][0], [one for _, one in found]) if found else None)
    sender, receiver = ends
    if sender and receiver:
        yield from _first_difference(ring, receiver, sender)
        return
    rank, (one, *_) = sides[0]
    message = f"On ring {ring}, rank {rank.rank} has {_words(one)}, and no other stage has its counterpart."
    yield Finding("error", "ranks-disagree", message, one.variable, rank.rank, rank.file)


def _first_difference(ring: int, odd: Side, usual: Side) -> Iterator[Finding]:
    (rank, made), (peer, expected) = odd, usual
    for ours, theirs in zip_longest(made, expected):
        if not (ours and theirs and _matches(ours, theirs)):
            message = (
                f"On ring {ring}, rank {rank.rank} has {_words(ours)} where rank {peer.rank} has {_words(theirs)}."
            )
            yield Finding("error", "ranks-disagree", message, (ours or theirs).variable, rank.rank, rank.file)
            return


def _matches(ours: CollectiveOp, theirs: CollectiveOp) -> bool:
    """Say whether two calls agree. A size that only one side knows is no difference."""
    one, other = _call(ours), _call(theirs)
    return one == (other._replace(bytes=one.bytes) if None in (one.bytes, other.bytes) else other)


def _words(one: CollectiveOp | None) -> str:
    if one is None:
        return "no more calls"
    size = "" if one.bytes() is None else f", {one.bytes():,} bytes"
    root = "" if one.root is None else f", root {one.root}"
    return f"{one.op} of {one.variable} (op {one.position}{size}{root})"
