"""Reading Megatron's torch_dist format: a PyTorch distributed checkpoint of global, stacked tensors."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.shards import ShardSpec
from ckptlab.core.table import WEIGHT
from ckptlab.core.topology import Grid, Topology
from ckptlab.errors import NO_PATH, DamagedError, UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import EXTRA_STATE
from ckptlab.formats.dcp.metadata import Metadata, read_metadata
from ckptlab.formats.megatron import names
from ckptlab.formats.megatron.claims import COMMON_KEY
from ckptlab.formats.megatron.dist_optimizer import load_object, place_optimizer, saved_optimizers, unlisted
from ckptlab.formats.megatron.framework_state import Loader, MegatronState, Slot
from ckptlab.formats.megatron.job import MegatronJob, recorded_degrees, saved_state
from ckptlab.formats.megatron.recipes import Recipe, read_recipe
from ckptlab.formats.megatron.stacked import Whole, as_stored, unstacked, weight_keys
from ckptlab.models.megatron_layers import defined_cut
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File

RNG_KEY = re.compile(r"rng_state/shard_[0-9.]+_([1-9][0-9]*)\.([1-9][0-9]*)(?:\.([1-9][0-9]*))?")  # pp, tp, dp
OBJECT_KEY = re.compile(r"(.+)/shard_({0})_({0})".format(r"[0-9]{1,9}(?:\.[0-9]{1,9})*"))
IN_PARTS = re.compile(r".*\.(weight|bias)(_[wv]|\.\w+)|.*\.experts\.experts\.[0-9]+\..*")


def read(builder: IndexBuilder) -> CheckpointIndex:
    _require_backend(builder)
    stored = read_metadata(builder)
    if not (stored.keys or stored.attributes):
        raise DamagedError("its .metadata cannot be read.", NO_PATH)
    common = _common_state(builder, stored)
    if not common:
        builder.no_rescue = "the names of its tensors depend on args that are lost"
    metadata = saved_state(common)
    recipe = Recipe({}) if metadata.get("args") else read_recipe(builder)  # Bridge loads a save with args alone too
    if recipe.args:
        metadata["args"] = recipe.args
    job = _job(builder, metadata, stored)
    keys = weight_keys(stored)
    if key := next(filter(IN_PARTS.fullmatch, keys), None):
        raise UnsupportedError(
            f"{builder} stores a tensor in parts ({key!r}), as singleton_local_shards and Mamba layers do, which is "
            "not read. Convert it with Megatron-LM."
        )
    weights: dict[str, Whole] = {}
    for key, bare in keys.items():
        weights |= unstacked(bare, as_stored(stored.tensors[key]), job.args)
    _place_weights(builder, job, weights)
    source = _framework_state(job, stored, common, saved_optimizers(builder, stored, common))
    groups = place_optimizer(builder, job, stored, source.optimizers, weights)
    return job.finish(builder, "megatron-dist", groups, replace(source, recipe=recipe))


def _framework_state(
    job: MegatronJob, stored: Metadata, common: Mapping[str, Any], optimizers: Sequence[Mapping[Any, Any]]
) -> MegatronState:
    slots: dict[str, Slot] = {}
    for key, bare in weight_keys(stored).items():
        counts = stored.tensors[key].shape[: names.stacked_axes(bare)]
        places = itertools.product(*map(range, counts))
        slots |= {names.unstacked_name(bare, at, job.args): Slot(key, at, counts) for at in places}
    extras: dict[str, Loader] = {}
    generators: dict[tuple[int, int, int], Loader] = {}
    others, by_data_rank = [key for key in stored.tensors if EXTRA_STATE in key], False
    for key, blob in stored.blobs.items():
        slot = _slot_of_object(key)
        if slot.key == "rng_state" and len(slot.at) > 1:
            generators[slot.at[0], slot.at[1], sum(slot.at[2:])] = partial(unlisted, blob)
            by_data_rank = len(slot.at) > 2
        elif slot.key.endswith(EXTRA_STATE) and len(slot.at) >= max(names.stacked_axes(slot.key), 1):
            name = names.unstacked_name(slot.key, slot.at, job.args)
            extras[name], slots[name] = partial(unlisted, blob), slot
        elif key != COMMON_KEY and not names.OPTIMIZER_KEY.match(key):
            others.append(slot.key)
    return MegatronState(common, optimizers, extras, generators, by_data_rank, slots, list(dict.fromkeys(others)))


def _slot_of_object(key: str) -> Slot:
    if not (match := OBJECT_KEY.fullmatch(key)):
        return Slot(key, (), ())
    at, counts = (tuple(map(int, numbers.split("."))) for numbers in (match[2], match[3]))
    return Slot(match[1], at, counts)


def _require_backend(builder: IndexBuilder) -> None:
    file = builder.folder.files.get(names.BACKEND_FILE)
    if file is None:  # it is written last
        builder.missing(names.BACKEND_FILE)
        return
    backend = fields(builder.load(file, "metadata", parse=File.json)).get("sharded_backend", "torch_dist")
    if backend != "torch_dist":
        cause = f"{file} names Megatron's {backend!r:.40} backend, which is not read"
        raise UnsupportedError(f"{cause}. Convert it with --ckpt-convert-format torch_dist.", file)


def _common_state(builder: IndexBuilder, stored: Metadata) -> Mapping[str, Any]:
    if file := builder.folder.files.get(names.COMMON_FILE):
        return fields(builder.load(file, "metadata"))
    if COMMON_KEY not in stored.keys:
        builder.missing(names.COMMON_FILE)
    return fields(load_object(builder, stored, COMMON_KEY))


def _job(builder: IndexBuilder, metadata: dict[str, Any], stored: Metadata) -> MegatronJob:
    """Find the degrees. The keys of the generators' states outrank `args`, which may be from before a conversion."""
    topology = recorded_degrees(fields(metadata.get("args")))
    if match := next(filter(None, map(RNG_KEY.fullmatch, stored.keys)), None):
        pp, tp = int(match[1]), int(match[2])
        if (tp, pp) != (topology.tp, topology.pp):
            topology = Topology(tp, pp, int(match[3]) if match[3] else None, None, topology.zero_stage)
    topology = replace(topology, dp=topology.dp or builder.hints.dp)
    is_distributed = any("param_state_sharding_type" in one for one in metadata.get("optimizer", ()))
    if is_distributed or any(".distributed.dp_group_idx_" in key for key in stored.tensors):
        topology = replace(topology, zero_stage=1)
    grid = Grid.of(topology)
    if topology.dp is None:
        grid = replace(grid, dp=stored.ranks // (grid.tp * grid.pp))
    if topology.tp and grid.world >= stored.ranks:
        return MegatronJob(metadata, topology, grid)
    return MegatronJob(metadata, topology, Grid(dp=stored.ranks), placed=False)


def _place_weights(builder: IndexBuilder, job: MegatronJob, weights: Mapping[str, Whole]) -> None:
    job.shapes = {name: weights[name].shape for name in sorted(weights, key=names.model_order)}
    for name in job.shapes:
        weights[name].place(builder, name, WEIGHT)
        job.dtypes[name] = weights[name].dtype
        if cut := defined_cut(name, job.shapes, builder.hints.gated) or _cut_of_chunks(weights[name], job):
            builder.cuts[name] = cut
    if _is_tied(builder, job):
        builder.table.tie(names.OUTPUT, names.EMBEDDING)
        job.shared |= {names.EMBEDDING} if job.grid.pp > 1 else set()


def _cut_of_chunks(whole: Whole, job: MegatronJob) -> ShardSpec | None:
    """Return the cut that a tensor's chunks show. With one tensor rank they show none."""
    axes = [axis for axis in range(len(whole.shape)) if any(piece.offset[axis] for piece in whole.pieces)]
    if job.grid.tp > 1 and len(axes) < 2 and len(whole.pieces) == (job.grid.tp if axes else 1):
        return ShardSpec(axes[0] if axes else None)
    return None


def _is_tied(builder: IndexBuilder, job: MegatronJob) -> bool:
    """Say whether the output layer is the embedding, in which case it is not stored."""
    untied = job.args.get("untie_embeddings_and_output_weights")
    modules = {name.partition(".")[0] for name in job.shapes} - {"mtp"}
    if untied or names.EMBEDDING not in job.shapes or modules - {"output_layer"} != {"embedding", "decoder"}:
        return False
    if untied is None and names.OUTPUT not in job.shapes:
        builder.assume(f"No args were saved and there is no {names.OUTPUT}, so it is taken to be the embedding.")
    return names.OUTPUT not in job.shapes
