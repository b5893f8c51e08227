"""The dataframes of a checkpoint or a plan: group-bys of its table of pieces."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ckptlab.basics.collector import collector_paused
from ckptlab.basics.findings import SEVERITIES, Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Ints
from ckptlab.core.table import NO_RANK, Pieces, Role, Table, stage_of_tensors, sum_by
from ckptlab.core.topology import AXES, UNKNOWN
from ckptlab.models.layers import Layers, layers_of
from ckptlab.models.quantised import decoding_names, quantised_weights

TEXT = pd.Index([""]).dtype  # `str`; before pandas 3, `object`
COORDINATES = [f"{axis}_rank" for axis in AXES]


def frame_of(rows: Iterable[Sequence[Any]], dtypes: Mapping[str, Any]) -> pd.DataFrame:
    """Left to guess, pandas gives a column another dtype when it is empty or all missing."""
    cells = pd.DataFrame(list(rows), columns=list(dtypes), dtype=object)
    return cells.assign(**{name: texts(cells[name]) for name in dtypes if dtypes[name] is TEXT}).astype(dtypes)


def texts(values: Iterable[Any]) -> pd.Index:
    """A file's name need not be UTF-8, and pandas holds no other text."""
    cells = list(values)
    with contextlib.suppress(TypeError):  # not all are text
        if "".join(filter(None, cells)).isascii():
            return pd.Index(cells, TEXT)
    return pd.Index([_escaped(v) if isinstance(v, str) and not v.isascii() else v for v in cells], TEXT)


def _few_texts(values: Iterable[str | None]) -> pd.Index:
    """Return `texts` of many values, of which few differ."""
    distinct = defaultdict[str | None, int](itertools.count().__next__)
    picks = np.fromiter(map(distinct.__getitem__, values), np.int64)
    return texts(distinct)[picks]


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def nullable(values: Any) -> pd.arrays.IntegerArray:
    """Negative numbers and None mean unknown."""
    if not isinstance(values, np.ndarray):
        values = np.array([UNKNOWN if value is None else value for value in values], np.int64)
    return pd.arrays.IntegerArray(values.astype(np.int64, copy=False), values < 0)


def in_order(labels: Sequence[str]) -> pd.CategoricalDtype:
    """The dtype of a `layer` column."""
    return pd.CategoricalDtype(labels, ordered=True)


def _categories(labels: Sequence[str], picks: NDArray[Any]) -> pd.Categorical:
    codes, categories = pd.factorize(np.array(labels, object))
    return pd.Categorical.from_codes(codes.astype(np.int32)[picks], texts(categories))


