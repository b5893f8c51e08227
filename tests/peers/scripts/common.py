"""What the jobs of every framework share."""

import torch
import torch.distributed as dist

MOMENTS = ("exp_avg", "exp_avg_sq")


def gather(item):
    """Return every rank's `item`, in the order of the ranks."""
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def join(shards, dim, blocks=1):
    """Join the shards of a tensor that is `blocks` equal blocks along `dim`, of each of which a rank has a share."""
    shares = [shard.chunk(blocks, dim) for shard in shards]
    return torch.cat([share[block] for block in range(blocks) for share in shares], dim)
