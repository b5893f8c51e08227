"""A torch.save or safetensors file that no framework claims, or numbered ones that make up one model."""

from __future__ import annotations

from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import plural, some
from ckptlab.core.hints import Hints
from ckptlab.core.index import CheckpointIndex, Group, Training
from ckptlab.core.shards import REPLICATED
from ckptlab.core.table import WEIGHT, Role
from ckptlab.errors import HintError, NoTensorsError, unless_unreadable
from ckptlab.formats import provenance
from ckptlab.formats.common.cuts import Cutter
from ckptlab.formats.common.index_builder import CheckpointLocation, IndexBuilder
from ckptlab.formats.common.positional import is_optimizer, place_optimizer
from ckptlab.formats.common.settings import STEP_KEYS, model_facts
from ckptlab.formats.common.state_dicts import (
    Tensors,
    note_placeholders,
    place_whole,
    split_weights,
    tie_dropped_names,
    unwrapped,
)
from ckptlab.formats.numbered import are_ranks, has_gaps, neighbours, numbered, of_one_save
from ckptlab.storage.containers import safetensors, sniffing
from ckptlab.storage.containers.plain import nested, plain
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder
from ckptlab.storage.probes import begin_alike

MOST_COMPARED = 16  # weights of two ranks; each costs requests to a store


def read(builder: IndexBuilder) -> CheckpointIndex:
    file = builder.file
    assert file is not None
    files = files_of_model(builder.folder, file)
    ranks = of_one_save(file.name, builder.folder.files) if numbered(file.name).parts else []
    if builder.named and len(files) > 1:
        others = some([one.name for one in files if one.name != file.name])
        text = f"{file} is read alone, though {others} may hold more of its model. Open the folder to join them."
        builder.assume(text, warning="part-of-model")
    elif has_gaps(ranks if are_ranks(ranks) else [one.name for one in files]):
        text = f"By their numbers, {some([one.name for one in files])} are not all the files of a model. Find the rest."
        builder.assume(text, warning="part-of-model")
    files = [file] if builder.named else files
    loaded = builder.load_all([(one, 0) for one in files], "weights")
    if builder.faults:
        return builder.finish("torch")

    groups, held, metadata = list[Group](), dict[File, Tensors](), dict[str, Any]()
    optimizers: list[tuple[File, tuple[Any, ...], Any]] = []
    for one, saved in zip(files, loaded, strict=True):
        held[one], own, rest = _contents(builder, one, saved)
        optimizers += [(one, path, optimizer) for path, optimizer in own.items()]
        metadata = plain(rest) | metadata
    if not any(held.values()) and not optimizers:
        raise NoTensorsError(f"{file} holds no tensors. Open the file or folder that has the weights.", file)
    weights = {name: tensor for own in held.values() for name, tensor in own.items()}
    note_placeholders(builder, file, weights)
    if len(files) > 1:
        builder.assume(f"{some([one.name for one in files])} are read as one model, and are taken to be all of it.")
    if len(weights) < sum(map(len, held.values())):
        _join_ranks(builder, held)
    else:
        owners = place_whole(builder, weights)
        for one, path, optimizer in optimizers:
            builder.note(one, "weights and optimizer" if held[one] else "optimizer", 0)
            key = ".".join(map(str, [one.name] * (len(files) > 1) + [*path])) or "optimizer"
            free = {n: w for n, w in owners.items() if n in held[one] and not any(n in g.names for g in groups)}
            groups += place_optimizer(builder, key, optimizer, free, ordered=True)
    if isinstance(loaded[0], safetensors.TensorDict):
        metadata |= provenance.decoded(metadata)
        return builder.finish("safetensors", metadata=metadata, model=model_facts(builder.hints))
    return builder.finish(
        "torch",
        step=first_whole([metadata, metadata.get("state")], STEP_KEYS),
        metadata=metadata,
        model=model_facts(builder.hints, metadata, *metadata.values()),
        training=Training(groups=groups),
    )


