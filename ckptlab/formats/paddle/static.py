"""Static graphs: a file per variable, as sharding's save_persistables writes, and combined or inference files."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptlab.basics.progress import slow_loop
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import NO_RANK, UNNAMED, WEIGHT
from ckptlab.core.topology import MAX_RANKS, Grid, Topology
from ckptlab.errors import CkptlabError, HintError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors
from ckptlab.formats.paddle import combined, run
from ckptlab.formats.paddle.claims import COMBINED, is_named_as_variables
from ckptlab.formats.paddle.names import state_name
from ckptlab.storage.containers import paddle_save, paddle_variables
from ckptlab.storage.containers.paddle_sniffing import is_program, is_variables
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields

SETTING = re.compile(r"(learning_rate|loss_scaling|num_(good|bad)_steps)_[0-9]+|gradient_merge_\w+|@.+@")
WORKING_COPY = re.compile(r".+(@.+|\.cast_[bf]p?16)")  # offloaded, cast, or a merged gradient
PARTNERS = {"moment1": "moment2", "moment2": "moment1"}


def read(builder: IndexBuilder) -> CheckpointIndex:
    metadata: dict[str, Any] = {}
    loose, joined = _load(builder, metadata)
    variables = loose | joined
    if twice := [name for name in joined if name in loose]:
        message = f"{builder} has {some(twice)} both in a combined file and alone. Remove the files of other saves."
        builder.fault("foreign-file", message, loose[twice[0]].record.file, name=twice[0])
    for name in [name for name in variables if SETTING.fullmatch(name) and variables[name].numel == 1]:
        if name in loose:
            builder.note(loose[name].record.file, "metadata", 0)  # no other rank writes these
        run.note_number(metadata, name, variables.pop(name))
    weights = {name: one for name, one in variables.items() if not (state_name(name) or WORKING_COPY.fullmatch(name))}
    if loose and not builder.file:
        _require_all(builder, variables)
    degree = builder.hints.dp if loose else None
    _place(builder, variables, _writers(builder, weights, joined, degree), joined, metadata)
    config = {"static": True, "sharding_degree": degree, "amp": any(key.startswith("loss_scaling") for key in metadata)}
    return builder.finish(
        "paddle-static",
        topology=Topology(dp=degree, zero_stage=3 if (degree or 1) > 1 else None),
        coordinates=Grid(dp=degree).coordinates() if degree else None,
        metadata=metadata,
        model=run.model_of(builder, metadata),
        training=run.training_of(builder, weights.values(), config=config),
    )


def _load(builder: IndexBuilder, metadata: dict[str, Any]) -> tuple[Tensors, Tensors]:
    """The variables with a file each, and those of the combined file. A file named like a variable must be one."""
    loose: Tensors = {}
    several = {}
    for file in slow_loop([builder.file] if builder.file else list(builder.folder.files.values()), "Reading headers"):
        if is_named_as_variables(file.name) or is_variables(file):
            tensors = builder.load(file, "weights", parse=paddle_variables.load) or []
            if len(tensors) > 1 or (tensors and file.name.endswith(COMBINED)):
                several[file] = tensors
            elif tensors:
                loose[file.name] = tensors[0]
    if len(several) > 1:
        raise CkptlabError(f"{builder} holds {len(several)} models. Open one of {some([f.name for f in several], 8)}.")
    if not several:
        return loose, {}
    file, tensors = several.popitem()
    joined = combined.name_variables(builder, file, tensors)
    builder.note(file, "weights and optimizer" if any(map(state_name, joined)) else "weights", 0)
    if info := builder.folder.files.get(f"{file.name}.info"):
        described = fields(builder.load(info, "metadata", parse=paddle_save.load)).items()
        metadata["structured_names"] = plain({name: fields(one).get("structured_name") for name, one in described})
    return loose, joined


def _require_all(builder: IndexBuilder, variables: Tensors) -> None:
    """Nothing lists a folder's variables, but optimizer state and a program each imply some."""
    implied = {kept.parameter for kept in map(state_name, variables) if kept}
    for moment, partner in PARTNERS.items():
        implied |= {key.replace(f"_{moment}_0", f"_{partner}_0") for key in variables if key.endswith(f"_{moment}_0")}
    for name, file in builder.folder.files.items():
        if name == "__model__" or (name.endswith(".pdmodel") and is_program(file)):
            program = combined.load_program(builder, file)
            implied |= combined.parameters_of(program) if program else set()
    for name in sorted(implied - variables.keys() - builder.folder.files.keys()):
        builder.missing(name)


def shard_owners(sizes: Sequence[int], degree: int) -> list[int]:
    """The rank that static sharding gives each parameter, from their bytes in the optimizer's order."""
    owners, rank, total = [], 0, sum(sizes)
    for before, _ in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        rank += before * degree > total * (rank + 1)
        owners.append(rank)
    return owners


def _writers(builder: IndexBuilder, weights: Tensors, joined: Tensors, degree: int | None) -> dict[str, int]:
    """The files do not say who wrote them. The degree and the optimizer's order do."""
    order = [name for group in builder.hints.optimizer_groups or () for name in group]
    if (degree or 1) > MAX_RANKS:
        raise HintError(f"The hint 'dp' for {builder} is {degree:,}. Give the sharding degree.", builder, "dp")
    if degree == 1:
        return dict.fromkeys(weights, 0)
    if not (degree and order) or builder.faults:
        return {}
    if unknown := [name for name in order if name not in weights]:
        cause = f"The hint 'optimizer_groups' names {some(unknown)}, which {builder} lacks"
        raise HintError(f"{cause}. Is a file missing?", builder, "optimizer_groups")
    owners = dict(zip(order, shard_owners([weights[name].record.nbytes for name in order], degree), strict=True))
    if joined and (odd := [name for name, rank in owners.items() if (rank == 0) != (name in joined)]):
        cause = f"The hints 'dp' and 'optimizer_groups' disagree with {builder} on whether rank 0, which wrote"
        rest = f"the combined file, owns {some(odd)}. Check the degree and the order."
        raise HintError(f"{cause} {rest}", builder, "dp", "optimizer_groups")
    builder.table.order(order)
    return owners


def _place(
    builder: IndexBuilder, variables: Tensors, writers: Mapping[str, int], joined: Tensors, metadata: dict[str, Any]
) -> None:
    taken = set()
    for key, tensor in variables.items():
        kept = state_name(key)
        name, state = (
            (kept.parameter, kept.state) if kept else (key, UNNAMED if WORKING_COPY.fullmatch(key) else WEIGHT)
        )
        rank = 0 if key in joined else writers.get(re.sub(r"@.*|\.cast_.*", "", name), NO_RANK)
        if key not in joined:
            builder.note(tensor.record.file, "weights" if state == WEIGHT else "optimizer", None if rank < 0 else rank)
        if kept and kept.is_counter:
            run.note_number(metadata, state, tensor)
        elif kept and ((name, state) in taken or name not in variables or variables[name].shape != tensor.shape):
            builder.place(key, UNNAMED, tensor, rank=rank)
        else:
            taken.add((name, state))
            builder.place(name, state, tensor, rank=rank)
