"""The figures of the steps that have been read, kept in the user's cache folder. Losing them loses nothing."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import platformdirs

from ckptlab.analysis.runs.measuring import Figures
from ckptlab.analysis.runs.parts import Part
from ckptlab.core.index import CheckpointIndex

VERSION = 1  # of the files, and of what their figures mean
MOST_BYTES = 2**30


def fingerprint(index: CheckpointIndex) -> str | None:
    """Return a digest of a step's files and of how they were read; None if a store gives them no versions."""
    if not all(file.version is not None and file.version != "" for file in index.sources):
        return None
    files = sorted((file.address, file.size, str(file.version), str(file.inode)) for file in index.sources)
    tensors = [(info.name, info.state, info.shape, info.dtype) for info in index.table.tensors]
    return hashlib.sha256(ascii((files, tensors, index.hints)).encode()).hexdigest()


def load(key: str | None, share: float) -> Figures | None:
    """Return the figures that were kept, unless they are missing or damaged. A zip has a checksum of each array."""
    if key is None:
        return None
    try:
        with (path := _path(key, share)).open("rb") as file, np.load(file) as arrays:
            parts = [Part(*cells) for cells in json.loads(arrays["parts"].tobytes())]
            figures = Figures(parts, *(arrays[name] for name in Figures._fields[1:]))
    except (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is among the last to be pruned
    return figures


def save(key: str | None, share: float, figures: Figures) -> None:
    """Keep the figures if the folder can be written. The file appears whole, so several processes may share it."""
    if key is None:
        return
    path, arrays = _path(key, share), figures._asdict()
    arrays["parts"] = np.frombuffer(json.dumps(figures.parts).encode(), np.uint8)
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".npz") as file:  # it goes, unless it is renamed
            np.savez(file, **arrays)
            file.flush()
            os.replace(file.name, path)


def prune() -> None:
    """Delete the files that were used longest ago, down to `MOST_BYTES`."""
    with contextlib.suppress(OSError):
        files, held = [(path.stat(), path) for path in _folder().glob("*.npz")], 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (held := held + stat.st_size) > MOST_BYTES:
                path.unlink()


def _folder() -> Path:
    return platformdirs.user_cache_path("ckptlab") / "runs"


def _path(key: str, share: float) -> Path:
    return _folder() / f"v{VERSION}-{key}-{share!r}.npz"
