"""A folder that `from_pretrained` loads: weights under Hugging Face's names, config.json, and the tokenizer."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.formats.common.settings import first_whole
from ckptlab.formats.export.lora import has_adapters
from ckptlab.formats.export.mapping import SIZE_KEYS, expected_shape, mapped, places
from ckptlab.formats.export.model import Model
from ckptlab.formats.export.parts import Part, lacking, naming_of, no_place
from ckptlab.formats.export.settings import overridden, typed
from ckptlab.formats.export.weights import json_file, weight_files
from ckptlab.formats.output import NewTensor, OutputFile, copy_of, size_of
from ckptlab.models.conventions import NO_CONVENTION, architecture_of, tied_names, ties_embeddings
from ckptlab.models.hub import DERIVED, HUB_FAMILIES, HubFamily
from ckptlab.models.splits import is_vocabulary
from ckptlab.storage.dtypes import TRAINING_FLOATS

COMPANIONS = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|generation_config|chat_template)\.json"
    r"|(pre|video_pre)?processor_config\.json|(tokenizer|spiece|sentencepiece\.bpe)\.model|(merges|vocab)\.txt"
    r"|chat_template\.jinja|[^/]+\.tiktoken"
)


def as_hugging_face(model: Model, given: Mapping[str, Any]) -> Model:
    """With the Hub's names and a whole config. `given` has the user's keys for it."""
    index = model.index
    if has_adapters(model.weights):
        raise CkptlabError(f"{index.path} has LoRA adapters. Give lora='fold' for a model, or lora='extract'.")
    if (naming := naming_of(model.weights)) is None:
        return _passed_through(model, given)
    joined_by_deepspeed = index.format == "deepspeed-universal" and (index.topology.tp or 1) > 1
    if joined_by_deepspeed and index.model.qkv_layout == "blocks":
        raise UnsupportedError(
            f"{index.path} may hold each rank's Q, K and V in turn, as ds_to_universal joins them. Export the "
            "checkpoint that it was made from."
        )
    return mapped(model, naming, given)


def _passed_through(model: Model, given: Mapping[str, Any]) -> Model:
    saved = model.index.metadata.get("config")
    saved = saved if isinstance(saved, Mapping) else {}
    config = overridden(overridden(saved, typed("config", given, dict.fromkeys(SIZE_KEYS, 1))), model.config)
    if "model_type" not in config:
        raise UnsupportedError(
            f"{model.index.path} has no config.json, and its names are not Megatron's or Meta's. If they are a "
            "Hugging Face model's, give its config, as in config='path/to/config.json'."
        )
    ties = tied_names(config, model.weights)
    weights = {name: one for name, one in model.weights.items() if one is not model.weights.get(ties.get(name, ""))}
    passed = replace(model, weights=weights, config=config)
    if not _check_names(passed):
        _check_sizes(passed, saved, given)
    return passed


def _check_sizes(model: Model, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse the given sizes that cannot be right, for a model whose family is not known."""
    lengths = {length for weight in model.weights.values() for length in weight.shape}
    vocabularies = {
        one.shape[0] for name, one in model.weights.items() if one.shape and is_vocabulary(name, NO_CONVENTION)
    }
    numbers = {int(number) for name in model.weights for number in re.findall(r"\.([0-9]{1,9})\.", name)[:1]}
    for key in sorted(SIZE_KEYS & given.keys()):
        value, before = (first_whole([one, one.get("text_config")], [key]) for one in (model.config, saved))
        if key == "vocab_size":
            fits = value in (vocabularies or lengths)
        elif "layer" in key and before:
            fits = value == len(numbers)
        else:
            fits = before is None and (value in lengths or key not in ("hidden_size", "n_embd"))
        if value != before and not fits:
            raise CkptlabError(
                f"The config gives {key}={given[key]!r:.80}, but the tensors of {model.index.path} have another "
                "size. Leave that key out."
            )


