"""Writing a step that torchtitan 0.3's checkpoint manager loads: DCP, under its names and keys."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex, Group, Training
from ckptlab.core.shards import REPLICATED
from ckptlab.core.table import ADAM_MOMENTS, UNNAMED, WEIGHT
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.formats.common.importing import names_with_moments
from ckptlab.formats.common.settings import adam_step, model_facts
from ckptlab.formats.dcp import conversion, writer
from ckptlab.formats.dcp.framework_state import DcpOutput, DcpState, Item
from ckptlab.formats.output import Importer, NewTensor, Writer, json_file, torch_save
from ckptlab.models import torchtitan
from ckptlab.models.family import Family, best_fit
from ckptlab.models.settings import convertible_family, settings_of
from ckptlab.models.ties import ties_embeddings
from ckptlab.sharding.plan import FrameworkState, ShardingPlan, Share
from ckptlab.sharding.planning import model_cuts, whole_shapes
from ckptlab.storage.dtypes import TRAINING_FLOATS, main_dtype
from ckptlab.view.described import described, groups_of
from ckptlab.view.expressions import Expression, narrow, zeros
from ckptlab.view.fused import fused
from ckptlab.view.view import View

EMBEDDING, HEAD, ROUTER, BIAS = "tok_embeddings.weight", "lm_head.weight", "router.gate.weight", "expert_bias_E"
QKV = re.compile(r"(?<=\.qkv_linear\.)w[qkv](?=\.)")
KERNEL = {"fused": True, "foreach": False}  # torchtitan's default, as what is loaded replaces the job's choice


@dataclass(frozen=True)
class ImportedState(FrameworkState):
    """The keys of a step that is made from another framework's model."""

    items: list[Item]

    def adapt(self, index: CheckpointIndex, plan: ShardingPlan) -> ShardingPlan:
        """Save whole a vocabulary that tp does not divide. torchtitan cuts it unevenly as it loads."""
        tables = (name for name in (EMBEDDING, HEAD) if name in plan.shapes and plan.shapes[name][0] % plan.grid.tp)
        return replace(plan, cuts={**plan.cuts, **dict.fromkeys(tables, REPLICATED)})


def adopt(view: View, options: Mapping[str, Any]) -> tuple[View, tuple[Finding, ...]]:
    """Return the view with the index that torchtitan's checkpoint of it would have, and what the move changes."""
    for option in (option for option in ("layer_spec", "schedule") if options.get(option)):
        raise CkptlabError(f"{option}= is for an import into Megatron. Leave it out.", view.path, option)
    family, source = convertible_family(view.config, torchtitan.WRITTEN), view.index
    ties = {HEAD: EMBEDDING} if ties_embeddings(view.config) else {}
    view = view.without(ties)
    groups = _groups(view)
    view = _in_torchtitans_states(_without_padding(view), family)
    dtype = main_dtype((view.tensor(name).dtype, view.tensor(name).numel) for name in _weights(view))
    view = described(view, Training("fsdp", dtype=dtype, groups=groups, buffers=_buffers(view)), ties)
    step = (source.step or adam_step(groups[0]) or 0) if groups else None
    index = replace(view.index, step=step and int(step), metadata={}, model=model_facts(view.index.hints, view.config))
    shapes = whole_shapes(index)  # their cuts decide only which rank saves what, so none is a risk to warn of
    cuts = dict.fromkeys(shapes, REPLICATED) | model_cuts(index, shapes)
    index = replace(index, cuts=cuts, framework_state=ImportedState([*_items(index)]))
    return replace(view, index=index), (*_model_findings(view, family), *_run_findings(source, index))


def _buffers(view: View) -> frozenset[str]:
    return frozenset(name for name in view.states if name.endswith(BIAS))


def _weights(view: View) -> list[str]:
    return [name for name in view.states if view.state_of(name)]


def _without_padding(view: View) -> View:
    """Cut off the rows that Megatron adds to the vocabulary, as torchtitan's models have none."""
    rows = view.index.model.vocab_size
    if not (rows and view.index.model.vocab_multiple and rows < view.config["vocab_size"]):
        return view
    view = view.changed(lambda name, tensor: narrow(tensor, 0, 0, rows) if name in (EMBEDDING, HEAD) else tensor)
    return replace(view, config={**view.config, "vocab_size": rows})