def _objects(values: Iterable[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object)


def _tuples(rows: Ints, lengths: Sequence[int]) -> NDArray[np.object_]:
    return _objects(tuple(row[:n]) for row, n in zip(rows.tolist(), lengths, strict=True))


def _with_unknown(coordinates: Ints) -> Ints:
    """With a last row, which `NO_RANK` picks."""
    return np.vstack([coordinates, np.full(len(AXES), UNKNOWN)])


def _splits(table: Table) -> pd.Index:
    """How each tensor's primaries cut it: on which axes, and whether into flat ranges."""
    primary = table.role == Role.PRIMARY
    used, narrowed = np.zeros((2, len(table.boxes.tensor)), bool)
    used[table.box[primary]] = True
    is_flat = (table.counts > 1) | (table.stop - table.start < table.boxes.size.prod(1)[table.box])
    narrowed[table.box[primary & is_flat]] = True
    cut = np.zeros((len(table.tensors), table.axes + 1), bool)
    signs = np.column_stack([table.boxes.size < table.shapes[table.boxes.tensor], narrowed])
    np.logical_or.at(cut, table.boxes.tensor[used], signs[used])
    words = [*(f"axis {axis}" for axis in range(table.axes)), "flat"]
    codes, kinds = pd.factorize(cut @ (1 << np.arange(len(words))))
    named = [", ".join(word for bit, word in enumerate(words) if kind >> bit & 1) or "whole" for kind in kinds.tolist()]
    return texts(named)[codes]


@collector_paused()
def tensors(index: CheckpointIndex) -> pd.DataFrame:
    """Every part of a quantised weight has its scheme and its name, and the codes have its shape too."""
    table, layers = index.table, layers_of(index.table)
    names = [name for name, states in table.by_name.items() for _ in states]
    numbers = np.array([number for states in table.by_name.values() for number in states.values()], np.int64)
    layer = _layer_numbers(layers, names)
    codes, owners = quantised_weights(index), _few_texts(map(table.ties.get, names))
    weights, numel = list(map({**decoding_names(index), **codes}.get, names)), table.shapes.prod(1)[numbers]
    columns = {
        "name": texts(names),
        "state": texts(table.states)[_state_numbers(table)[numbers]],
        "layer": pd.Categorical.from_codes(layer, dtype=in_order(layers.labels)),
        "shape": _objects(info.shape for info in table.tensors)[numbers],
        "dtype": _few_texts([info.dtype for info in table.tensors])[numbers],
        "numel": numel,
        "bytes": np.where(owners.isna(), numel * table.itemsizes[numbers], 0),
        "split": _splits(table)[numbers],
        "tied_to": owners,
        "scheme": _few_texts([weight and weight.scheme for weight in weights]),
        "logical_name": texts([weight and weight.name for weight in weights]),
        "logical_shape": _objects(weight and weight.shape for weight in map(codes.get, names)),
    }
    return pd.DataFrame(columns).take(np.argsort(layer, kind="stable")).reset_index(drop=True)


def _layer_numbers(layers: Layers, names: Iterable[str]) -> Ints:
    """Return the position of each name's layer in `layers.labels`."""
    position = {label: at for at, label in enumerate(layers.labels)}
    return np.array([position[layers.of[name]] for name in names], np.int64)


def _state_numbers(table: Table) -> Ints:
    """Return the position of each tensor's state in `table.states`."""
    position = {state: at for at, state in enumerate(table.states)}
    return np.array([position[info.state] for info in table.tensors], np.int64)


def _by_state(table: Table, sums: Ints) -> dict[str, Ints]:
    """Name the columns of `sums`, which has one for each state, and add their sum."""
    return {f"{state}_bytes": sums[:, at] for at, state in enumerate(table.states)} | {"bytes": sums.sum(1)}


def layers(table: Table, layers: Layers, coordinates: Ints, parameters: Mapping[str, int]) -> pd.DataFrame:
    count, layer = len(layers.labels), _layer_numbers(layers, [info.name for info in table.tensors])
    sums = np.zeros((count, len(table.states)), np.int64)
    np.add.at(sums, (layer, _state_numbers(table)), table.shapes.prod(1) * table.itemsizes)
    stages = pd.Series(nullable(stage_of_tensors(table, coordinates))).groupby(layer).min().reindex(range(count))
    columns = {
        "layer": pd.Categorical(layers.labels, dtype=in_order(layers.labels)),
        "parameters": sum_by(_layer_numbers(layers, parameters), np.array([*parameters.values()], np.int64), count),
        **_by_state(table, sums),
        "pp_rank": stages.array,
    }
    return pd.DataFrame(columns)


def shards(pieces: Pieces, coordinates: Ints, files: Sequence[str] | None = None) -> pd.DataFrame:
    """`files` has the file of each record; a plan has none."""
    table, places, rank = pieces.table, _with_unknown(coordinates), pieces.rank
    box, boxes = pd.factorize(pieces.box)
    tensors = [table.tensors[tensor] for tensor in table.boxes.tensor[boxes].tolist()]
    ndims = [len(info.shape) for info in tensors]
    columns = {
        "name": _categories([info.name for info in tensors], box),
        "state": _categories([info.state for info in tensors], box),
        "rank": nullable(rank),
        **{column: nullable(places[:, axis][rank]) for axis, column in enumerate(COORDINATES)},
        "role": _categories([role.name.lower() for role in Role], pieces.role),
        "shape": _tuples(table.boxes.size[boxes], ndims)[box],
        "offset": _tuples(table.boxes.offset[boxes], ndims)[box],
        "start": pieces.start,
        "stop": pieces.stop,
        "bytes": pieces.nbytes,
    }
    if files is not None:
        columns["file"] = _categories(files, pieces.record)
    return pd.DataFrame(columns, copy=False)


def ranks(table: Table, coordinates: Ints) -> pd.DataFrame:
    world, states = len(coordinates), _state_numbers(table)[table.tensor]
    sums = np.zeros((world + 1, len(table.states)), np.int64)
    for state in range(len(table.states)):
        sums[:, state] = sum_by(table.holders.rank % (world + 1), table.bytes_by_holder(states == state), world + 1)
    columns = {
        "rank": nullable(np.append(np.arange(world), NO_RANK)),
        **{column: nullable(_with_unknown(coordinates)[:, axis]) for axis, column in enumerate(COORDINATES)},
        **_by_state(table, sums),
    }
    frame = pd.DataFrame(columns)
    return frame if frame["bytes"].iloc[-1] else frame.iloc[:-1].copy()


def record_files(index: CheckpointIndex) -> list[str]:
    labels = {entry.file: entry.label for entry in index.files}
    return [labels[record.file] for record in index.records]


def files(index: CheckpointIndex) -> pd.DataFrame:
    """Views can share their bytes, and zips deflate them, so no record counts for more than its size on disk."""
    table, entries, count = index.table, index.files, len(index.records)
    position = {entry.file: at for at, entry in enumerate(entries)}
    file = np.array([position[record.file] for record in index.records], np.int64)
    on_disk = np.array([record.disk_bytes for record in index.records], np.int64)
    record = table.holders.record  # a lost one is -1, and has no bytes
    payload = np.minimum(sum_by(record, table.bytes_by_holder(table.role == Role.PRIMARY), count), on_disk)
    used = np.minimum(sum_by(record, table.bytes_by_holder(), count), on_disk)
    parts = {"payload_bytes": payload, "copy_bytes": used - payload, "padding_bytes": on_disk - used}
    sums = {column: sum_by(file, values, len(entries)) for column, values in parts.items()}
    link_to = _links(index, sums["payload_bytes"] + sums["copy_bytes"] > 0)
    size = np.array([0 if link else entry.file.size for entry, link in zip(entries, link_to, strict=True)], np.int64)
    unused = {one.file: ", ".join(one.names) or "all" for one in index.unused}
    columns = {
        "file": texts(entry.label for entry in entries),
        "role": texts(entry.role for entry in entries),
        "rank": nullable([entry.rank for entry in entries]),
        "bytes": size,
        **sums,
        "other_bytes": size - sum(sums.values()),
        "link_to": texts(link_to),
        "unused": texts(unused.get(entry.file) for entry in entries),
    }
    return pd.DataFrame(columns)


def _links(index: CheckpointIndex, holds_pieces: NDArray[np.bool_]) -> list[str | None]:
    """For a second name of a file, the first. One that pieces are read from always counts."""
    first: dict[object, str] = {}
    for at in np.argsort(~holds_pieces, kind="stable").tolist():
        entry = index.files[at]
        first.setdefault(entry.file.inode or entry.label, entry.label)
    names = ((first[entry.file.inode or entry.label], entry.label) for entry in index.files)
    return [None if holds or name == own else name for (name, own), holds in zip(names, holds_pieces, strict=True)]


def findings(found: Iterable[Finding]) -> pd.DataFrame:
    """The gravest first."""
    rows = sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))
    return frame_of(rows, dict.fromkeys(Finding._fields, TEXT) | {"rank": "Int64"})
