"""Real Megatron-Core GPT training on CPU, shared by the Megatron makers and megatron_resume.py.

Requires: torch, megatron-core (0.13.1, 0.16.1 or 0.21.0), einops, safetensors, numpy. Not a
script. Importing it redirects this process's CUDA calls to the CPU; the model, the pipeline
schedules, the optimizers and the checkpoint code that then run are Megatron-Core's own.
"""

from __future__ import annotations

import functools
import logging
import os
import re
import sys
import typing
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
import torch._dynamo
import torch.nn.functional as F

# 0.21 uses two Python 3.12 features: typing.override and a new argument of warnings.warn.
if not hasattr(typing, "override"):
    typing.override = lambda method: method
    warnings.warn = lambda *_args, **_kwargs: None

from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.strategies import torch as _strategy  # noqa: F401
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.optimizer import (
    DistributedOptimizer,
    OptimizerConfig,
    get_megatron_optimizer,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

# isort: split
from dcp_common import MOMENTS, Tensors, gather, plain

SEQ, MICRO_BATCH, MICRO_BATCHES = 8, 2, 4


def _redirect_cuda() -> None:
    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def call(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return call

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))

    real_type = torch.Tensor.type

    def cuda_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    def nothing(*_args: Any, **_kwargs: Any) -> None:
        return None

    def rng_state(*_args: Any, **_kwargs: Any) -> torch.Tensor:
        return torch.zeros(16, dtype=torch.uint8)

    torch.Tensor.type = cuda_type
    torch.Tensor.cuda = lambda self, *_args, **_kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.manual_seed = torch.cuda.current_stream = nothing
    torch.cuda.is_current_stream_capturing = lambda: False
    RotaryEmbedding._get_cached_emb = lambda self, *args: self._get_emb_and_scale(*args[:2])
    torch.cuda.get_rng_state = tensor_parallel.random._get_cuda_rng_state = rng_state
    tensor_parallel.random._set_cuda_rng_state = nothing


def _do_without_gpu_libraries() -> None:
    moe_utils.te_general_gemm = None
    np.product = np.prod  # 0.13 predates numpy 2
    # The writer would spawn its queue's manager, importing everything again on every rank.
    if writer := sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async"):
        writer._get_write_results_queue = lambda: get_context("fork").Manager().Queue()

    # torch's AdamW, unlike FusedAdam, keeps a `step` per parameter, which no checkpoint holds.
    real_set = DistributedOptimizer._set_main_param_and_optimizer_states

    def keep_step(self: Any, parameter: torch.Tensor, tensors: Tensors) -> None:
        step = self._get_main_param_and_optimizer_states(parameter)["step"]
        real_set(self, parameter, {"step": step} | tensors)

    DistributedOptimizer._set_main_param_and_optimizer_states = keep_step


logging.disable(logging.WARNING)
_redirect_cuda()
_do_without_gpu_libraries()


