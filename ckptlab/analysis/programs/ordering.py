"""Whether one rank waits where it must.

Compute and each ring have a stream of their own. So a buffer may be sent only after a sync of the compute stream, and
used only after a sync of its ring that names it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ckptlab.analysis.programs import collectives as comm
from ckptlab.analysis.programs.collectives import CollectiveOp, names_in
from ckptlab.basics.findings import Finding
from ckptlab.storage.containers.paddle_program import Op, Program, ProgramBlock

SYNC_COMPUTE, SYNC_RING = "c_sync_calc_stream", "c_sync_comm_stream"


def ordering_faults(
    program: Program, live: Sequence[int], collectives: Sequence[CollectiveOp], own: Collection[str]
) -> list[Finding]:
    """The first fault of each variable. `own` has the parameters that the rank updates."""
    faults: dict[str | None, Finding] = {}
    for index in live:
        for fault in _Walk(program.blocks[index], [one for one in collectives if one.block == index], own).faults():
            faults.setdefault(fault.name, fault)
    return list(faults.values())


def _is_watched(one: CollectiveOp) -> bool:
    """Say whether a collective must be waited for. A root only reads the weight that it broadcasts."""
    return one.overlaps and (one.what == comm.GRADIENTS or (one.op == "broadcast" and comm.RECEIVED in one.variable))


class _Walk:
    def __init__(self, block: ProgramBlock, collectives: Sequence[CollectiveOp], own: Collection[str]) -> None:
        self._block, self._own, self._position = block, own, 0
        self._collectives = {one.position: one for one in collectives}
        watched = [one for one in collectives if _is_watched(one)]
        self._last_gradient = max((one.position for one in watched if one.what == comm.GRADIENTS), default=-1)
        self._awaits_replicas = {name for one in watched if one.axis == comm.DP for name in one.names}
        self._made: set[str] = set()
        self._computing: set[str] = set()  # written since the compute stream's last sync
        self._travelling: dict[str, CollectiveOp] = {}
        self._sent: dict[str, CollectiveOp] = {}

    def faults(self) -> Iterator[Finding]:
        for position, op in enumerate(self._block.ops):
            self._position, collective = position, self._collectives.get(position)
            if op.type == SYNC_COMPUTE:
                self._computing.clear()
            elif op.type == SYNC_RING:
                self._arrive(op)
            elif collective and _is_watched(collective):
                yield from self._send(collective)
            elif collective and collective.what == comm.SCALARS and position < self._last_gradient:
                yield self._fault("early-scalar", collective.variable, "is reduced before the last gradient is")
            elif collective:
                self._sent |= dict.fromkeys(collective.names, collective)
            else:
                yield from self._compute(op)
        for name, one in self._travelling.items():
            self._position = one.position
            yield self._fault("no-comm-sync", name, f"is sent, and no {SYNC_RING} on ring {one.ring} ever names it")

    def _fault(self, code: str, name: str, text: str) -> Finding:
        place = f"op {self._position} ({self._block.ops[self._position].type}) of block {self._block.index}"
        return Finding("error", code, f"At {place}, {name} {text}.", name)

    def _arrive(self, op: Op) -> None:
        for name in names_in(op.inputs):
            one = self._travelling.get(name)
            if one and one.ring == op.attrs.get("ring_id"):
                for member in one.names if name == one.variable else (name,):
                    self._travelling.pop(member, None)
                self._travelling.pop(one.variable, None)

    def _send(self, one: CollectiveOp) -> Iterator[Finding]:
        for name in dict.fromkeys((one.variable, *one.names)):
            earlier = self._sent.get(name)
            if earlier and earlier.ring == one.ring:
                yield self._fault("sent-twice", name, f"is sent again, after op {earlier.position}")
            elif name in self._travelling:
                yield self._unawaited(name)
            elif name in self._computing:
                yield self._fault("no-calc-sync", name, f"is sent with no {SYNC_COMPUTE} since it was written")
            elif one.what == comm.GRADIENTS and self._block.index == 0 and name not in self._made:
                yield self._fault("not-computed", name, "is sent before any op has written it")
            elif one.axis == comm.SHARDING and one.op == "all_reduce":
                yield self._fault("wrong-op", name, "is all-reduced among shards, and should be reduced to its owner")
            self._sent[name] = self._travelling[name] = one
            if one.axis == comm.DP:
                self._awaits_replicas.discard(name)

    def _unawaited(self, name: str) -> Finding:
        one = self._travelling[name]
        text = f"is used with no {SYNC_RING} on ring {one.ring} since its {one.op} at op {one.position}"
        return self._fault("no-comm-sync", name, text)

    def _compute(self, op: Op) -> Iterator[Finding]:
        for name in names_in(op.inputs):
            sent = self._sent.get(name)
            if name in self._travelling:
                yield self._unawaited(name)
            elif not sent and comm.RECEIVED in name and comm.GRADIENT not in name and self._block.index == 0:
                yield self._fault("not-broadcast", name, "is read, and no broadcast has filled it")
            elif sent and sent.overlaps and sent.op == "reduce" and comm.parameter_of(name) not in self._own:
                yield self._fault("not-owner", name, "is read, though only its owner has the sum")
            elif sent and name in self._awaits_replicas and op.type != comm.FUSION:
                yield self._fault("early-read", name, "is read before the replicas have summed it")
        for name in names_in(op.outputs):
            if comm.RECEIVED in name and name in self._sent:
                yield self._fault(
                    "overwritten", name, f"is written after its broadcast, op {self._sent[name].position}"
                )
            self._made.add(name)
            self._computing.add(name)
