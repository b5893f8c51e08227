"""The distributed optimizer's flat buffers. They have no names, so each place is proved by the master that is there.

A buffer holds a rank's parameters last to first. Each starts at a multiple of 64 elements from its bucket's start.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptlab.basics.units import some
from ckptlab.core.shards import Shard
from ckptlab.core.table import MASTER, REMAINDER, Role, TensorInfo
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.models.experts import expert_number
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize
from ckptlab.storage.probes import PROBE_ELEMENTS, is_rounding, probe, rounded, was_fp8
from ckptlab.storage.tensors import StoredTensor

ALIGNMENT = 64  # elements
MASTER_KEYS = ("param", "fp32_param")


class LocalParameter(NamedTuple):
    """A parameter as one rank has it."""

    name: str
    shard: Shard
    weight: StoredTensor  # begins as the shard does


class Stretch(NamedTuple):
    """The part of a buffer that one rank saved."""

    start: int  # in its buffer
    tensor: StoredTensor
    rank: int


Buffer = dict[str, list[Stretch]]  # by state; the stretches are in order and leave no gap
Found = tuple[LocalParameter, Buffer, int]  # with its start in the buffer
Ranks = Sequence[tuple[Sequence[LocalParameter], Sequence[Buffer]]]


class Roles:
    """Gives a role to each holder of a shard. The first has the primary, and the others replicas."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str, Shard]] = set()

    def take(self, name: str, state: str, shard: Shard) -> Role:
        role = Role.REPLICA if (name, state, shard) in self._seen else Role.PRIMARY
        self._seen.add((name, state, shard))
        return role


def state_name(key: str) -> str:
    return MASTER if key in MASTER_KEYS else key


def gathered_buffers(saved: Any, rank: int) -> list[Buffer]:
    """Return the buffers that one rank gathered, which it saved as {buffer: {dtypes: {state: tensor}}}, or a list."""
    optimizers = saved if isinstance(saved, list) else [saved]
    buffers = (fields(buffer) for one in optimizers for key, buffer in fields(one).items() if isinstance(key, int))
    return [
        {state_name(key): [Stretch(0, v, rank)] for key, v in fields(states).items() if isinstance(v, StoredTensor)}
        for buffer in buffers
        for states in buffer.values()
    ]


def place_buffers(builder: IndexBuilder, ranks: Ranks, experts_apart: bool) -> set[str] | None:
    """Place each rank's buffers, given what it holds in their likeliest order, and return the names placed.

    Unless every element is accounted for, nothing is placed and the answer is None. Experts that are spread over
    ranks lie apart, in buffers of their own.
    """
    masters = [buffer[MASTER][0].tensor for _, buffers in ranks for buffer in buffers if buffer.get(MASTER)]
    found = _by_order(builder, ranks, experts_apart) if are_remainders(masters) else _by_value(builder, ranks)
    roles = Roles()
    for one, buffer, start in found or ():
        for state, stretches in buffer.items():
            _place(builder, one, state, stretches, start, roles.take(one.name, state, one.shard))
    return {one.name for one, _, _ in found or ()} or None


def are_remainders(masters: Sequence[StoredTensor]) -> bool:
    """Tell whether these are the precision-aware optimizer's 16-bit integers. Gathering widens them to floats."""
    if not masters or masters[0].dtype != "float32":
        return {master.dtype for master in masters} == {"int16"}
    sizes = np.abs(probe(max(masters, key=lambda master: master.numel)))
    return bool((sizes == sizes.round()).all() and 2**8 < sizes.max(initial=0) <= 2**15)


def assume_remainder_order(builder: IndexBuilder) -> None:
    builder.assume(
        "The masters are saved as remainders, which cannot be matched with their weights by value. They and the "
        "moments are taken in Megatron's order, which their sizes fit. The state 'weight' does not rest on this."
    )


def _by_order(builder: IndexBuilder, ranks: Ranks, experts_apart: bool) -> list[Found] | None:
    found: list[Found] = []
    for held, buffers in ranks:
        every = [one for one in held if one.weight.dtype == "bfloat16"]
        dense, experts = ([one for one in every if (expert_number(one.name) is None) == kind] for kind in (True, False))
        renamed = [{REMAINDER if state == MASTER else state: v for state, v in buffer.items()} for buffer in buffers]
        orders = (dense + experts, dense, experts) if experts_apart else (every,)
        fits = (_in_turn(order, renamed) for order in orders)
        if (places := next(filter(None, fits), None)) is None:
            return None
        found += places
    assume_remainder_order(builder)
    return found


