"""Shaping an export like the model that it was tuned from: with its names, ties, vocabulary, config and side files.

The base is a pattern, and the run is the truth. Where the run shows that it changed something on purpose, such as its
tokenizer or its rotary settings, the output keeps the change and says so. `cast` gives the tensors the base's dtypes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.basics.units import plural, some
from ckptlab.core.index import Assumption
from ckptlab.errors import CkptlabError
from ckptlab.formats.common.serving_files import serving_files
from ckptlab.formats.common.tokenizers import tokenizer_change
from ckptlab.models.adapters import has_adapters
from ckptlab.models.config import overridden, saved_config, size_keys
from ckptlab.models.config_changes import changed_settings
from ckptlab.models.config_checks import require_fit
from ckptlab.models.family import DERIVED, NUMBER, family_of
from ckptlab.models.precision import is_quantised, quantised_names
from ckptlab.models.quantised import quantised_weights
from ckptlab.models.recognition import ARGS, ROTARY_ORDER
from ckptlab.models.schemes import FP8
from ckptlab.models.splits import is_vocabulary
from ckptlab.models.ties import tied_names
from ckptlab.storage.containers import sniffing
from ckptlab.storage.dtypes import TRAINING_FLOATS
from ckptlab.transforms import Options
from ckptlab.transforms.common_names import as_saved, config_of_view, respelt
from ckptlab.transforms.dequantize import dequantized
from ckptlab.transforms.disk_names import VISION_PREFIX
from ckptlab.transforms.equality import are_copies
from ckptlab.view.expressions import Expression, narrow
from ckptlab.view.view import View

Tensors = dict[str, Expression]
TIED, VOCAB = "tie_word_embeddings", "vocab_size"
CONSTANT = re.compile(rf"{DERIVED.pattern}|.*\.(position_ids|attention\.(masked_)?bias)")  # only old releases save it
OTHER_CONFIG = re.compile(r"(generation|\w*processor)_config\.json")


def like(view: View, options: Options) -> View:
    """Return the view as the base would hold it, or refuse it with the names that do not fit."""
    if (base := base_of(options)) is None:
        return view
    for one, advice, option in ((view, "Give lora='fold'.", "lora"), (base, "Give the whole model as like.", "like")):
        if has_adapters(one.states):
            raise CkptlabError(f"{one.path} has LoRA adapters. {advice}", one.path, option)
    return _Fitting(view, base.in_state(None), options["config"] or {}).view()


def base_of(options: Options) -> View | None:
    """Return the model to be like. If the job decodes or makes codes, that is the plain form of a quantised base."""
    base = options.get("like")
    return dequantized(base) if base and (options.get("dequantize") or options.get("quantize")) else base


class _Fitting:
    """One run, while it is fitted to one base. `config` gathers the keys in which the output departs from the base."""

    def __init__(self, run: View, base: View, given: Mapping[str, Any]) -> None:
        self.base, self.pattern, self.base_config = base, base.tensors(), saved_config(base.index)
        # Keys that the user gave, or that trimming or folding set. An average's view may have a whole config instead.
        self.given = {**({} if "model_type" in run.config else run.config), **given}
        if not self.pattern.keys() <= respelt(run, self.pattern).states.keys():
            run = as_saved(run, self.base_config, given)
        self.run, self.own_config = respelt(run, self.pattern), config_of_view(run)
        self.tensors: Tensors = {name: self.run.tensor(name) for name in self.run.states}
        self.config: dict[str, Any] = {}
        self.notes: list[Assumption] = []
        ours, theirs = serving_files(run.sources), serving_files([base.index])
        self.has_tokenizer, self.new_tokenizer = ours.has_vocabulary, tokenizer_change(ours.files, theirs.files)
        if self.new_tokenizer and theirs.has_vocabulary:
            self._note(f"The run's {self.new_tokenizer} is not the base's, so the run's tokenizer is written.")
        for name in filter(OTHER_CONFIG.fullmatch, ours.files) if not self.new_tokenizer else ():
            if name in theirs.files and (keys := changed_settings(ours.files[name].json(), theirs.files[name].json())):
                self._note(f"{name} is the base's, though the run's own differs in {some([*keys])}.")

    def view(self) -> View:
        names = self._tie()
        borrowed = self._borrow(names)
        self._require_names(names)
        self._fit_vocabulary(names)
        self._require_shapes(names)
        self._keep_settings()
        tensors, run, base = {name: self.tensors[name] for name in names}, self.run, self.base.index
        given = {key: value for key, value in self.given.items() if key not in (ARGS, ROTARY_ORDER)}
        inherited = (*run.assumptions, *(one for one in base.assumptions if not one.optimizer_only))
        fitted = replace(
            run.with_weights(tensors, tensors.__getitem__),
            config=overridden(overridden(self.base_config or self.own_config, self.config), given),
            sources=(*run.sources, *[base] * borrowed),
            served_from=(*run.sources, base) if self.new_tokenizer else (base, *run.sources),
            assumptions=(*(one for one in inherited if one.text != VISION_PREFIX), *self.notes),
        )
        if given.keys() & size_keys().keys() - {VOCAB}:
            require_fit(fitted, given)
        return fitted

    def _note(self, text: str) -> None:
        self.notes.append(Assumption(text))

    def _refusal(self, cause: str, advice: str, *options: str) -> CkptlabError:
        message = f"{self.run.path} cannot be written like {self.base.path}, as {cause}. {advice}"
        return CkptlabError(message, self.run.path, *(options or ["like"]))

    def _tie(self) -> list[str]:
        """Return the names to write: those in the base's files, and a head that the run has untied."""
        for alias, owner in tied_names(self.own_config, self.tensors).items():
            self.tensors.setdefault(alias, self.tensors[owner])
        ties = self.base.index.table.ties
        unstored = ties.keys() - _stored_names(self.base) if ties else set()
        names = [name for name in self.pattern if name not in unstored]
        for alias, owner in ties.items():
            if (held := self.tensors.get(owner, self.tensors.get(alias))) is None:
                continue
            self.tensors[owner] = held
            if are_copies(self.tensors.setdefault(alias, held), held, self.run) and self.given.get(TIED) is not False:
                continue
            if self.given.get(TIED, self.own_config.get(TIED)) is not False:
                advice = f"If the run untied them, give config={{'{TIED}': False}}."
                raise self._refusal(f"only the base ties {alias!r} to {owner!r}", advice, "config")
            self._note(f"The run has its own {alias}, which the base ties to {owner}. Both are written, untied.")
            self.config[TIED], names = False, [*dict.fromkeys([*names, alias])]
        return names

    def _borrow(self, names: list[str]) -> bool:
        """Take from the base what transformers never loads, and so no run has. Return whether there is any."""
        absent = [name for name in names if name not in self.tensors]
        layers = first_whole([self.base_config], ["num_hidden_layers"])
        beyond = layers if self.base_config.get("num_nextn_predict_layers") else None
        predicting = [name for name in absent if name.startswith("mtp.") or (beyond and _layer(name) >= beyond)]
        if predicting:
            self._note(f"The run has no prediction layers ({some(predicting, 1)}), so they are the base's, untuned.")
        borrowed = {name: self.pattern[name] for name in (*predicting, *filter(CONSTANT.fullmatch, absent))}
        self.tensors |= borrowed
        return bool(borrowed)

    def _require_names(self, names: list[str]) -> None:
        missing = [name for name in names if name not in self.tensors]
        if missing and (scales := quantised_names(self.base.index).intersection(missing)):
            cause = f"the base is quantised ({some(sorted(scales), 1)}), and the run is not"
            advice = "Add dequantize=True for plain weights"
            is_fp8 = all(weight.scheme == FP8 for weight in quantised_weights(self.base.index).values())
            advice += ", or quantize='fp8' to quantise what it does." if is_fp8 else "."
            raise self._refusal(cause, advice, "quantize", "dequantize")
        if coded := [name for name, one in self.tensors.items() if name not in self.pattern and is_quantised(one)]:
            cause = f"it is quantised ({some(coded, 1)}), and the base is not, or not in the same way"
            raise self._refusal(cause, "Add dequantize=True.", "dequantize")
        written = {self.tensors[name]: name for name in names if name in self.tensors}
        tables = [tensor for tensor, name in written.items() if is_vocabulary(name)]
        extra = [
            name
            for name, tensor in self.tensors.items()
            if name not in self.pattern and tensor not in written and not CONSTANT.fullmatch(name)
            if not any(are_copies(tensor, table, self.run) for table in tables)  # a tie that no config names
        ]
        causes = [
            f"it {verb} {plural(len(found), 'tensor')} {which} ({some(found)})"
            for verb, found, which in (("lacks", missing, "of the base"), ("has", extra, "that the base lacks"))
            if found
        ]
        if causes:
            advice = "Give the model that it was tuned from" + ("." if missing else ", or leave them out with exclude.")
            raise self._refusal(", and ".join(causes), advice, "like", *["exclude"] * (not missing))

    def _fit_vocabulary(self, names: list[str]) -> None:
        """Cut off padding that the base lacks, or keep a vocabulary that the run has resized."""
        shapes = {name: self.pattern[name].shape for name in names if self.pattern[name].shape}
        tables = [name for name, shape in shapes.items() if len(shape) == 2 and is_vocabulary(name)]
        size = first_whole([self.base_config.get("text_config"), self.base_config], [VOCAB], 1)
        size = shapes[tables[0]][0] if tables else size
        found = {name: self.tensors[name].shape for name, shape in shapes.items() if shape[0] == size}
        resized = {name: shape for name, shape in found.items() if shape != shapes[name]}
        if not size or len({shape[:1] for shape in resized.values()}) != 1:
            return
        if any(len(shape) != len(shapes[name]) or shape[1:] != shapes[name][1:] for name, shape in resized.items()):
            return
        rows = next(iter(resized.values()))[0]
        if self.given.get(VOCAB) != rows and self._is_padding(rows, size):
            self.tensors |= {name: narrow(self.tensors[name], 0, 0, size) for name in resized}
            return
        if self.given.get(VOCAB) != rows and not self.has_tokenizer:
            advice = f"If the rest is padding, give trim_vocab={size}. " * (rows > size)
            advice += f"To keep its size, give config={{'{VOCAB}': {rows}}}, and add its tokenizer to the output."
            raise self._refusal(f"it has {rows:,} tokens and the base has {size:,}", advice, "trim_vocab", "config")
        whose = "the run's" if self.new_tokenizer else "the base's"
        self._note(f"The vocabulary keeps its {rows:,} rows, where the base has {size:,}. The tokenizer is {whose}.")
        self.config[VOCAB] = rows
        self.pattern |= {name: self.tensors[name] for name in resized}

    def _is_padding(self, rows: int, size: int) -> bool:
        facts = self.run.index.model
        if rows < size or (self.new_tokenizer == "vocabulary" and not facts.vocab_size):
            return False
        if (facts.vocab_size or rows) <= size or (self.has_tokenizer and self.new_tokenizer != "vocabulary"):
            return True
        multiple = (facts.vocab_multiple or 0) * (self.run.index.topology.tp or 1)
        if facts.vocab_size or rows - size >= multiple:
            return False
        self._note(f"The run does not record its vocabulary's size. Its rows from {size:,} on are cut off as padding.")
        return True

    def _require_shapes(self, names: list[str]) -> None:
        if misfits := [*self._misfits(names)]:
            more = f", and {plural(len(misfits) - 1, 'more tensor')} do not fit" * (len(misfits) > 1)
            raise self._refusal(misfits[0] + more, "Give the model that it was tuned from.")

    def _misfits(self, names: list[str]) -> Iterator[str]:
        for name in names:
            ours, theirs = self.tensors[name], self.pattern[name]
            if ours.shape != theirs.shape:
                yield f"{name!r} has shape {ours.shape} where the base has {theirs.shape}"
            elif ours.dtype != theirs.dtype and not {ours.dtype, theirs.dtype} <= {*TRAINING_FLOATS}:
                yield from [f"{name!r} is {ours.dtype} where the base has {theirs.dtype}"] * (
                    not CONSTANT.fullmatch(name)
                )

    def _keep_settings(self) -> None:
        """Keep what the run computes in another way than the base, and refuse a run of another architecture."""
        own, base = self.own_config, self.base_config
        if "model_type" not in own or "model_type" not in base:
            return
        is_one_family = family_of(base) is not None and family_of(base) is family_of(own)
        if own["model_type"] != base["model_type"] and not is_one_family and "model_type" not in self.given:
            cause = f"it is a {own['model_type']} model, and the base is a {base['model_type']} one"
            raise self._refusal(cause, "Give the model that it was tuned from.")
        changed = {key: value for key, value in changed_settings(own, base).items() if key not in self.given}
        said = {key: f"{key}={value!r:.80}" for key, value in changed.items()}
        if sizes := [text for key, text in said.items() if size_keys().get(key) in ("heads", "kv_heads", "head_dim")]:
            raise self._refusal(f"it has {some(sizes)}, unlike the base", "Give the model that it was tuned from.")
        if changed:
            self._note(
                f"config.json keeps the run's {', '.join(said.values())}, unlike the base's. config overrides it."
            )
        self.config |= changed
        if self.new_tokenizer:
            self.config |= {key: value for key, value in own.items() if key.endswith("_token_id")}


def _layer(name: str) -> int:
    return int(found[0]) if (found := NUMBER.findall(name)) else -1


def _stored_names(base: View) -> set[str]:
    """Return the names in the base's safetensors files. Its table cannot tell a tied name that they hold."""
    files = (one.file for one in base.index.files if one.role == "weights" and one.label.endswith(".safetensors"))
    return {name for file in files for name in sniffing.load(file)}
