"""What a local output asks of the kernel. Each has a fallback where it declines."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import secrets
import sys
from pathlib import Path

DECLINED = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)


def reserve(descriptor: int, size: int) -> None:
    """Give a file its size, and its blocks if that is quick: writing is then faster, and a full disk shows now."""
    # Not os.posix_fallocate: where the file system has no such call, as on older NFS, glibc writes every block.
    if sys.platform == "linux" and size:
        failed = ctypes.CDLL(None, use_errno=True).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
    os.ftruncate(descriptor, size)


@functools.cache
def boot_id() -> str:
    """Return an id that changes when the machine restarts and loses unsynced bytes, or else with each process."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return secrets.token_hex(8)


def mount_points() -> set[Path]:
    """List what is mounted, on Linux. Nothing else shows a bind mount, which keeps its device's number."""
    table = Path("/proc/self/mountinfo")
    places = (line.split(b" ")[4] for line in (table.read_bytes().splitlines() if table.exists() else ()))
    return {Path(os.fsdecode(place.decode("unicode_escape").encode("latin-1"))) for place in places}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in DECLINED):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
