"""The options that the API declares itself. Those of a merge belong to its transforms, and a job's to the engine."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ckptlab.basics.options import COUNT, FLAG, TEXT, Kind, Option, is_list, kind, one_of, words
from ckptlab.basics.units import is_whole, parse_bytes
from ckptlab.core.topology import MAX_RANKS
from ckptlab.formats.writers import WRITERS
from ckptlab.models.config import CONFIG

# Each is a stated relation that held for every element. With "changed" or "zeros", any weights would pass.
ALLOWABLE = ("rounding", "padding", "transposed", "reordered", "scaled", "only_a", "only_b")


def _allowable(value: Any) -> list[str]:
    kinds = [one for text in words("KIND").clean(value) for one in text.replace(",", " ").split()]
    if not {*kinds} <= {"equal", *ALLOWABLE}:
        raise ValueError("with it, wrong weights would pass" if {"changed", "zeros"} & {*kinds} else "")
    return kinds


def _is_amount(value: Any, least: float = math.ulp(0)) -> bool:
    return isinstance(value, Real) and least <= float(value) < math.inf


def _gpu_bytes(value: Any) -> int:
    """Return a GPU's memory in bytes. A bare number under 1,000 counts gigabytes."""
    if not _is_amount(size := parse_bytes(str(value), bare_gigabytes=True), 1000):
        raise ValueError
    return int(size or 0)


BOUNDS = kind("rising layer numbers", lambda v: is_list(v, lambda n: is_whole(n, 0)), "json", metavar="0,N,...")
FORMATS = (*WRITERS, "megatron")  # which of them serve depends on the source
SPEEDS = kind(
    "bytes a second, or a pair: (inside, across)",
    lambda value: _is_amount(value) or (is_list(value, _is_amount) and len(value) in (1, 2)),
    "json",
)
FACTOR = kind("a number above 0", _is_amount, "number")
GPUS = kind(f"a whole number from 1 to {MAX_RANKS:,}", lambda v: is_whole(v, 1) and v <= MAX_RANKS, "number")
GPU_BYTES = Kind("a GPU's memory, such as 80, '80GB' or 80e9", _gpu_bytes, "number")
DEEPSPEED_CONFIG = Kind("a dict or a path", lambda value: value, "json")  # checked as it is loaded

DEGREES = (
    Option("tp", COUNT, "The tensor-parallel degree.", label="tp"),
    Option("pp", COUNT, "The number of pipeline stages.", label="pp"),
    Option("dp", COUNT, "The data-parallel degree.", label="dp"),
    Option("ep", COUNT, "The expert-parallel degree.", label="ep"),
    Option("zero_stage", one_of(0, 1, 2, 3), "The ZeRO stage.", label="ZeRO stage"),
)
FORMAT = Option(
    "format", TEXT._replace(widget="choice", choices=FORMATS), "The format to write. By default it is the source's."
)
IMPORT_OPTIONS = (
    Option(
        "layer_spec",
        one_of("te", "local"),
        "For an import into Megatron: whose layers will load it. By default they are Transformer Engine's.",
        rare=True,
    ),
    Option("config", CONFIG, "For an import: keys for the model's `config.json`, as a dict or a JSON file.", rare=True),
    Option(
        "schedule",
        kind("a dict of Megatron's arguments", lambda value: isinstance(value, Mapping), "json", metavar="JSON"),
        "For an import in mid-run: what the files do not say of the learning rate's schedule and the batch.",
        example='{"global_batch_size": 512}',
        rare=True,
    ),
    Option("dequantize", FLAG, "For an import: decode quantised weights to plain ones.", False, rare=True),
)
RESHAPE_OPTIONS = (
    *DEGREES,
    Option("stage_bounds", BOUNDS, "The layer at which each stage starts, and the end.", example="0, 3, 8", rare=True),
    FORMAT,
    *IMPORT_OPTIONS,
)
WRITE_OPTIONS = (
    FORMAT,
    *IMPORT_OPTIONS,
    Option("dry_run", FLAG, "Write nothing, and list the files and the format's problems.", False),
    Option("verify", FLAG, "Compare every byte of the output with the source.", False, label="Compare every byte"),
)
OTHER = kind(
    "a path or an open checkpoint", lambda v: isinstance(v, str | os.PathLike) or hasattr(v, "_view"), metavar="PATH"
)
REPORT_OPTIONS = (
    Option("deep", FLAG, "Run the deep check, which reads every byte.", False, label="Deep check"),
    Option("stats", FLAG, "Add the statistics of every tensor.", False, label="Statistics"),
    Option(
        "diff",
        OTHER,
        "Add the difference from this other checkpoint.",
        label="Compare with",
        example="out/checkpoint-500",
    ),
)
ALLOW = Option(
    "allow",
    words("KIND")._replace(wanted=f"any of {', '.join(ALLOWABLE)}", clean=_allowable),
    f"Kinds of difference that pass: {', '.join(ALLOWABLE)}.",
)
STEP_SETTINGS = (
    Option("micro_batch", COUNT, "The sequences in a micro-batch.", label="Micro-batch"),
    Option("seq_len", COUNT, "The tokens in a sequence.", label="Sequence length"),
    Option("accumulation", COUNT, "The micro-batches in a step."),
    Option("sequence_parallel", FLAG, "Whether tensor ranks share the sequence.", rare=True),
    Option("recompute", FLAG, "Whether backward repeats each block's forward.", rare=True),
    Option("interleave", COUNT, "The chunks of a pipeline stage.", rare=True),
    Option("top_k", COUNT, "The experts that a token visits.", label="Experts per token", rare=True),
    Option("capacity_factor", FACTOR, "The most tokens that an expert takes, as a multiple of its share.", rare=True),
    Option("gpus_per_node", COUNT, "The size of a node. Consecutive ranks fill one.", label="GPUs per node"),
    Option("config", DEEPSPEED_CONFIG, "A DeepSpeed config, as a dict or a path, laid over the saved one.", rare=True),
)
TRAFFIC_OPTIONS = (
    Option("paper", FLAG, "Add the published figure.", False, rare=True),
    Option(
        "bandwidth", SPEEDS, "Add a lower bound on seconds, at this many bytes a second.", example="25e9", rare=True
    ),
    Option("partial", FLAG, "Leave out an axis that needs an unknown figure, and note it.", False, rare=True),
)
GPU_MEMORY = Option("gpu_memory", GPU_BYTES, "A GPU's bytes, or a size such as `80GB`.", label="GPU memory")
LAYOUTS_OPTIONS = (
    Option("gpus", GPUS, "The number of GPUs to lay the model on.", label="GPUs"),
    GPU_MEMORY,
    Option("illegal", FLAG, "Also list the layouts that cannot run, each with its `reason`.", False, rare=True),
)

SHARE = kind(
    "True, False or a share above 0 and up to 1",
    lambda value: isinstance(value, bool) or (isinstance(value, int | float) and 0 < value <= 1),
    "number",
    nargs="?",
    const=True,
    metavar="SHARE",
)
SAMPLE_OPTION = Option("sample", SHARE, "Read only this share of each tensor; by default 0.01.", False)
