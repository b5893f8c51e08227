"""Grouping tensors into layers by their names, in model order."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ckptlab.core.table import UNNAMED, Table

EMBEDDING, HEAD = "embedding", "head"
EMBEDDING_NAME = re.compile(r"(^|\.)(wte|wpe|shared|embed|embed_(tokens|in|positions)|\w*embeddings?)(\.|$)")
HEAD_NAME = re.compile(
    r"(^|\.)(lm_head|output_layer|embed_out|final_linear|cls\.predictions)\.|^(model\.)?(output|head|classifier|score)\."
)
BLOCK_NAME = re.compile(r"(|.*?\.)([0-9]{1,9})\.")

WIDE_NORM_NAME = re.compile(r"(?!.*(?<![a-z])(q|k|kv|query|key)_).*(norm|ln_).*")  # of the whole width, not one head's
_LAYERS: WeakKeyDictionary[Table, Layers] = WeakKeyDictionary()


@dataclass(frozen=True)
class Layers:
    labels: list[str]  # in model order
    blocks: list[str]  # the labels of the numbered layers
    of: dict[str, str]  # each name's label


def _places(states: Mapping[str, Collection[str]]) -> Iterator[tuple[int, str, int]]:
    """Yield each name's section of the model, the path of its layer within that section, and its block number."""
    prefix, place = "", (0, "", 0)  # of the last block, whose thousands of experts follow each other
    for name, held in states.items():
        if UNNAMED in held and len(held) == 1:
            yield 4, UNNAMED, -1
        elif prefix and name.startswith(prefix):
            yield place
        elif (block := BLOCK_NAME.match(name)) and block[1]:
            prefix, place = block[0], (1, block[1], int(block[2]))
            yield place
        elif EMBEDDING_NAME.search(name):  # a pipeline numbers its embedding and head too
            yield 0, EMBEDDING, -1
        elif HEAD_NAME.search(name):
            yield 3, HEAD, -1
        else:
            yield (1, "", int(block[2])) if block else (2, name.rpartition(".")[0] or name, -1)


def layers_of(table: Table) -> Layers:
    """Return the embedding, the blocks by number, other modules and the head. Several stacks keep their paths."""
    if table not in _LAYERS:
        _LAYERS[table] = layers_in(table.by_name)
    return _LAYERS[table]


def layers_in(states: Mapping[str, Collection[str]]) -> Layers:
    """Return the layers of any names, given with their states."""
    places = list(_places(states))
    distinct = dict.fromkeys(places)
    paths = {path: order for order, path in enumerate(dict.fromkeys(path for _, path, _ in distinct))}
    ordered = sorted(distinct, key=lambda place: (place[0], paths[place[1]], place[2]))
    several = len({path for section, path, _ in ordered if section == 1}) > 1
    label = {place: f"{place[1] * several}{place[2]}" if place[0] == 1 else place[1] for place in ordered}
    return Layers(
        list(dict.fromkeys(label.values())),
        [label[place] for place in ordered if place[0] == 1],
        dict(zip(states, map(label.__getitem__, places), strict=True)),
    )
