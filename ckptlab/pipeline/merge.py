"""A merge's options, and the files that they ask for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.engine.jobs import JobSpec
from ckptlab.errors import CkptlabError
from ckptlab.formats.export.folder import as_hugging_face, companion_files, folder_files
from ckptlab.formats.export.folding import folded
from ckptlab.formats.export.lora import adapter_files, adapter_in, adapter_weights
from ckptlab.formats.export.model import Model
from ckptlab.formats.export.selection import Words, selected, spared, trimmed, words
from ckptlab.formats.export.settings import Config, read_settings
from ckptlab.formats.export.weights import FILE_NAMES, weight_files
from ckptlab.formats.output import OutputFile
from ckptlab.formats.replacing import seals_among, stale_files
from ckptlab.formats.rescue import rescue_note
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.urls import local_path

FORMATS = (*FILE_NAMES, "hf")


@dataclass(frozen=True)
class MergeOptions:
    """As `Checkpoint.merge` takes them."""

    dtype: str | None = None
    format: str = "safetensors"
    max_shard_size: int | str | None = None
    include: Words = None
    exclude: Words = None
    states: Words = None
    trim_vocab: bool | int = False
    config: Config = None
    lora: str | None = None
    base: CheckpointIndex | None = None
    adapter_config: Config = None
    keep_dtype: Words = None

    @property
    def takes_weights(self) -> bool:
        """Whether it takes one copy of the weights, and no other state."""
        return words("states", self.states) in ([], [WEIGHT], [MASTER])

    def objections(self) -> dict[str, bool]:
        extracts = self.lora == "extract"
        return {
            f"the format {self.format!r} is unknown. Use one of {', '.join(FORMATS)}": self.format not in FORMATS,
            f"lora={self.lora!r} is unknown. Use 'fold' or 'extract'": self.lora not in (None, "fold", "extract"),
            "base is what adapters are folded into. Add lora='fold'": self.base is not None and self.lora != "fold",
            "adapter_config is for adapters. Add the option lora": self.adapter_config is not None and not self.lora,
            "config is for a model's folder. Use format='hf', without lora='extract'": (
                self.config is not None and (self.format != "hf" or extracts)
            ),
            "format='hf' and lora take weights alone. Let states be 'weight' or 'master', or drop it": (
                (self.format == "hf" or bool(self.lora)) and not self.takes_weights
            ),
            "lora='extract' writes one safetensors file. Drop format='torch', max_shard_size and trim_vocab": (
                extracts and (self.format == "torch" or self.max_shard_size is not None or bool(self.trim_vocab))
            ),
        }


def lay_out_merge(index: CheckpointIndex, options: MergeOptions) -> tuple[JobSpec, Protected, tuple[str, ...]]:
    """Return the job, what it must not touch, and the names that its cast leaves alone. It reads no tensor data."""
    for objection, holds in options.objections().items():
        if holds:
            raise CkptlabError(f"Cannot merge {index.path}: {objection}.")
    sources = [index] if options.base is None else [index, options.base]
    model, files = _laid_out(selected(index, options.states, options.include, options.exclude), options, sources)
    assumed = [one for source in sources for one in source.assumptions]
    assumptions = [one.text for one in assumed if not (one.optimizer_only and options.takes_weights)]
    order = JobSpec(
        "Merging",
        model.index,  # the base, where one is named
        [*files, *rescue_note(index)],
        [file for source in sources for file in source.sources],
        [*assumptions, *model.assumptions],
        seals=seals_among(files),
        find_stale=stale_files,
    )
    not_cast = tuple(name for name, weight in model.weights.items() if weight.keeps_dtype)
    paths = [one for one in (options.config, options.adapter_config) if isinstance(one, str | os.PathLike)]
    settings = Protected(files=tuple(local_path(os.fspath(path)) for path in paths))
    return order, Protected.union([settings, *(source.protected for source in sources)]), not_cast


def _laid_out(
    model: Model, options: MergeOptions, sources: Sequence[CheckpointIndex]
) -> tuple[Model, list[OutputFile]]:
    if options.lora:
        if options.lora == "extract":
            model = spared(model, options.dtype, options.keep_dtype)
        adapter = adapter_in(model, read_settings("adapter_config", options.adapter_config))
        if options.lora == "extract":
            files = [*adapter_files(model, adapter, options.dtype), *companion_files(model.index).values()]
            return Model(model.index, adapter_weights(adapter), assumptions=adapter.assumptions), files
        model = folded(model, adapter, None if options.base is None else selected(options.base))
    if options.trim_vocab not in (False, None):
        model = trimmed(model, options.trim_vocab)
    if options.format == "hf":
        model = as_hugging_face(model, read_settings("config", options.config))
    model = spared(model, options.dtype, options.keep_dtype)
    if options.format != "hf":
        return model, weight_files(model.tensors(options.dtype), options.format, options.max_shard_size)
    return model, folder_files(model, options.dtype, options.max_shard_size, sources)
