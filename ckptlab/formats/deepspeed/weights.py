"""The weights of a job before they are joined: each name's shards, its stage, and the other names that it has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptlab.core.regions import Shape
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors, storage_ties, tensors_in, unwrapper
from ckptlab.formats.deepspeed.job import DeepSpeedJob, ModelParallelRank
from ckptlab.storage.tensors import StoredTensor


@dataclass
class Weights:
    shards: dict[str, list[StoredTensor | None]] = field(default_factory=dict)  # by tensor rank; None where lost
    shapes: dict[str, list[Shape]] = field(default_factory=dict)  # by tensor rank; of unsaved weights too
    stages: dict[str, int | None] = field(default_factory=dict)  # the stage that owns a name
    ties: dict[str, str] = field(default_factory=dict)
    renamed: dict[tuple[int, str], str] = field(default_factory=dict)  # a stage's own name for a tensor, and ours
    layers: dict[int, Any] = field(default_factory=dict)  # a pipeline's layer files, as one tensor rank saved them
    fp32: frozenset[str] = frozenset()  # the names that `module` has in fp32, if only as placeholders
    unwrap: Callable[[str], str] = str  # drops the prefixes of wrappers

    def name(self, stage: int, saved_name: str) -> str:
        return self.renamed.get((stage, saved_name)) or self.unwrap(saved_name)

    def add(self, by_rank: list[Tensors], stage: int | None) -> None:
        for name in dict.fromkeys(name for tensors in by_rank for name in tensors):
            shards = self.shards[name] = [tensors.get(name) for tensors in by_rank]
            known = next(shard for shard in shards if shard)
            self.shapes[name], self.stages[name] = [(shard or known).shape for shard in shards], stage

    def of_rank(self, tp_rank: int, names: Collection[str]) -> Tensors:
        return {name: shard for name in names if name in self.shards and (shard := self.shards[name][tp_rank])}


def module_of(builder: IndexBuilder, engine: Mapping[str, Any]) -> Tensors:
    return tensors_in(engine.get("module") or {}, builder)


def read_modules(
    builder: IndexBuilder, job: DeepSpeedJob, trained: Collection[str], experts: Sequence[Tensors] = ()
) -> Weights:
    """The weights of a job with no pipeline, from each tensor rank's `module`."""
    modules = [module_of(builder, part.engine) for part in job.parts]
    for module, tensors in zip(modules, experts, strict=False):
        module.update(tensors)
    first, module = next(((p, m) for p, m in zip(job.parts, modules, strict=True) if m), (job.parts[0], {}))
    rename, prefix = unwrapper(module, builder), _optimizer_prefix(trained, module)
    shared = first.engine.get("shared_params") or {}
    weights = Weights(unwrap=lambda name: rename(name if name in module else name.removeprefix(prefix)))
    builder.table.order(map(rename, module))
    modules = [{rename(name): tensor for name, tensor in one.items()} for one in modules]
    weights.fp32 = frozenset(rename(name) for name, tensor in module.items() if tensor.dtype == "float32")
    ties = storage_ties(modules[job.parts.index(first)])
    weights.add([_real(job, p, m, weights, ties) for p, m in zip(job.parts, modules, strict=True)], 0)
    weights.ties = {weights.name(0, alias): weights.name(0, owner) for alias, owner in shared.items()} | ties
    return weights


def _real(
    job: DeepSpeedJob, part: ModelParallelRank, module: Tensors, weights: Weights, aliases: Collection[str]
) -> Tensors:
    """Return a module's tensors without its aliases, and without stage 3's placeholders of shape [0]."""
    buffers = {weights.name(0, name) for name in part.buffer_names}
    return {
        name: tensor
        for name, tensor in module.items()
        if name not in aliases and not (job.partitions_weights and tensor.shape == (0,) and name not in buffers)
    }


def _optimizer_prefix(trained: Collection[str], module: Tensors) -> str:
    """Return the prefix that only the optimizer's names have, as under a wrapper with its own `state_dict`."""
    first = next(iter(trained), "")
    prefixes = ["", *(first[: at + 1] for at, char in enumerate(first) if char == ".")]
    return next((p for p in prefixes if all(name.removeprefix(p) in module for name in trained)), "")
