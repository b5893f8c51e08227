"""The hidden folder in which an output is built. One job holds it at a time, and a killed job leaves it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from ckptlab.errors import CkptlabError
from ckptlab.storage.sinks import kernel
from ckptlab.storage.sinks.base import WORKSPACE, another_job
from ckptlab.storage.sinks.handover import INCOMING, RECORD, Handover, unfinished

LONGEST_NAME = 200  # bytes; file systems take 255


class Workspace:
    def __init__(self, out: Path, *, inside: bool, syncs: bool) -> None:
        """It lies `inside` an output folder that exists, since that may be a mount point, and otherwise beside it."""
        name = os.fsencode(out.name)
        if len(name) > LONGEST_NAME:
            name = b"%08x" % zlib.crc32(name)
        self.path = out / WORKSPACE if inside else out.parent / f".{os.fsdecode(name)}.partial"
        # Named anew by each job, so that a worker that outlived the last one cannot write into this one's files.
        self.staging, self.journal = self.path / f"output-{secrets.token_hex(4)}", self.path / "journal"
        self._out, self._syncs, self._incoming = out, syncs, out / INCOMING
        self._lock, self._spent = self.path / "lock", self.path / "replaced"

    @property
    def needs_tidying(self) -> bool:
        """Say whether a job was killed after it had built its output."""
        return self._incoming.exists() or (self.path.exists() and not any(self.path.glob("output*")))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """However the block ends, the folder goes, with any parents that were made for it and are empty."""
        made = [parent for parent in self._out.parents if not parent.exists()]
        descriptor = self._acquire()
        try:
            if self._spent.exists() and not os.path.lexists(self._out):
                os.rename(self._spent, self._out)  # earlier versions moved the whole old output here
            self._finish_handover(is_late=True)
            for left in list(self.path.glob("output*"))[:1]:
                left.rename(self.staging)
            yield
        finally:
            try:
                with contextlib.suppress(OSError):
                    self._clear()
            finally:
                os.close(descriptor)
            for folder in (self.path, *made):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _acquire(self) -> int:
        """Take the lock. The system drops it when its process dies, which tells a killed job from a running one."""
        try:
            self.path.mkdir(parents=True)
            is_new = True
        except FileExistsError:
            is_new = False
        if not is_new and (self.path.is_symlink() or self.path.stat().st_uid != os.geteuid()):
            raise CkptlabError(f"{self.path} is a link or another user's. Remove it, or choose another output.")
        descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), self._lock.stat()):
                return descriptor
        except OSError as error:
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                if is_new:
                    return descriptor
                os.close(descriptor)
                cause = f"Another job may be writing {self._out}, and its file system has no locks to tell"
                raise CkptlabError(f"{cause}. If none is, remove {self.path}.", self._out) from error
        os.close(descriptor)
        raise another_job(self._out)

    def _clear(self) -> None:
        self.journal.unlink(missing_ok=True)
        shutil.rmtree(self.staging, ignore_errors=True)
        if os.path.lexists(self._out):
            shutil.rmtree(self._spent, ignore_errors=True)
        self._lock.unlink()

    def hand_over(self, handover: Handover) -> None:
        """Move the staged files into the output folder, which exists."""
        (self.staging / RECORD).write_bytes(handover.encoded())
        self._sync(self.staging / RECORD, self.staging)
        try:
            os.rename(self.staging, self._incoming)
            self._finish_handover()
        except KeyboardInterrupt:  # there is no way back
            self._finish_handover()
            raise

    def _finish_handover(self, is_late: bool = False) -> None:
        """Do what the record in the incoming folder says. It is safe to repeat, from wherever it was stopped."""
        out, incoming = self._out, self._incoming
        shutil.rmtree(self._spent, ignore_errors=True)
        if not os.path.lexists(incoming):
            return
        is_ours = not incoming.is_symlink() and (incoming / RECORD).is_file()
        stale, files, seals = Handover.decoded((incoming / RECORD).read_bytes() if is_ours else b"", out)
        folders = sorted({out / folder for name in (*stale, *files, *seals) for folder in Path(name).parents})
        if link := next((folder for folder in folders if folder.is_symlink()), None):
            raise unfinished(out, f"{link} is a link")
        if is_late:
            self._require_untouched([*stale, *files, *seals])
        files, seals = ([name for name in names if (incoming / name).exists()] for names in (files, seals))
        try:
            self._sync(out)
            for name in (*seals, *stale, *files):
                (out / name).unlink(missing_ok=True)
            for names in (files, seals):
                self._sync(*folders)
                for name in names:
                    _link_or_move(incoming / name, out / name)
            for folder in reversed(folders[1:]):
                with contextlib.suppress(OSError):
                    folder.rmdir()  # if it held only stale files
            self._sync(*folders)
            os.rename(incoming, self._spent)
        except OSError as error:
            raise unfinished(out, error.strerror) from error

    def _require_untouched(self, names: list[str]) -> None:
        """Refuse a file that was written after a handover stopped, since the handover had no leave to replace it."""
        began = (self._incoming / RECORD).stat().st_mtime_ns
        for path in (self._out / name for name in names):
            if os.path.lexists(path) and path.lstat().st_mtime_ns > began:
                cause = f"{path} is newer than {self._incoming}, the output of a stopped job that was to replace it"
                raise CkptlabError(f"{cause}. Move one of the two elsewhere.", path)

    def _sync(self, *paths: Path) -> None:
        for path in filter(Path.exists, paths if self._syncs else ()):
            kernel.sync(path)


def _link_or_move(file: Path, to: Path) -> None:
    """Link a file, which leaves the incoming output whole, or move it where the file system has no hard links."""
    to.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, to)
    except OSError:
        os.rename(file, to)
