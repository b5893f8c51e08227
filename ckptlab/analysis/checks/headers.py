"""What shows without a pass over the bytes: the reader's faults, the table's cover, and a few probes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckptlab.analysis.checks import floats
from ckptlab.analysis.checks.pieces import Piece, masters_of_weights, pieces_of
from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex, Fault, FaultsError
from ckptlab.core.table import Role
from ckptlab.errors import DamagedError, StoreError
from ckptlab.formats import registry
from ckptlab.formats.common.accounting import EXPORT
from ckptlab.storage.containers import sniffing
from ckptlab.storage.files import File
from ckptlab.storage.probes import PROBE_ELEMENTS, is_fp8_rounding, numbers
from ckptlab.view.reads import ReadPlan

FEWEST_PROBED = 8  # fewer elements could be flipped bits, which is for the deep check to say


class Sample(NamedTuple):
    """What a few elements of a master show, beside the same ones of its weight."""

    master: Piece
    unlike: list[File]  # the weight's files, if it is not the master rounded
    has_nan: bool  # in both


def as_error(fault: Fault) -> Finding:
    return Finding("error", fault.code, fault.message, fault.name, fault.rank, fault.file)


def header_findings(index: CheckpointIndex) -> Iterator[Finding]:
    samples = [] if index.is_rescued else list(_samples(index))
    yield from map(as_error, with_all_faults(index, samples).faults)
    if diverged := [sample.master for sample in samples if sample.has_nan]:
        message = f"{diverged[0].file} has NaN in {diverged[0]}, and so has its weight. The run diverged."
        yield diverged[0].finding("error", "not-finite", f"{message} Use an earlier save.")
    yield from _unread_files(index)
    if (pointer := index.pointer) and pointer.stale:
        message = f"{pointer.file} names a folder that has been renamed, so a resume will not find it. Correct it."
        yield Finding("warning", "bad-latest", message, file=pointer.file)
    for assumption in index.assumptions:
        yield Finding("warning" if assumption.warning else "info", assumption.warning or "assumption", assumption.text)
    for file, text, names in index.unused:
        yield Finding("info", "unused-tensors" if names else "unused-file", text, file=str(file))


def with_all_faults(index: CheckpointIndex, samples: Iterable[Sample] | None = None) -> CheckpointIndex:
    """Return the index with the further faults that only the finished table shows."""
    if index.is_rescued:
        return index
    return replace(index, faults=[*index.faults, *_mixed_saves(index, samples), *_cover(index)])


def require_sound(index: CheckpointIndex) -> None:
    """Raise the faults of a damaged checkpoint. A rescued one passes: its user has asked for what survives."""
    if not index.is_rescued and (faults := with_all_faults(index).faults):
        raise FaultsError(faults)


def _cover(index: CheckpointIndex) -> Iterator[Fault]:
    table, explained = index.table, []
    index.find_whole()
    for tensor, info in enumerate(table.tensors):
        if not (fault := index.coverage_fault(tensor)):
            continue
        code, cause = fault
        if code == "gap" and index.faults:
            explained.append(info.name)
            continue
        records = table.records_of(table.primaries(tensor))
        files = list(dict.fromkeys(index.records[record].file.name for record in records))
        message = (
            f"{index.path}: the {info.state} of {info.name!r} cannot be read, as {cause}"
            f"{f' (in {some(files)})' * bool(files)}. A file is missing or of another save; restore it, or use an "
            "earlier save."
        )
        yield Fault(code, message, name=info.name)
    if names := list(dict.fromkeys(explained)):
        message = f"{index.path} lacks part of {plural(len(names), 'tensor')} ({some(names)})."
        yield Fault("gap", f"{message} Restore the files named, or rescue the rest.", name=names[0])


def _mixed_saves(index: CheckpointIndex, samples: Iterable[Sample] | None) -> Iterator[Fault]:
    """Yield a fault for each file that is of another save. Of two that disagree, blame the one that does so more."""
    samples = _samples(index) if samples is None else samples
    pairs = list(dict.fromkeys((sample.master.file, file) for sample in samples for file in sample.unlike))
    quarrels = Counter(file for pair in pairs for file in pair)
    blamed: dict[File, list[str]] = {}
    for one, other in (*pairs, *(pair[::-1] for pair in pairs)):
        if quarrels[one] >= quarrels[other]:
            blamed.setdefault(one, []).append(other.name)
    ranks, known = {entry.file: entry.rank for entry in index.files}, {fault.file for fault in index.faults}
    for file, others in blamed.items():
        message = (
            f"{file} does not go with {some(others)}: the weights are not their masters, rounded. They are of "
            "different steps or runs. Restore the files of one save."
        )
        if str(file) not in known:
            yield Fault("foreign-file", message, str(file), ranks[file])


def _samples(index: CheckpointIndex) -> Iterator[Sample]:
    for master, weight in _probes(index):
        count = min(PROBE_ELEMENTS, master.numel)
        ours, theirs = master.region_of(weight).span(0, count), master.own().span(0, count)
        holders = {copy.record.file for copy in ours.copies} - {master.file}
        with contextlib.suppress(DamagedError):  # the deep check says what is wrong there
            if count >= FEWEST_PROBED and holders:
                are_unlike, has_nan = _compared(ours, theirs)
                yield Sample(master, sorted(holders, key=str) if are_unlike else [], has_nan)


def _compared(weight: ReadPlan, master: ReadPlan) -> tuple[bool, bool]:
    """Return whether they are unlike, and whether they have a NaN in the same place."""
    ours, theirs = weight.read(), master.read()
    rounded = floats.narrowed(theirs, master.dtype, weight.dtype)
    far = floats.far_apart(ours, rounded, weight.dtype).mean() > 0.5
    are_unlike = bool(far) and not is_fp8_rounding(numbers(theirs, master.dtype), numbers(ours, weight.dtype))
    return are_unlike, bool(floats.both_nan(ours, rounded, weight.dtype).any())


def _probes(index: CheckpointIndex) -> Iterator[tuple[Piece, int]]:
    """For each file of masters and file of their weights, the largest piece of a master, and its weight."""
    table, pairs = index.table, masters_of_weights(index)
    weight_of = {master: weight for weight, master in pairs.items()}
    rows = np.flatnonzero(np.isin(table.tensor, list(weight_of)) & (table.role == Role.PRIMARY))
    weight_files = {
        weight: index.records[table.holders.record[table.holder[table.bounds[weight]]]].file
        for weight in pairs
        if table.tensors[weight].numel
    }
    best: dict[tuple[File, File], Piece] = {}
    for piece in pieces_of(index, rows):
        key = piece.file, weight_files[weight_of[piece.tensor]]
        if piece.numel >= best.setdefault(key, piece).numel:
            best[key] = piece
    return ((piece, weight_of[piece.tensor]) for piece in best.values())


def changed_since_opening(index: CheckpointIndex) -> Iterator[Finding]:
    """Say if what was read when the checkpoint was opened no longer holds. A store is asked about one file only."""
    files, changed = list(dict.fromkeys(record.file for record in index.records)), []
    for file in files if index.store is None else files[:1]:
        try:
            file.require_unchanged()
        except (DamagedError, StoreError) as error:
            if isinstance(error, StoreError) and not file.is_local:
                raise
            changed.append(file)
    if changed:
        names = some([file.name for file in changed])
        message = f"{index.path} has lost or changed {names} since it was opened. Open it again."
        yield Finding("error", "changed-file", message, file=str(changed[0]))


def _unread_files(index: CheckpointIndex) -> Iterator[Finding]:
    """Check the files that no tensor needs, though a resume may."""
    known = {fault.file for fault in index.faults}
    holders = {record.file for record in index.records}
    for file, _, role, rank in index.files:
        if file in holders or str(file) in known:
            continue
        is_spare = role == "other" and file.size and str(file).startswith(f"{index.path}/")
        is_export = EXPORT.fullmatch(file.name) and str(file) != f"{index.path}/{file.name}"  # a subfolder's own model
        if is_spare and not (known or is_export) and registry.is_rank_file(file.name):
            message = f"{file} is no part of this save; an earlier one may have left it. Move it away."
            yield Finding("warning", "leftover-file", message, file=str(file))
        elif damage := sniffing.evident_damage(file):
            yield Finding("warning", "damaged-side-file", f"{damage} No tensor needs it.", None, rank, str(file))
