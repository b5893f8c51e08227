"""Tensors that are fused along their rows in groups, as a QKV holds each key head's queries, key and value together."""

from __future__ import annotations

from collections.abc import Sequence

from ckptlab.view.expressions import Expression, concat, narrow


def fused(parts: Sequence[Expression], groups: int) -> Expression:
    """Join the parts so that each group has its share of the rows of every part in turn."""
    shares = [(part, part.shape[0] // groups) for part in parts]
    return concat([narrow(part, 0, group * rows, rows) for group in range(groups) for part, rows in shares])


def unfused(whole: Expression, rows: Sequence[int], groups: int, at: int) -> Expression:
    """Return the part at position `at` of what `fused` made from parts with these numbers of `rows`."""
    shares = [count // groups for count in rows]
    return concat([narrow(whole, 0, group * sum(shares) + sum(shares[:at]), shares[at]) for group in range(groups)])
