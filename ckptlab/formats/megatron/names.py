"""What Megatron calls its files and its tensors, and the order in which a model has them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptlab.core.topology import Grid
from ckptlab.models.conventions import unfused_norm_name
from ckptlab.models.experts import expert_number, with_expert_number

TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "release"
RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,4})(?:_([0-9]{3,4}))?(?:_([0-9]{3,4}))?")
MODEL_FILE, FLAT_FILE = "model_optim_rng.pt", "distrib_optim.pt"
COMMON_FILE, BACKEND_FILE = "common.pt", "metadata.json"
OPTIMIZER_KEY = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.")  # how its torch_dist keys begin

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
OUTPUT_STATE = "output_layer._extra_state"
DECODER_STACK, PREDICTION_STACK = "decoder.layers.", "mtp.layers."
LAYER = re.compile(r"((?:[^.]+\.)*?layers\.)([0-9]+)\.")  # its stack, and its number
STACKED_LAYERS, STACKED_EXPERTS = re.compile(r"(?<![^.])layers\.(?![0-9])"), ".experts.experts."
# Siblings, in the order in which Megatron-Core's modules define them.
MODULE_ORDER = (
    *("embedding", "word_embeddings", "position_embeddings", "tokentype_embeddings", "encoder", "decoder", "mtp"),
    *("layer_norm_weight", "layer_norm_bias", "weight", "bias", "gate_weight"),
    *("layers", "enorm", "hnorm", "eh_proj", "transformer_layer", "final_layernorm", "output_layer"),
    *("input_layernorm", "self_attention", "pre_cross_attn_layernorm", "cross_attention", "pre_mlp_layernorm", "mlp"),
    *("core_attention", "linear_proj", "linear_qkv", "linear_q", "linear_kv", "linear_q_proj", "linear_q_down_proj"),
    *("linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj", "q_layernorm", "k_layernorm", "kv_layernorm"),
    *("router", "experts", "local_experts", "shared_experts", "linear_fc"),
)
_POSITION = {module: at for at, module in enumerate(MODULE_ORDER)}


def step_folder(tracked: str) -> str:
    """The folder that the tracker file's text names: an iteration, or `release`."""
    return f"iter_{int(tracked):07d}" if re.fullmatch("[0-9]{1,18}", tracked) else tracked


def rank_folder(grid: Grid, tp_rank: int, stage: int, ep_rank: int) -> str:
    return f"mp_rank_{tp_rank:02d}" + f"_{stage:03d}" * (grid.pp > 1) + f"_{ep_rank:03d}" * (grid.ep > 1)


def layer_of(name: str) -> tuple[str, int] | None:
    match = LAYER.match(name)
    return (match[1], int(match[2])) if match else None


def renumbered(name: str, first_layers: Mapping[str, int], first_expert: int) -> str:
    """A rank's own name, with the model's numbers. `first_layers` is by stack; negative numbers go the other way."""
    if match := LAYER.match(name):
        name = f"{match[1]}{int(match[2]) + first_layers[match[1]]}.{name[match.end() :]}"
    expert = expert_number(name)
    return name if expert is None else with_expert_number(name, expert + first_expert)


def layer_counts(names: Iterable[str]) -> dict[str, int]:
    """Count the layers of each stack, among names whose layers count from 0."""
    return {stack: number + 1 for stack, number in sorted(filter(None, map(layer_of, names)))}


def stacked_axes(key: str) -> int:
    """How many leading axes of a torch_dist tensor count layers and experts."""
    return bool(STACKED_LAYERS.search(key)) + (STACKED_EXPERTS in key)


def unstacked_name(key: str, index: Sequence[int], args: Mapping[str, Any]) -> str:
    """The model's name for the tensor at `index` of a torch_dist key's leading axes."""
    local = args.get("transformer_impl") == "local"
    if match := STACKED_LAYERS.search(key):
        key = f"{key[: match.end()]}{index[0]}.{key[match.end() :]}"
    if STACKED_EXPERTS in key and args.get("moe_grouped_gemm") and not local:
        key = f"{key.replace(STACKED_EXPERTS, '.experts.')}{index[-1]}"
    elif STACKED_EXPERTS in key:
        key = key.replace(STACKED_EXPERTS, f".experts.local_experts.{index[-1]}.")
    return unfused_norm_name(key) if local else key


def has_known_place(name: str) -> bool:
    """Whether `model_order` knows all of its modules."""
    return all(not stem or position < len(_POSITION) for position, stem, _ in model_order(name))


def model_order(name: str) -> list[tuple[int, str, int]]:
    """Return a key that sorts names as Megatron-Core lists its parameters. Unknown modules come last."""
    parts = ((part.rstrip("0123456789"), part) for part in name.split("."))
    return [(_POSITION.get(stem, len(_POSITION)), stem, int(part[len(stem) :] or -1)) for stem, part in parts]
