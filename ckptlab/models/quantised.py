"""The quantised weights of a checkpoint, each known as one tensor."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import Table
from ckptlab.models.config import saved_config
from ckptlab.models.layers import Layers, layers_of
from ckptlab.models.schemes import QuantisedWeight, Recogniser, method_of
from ckptlab.storage.dtypes import TRAINING_FLOATS

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is early compressed-tensors'
ACTIVATION_SCALE = re.compile(
    r".*\.(input|output|[qkv]|kv)(_global)?_(scale(_ub)?|zero_point)|.*[._]activation_scale|.*\.qscale_act"
)
SCALE_ENDS = ("_scale", "_ub", "_point", "_act")  # of those names; much quicker to look for
# A tensor that is of no use without its codes. The group has all of their name, or its beginning.
WEIGHT_SCALE = re.compile(r"(.*\.weight)(?:_scale_inv|_scale|\.absmax)|(.*_proj)_scale(?:s|_inv)|(.*\.)(?:qzeros|SCB)")
OTHER_CODES = ("qweight", "compressed", "B")  # of GPTQ and AWQ, of sparse formats, and of Marlin
WEIGHTS_ONLY = ("bitsandbytes", "mxfp4", "gptq", "awq")  # these methods save no scales of activations
_WEIGHTS: WeakKeyDictionary[Table, dict[str, QuantisedWeight]] = WeakKeyDictionary()
_DECODING: WeakKeyDictionary[Table, dict[str, QuantisedWeight]] = WeakKeyDictionary()


def quantization_config(index: CheckpointIndex) -> Mapping[str, Any]:
    """Return what config.json says of quantisation. A model with several towers may say it of its text model."""
    config = saved_config(index)
    homes = (home for home in (config, config.get("text_config")) if isinstance(home, Mapping))
    return next((home[key] for home in homes for key in CONFIG_KEYS if isinstance(home.get(key), Mapping)), {})


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in CONFIG_KEYS
    }


def quantised_weights(index: CheckpointIndex) -> Mapping[str, QuantisedWeight]:
    """Return the quantised weights by the stored name of their codes. A tied name has its owner's parts."""
    if index.table not in _WEIGHTS:
        _WEIGHTS[index.table] = _recognised(index)
    return _WEIGHTS[index.table]


def _recognised(index: CheckpointIndex) -> dict[str, QuantisedWeight]:
    table = index.table
    if all(info.dtype in TRAINING_FLOATS for info in table.tensors):  # even codes in a float's dtype have uint8 JSON
        return {}
    found = dict(Recogniser(index, quantization_config(index)).weights())
    for alias, owner in table.ties.items():
        if weight := found.get(owner):
            plain = re.sub(r"(?<=weight)_packed$|[._]blocks$|q(?=weight$)", "", alias)
            found[alias] = weight._replace(name=plain)
    return found


def decoding_names(index: CheckpointIndex) -> Mapping[str, QuantisedWeight]:
    """Return the names of scales, zero points and tables, each with the weight that it decodes."""
    if index.table not in _DECODING:
        _DECODING[index.table] = _decoding(index.table, quantised_weights(index))
    return _DECODING[index.table]


def _decoding(table: Table, weights: Mapping[str, QuantisedWeight]) -> dict[str, QuantisedWeight]:
    owned = {part: one for name, one in weights.items() if name not in table.ties for part in one.parts.values()}
    owned |= {alias: owned[owner] for alias, owner in table.ties.items() if owner in owned}
    return {name: weight for name, weight in owned.items() if name not in weights}


def model_layers(index: CheckpointIndex) -> Layers:
    """Return the checkpoint's layers, in which a quantised weight has its plain name too."""
    layers, weights = layers_of(index.table), quantised_weights(index)
    return replace(layers, of={one.name: layers.of[name] for name, one in weights.items()} | layers.of)


def activation_scales(index: CheckpointIndex) -> list[str]:
    """Return the names with which a quantised model rounds its activations and its cache. They are no weights."""
    config = quantization_config(index)
    if not (quantised_weights(index) or config) or method_of(config) in WEIGHTS_ONLY:
        return []
    return [name for name in index.table.by_name if name.endswith(SCALE_ENDS) and ACTIVATION_SCALE.fullmatch(name)]


def parameter_counts(index: CheckpointIndex, table: Table) -> dict[str, int]:
    """Return the parameters of each name of `table`, which is the checkpoint's own or that of a reshape.

    Tied names, buffers and scales are left out, and codes count as the values that they stand for.
    """
    weights, numels = quantised_weights(index), table.shapes.prod(1).tolist()
    uncounted = {*table.ties, *index.training.buffers, *decoding_names(index), *activation_scales(index)}
    return {
        name: math.prod(weights[name].shape) if name in weights else numels[number]
        for name, number in table.select().items()
        if name not in uncounted
    }


def lost_codes(index: CheckpointIndex) -> dict[str, str]:
    """Return the weights that have a scale and no codes, each with the name of that scale."""
    if not (quantised_weights(index) or quantization_config(index)):
        return {}
    found, names = {}, index.table.by_name
    for match in filter(None, map(WEIGHT_SCALE.fullmatch, names)):
        plain = match[1] or match[2] or f"{match[3]}weight"
        module = plain.removesuffix("weight")
        codes = plain, f"{plain}_packed", f"{plain}_blocks", *(module + other for other in OTHER_CODES)
        if not any(name in names for name in codes):
            found[plain] = match[0]
    return found


def damage(index: CheckpointIndex) -> dict[str, str]:
    """Return the weights that cannot be decoded, as a part is lost or misshapen, each with the cause."""
    lost = {name: f"the codes that go with {scale!r} are missing" for name, scale in lost_codes(index).items()}
    return {weight.name: weight.damage for weight in quantised_weights(index).values() if weight.damage} | lost
