"""The ops of a program that move data between ranks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptlab.storage.containers.paddle_program import Op, Program, ProgramBlock
from ckptlab.storage.dtypes import DTYPES

TP, SHARDING, DP, GLOBAL, PP = AXIS_OF_RING = ("tp", "sharding", "dp", "global", "pp")
FIRST_PAIR_RING = 20  # from here, a ring joins two stages
OPTIMIZE = 2 | 16  # bits of `op_role`: the update, and the learning rate's schedule
REDUCTIONS = ("sum", "max", "min", "prod", "avg")
TYPES = {
    "broadcast": ("broadcast", "c_broadcast"),
    "reduce": ("reduce", *(f"c_reduce_{how}" for how in REDUCTIONS)),
    "all_reduce": ("all_reduce", "mp_allreduce_sum", *(f"c_allreduce_{how}" for how in REDUCTIONS)),
    "all_gather": ("all_gather", "c_allgather", "c_concat", "partial_allgather"),
    "reduce_scatter": ("reduce_scatter", "c_reducescatter"),
    "all_to_all": ("all_to_all", "alltoall"),
    "send": ("send_v2", "partial_send", "p_send"),
    "recv": ("recv_v2", "partial_recv", "p_recv"),
}
OP_OF_TYPE = {type_: op for op, types in TYPES.items() for type_ in types}
WEIGHTS, GRADIENTS, ACTIVATIONS, SCALARS = "weights", "gradients", "activations", "scalars"
RECEIVED, GRADIENT, FUSION = "@BroadCast", "@GRAD", "coalesce_tensor"
WORKING_COPY = re.compile(r"(\.cast_[bf]p?16(_[0-9]+)?)?(@.*)?$")


class SentTensor(NamedTuple):
    name: str
    dtype: str | None
    shape: tuple[int, ...]

    def bytes(self, batch: int | None = None) -> int | None:
        """`batch` stands for a first dimension of -1."""
        shape = (batch, *self.shape[1:]) if batch and self.shape[:1] == (-1,) else self.shape
        if self.dtype not in DTYPES or any(size < 0 for size in shape):
            return None
        return math.prod(shape) * DTYPES[self.dtype].size


class CollectiveOp(NamedTuple):
    block: int
    position: int
    type: str
    op: str
    variable: str
    tensors: tuple[SentTensor, ...]  # the variable itself, or the members of a fused buffer
    ring: int
    root: int | None  # counted within the ring
    what: str
    in_update: bool
    overlaps: bool  # runs on its ring's stream, beside the computation
    parts: int  # a partial send moves one of this many

    @property
    def axis(self) -> str:
        if self.op in ("send", "recv") or self.ring >= FIRST_PAIR_RING:
            return PP
        return AXIS_OF_RING[self.ring] if 0 <= self.ring < len(AXIS_OF_RING) else f"ring {self.ring}"

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in self.tensors]

    def bytes(self, batch: int | None = None) -> int | None:
        sizes = [tensor.bytes(batch) for tensor in self.tensors]
        return None if None in sizes else sum(filter(None, sizes))


def parameter_of(name: str) -> str:
    """The parameter behind a gradient, a cast or a received copy."""
    return WORKING_COPY.sub("", name, count=1)


def names_in(slots: Mapping[str, tuple[str, ...]]) -> list[str]:
    return [name for names in slots.values() for name in names]


def tensor(program: Program, name: str, block: int) -> SentTensor:
    variable = program.variable(name, block)
    if variable is None:
        raise ValueError(f"block {block} uses {name}, which it does not declare")
    return SentTensor(name, variable.dtype, variable.shape)


def collectives(program: Program) -> Iterator[CollectiveOp]:
    for block in program.blocks:
        fused = {op.outputs["FusedOutput"][0]: op.inputs["Input"] for op in block.ops if op.type == FUSION}
        for position, op in enumerate(block.ops):
            # 3.x's plain names are also those of local ops, which have no ring.
            if op.type in OP_OF_TYPE and "ring_id" in op.attrs:
                yield _collective(program, block, position, fused)


def _collective(
    program: Program, block: ProgramBlock, position: int, fused: Mapping[str, tuple[str, ...]]
) -> CollectiveOp:
    op = block.ops[position]
    name, ring = (names_in(op.inputs) or names_in(op.outputs))[0], int(op.attrs["ring_id"])
    tensors = tuple(tensor(program, member, block.index) for member in fused.get(name, (name,)))
    in_update = bool(op.attrs.get("op_role", 0) & OPTIMIZE)
    kind, root = OP_OF_TYPE[op.type], op.attrs.get("root", op.attrs.get("root_id"))
    # 3.x does not record the stream. Its optimizer overlaps just what 2.x's did.
    overlaps = not op.attrs.get("use_calc_stream", in_update)
    what = _what(op, tensors[0].name, in_update)
    parts = max(int(op.attrs.get("num", 1)), 1)
    root = None if root is None else int(root)
    return CollectiveOp(
        block.index, position, op.type, kind, name, tensors, ring, root, what, in_update, overlaps, parts
    )


def _what(op: Op, name: str, in_update: bool) -> str:
    if OP_OF_TYPE[op.type] == "broadcast":
        return WEIGHTS
    shares_data = op.attrs["ring_id"] in map(AXIS_OF_RING.index, (SHARDING, DP))
    if GRADIENT in name and (shares_data or in_update):
        return GRADIENTS
    return SCALARS if shares_data or in_update else ACTIVATIONS
