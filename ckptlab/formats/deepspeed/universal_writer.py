"""Writing a universal checkpoint: whole tensors by name, which DeepSpeed loads at any degrees and stage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.shards import REPLICATED, Shard, with_axis
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.deepspeed import names
from ckptlab.formats.deepspeed.claims import MASTER_FILE, OPTIMIZER, PARAMETERS
from ckptlab.formats.deepspeed.framework_state import DeepSpeedTag
from ckptlab.formats.deepspeed.target import DeepSpeedTarget
from ckptlab.formats.deepspeed.universal import OURS, VERSION
from ckptlab.formats.output import NewTensor, Writer, torch_save
from ckptlab.models.splits import convention_of, is_vocabulary
from ckptlab.sharding.plan import ShardingPlan, Share
from ckptlab.storage.containers.pickling import instance
from ckptlab.storage.containers.unpickling import Size
from ckptlab.view.expressions import sharded
from ckptlab.view.view import View

MAX_NAME_BYTES = 255


def problems(view: View, plan: ShardingPlan) -> Iterator[Finding]:
    index, target = view.index, DeepSpeedTarget(view, plan)
    for name in map(target.engine_name, plan.trained):
        if name in ("", ".", "..", OPTIMIZER) or "/" in name or "\0" in name or len(name.encode()) > MAX_NAME_BYTES:
            yield Finding("error", "name", f"{name!r} cannot be the name of a folder. Use format='dcp'.", name)
    if index.summed:
        message = (
            "The biases that tensor ranks add up are written as their sums, which GPT-NeoX loads right only at tp=1."
        )
        yield Finding("warning", "summed", f"{message} For more ranks, use format='deepspeed'.")
    if not target.has_optimizer:
        yield Finding("warning", "weights-only", "There is no named optimizer state: load with load_module_only=True.")
    if UNNAMED in index.table.states:
        message = (
            f"Unnamed state is kept in {OPTIMIZER}, but a resume will not use it. The hint 'optimizer_groups' names it."
        )
        yield Finding("warning", "unnamed-not-resumed", message)
    if untrained := target.untrained:
        message = (
            f"DeepSpeed's universal loader skips {plural(len(untrained), 'tensor')} that no group trains "
            f"({some(untrained, 2)}), buffers aside. Load them from `module` in {names.model_states(0)}."
        )
        yield Finding("warning", "frozen-not-loaded", message, untrained[0])
    if plan.grid.ep > 1:
        message = "DeepSpeed's universal loader gives every expert rank the first experts. Resume with ep=1 only."
        yield Finding("warning", "experts-by-name", message)
    decays = {str(group.settings.get("weight_decay")) for group in index.training.groups}
    if plan.zero_stage == 3 and len(decays) > 1:
        message = "At stage 3 DeepSpeed's universal loader gives every group the first one's settings. Reset them."
        yield Finding("warning", "group-settings", message)


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    index, target = view.index, DeepSpeedTarget(view, plan)
    tag, convention = f"{target.tag}_universal", convention_of(plan.shapes, index.model)
    group_of = {name: number for number, group in enumerate(plan.groups) for name in group}
    shapes = {}
    for name, number in group_of.items():
        folder, states = f"{tag}/{PARAMETERS}/{target.engine_name(name)}", dict(index.table.by_name[name])
        weight = states.pop(WEIGHT, None)
        notes, shapes[name] = _notes(target, name, is_vocabulary(name, convention))
        for state, position in ({MASTER: weight} | states).items():
            assert position is not None
            # The loader casts, so 16 bits may stay so.
            values = sharded(view.tensor(name, index.table.tensors[position].state), Shard.entire(shapes[name]))
            tensor = NewTensor(values.dtype, shapes[name] or (1,), values)  # it cannot cut a 0-dim tensor
            yield OutputFile(
                f"{folder}/{MASTER_FILE if state == MASTER else f'{state}.pt'}", torch_save(notes | {"param": tensor})
            )
        if states.keys() - {MASTER} and (step := target.scalars(number).get("step")) is not None:
            yield OutputFile(f"{folder}/step.pt", torch_save(step))
    yield OutputFile(f"{tag}/{PARAMETERS}/{OPTIMIZER}", torch_save(_optimizer_state(target)))
    states_file = OutputFile(f"{tag}/{names.model_states(0)}", torch_save(_model_states(target, shapes)))
    yield states_file
    yield replace(states_file, name=f"{tag}/{names.model_states(0, 0)}", same_as=states_file.name)  # stage 3 reads this
    yield from target.side_files(DeepSpeedTag(tag))
    yield OutputFile("latest_universal", [tag.encode()])


def shares(view: View, plan: ShardingPlan) -> Iterator[Share]:
    """Yield each tensor whole, as the first rank's. A weight stands in for its master, or is left out beside it."""
    table, target = view.index.table, DeepSpeedTarget(view, plan)
    convention = convention_of(plan.shapes, view.index.model)
    for info in table.tensors:
        if info.state != WEIGHT or MASTER not in table.by_name[info.name]:
            saved, shape = info, info.shape
            if info.name in plan.trained:
                saved = replace(info, state=MASTER) if info.state == WEIGHT else info
                _, shape = _notes(target, info.name, is_vocabulary(info.name, convention))
            yield Share(saved, info.state, Shard.entire(shape), (0,))


