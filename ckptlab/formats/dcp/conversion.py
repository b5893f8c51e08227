"""Another format's contents under the keys that torch's `get_state_dict` gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex, Group
from ckptlab.core.table import MASTER, UNNAMED, WEIGHT, Table
from ckptlab.formats.common.settings import STEP_KEYS, adam_step
from ckptlab.formats.dcp.claims import SIDE_FILE
from ckptlab.formats.dcp.framework_state import DcpOutput, Item
from ckptlab.formats.dcp.metadata import Path
from ckptlab.formats.output import NewTensor, torch_save
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.files import File

HYPERPARAMETERS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}  # AdamW's defaults
SWITCHES = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}
_FINDINGS: WeakKeyDictionary[CheckpointIndex, list[Finding]] = WeakKeyDictionary()


def converted(index: CheckpointIndex) -> DcpOutput:
    model, optimizer = model_and_optimizer(index)
    items = [*model, *optimizer, *_unnamed(index.table)]
    for key, value in _run_state(index).items():
        items += _flattened((key,), value)
    return DcpOutput({"": items}, _side_files(index), conversion_findings(index))


def conversion_findings(index: CheckpointIndex) -> list[Finding]:
    """Return what `converted` assumes or loses, without laying out its items."""
    if index not in _FINDINGS:  # the advisor asks for each layout
        left_out = _left_out(index, {name.split(".")[0] for name in _side_files(index)})
        _FINDINGS[index] = [*model_findings(index), *left_out]
    return list(_FINDINGS[index])


def _side_files(index: CheckpointIndex) -> dict[str, File]:
    return {entry.file.name: entry.file for entry in reversed(index.files) if SIDE_FILE.fullmatch(entry.file.name)}


def model_and_optimizer(index: CheckpointIndex) -> tuple[list[Item], list[Item]]:
    """Return the items under the keys `model` and `optimizer`."""
    optimizer: list[Item] = []
    model = [_item(("model", name), tensor) for name, tensor in index.table.select().items()]
    for number, group in enumerate(_groups(index)):
        optimizer += _states(index, group)
        optimizer += _flattened(("optimizer", "param_groups", number), _settings(index.table, group))
    return model, optimizer


def model_findings(index: CheckpointIndex) -> list[Finding]:
    """Return what `model_and_optimizer` assumes or loses."""
    return [*optimizer_findings(index, _groups(index)), *_unnamed_findings(index), *precision_findings(index)]


def _item(path: Path, content: Any) -> Item:
    return Item(".".join(map(str, path)), path, content)


def _flattened(path: Path, value: Any) -> Iterator[Item]:
    """Yield the items of a value as torch's planner does, which enters dicts and the lists that hold one."""
    if not _holds_dict(value):
        yield _item(path, torch_save(value))
        return
    for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _flattened((*path, key), child)


def _holds_dict(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list) and any(map(_holds_dict, value)))


def _optimizer_states(table: Table, name: str) -> dict[str, int]:
    return {state: index for state, index in table.by_name[name].items() if state not in (WEIGHT, MASTER, UNNAMED)}


def _groups(index: CheckpointIndex) -> list[Group]:
    """Return the source's groups with each parameter once, and a last one for those with state and no group."""
    table, groups = index.table, []
    free = dict.fromkeys(name for name in table.by_name if name not in table.ties)
    for group in index.training.groups:
        owners = dict.fromkeys(table.owner(name) for name in group.names)
        groups.append(group._replace(names=tuple(name for name in owners if name in free)))
        free = {name: None for name in free if name not in owners}
    if loose := tuple(name for name in free if _optimizer_states(table, name)):
        groups.append(Group(loose, {}))
    return groups


def _is_adam(table: Table, group: Group) -> bool:
    return any("exp_avg_sq" in table.by_name[name] and "exp_avg" in table.by_name[name] for name in group.names)


