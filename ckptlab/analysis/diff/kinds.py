"""The kind of a difference. Sizes only suggest a kind; it is reported once it has held for every element."""

from __future__ import annotations

import math
from typing import NamedTuple

from ckptlab.analysis.diff import chunks, moves
from ckptlab.analysis.diff.batched_scans import Inquiry, Question, box, holds_throughout
from ckptlab.analysis.diff.chunks import DiffStats
from ckptlab.basics.units import plural
from ckptlab.core.regions import Shape
from ckptlab.core.shards import with_axis
from ckptlab.engine.scan import Scan
from ckptlab.storage.dtypes import DTYPES, TRAINING_FLOATS, itemsize
from ckptlab.view.expressions import Expression

# The gap between 1 and the next number. In fp64, sums are less exact than elements.
EPSILON = {name: max(2.0 ** -DTYPES[name].mantissa, 1e-12) for name in TRAINING_FLOATS}
NORM_NOISE = 1e-10  # of a sum in fp64, taken in another order


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    gap: DiffStats | None = None  # None where elements do not pair up

    def noting(self, text: str) -> Verdict:
        return self._replace(detail="; ".join(filter(None, (self.detail, text))))


class Vocabulary(NamedTuple):
    """The axis of a tensor that has an entry for each token."""

    axis: int
    sizes: frozenset[int]  # without padding, as far as the two sides know


def judge(a: Expression, b: Expression, vocabulary: Vocabulary | None) -> Inquiry[Verdict]:
    ours, theirs = a.shape, b.shape
    tokens = _tokens(ours, theirs, vocabulary)
    if ours != theirs:
        if (dtype := _common_dtype(a, b)) and (yield from moves.is_transposed(a, b, dtype)):
            return Verdict("transposed", _as(a, b, dtype))
        return (yield from _resized(a, b, tokens, vocabulary))
    verdict = yield from _in_place(a, b, ours)
    if verdict.kind != "changed":
        return verdict
    if tokens and tokens != ours and (inner := (yield from _in_place(a, b, tokens))).kind in ("equal", "rounding"):
        return _padded(inner, tokens)
    return (yield from _moved(a, b, verdict))


def _tokens(ours: Shape, theirs: Shape, vocabulary: Vocabulary | None) -> Shape | None:
    """The part that is not padding, if the sides agree on it."""
    if vocabulary is None or len(vocabulary.sizes) != 1:
        return None
    axis, (size,) = vocabulary
    if axis >= min(len(ours), len(theirs)) or size > min(ours[axis], theirs[axis]):
        return None
    return part if (part := with_axis(ours, axis, size)) == with_axis(theirs, axis, size) else None


def _padded(inner: Verdict, part: Shape) -> Verdict:
    kind = "padding" if inner.kind == "equal" else inner.kind
    return inner._replace(kind=kind).noting(f"all beyond {part} is padding")


def _resized(a: Expression, b: Expression, tokens: Shape | None, vocabulary: Vocabulary | None) -> Inquiry[Verdict]:
    if tokens:
        return _padded((yield from _in_place(a, b, tokens)), tokens)
    ours, theirs = a.shape, b.shape
    axes = [axis for axis, (m, n) in enumerate(zip(ours, theirs, strict=False)) if m != n]
    if len(ours) != len(theirs) or len(axes) != 1 or not (a.numel and b.numel):
        return Verdict("changed", "the shapes differ")
    (axis,), part, longer = axes, min(ours, theirs), a if ours > theirs else b
    inner = yield from _in_place(a, b, part)
    extra = with_axis(part, axis, longer.shape[axis] - part[axis]), with_axis((0,) * len(part), axis, part[axis])
    new_tokens = vocabulary is not None and len(vocabulary.sizes) > 1
    if not new_tokens and (yield from holds_throughout(chunks.all_zero, box(longer, *extra))):
        return _padded(inner, part)
    advice = "if the rest is padding, give the hint vocab_size" if vocabulary and not vocabulary.sizes else ""
    return Verdict("changed", f"the shapes differ; their common {part}: {inner.kind}", inner.gap).noting(advice)


