"""The options and the order of the transforms that a plain merge does not need. Each is imported when asked for."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

from ckptlab.basics.options import FLAG, Kind, Option, kind, one_of, words
from ckptlab.basics.units import is_whole
from ckptlab.models.config import ADAPTER_CONFIG, CONFIG
from ckptlab.storage.dtypes import SHORT_NAMES, TRAINING_FLOATS
from ckptlab.transforms import MODEL, Options, Transform
from ckptlab.view.view import View


def _when_asked(
    order: int, function: str, *options: Option, also: Callable[[Options], object] | None = None
) -> Transform:
    """Declare a transform that runs if one of its own options is given, or if `also` says that another needs it."""

    def apply(view: View, given: Options) -> View:
        is_asked = any(given[one.name] is not one.default for one in options) or (also and also(given))
        return pkgutil.resolve_name(f"ckptlab.transforms.{function}")(view, given) if is_asked else view

    return Transform(apply, order, options)


def _dtype(value: object) -> str:
    name = str(value).removeprefix("torch.").lower()
    if (name := SHORT_NAMES.get(name, name)) not in TRAINING_FLOATS:
        raise ValueError
    return name


DTYPE = Kind(f"one of {', '.join(SHORT_NAMES)}, or none to keep each", _dtype, "choice", (*SHORT_NAMES,))
TOKENS = kind(
    "True, or a number of tokens", lambda v: isinstance(v, bool) or is_whole(v, 1), "number", nargs="?", const=True
)

DEQUANTIZE = _when_asked(
    5,
    "dequantize:dequantize",
    Option("dequantize", FLAG, "Decode FP8, compressed-tensors, MXFP4 and NF4 weights to plain ones.", False),
)
LORA = _when_asked(
    20,
    "lora:lora",
    Option("lora", one_of("fold", "extract"), "Fold adapters into their base, or extract them for PEFT.", label="LoRA"),
    Option(
        "base",
        MODEL,
        "The model that was tuned: adapters are folded into it, and `combine` adds changes to it.",
        rare=True,
    ),
    Option(
        "adapter_config",
        ADAPTER_CONFIG,
        "Keys for `adapter_config.json`, as a dict or a JSON file.",
        example='{"lora_alpha": 16}',
        rare=True,
    ),
)
TRIM = _when_asked(
    30,
    "trim:trim",
    Option(
        "trim_vocab",
        TOKENS,
        "Cut the embedding and the head to the recorded vocabulary (`True`), or to that many tokens.",
        False,
        example="32000",
        rare=True,
    ),
)
CONVERT = _when_asked(
    40,
    "convert:convert",
    Option(
        "config",
        CONFIG,
        "Keys for `config.json`, as a dict or a JSON file.",
        example='{"model_type": "llama"}',
        rare=True,
    ),
    also=lambda given: given["format"] == "hf",
)
LIKE = _when_asked(
    41,
    "like:like",
    Option(
        "like",
        MODEL,
        "The model that was tuned. The output gets its names, dtypes and side files, and is checked against it.",
        label="Like the model",
    ),
)
CAST = _when_asked(
    50,
    "cast:cast_floats",
    Option("dtype", DTYPE, "Cast floats to this dtype. A value that overflows is an error.", label="Data type"),
    Option(
        "keep_dtype",
        words("GLOB"),
        "Do not cast the names, of the source or the output, that match.",
        label="Do not cast",
        example="*norm*",
        rare=True,
    ),
    also=lambda given: given["like"],
)
QUANTIZE = _when_asked(
    60,
    "quantize:quantize",
    Option("quantize", one_of("fp8"), "Round the projections to FP8, with a scale for each 128x128 block."),
)
