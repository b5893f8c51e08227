"""Giving a writer the model under its own framework's names, when the source has another's."""

from __future__ import annotations

from typing import NamedTuple

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import CkptlabError
from ckptlab.formats.output import Writer
from ckptlab.models.adapters import has_adapters
from ckptlab.models.quantised import quantised_weights
from ckptlab.models.torchtitan import has_unnamed_state
from ckptlab.transforms import Options
from ckptlab.transforms.convert import from_huggingface
from ckptlab.transforms.dequantize import dequantize
from ckptlab.view.view import View


class Model(NamedTuple):
    """The model that a writer gets. If it could not be renamed, it is the source's, and a finding says why."""

    view: View
    findings: tuple[Finding, ...] = ()

    @property
    def is_renamed(self) -> bool:
        return self.view.index is not self.view.sources[0]


def model_for(index: CheckpointIndex, writer: Writer, options: Options) -> Model:
    """Return the model as `writer` wants it. `options` are those of an import; None and False mean not given."""
    view, importer = View.of(index), writer.importer
    if importer is None or importer.is_native(index):
        if given := [name for name, value in options.items() if value not in (None, False)]:
            message = f"This write keeps the source's names, and {given[0]}= is for an import, which changes them."
            return Model(view, (Finding("error", "not-an-import", f"{message} Leave it out."),))
        return Model(view)
    if has_adapters(view.states):
        message = f"{index.path} has LoRA adapters, which {importer.naming} cannot load."
        advice = "Fold them in a merge, and import its output."
        return Model(view, (Finding("error", f"not-{importer.naming}", f"{message} {advice}"),))
    if has_unnamed_state(index.table):
        message = "Some optimizer state is tied to no parameter, so it cannot be renamed."
        advice = "Give the hint 'optimizer_groups', or merge with format='hf' and import the weights alone."
        return Model(view, (Finding("error", "unnamed-state", f"{message} {advice}"),))
    if (weights := quantised_weights(index)) and not options.get("dequantize"):
        message = (
            f"{index.path} is quantised with {next(iter(weights.values())).scheme}, and a trainer loads plain weights."
        )
        return Model(view, (Finding("error", "quantised", f"{message} Add dequantize=True."),))
    try:
        renamed = from_huggingface(
            dequantize(view, options), importer.naming, options.get("layer_spec") or "te", options.get("config")
        )
        return Model(*importer.adopt(renamed, options))
    except CkptlabError as error:
        advice = " That is for a merge, whose output you can then import." * ("exclude" in error.options)
        return Model(view, (Finding("error", f"not-{importer.naming}", f"{error}{advice}"),))
