"""What we need of each rank's program. Only one whole program is in memory at a time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ckptlab.analysis.programs import collectives as comm
from ckptlab.analysis.programs.collectives import CollectiveOp, SentTensor
from ckptlab.analysis.programs.ordering import ordering_faults
from ckptlab.basics.findings import Finding
from ckptlab.formats.programs import read_program
from ckptlab.storage.containers.paddle_program import Program
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.files import File

SILENT = ("c_sync_comm_stream", "c_identity", "c_split", "c_wait_comm", "c_wait_compute")  # a ring, and no traffic


@dataclass(frozen=True)
class RankProgram:
    rank: int
    file: str
    collectives: tuple[CollectiveOp, ...]
    live_blocks: frozenset[int]  # gradient merge leaves a block behind that nothing runs
    owned: tuple[SentTensor, ...]  # the parameters that its optimizer writes, and their 16-bit casts
    merges_gradients: bool
    tp: int | None  # where an op records it
    uncounted: frozenset[str]  # types of ops that communicate inside their kernels
    faults: tuple[Finding, ...]

    @property
    def live(self) -> list[CollectiveOp]:
        return [one for one in self.collectives if one.block in self.live_blocks]

    def place_on(self, axis: str) -> int | None:
        """Return this rank's index on a ring: the root of most of what it owns, as one root may be the very fault."""
        own = {tensor.name for tensor in self.owned}
        rooted = (one for one in self.live if one.axis == axis and one.root is not None)
        votes = Counter(one.root for one in rooted if comm.parameter_of(one.names[0]) in own)
        return votes.most_common(1)[0][0] if votes else None


def read_rank(rank: int, file: File) -> RankProgram:
    program = read_program(file)
    with parsing(file, "a whole Paddle program"):
        collectives, live = tuple(comm.collectives(program)), _live_blocks(program)
        ops = [op for index in live for op in program.blocks[index].ops]
        updated = {name for op in ops if "ParamOut" in op.outputs for name in op.inputs.get("Param", ())}
        owned = [name for name in program.blocks[0].variables if "@" not in name and comm.parameter_of(name) in updated]
        ringed = [op for op in ops if "ring_id" in op.attrs]
        faults = ordering_faults(program, live, collectives, updated)
        return RankProgram(
            rank,
            str(file),
            collectives,
            frozenset(live),
            tuple(comm.tensor(program, name, 0) for name in owned),
            merges_gradients="gradient_merge_cond" in program.blocks[0].variables,
            tp=next((n for op in ringed if op.attrs["ring_id"] == 0 and (n := op.attrs.get("nranks", 0)) > 1), None),
            uncounted=frozenset(op.type for op in ringed if op.attrs["ring_id"] >= 0) - {*comm.OP_OF_TYPE, *SILENT},
            faults=tuple(fault._replace(rank=rank, file=str(file)) for fault in faults),
        )


def _live_blocks(program: Program) -> list[int]:
    """List the blocks that run. A file that is cut between two blocks still parses, and shows only here."""
    live = [0]
    for index in live:
        for called in (op.attrs["sub_block"] for op in program.blocks[index].ops if "sub_block" in op.attrs):
            if not 0 <= called < len(program.blocks):
                raise ValueError(f"it ends before block {called}")
            if called not in live:
                live.append(called)
    return live
