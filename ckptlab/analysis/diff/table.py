"""The dataframe of a diff."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from ckptlab.analysis.diff.batched_scans import Inquiry, pursue
from ckptlab.analysis.diff.chunks import DiffStats
from ckptlab.analysis.diff.kinds import Verdict, Vocabulary, judge
from ckptlab.analysis.diff.sides import Side, matches
from ckptlab.analysis.frames import TEXT, frame_of, in_order
from ckptlab.engine.options import JobOptions
from ckptlab.view.expressions import Expression

SIZES = {"differing": "Int64", "max_abs_diff": "float64", "diff_norm": "float64", "relative_diff": "float64"}
FACTS = {"name": TEXT, "state": TEXT, "shape": object, "dtype": TEXT}
COLUMNS = {"name": TEXT, "layer": object, "kind": TEXT, "detail": TEXT, **SIZES}
COLUMNS |= {f"{fact}_{side}": dtype for side in "ab" for fact, dtype in FACTS.items()}


def diff(a: Side, b: Side, options: JobOptions) -> pd.DataFrame:
    matched = list(matches(a, b))
    inquiries: dict[tuple[Expression, Expression], Inquiry[Verdict]] = {}  # a tie's names share one
    for _, ours, theirs in matched:
        if ours is not None and theirs is not None:
            vocabulary = _vocabulary(a, ours, b, theirs)
            pair = a.tensors[ours], b.tensors[theirs]
            inquiries[pair] = judge(*pair, vocabulary)
    verdicts = dict(
        zip(inquiries, pursue(list(inquiries.values()), [*a.view.files, *b.view.files], options), strict=True)
    )
    rows, layers = [], {**b.layers.of, **a.layers.of}
    for name, ours, theirs in matched:
        if ours is None or theirs is None:
            verdict = Verdict("only_b" if ours is None else "only_a")
        else:
            verdict = verdicts[a.tensors[ours], b.tensors[theirs]]
        facts = *_facts(a, ours), *_facts(b, theirs)
        rows.append((name, layers[name], verdict.kind, verdict.detail, *_sizes(verdict.gap), *facts))
    frame = frame_of(rows, COLUMNS | {"layer": in_order(_layer_order(a, b))})
    return frame.sort_values("layer", kind="stable", ignore_index=True)


def _vocabulary(a: Side, ours: str, b: Side, theirs: str) -> Vocabulary | None:
    if not (a.has_vocabulary(ours) or b.has_vocabulary(theirs)):
        return None
    return Vocabulary(0, frozenset(filter(None, (side.view.index.model.vocab_size for side in (a, b)))))


def _layer_order(a: Side, b: Side) -> list[str]:
    """A layer that only `b` has follows the one that it follows there."""
    labels, at = list(a.layers.labels), 0
    for label in b.layers.labels:
        if label not in labels:
            labels.insert(at, label)
        at = labels.index(label) + 1
    return labels


def _sizes(gap: DiffStats | None) -> tuple[Any, ...]:
    if gap is None:
        return None, math.nan, math.nan, math.nan
    if gap.broken:  # it must never look small
        return int(gap.differing), math.inf, math.inf, math.inf
    relative = gap.norm / gap.norm_a if gap.norm_a else math.inf if gap.norm else 0.0
    return int(gap.differing), float(gap.largest), float(gap.norm), relative


def _facts(side: Side, name: str | None) -> tuple[Any, ...]:
    if name is None:
        return (None,) * 4
    return name, *side.view.states[name], side.tensors[name].shape, side.tensors[name].dtype
