"""Resume the corpus's tensor-, pipeline- and expert-parallel runs (ds3d-*)."""

import enum
import sys
from collections import defaultdict
from types import ModuleType, SimpleNamespace

import deepspeed
import torch
from common import gather, join

from on_deepspeed import engines
from on_deepspeed.mixture import Mixture
from on_deepspeed.pipeline import Pipeline
from on_deepspeed.tensor_parallel import TP


def stand_in_for_megatron():
    """Provide the enums that the saved `args` name."""
    for name in ("megatron", "megatron.enums", "megatron.core", "megatron.core.enums"):
        sys.modules[name] = ModuleType(name)
    sys.modules["megatron.enums"].PositionEmbeddingType = enum.Enum("PositionEmbeddingType", "rotary absolute alibi")
    sys.modules["megatron.core.enums"].ModelType = enum.Enum("ModelType", "encoder_or_decoder encoder_and_decoder")


def whole(copies, cut):
    """Return a tensor's whole states from each holder's (tensor rank, states), and raise if two copies differ."""
    shards = {}
    for tp_rank, states in copies:
        torch.testing.assert_close(states, shards.setdefault(tp_rank if cut else 0, states), rtol=0, atol=0)
    return {key: join([shards[rank][key] for rank in sorted(shards)], *cut) for key in states} if cut else shards[0]


def held_by(engine):
    """Return the tensors of all ranks, joined. Every copy must agree: data-parallel, tensor-parallel or tied."""
    engines.link_moments(engine)
    mine = [
        (name, getattr(p, "cut", None), TP.rank, {"working": p.detach().clone()} | engines.optimizer_states(p))
        for name, p in engine.module.whole_names()
    ]
    copies = defaultdict(list)
    for pieces in gather(mine):
        for name, cut, tp_rank, states in pieces:
            copies[name, cut].append((tp_rank, states))
    return engines.report({name: whole(found, cut) for (name, cut), found in copies.items()})


def loss_in_fp32(model, tokens):
    """Return the loss of the 16-bit weights in fp32 arithmetic, which hardly depends on the degrees."""
    kept = [(parameter, parameter.data) for parameter in model.parameters()]
    for parameter, data in kept:
        parameter.data = data.float()
    with torch.no_grad():
        loss = model.loss(tokens).item()
    for parameter, data in kept:
        parameter.data = data
    return loss


def resume(folder, spec, config, tokens):
    """Return what the engine holds after the load, its loss on `tokens`, and the loss of one more training step."""
    stand_in_for_megatron()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    spec, tokens = SimpleNamespace(**spec), torch.tensor(tokens)
    model = (Mixture if spec.family == "moe" else Pipeline)(spec).bfloat16()
    engine = engines.start(model, model.groups(), config, folder)
    engines.load(engine, folder)
    held = held_by(engine) | {"steps": engines.step_counts(engine), "loss": loss_in_fp32(model, tokens)}
    return held | {"next": {"loss": model.train_step(engine, tokens)}}
