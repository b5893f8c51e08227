"""Making the base's config fit the folded model: its vocabulary, its head and its ties."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.models.adapters import Adapter
from ckptlab.models.family import architecture_of
from ckptlab.models.splits import is_vocabulary
from ckptlab.models.ties import has_head, ties_embeddings
from ckptlab.transforms.lora.base import Base

CLASS_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
HEAD_OF_CLASS = re.compile(r"(For[A-Z]\w*|LMHeadModel|DoubleHeadsModel|Model)$")
CLASSIFIER = re.compile(r"(score|classifier|qa_outputs|classifi(er|cation_head)\.out_proj)\.(weight|bias)")


def classifier_class(adapter: Adapter, base: Base) -> str | None:
    """Return the class of the adapter's model, if that is a classifier."""
    mapping = adapter.config.get("auto_mapping")
    recorded = str(mapping.get("base_model_class")) if isinstance(mapping, Mapping) else ""
    if recorded.endswith(("Classification", CLASS_OF_TASK["QUESTION_ANS"])):
        return recorded
    suffix, architecture = CLASS_OF_TASK.get(str(adapter.config.get("task_type"))), architecture_of(base.config)
    return HEAD_OF_CLASS.sub("", architecture) + suffix if suffix and architecture else None


def as_classifier(adapter: Adapter, base: Base, architecture: str) -> tuple[dict[str, Any], list[str]]:
    """Drop the base's old head. Return the config's keys for the new one, and the assumptions in them."""
    trained = adapter.trained_base() | adapter.replacements
    heads = [tensor for name, tensor in trained.items() if CLASSIFIER.fullmatch(name) and tensor.shape]
    config: dict[str, Any] = {}
    if architecture != architecture_of(base.config):
        if not heads:
            cause = f"{adapter.path} is an adapter of a {architecture}, and neither it nor {base.path} has that head"
            raise CkptlabError(f"{cause}. Give the classifier that it was trained on as base.", base.path, "base")
        kept = {base.live_name(name).partition(".")[0] for name in (*adapter.modules, *trained)}
        for name in base.live_names:
            if name.partition(".")[0] not in kept:
                base.weights.pop(str(base.own_name(name)), None)
        config["architectures"] = [architecture]
    labels = base.config.get("id2label")
    if not heads or (count := heads[0].shape[0]) == (len(labels) if isinstance(labels, Mapping) else 2):
        return config, []
    names = {f"LABEL_{number}": number for number in range(count)}
    config |= {"id2label": {str(number): name for name, number in names.items()}, "label2id": names}
    return config, ["An adapter does not record its labels' names, so they are LABEL_0 and so on. Set them in config."]


def vocabulary_tables(base: Base) -> list[str]:
    """List the base's own names for the tensors that had a row for each token."""
    size = first_whole([base.config.get("text_config"), base.config], ["vocab_size"])
    return [
        name
        for name, tensor in base.before.items()
        if name in base.weights and tensor.shape and (is_vocabulary(name) or _grew_from(size, name, base))
    ]


def _grew_from(size: int | None, name: str, base: Base) -> bool:
    return base.before[name].shape[0] == size != base.weights[name].shape[0]


def grown_vocabulary(adapter: Adapter, base: Base) -> dict[str, Any]:
    """Return the config's `vocab_size`, if the adapter's run changed it."""
    sizes = {name: (base.before[name].shape[0], base.weights[name].shape[0]) for name in vocabulary_tables(base)}
    if (changed := next((name for name, (old, new) in sizes.items() if old != new), None)) is None:
        return {}
    old, new = sizes[changed]
    for name, (before, after) in sizes.items():
        if before == old and after != new:
            raise CkptlabError(
                f"{adapter.path} has {new:,} tokens in {changed!r}, but not the rows of {name!r} for them. Give the "
                "resized model as base, or save the adapter with save_embedding_layers=True.",
                *(base.path, "base"),
            )
    return {"vocab_size": new}


def untied(base: Base, config: Mapping[str, Any], changed_alone: Collection[str]) -> dict[str, Any]:
    """Return the config's key for a head that the fold parts from the embedding: an adapter acts on one of them.

    `changed_alone` has the adapter's names for the tensors that it changes without those that are tied to them.
    """
    size = first_whole([config.get("text_config"), config], ["vocab_size"])
    changed = [own for name in changed_alone if (own := base.own_name(name)) in base.before and own is not None]
    tables = {name for name in vocabulary_tables(base) if len(base.weights[name].shape) == 2}
    changed_tables = [
        name
        for name in changed
        if name in tables or (base.weights[name].shape[:1] == (size,) and len(base.weights[name].shape) == 2)
    ]
    tables.update(changed_tables)
    is_parted = base.has_parted_ties()
    if changed_tables and not is_parted and len(tables) == 1 and ties_embeddings(config) and has_head(config):
        raise UnsupportedError(
            f"The adapter changes {changed_tables[0]!r}, and {base.path} ties a head to it whose name is not known. "
            f"Open the base with the hint ties={{'lm_head.weight': {changed_tables[0]!r}}}, with the head's own name.",
            *(base.path, "ties"),
        )
    differ = bool(changed_tables) and len({base.weights[name] for name in tables}) > 1
    return {"tie_word_embeddings": False} if is_parted or differ else {}