def _states(index: CheckpointIndex, group: Group) -> Iterator[Item]:
    scalars = plain(group.scalars)
    if _is_adam(index.table, group):
        scalars["step"] = (index.step or 0) if (saved := adam_step(group)) is None else saved
    tensors = {state: NewTensor.scalar(value) for state, value in scalars.items() if isinstance(value, int | float)}
    for name in group.names:
        if states := _optimizer_states(index.table, name):
            yield from (_item(("optimizer", "state", name, state), own) for state, own in (tensors | states).items())


def _settings(table: Table, group: Group) -> dict[str, Any]:
    """Return a group with all of AdamW's fields, as a load fails on a missing one and ignores an extra one."""
    adam = _is_adam(table, group) or "betas" in group.settings
    settings = {**(HYPERPARAMETERS | SWITCHES if adam else {}), **group.settings}
    if isinstance(settings.get("betas"), list):
        settings["betas"] = tuple(settings["betas"])
    return settings | {"params": list(group.names), "param_names": list(group.names)}


def _unnamed(table: Table) -> Iterator[Item]:
    for index, info in enumerate(table.tensors):
        if info.state == UNNAMED:
            yield _item((f"unnamed.{info.name}" if info.name.startswith("model.") else info.name,), index)


def _run_state(index: CheckpointIndex) -> dict[str, Any]:
    """Return the step and the schedulers, each under the name that its framework saved it by."""
    schedulers = {key: value for key, value in index.metadata.items() if "scheduler" in key.lower() and value}
    return schedulers | ({} if index.step is None else {"step": index.step})


def optimizer_findings(index: CheckpointIndex, groups: Sequence[Group]) -> Iterator[Finding]:
    adams = [group for group in groups if _is_adam(index.table, group)]
    if lacking := [key for key in HYPERPARAMETERS if any(key not in group.settings for group in adams)]:
        message = f"The source does not save the optimizer's {', '.join(lacking)}, so AdamW's defaults are written."
        yield Finding("warning", "default-settings", f"{message} Set the run's own after loading.")
    if any(adam_step(group) is None for group in adams):
        written = "0" if index.step is None else f"the run's step, {index.step:,},"
        message = f"The source does not save Adam's count of updates, so {written} is written."
        yield Finding("warning", "default-step", f"{message} Bias correction rests on it: check it after loading.")
    if any(group.settings.get("bias_correction") is False for group in adams):
        message = "The source's Adam ran without bias correction, which torch's always applies: updates will differ."
        yield Finding("warning", "bias-correction", message)
    if any("decoupled_weight_decay" not in group.settings and group.settings.get("weight_decay") for group in adams):
        message = "The source does not say how weights decay, so it is written as AdamW's: decoupled from the gradient."
        yield Finding("info", "default-decay", message)


def _unnamed_findings(index: CheckpointIndex) -> Iterator[Finding]:
    if count := sum(info.state == UNNAMED for info in index.table.tensors):
        message = f"A resume will not use the {plural(count, 'tensor')} that no parameter is tied to."
        kept = "They are written as saved, but scalars beside them, such as Adam's step, are left out."
        yield Finding("warning", "unnamed-unused", f"{message} {kept} The hint 'optimizer_groups' names such state.")


def precision_findings(index: CheckpointIndex) -> Iterator[Finding]:
    if any(states.keys() >= {WEIGHT, MASTER} for states in index.table.by_name.values()):
        message = "The masters are written as the weights, as FSDP keeps them; their rounded copies are left out."
        yield Finding("info", "masters-as-weights", message)
    if index.training.dtype == "float16" and index.training.groups:
        yield Finding("warning", "loss-scale", "The loss scale is left out, so a new scaler starts from its own.")


def _left_out(index: CheckpointIndex, side_files: set[str]) -> Iterator[Finding]:
    carried = {*_run_state(index), *side_files, *STEP_KEYS}
    if keys := [key for key, value in index.metadata.items() if key not in carried and value not in (None, {}, [])]:
        message = f"DCP has no place for the source's other saved values ({some(keys, 8)}), which are left out."
        yield Finding("warning", "left-out", f"{message} Take any that the resume needs from its `metadata`.")
