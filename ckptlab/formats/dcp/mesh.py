"""A pickled DTensor or ShardedTensor: which part of its whole tensor a rank holds, and what it says of the job."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptlab.core.regions import Shape
from ckptlab.core.shards import ShardSpec
from ckptlab.core.topology import AXES, UNKNOWN, Topology, unknown_coordinates
from ckptlab.errors import UnsupportedError
from ckptlab.formats.dcp.degrees import Degrees
from ckptlab.storage.containers.unpickling import SHARDED_TENSOR, StandIn, fields, global_name
from ckptlab.storage.files import File
from ckptlab.storage.records import Record
from ckptlab.storage.tensors import StoredTensor

AXIS_NAMES = {
    "tp": re.compile(r"tp|tensor(_parallel)?"),
    "pp": re.compile(r"pp|pipeline(_parallel)?"),
    "dp": re.compile(r"(dp|ddp|fsdp|data_parallel)(_.*)?|cp|replicate|shard"),
}


class Mesh(NamedTuple):
    sizes: Shape
    axes: tuple[str | None, ...]  # of `AXES`, where the mesh's own names tell
    coordinate: Shape  # of the rank that saved it

    def along(self, axis: str) -> tuple[int, int]:
        """The degree of `axis`, and the rank's place on it."""
        degree, place = 1, 0
        for size, own, at in zip(*self, strict=True):
            if own == axis:
                degree, place = degree * size, place * size + at
        return degree, place


class DTensor(NamedTuple):
    local: StoredTensor
    shape: Shape  # whole
    offset: Shape
    size: Shape  # what the placements give this rank
    cut: ShardSpec  # by the mesh's tensor axis
    shards: int  # over the data axes
    job: Mesh  # the root mesh, if it was saved


def is_dtensor(value: Any) -> bool:
    return "_local_tensor" in fields(value)