def _contents(builder: IndexBuilder, file: File, saved: Any) -> tuple[Tensors, dict[tuple[Any, ...], Any], Any]:
    """Return a file's weights, its optimizers by their keys, and the rest."""
    if isinstance(saved, safetensors.TensorDict):
        if any(name.startswith(f"{builder.hints.weights_key}.") for name in saved):
            return split_weights(builder, file, saved)[0], {}, dict(saved.metadata)
        tie_dropped_names(builder, saved)
        return unwrapped(saved, builder), {}, dict(saved.metadata)
    optimizers = {path: value for path, value in nested(saved, scalars=False) if is_optimizer(value)}
    weights, rest = ({}, {}) if () in optimizers else split_weights(builder, file, saved, optimizers)
    return weights, optimizers, rest


def files_of_model(folder: Folder, file: File) -> list[File]:
    """Return the numbered files that hold the model of `file`: alone, unless a neighbour holds other parts of it."""
    if not any(character.isdigit() for character in file.name):
        return [file]
    with unless_unreadable():
        names = _of_one_step(folder, file)
        if len(names) > 1 and file.name in names:
            neighbour = folder.files[names[names.index(file.name) - 1]]
            ours, theirs = _weights(folder, file), _weights(folder, neighbour)
            is_disjoint = bool(ours and theirs and ours.keys().isdisjoint(theirs))
            if is_disjoint or (are_ranks(names) and not (ours and theirs and _are_replicas(ours, theirs))):
                return [folder.files[name] for name in names]
    return [file]


def _of_one_step(folder: Folder, file: File) -> list[str]:
    """Return the names of the save of `file`. Of two bare numbers, one along which the tensors repeat counts steps."""
    names, numbers = of_one_save(file.name, folder.files), numbered(file.name).others
    if len(varying := neighbours(file.name, names)) > 1:
        ours = _weights(folder, file).keys()
        for place, other in varying.items():
            if ours & _weights(folder, folder.files[other]).keys():
                names = [name for name in names if numbered(name).others[place : place + 1] == (numbers[place],)]
    return names


def _weights(folder: Folder, file: File) -> Tensors:
    with unless_unreadable():
        return _contents(IndexBuilder(CheckpointLocation(folder, folder, file), Hints()), file, sniffing.load(file))[0]
    return {}


def _are_replicas(ours: Tensors, theirs: Tensors) -> bool:
    """Compare how some matrices begin. Vectors say less: tensor ranks share norms, and data ranks differ in buffers."""
    names = [name for name, one in ours.items() if len(one.shape) > 1] or list(ours)
    compared = names[:MOST_COMPARED] + names[MOST_COMPARED:][-MOST_COMPARED:]
    return ours.keys() == theirs.keys() and all(begin_alike(ours[name], theirs[name]) for name in compared)


def _join_ranks(builder: IndexBuilder, held: dict[File, Tensors]) -> None:
    """Join files that have the same names. Only the hint can say how, since no framework's convention applies."""
    first, *_ = ranks = list(held.values())
    found = f"{builder.folder} holds the files of {plural(len(held), 'rank')} ({some([one.name for one in held])})"
    if any(own.keys() != first.keys() for own in ranks):
        cause = f"{found}, which share some names and not others, so they are not joined"
        raise HintError(f"{cause}. Open one file to read its part.", builder.folder)
    if builder.hints.split_axis is None:
        advice = "Give the hint 'split_axis': the axis of every tensor that is cut, by name or pattern."
        raise HintError(f"{found}, and nothing says how they were cut. {advice}", builder.folder, "split_axis")
    values = {name: [own[name] for own in ranks] for name in first}
    shapes = {name: [tensor.shape for tensor in by_rank] for name, by_rank in values.items()}
    shards = Cutter(builder, shapes, values, model_facts(builder.hints)).shards()
    for rank, (file, own) in enumerate(held.items()):
        builder.note(file, "weights", rank)
        for name, tensor in own.items():
            role = Role.REPLICA if rank and builder.cuts[name] == REPLICATED else Role.PRIMARY
            builder.place(name, WEIGHT, tensor, shards[name][rank], rank=rank, role=role)