def _check_shapes(model: Model, family: HubFamily, parts: Mapping[str, Part]) -> None:
    sizes = {setting: first_whole([model.config], [key], 1) for key, setting in family.config.items()}
    if not (sizes["hidden"] and sizes["heads"] and sizes["vocab"]):
        return
    defaults = {"kv_heads": sizes["heads"], "head_dim": sizes["hidden"] // sizes["heads"], "ffn": 4 * sizes["hidden"]}
    settings = defaults | {setting: size for setting, size in sizes.items() if size}
    for name, part in parts.items():
        shape = expected_shape(part, settings, gated=False)
        shape = shape[::-1] if family.modules[part.name].transposed else shape
        if model.weights[name].shape != shape:
            raise CkptlabError(
                f"The config makes {name!r} of shape {shape}, but {model.index.path} has "
                f"{model.weights[name].shape}. Give config the true sizes, or use trim_vocab for padding."
            )


def _check_names(model: Model) -> bool:
    """Hold the tensors to the config, and return whether its family is known.

    from_pretrained would drop a stray tensor, and fill a missing one at random.
    """
    config, architecture = model.config, architecture_of(model.config)
    for family in HUB_FAMILIES if not (config.get("auto_map") or config.get("quantization_config")) else ():
        fits = architecture == family.architecture if architecture else config["model_type"] == family.model_type
        layers = first_whole([config], [key for key, setting in family.config.items() if setting == "layers"])
        if not fits or layers is None or config.get("add_cross_attention"):
            continue
        short = re.compile(r"^(model|transformer)\.")  # from_pretrained takes names with this or without
        parts = {name: part for name, part, _ in places(family, config, layers)}
        expected = {short.sub("", name): name for name in parts}
        held = {short.sub("", name): name for name in model.weights if not re.fullmatch(DERIVED, name)}
        if stray := [name for key, name in held.items() if key not in expected]:
            raise no_place(model, stray, family.architecture)
        tied = ties_embeddings(config) or not architecture
        if missing := [name for key, name in expected.items() if key not in held and not (tied and "lm_head" in key)]:
            raise lacking(model, missing, family.architecture)
        _check_shapes(model, family, {name: parts[expected[key]] for key, name in held.items()})
        return True
    return False


def folder_files(
    model: Model, dtype: str | None, max_shard_size: int | str | None, sources: Sequence[CheckpointIndex]
) -> list[OutputFile]:
    """The tokenizer is that of the first of `sources` to have one."""
    tensors, config = model.tensors(dtype), dict(model.config)
    if main := _main_dtype(tensors):  # from_pretrained would round fp32 masters to the dtype that the run had
        config |= {"dtype": main, "torch_dtype": main}
    companions: dict[str, OutputFile] = {}
    for source in sources:
        found = companion_files(source)
        has_tokenizer = companions.keys() - {"generation_config.json"}
        companions = {name: f for name, f in found.items() if not has_tokenizer or "config" in name} | companions
    return [
        *weight_files(tensors, "safetensors", max_shard_size),
        json_file("config.json", config),
        *companions.values(),
    ]


def companion_files(index: CheckpointIndex) -> dict[str, OutputFile]:
    """The tokenizer's files and the like, from beside the weights or else from the run's folder."""
    homes = {"", *(posixpath.dirname(entry.label) for entry in index.files if "weights" in entry.role)}
    entries = sorted(index.files, key=lambda entry: len(entry.label))
    return {
        entry.file.name: copy_of(entry.file.name, entry.file)
        for entry in entries
        if posixpath.dirname(entry.label) in homes and COMPANIONS.fullmatch(entry.file.name)
    }


def _main_dtype(tensors: Mapping[str, NewTensor]) -> str | None:
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.dtype] += size_of([tensor.content])
    return next((dtype for dtype, _ in sizes.most_common() if dtype in TRAINING_FLOATS), None)
