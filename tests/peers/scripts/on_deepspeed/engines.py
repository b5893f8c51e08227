"""Start a DeepSpeed engine, load a checkpoint into it, and read what it holds."""

from pathlib import Path

import deepspeed
import torch
from common import MOMENTS
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state


def decay_groups(model):
    """Return the optimizer's usual groups: the matrices, which decay, and the rest."""
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, rest = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim < 2]
    groups = [{"name": "decay", "params": matrices}, {"name": "no_decay", "params": rest, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def start(model, groups, config, folder=None):
    """Return an engine that can load the run in `folder`, whether that is native or universal."""
    if folder and Path(folder, "latest_universal").exists():
        config = config | {"checkpoint": {"load_universal": True}}
    adam = torch.optim.AdamW(groups, lr=3e-3, weight_decay=0.1)
    return deepspeed.initialize(model=model, optimizer=adam, config=config)[0]


def load(engine, folder):
    path, _ = engine.load_checkpoint(folder)
    assert path, f"DeepSpeed found no checkpoint in {folder}"


def link_moments(engine):
    """Make the links that `optimizer_states` follows below stage 3: DeepSpeed's own miss all groups but the first."""
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def optimizer_states(parameter):
    """Return copies of the fp32 master and the moments, whole across data parallelism. Every rank must call it."""
    states = {key: safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
    return {key: t.detach().clone() for key, t in (states | {"masters": safe_get_full_fp32_param(parameter)}).items()}


def report(states):
    """Turn {name: {state: tensor}} into the form in which every job reports tensors."""
    held = {kind: {name: one[kind] for name, one in states.items()} for kind in ("working", "masters")}
    return held | {"moments": {(name, key): one[key] for name, one in states.items() for key in MOMENTS if key in one}}


def step_counts(engine):
    """Return the engine's count of steps, and the counts that Adam's bias correction will use."""
    adam = engine.optimizer.optimizer
    counts = {int(holder["step"]) for holder in (*adam.state.values(), *adam.param_groups) if "step" in holder}
    return {"engine": engine.global_steps, "adam": sorted(counts)}


def train_step(engine, loss):
    engine.backward(loss)
    engine.step()
    return loss.item()
