"""Where output goes. It is built under a temporary name and renamed, so it is whole or absent."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ckptlab.errors import CkptlabError
from ckptlab.storage import kernel
from ckptlab.storage.files import Handle
from ckptlab.storage.workspace import Workspace
from ckptlab.units import format_bytes

COPY_STEP = 2**20  # of a copy that the kernel declines


@dataclass(frozen=True)
class Protected:
    """The local paths of a source. No output may be one of them, hold one, or lie inside one of the folders."""

    folders: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    def guard(self, out: Path) -> None:
        real = Path(os.path.realpath(out))
        for folder in self.folders:
            if real.is_relative_to(os.path.realpath(folder)):
                raise CkptlabError(
                    f"{out} is inside the source {folder}, which is never changed. Choose a place outside it."
                )
        for path in (*self.folders, *self.files) if os.path.lexists(out) else ():
            # Both the link and its target: the Hugging Face cache keeps them apart.
            entry = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            if entry.is_relative_to(real) or Path(os.path.realpath(path)).is_relative_to(real):
                raise CkptlabError(
                    f"{out} is or holds the source {path}, which is never changed. Choose another place."
                )


class LocalSink:
    """A folder of output: `claimed`, `begin`, `put` and `copy` in any order from any thread, `flush`, `commit`."""

    def __init__(
        self, out: str | os.PathLike[str], protect: Protected, *, overwrite: bool = False, sync: bool = True
    ) -> None:
        if not isinstance(out, str | os.PathLike) or not os.fspath(out) or "://" in os.fspath(out):
            raise CkptlabError(f"{out!r} is not a local path. Give a place on a disk of this machine.")
        self.out = Path(os.path.realpath(os.path.expanduser(out)))
        self._protect, self._overwrite, self.syncs = protect, overwrite, sync
        self._workspace = Workspace(self.out)
        self.staging, self.journal = self._workspace.staging, self._workspace.journal
        with self._writing():
            self._require_free()

    def _require_free(self) -> None:
        self._protect.guard(self.out)
        self._protect.guard(self._workspace.path)
        taken = any(self.out.iterdir()) if self.out.is_dir() else self.out.exists()
        if Path.cwd().is_relative_to(self.out):
            raise CkptlabError(f"{self.out} holds the working folder, so it cannot be replaced. Name a new folder.")
        if taken and not self._overwrite:
            raise CkptlabError(f"{self.out} already exists. Choose another name, or pass overwrite=True (--overwrite).")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except CkptlabError:
            raise
        except OSError as error:
            advice = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check its permissions"
            raise CkptlabError(
                f"{self.out} cannot be written ({error.strerror}). {advice}, or choose another place."
            ) from error

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """No other job writes this output meanwhile. Whatever is not committed by the end is removed."""
        with self._writing(), self._workspace.held():
            self._require_free()
            yield

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether a killed job has left files of these sizes."""
        paths = {self.staging / name: size for name, size in sizes.items()}
        return self.staging.is_dir() and all(p.is_file() and p.stat().st_size == size for p, size in paths.items())

    def begin(self, sizes: Mapping[str, int]) -> None:
        with self._writing():
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir()
            needed, free = sum(sizes.values()), shutil.disk_usage(self.staging).free
            if needed > free:
                raise CkptlabError(
                    f"{self.out} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
                    "Free some space, or choose another place."
                )
            for name, size in sizes.items():
                if ".." in Path(name).parts or Path(name).is_absolute():
                    raise CkptlabError(
                        f"{name!r} would lie outside {self.out}. Rename that tensor, or use another format."
                    )
                (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
                with open(self.staging / name, "xb") as file:
                    kernel.reserve(file.fileno(), size)

    def link(self, name: str, to: str) -> bool:
        """Make `name` a hard link if the file system has them; otherwise an empty file, to be filled."""
        with self._writing():
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(self.staging / to, self.staging / name)
            except OSError:
                (self.staging / name).touch()
                return (self.staging / name).samefile(self.staging / to)  # a killed job may have linked it
        return True

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[int]:
        with self._writing():
            descriptor = os.open(self.staging / name, os.O_WRONLY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def put(self, name: str, offset: int, data: bytes | memoryview) -> None:
        with self._open(name) as descriptor:
            rest = memoryview(data)
            while len(rest):
                count = os.pwrite(descriptor, rest, offset)
                offset, rest = offset + count, rest[count:]

    def copy(self, name: str, offset: int, source: Handle, start: int, count: int) -> None:
        """Copy inside the kernel where it can be done."""
        source.require(start, count)
        with self._open(name) as descriptor:
            done = 0 if source.descriptor is None else kernel.copy(source.descriptor, start, descriptor, offset, count)
        for at in range(done, count, COPY_STEP):
            self.put(name, offset + at, source.read(start + at, min(COPY_STEP, count - at)))

    def flush(self, names: Iterable[str] | None = None) -> None:
        """Wait until these files, or all, are on the disk; unless the sink does not sync."""
        if self.syncs:
            with self._writing():
                for path in (*self.staging.rglob("*"), self.staging) if names is None else names:
                    kernel.sync(self.staging / path)

    def commit(self, only: str | None = None) -> None:
        """Move the flushed folder into place; or, with `only`, that one file of it."""
        with self._writing():
            self._require_free()
            self._workspace.publish(self.staging / only if only else self.staging)
            if self.syncs:
                kernel.sync(self.out.parent)

    @contextlib.contextmanager
    def building(self, sizes: Mapping[str, int], only: str | None = None) -> Iterator[None]:
        with self.claimed():
            self.begin(sizes)
            yield
            self.flush()
            self.commit(only)


def write_output(
    path: str | os.PathLike[str],
    content: bytes | Iterable[bytes] | Mapping[str, bytes | Iterable[bytes]],
    *,
    protect: Protected,
    overwrite: bool,
) -> Path:
    """Write one file, or a folder of named files, with a job's safety."""
    files = content if isinstance(content, Mapping) else {"file": content}
    sink = LocalSink(path, protect, overwrite=overwrite)
    with sink.building(dict.fromkeys(files, 0), only=None if isinstance(content, Mapping) else "file"):
        for name, chunks in files.items():
            offset = 0
            for chunk in [chunks] if isinstance(chunks, bytes) else chunks:
                sink.put(name, offset, chunk)
                offset += len(chunk)
    return sink.out
