"""Describing a view as if it were a checkpoint, so that it can be planned for before any of it is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckptlab.core.hints import Hints
from ckptlab.core.index import Group, Training
from ckptlab.core.shards import Shard
from ckptlab.core.table import TensorInfo
from ckptlab.core.table_builder import TableBuilder
from ckptlab.core.topology import Topology, unknown_coordinates
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.expressions import Expression, Slice, Stored
from ckptlab.view.view import View


def described(view: View, training: Training, ties: Mapping[str, str]) -> View:
    """Return the view with an index of its own, whose table has its names, shapes and dtypes, and no pieces.

    Values still come from the view's expressions. `ties` adds aliases, each with the name that it stands for.
    """
    builder = TableBuilder()
    for name, state, tensor in view.items():
        builder.declare(TensorInfo(name, state, tensor.shape, tensor.dtype, itemsize(tensor.dtype)))
    for alias, name in ties.items():
        builder.tie(alias, name)
    table = builder.build()
    index = replace(
        view.index,
        table=table,
        topology=Topology(),
        coordinates=unknown_coordinates(1),
        cuts={},
        shards={},
        training=training,
        assumptions=view.assumptions,
        hints=Hints(),
        framework_state=None,
        summed=frozenset(),
    )
    return replace(
        view,
        index=index,
        states=table.by_name,
        expression=lambda name, state: view.expression(table.owner(name), state),
    )


def stored_boxes(expression: Expression) -> Iterator[tuple[Stored, Shard]]:
    """Yield each stored tensor that an expression reads, with the box of it that is read."""
    match expression:
        case Stored():
            yield expression, Shard.entire(expression.shape)
        case Slice(inputs=[Stored() as source]):
            yield source, Shard.box(source.shape, expression.offset, expression.shape)
        case _:
            for one in expression.inputs:
                yield from stored_boxes(one)


def groups_of(view: View) -> list[Group]:
    """Return the optimizer's groups under the view's names. A tensor that is made from several groups is in each."""
    groups, owner = view.index.training.groups, view.index.table.owner
    numbers = {owner(name): number for number, group in enumerate(groups) for name in group.names}
    members: list[dict[str, None]] = [{} for _ in groups]
    for name, states in view.states.items() if numbers else ():
        for source, _ in stored_boxes(view.tensor(name, next(iter(states)))):
            if source.name in numbers:
                members[numbers[source.name]][name] = None
    return [group._replace(names=tuple(names)) for group, names in zip(groups, members, strict=True)]
