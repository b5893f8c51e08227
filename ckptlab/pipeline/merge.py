"""Merging: a view goes through the transforms, and its tensors are written whole."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptlab.basics.options import FILE_SIZE, Option, checked, one_of
from ckptlab.basics.plugins import registered
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.jobs import JobResult, Measuring
from ckptlab.engine.options import JobOptions
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import CkptlabError, CkptlabWarning
from ckptlab.formats.common.serving_files import CONFIG, serving_files
from ckptlab.formats.output import json_file
from ckptlab.formats.rescue import rescue_note
from ckptlab.formats.weight_files import weight_files, with_dtype
from ckptlab.models.config import GivenConfig
from ckptlab.pipeline.publish import publish
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.transforms import Options, Transform
from ckptlab.view.expressions import Expression
from ckptlab.view.view import View

FORMAT = one_of("safetensors", "torch", "hf")
LAYOUT_OPTIONS = (
    Option("format", FORMAT, "Write safetensors, a torch.save file, or a folder for `from_pretrained`.", "safetensors"),
    Option("max_shard_size", FILE_SIZE, "Write numbered shards of this size.", label="Shard size", example="5GB"),
)


def transforms() -> list[Transform]:
    return sorted(registered("ckptlab.transforms", Transform), key=lambda transform: transform.order)


def merge_options() -> list[Option]:
    """List the options that say what a merge writes, those of installed plugins too."""
    options = [*LAYOUT_OPTIONS, *(option for transform in transforms() for option in transform.options)]
    if twice := [name for name, count in Counter(option.name for option in options).items() if count > 1]:
        raise CkptlabError(f"Two transforms declare the option {twice[0]!r}. Uninstall the plugin that adds it.")
    return options


class Merge:
    """A merge that is laid out. Making one refuses the options that do not fit, and reads and writes no data."""

    def __init__(self, source: View, given: Mapping[str, Any]) -> None:
        self._given = given
        self._options = options = checked(merge_options(), given, source.path)
        if options["like"] and options["format"] == "safetensors":  # the default, which a model's folder has too
            options["format"] = "hf"
        _require_consistent(source.path, options)
        view = functools.reduce(lambda view, one: one.apply(view, options), transforms(), source)
        is_served = options["format"] == "hf" or options["lora"] == "extract"
        self._serving = serving = serving_files((view.served_from or view.sources) if is_served else ())
        self._view = view.assuming(serving.missing_code(view.config))
        is_marked = len(options["states"] or ()) > 1
        self._tensors = {f"{name}::{state}" if is_marked else name: tensor for name, state, tensor in view.items()}
        self.files = [*_files(view, self._tensors, options), *serving.copies([CONFIG]), *rescue_note(source.index)]
        paths = tuple(str(one.path) for one in options.values() if isinstance(one, GivenConfig) and one.path)
        self.protected = Protected.union(
            [Protected(files=paths), *(one.protected for one in (*view.sources, *view.served_from))]
        )

    def of(self, source: View) -> Merge:
        """Return the same merge of another view."""
        return Merge(source, self._given)

    def run(self, output: Output, job: JobOptions, measuring: Measuring | None = None) -> JobResult:
        view, sink = self._view, output.sink(self.protected)
        assumptions = view.assumed(self._options["states"] or ())
        usual = {one.text for one in view.assumptions if one.is_usual}
        for text in (text for text in assumptions if text not in usual):
            warnings.warn(f"This merge rests on an assumption: {text}", CkptlabWarning, stacklevel=4)
        result = publish("Merging", view, self.files, assumptions, sink, job, measuring=measuring)
        spared = [one for one in TRAINING_FLOATS if self._options["dtype"] not in (None, one)]
        not_cast = tuple(name for name, one in self._tensors.items() if one.dtype in spared)
        return replace(result, not_cast=not_cast, left_behind=self._serving.left_behind(self.files))


def _require_consistent(path: str, options: Options) -> None:
    if (options["format"] == "hf" or options["lora"]) and (options["states"] or [WEIGHT]) not in ([WEIGHT], [MASTER]):
        cause = "format='hf' and lora take weights alone. Let states be 'weight' or 'master', or drop it"
        raise CkptlabError(f"Cannot merge {path}: {cause}.", path, "states")
    if options["like"] and (options["format"] != "hf" or options["lora"] == "extract"):
        cause = "like writes a model's folder. Drop format='torch' and lora='extract'"
        raise CkptlabError(f"Cannot merge {path}: {cause}.", path, "like")
    odd = ["format"] * (options["format"] == "torch") + [
        key for key in ("max_shard_size", "trim_vocab") if options[key]
    ]
    if options["lora"] == "extract" and odd:  # PEFT cannot load shards
        cause = "lora='extract' writes one safetensors file. Drop format='torch', max_shard_size and trim_vocab"
        raise CkptlabError(f"Cannot merge {path}: {cause}.", path, *odd)


def _files(view: View, tensors: Mapping[str, Expression], options: Options) -> Sequence[OutputFile]:
    if options["lora"] == "extract":
        settings = json_file("adapter_config.json", view.config)
        return [*weight_files(tensors, "adapter", None, view.provenance), settings]
    if options["format"] == "hf":
        config = with_dtype(view.config, tensors, options["like"] and options["like"].in_state(None).tensors())
        weights = weight_files(tensors, "safetensors", options["max_shard_size"], view.provenance)
        return [*weights, *[json_file(CONFIG, config)] * bool(view.config)]
    return weight_files(tensors, options["format"], options["max_shard_size"], view.provenance)
