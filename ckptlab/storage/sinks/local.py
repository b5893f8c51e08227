"""Output on a disk. It is built under a temporary name and renamed."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptlab.basics.units import format_bytes
from ckptlab.errors import CkptlabError
from ckptlab.storage.folders import Folder
from ckptlab.storage.sinks import kernel
from ckptlab.storage.sinks.base import Call, Layout, Log, Receipts, already_exists, require_inside
from ckptlab.storage.sinks.local_file import LocalFile, writing_errors
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.sinks.workspace import Workspace
from ckptlab.storage.urls import local_path


class LocalSink:
    is_seekable = True

    def __init__(
        self, out: str | os.PathLike[str], protect: Protected, *, overwrite: bool = False, sync: bool = True
    ) -> None:
        self.out = Path(os.path.realpath(local_path(os.fspath(out))))
        self._protect, self._overwrite, self.syncs = protect, overwrite, sync
        self._workspace, self._machine = Workspace(self.out), kernel.boot_id()
        self._staging = self._workspace.staging
        self.journal: Log = _FileLog(self._workspace.journal)
        with writing_errors(self.out):
            self._require_free()

    def _require_free(self) -> None:
        self._protect.guard(str(self.out))
        self._protect.guard(str(self._workspace.path))
        taken = any(self.out.iterdir()) if self.out.is_dir() else self.out.exists()
        if Path.cwd().is_relative_to(self.out):
            raise CkptlabError(f"{self.out} holds the working folder, so it cannot be replaced. Name a new folder.")
        if taken and not self._overwrite:
            raise already_exists(self.out)

    def place(self, name: str) -> Path:
        return self.out / name

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with writing_errors(self.out), self._workspace.held():
            self._require_free()
            yield

    def holds(self, layout: Layout) -> bool:
        paths = {self._staging / name: size for name, size in layout.sizes.items()}
        return self._staging.is_dir() and all(p.is_file() and p.stat().st_size == size for p, size in paths.items())

    def begin(self, layout: Layout) -> None:
        require_inside(self.out, layout.sizes)
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        needed, free = sum(layout.sizes.values()), shutil.disk_usage(self._staging).free
        if needed > free:
            raise CkptlabError(
                f"{self.out} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
                "Free some space, or choose another place."
            )
        for name, size in layout.sizes.items():
            (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self._staging / name, "xb") as file:
                kernel.reserve(file.fileno(), size)

    def least_bytes(self, size: int) -> int:
        return 0

    def target(self, name: str) -> LocalFile:
        return LocalFile(str(self._staging / name), str(self.out), self._machine, self.syncs)

    def witness(self) -> Call:
        return functools.partial(_require_writable, self._staging, self.out)

    def link(self, name: str, to: str) -> bool:
        require_inside(self.out, [name])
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
        """Only while the machine that wrote it has stayed up, which we know of this one alone."""
        return receipt == self._machine

    def flush(self, names: Iterable[str] | None = None) -> None:
        """Wait until these files, or all, are on the disk; unless the sink does not sync."""
        if self.syncs:
            with writing_errors(self.out):
                for path in (*self._staging.rglob("*"), self._staging) if names is None else names:
                    kernel.sync(self._staging / path)

    def assemble(self, receipts: Receipts, on_workers: Callable[[Sequence[Call]], None]) -> Folder:
        return Folder(None, [str(self._staging)])

    def commit(self, only: str | None = None) -> None:
        """Move the flushed folder into place; or, with `only`, that one file of it."""
        self._require_free()
        self._workspace.publish(self._staging / only if only else self._staging)
        if self.syncs:
            kernel.sync(self.out.parent)


def _require_writable(staging: Path, out: Path) -> None:
    """The folder's name is the job's own, so another machine's disk of the same path does not pass."""
    if not os.access(staging, os.W_OK | os.X_OK):
        raise CkptlabError(f"{out} is not on a disk that it shares and may write.")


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