def parse_dtensor(value: Any, source: str) -> DTensor:
    local, spec = fields(value)["_local_tensor"], fields(fields(value)["_spec"])
    if not isinstance(local, StoredTensor):
        raise UnsupportedError(f"{source} is a DTensor around a kind of tensor that is not read. Save plain tensors.")
    mesh, shape = _mesh(spec["mesh"], source), tuple(value.args[2])
    offset, size, cut, shards = [0] * len(shape), list(shape), ShardSpec(), 1
    for mesh_axis, axis in _cutting_order(spec, mesh, source):
        width = -(-size[axis] // mesh.sizes[mesh_axis])  # as torch.chunk: the last ranks go short
        start = min(width * mesh.coordinate[mesh_axis], size[axis])
        offset[axis], size[axis] = offset[axis] + start, min(width, size[axis] - start)
        if mesh.axes[mesh_axis] == "tp":
            cut = ShardSpec(axis)
        else:
            shards *= mesh.sizes[mesh_axis]
    root = fields(spec["mesh"]).get("_root_mesh")
    return DTensor(local, shape, tuple(offset), tuple(size), cut, shards, _mesh(root, source) if root else mesh)


def is_sharded_tensor(value: Any) -> bool:
    """Tell whether this is a ShardedTensor, as FSDP 1 saves when it has no device mesh."""
    kinds = (value, *value.args[:1]) if isinstance(value, StandIn) else ()
    return any(global_name(kind) == SHARDED_TENSOR for kind in kinds)


def parse_sharded_tensor(value: Any, file: File, source: str) -> DTensor:
    """Describe it as a DTensor on a mesh of data ranks. A rank that holds nothing of it has no shard."""
    shards, whole, group = value.state[0], *map(fields, value.state[1:3])
    shape, properties = tuple(whole["size"]), whole["tensor_properties"]
    job = Mesh((group["global_world_size"],), ("dp",), (group["global_rank"],))
    if not shards:
        dtype = (global_name(properties.state[0]) or "").removeprefix("torch.")
        nothing = StoredTensor(Record(file, 0, 0), dtype, (0,) * len(shape))
        return DTensor(nothing, shape, nothing.shape, nothing.shape, ShardSpec(), group["local_world_size"], job)
    local, box = fields(shards[0])["tensor"], fields(fields(shards[0])["metadata"])
    if len(shards) > 1 or not isinstance(local, StoredTensor):
        raise UnsupportedError(f"{source} is a ShardedTensor of several or nested shards. Save it with DCP.", file)
    offset, size = tuple(box["shard_offsets"]), tuple(box["shard_sizes"])
    return DTensor(local, shape, offset, size, ShardSpec(), group["local_world_size"], job)


def _mesh(value: Any, source: str) -> Mesh:
    """Releases differ in how they keep the sizes."""
    mesh = fields(value)
    layout, ranks = fields(mesh.get("_layout")), mesh.get("mesh") or mesh.get("_mesh")
    if "axes" in layout:
        sizes = [math.prod(fields(axis)["shape"]) for axis in layout["axes"]]
    elif isinstance(ranks, StoredTensor):
        sizes = list(ranks.shape)
    else:
        sizes = [int(np.prod(size)) for size in layout.get("shape", ())]
    coordinate = mesh.get("_coordinate_on_dim")
    if not sizes or coordinate is None or len(coordinate) != len(sizes):
        raise UnsupportedError(f"{source} is on a mesh that does not give this rank's place. Save it with DCP.")
    names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names") or [""] * len(sizes)
    axes = [next((axis for axis, pattern in AXIS_NAMES.items() if pattern.fullmatch(name)), None) for name in names]
    return Mesh(tuple(sizes), tuple(axes), tuple(coordinate))


def _cutting_order(spec: Mapping[str, Any], mesh: Mesh, source: str) -> list[tuple[int, int]]:
    """Each (mesh axis, tensor axis), first cut first. A strided shard cuts what `split_factor` ranks cut before."""
    order: dict[int, list[int]] = {}
    for mesh_axis, placement in reversed(list(enumerate(spec["placements"]))):
        kind, facts = (global_name(placement) or "").rpartition(".")[2], fields(placement)
        if kind == "Replicate":
            continue
        earlier = order.setdefault(facts.get("dim", -1), [])
        products = [math.prod(mesh.sizes[axis] for axis in earlier[:count]) for count in range(len(earlier) + 1)]
        factor = facts.get("split_factor", facts.get("_split_factor")) if kind == "_StridedShard" else 1
        interleaved = kind == "_StridedShard" and spec.get("use_strided_shard_as_shard_order") is False
        if kind not in ("Shard", "_StridedShard") or facts.get("dim", -1) < 0 or factor not in products or interleaved:
            raise UnsupportedError(
                f"{source} has the placement {kind}, which gives a rank no one box of the values. "
                "Redistribute it to Shard or Replicate before saving."
            )
        earlier.insert(products.index(factor), mesh_axis)
    for entry in spec.get("shard_order") or ():
        axis, mesh_axes = entry.args or (fields(entry)["tensor_dim"], fields(entry)["mesh_dims"])
        order[axis] = list(mesh_axes)
    return [(mesh_axis, axis) for axis, mesh_axes in order.items() for mesh_axis in mesh_axes]


def recorded_degrees(by_rank: Mapping[int, Mapping[str, DTensor]], world: int) -> Degrees | None:
    """From each rank's weights, if a mesh spans the job and names its axes."""
    coordinates, job = unknown_coordinates(world), None
    for rank, weights in by_rank.items():
        meshes = (tensor.job for tensor in weights.values())
        job = next((mesh for mesh in meshes if math.prod(mesh.along(axis)[0] for axis in AXES) == world), None)
        if job is None:
            return None
        coordinates[rank] = [job.along(axis)[1] if axis in AXIS_NAMES else UNKNOWN for axis in AXES]
    if job is None:
        return None
    tp, pp, dp, _ = (job.along(axis)[0] for axis in AXES)
    tensors = {name: tensor for weights in by_rank.values() for name, tensor in weights.items()}
    cuts = {name: tensor.cut for name, tensor in tensors.items() if tp > 1}
    return Degrees(Topology(tp, pp, dp), coordinates, cuts, max(tensor.shards for tensor in tensors.values()))