def _in_place(a: Expression, b: Expression, part: Shape) -> Inquiry[Verdict]:
    """Judge the corner `part` of two tensors, by the kinds of difference that move no element."""
    inputs, same_dtype = (box(a, part), box(b, part)), a.dtype == b.dtype
    if same_dtype and a.is_copy and b.is_copy and (yield from holds_throughout(chunks.same_bytes, *inputs, raw=True)):
        return Verdict("equal", "", DiffStats())
    gap = yield Question(
        [Scan(chunks.gap, inputs)], DiffStats(), lambda sofar, _, new: sofar.merged(DiffStats(*new.tolist()))
    )
    if gap.broken:
        return Verdict("changed", f"NaN or infinity differs in {plural(int(gap.broken), 'element')}", gap)
    if not gap.differing:
        return Verdict("equal", "", gap) if same_dtype else Verdict("rounding", "the values are the same", gap)
    if not gap.not_finite and not (gap.norm_a and gap.norm_b) and gap.norm:
        return Verdict("zeros", f"{'b' if gap.norm_a else 'a'} is all zeros", gap)
    if rounding := (yield from _rounding(a, b, part)):
        return Verdict("rounding", rounding, gap)
    if factor := (yield from _factor(a, b, part, gap)):
        return Verdict("scaled", f"b is a times {factor:.7g}", gap)
    return Verdict("changed", "", gap)


def _rounding(a: Expression, b: Expression, part: Shape) -> Inquiry[str | None]:
    """Say which side is the other rounded, and to what dtype. The rounded side may have been widened again."""
    for exact, rounded, words in ((a, b, "b is a"), (b, a, "a is b")):
        ours, theirs = exact.dtype, rounded.dtype
        if ours not in TRAINING_FLOATS or "float" not in theirs:
            continue
        narrower = [dtype for dtype in TRAINING_FLOATS if itemsize(dtype) < itemsize(theirs)]
        for dtype in (theirs, *narrower):
            test = chunks.Rounded(chunks.all_same, dtype, both=False)
            if dtype != ours and (yield from holds_throughout(test, box(exact, part), box(rounded, part))):
                return f"{words} rounded to {dtype}"
    return None


def _factor(a: Expression, b: Expression, part: Shape, gap: DiffStats) -> Inquiry[float | None]:
    """Return the factor by which `b` is `a` scaled, if there is one.

    Any one element is a multiple of another, and a factor next to 1 cannot be told from noise.
    """
    dtypes = a.dtype, b.dtype
    if not {*dtypes} <= {*TRAINING_FLOATS} or gap.differing < 2 or not gap.norm_a:
        return None
    tolerance, size = 2 * max(EPSILON[dtype] for dtype in dtypes), gap.norm_b / gap.norm_a
    for factor in (size, -size):
        test = chunks.IsMultiple(factor, tolerance, DTYPES[b.dtype].smallest)
        if abs(factor - 1) > 2 * tolerance and (yield from holds_throughout(test, box(a, part), box(b, part))):
            return factor
    return None


def _moved(a: Expression, b: Expression, changed: Verdict) -> Inquiry[Verdict]:
    dtype, gap = _common_dtype(a, b), changed.gap or DiffStats()
    noise = EPSILON[dtype] if dtype and a.dtype != b.dtype else NORM_NOISE
    if dtype is None or not (gap.broken or math.isclose(gap.norm_a, gap.norm_b, rel_tol=noise)):  # a move keeps it
        return changed
    if (yield from moves.is_transposed(a, b, dtype)):
        return Verdict("transposed", _as(a, b, dtype), gap)
    if found := (yield from moves.reordering(a, b, dtype)):
        return Verdict("reordered", f"{found[1]:,} blocks along axis {found[0]}", gap).noting(_as(a, b, dtype))
    return changed


def _common_dtype(a: Expression, b: Expression) -> str | None:
    """Return the dtype in which moved elements can be compared: the coarser of the two."""
    dtypes = {a.dtype, b.dtype}
    if len(dtypes) == 1:
        return a.dtype
    return max(dtypes, key=EPSILON.__getitem__) if dtypes <= {*TRAINING_FLOATS} else None


def _as(a: Expression, b: Expression, dtype: str) -> str:
    return "" if a.dtype == b.dtype else f"once rounded to {dtype}"
