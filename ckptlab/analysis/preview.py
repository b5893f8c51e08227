"""A reshape preview: what would move between two tables, and what stands in the way."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ckptlab.analysis.findings import Finding
from ckptlab.analysis.frames import nullable
from ckptlab.analysis.schemes import blocks_of, whole_shapes
from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.overlap import overlaps
from ckptlab.layout.placement import Scheme
from ckptlab.layout.regions import Ints
from ckptlab.layout.table import UNNAMED, WEIGHT, Table, sum_by
from ckptlab.units import plural, some


def transfers(source: Table, target: Table, origins: Ints, world: int) -> pd.DataFrame:
    """The bytes of each target rank, by the rank that saved their primary. `world` counts the target's ranks."""
    itemsizes = np.array([info.itemsize for info in target.tensors], np.int64)
    pairs, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for overlap in overlaps(source, target, origins):
        pair = source.rank[overlap.source].astype(np.int64) * world + target.rank[overlap.target]
        pair, size = _totals(pair, overlap.count * itemsizes[target.tensor[overlap.target]])
        pairs.append(pair)
        sizes.append(size)
    pair, size = _totals(np.concatenate(pairs), np.concatenate(sizes))
    frame = pd.DataFrame({"source_rank": nullable(pair // world), "target_rank": pair % world, "bytes": size})
    return frame.sort_values(["source_rank", "target_rank"], ignore_index=True)


def _totals(keys: Ints, values: Ints) -> tuple[Ints, Ints]:
    codes, distinct = pd.factorize(keys)
    return distinct, sum_by(codes, values, len(distinct))


def problems(snapshot: Snapshot, scheme: Scheme) -> Iterator[Finding]:
    if scheme.grid.tp != (snapshot.topology.tp or 1):
        yield from _tensor_problems(snapshot, scheme)
    yield from _pipeline_problems(snapshot, scheme)
    if scheme.grid.ep != (snapshot.topology.ep or 1):
        yield Finding("error", "no-experts", f"ep={scheme.grid.ep}, but no experts are known. Leave ep out.")
    if UNNAMED in snapshot.table.states:
        yield Finding(
            "warning",
            "unnamed-state",
            "Some optimizer state is tied to no parameter, so it is only spread evenly. "
            "The hint 'optimizer_groups' names it.",
        )
    elif scheme.zero_stage and snapshot.table.states == [WEIGHT]:
        yield Finding("info", "weights-only", "The source has no optimizer state, so these sizes are of weights alone.")
    for assumption in snapshot.assumptions:
        yield Finding("warning", "assumption", assumption.text)


def _divisors(number: int) -> str:
    return some([str(degree) for degree in range(1, min(number, 256) + 1) if not number % degree], 9)


def _tensor_problems(snapshot: Snapshot, scheme: Scheme) -> Iterator[Finding]:
    tp, model, before = scheme.grid.tp, snapshot.model, whole_shapes(snapshot)
    advice = f"Choose tp from {_divisors(model.kv_heads or 1)}."
    if model.heads and model.heads % tp:
        yield Finding("error", "heads", f"tp={tp} does not divide the {model.heads} attention heads. {advice}")
    elif model.kv_heads and model.kv_heads % tp:
        yield Finding("error", "kv-heads", f"tp={tp} does not divide the {model.kv_heads} key/value heads. {advice}")
    elif not model.heads and tp > 1:
        message = f"The number of heads is not saved, so tp={tp} may cut through one. Give the hint 'heads'."
        yield Finding("warning", "heads-unknown", message)
    if names := [name for name, cut in scheme.cuts.items() if not cut.fits(scheme.shapes[name], tp)]:
        first = f"{names[0]} has {scheme.shapes[names[0]][scheme.cuts[names[0]].axis or 0]} on that axis"
        message = f"tp={tp} does not divide {plural(len(names), 'tensor')} where they are cut: {first}."
        yield Finding("error", "uneven-cut", f"{message} Choose another tp.", names[0])
    if names := [name for name, shape in scheme.shapes.items() if shape != before[name]]:
        rows = f"from {before[names[0]][0]:,} to {scheme.shapes[names[0]][0]:,} rows"
        yield Finding("info", "vocabulary", f"The vocabulary of {model.vocab_size:,} is padded anew, {rows}.", names[0])
    if names := [name for name, cut in scheme.cuts.items() if cut.axis is not None and name not in snapshot.cuts]:
        message = f"The cut of {plural(len(names), 'tensor')} ({some(names, 2)}) is only the usual one for such names."
        yield Finding("warning", "assumed-cut", f"{message} The hint 'split_axis' overrides it.", names[0])
    if tp > 1 and (names := [name for name in scheme.shapes if name not in scheme.cuts]):
        message = f"Nothing says how to cut {plural(len(names), 'tensor')} ({some(names, 2)}); each rank gets a copy."
        yield Finding("warning", "unknown-cut", f"{message} The hint 'split_axis' overrides it.", names[0])


def _pipeline_problems(snapshot: Snapshot, scheme: Scheme) -> Iterator[Finding]:
    pp, blocks = scheme.grid.pp, len(blocks_of(snapshot, scheme.shapes))
    if pp > max(blocks, 1) and pp != snapshot.topology.pp:
        message = f"pp={pp} is more stages than the model's {plural(blocks, 'block')}."
        yield Finding("error", "stages", f"{message} Choose pp up to {max(blocks, 1)}.")
    if pp > 1 and (scheme.zero_stage or 0) > 1:
        message = f"DeepSpeed's pipeline does not run with ZeRO stage {scheme.zero_stage}."
        yield Finding("error", "zero-with-pipeline", f"{message} Choose stage 0 or 1, or pp=1.")
