"""A pipeline's layer files, and which stage each belongs to. The files themselves don't say."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors, storage_ties, tensors_in
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed.job import DeepSpeedJob
from ckptlab.formats.deepspeed.unpartitioned import plain_optimizer
from ckptlab.formats.deepspeed.weights import Weights
from ckptlab.storage.probes import is_constant, largest_difference, rounds_to
from ckptlab.storage.tensors import StoredTensor

TIED = "tied_modules."
LayerFiles = dict[int, list[Tensors]]  # by number, then by tensor rank; keyed as in the file
MasterOf = Callable[[int, str], StoredTensor | None]  # the start of a master, by stage and name


def load_layers(builder: IndexBuilder, job: DeepSpeedJob) -> tuple[LayerFiles, dict[int, Any]]:
    """Return the tensors of the layer files, and each layer's object as it was saved."""
    objects: dict[int, Any] = {}
    found = builder.folder.matching(names.LAYER)
    layers: LayerFiles = {int(match["layer"]): [{} for _ in range(job.grid.tp)] for match, _ in found}
    present = set()
    for (match, file), saved in zip(found, builder.load_all([(f, None) for _, f in found], "weights"), strict=True):
        number, tp_rank = int(match["layer"]), int(match["tensor"] or 0)
        if tp_rank >= job.grid.tp:
            builder.fault("stray-file", f"{file} is of no tensor rank of this job. Move it away.", file)
            continue
        present.add((number, tp_rank))
        objects.setdefault(number, saved)
        layers[number][tp_rank] = tensors_in(saved or {}, file)
    for number in layers:
        for tp_rank in range(job.grid.tp):
            if (number, tp_rank) not in present:
                builder.missing(names.layer(number, tp_rank))
    if not layers:
        builder.missing("layer_*-model_states.pt")
    return dict(sorted(layers.items())), objects


def layer_weights(layers: LayerFiles) -> Weights:
    """Return the weights under DeepSpeed's own names, `<layer>.<key>`, with no stages yet."""
    weights = Weights()
    for number, by_rank in layers.items():
        named = [{f"{number}.{key}": tensor for key, tensor in tensors.items()} for tensors in by_rank]
        ties = storage_ties(named[0])
        weights.add([{name: t for name, t in tensors.items() if name not in ties} for tensors in named], None)
        weights.ties |= ties
    return weights


def _number(name: str) -> int | None:
    head = name.partition(".")[0]
    return int(head) if head.isdecimal() else None


def match_tied_modules(
    builder: IndexBuilder, layers: LayerFiles, weights: Weights, held: Sequence[Sequence[str]], master_of: MasterOf
) -> None:
    """Give each `tied_modules.<module>.<key>` the name that it has in a layer file.

    `held` has the names that each stage's engine lists. A later stage holds the whole tied module, and writes a
    file for it only if it runs it as a layer.
    """
    numbered = {_number(name) for stage in held for name in stage}
    free = [number for number, by_rank in layers.items() if number not in numbered and any(by_rank)]
    homes: dict[str, int] = {}
    for stage, saved_names in enumerate(held):
        for module in dict.fromkeys(name.split(".")[1] for name in saved_names if name.startswith(TIED)):
            prefix = f"{TIED}{module}."
            keys = [name.removeprefix(prefix) for name in saved_names if name.startswith(prefix)]
            fitting = [n for n in free if all(f"{n}.{key}" in weights.shards for key in keys)]
            if module in homes or len(fitting) > 1:
                masters = {key: master_of(stage, prefix + key) for key in keys}
                fitting = [n for n in fitting if _rounds(masters, layers[n][0])]
            if not fitting and module not in homes:
                builder.missing(f"layer_*-model_states.pt of the tied module {module!r}")
                continue
            number = fitting[0] if fitting else homes[module]
            home = homes.setdefault(module, number)
            free = [other for other in free if other != number]
            for key in keys:
                weights.renamed[stage, prefix + key] = f"{number}.{key}"
                weights.ties[prefix + key] = f"{home}.{key}"
                if number != home and _same(weights, f"{number}.{key}", f"{home}.{key}"):
                    weights.ties[f"{number}.{key}"] = f"{home}.{key}"


def _rounds(masters: Mapping[str, StoredTensor | None], layer: Tensors) -> bool:
    return all(rounds_to(master, layer[key]) for key, master in masters.items() if master and key in layer)


def _same(weights: Weights, name: str, other: str) -> bool:
    """Say whether two layers' tensors are equal. Stages keep only the tied attribute of a tied module so."""
    ours, theirs = weights.shards[name][0], weights.shards.get(other, [None])[0]
    if not ours or not theirs or ours.shape != theirs.shape:
        return False
    return not is_constant(ours) and not largest_difference([ours, theirs])


def assign_stages(
    builder: IndexBuilder, job: DeepSpeedJob, layers: LayerFiles, weights: Weights, held: Sequence[Sequence[str]]
) -> None:
    stages: dict[int | None, int] = {}
    for stage, saved_names in enumerate(held):
        for saved_name in saved_names:
            stages.setdefault(_number(weights.name(stage, saved_name)), stage)
    for number in stages.keys() - layers.keys():
        if number is not None:
            builder.missing(names.layer(number, 0 if job.grid.tp > 1 else None), job.grid.rank(0, stages[number]))
    stages = _stages_by_size(builder, job, weights) | stages
    for number in layers:  # a layer that nothing trains lies between its neighbours
        before = max((stage for n, stage in stages.items() if n is not None and n <= number), default=0)
        after = min((stage for n, stage in stages.items() if n is not None and n >= number), default=job.grid.pp - 1)
        known = stages.get(number, before if before == after else None)
        weights.stages |= {name: known for name in weights.shards if _number(name) == number}
    for match, file in builder.folder.matching(names.LAYER):
        owner = next((s for name, s in weights.stages.items() if _number(name) == int(match["layer"])), None)
        rank = None if owner is None else job.grid.rank(int(match["tensor"] or 0), owner)
        builder.note(file, "weights", rank)


def _stages_by_size(builder: IndexBuilder, job: DeepSpeedJob, weights: Weights) -> dict[int | None, int]:
    """Find each layer's stage from the sizes of the stages' optimizers, since without ZeRO nothing names it."""
    optimizers = [plain_optimizer(parts[0].engine.get("optimizer")) for parts in job.stages()]
    shapes = [[slot.shape for slots in one.slots for slot in slots] if one else [None] for one in optimizers]
    if any(None in stage for stage in shapes):
        return {}
    totals = [sum(math.prod(shape or ()) for shape in stage) for stage in shapes]
    buffers = {name for part in job.parts for name in part.buffer_names}
    sizes: Counter[int | None] = Counter()
    for name in weights.shards.keys() - buffers:
        sizes[_number(name)] += math.prod(weights.shapes[name][0])
    numbers = sorted(number for number, size in sizes.items() if number is not None and size)
    spare = sum(totals) - sizes.total()
    if spare and numbers and spare == sizes[numbers[0]] and job.grid.pp > 1:  # the last stage holds a tied first layer
        totals[-1], spare = totals[-1] - spare, 0
        weights.renamed |= {(job.grid.pp - 1, TIED + n): n for n in weights.shards if _number(n) == numbers[0]}
    if spare > 0:
        builder.missing(f"layer_*-model_states.pt of {spare:,} parameters that the optimizer has")
    stages: dict[int | None, int] = {}
    stage = 0
    for number in numbers:
        while stage < len(totals) - 1 and not totals[stage]:
            stage += 1
        totals[stage] -= sizes[number]
        stages[number] = stage
    return {} if any(totals) else stages
