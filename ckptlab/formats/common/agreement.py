"""Finding the file of another save, among files that each record the same fact."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckptlab.errors import DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.storage import probes
from ckptlab.storage.files import File
from ckptlab.storage.tensors import StoredTensor


def step_count(value: Any) -> int | None:
    """Return Adam's `step`, which is saved as a number or as a tensor of one."""
    if isinstance(value, StoredTensor) and value.numel == 1:
        value = probes.values(value)[0].item()
    return int(value) if isinstance(value, int | float) and abs(value) < 2**63 else None


def require_one_series(builder: IndexBuilder, what: str, numbers: Mapping[File, int]) -> None:
    """Stop, naming the files whose names give another number than most do."""
    usual = Counter(numbers.values()).most_common(1)[0][0]
    strays = [file for file, number in numbers.items() if number != usual]
    for file in strays:
        message = f"{builder} has files of {what} {sorted({*numbers.values()})}, such as {file}."
        builder.fault("stray-file", f"{message} Keep those of one save, and move the rest.", file)
    if strays:
        raise DamagedError(f"{builder} holds the files of several saves.")


def require_agreement(builder: IndexBuilder, what: str, values: Mapping[File, Any], expected: Any = None) -> Any:
    """Return the value that most files have, or on a tie `expected`, and fault the others. None is no value."""
    votes = Counter(value for value in values.values() if value is not None)
    usual = max(votes, key=lambda value: (votes[value], value == expected), default=None)
    known = {fault.file for fault in builder.faults}
    for file, value in values.items():
        if value not in (None, usual) and str(file) not in known:
            witness = next(other for other in values if values[other] == usual)
            message = f"{file} has {what} {value}, where {witness} has {usual}. Restore the files of one save."
            builder.fault("foreign-file", message, file, builder.rank_of(file))
    return usual
