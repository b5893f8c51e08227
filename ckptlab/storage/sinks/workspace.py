"""The hidden folder beside an output in which it is built. One job holds it at a time, and a killed job leaves it."""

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
from ckptlab.storage.sinks.base import another_job

LONGEST_NAME = 200  # bytes; file systems take 255


class Workspace:
    def __init__(self, out: Path) -> None:
        name = os.fsencode(out.name)
        if len(name) > LONGEST_NAME:
            name = b"%08x" % zlib.crc32(name)
        self._out, self.path = out, out.parent / f".{os.fsdecode(name)}.partial"
        # Named anew by each job, so that a worker that outlived the last one cannot write into this one's files.
        self.staging, self.journal = self.path / f"output-{secrets.token_hex(4)}", self.path / "journal"
        self._lock, self._replaced = self.path / "lock", self.path / "replaced"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """However the block ends, the folder goes, with any parents that were made for it and are empty."""
        made = [parent for parent in self._out.parents if not parent.exists()]
        descriptor = self._acquire()
        try:
            self._restore()
            for left in list(self.path.glob("output*"))[:1]:
                left.rename(self.staging)
            yield
        finally:
            with contextlib.suppress(OSError):
                self._clear()
            os.close(descriptor)
            for folder in (self.path, *made):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _acquire(self) -> int:
        """The system drops the lock when its process dies, which tells a killed job from a running one."""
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
                raise CkptlabError(
                    f"Another job may be writing {self._out}, and its file system has no locks to tell. "
                    f"If none is, remove {self.path}."
                ) from error
        os.close(descriptor)
        raise another_job(self._out)

    def _restore(self) -> None:
        """Put back an earlier output, if the job that moved it aside did not get to replace it."""
        if self._replaced.exists() and not os.path.lexists(self._out):
            os.rename(self._replaced, self._out)
        shutil.rmtree(self._replaced, ignore_errors=True)

    def _clear(self) -> None:
        self.journal.unlink(missing_ok=True)
        shutil.rmtree(self.staging, ignore_errors=True)
        self._restore()
        self._lock.unlink()

    def publish(self, new: Path) -> None:
        """What stood at the output is deleted only once `new` has taken its place."""
        out = self._out
        if out.exists() and new.is_dir() != out.is_dir():
            raise CkptlabError(
                f"{out} is a {'folder' if out.is_dir() else 'file'}, unlike the output. Choose another name."
            )
        if out.is_dir():
            os.rename(out, self._replaced)
        os.replace(new, out)
