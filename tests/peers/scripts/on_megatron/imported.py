"""Build Megatron-Core's model, optimizer and scheduler from an imported checkpoint's own args, and go on training."""

from dataclasses import fields
from pathlib import Path

import torch
import torch.nn.functional as F
from common import gather
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core import parallel_state as mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module


def named_alike(kind, args):
    """Return the args that are fields of a config class, which is how Megatron-LM fills one in."""
    return {field.name: getattr(args, field.name) for field in fields(kind) if field.name in args}


def build(args):
    mpu.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = named_alike(TransformerConfig, args) | {
        "num_moe_experts": getattr(args, "num_experts", None),
        "num_query_groups": args.num_query_groups if getattr(args, "group_query_attention", False) else None,
        "gated_linear_unit": args.swiglu,
        "activation_func": F.silu,
        "pipeline_dtype": args.params_dtype,
        "use_cpu_initialization": True,
        "batch_p2p_comm": False,
        "finalize_model_grads_func": finalize_model_grads,
    }
    config = TransformerConfig(**settings)
    if config.num_moe_experts:
        layers = get_gpt_decoder_block_spec(config, False, normalization=args.normalization)
    else:
        layers = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization=args.normalization)
    model = GPTModel(
        config,
        layers,
        vocab_size=args.vocab_size,  # as --padded-vocab-size can ask, so that no padding enters the loss
        max_sequence_length=args.max_position_embeddings,
        pre_process=mpu.is_pipeline_first_stage(),
        post_process=mpu.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
    )
    model.model_type = ModelType.encoder_or_decoder
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return model


def scheduler_of(optimizer, args):
    batch, decay = args.global_batch_size, args.weight_decay
    return OptimizerParamScheduler(
        optimizer,
        *(0.0, args.lr, args.min_lr, args.lr_warmup_iters * batch, args.train_iters * batch, args.lr_decay_style),
        *(decay, decay, args.train_iters * batch, "constant"),
        use_checkpoint_opt_param_scheduler=False,  # so it insists that the saved schedule is the one of the args
    )


def train_step(wrapped, optimizer, batch):
    """Update the model from a global batch, and return its mean loss."""
    tokens = torch.tensor(batch).chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
    rows, length = len(tokens), tokens.shape[1] - 1
    positions, mask = torch.arange(length).expand(rows, length), torch.ones(1, 1, length, length).triu(1).bool()

    def forward(_, model):
        losses = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())
        return losses, lambda losses: (losses.float().mean(), {"loss": losses.mean().item()})

    wrapped.zero_grad_buffer()
    optimizer.zero_grad()
    reports = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None],
        model=[wrapped],
        num_microbatches=1,
        seq_length=length,
        micro_batch_size=rows,
        forward_only=False,
    )
    updated, _, _ = optimizer.step()
    assert updated
    losses = [report["loss"] for of_a_rank in gather(reports) for report in of_a_rank]
    return sum(losses) / len(losses)


def resume(folder, batches):
    """Return the loss of each step from the saved one on. `batches` has the tokens of every step of the run."""
    (step,) = map(str, Path(folder).glob("iter_*"))
    args = dist_checkpointing.load_common_state_dict(step)["args"]
    model = build(args)
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=args.use_distributed_optimizer
    )
    wrapped = DistributedDataParallel(model.config, ddp, Float16Module(model.config, model) if args.bf16 else model)
    # The first step only gives torch's AdamW a state to load into. Its clipping needs kernels for a GPU.
    adam = OptimizerConfig(**named_alike(OptimizerConfig, args) | {"clip_grad": 0.0})
    optimizer = get_megatron_optimizer(adam, [wrapped])
    scheduler = scheduler_of(optimizer, args)
    train_step(wrapped, optimizer, batches[0])

    metadata = dist_checkpointing.load_content_metadata(step)
    metadata |= {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
    wanted = {"model": model.sharded_state_dict(metadata=metadata)}
    wanted["optimizer"] = optimizer.sharded_state_dict(wanted, is_loading=True, metadata=metadata)
    state = dist_checkpointing.load(wanted, step)
    model.load_state_dict(state["model"], strict=True)
    optimizer.load_state_dict(state["optimizer"])
    for part in optimizer.chained_optimizers:
        for held in part.optimizer.state.values():  # Megatron gives them all one tensor, which each would count up
            held["step"] = held["step"].clone()
    scheduler.load_state_dict(state["opt_param_scheduler"])

    losses = {}
    for done in range(state["iteration"], args.train_iters):
        losses[done + 1] = train_step(wrapped, optimizer, batches[done])
        scheduler.step(args.global_batch_size)
    return losses
