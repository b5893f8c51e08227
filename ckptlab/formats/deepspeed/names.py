"""The names of DeepSpeed's files. `pp_rank` in one is the data rank; `mp_rank` is stage x tp + tensor rank."""

import re
from collections.abc import Callable

MODEL_STATES = re.compile(r"(?:zero_pp_rank_(?P<data>[0-9]+)_?)?mp_rank_(?P<model>[0-9]+)_model_states\.pt")
OPTIMIZER_STATES = re.compile(
    r"(?P<prefix>bf16_|fp16_|)zero_pp_rank_(?P<data>[0-9]+)_?mp_rank_(?P<model>[0-9]+)_optim_states\.pt"
)
LAYER = re.compile(r"layer_(?P<layer>[0-9]+)(?:-model_(?P<tensor>[0-9]+))?-model_states\.pt")
EXPERT = re.compile(
    r"(?:layer_(?P<layer>[0-9]+)_)?expert_(?P<expert>[0-9]+)_mp_rank_(?P<model>[0-9]+)_model_states\.pt"
)
EXPERT_OPTIMIZER = re.compile(r"expp_rank_(?P<expert_rank>[0-9]+)_mp_rank_[0-9]+_optim_states\.pt")
ANY = re.compile(r"(layer_[0-9]+|.*mp_rank_[0-9]+).*(model|optim)_states\.pt")
POINTERS: dict[str, Callable[[str], str]] = {
    "latest": str,
    "latest_universal": str,
    "latest_checkpointed_iteration.txt": "global_step{}".format,
}


def model_states(model_rank: int, data_rank: int | None = None) -> str:
    """Return the name of a model-states file. Only at stage 3 does every data rank write one."""
    return f"{'' if data_rank is None else f'zero_pp_rank_{data_rank}_'}mp_rank_{model_rank:02d}_model_states.pt"


def optimizer_states(prefix: str, model_rank: int, data_rank: int) -> str:
    return f"{prefix}zero_pp_rank_{data_rank}_mp_rank_{model_rank:02d}_optim_states.pt"


def layer(number: int, tensor_rank: int | None) -> str:
    return f"layer_{number:02d}{'' if tensor_rank is None else f'-model_{tensor_rank:02d}'}-model_states.pt"


def expert(moe_layer: int, number: int, model_rank: int) -> str:
    return f"layer_{moe_layer}_expert_{number}_mp_rank_{model_rank:02d}_model_states.pt"


def expert_optimizer(expert_rank: int, model_rank: int) -> str:
    return f"expp_rank_{expert_rank}_mp_rank_{model_rank:02d}_optim_states.pt"
