"""Telling a file's container by its first bytes. Extensions mean nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.storage.containers import safetensors, torch_save
from ckptlab.storage.files import File
from ckptlab.storage.records import ZIP_MAGIC

HEAD_BYTES = 64
ZIP_END, ZIP_END_BYTES = b"PK\x05\x06", 22
LFS_POINTER = b"version https://git-lfs"
TORCH_SUFFIXES = (".pt", ".pth")
TENSOR_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".ckpt", ".pth.tar", ".pdparams", ".pdiparams")
CONTAINERS: dict[str, tuple[Callable[[bytes], bool], Callable[[File], Any]]] = {
    # safetensors comes first: its header's length can begin like a pickle.
    "safetensors": (safetensors.is_safetensors, safetensors.load),
    "torch": (torch_save.is_torch_save, torch_save.load),
}


def container_of(file: File) -> str | None:
    head = file.head(HEAD_BYTES)
    return next((name for name, (matches, _) in CONTAINERS.items() if matches(head)), None)


def load(file: File) -> Any:
    """The object in `file`, with its tensors left where they are."""
    if name := container_of(file):
        return CONTAINERS[name][1](file)
    if file.head(HEAD_BYTES).startswith(LFS_POINTER):
        raise DamagedError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.", file)
    cause = "is neither a torch.save nor a safetensors file" if file.size else "is empty"
    raise DamagedError(f"{file} {cause}. Copy it again from its origin, or use an earlier save.", file)


def evident_damage(file: File) -> str | None:
    """Of a file that is not parsed: why it is plainly not whole, if its name promises tensors."""
    if not file.name.endswith((*TENSOR_SUFFIXES, ".bin")):
        return None
    try:
        head = file.head(HEAD_BYTES)
        if not head or head.startswith((LFS_POINTER, ZIP_MAGIC)) or safetensors.is_safetensors(head):
            require_whole(file)
    except DamagedError as error:
        return str(error)
    except UnsupportedError:
        pass
    return None


def require_whole(file: File) -> None:
    """Raise unless `file` is whole. A cut zip has lost its end record, so a sound one need not be parsed."""
    with file.open() as handle:
        if file.size > ZIP_END_BYTES and handle.read(file.size - ZIP_END_BYTES, len(ZIP_END)) == ZIP_END:
            return
    load(file)
