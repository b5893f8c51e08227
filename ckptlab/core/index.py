"""The index of a checkpoint, which is all that a reader finds. Every floor above works from it alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptlab.basics.units import plural
from ckptlab.core.hints import Hints
from ckptlab.core.overlap import coverage_fault, whole_tensors
from ckptlab.core.regions import Ints
from ckptlab.core.shards import Shard, ShardSpec
from ckptlab.core.table import Table, stage_of_tensors
from ckptlab.core.tied_copies import TiedCopies
from ckptlab.core.topology import Topology
from ckptlab.errors import DamagedError
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.records import Record
from ckptlab.storage.remote.store import Store
from ckptlab.storage.sinks.protected import Protected


class Fault(NamedTuple):
    """Damage that a reader met, and read on past."""

    code: str
    message: str  # names the file, the cause and what to do
    file: str | None = None
    rank: int | None = None
    name: str | None = None


class Pointer(NamedTuple):
    """A file such as `latest`, by which the step was found."""

    file: str
    stale: bool = False  # the step's folder has been renamed since


class FaultsError(DamagedError):
    """Says the first fault, and holds them all."""

    def __init__(self, faults: Sequence[Fault], pointer: Pointer | None = None) -> None:
        more = f" ({plural(len(faults) - 1, 'more fault')} found.)" * (len(faults) > 1)
        super().__init__(faults[0].message + more, faults[0].file)
        self.faults, self.pointer = faults, pointer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.faults, self.pointer)


class LostTensor(NamedTuple):
    """A tensor that damage has reached."""

    name: str
    state: str
    outcome: str = "gone"


class Assumption(NamedTuple):
    text: str  # ends with the hint that overrides it, if there is one
    optimizer_only: bool = False  # the weights do not rest on it
    hint: str | None = None  # that overrides it
    warning: str | None = None  # the code under which a check warns of it; otherwise it is only listed
    is_usual: bool = False  # it holds for most healthy runs, so a job lists it and does not warn


class FileEntry(NamedTuple):
    file: File
    label: str  # its path from the checkpoint's folder
    role: str  # "weights", "optimizer", "weights and optimizer", "metadata" or "other"
    rank: int | None


class Unused(NamedTuple):
    """Tensors that lie with a checkpoint, and are no part of its table."""

    file: File
    text: str
    names: tuple[str, ...] = ()  # empty if the whole file is unused


class Group(NamedTuple):
    """One of the optimizer's parameter groups."""

    names: tuple[str, ...]  # in the optimizer's order; empty if nothing names them
    settings: Mapping[str, Any]
    parameters: int | None = None  # its elements, where they are known and its names are not
    scalars: Mapping[str, Any] = {}  # its state that is not per element, such as Adam's `step`, as it was unpickled


@dataclass(frozen=True)
class Training:
    """How the run trained, as far as the files say."""

    framework: str | None = None  # whose way of dealing out tensors and of communicating applies
    version: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # that framework's saved settings
    dtype: str | None = None  # what the model computed in
    groups: Sequence[Group] = ()
    buffers: frozenset[str] = frozenset()
    pipeline_shared: frozenset[str] = frozenset()  # held by both the first and the last stage
    always_partitioned: bool = False  # DeepSpeed's BF16_Optimizer, which partitions even at stage 0


@dataclass(frozen=True)
class ModelFacts:
    """What the saved settings and the hints say of a model. A field is None where neither says."""

    hidden: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocab_size: int | None = None  # without padding
    vocab_multiple: int | None = None  # the vocabulary is padded to a multiple of this times tp
    qkv_layout: str | None = None
    gated: bool | None = None
    convention: str | None = None  # its name, where the tensors' names alone would suggest the wrong one


@dataclass(frozen=True, eq=False)
class CheckpointIndex:
    format: str
    path: str
    table: Table
    records: Sequence[Record]  # what the table's `record` column counts
    files: Sequence[FileEntry]
    protected: Protected
    topology: Topology
    coordinates: Ints  # a row per rank, a column per axis
    step: int | None
    metadata: dict[str, Any]
    model: ModelFacts
    cuts: Mapping[str, ShardSpec]  # of the names whose cut is recorded, proved, hinted or assumed
    shards: Mapping[str, Sequence[Shard]]  # by tensor rank, where the reader joined them: they may be unequal
    training: Training
    assumptions: Sequence[Assumption]
    faults: Sequence[Fault]
    hints: Hints
    framework_state: object  # what the reader keeps for its framework's writer
    _: KW_ONLY
    pointer: Pointer | None = None
    folders: Sequence[Folder] = ()  # where its tokenizer and the like may lie: the step's, and then the run's
    unused: Sequence[Unused] = ()
    losses: Sequence[LostTensor] = ()  # with those that the table cannot list, as only their names are known
    tied_copies: Sequence[TiedCopies] = ()  # the ties that rest on a probe
    summed: frozenset[str] = frozenset()  # each tensor rank holds an addend of these weights; the first is primary
    no_rescue: str | None = None  # why, given its faults, even the tensors that look whole cannot be trusted
    is_rescued: bool = False  # the table has only whole tensors, in spite of the faults
    found_whole: set[int] = field(default_factory=set, init=False, repr=False)  # the tensors whose cover is checked

    @property
    def sources(self) -> list[File]:
        """The files that a job rests on."""
        return [entry.file for entry in self.files if entry.role != "other"]

    @property
    def store(self) -> Store | None:
        return next((entry.file.store for entry in self.files), None)

    @cached_property
    def stages(self) -> dict[str, int]:
        """The pipeline stage that owns each name, where that is known."""
        stages = zip(self.table.tensors, stage_of_tensors(self.table, self.coordinates).tolist(), strict=True)
        return {info.name: stage for info, stage in stages if stage >= 0}

    def find_whole(self) -> None:
        """Check the cover of all tensors together, which is far quicker than one by one."""
        if len(self.found_whole) < len(self.table.tensors):
            self.found_whole.update(whole_tensors(self.table))

    def require_true_ties(self) -> None:
        """Raise if a weight that was taken for a second copy of another has values of its own."""
        for copies in self.tied_copies:
            copies.require_equal(self.path)

    def coverage_fault(self, tensor: int) -> tuple[str, str] | None:
        """Say how the pieces of a tensor fail to cover it exactly once, if they do."""
        fault = None if tensor in self.found_whole else coverage_fault(self.table, tensor)
        if fault is None:
            self.found_whole.add(tensor)
        return fault
