"""A pipeline's stages in the words of Megatron's `args`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import even_widths
from ckptlab.formats.megatron import names
from ckptlab.formats.megatron.job import recorded_degrees
from ckptlab.sharding.plan import ShardingPlan

FIRST, LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
LAYOUT, VIRTUAL = "pipeline_model_parallel_layout", "virtual_pipeline_model_parallel_size"
EVEN: dict[str, Any] = {
    **dict.fromkeys((FIRST, LAST, LAYOUT, VIRTUAL)),
    **dict.fromkeys(("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
    "standalone_embedding_stage": False,
}


def virtual_stages(plan: ShardingPlan) -> dict[str, int]:
    """Return each name's chunk. The model runs through every stage's first chunk, and starts again at stage 0."""
    chunks, chunk, before = {}, 0, 0
    for name in plan.shapes:
        chunk, before = chunk + (plan.stages[name] < before), plan.stages[name]
        chunks[name] = chunk
    return chunks


def layers_per_stage(plan: ShardingPlan) -> list[int]:
    layers = {layer: stage for name, stage in plan.stages.items() if (layer := names.layer_of(name))}
    counts = Counter(stage for (stack, _), stage in layers.items() if stack != names.PREDICTION_STACK)
    return [counts[stage] for stage in range(plan.grid.pp)]


def dealt(held: Collection[str], pp: int) -> dict[str, int]:
    """Give each name a stage, as evenly as Megatron's flags allow: only the first and the last stage may differ."""
    layers = names.layer_counts(held).get(names.DECODER_STACK, 0)
    middle = round(layers / pp)
    if layers - middle * (pp - 2) < 2:
        middle = layers // pp
    first, last = even_widths(layers - middle * (pp - 2), 2)
    counts = [layers] if pp == 1 else [first, *[middle] * (pp - 2), last]
    by_layer = [stage for stage, count in enumerate(counts) for _ in range(count)]

    def stage_of(name: str) -> int:
        stack, number = names.layer_of(name) or ("", 0)
        return by_layer[number] if stack == names.DECODER_STACK else 0 if name.startswith("embedding.") else pp - 1

    return {name: stage_of(name) for name in held}


def stage_args(index: CheckpointIndex, plan: ShardingPlan) -> Mapping[str, Any] | None:
    """What changes in `args`; None if the release that saved them has no words for these stages."""
    args, counts = index.training.config, layers_per_stage(plan)
    if plan.grid.pp == recorded_degrees(args).pp and plan.stages.items() <= index.stages.items():
        return {}
    if any(virtual_stages(plan).values()):
        return None if args else {}
    if len(set(counts)) == 1 or not args:
        return EVEN
    if len(set(counts[1:-1])) < 2 and FIRST in args:
        return EVEN | {FIRST: counts[0], LAST: counts[-1]}
    if LAYOUT in args and not args.get("mtp_num_layers"):
        return EVEN | {LAYOUT: "E" + "|".join("t" * count for count in counts) + "L"}
    return None