def _notes(target: DeepSpeedTarget, name: str, vocabulary: bool) -> tuple[dict[str, Any], tuple[int, ...]]:
    """How the loader is to cut a tensor, and its shape without the padding that the loader adds again."""
    table, model = target.index.table, target.index.model
    shape, cut = table.tensors[next(iter(table.by_name[name].values()))].shape, target.plan.cuts.get(name, REPLICATED)
    notes: dict[str, Any] = {} if cut.axis is None else {"cat_dim": cut.axis}
    if vocabulary and len(shape) == 2 and model.vocab_size and model.vocab_multiple and shape[0] >= model.vocab_size:
        return notes | {"vocab_tensor": True}, with_axis(shape, 0, model.vocab_size)
    if cut.axis is not None and len(set(cut.blocks)) > 1:
        widths = tuple(shape[cut.axis] * block // sum(cut.blocks) for block in cut.blocks)
        state = {
            "patterns": [],
            "shape": (*shape[: cut.axis], widths, *shape[cut.axis + 1 :]),
            "partition_dim": cut.axis,
        }
        notes["sub_param_shape"] = instance("deepspeed.checkpoint.universal_checkpoint", "SubparamShape", state)
    elif len(cut.blocks) > 1:
        notes["param_n_sub_params"] = len(cut.blocks)
    return notes, shape


def _optimizer_state(target: DeepSpeedTarget) -> dict[str, Any]:
    """Return the optimizer's file. Stages 1 and 2 read its top level, and stage 3 its `optimizer_state_dict`."""
    index, source = target.index, target.source
    groups = [target.settings(number) | {"params": [number]} for number in range(len(target.plan.groups))]
    unnamed = {name: NewTensor.of(target.view.tensor(name, UNNAMED)) for name in index.table.select(UNNAMED)}
    return (target.loss_scaling() if source and "dynamic_loss_scale" in source.optimizer else {}) | {
        "ds_version": target.version,
        "param_groups": groups,
        "optimizer_state_dict": {"state": {0: target.scalars(0)}, "param_groups": groups},
        OURS: {"version": VERSION, "pipeline": bool(source and source.is_pipeline), "unnamed": unnamed},
    }


def _model_states(target: DeepSpeedTarget, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Return the model states that serve every rank. Trained weights are placeholders, as at stage 3."""
    index, plan = target.index, target.plan
    shared = {tensor.dtype: tensor for tensor in map(target.placeholder, shapes)}  # each is saved once
    module = {
        name: shared[target.placeholder(name).dtype] if name in shapes else NewTensor.of(target.view.tensor(name))
        for name in index.table.select()
        if name in plan.shapes
    }
    ties = {target.engine_name(alias): target.engine_name(owner) for alias, owner in index.table.ties.items()}
    if target.source and target.source.is_pipeline:  # there the engine knows only a tied module's name
        ties |= {name: target.engine_name(name) for name in shapes if target.engine_name(name) != name}
        module = {target.engine_name(name): tensor for name, tensor in module.items()}
    return target.engine(0, 0) | {
        "module": module,
        "optimizer": None,
        "buffer_names": [target.engine_name(name) for name in plan.shapes if name in plan.buffers],
        "param_shapes": [{target.engine_name(name): Size(shapes[name]) for name in group} for group in plan.groups],
        "shared_params": {alias: owner for alias, owner in ties.items() if alias != owner},
        "frozen_param_shapes": None,
        "frozen_param_fragments": None,
        "mp_world_size": 1,
        "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
    }


WRITER = Writer(problems, files, shares=shares)
