"""Train a small regression in fp32 under ZeRO, on global batches that do not depend on dp."""

import torch
import torch.distributed as dist
from common import gather
from torch import nn

from on_deepspeed import engines

GLOBAL_BATCH, STEPS, SAVED_STEP = 12, 9, 4


def train(stage, save=None, resume=None):
    """Return the loss of each step that this run took."""
    torch.manual_seed(1 + bool(resume))  # a resumed run must owe nothing to its initial weights
    model = nn.Sequential(nn.Linear(7, 19), nn.LayerNorm(19), nn.Tanh(), nn.Linear(19, 19), nn.Tanh(), nn.Linear(19, 3))
    dp = dist.get_world_size()
    config = {
        "train_micro_batch_size_per_gpu": GLOBAL_BATCH // dp,
        "zero_optimization": {"stage": stage},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.03, "warmup_num_steps": 20}},
    }
    engine, losses = engines.start(model, engines.decay_groups(model), config, resume), {}
    if resume:
        engines.load(engine, resume)
    while (step := engine.global_steps) < STEPS:
        inputs = torch.randn(GLOBAL_BATCH, 7, generator=torch.Generator().manual_seed(step)).chunk(dp)[dist.get_rank()]
        loss = engines.train_step(engine, nn.functional.mse_loss(engine(inputs), inputs[:, :3].sin()))
        losses[step] = sum(gather(loss)) / dp
        if save and engine.global_steps == SAVED_STEP:
            engine.save_checkpoint(save)
    return losses
