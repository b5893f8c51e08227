"""What a DCP source keeps when it is written again: its keys, its folders and its side files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.segments import Segment
from ckptlab.formats.dcp.claims import MEMBER, is_dcp
from ckptlab.formats.dcp.contents import first_piece
from ckptlab.formats.dcp.megatron_fsdp import whole_key
from ckptlab.formats.dcp.metadata import Metadata, Path
from ckptlab.formats.output import NewTensor
from ckptlab.sharding.plan import FrameworkState
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.records import Record
from ckptlab.view.expressions import narrow
from ckptlab.view.reads import ReadPlan
from ckptlab.view.view import View

RANK_RNG = re.compile(r"(rng_state|random_states)(_[0-9]+)?\.(pth|pkl)")  # the Trainer's and accelerate's


class Item(NamedTuple):
    """One key of the output: a tensor of the source's table, a tensor in one chunk, or a torch.save."""

    key: str
    path: Path | None
    content: int | NewTensor | list[Segment]


class DcpOutput(NamedTuple):
    folders: Mapping[str, list[Item]]  # by their paths in the output: empty, or ending with a slash
    side_files: Mapping[str, File]
    findings: list[Finding]


@dataclass(frozen=True)
class DcpState(FrameworkState):
    folder: Folder
    parts: Mapping[str, Metadata]  # as `DcpOutput.folders`
    places: Mapping[str, tuple[str, str]]  # the name and state of each key that is in the table

    def contents(self, index: CheckpointIndex, world: int) -> DcpOutput:
        same_ranks = world == len(index.coordinates)
        files = {
            name: file
            for name, file in self.folder.files.items()
            if not MEMBER.fullmatch(name) and (same_ranks or not RANK_RNG.fullmatch(name))
        }
        files |= {f"{name}/{own}": file for name, folder in self._copied.items() for own, file in folder.files.items()}
        folders = {name: list(self._items(index, metadata)) for name, metadata in self.parts.items()}
        return DcpOutput(folders, files, self.findings)

    @property
    def findings(self) -> list[Finding]:
        left = [name for name in self._unread if name not in self._copied]
        message = f"The source's subfolders ({some(left)}) are left out. Copy any that the resume needs."
        return [Finding("warning", "left-out", message)] if left else []

    @property
    def _unread(self) -> dict[str, Folder]:
        return {name: folder for name, folder in self.folder.folders.items() if f"{name}/" not in self.parts}

    @property
    def _copied(self) -> dict[str, Folder]:
        """A Trainer's further models and optimizers, which load at any degree as they are."""
        return {name: folder for name, folder in self._unread.items() if "" not in self.parts and is_dcp(folder)}

    def _items(self, index: CheckpointIndex, metadata: Metadata) -> Iterator[Item]:
        for key in dict.fromkeys((*metadata.paths, *metadata.tensors, *metadata.blobs)):
            path = metadata.paths.get(key)
            whole, half = whole_key(key)
            if half is not None and whole in self.places:
                tensor = View.of(index).tensor(*self.places[whole])
                rows = tensor.shape[0] // 2
                yield Item(key, path, NewTensor.of(narrow(tensor, 0, half * rows, rows)))
            elif key in self.places:
                name, state = self.places[key]
                yield Item(key, path, index.table.by_name[name][state])
            elif blob := metadata.blobs.get(key):
                yield Item(key, path, [ReadPlan.of_bytes(Record(blob.file, blob.start, blob.length))])
            elif key in metadata.tensors and (scalar := first_piece(metadata.tensors[key])):
                yield Item(key, path, NewTensor(scalar.dtype, (), ReadPlan.of_bytes(scalar.record)))
