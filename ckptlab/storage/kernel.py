"""What the kernel does for a local output faster than Python can. Each has a fallback where it declines."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import sys
from pathlib import Path

DECLINED = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)
PIPE_BYTES = 2**20  # the most that Linux grants by default


def reserve(descriptor: int, size: int) -> None:
    """Give a file its size, and its blocks if that is quick: writing is then faster, and a full disk shows now."""
    # Not os.posix_fallocate: where the file system has no such call, as on older NFS, glibc writes every block.
    if sys.platform == "linux" and size:
        failed = ctypes.CDLL(None, use_errno=True).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
    os.ftruncate(descriptor, size)


def copy(source: int, start: int, target: int, offset: int, count: int) -> int:
    """Copy between files without leaving the kernel. Returns how many of the bytes it would copy.

    Between unaligned ranges `copy_file_range` does the same through a pipe of 64 KiB, in nearly twice the time.
    """
    if sys.platform != "linux":
        return 0
    import fcntl

    outlet, inlet = os.pipe()
    done = 0
    try:
        with contextlib.suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        while done < count and (held := os.splice(source, inlet, min(count - done, PIPE_BYTES), start + done)):
            while held:
                moved = os.splice(outlet, target, held, None, offset + done)
                held, done = held - moved, done + moved
    except OSError as error:
        if error.errno not in DECLINED:
            raise
    finally:
        os.close(outlet)
        os.close(inlet)
    return done


def boot_id() -> str | None:
    """Changes when the machine restarts, and so loses what it had not synced."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in DECLINED):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