def _groups(view: View) -> list[Group]:
    """Return Adam's groups, with every parameter in one of them."""
    if not (names := names_with_moments(view, _buffers(view), "torchtitan")):
        return []
    groups = sorted(groups_of(view), key=lambda group: -len(group.names)) or [Group((), {})]
    numbers = dict.fromkeys(names, 0) | {name: at for at, group in enumerate(groups) for name in group.names}
    members = ([name for name in names if numbers[name] == at] for at in range(len(groups)))
    return [group._replace(names=tuple(own)) for group, own in zip(groups, members, strict=True) if own]


def _in_torchtitans_states(view: View, family: Family) -> View:
    """Give each name its most precise weight, join the moments of Q, K and V, and add the routing biases."""
    settings, tensors = settings_of(family, view.config), dict[str, dict[str, Expression]]()
    for name, held in view.states.items():
        if (weight := view.tensor(name)).dtype not in TRAINING_FLOATS:
            cause = f"has {weight.dtype} weights, such as {weight.name!r}, which torchtitan does not load"
            raise UnsupportedError(f"{view.path} {cause}. Merge it to bf16 first.", view.path)
        moments = [state for state in ADAM_MOMENTS if state in held and not name.endswith(BIAS)]
        tensors[name] = {WEIGHT: weight} | {
            state: view.tensor(name, state) for state in moments if not QKV.search(name)
        }
        for state in moments if ".qkv_linear.wq." in name else ():
            parts = [view.tensor(QKV.sub(f"w{letter}", name), state) for letter in "qkv"]
            tensors[_state_key(name, state)] = {UNNAMED: fused(parts, settings["kv_heads"])}
        if name.endswith(ROUTER) and "router_bias" not in family.roles:
            tensors[name.replace(ROUTER, BIAS)] = {WEIGHT: zeros(weight.shape[:1], "float32")}
    return replace(view, states=tensors, expression=lambda name, state: tensors[name][state])


def _state_key(name: str, state: str) -> str:
    return f"optimizer.state.{QKV.sub('wqkv', name)}.{state}"


def _items(index: CheckpointIndex) -> Iterator[Item]:
    """Yield the weights, at the top level, and then the optimizer, the scheduler and the trainer's count."""
    table, values = index.table, dict[tuple[str, str], Any]()
    yield from (Item(name, (name,), held[WEIGHT]) for name, held in table.by_name.items() if WEIGHT in held)
    for group in index.training.groups:
        count = NewTensor.scalar((index.step or 0) if (saved := adam_step(group)) is None else saved)
        for name in (name for name in group.names if not re.search(r"\.qkv_linear\.w[kv]\.", name)):
            for state in ("step", *ADAM_MOMENTS):
                key = _state_key(name, state)
                content = table.by_name[key][UNNAMED] if key in table.by_name else table.by_name[name].get(state, count)
                yield Item(key, tuple(key.split(".", 1)), content)
            own = f"param_groups.{QKV.sub('wqkv', name)}"
            values |= {("optimizer", f"{own}.{key}"): value for key, value in _settings(group).items()}
    if index.training.groups:
        values |= {("lr_scheduler", "last_epoch"): index.step, ("train_state", "step"): index.step}
        values["train_state", "ntokens_seen"] = 0
    yield from (Item(".".join(path), path, torch_save(value)) for path, value in values.items())


def _settings(group: Group) -> dict[str, Any]:
    """Return every field of torch's AdamW under a scheduler, as a load fails on any that is missing."""
    usual: dict[str, Any] = conversion.HYPERPARAMETERS | conversion.SWITCHES
    settings: dict[str, Any] = usual | {key: value for key, value in group.settings.items() if key in usual} | KERNEL
    peak = group.settings.get("initial_lr", group.settings.get("max_lr", settings["lr"]))
    return settings | {"betas": tuple(settings["betas"]), "initial_lr": peak}


