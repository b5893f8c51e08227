"""Record the collectives of one training step, as torch's dispatcher sees them."""

from collections import Counter
from dataclasses import fields, replace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from on_megatron import gpt

# By the operator's name: the collective, and which of its arguments is the full buffer.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_base_": ("all_to_all", 1),
    "send": ("send", 0),
    "recv_": ("recv", 0),
}
torch_norm, torch_all_to_all = WrappedTorchNorm.__new__, dist.all_to_all_single


def norm_on_a_slice(cls, config, *args, **kwargs):
    """Mark torch's norm as Apex marks its own, which needs a GPU. Megatron then sums its gradients over tp."""
    norm = torch_norm(cls, replace(config, sequence_parallel=False, tensor_model_parallel_size=1), *args, **kwargs)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


def all_to_all(*buffers, output_split_sizes, input_split_sizes, **options):
    """Take the sizes as tensors too. Megatron makes arrays of them only as they leave a GPU."""
    sizes = (None if one is None else one.tolist() for one in (output_split_sizes, input_split_sizes))
    return torch_all_to_all(*buffers, *sizes, **options)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            op, position = OPERATORS[operator.overloadpacket.__name__]
            group = dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject)))
            buffers = tree_leaves(args[position])
            if len(ranks := dist.get_process_group_ranks(group)) > 1:
                self.calls[op, tuple(ranks), str(buffers[0].dtype)[6:], sum(one.nbytes for one in buffers)] += 1
        return operator(*args, **kwargs or {})


def record(config, tp=1, pp=1, ep=1, zero_stage=0, **settings):
    """Return this rank's kinds of call: the op, its group, its dtype, the bytes of one call, and how many were made."""
    WrappedTorchNorm.__new__, dist.all_to_all_single = norm_on_a_slice, all_to_all
    torch.cuda.Stream = torch.cuda.stream = torch.cuda.current_stream = (
        MagicMock()
    )  # they only order copies to the host
    torch.Tensor.record_stream = MagicMock()
    shape = gpt.Shape(**{field.name: config[field.name] for field in fields(gpt.Shape)})
    wrapped, optimizer = gpt.for_training(gpt.build(shape, tp, pp, ep, **settings), distributed=bool(zero_stage))
    source = torch.Generator().manual_seed(dist.get_rank() // tp)
    tokens = torch.randint(shape.vocab_size, (gpt.MICRO_BATCH * gpt.MICRO_BATCHES, gpt.SEQ + 1), generator=source)
    for _ in range(2):  # the first step also sets things up
        wrapped.zero_grad_buffer()
        with Recorder() as recorder:
            gpt.passes(wrapped, tokens, backward=True)
            optimizer.step()
    return [[op, list(ranks), dtype, size, count] for (op, ranks, dtype, size), count in sorted(recorder.calls.items())]
