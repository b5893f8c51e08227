"""Deciding how tensor parallelism cut each tensor, from the best evidence there is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from ckptlab.basics.units import plural, some
from ckptlab.core.index import ModelFacts
from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, Shard, ShardSpec, cut_of, with_axis
from ckptlab.errors import NO_PATH, DamagedError, HintError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.models.conventions import Convention
from ckptlab.models.splits import convention_of, conventional_blocks, conventional_cut, is_vocabulary
from ckptlab.storage.probes import is_constant, largest_difference
from ckptlab.storage.tensors import StoredTensor

Recorded = Callable[[str], ShardSpec | list[Shard] | None]


class Cutter:
    """Joins the tensor-parallel shards of a model.

    `shapes` has each name's shape on every tensor rank, and `values` its shards, where they can be probed.
    `recorded` answers from the files, or with None.
    """

    def __init__(
        self,
        builder: IndexBuilder,
        shapes: Mapping[str, Sequence[Shape]],
        values: Mapping[str, Sequence[StoredTensor | None]],
        model: ModelFacts,
        recorded: Recorded = lambda name: None,
    ) -> None:
        self._builder, self._shapes, self._values, self._model = builder, shapes, values, model
        self._recorded = recorded
        self._first = {name: by_rank[0] for name, by_rank in shapes.items()}
        self._assumed: dict[str, list[str]] = defaultdict(list)
        self._drift: dict[str, float] = {}

    @cached_property
    def _convention(self) -> Convention:
        """Found only if something is cut, as it takes loading every family."""
        return convention_of(self._shapes, self._model)

    def shards(self) -> dict[str, list[Shard]]:
        """Return each name's shard on every tensor rank, and give the builder the cuts and the assumptions."""
        shards = {name: self._join(name, shapes) for name, shapes in self._shapes.items()}
        self._builder.shards |= shards
        self._require_hints_used()
        self._state_assumptions()
        return shards

    def _require_hints_used(self) -> None:
        """Refuse a hint about fused tensors if it fits no name, and may be meant for one that we do not know."""
        hints, cuts = self._builder.hints, self._builder.cuts
        rules = {name: self._convention.rule(name) for name, cut in cuts.items() if cut.axis is not None}
        unknown = [name for name, rule in rules.items() if rule is None and len(cuts[name].blocks) == 1]
        fused = {rule.fused for rule in rules.values() if rule}
        unused = {
            "gated": hints.gated and not fused & {"maybe_gated", "pair"},
            "qkv_layout": hints.qkv_layout == "blocks" and "qkv" not in fused,
        }
        if unknown and (hint := next(filter(unused.get, unused), None)):
            cause = f"The hint {hint!r} fits no name of {self._builder}: nothing says which of {some(unknown)} is fused"
            advice = "Without it, shards are joined as they are, which leaves a fused tensor's parts interleaved."
            raise HintError(f"{cause}. {advice}", self._builder, hint)

    def _join(self, name: str, shapes: Sequence[Shape]) -> list[Shard]:
        if len(shapes) == 1:
            return [Shard.entire(shapes[0])]
        recorded = REPLICATED if name in self._builder.summed else self._recorded(name)
        if isinstance(recorded, list):
            if [shard.shape for shard in recorded] != list(shapes):
                advice = "Are they of one save?"
                raise DamagedError(f"the shards of {name!r} differ from their saved map. {advice}", NO_PATH)
            self._builder.cuts[name] = cut_of(recorded)
            return recorded
        cut = self._builder.cuts[name] = self._cut(name, recorded)
        others = {shape if cut.axis is None else with_axis(shape, cut.axis, 0) for shape in shapes}
        if len(others) > 1 or not all(cut.fits(shape) for shape in shapes):
            how = "replicas" if cut.axis is None else f"{plural(len(cut.blocks), 'block')} on axis {cut.axis}"
            found, hints = some([str(shape) for shape in shapes]), ("split_axis", "qkv_layout", "heads", "kv_heads")
            cause = f"{self._builder}: the shards of {name!r} have shapes {found}, which cannot be {how}"
            raise HintError(f"{cause}. Check the hints {', '.join(map(repr, hints))}.", self._builder, *hints)
        if cut.axis is None and name not in self._builder.summed and (difference := self._difference(name)):
            self._drift[name] = difference
        return cut.join(shapes)

    def _cut(self, name: str, recorded: ShardSpec | None) -> ShardSpec:
        cut = recorded or self._proved(name) or self._hinted(name) or self._conventional(name)
        if cut.axis is None or len(cut.blocks) > 1:
            return cut
        rule = self._convention.rule(name)
        blocks = conventional_blocks(name, self._first, self._convention, self._model)
        if rule and rule.fused == "qkv" and self._model.qkv_layout is None:
            self._assumed["qkv"].append(name)
        elif rule and rule.fused != "qkv" and len(blocks) > 1 and self._model.gated is None:
            self._assumed["gated"].append(name)
        return ShardSpec(cut.axis, blocks)

    def _proved(self, name: str) -> ShardSpec | None:
        """Return the cut that the shapes prove: shards that differ in shape were cut on the axis where they differ."""
        axes = [axis for axis, sizes in enumerate(zip(*self._shapes[name], strict=False)) if len(set(sizes)) > 1]
        return ShardSpec(axes[0]) if axes else None if self._first[name] else REPLICATED

    def _hinted(self, name: str) -> ShardSpec | None:
        hints = self._builder.hints
        if hints.split_axis is None:
            return None
        cut = ShardSpec(hints.axis_of(name))
        convention = conventional_cut(name, self._first, self._convention, self._model)
        if not hints.mentions_axis(name) and convention != REPLICATED and self._difference(name):
            cause = f"{self._builder}: {name!r} differs between tensor ranks, so it is not replicated"
            advice = "the hint 'split_axis' leaves it out. Add its axis, or None to take the first rank's."
            raise HintError(f"{cause}, but {advice}", self._builder, "split_axis")
        return cut

    def _conventional(self, name: str) -> ShardSpec:
        cut = conventional_cut(name, self._first, self._convention, self._model)
        shards = self._probeable(name)
        same = bool(shards) and not self._difference(name)
        if same and not is_constant(shards[0]) and (cut in (None, REPLICATED) or self._has_whole_vocabulary(name)):
            return REPLICATED  # proved: no two shards of a trained tensor are equal
        if cut is None and same and len(self._first[name]) == 1:
            cut = REPLICATED
        if cut is None or (cut.axis is not None and same and not is_constant(shards[0])):
            cause = "nothing says how it is cut" if cut is None else "it is usually cut, but its shards are equal"
            found = f"{self._builder} has {name!r} on {len(self._shapes[name])} tensor ranks, and {cause}"
            advice = "Give the hint 'split_axis': the axis of every tensor that is cut, by name or pattern."
            raise HintError(f"{found}. {advice}", self._builder, "split_axis")
        self._assumed["axis"].append(name)
        return ShardSpec(cut.axis)

    def _has_whole_vocabulary(self, name: str) -> bool:
        return is_vocabulary(name, self._convention) and self._first[name][0] == self._model.vocab_size

    def _probeable(self, name: str) -> list[StoredTensor]:
        shards = [tensor for tensor in self._values.get(name, ()) if tensor]
        return shards if len(shards) > 1 and len({tensor.shape for tensor in shards}) == 1 else []

    def _difference(self, name: str) -> float:
        shards = self._probeable(name)
        return largest_difference(shards) if shards else 0.0

    def _state_assumptions(self) -> None:
        assume = self._builder.assume
        if names := self._assumed["axis"]:
            assume(
                f"The files do not say how {plural(len(names), 'tensor')} ({some(names, 2)}) were cut across tensor "
                f"ranks; the usual cut for such names ({self._convention.name}) is used. The hint 'split_axis' "
                "overrides it.",
                hint="split_axis",
            )
        if names := self._assumed["qkv"]:
            orders = {"per_head": "one head after another", "blocks": "its Q, then its K, then its V"}
            usual = self._convention.qkv_layout
            other = next(layout for layout in orders if layout != usual)
            assume(
                f"Each rank's fused QKV ({some(names, 1)}) is read as {orders[usual]}; the files "
                f"cannot tell. If a rank holds {orders[other]}, give the hint qkv_layout={other!r}.",
                hint="qkv_layout",
            )
        if names := self._assumed["gated"]:
            assume(
                f"By its width, {some(names, 1)} is gated, and each rank is read as holding its half of the gate, "
                "then of the up projection. The hint gated=False joins the shards as they are.",
                hint="gated",
            )
        if self._drift:
            worst = max(self._drift, key=self._drift.__getitem__)
            assume(
                f"{plural(len(self._drift), 'replicated tensor')} differ between tensor ranks, by "
                f"{self._drift[worst]:.3g} or more in {worst}. The first rank's copy is used. If they are cut, not "
                "replicated, give the hint 'split_axis'."
            )
