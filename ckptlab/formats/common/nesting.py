"""Finding the model's weights among the tensors of a nested state, by the keys that lead to each."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from ckptlab.basics.units import some
from ckptlab.errors import HintError
from ckptlab.formats.common.index_builder import IndexBuilder

Keys = tuple[str, ...]
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
RANDOM_STATE = re.compile(r"[^.]*(?<![a-zA-Z])(rng|RNG|random_states?)(?![a-z])[^.]*")
TRAINING_STATE = re.compile(r"[^.]*(optim|(?<![a-z])(opt|ema|scaler|scheduler)(?![a-z]))[^.]*")


def weight_names(builder: IndexBuilder, tensors: Collection[Keys], floats: Sequence[Keys]) -> dict[Keys, str]:
    """Return the tensors that are weights, each with its name. `floats` are those that could show where a model is."""
    if (hinted := builder.hints.weights_key) is not None:
        named = ((keys, ".".join(keys)) for keys in tensors)
        if names := {keys: name[len(hinted) + 1 :] for keys, name in named if name.startswith(f"{hinted}.")}:
            return names
        holders = list(dict.fromkeys(".".join(keys[:-1]) for keys in floats if keys[1:]))
        advice = f"Give one of {holders[:8]} as the hint 'weights_key'." if holders else "Drop the hint 'weights_key'."
        raise HintError(f"{builder} has no tensors under {hinted!r}. {advice}", builder, "weights_key")
    home = _home([keys for keys in floats if not _is_training_state(keys)] or floats or list(tensors))
    depth, is_named = len(home), bool(home) and home[-1] in WEIGHT_KEYS
    inside = (keys for keys in tensors if keys[:depth] == home)
    return {keys: ".".join(keys[depth:]) for keys in inside if is_named or not _is_training_state(keys[depth:])}


def assume_weights(builder: IndexBuilder, names: dict[Keys, str], others: Collection[Keys]) -> None:
    """Say where the weights were taken from, if some of them, or `others`, could have been meant."""
    if builder.hints.weights_key is not None or not names:
        return
    keys, name = next(iter(names.items()))
    home = ".".join(keys).removesuffix(name).rstrip(".")
    parts = list(dict.fromkeys(".".join(keys[:-1]) for keys in names if "." in keys[-1]))
    if len(parts) > 1 and home.rpartition(".")[2] not in WEIGHT_KEYS:
        text = f"The state dicts under {some(list(map(repr, parts)))} are read as the parts of one model."
        builder.assume(f"{text} The hint 'weights_key' picks one.", hint="weights_key")
    if others:
        places = dict.fromkeys(".".join(other[:-1] or other) for other in others)
        builder.assume(
            f"The weights are taken from {repr(home) if home else 'the top level'}; the tensors under "
            f"{some(list(map(repr, places)))} are listed as unnamed. The hint 'weights_key' overrides it.",
            hint="weights_key",
        )


def is_random_state(keys: Keys) -> bool:
    return any(map(RANDOM_STATE.fullmatch, keys))


def _is_training_state(keys: Keys) -> bool:
    return (
        (len(keys) > 1 and keys[-1] in MOMENTS)
        or is_random_state(keys)
        or any(map(TRAINING_STATE.fullmatch, keys[:-1]))
    )


def _home(tensors: Sequence[Keys]) -> Keys:
    """Descend to the model's state dict. Several under keys that say nothing are parts of one model."""
    home: Keys = ()
    while (key := _way_down(tensors, bool(home) and home[-1] in WEIGHT_KEYS)) is not None:
        home, tensors = (*home, key), [keys[1:] for keys in tensors if keys[0] == key and keys[1:]]
    return home


def _way_down(tensors: Sequence[Keys], is_in_model: bool) -> str | None:
    own, deeper = [keys[0] for keys in tensors if not keys[1:]], [keys for keys in tensors if keys[1:]]
    children = {keys[0] for keys in deeper}
    known = next((key for key in WEIGHT_KEYS if key in children), None)
    if is_in_model:  # a model may have a part called `net`
        return known if known and not own and (len(children) == 1 or known.endswith("state_dict")) else None
    if known or any("." in name for name in own):
        return known
    if found := next((keys for key in WEIGHT_KEYS for keys in deeper if key in keys[:-1]), None):
        return found[0]
    return deeper[0][0] if len(children) == 1 and (not own or any("." in keys[-1] for keys in deeper)) else None
