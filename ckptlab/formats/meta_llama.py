"""Meta's Llama releases: a `consolidated.NN.pth` for each tensor rank, and `params.json`. No cut is recorded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import CheckpointIndex, ModelFacts, Training
from ckptlab.core.regions import Shape
from ckptlab.core.shards import REPLICATED, ShardSpec
from ckptlab.core.table import WEIGHT, Role
from ckptlab.core.topology import Grid, Topology
from ckptlab.formats.common.cuts import Cutter
from ckptlab.formats.common.index_builder import Format, IndexBuilder
from ckptlab.formats.common.settings import model_facts
from ckptlab.formats.common.state_dicts import Tensors, storage_ties, tensors_in

RANK_FILE = re.compile(r"consolidated\.([0-9]{2})\.pth")
PROJECTION = re.compile(r"(tok_embeddings|output|layers\.[0-9]+\.(attention\.w[qkvo]|feed_forward\.w[123]))\.weight")
KEY_OR_VALUE = re.compile(r"layers\.[0-9]+\.attention\.w[kv]\.weight")
NORM = re.compile(r"(layers\.[0-9]+\.(attention|ffn)_)?norm\.weight")
QUERY, FREQUENCIES = "layers.0.attention.wq.weight", "rope.freqs"


def read(builder: IndexBuilder) -> CheckpointIndex:
    metadata = builder.side_files(["params"])
    params = metadata.get("params", {})
    files = {int(match[1]): file for match, file in builder.folder.matching(RANK_FILE)}
    loaded = zip(files, builder.load_all([(file, rank) for rank, file in files.items()], "weights"), strict=True)
    held = {rank: tensors_in(saved, files[rank]) for rank, saved in loaded if saved is not None}
    first, model = next(iter(held.values()), {}), model_facts(builder.hints, params)
    dim = model.hidden or (first["norm.weight"].numel if "norm.weight" in first else None)
    tp = max(max(files) + 1, _ranks_by_width(first, dim, model, params))
    for rank in range(tp):
        if rank not in files:
            builder.missing(f"consolidated.{rank:02d}.pth", rank)
        elif odd := sorted(held.get(rank, first).keys() ^ first.keys()):
            message = f"{files[rank]} and the first rank's file differ in {some(odd)}. It may belong to another model."
            builder.fault("foreign-file", message, files[rank], rank, odd[0])
    _place(builder, [held.get(rank, {}) for rank in range(tp)], first, dim, model)
    return builder.finish(
        "meta-llama",
        topology=Topology(tp=tp, pp=1),
        coordinates=Grid(tp).coordinates(),
        metadata=metadata,
        model=model,
        training=Training(dtype=first[QUERY].dtype if QUERY in first else None, buffers=frozenset({FREQUENCIES})),
    )


def _ranks_by_width(first: Tensors, dim: int | None, model: ModelFacts, params: Any) -> int:
    """Count the ranks by one rank's share of the queries, which works even if the last files are lost."""
    head_dim = first_whole([params], ["head_dim"], 1)
    width = model.heads * head_dim if model.heads and head_dim else dim
    rows = first[QUERY].shape[0] if QUERY in first else 0
    return width // rows if width and rows and width % rows == 0 and width // rows < 100 else 1


def _place(builder: IndexBuilder, ranks: list[Tensors], first: Tensors, dim: int | None, model: ModelFacts) -> None:
    tp, ties = len(ranks), storage_ties(first)
    values = {name: [own.get(name) for own in ranks] for name in first if name not in ties}
    shapes = {name: [(tensor or first[name]).shape for tensor in by_rank] for name, by_rank in values.items()}
    shards = Cutter(builder, shapes, values, model, lambda name: _proved(name, shapes[name][0], dim, tp)).shards()
    for name, by_rank in values.items():
        repeats = tp if builder.cuts.get(name) == REPLICATED else _repeats(name, shapes, model, tp)
        distinct = shards[name] if repeats == 1 else builder.cuts[name].join(shapes[name][::repeats])
        for rank, tensor in enumerate(by_rank):
            if tensor:
                role = Role.REPLICA if rank % repeats else Role.PRIMARY
                builder.place(name, WEIGHT, tensor, distinct[rank // repeats], rank=rank, role=role)
    for alias, owner in ties.items():
        builder.table.tie(alias, owner)


def _proved(name: str, shape: Shape, dim: int | None, tp: int) -> ShardSpec | None:
    """Return the cut that a shape proves. Every projection has the model's width on one axis, whole or cut."""
    if NORM.fullmatch(name) and shape == (dim,):
        return REPLICATED
    if not PROJECTION.fullmatch(name) or len(shape) != 2:
        return None
    if name.startswith("tok_embeddings") and shape[1] * tp == dim:  # up to Llama 2
        return ShardSpec(1)
    axis = 0 if name.endswith(("wo.weight", "w2.weight")) else 1
    return ShardSpec(1 - axis) if shape[axis] == dim else None


def _repeats(name: str, shapes: Mapping[str, list[Shape]], model: ModelFacts, tp: int) -> int:
    """Count the neighbouring ranks that hold one key head, as with the 405B on 16 ranks."""
    if not (KEY_OR_VALUE.fullmatch(name) and QUERY in shapes and model.heads and model.kv_heads):
        return 1
    head_dim = shapes[QUERY][0][0] * tp // model.heads
    return tp // model.kv_heads if tp % model.kv_heads == 0 and shapes[name][0][0] == head_dim else 1


FORMAT = Format(
    "Meta's consolidated.NN.pth", lambda folder: bool(folder.matching(RANK_FILE)), read, member=RANK_FILE, order=90
)
