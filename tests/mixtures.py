"""The mixtures of experts in inputs/families, saved as Megatron's legacy checkpoints."""

import argparse
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ckptlab

FOLDER = Path(__file__).parent / "inputs/families"
MIXTURES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))


class Mixture:
    def __init__(self, name):
        self.weights = load_file(path := FOLDER / f"{name}.safetensors")
        self.tokens, self.logits = self.weights.pop("input_ids"), self.weights.pop("logits")
        with safe_open(path, "pt") as file:
            self.args = json.loads(file.metadata()["args"])

    def open(self, folder, **args):
        """Save the model on one rank, with these arguments changed, and open it."""
        args = argparse.Namespace(**self.args | {"tensor_model_parallel_size": 1} | args)
        (rank := folder / "iter_0000001/mp_rank_00").mkdir(parents=True)
        saved = {"args": args, "checkpoint_version": 3.0, "iteration": 1, "model": self.weights}
        torch.save(saved, rank / "model_optim_rng.pt")
        return ckptlab.open(rank.parent)
