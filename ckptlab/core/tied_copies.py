"""A tied weight that was saved twice. A reader ties the copies by how they begin, and a job compares the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptlab.errors import HintError, unless_unreadable
from ckptlab.storage.dtypes import itemsize
from ckptlab.storage.remote.store import at_once
from ckptlab.storage.tensors import StoredTensor

SLAB_BYTES = 2**20  # of one read
Pair = tuple[StoredTensor, StoredTensor]


class TiedCopies(NamedTuple):
    alias: str
    owner: str
    pairs: Sequence[Pair]  # each stored chunk of the alias, with the owner's that it is taken to equal

    def require_equal(self, path: str) -> None:
        """Compare every byte, as a run may have trained only its new tokens."""
        apart = (pair for pair in self.pairs if pair[0].identity != pair[1].identity)
        if any(at_once(_differ, (slabs for pair in apart for slabs in zip(*map(_slabs, pair), strict=False)))):
            cause = f"{path} has its own {self.alias!r}, though its config ties that to {self.owner!r}"
            advice = "Open it with the hint ties={} to read both."
            raise HintError(f"{cause}: they begin alike, and differ further on. {advice}", path, "ties")


def _slabs(tensor: StoredTensor) -> Iterator[StoredTensor]:
    """Cut a tensor between its rows."""
    (rows, *rest), strides = tensor.shape or (1,), tensor.strides or (1,)
    step = max(1, SLAB_BYTES * rows // max(1, tensor.numel * itemsize(tensor.dtype)))
    for row in range(0, rows, step):
        shape = min(step, rows - row), *rest
        yield StoredTensor(tensor.record, tensor.dtype, shape, tensor.offset + row * strides[0], strides)


def _differ(pair: Pair) -> bool:
    with unless_unreadable():  # damage stops the job only if it lies in what the job reads
        return pair[0].read().tobytes() != pair[1].read().tobytes()
    return False
