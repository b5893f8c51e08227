"""Train a small model in fp32 under real DeepSpeed, on global batches that do not depend on dp. Prints the losses.

python train_deepspeed.py DP STAGE STEPS [--save FOLDER --at STEP] [--resume FOLDER]
"""

import argparse
import json
import tempfile
from pathlib import Path

import deepspeed_zero as maker
import torch
import torch.distributed as dist
from torch import nn

GLOBAL_BATCH = 12


def train(args: argparse.Namespace, report: Path) -> None:
    torch.manual_seed(1 + bool(args.resume))  # a resumed run must owe nothing to its initial weights
    model = nn.Sequential(nn.Linear(7, 19), nn.LayerNorm(19), nn.Tanh(), nn.Linear(19, 19), nn.Tanh(), nn.Linear(19, 3))
    share = GLOBAL_BATCH // args.dp
    config = {
        "train_micro_batch_size_per_gpu": share,
        "zero_optimization": {"stage": args.stage},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.03, "warmup_num_steps": 20}},
        "checkpoint": {"load_universal": bool(args.resume and (args.resume / "latest_universal").exists())},
    }
    engine = maker.start_engine(maker.Spec(), model, config)
    if args.resume:
        engine.load_checkpoint(str(args.resume))
    losses = {}
    while (step := engine.global_steps) < args.steps:
        batch = torch.randn(GLOBAL_BATCH, 7, generator=torch.Generator().manual_seed(step))
        inputs = batch[dist.get_rank() * share :][:share]
        loss = nn.functional.mse_loss(engine(inputs), inputs[:, :3].sin())
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses[step] = total.item() / args.dp
        if args.save and engine.global_steps == args.at:
            engine.save_checkpoint(str(args.save))
    if not dist.get_rank():
        report.write_text(json.dumps(losses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("dp", "stage", "steps", "--at"):
        parser.add_argument(name, type=int)
    for name in ("--save", "--resume"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    maker.prepare(maker.Spec())
    with tempfile.TemporaryDirectory() as scratch:
        maker.run_ranks(lambda: train(options, Path(scratch, "losses")), options.dp, timeout=300)
        print(Path(scratch, "losses").read_text())
