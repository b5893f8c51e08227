"""Megatron-Core's own GPT model, optimizer and pipeline schedule, on one rank."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from common import gather
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

SEQ, MICRO_BATCH, MICRO_BATCHES = 8, 2, 4
POSITIONS, MASK = torch.arange(SEQ).expand(MICRO_BATCH, SEQ), torch.ones(1, 1, SEQ, SEQ).triu(1).bool()


@dataclass(frozen=True)
class Shape:
    """The model, in the words of Megatron's command line."""

    num_layers: int = 2
    hidden_size: int = 16
    ffn_hidden_size: int = 20
    num_attention_heads: int = 8
    num_query_groups: int = 4
    kv_channels: int = 8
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
    bf16: bool = False


def transformer_config(shape, tp, pp, **settings):
    same = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")
    same += ("normalization", "add_bias_linear", "add_qkv_bias", "qk_layernorm", "moe_layer_freq", "bf16")
    dtype = torch.bfloat16 if shape.bf16 else torch.float32
    return TransformerConfig(
        **{name: getattr(shape, name) for name in same},
        gated_linear_unit=shape.swiglu,
        activation_func=F.silu if shape.swiglu else F.gelu,
        num_moe_experts=shape.num_experts,
        moe_router_load_balancing_type="none",
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        use_cpu_initialization=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        batch_p2p_comm=False,
        finalize_model_grads_func=finalize_model_grads,
        **settings,
    )


def build(shape, tp=1, pp=1, ep=1, **settings):
    """Return this rank's part of the model, with Megatron's initial weights. `settings` go to its config."""
    mpu.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    torch.manual_seed(4321)  # no run of the corpus started from it
    tensor_parallel.model_parallel_cuda_manual_seed(4321)
    config = transformer_config(shape, tp, pp, expert_model_parallel_size=ep, **settings)
    if shape.num_experts:
        layers = get_gpt_decoder_block_spec(config, False, normalization=shape.normalization)
    else:
        layers = get_gpt_layer_local_spec(qk_layernorm=shape.qk_layernorm, normalization=shape.normalization)
    model = GPTModel(
        config,
        layers,
        vocab_size=shape.vocab_size + -shape.vocab_size % (shape.make_vocab_size_divisible_by * tp),
        max_sequence_length=SEQ,
        pre_process=mpu.is_pipeline_first_stage(),
        post_process=mpu.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not shape.untie_embeddings_and_output_weights,
        position_embedding_type=shape.position_embedding_type,
    )
    model.model_type = ModelType.encoder_or_decoder
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return model


def for_training(model, distributed=True):
    """Return the model wrapped for bf16 and data parallelism, and its optimizer, distributed or not."""
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed)
    wrapped = DistributedDataParallel(model.config, ddp, Float16Module(model.config, model))
    adam = OptimizerConfig(
        lr=0.01,
        min_lr=0.001,
        clip_grad=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_distributed_optimizer=distributed,
    )
    return wrapped, get_megatron_optimizer(adam, [wrapped])


def passes(wrapped, tokens, backward=False):
    """Pass a global batch through the pipeline schedule, and return the last stage's report on each micro-batch."""

    def forward(batches, model):
        batch = next(batches)
        losses = model(batch[:, :-1], POSITIONS, MASK, labels=batch[:, 1:].contiguous())
        return losses, lambda losses: (losses.float().mean(), {"loss": losses.mean().item()})

    with torch.set_grad_enabled(backward):
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(tokens.split(MICRO_BATCH))],
            model=[wrapped],
            num_microbatches=MICRO_BATCHES,
            seq_length=SEQ,
            micro_batch_size=MICRO_BATCH,
            forward_only=not backward,
        )


def loss(wrapped, tokens, backward=False):
    """Return the mean loss of a global batch, on every rank."""
    reports = passes(wrapped, tokens, backward)
    last_stage = next(filter(None, gather([report["loss"] for report in reports])))
    return sum(last_stage) / len(last_stage)
