"""Load a Megatron checkpoint into a real Megatron-Core GPTModel and compare it with a case.

    pip install torch==2.13.0 megatron-core==0.16.1 einops safetensors numpy
    python megatron_resume.py FOLDER CASE [--tp N] [--pp N] [--dp N] [--ep N] [--vpp N]
                              [--optimizer] [--padded-vocab N]

FOLDER is the save folder or one iter_* folder, in the torch_dist or the legacy format. CASE is a
megatron-* corpus case; it gives the model's sizes and the truth. Weights must match bit for bit
in the model's dtype, and the loss on a fixed batch must be close to the one recorded. With
--optimizer the fp32 masters and Adam moments must match too. Exit status 0 on a match; the last
line is the verdict. FOLDER is unpickled without restriction: give it only files you trust.
A torch_dist folder without common.pt needs megatron-core==0.21.0 (and triton) instead.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from megatron_cpu import Degrees, Run, Shape  # isort: skip  (must precede megatron.core)

import torch
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu

# isort: split
from dcp_common import RankError, Tensors, differences, read_case, run_ranks

VOCAB_ROWS = ("embedding.word_embeddings.weight", "output_layer.weight")


def iteration_folder(folder: Path) -> Path:
    tracker = folder / "latest_checkpointed_iteration.txt"
    if not tracker.exists():
        return folder
    latest = tracker.read_text().strip()
    return folder / (latest if latest == "release" else f"iter_{int(latest):07d}")


def load(
    folder: Path, shape: Shape, degrees: Degrees, vocab: int, with_optimizer: bool
) -> tuple[Tensors, Tensors, Tensors, float]:
    """Runs on every rank; returns the loaded weights, masters, moments and the probe loss."""
    folder = iteration_folder(folder)
    sharded = dist_checkpointing.check_is_distributed_checkpoint(str(folder))
    metadata: dict[str, Any] = {}
    if sharded:
        metadata = dist_checkpointing.load_content_metadata(str(folder)) or {}
        flat = "distrib_optim_sharding_type" in metadata
    else:
        flat = any(folder.glob("*/distrib_optim.pt"))
    run = Run(shape, degrees, flat and with_optimizer, vocab, seed=4321)
    if with_optimizer:
        run.step(0)  # torch's AdamW has no state to load into before its first step
    if sharded:
        wanted = run.sharded_state(metadata, with_optimizer, loading=True)
        state = dist_checkpointing.load(wanted, str(folder))
    else:
        folder /= run.rank_folder()
        state = torch.load(folder / "model_optim_rng.pt", weights_only=False)
        for key, degree in (("tensor", degrees.tp), ("pipeline", degrees.pp)):
            said = getattr(state["args"], f"{key}_model_parallel_size")
            assert said == degree, f"args.{key}_model_parallel_size is {said}, not {degree}"
    for key, model in zip(run.model_keys(), run.models, strict=True):
        model.load_state_dict(state[key], strict=True)
    if with_optimizer:
        run.optimizer.load_state_dict(state["optimizer"])
        if flat and not sharded:
            run.optimizer.load_parameter_state(str(folder / "distrib_optim.pt"))
    assert mpu.get_data_parallel_world_size() == degrees.dp
    return *run.live_state(with_optimizer), run.probe_loss()


def check(
    folder: Path,
    config: dict[str, Any],
    weights: Tensors,
    moments: Tensors,
    degrees: Degrees,
    vocab: int | None = None,
) -> tuple[bool, str]:
    """Whether `folder` loads at `degrees` and matches; empty `moments` skips the optimizer."""
    shape = Shape(**{f.name: config[f.name] for f in fields(Shape)})
    rows = vocab or len(weights[VOCAB_ROWS[0]])
    try:
        model, masters, loaded_moments, loss = run_ranks(
            lambda: load(folder.resolve(), shape, degrees, rows, bool(moments)),
            degrees.world,
            Path.cwd(),
        )
    except RankError as error:
        return False, f"FAIL: Megatron-Core could not load it: {error}"

    same_padding = rows == len(weights[VOCAB_ROWS[0]])

    def trimmed(tensors: Tensors) -> Tensors:
        if same_padding:
            return tensors
        return {name: t[: shape.vocab_size] if name.startswith(VOCAB_ROWS) else t for name, t in tensors.items()}

    dtype = torch.bfloat16 if shape.bf16 else torch.float32
    pairs = {"weight": ({name: t.to(dtype) for name, t in weights.items()}, model)}
    if moments:
        pairs |= {"master": (weights, masters), "moment": (moments, loaded_moments)}
    wrong = [
        f"{kind} {name}" for kind, (want, got) in pairs.items() for name in differences(trimmed(want), trimmed(got))
    ]
    total = sum(len(want) for want, _ in pairs.values())
    if wrong:
        return False, f"FAIL: {len(wrong)} of {total} tensors differ, e.g. {', '.join(wrong[:3])}"
    if not same_padding:  # padding rows take part in the softmax, so the loss is another one
        return True, f"OK: {total} tensors match bit for bit, vocabulary padding aside"
    losses = f"loss {loss:.5f}, saved run {config['probe_loss']:.5f}"
    if abs(loss - config["probe_loss"]) > (3e-3 if shape.bf16 else 1e-5):
        return False, f"FAIL: tensors match but the model computes something else: {losses}"
    return True, f"OK: {total} tensors match bit for bit; {losses}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", type=Path)
    for degree in ("tp", "pp", "dp", "ep"):
        parser.add_argument(f"--{degree}", type=int, default=1)
    parser.add_argument("--vpp", type=int, help="virtual stages per pipeline rank")
    parser.add_argument("--optimizer", action="store_true")
    parser.add_argument("--padded-vocab", type=int, help="default: as many rows as the truth has")
    args = parser.parse_args()
    facts, weights, moments = read_case(args.case)
    if args.optimizer and not moments:
        parser.error("this case has no optimizer state")
    degrees = Degrees(args.tp, args.pp, args.dp, args.ep, args.vpp)
    moments = moments if args.optimizer else {}
    ok, verdict = check(args.folder, facts["config"], weights, moments, degrees, args.padded_vocab)
    print(verdict)
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
