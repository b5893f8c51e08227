"""One rank's state dict: its weights, the ties among them, and where each lies in the whole model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptlab.core.shards import Shard
from ckptlab.core.table import WEIGHT, Role
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors, tensors_in
from ckptlab.storage.containers import paddle_save
from ckptlab.storage.containers.paddle_save import internal_name
from ckptlab.storage.files import File
from ckptlab.storage.probes import PROBE_ELEMENTS, largest_difference
from ckptlab.storage.tensors import StoredTensor

TEMPORARY = re.compile(r"(eager_tmp|generated_tensor|dygraph_tmp)_[0-9]+")  # the internal name of a plain tensor
STATISTIC = re.compile(r"(.*\.)?_(mean|variance)")  # BatchNorm keeps these as parameters


class LocalWeight(NamedTuple):
    """A weight as one rank holds it. Its optimizer state has the same shard and role."""

    name: str
    tensor: StoredTensor
    shard: Shard
    role: int = Role.PRIMARY


def load_weights(builder: IndexBuilder, file: File, rank: int) -> Tensors | None:
    saved = builder.load(file, "weights", rank, paddle_save.load)
    return None if saved is None else tensors_in(saved, file)


def look_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """By both ends, as an embedding may begin with a row of zeros."""
    if (first.shape, first.dtype) != (second.shape, second.dtype) or largest_difference([first, second]):
        return False
    count = min(first.numel, PROBE_ELEMENTS)
    dense = first.is_dense and second.is_dense
    return not (dense and largest_difference([one.part(one.numel - count, (count,)) for one in (first, second)]))


def ties_in(weights: Tensors) -> dict[str, str]:
    """A shared parameter is written in full under each key, with one internal name. Names alone can clash."""
    first: dict[str, str] = {}
    owners = {key: first.setdefault(name, key) for key, tensor in weights.items() if (name := internal_name(tensor))}
    return {key: owner for key, owner in owners.items() if key != owner and look_equal(weights[key], weights[owner])}


def buffers_in(weights: Tensors) -> frozenset[str]:
    plain = {key for key, tensor in weights.items() if TEMPORARY.fullmatch(internal_name(tensor) or "")}
    statistics = frozenset(filter(STATISTIC.fullmatch, weights))
    return statistics if len(plain) == len(weights) else statistics | plain


def entire(weights: Tensors) -> list[LocalWeight]:
    return [LocalWeight(name, tensor, Shard.entire(tensor.shape)) for name, tensor in weights.items()]


def place_weights(
    builder: IndexBuilder, held: list[LocalWeight], ties: Mapping[str, str], rank: int = 0
) -> list[LocalWeight]:
    """Returns them without their aliases."""
    for name, tensor, shard, role in held:
        builder.place(name, WEIGHT, tensor, shard, rank=rank, role=role)
        if name in ties:
            builder.table.tie(name, ties[name])
    return [weight for weight in held if weight.name not in ties]
