"""The keys that a user gives for config.json or adapter_config.json: their types, and how they override saved ones."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ckptlab.basics.options import Kind, is_list
from ckptlab.basics.units import format_bytes
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError
from ckptlab.models.family import families
from ckptlab.models.settings import SIZES
from ckptlab.storage.folders import PathLike

Config = Mapping[str, Any] | PathLike | None
MAX_CONFIG_BYTES = 64 * 2**20  # a config that lists every quantised module of the largest models has a few MB
TEXT_KEY = re.compile(r".*(name|path|version|revision|type|token|template|modules|layers_pattern)")  # "7" stays text
LITERAL = re.compile(r"\s*(true|false|[-+.,0-9e \[\]]+)\s*", re.IGNORECASE)
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
# Values of the right type, for keys that a saved config may lack.
EXAMPLES: dict[str, Any] = {
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "rotary_interleaved"), False),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), False),
    **dict.fromkeys(("lora_alpha", "r", "rope_theta", "factor", "max_position_embeddings", "rms_norm_eps"), 1),
    **{key: {} for key in ("rope_scaling", "rope_parameters", "alpha_pattern", "rank_pattern", "text_config", "args")},
}


class GivenConfig(dict[str, Any]):
    """The keys that a user gave. `path` is the file that they came from, which the job must not replace."""

    path: Path | None = None


def _read(name: str, given: Config) -> GivenConfig:
    """Return a dict as JSON would hold it, or the one in a JSON file. A folder stands for its file of this `name`."""
    try:
        if not isinstance(given, str | os.PathLike):
            return GivenConfig(json.loads(json.dumps({**(given or {})})))
        if (path := Path(given).expanduser()).is_dir():
            path /= name
        with path.open("rb") as file:
            if len(text := file.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
                raise ValueError(f"it is larger than {format_bytes(MAX_CONFIG_BYTES)}")
        config = GivenConfig({**json.loads(text)})
    except (OSError, RecursionError) as error:
        raise ValueError(error) from None
    config.path = path.absolute()
    return config


WANTED = "a dict of plain values, a JSON file's path, or its folder's"
CONFIG = Kind(WANTED, partial(_read, "config.json"), "json", (), {"metavar": "JSON"})
ADAPTER_CONFIG = CONFIG._replace(clean=partial(_read, "adapter_config.json"))


def saved_config(index: CheckpointIndex, key: str = "config") -> Mapping[str, Any]:
    return _as_dict(index.metadata.get(key))


def token_ids(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers of the special tokens, such as `pad_token_id`, that a config or a trainer's arguments set."""
    named = {key: value for key, value in settings.items() if str(key).endswith("_token_id")}
    return {key: ids for key, ids in named.items() if type(ids) is int or is_list(ids, lambda one: type(one) is int)}


def size_keys() -> dict[str, str]:
    """Return the keys under which any family's config.json has a size, each with that size's name."""
    return {key: one.setting for family in families() for key, one in family.config.items() if one.setting in SIZES}


def typed(option: str, given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` with each value in the type that its key has. Text such as "false" or "1e6" is converted."""
    return {key: _typed(option, key, value, EXAMPLES.get(key, saved.get(key))) for key, value in given.items()}


def _typed(option: str, key: str, value: Any, example: Any) -> Any:
    if isinstance(value, str) and not isinstance(example, str) and not TEXT_KEY.fullmatch(key):
        with contextlib.suppress(ValueError):
            value = json.loads(re.sub(r"^\.", "0.", value.strip().lower())) if LITERAL.fullmatch(value) else value
    if isinstance(value, list) and key.endswith("_id"):
        value = [_typed(option, key, one, 1) for one in value]
    if isinstance(value, dict):
        of_numbers = key in ("alpha_pattern", "rank_pattern")
        value = typed(option, value, dict.fromkeys(value, 1) if of_numbers else _as_dict(example))
    if isinstance(example, bool):
        fits, wanted = value in (True, False), "True or False"
    elif isinstance(example, int | float) or isinstance(value, float):  # some sizes are lists, by layer
        fits, wanted = (
            (isinstance(value, list) and key not in EXAMPLES) or (type(value) in (int, float) and math.isfinite(value)),
            "a number",
        )
    else:
        fits, wanted = isinstance(value, dict) or not isinstance(example, dict), "a dict"
    if not fits and value is not None:
        raise CkptlabError(f"The {option} has {key}={value!r:.80}. Give {wanted}.", None, option)
    return bool(value) if isinstance(example, bool) and value is not None else value


def overridden(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config with the `given` keys, each put where transformers 4 and 5 will read it."""
    text = _as_dict(saved.get("text_config")) if "text_config" not in given else {}
    of_text = {*text, *(ROPE_KEYS if text.keys() & ROPE_KEYS else ())} - {"model_type", "architectures"}
    in_both = {"tie_word_embeddings", *(saved.keys() & of_text)} if text else set()
    inner = {key: value for key, value in given.items() if key in of_text | in_both}
    outer = typed("config", {key: value for key, value in given.items() if key not in of_text - in_both}, saved)
    config = {**saved, **outer, **_rope(saved, outer)}
    return config | {"text_config": overridden(text, inner)} if inner else config


def _rope(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rotary keys, in both spellings. transformers 5 holds theta and the scaling in `rope_parameters`."""
    sides = [_as_dict(side.get("rope_parameters")) for side in (saved, given)]
    if not any(sides) or not given.keys() & ROPE_KEYS:
        return {}
    if any(isinstance(value, dict) for value in (sides[1] or sides[0]).values()):
        if not sides[1]:
            cause = "The config has rotary settings for each type of layer"
            raise CkptlabError(f"{cause}. Give them as rope_parameters.", None, "config")
        return {}
    shared, scaling = dict[str, Any](), dict[str, Any]()
    for side, parameters in zip((saved, given), sides, strict=True):
        if parameters or "rope_scaling" in side:
            scaling = dict(_as_dict(side.get("rope_scaling")) or parameters)
        for key in ("rope_theta", "partial_rotary_factor"):
            values = [value for value in (scaling.pop(key, None), parameters.get(key), side.get(key)) if value]
            shared |= {key: values[0]} if values else {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    parameters = {**scaling, **shared, "rope_type": kind}
    is_scaled = kind != "default" or scaling.keys() - {"rope_type", "type"}
    return {**shared, "rope_parameters": parameters, "rope_scaling": scaling if is_scaled else None}


def _as_dict(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
