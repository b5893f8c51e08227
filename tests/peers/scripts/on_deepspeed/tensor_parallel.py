"""Linear layers, an embedding and a loss that are split among tensor ranks, as Megatron splits them."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F


class TP:
    """This rank's tensor-parallel group."""

    group, rank, size = None, 0, 1

    @classmethod
    def join(cls, rank_lists):
        """Create every group, as all ranks must, and keep this rank's."""
        cls.group, _ = dist.new_subgroups_by_enumeration(rank_lists)
        cls.rank, cls.size = dist.get_rank(cls.group), dist.get_world_size(cls.group)

    @classmethod
    def reduced(cls, x, op=dist.ReduceOp.SUM):
        x = x.contiguous().clone()
        if cls.size > 1:
            dist.all_reduce(x, op, cls.group)
        return x


class Enter(torch.autograd.Function):
    """Pass the input on, and sum its gradient over the group."""

    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, gradient: TP.reduced(gradient))


class Leave(torch.autograd.Function):
    """Sum the input over the group, and pass its gradient on."""

    forward = staticmethod(lambda _, x: TP.reduced(x))
    backward = staticmethod(lambda _, gradient: gradient)


def shard(shape, dim, blocks=1):
    """Return this rank's share of a zeroed parameter. Its `cut` holds the arguments of `common.join`."""
    parameter = nn.Parameter(torch.zeros(shape).chunk(TP.size, dim)[TP.rank].clone())
    parameter.cut = dim, blocks
    parameter.tensor_model_parallel = parameter.model_parallel = True  # read by DeepSpeed's gradient norm
    return parameter


class ColumnLinear(nn.Module):
    def __init__(self, inputs, outputs, bias, blocks=1):
        super().__init__()
        self.weight = shard((outputs, inputs), 0, blocks)
        self.bias = shard((outputs,), 0, blocks) if bias else None

    def forward(self, x):
        return F.linear(Enter.apply(x), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, inputs, outputs, bias):
        super().__init__()
        self.weight = shard((outputs, inputs), 1)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x):
        y = Leave.apply(F.linear(x, self.weight))
        return y if self.bias is None else y + self.bias


def local_ids(ids, rows):
    """Return the ids as rows of this rank's shard, and which of them lie in it."""
    local = ids - TP.rank * rows
    return local.clamp(0, rows - 1), (local >= 0) & (local < rows)


class VocabEmbedding(nn.Module):
    def __init__(self, rows, hidden):
        super().__init__()
        self.weight = shard((rows, hidden), 0)

    def forward(self, ids):
        local, mine = local_ids(ids, len(self.weight))
        return Leave.apply(F.embedding(local, self.weight) * mine.unsqueeze(-1))


def cross_entropy(logits, labels, vocab):
    """Return the mean loss over sharded logits. Rows from `vocab` on are padding, and stay out of the softmax."""
    rows = logits.shape[-1]
    logits = logits.float().masked_fill(torch.arange(rows) + TP.rank * rows >= vocab, -1e30)
    logits = logits - TP.reduced(logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    local, mine = local_ids(labels, rows)
    target = Leave.apply(logits.gather(-1, local.unsqueeze(-1)).squeeze(-1) * mine)
    return (Leave.apply(logits.exp().sum(-1)).log() - target).mean()