@dataclass(frozen=True)
class Shape:
    """The model, in the words of Megatron's command line."""

    num_layers: int = 4
    hidden_size: int = 16
    ffn_hidden_size: int = 20
    num_attention_heads: int = 8
    num_query_groups: int = 4
    kv_channels: int = 4
    vocab_size: int = 67
    make_vocab_size_divisible_by: int = 8
    swiglu: bool = True
    normalization: str = "RMSNorm"
    position_embedding_type: str = "rope"
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    untie_embeddings_and_output_weights: bool = True
    num_experts: int | None = None
    moe_layer_freq: int = 1
    bf16: bool = True

    def padded_vocab(self, tp: int) -> int:
        unit = self.make_vocab_size_divisible_by * tp
        return -(-self.vocab_size // unit) * unit


@dataclass(frozen=True)
class Degrees:
    """`dp` counts every copy of the dense layers, so `ep` divides it."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    vpp: int | None = None

    @property
    def world(self) -> int:
        return self.tp * self.pp * self.dp


class Run:
    """This rank's model chunks and optimizer."""

    def __init__(self, shape: Shape, degrees: Degrees, distributed_optimizer: bool, vocab: int, seed: int) -> None:
        s, d = self.shape, self.degrees = shape, degrees
        mpu.initialize_model_parallel(d.tp, d.pp, d.vpp, expert_model_parallel_size=d.ep)
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        dtype = torch.bfloat16 if s.bf16 else torch.float32
        self.config = config = TransformerConfig(
            num_layers=s.num_layers,
            hidden_size=s.hidden_size,
            ffn_hidden_size=s.ffn_hidden_size,
            num_attention_heads=s.num_attention_heads,
            num_query_groups=s.num_query_groups,
            kv_channels=s.kv_channels,
            gated_linear_unit=s.swiglu,
            activation_func=F.silu if s.swiglu else F.gelu,
            normalization=s.normalization,
            add_bias_linear=s.add_bias_linear,
            add_qkv_bias=s.add_qkv_bias,
            qk_layernorm=s.qk_layernorm,
            num_moe_experts=s.num_experts,
            moe_layer_freq=s.moe_layer_freq,
            moe_router_load_balancing_type="none",
            tensor_model_parallel_size=d.tp,
            pipeline_model_parallel_size=d.pp,
            virtual_pipeline_model_parallel_size=d.vpp,
            expert_model_parallel_size=d.ep,
            sequence_parallel=bool(s.num_experts) and d.tp > 1,
            use_cpu_initialization=True,
            bf16=s.bf16,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            batch_p2p_comm=False,
            overlap_p2p_comm=bool(d.vpp),
            microbatch_group_size_per_vp_stage=MICRO_BATCHES,
            finalize_model_grads_func=finalize_model_grads,
        )
        self.models = [self._chunk(vocab, i if d.vpp else None) for i in range(d.vpp or 1)]
        self._randomise(seed)
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed_optimizer)
        self.wrapped = [
            DistributedDataParallel(config, ddp, Float16Module(config, m) if s.bf16 else m) for m in self.models
        ]
        adam = OptimizerConfig(
            lr=0.01,
            min_lr=0.001,
            weight_decay=0.01,
            clip_grad=0.0,
            bf16=s.bf16,
            params_dtype=dtype,
            use_distributed_optimizer=distributed_optimizer,
        )
        self.optimizer = get_megatron_optimizer(adam, self.wrapped)

    def _chunk(self, vocab: int, vp_stage: int | None) -> GPTModel:
        s = self.shape
        if s.num_experts:
            spec = get_gpt_decoder_block_spec(self.config, False, normalization=s.normalization, vp_stage=vp_stage)
        else:
            spec = get_gpt_layer_local_spec(qk_layernorm=s.qk_layernorm, normalization=s.normalization)
        model = GPTModel(
            self.config,
            spec,
            vocab_size=vocab,
            max_sequence_length=SEQ,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=not s.untie_embeddings_and_output_weights,
            position_embedding_type=s.position_embedding_type,
            vp_stage=vp_stage,
        )
        model.model_type = ModelType.encoder_or_decoder
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        return model

    def parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """This rank's parameters, named with global layer and expert numbers."""
        per_rank = (self.shape.num_experts or 0) // self.degrees.ep
        first_expert = mpu.get_expert_model_parallel_rank() * per_rank
        for model in self.models:
            for name, parameter in model.named_parameters():
                parts = name.split(".")
                if name.startswith("decoder.layers."):
                    parts[2] = str(model.decoder.layers[int(parts[2])].layer_number - 1)
                if "local_experts" in parts:
                    at = parts.index("local_experts") + 1
                    parts[at] = str(first_expert + int(parts[at]))
                yield ".".join(parts), parameter

    def _randomise(self, seed: int) -> None:
        """Values that depend on name and TP slice only: replicas agree, nothing else does."""
        tied = not self.shape.untie_embeddings_and_output_weights
        for name, parameter in self.parameters():
            if tied and name == "output_layer.weight":
                name = "embedding.word_embeddings.weight"
            part = mpu.get_tensor_model_parallel_rank() if parameter.tensor_model_parallel else 0
            key = int.from_bytes(f"{seed} {part} {name}".encode(), "big") % (2**31 - 1)
            noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(key))
            parameter.data.copy_(0.2 * noise + name.endswith("norm.weight"))

    def loss(self, seed: int, backward: bool) -> float | None:
        """One global batch through the pipeline schedule; its mean loss on the last stage."""

        def batches() -> Iterator[torch.Tensor]:
            source = torch.Generator().manual_seed(seed)
            while True:
                yield torch.randint(self.shape.vocab_size, (MICRO_BATCH, SEQ + 1), generator=source)

        def forward(data: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
            tokens = next(data)
            positions = torch.arange(SEQ).expand(MICRO_BATCH, SEQ)
            mask = torch.ones(1, 1, SEQ, SEQ).triu(1).bool()
            out = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())
            return out, lambda losses: (losses.float().mean(), {"loss": losses.mean().item()})

        reports = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[batches() for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=MICRO_BATCHES,
            seq_length=SEQ,
            micro_batch_size=MICRO_BATCH,
            forward_only=not backward,
        )
        return sum(report["loss"] for report in reports) / len(reports) if reports else None

    def step(self, number: int) -> None:
        for model in self.wrapped:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.loss(100 * number + mpu.get_data_parallel_rank(), backward=True)
        updated, _, _ = self.optimizer.step()
        assert updated

    def probe_loss(self) -> float:
        """The loss on a fixed batch, the same on every rank."""
        with torch.no_grad():
            return next(x for x in gather(self.loss(999, backward=False)) if x is not None)

    def _optimizer_piece(self, parameter: torch.nn.Parameter) -> tuple[int, Tensors] | None:
        """Where this rank's share of a parameter starts, with its master copy and moments."""
        for optimizer in getattr(self.optimizer, "chained_optimizers", [self.optimizer]):
            if hasattr(optimizer, "model_param_group_index_map"):
                if parameter in optimizer.model_param_group_index_map:
                    start = optimizer._get_model_param_range_map(parameter)["param"].start
                    return start, optimizer._get_main_param_and_optimizer_states(parameter)
                continue
            master = getattr(parameter, "main_param", parameter)
            if optimizer.optimizer is not None and master in optimizer.optimizer.state:
                return 0, {"param": master, **optimizer.optimizer.state[master]}
        return None

    def live_state(self, with_optimizer: bool) -> tuple[Tensors, Tensors, Tensors]:
        """Model weights, fp32 masters and moments as a tp=1 model holds them. Collective."""
        tp_rank, pieces = mpu.get_tensor_model_parallel_rank(), []
        for name, parameter in self.parameters():
            axis = parameter.partition_dim if parameter.tensor_model_parallel else None
            where = (tp_rank if axis is not None else 0, axis, parameter.shape)
            pieces.append(("model", name, *where, 0, plain(parameter)))
            if with_optimizer and (piece := self._optimizer_piece(parameter)):
                for kind in ("param", *MOMENTS):
                    pieces.append((kind, name, *where, piece[0], plain(piece[1][kind])))

        slices: dict[tuple[str, str, int | None], dict[int, torch.Tensor]] = defaultdict(dict)
        for kind, name, part, axis, shape, start, data in (p for ps in gather(pieces) for p in ps):
            blank = torch.full(shape, torch.nan, dtype=data.dtype)
            target = slices[kind, name, axis].setdefault(part, blank).view(-1)
            target = target[start : start + data.numel()]
            assert target.isnan().all() or target.equal(data.view(-1)), f"replicas of {name} differ"
            target.copy_(data.view(-1))

        full: dict[str, Tensors] = defaultdict(dict)
        for (kind, name, axis), by_rank in slices.items():
            parts = [by_rank[rank] for rank in sorted(by_rank)]
            if self.shape.swiglu and re.search(r"linear_fc1\.(weight|bias)$", name):
                parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]
            full[kind][name] = torch.cat(parts, axis or 0)
        if not self.shape.untie_embeddings_and_output_weights:
            for tensors in full.values():
                embedding = tensors["embedding.word_embeddings.weight"]
                tensors.setdefault("output_layer.weight", embedding)
        moments = {f"{name}::{m}": t for m in MOMENTS for name, t in full[m].items()}
        return full["model"], full["param"], moments

    def model_keys(self) -> list[str]:
        """The keys under which a checkpoint holds this rank's model chunks."""
        return [f"model{i}" for i in range(len(self.models))] if self.degrees.vpp else ["model"]

    def sharded_state(self, metadata: dict[str, Any], with_optimizer: bool, loading: bool) -> dict[str, Any]:
        group = mpu.get_data_parallel_group(with_context_parallel=True)
        metadata = metadata | {"dp_cp_group": group}
        state = {
            key: model.sharded_state_dict(metadata=metadata)
            for key, model in zip(self.model_keys(), self.models, strict=True)
        }
        if with_optimizer:
            state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        return state

    def rank_folder(self) -> str:
        """The legacy format's folder for this rank."""
        name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
        if self.degrees.pp > 1:
            name += f"_{mpu.get_pipeline_model_parallel_rank():03d}"
        if self.degrees.ep > 1:
            name += f"_{mpu.get_expert_model_parallel_rank():03d}"
        return name
