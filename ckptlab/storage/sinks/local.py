"""Output on a disk. It is built under a temporary name and renamed."""

from __future__ import annotations

import errno
import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptlab.basics.units import format_bytes
from ckptlab.errors import CkptlabError
from ckptlab.storage.folders import Folder
from ckptlab.storage.sinks import kernel
from ckptlab.storage.sinks.base import (
    WORKSPACE,
    Call,
    Log,
    OutputLayout,
    Receipts,
    RunCalls,
    Sink,
    already_exists,
    require_inside,
    require_size,
    unlike,
)
from ckptlab.storage.sinks.handover import Handover
from ckptlab.storage.sinks.local_file import LocalFile, writing_errors
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.sinks.workspace import Workspace
from ckptlab.storage.urls import local_path

NO_CONTENT = (WORKSPACE, "lost+found")  # a new volume has the latter


class LocalSink(Sink):
    out: Path
    is_seekable = True

    def __init__(
        self,
        out: str | os.PathLike[str],
        protect: Protected,
        *,
        overwrite: bool = False,
        sync: bool = True,
        is_file: bool = False,
    ) -> None:
        """With `is_file`, the layout's one file becomes `out` itself."""
        self.out = Path(os.path.realpath(local_path(os.fspath(out))))
        self._protect, self._overwrite, self.syncs, self._is_file = protect, overwrite, sync, is_file
        self._machine, self._layout = kernel.boot_id(), OutputLayout({})
        self._targets: dict[str, LocalFile] = {}
        with writing_errors(self.out):
            self._beside = Workspace(self.out, inside=False, syncs=sync)
            self._workspace = Workspace(self.out, inside=True, syncs=sync) if self.out.is_dir() else self._beside
            self._staging = self._workspace.staging
            self.journal: Log = _FileLog(self._workspace.journal)
            protect.guard(str(self.out), str(self._workspace.path), str(self._beside.path))
            if not (self._workspace.needs_tidying or self._beside.needs_tidying):  # or once it is tidied
                self._require_free()

    def _require_free(self) -> None:
        out = self.out
        if out.exists() and out.is_dir() == self._is_file:
            raise unlike(out, "folder" if self._is_file else "file")
        is_taken = any(path.name not in NO_CONTENT for path in out.iterdir()) if out.is_dir() else out.exists()
        if is_taken and not self._overwrite:
            raise already_exists(out)

    def _require_space(self, folder: Path, needed: int) -> None:
        if needed > (free := shutil.disk_usage(folder).free):
            cause = f"{self.out} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free"
            raise CkptlabError(f"{cause}. Free some space, or choose another place.", self.out)

    def require_writable(self, nbytes: int) -> None:
        """Refuse, without writing, a place that may not be written or that has no room for `nbytes`."""
        with writing_errors(self.out):
            folder = next(one for one in self._workspace.path.parents if one.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
                code = errno.EACCES if folder.is_dir() else errno.ENOTDIR
                raise OSError(code, os.strerror(code))
            if not self._workspace.path.exists():  # what a killed job left is resumed or removed
                self._require_space(folder, nbytes)

    def place(self, name: str) -> Path:
        return self.out / name

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with writing_errors(self.out):
            if self._beside is not self._workspace and self._beside.path.exists():
                with self._beside.held():  # clears what a job left there before the folder existed
                    pass
            with self._workspace.held():
                self._require_free()
                yield

    def admit(self, layout: OutputLayout) -> None:
        require_inside(self.out, layout.names)
        self._layout = layout
        if self.out.is_dir():
            self._plan_handover()

    def _plan_handover(self) -> Handover:
        """Refuse now whatever would stop the handover halfway, or carry it out of the folder."""
        out, handover = self.out, Handover.planned(self._layout, Folder(None, [str(self.out)]))
        paths = [out / name for names in handover for name in names]
        inner = {folder for path in paths for folder in path.parents[: -len(out.parts)]}
        folders = sorted(filter(os.path.lexists, inner))
        mounts, device = kernel.mount_points(), self._workspace.path.stat().st_dev
        for folder in folders:
            if folder.is_symlink() or not folder.is_dir():
                raise unlike(folder, "link" if folder.is_symlink() else "file")
            if not os.access(folder, os.W_OK) or folder in mounts or folder.stat().st_dev != device:
                raise CkptlabError(f"{folder} is read-only or a mount of its own. Choose another place.", folder)
        for path in paths:
            if path.is_dir():
                raise unlike(path, "folder")
            if path in mounts:
                raise CkptlabError(f"{path} is a mount of its own. Mount its folder instead, or write elsewhere.", path)
        # A link, of either kind, is only a name: replacing it changes nothing that it leads to.
        sole = (path for path in paths if path.exists() and not path.is_symlink() and path.stat().st_nlink == 1)
        self._protect.guard(*map(str, (out, *folders, *sole)))
        return handover

    def is_begun(self) -> bool:
        paths = {self._staging / name: size for name, size in self._layout.sizes.items()}
        return self._staging.is_dir() and all(p.is_file() and p.stat().st_size == size for p, size in paths.items())

    def begin(self) -> None:
        layout = self._layout
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        self._require_space(self._staging, sum(layout.sizes.values()))
        for name, size in layout.sizes.items():
            (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self._staging / name, "xb") as file:
                kernel.reserve(file.fileno(), size)

    def target(self, name: str) -> LocalFile:
        if name not in self._targets:  # one object for all of a file's tasks, so that a batch pickles it once
            self._targets[name] = LocalFile(str(self._staging / name), str(self.out), self._machine, self.syncs)
        return self._targets[name]

    def witness(self) -> Call:
        return functools.partial(_require_writable, self._staging, self.out)

    def link(self, name: str, to: str) -> bool:
        (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self._staging / to, self._staging / name)
        except OSError:
            (self._staging / name).touch()
            return (self._staging / name).samefile(self._staging / to)  # a killed job may have linked it
        return True

    def put(self, name: str, offset: int, data: bytes) -> None:
        with self.target(name).open(0, offset, len(data)) as written:
            written.write(data)

    def outlives_its_job(self, receipt: str) -> bool:
        """Say whether the machine that wrote the range has stayed up, which we know of this one alone."""
        return receipt == self._machine

    def flush(self, names: Iterable[str] | None = None) -> None:
        if self.syncs:
            with writing_errors(self.out):
                for path in (*self._staging.rglob("*"), self._staging) if names is None else names:
                    kernel.sync(self._staging / path)

    def assemble(self, receipts: Receipts, on_workers: RunCalls) -> Folder:
        for name, size in self._layout.sizes.items():
            require_size(self.place(name), (self._staging / name).stat().st_size, size)
        return Folder(None, [str(self._staging)])

    def commit(self) -> None:
        """Move the flushed output into place, in one step where that is possible."""
        self._require_free()
        new, to, names = self._staging, self.out, self._layout.names
        if self._is_file:
            new /= names[0]
        elif to.is_dir():
            handover = self._plan_handover()
            if handover.stale or len(names) > 1 or "/" in names[0]:
                self._workspace.hand_over(handover)
                return
            new, to = new / names[0], to / names[0]
        os.replace(new, to)
        if self.syncs:
            kernel.sync(to.parent)


def _require_writable(staging: Path, out: Path) -> None:
    """Raise unless the job's folder can be written. Its name is unique, so another machine's disk does not pass."""
    if not os.access(staging, os.W_OK | os.X_OK):
        raise CkptlabError(f"{out} is not on a disk that it shares and may write.", out)


class _FileLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError:
            return b""

    def replace(self, data: bytes) -> None:
        existed = self._path.exists()
        self._path.write_bytes(data)
        if existed:
            kernel.sync(self._path)

    def append(self, data: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(data)
