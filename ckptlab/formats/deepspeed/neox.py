"""What GPT-NeoX adds to a DeepSpeed step: its settings in `configs/`, which say how some shards are joined."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import some
from ckptlab.core.index import ModelFacts
from ckptlab.core.topology import Grid
from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.models.conventions import NEOX_ROW_BIAS
from ckptlab.storage.containers import yaml_file
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

CONFIGS, SETTINGS = "configs", "neox_config"  # the folder, and the key of the metadata
CONFIG_FILE = re.compile(r".+\.(ya?ml|json)")
DEGREE = r"(\b{}[-_]parallel[-_]size\W+)[1-9][0-9]*"


def _files(folder: Folder) -> list[File]:
    return [file for _, file in folder.folders[CONFIGS].matching(CONFIG_FILE)] if CONFIGS in folder.folders else []


def read_settings(builder: IndexBuilder) -> dict[str, Any]:
    """Return the settings of all the files as one entry of the metadata. A key may be spelt with hyphens."""
    loaded = (builder.load(file, "metadata", parse=yaml_file.load) or {} for file in _files(builder.folder))
    settings = {key.replace("-", "_"): value for one in loaded for key, value in one.items()}
    return {SETTINGS: settings} if settings else {}


def summed_biases(
    builder: IndexBuilder, settings: Mapping[str, Any], names: Collection[str], tp: int
) -> frozenset[str]:
    """Return the biases that each tensor rank adds before the all-reduce, as all do under a parallel residual."""
    biases = list(filter(NEOX_ROW_BIAS.fullmatch, names)) if tp > 1 else []
    if not settings and any(".attention." in name for name in biases):  # Megatron-DeepSpeed has self_attention
        builder.assume(
            f"{builder} has GPT-NeoX's names and no {CONFIGS}/, so {some(biases, 1)} and its like are read as "
            f"replicas. With gpt_j_residual they must be summed: copy the run's .yml files into {builder}/{CONFIGS}."
        )
    return frozenset(biases if settings.get("gpt_j_residual") else ())


def with_qkv_layout(builder: IndexBuilder, settings: Mapping[str, Any], facts: ModelFacts, tp: int) -> ModelFacts:
    """Return `facts` with the order of a grouped-query QKV, which is not that of GPT-NeoX's other models."""
    if tp == 1 or facts.qkv_layout or first_whole([settings], ["num_kv_heads"], 1) in (None, facts.heads):
        return facts
    builder.assume(
        "With num_kv_heads, each rank's fused QKV is read as its Q, then its K, then its V, as GPT-NeoX holds it now. "
        "For a release that kept each head's together, give the hint qkv_layout='per_head'.",
        hint="qkv_layout",
    )
    return replace(facts, qkv_layout="blocks")


def carried_settings(folder: Folder, tag: str, grid: Grid) -> Iterator[OutputFile]:
    """Yield the files with the new degrees. A pipeline degree of 0 means no pipeline module, and stays."""
    for file in _files(folder):
        text = re.sub(DEGREE.format("model"), rf"\g<1>{grid.tp}", file.text())
        text = re.sub(DEGREE.format("pipe"), rf"\g<1>{grid.pp}", text)
        yield OutputFile(f"{tag}/{CONFIGS}/{file.name}", [text.encode()])