def _in_turn(order: Sequence[LocalParameter], buffers: Sequence[Buffer]) -> list[Found] | None:
    """Lay the parameters into the buffers one after another. Return None unless they fill each exactly."""
    found, left = list[Found](), list(order)[::-1]
    for buffer in buffers:
        if len(lengths := {last.start + last.tensor.numel for *_, last in buffer.values()}) != 1:
            return None
        length, start, end = lengths.pop(), 0, 0
        while left and start < length:
            found.append((one := left.pop(), buffer, start))
            end = start + one.shard.numel
            start = end + -end % ALIGNMENT
        if length not in (start, end):
            return None
    return None if left else found


def _by_value(builder: IndexBuilder, ranks: Ranks) -> list[Found] | None:
    found: list[Found] = []
    doubtful: list[str] = []
    head_of = cache(probe)
    likeness_of = cache(lambda weight: _likeness(head_of(weight)))
    for held, buffers in ranks:
        floats = (one for one in held if one.weight.dtype in TRAINING_FLOATS and one.shard.numel)
        free = {one: head_of(one.weight).tobytes() for one in floats}
        alike = Counter(likeness_of(one.weight) for one in free)
        for buffer in buffers:
            if (places := _walk(buffer, free)) is None:
                return None
            found += places
            doubtful += [one.name for one, _, _ in places if alike[likeness_of(one.weight)] > 1]
    if doubtful:
        builder.assume(
            f"Some weights begin alike ({some(doubtful, 2)}), so their unnamed masters are taken in Megatron's order."
        )
    return found


def _walk(buffer: Buffer, free: dict[LocalParameter, bytes]) -> list[Found] | None:
    """Match the masters along a buffer to weights, which are taken out of `free`. Return None if one has no match."""
    masters, lengths = buffer.get(MASTER), {last.start + last.tensor.numel for *_, last in buffer.values()}
    if not masters or len(lengths) > 1 or masters[0].tensor.dtype not in TRAINING_FLOATS:
        return None
    length, found = lengths.pop(), list[Found]()
    bucket = end = 0
    while end < length:
        aligned = end + (bucket - end) % ALIGNMENT
        # Gathering drops the padding between buckets, so the next one may start at once.
        matches = ((start, _match(masters, start, length, free)) for start in dict.fromkeys((aligned, end)))
        start, one = next(((start, one) for start, one in matches if one), (aligned, None))
        if one is None:
            return found if aligned == length else None
        bucket, end = bucket if start == aligned else start, start + one.shard.numel
        found.append((one, buffer, start))
        del free[one]
    return found


def _match(
    masters: Sequence[Stretch], start: int, length: int, free: Mapping[LocalParameter, bytes]
) -> LocalParameter | None:
    if start >= length:
        return None
    parts = _overlaps(masters, start, start + PROBE_ELEMENTS)
    head = np.concatenate([probe(part.tensor.part(low - part.start, (high - low,))) for part, low, high in parts])
    as_weight = cache(lambda dtype: rounded(head, dtype).tobytes())
    fitting = (one for one in free if start + one.shard.numel <= length)
    return next((one for one in fitting if as_weight(one.weight.dtype).startswith(free[one])), None) or next(
        (one for one in free if start + one.shard.numel <= length and _is_near(head, one, free[one])), None
    )


def _is_near(head: NDArray[Any], one: LocalParameter, probed: bytes) -> bool:
    theirs = np.frombuffer(probed, rounded(head[:0], one.weight.dtype).dtype)
    return len(head) >= len(theirs) and is_rounding(head[: len(theirs)], theirs, one.weight.dtype)


def _likeness(head: NDArray[Any]) -> bytes:
    """Return what is equal for weights that one master could round to. FP8 keeps little but the signs."""
    return (np.signbit(head) if was_fp8(head) else head).tobytes()


def _overlaps(stretches: Sequence[Stretch], start: int, stop: int) -> Iterator[tuple[Stretch, int, int]]:
    at = bisect_right(stretches, start, key=lambda stretch: stretch.start) - 1
    while at < len(stretches) and (stretch := stretches[at]).start < stop:
        yield stretch, max(start, stretch.start), min(stop, stretch.start + stretch.tensor.numel)
        at += 1


def _place(
    builder: IndexBuilder, one: LocalParameter, state: str, stretches: Sequence[Stretch], start: int, role: Role
) -> None:
    for stretch, low, high in _overlaps(stretches, start, start + one.shard.numel):
        part = stretch.tensor.part(low - stretch.start, (high - low,))
        place_range(builder, one.name, state, part, one.shard, low - start, rank=stretch.rank, role=role)


def place_range(
    builder: IndexBuilder, name: str, state: str, flat: StoredTensor, shard: Shard, start: int, *, rank: int, role: int
) -> None:
    """Place the dense tensor `flat` as the row-major elements of `shard` from `start` on."""
    info = TensorInfo(name, state, shard.whole, flat.dtype, itemsize(flat.dtype))
    record, span = builder.record(flat.record), (start, start + flat.numel)
    builder.table.add(info, shard, rank=rank, role=role, span=span, record=record, origin=flat.offset - start)
