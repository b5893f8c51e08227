"""What is known of a torchtitan model, whose checkpoint has no config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckptlab.core.table import UNNAMED, Table
from ckptlab.errors import HintError
from ckptlab.models.config import size_keys
from ckptlab.models.family import Family, Settings, family_of
from ckptlab.models.recorded import Recorded
from ckptlab.models.settings import PLAIN, SPELLINGS, config_of, keys_of, settings_of

WRITTEN, OLDER, NEWER = NAMINGS = "torchtitan", "torchtitan_0_2", "torchtitan_0_4"
# Every mixture has this buffer, which steers tokens to idle experts, unless its load_balance_coeff is None.
ROUTING_BIAS = re.compile(r"(mtp_)?layers\.[0-9]+\.(moe|feed_forward)\.expert_bias(_E)?")
# Release 0.3 saves Q, K and V apart, and their optimizer state as that of the one parameter which they are in memory.
FUSED_STATE = re.compile(r"optimizer\.state\.(.+\.qkv_linear)\.wqkv\.(weight|bias)\.(\w+)")
OF_A_NAMED_FAMILY = ("router_score", "latent_eps")
SCORES_PER_GROUP = 2  # its router ranks a group of experts by this many
OLD_LATENT_EPS = 1e-5  # before release 0.4


def has_unnamed_state(table: Table) -> bool:
    """Say whether some optimizer state is tied to no parameter. That of a fused QKV is known by its key."""
    unnamed = (info.name for info in table.tensors if info.state == UNNAMED)
    return UNNAMED in table.states and not all(map(FUSED_STATE.fullmatch, unnamed))


def record(path: str, family: Family, naming: str, given: Settings) -> Recorded:
    """Return what torchtitan's names imply. `family` is the one that they fit best."""
    if "kv_up" in family.roles and "model_type" not in given:
        raise HintError(
            f"{path} does not record whether its router takes a sigmoid or a softmax, and torchtitan has models of "
            "both kinds. Give config={'model_type': 'deepseek_v3'} for the first, or 'deepseek_v2' for the second.",
            *(path, "config"),
        )
    settings: dict[str, Any] = {"positions": "rotary", "norm": "rmsnorm", "activation": "silu"}
    settings |= {key: family.requires[key] for key in ("activation", "glu_offset") if key in family.requires}
    if named := family_of(given):  # to name it is to say how it routes
        settings |= {key: named.requires[key] for key in OF_A_NAMED_FAMILY if key in named.requires}
    if naming != OLDER:  # whose names others use too
        settings |= {"interleaved": family.trainers[naming].interleaved, "qkv_layout": "per_head"}
    return Recorded({}, settings, {}, {})


def usual_settings(family: Family, naming: str, layers: int) -> dict[str, Any]:
    """Return the settings of the trainer's own models of this family, as far as the family's file lists them."""
    if not (usual := family.trainers[naming].usual):
        return {}
    sizes = {key: layers if size == "layers" else 1 for key, size in size_keys().items()}
    settings = settings_of(family, {**sizes, **usual})
    words = (family.config[key].setting for key in usual)
    names = (SPELLINGS[word].setting if word in SPELLINGS else word for word in words)
    return {name: settings[name] for name in names}


def departures(family: Family, naming: str, config: Mapping[str, Any]) -> list[str]:
    """Say where a config computes something else than torchtitan's own models. It loads the weights regardless."""
    settings, notes = settings_of(family, config), []
    usual = {name: PLAIN[name] for name in ("rope_scaling", "window", "routed_scale", "groups", "top_groups")}
    usual |= {"activation": family.requires.get("activation", "silu")}
    usual |= usual_settings(family, naming, settings["layers"])
    keys = [
        key for name in usual if name != "context" and settings[name] != usual[name] for key in keys_of(family, name)
    ]
    sides = [config_of(family, one) for one in (settings, settings | usual)]
    if keys := [key for key in keys if sides[0].get(key) != sides[1].get(key)]:
        ours, theirs = (", ".join(f"{key}={side.get(key)!r}" for key in keys) for side in sides)
        notes.append(
            f"The config has {ours}, where torchtitan's usual {family.name} has {theirs}. Its checkpoints record none "
            "of these, so the two compute the same only if its model is built with the config's values."
        )
    if settings["scores_per_group"] not in (None, SCORES_PER_GROUP):
        notes.append(
            f"torchtitan ranks a group of experts by its best {SCORES_PER_GROUP} scores, and {family.name} by its best "
            f"{settings['scores_per_group']}, so some tokens go to other experts."
        )
    if settings["kv_rank"] and naming != NEWER:
        notes.append(
            f"Before 0.4, torchtitan gives the two norms inside latent attention an epsilon of {OLD_LATENT_EPS}, and "
            f"transformers takes only {settings['latent_eps']}, so their logits differ slightly."
        )
    return notes
