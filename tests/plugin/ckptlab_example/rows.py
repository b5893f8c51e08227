"""A made-up format. `rows.json` has the step and each tensor's shape; each rank saves its rows of every tensor."""

from ckptlab.core.shards import Shard
from ckptlab.formats.common.index_builder import Format


def read(builder):
    manifest = builder.side_files(["rows"])["rows"]
    for rank, starts in enumerate(manifest["starts"]):
        name = f"rows-{rank}.safetensors"
        if name not in builder.folder.files:
            builder.missing(name, rank)
            continue
        for key, tensor in (builder.load(builder.folder.files[name], "weights", rank) or {}).items():
            whole = manifest["shapes"][key]
            offset = [starts[key]] + [0] * (len(whole) - 1)
            builder.place(key, "weight", tensor, Shard.box(whole, offset, tensor.shape), rank=rank)
    return builder.finish("rows", step=manifest["step"])


FORMAT = Format("the example's rows.json", lambda folder: "rows.json" in folder.files, read)
