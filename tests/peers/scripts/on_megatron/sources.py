"""Make tiny Megatron checkpoints to export."""

import argparse
from dataclasses import asdict
from pathlib import Path

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding

from on_megatron import gpt


def make(folder, shape, args, tokens):
    """Save a random model of this shape, with these further `args`, and return its logits."""
    shape = gpt.Shape(**shape)
    model = gpt.build(shape)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(0.2 * torch.randn_like(parameter) + name.endswith("norm.weight"))
    model.config.bias_activation_fusion = args.get("bias_gelu_fusion", False)
    if args.get("rotary_interleaved"):
        model.config.rotary_interleaved = True
        scaling = {"rope_scaling": args["use_rope_scaling"], "rope_scaling_factor": args["rope_scaling_factor"]}
        model.rotary_pos_emb = RotaryEmbedding(
            shape.kv_channels, 1.0, True, rotary_base=args["rotary_base"], use_cpu_initialization=True, **scaling
        )
    degrees = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "group_query_attention": True}
    saved = {"args": argparse.Namespace(**asdict(shape), **degrees, **args), "checkpoint_version": 3.0, "iteration": 1}
    rank = Path(folder, "iter_0000001/mp_rank_00")
    rank.mkdir(parents=True)
    torch.save(saved | {"model": model.state_dict_for_save_checkpoint()}, rank / "model_optim_rng.pt")
    return model(torch.tensor(tokens), gpt.POSITIONS, gpt.MASK).detach()
