"""Jobs for Megatron-Core. Importing this package sends the process's CUDA calls to the CPU."""

import functools
import logging

import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401  (imported before the patches)
import torch
from megatron.core import tensor_parallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer.moe import moe_utils

real_type = torch.Tensor.type
real_set_states = DistributedOptimizer._set_main_param_and_optimizer_states


def on_cpu(factory):
    @functools.wraps(factory)
    def call(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return call


def cuda_type(tensor, *args, **kwargs):
    result = real_type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def set_states_but_step(optimizer, parameter, tensors):
    """Keep the `step` that torch's AdamW has for each parameter. FusedAdam has none, so no checkpoint holds it."""
    step = optimizer._get_main_param_and_optimizer_states(parameter)["step"]
    real_set_states(optimizer, parameter, {"step": step} | tensors)


def nothing(*_, **__):
    return None


for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like"):
    setattr(torch, name, on_cpu(getattr(torch, name)))
torch.Tensor.type = cuda_type
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
torch.cuda.current_device = lambda: "cpu"
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.synchronize = torch.cuda.manual_seed = torch.cuda.current_stream = nothing
torch.cuda.get_rng_state = tensor_parallel.random._get_cuda_rng_state = lambda *_, **__: torch.zeros(16).byte()
tensor_parallel.random._set_cuda_rng_state = nothing
moe_utils.te_general_gemm = None
DistributedOptimizer._set_main_param_and_optimizer_states = set_states_but_step
logging.disable(logging.WARNING)