def _model_findings(view: View, family: Family) -> Iterator[Finding]:
    for text in torchtitan.departures(family, torchtitan.WRITTEN, view.config):
        yield Finding("warning", "model-settings", text)
    if view.index.training.buffers and "router_bias" not in family.roles:
        message = f"torchtitan's {family.name} has a routing bias that transformers lacks, which is written as zeros."
        advice = "Train with load_balance_coeff=None to keep it so, or the result cannot be exported as it is."
        yield Finding("warning", "routing-bias", f"{message} {advice}")


def _run_findings(source: CheckpointIndex, index: CheckpointIndex) -> Iterator[Finding]:
    if not (groups := index.training.groups):
        return
    yield from conversion.optimizer_findings(index, groups)
    yield from conversion.precision_findings(source)
    message = f"From step {index.step:,} on, the learning rate follows the torchtitan job's own peak and schedule"
    yield Finding("warning", "schedule", f"{message}, and its data start anew. Set them to the source's.")
    if len({repr(_settings(group)) for group in groups}) > 1:
        message = "The source's optimizer has groups with different settings, and each of the torchtitan job's groups"
        advice = "takes those of its first parameter. Give it param_groups that match the source's."
        yield Finding("warning", "groups", f"{message} {advice}")


def is_native(index: CheckpointIndex) -> bool:
    state = index.framework_state
    fit = best_fit(state.places, torchtitan.NAMINGS) if isinstance(state, DcpState) else None
    return fit is not None and fit[1] == torchtitan.WRITTEN


def _contents(index: CheckpointIndex, plan: ShardingPlan) -> DcpOutput:
    state = index.framework_state
    return DcpOutput({"": state.items}, {}, []) if isinstance(state, ImportedState) else writer.contents(index, plan)


def _keeps_its_data(index: CheckpointIndex, plan: ShardingPlan) -> bool:
    """Say whether the saved data loader will load, which it does only at its own data-parallel degree."""
    loader = index.metadata.get("dataloader")
    return isinstance(loader, Mapping) and loader.get("world_size") == plan.grid.dp


def problems(view: View, plan: ShardingPlan) -> Iterator[Finding]:
    yield from _contents(view.index, plan).findings
    if "dataloader" in view.index.metadata and not _keeps_its_data(view.index, plan):
        message = "torchtitan loads its data loader's state only at the dp that saved it, so the flags leave it out."
        yield Finding("warning", "dataloader", f"{message} The data start anew.")
    if plan.grid.pp > 1 and plan.shared:
        yield Finding("error", "tied-pipeline", "torchtitan cannot run a model with a tied head in stages. Use pp=1.")


def files(view: View, plan: ShardingPlan) -> Iterator[OutputFile]:
    yield from writer.laid_out(view, plan, _contents(view.index, plan))
    if isinstance(view.index.framework_state, ImportedState):  # torchtitan ignores it, and an export reads it
        yield json_file("config.json", view.config)


def shares(view: View, plan: ShardingPlan) -> Iterator[Share]:
    return writer.shares_of(view, plan, _contents(view.index, plan))


def launch_flags(view: View, plan: ShardingPlan, folder: str) -> Iterator[str]:
    """Yield the flags that make a torchtitan job start from the folder, at the plan's degrees."""
    yield from ("--checkpoint.enable", "--checkpoint.initial_load_path", folder)
    if view.index.training.groups:
        yield "--checkpoint.no_initial_load_model_only"
        yield from ("--checkpoint.exclude_from_loading", "dataloader") * (not _keeps_its_data(view.index, plan))
    grid = plan.grid
    degrees = {"data_parallel_shard": grid.dp, "tensor_parallel": grid.tp, "pipeline_parallel": grid.pp}
    for axis, degree in (degrees | {"expert_parallel": grid.ep}).items():
        yield from (f"--parallelism.{axis}_degree", str(degree)) * (degree > 1)


IMPORTER = Importer(torchtitan.WRITTEN, is_native, adopt)
WRITER = Writer(problems, files, shares=shares, importer=IMPORTER, launch_flags=launch_flags)
