"""A reader's workbench: it loads headers, takes pieces, and collects faults and assumptions."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptlab.basics.progress import slow_loop
from ckptlab.basics.units import plural, some
from ckptlab.core.hints import Hints
from ckptlab.core.index import Assumption, CheckpointIndex, Fault, FileEntry, LostTensor, ModelFacts, Training, Unused
from ckptlab.core.regions import Ints
from ckptlab.core.shards import FlatPartition, Shard, ShardSpec
from ckptlab.core.table import UNNAMED, Role, TensorInfo
from ckptlab.core.table_builder import Holder, TableBuilder
from ckptlab.core.tied_copies import TiedCopies
from ckptlab.core.topology import Topology, unknown_coordinates
from ckptlab.errors import DamagedError, HintError, about, unless_unreadable
from ckptlab.formats.common import accounting
from ckptlab.sharding.plan import FrameworkState
from ckptlab.storage.containers import sniffing
from ckptlab.storage.containers.plain import nested
from ckptlab.storage.containers.torch_save import has_altered_pickle
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.fetching import HeaderFetcher
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.records import Record
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.tensors import StoredTensor

SIDE_FILES = ("config", "adapter_config", "trainer_state")  # JSON that any trainer may leave beside a checkpoint
LOST = -1  # the record of a partition whose file is lost


class CheckpointLocation(NamedTuple):
    """Where a checkpoint is."""

    folder: Folder  # of this step
    run: Folder  # holds its pointer and side files; may be `folder`
    file: File | None = None  # if the checkpoint is one file
    named: File | None = None  # the file that the user gave, if it was not a folder


class Format(NamedTuple):
    looks_for: str  # in words, for when nothing is found
    claims: Callable[[Folder], bool]  # whether a step's folder is of this format
    read: Callable[[IndexBuilder], CheckpointIndex]
    member: re.Pattern[str] | None = None  # the names of files that stand for their whole folder
    pointers: Mapping[str, Callable[[str], str]] = {}  # files that name the newest step; text to folder name
    claims_file: Callable[[File], bool] | None = None  # whether a lone file, in no common container, is of this format
    order: float = 0  # of the formats that claim a folder, the lowest reads it


def reader_in(module: str) -> Callable[[IndexBuilder], CheckpointIndex]:
    """Stand for the function `read` of a module, and import it when it is called, as few formats are read at once."""

    def read(builder: IndexBuilder) -> CheckpointIndex:
        return importlib.import_module(module).read(builder)

    read.__module__ = module  # which a report of a reader's bug names
    return read


class Partitioned(NamedTuple):
    """One flat buffer for each of several ranks."""

    dtype: str
    holders: int  # the table's number for the first


class IndexBuilder:
    def __init__(self, place: CheckpointLocation, hints: Hints) -> None:
        self.folder, self.run, self.file, self.named = place
        self.hints = hints
        self.table = TableBuilder()
        self.cuts: dict[str, ShardSpec] = {}
        self.shards: dict[str, list[Shard]] = {}
        self.summed: frozenset[str] = frozenset()
        self.faults: list[Fault] = []
        self.no_rescue: str | None = None
        self.losses: list[LostTensor] = []
        self._tied_copies: list[TiedCopies] = []
        self._assumptions: dict[Assumption, None] = {}
        self._records: dict[Record, int] = {}
        self._loaded: dict[File, Iterable[tuple[str, StoredTensor]]] = {}
        self._skipped: dict[File, str] = {}
        self._fetcher = HeaderFetcher(self.folder)
        listed = [self.file] if self.file else [*self.folder.files.values(), *self.run.files.values()]
        self._files: dict[File, tuple[str, int | None]] = dict.fromkeys(listed, ("other", None))

    def __str__(self) -> str:
        return str(self.file or self.folder)

    def assume(
        self,
        text: str,
        *,
        optimizer_only: bool = False,
        hint: str | None = None,
        warning: str | None = None,
        is_usual: bool = False,
    ) -> None:
        self._assumptions.setdefault(Assumption(text, optimizer_only, hint, warning, is_usual))

    def tie_copy(self, alias: str, owner: str, pairs: Sequence[tuple[StoredTensor, StoredTensor]]) -> None:
        """Tie a weight that begins as its owner does. A job will compare these pairs of their chunks in full."""
        self.table.tie(alias, owner)
        self._tied_copies.append(TiedCopies(alias, owner, pairs))

    def skip(self, file: File, reason: str) -> None:
        """Say why a file of tensors is not read. Passing over one without a reason is an assumption."""
        self._skipped[file] = reason

    def fault(
        self, code: str, message: str, file: object = None, rank: int | None = None, name: str | None = None
    ) -> None:
        self.faults.append(Fault(code, message, None if file is None else str(file), rank, name))

    def missing(self, name: str, rank: int | None = None) -> None:
        advice = "Restore it, list every node's folder if the ranks saved to local disks, or use an earlier save."
        self.fault("missing-file", f"{self.folder}/{name} is missing. {advice}", f"{self.folder}/{name}", rank)

    def note(self, file: File, role: str, rank: int | None = None) -> None:
        self._files[file] = role, rank

    def rank_of(self, file: File) -> int | None:
        return self._files[file][1]

    def listed(self, path: str | None) -> File | None:
        return next((file for file in self._files if str(file) == path), None)

    def note_altered_pickles(self) -> None:
        """A changed byte can stop a reader far from the file that has it."""
        for file, (role, rank) in self._files.items():
            with unless_unreadable():
                if role != "other" and has_altered_pickle(file):
                    message = f"{file} has changed since it was saved: its data.pkl fails its CRC. Copy it again."
                    self.fault("bad-checksum", message, file, rank)

    def load(self, file: File, role: str, rank: int | None = None, parse: Callable[[File], Any] | None = None) -> Any:
        """The object in `file`; or None and a fault, if it is damaged."""
        self.note(file, role, rank)
        self._fetcher.before(file)
        try:
            with about(file):
                saved = (parse or sniffing.load)(file)
        except DamagedError as error:
            self.fault("damaged-file", str(error), file, rank)
            return None
        self._loaded[file] = accounting.named_tensors(saved)
        return saved

    def load_all(
        self, files: Sequence[tuple[File, int | None]], role: str, parse: Callable[[File], Any] | None = None
    ) -> list[Any]:
        """`load` for each (file, rank). Shows progress if it takes long."""
        return [self.load(file, role, rank, parse) for file, rank in slow_loop(files, f"Reading {role} headers")]

    def side_files(self, stems: Iterable[str] = SIDE_FILES) -> dict[str, Any]:
        """The JSON files of these stems beside the checkpoint, by stem."""
        found = ((stem, self.folder.files.get(f"{stem}.json") or self.run.files.get(f"{stem}.json")) for stem in stems)
        return {stem: self.load(file, "metadata", parse=File.json) or {} for stem, file in found if file}

    def record(self, record: Record) -> int:
        return self._records.setdefault(record, len(self._records))

    def place(
        self,
        name: str,
        state: str,
        tensor: StoredTensor,
        shard: Shard | None = None,
        *,
        rank: int = 0,
        role: int = Role.PRIMARY,
    ) -> None:
        """`tensor` is this shard of `name`; by default, all of it."""
        if shard is None:
            box = (0,) * len(tensor.shape), tensor.shape, tensor.strides, role, rank
            info = TensorInfo(name, state, tensor.shape, tensor.dtype, itemsize(tensor.dtype))
            self.table.add_boxes(info, [(*box, self.record(tensor.record), tensor.offset)])
            return
        if tensor.shape != shard.shape:
            message = f"{tensor.record.file} holds {name!r} with shape {tensor.shape}, not {shard.shape}."
            self.fault("foreign-file", f"{message} It may belong to another save.", tensor.record.file, rank, name)
            return
        info = TensorInfo(name, state, shard.whole, tensor.dtype, itemsize(tensor.dtype))
        record = self.record(tensor.record)
        self.table.add(info, shard, rank=rank, role=role, record=record, origin=tensor.offset, strides=tensor.strides)

    def place_all(self, state: str, tensors: Mapping[str, StoredTensor]) -> None:
        """`place` each of these whole tensors, as rank 0's."""
        stored = tensors.values()
        infos = [TensorInfo(name, state, one.shape, one.dtype, itemsize(one.dtype)) for name, one in tensors.items()]
        records = [self.record(one.record) for one in stored]
        self.table.add_entire(infos, [one.strides for one in stored], records, [one.offset for one in stored])

    def partitioned(self, buffers: Sequence[StoredTensor | None], ranks: Sequence[int]) -> Partitioned:
        """For `place_flat`. The buffers must be dense and of one dtype, and one at least must be there."""
        dtype = next(buffer.dtype for buffer in buffers if buffer)
        for buffer in buffers:
            if buffer and not (buffer.dtype == dtype and buffer.is_dense):
                cause = f"{buffer.record.file} differs in dtype from the other ranks"
                raise DamagedError(f"{cause}. Is it of this save?", buffer.record.file)
        holders = [
            Holder(rank, self.record(buffer.record), buffer.offset) if buffer else Holder(rank, LOST)
            for buffer, rank in zip(buffers, ranks, strict=True)
        ]
        return Partitioned(dtype, self.table.holders(holders))

    def place_flat(
        self,
        name: str,
        state: str,
        shard: Shard,
        spread: FlatPartition,
        buffers: Partitioned,
        role: int = Role.PRIMARY,
    ) -> None:
        """The row-major elements of `shard` lie in `buffers`, as `spread` says."""
        info = TensorInfo(name, state, shard.whole, buffers.dtype, itemsize(buffers.dtype))
        self.table.add_partitioned(info, shard, spread, buffers.holders, role)

    def place_unnamed(self, path: str, value: Any, rank: int = 0) -> None:
        """List the tensors under `value`, scalars aside, under their keys: nothing ties them to a parameter."""
        for keys, tensor in nested(value, (path,)):
            if isinstance(tensor, StoredTensor) and tensor.shape:
                self.place(".".join(map(str, keys)), UNNAMED, tensor, rank=rank)

    def finish(
        self,
        format: str,
        *,
        topology: Topology | None = None,
        coordinates: Ints | None = None,
        step: int | None = None,
        metadata: dict[str, Any] | None = None,
        model: ModelFacts | None = None,
        training: Training | None = None,
        framework_state: FrameworkState | None = None,
    ) -> CheckpointIndex:
        """`coordinates` has a row per rank; by default the ranks are those that were met, in unknown places."""
        self._tie_by_hint()
        unused = [*self._unused_files(), *self._unused_tensors()]
        table, folders = self.table.build(), [] if self.file else [self.folder, self.run]
        table = table.held_by(table.holders.record != LOST)
        ranks = table.holders.rank[table.bytes_by_holder() > 0]
        world = 1 + max([int(ranks.max(initial=0)), *(rank or 0 for _, rank in self._files.values())])
        has_config = "model_type" in fields((metadata or {}).get("config"))
        return CheckpointIndex(
            format=format,
            path=str(self),
            table=table,
            records=list(self._records),
            files=[FileEntry(file, self._label(file), *facts) for file, facts in self._files.items()],
            protected=Protected(
                tuple(path for folder in folders for path in folder.addresses),
                tuple(file.address for file in self._files),
            ),
            topology=topology or Topology(),
            coordinates=unknown_coordinates(world) if coordinates is None else coordinates,
            step=step,
            metadata=metadata or {},
            model=model or ModelFacts(),
            cuts=self.cuts,
            shards=self.shards,
            training=training or Training(),
            assumptions=list(self._assumptions),
            faults=self.faults,
            # A lone file's folder may be anything, unless a model's config lies there.
            folders=[*dict.fromkeys(folders)] or [self.folder] * has_config,
            unused=unused,
            losses=self.losses,
            tied_copies=self._tied_copies,
            summed=self.summed,
            no_rescue=self.no_rescue,
            hints=self.hints,
            framework_state=framework_state,
        )

    def _unused_files(self) -> list[Unused]:
        """List the files of tensors that were not read. Beside a file that the user named, none is looked for."""
        read = [file for file, (role, _) in self._files.items() if role != "other"]
        used = {file.inode or file for file in (*read, *{record.file for record in self._records})}
        around = [] if self.file and self.named else [*self.folder.files.values(), *accounting.files_below(self.folder)]
        files = [file for file in dict.fromkeys([*self._files, *around]) if (file.inode or file) not in used]
        is_training_save = not (self.file or any(accounting.EXPORT.fullmatch(file.name) for file in read))
        unused, unexplained = [], []
        for file in filter(accounting.may_hold_weights, files):
            self._files.setdefault(file, ("other", None))
            label, reason = self._label(file), self._skipped.get(file)
            if is_training_save and accounting.EXPORT.fullmatch(label):
                reason = reason or "it is named as the model that a trainer exports beside its step"
            unused.append(Unused(file, f"{label} is not read{f': {reason}' if reason else ''}."))
            unexplained += [label] * (reason is None)
        if unexplained:
            self.assume(
                f"{plural(len(unexplained), 'file')} of tensors ({some(unexplained, 4)}) beside those that were read "
                f"{'is' if len(unexplained) == 1 else 'are'} taken to be no part of this checkpoint. "
                "To read such a file, open it by its own path."
            )
        return unused

    def _unused_tensors(self) -> Iterator[Unused]:
        for file, loaded in self._loaded.items():
            if names := accounting.unused_names(loaded, self._records):
                text = f"Of {self._label(file)}, {plural(len(names), 'tensor')} ({some(names)}) went unused."
                yield Unused(file, text, tuple(names))

    def _tie_by_hint(self) -> None:
        for alias, owner in (self.hints.ties or {}).items():
            if not self.table.holds(owner) and not self.faults:
                cause = f"The hint 'ties' names {owner!r}, which {self} does not hold"
                raise HintError(f"{cause}. Check its spelling.", self, "ties")
            self.table.tie(alias, owner)

    def _label(self, file: File) -> str:
        return self.run.relative(file) or self.folder.relative(file) or file.name
