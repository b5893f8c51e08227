"""Making the models ready to be combined: plain weights, under common names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.errors import CkptlabError
from ckptlab.models.adapters import has_adapters
from ckptlab.models.config import overridden
from ckptlab.transforms import Options, matching
from ckptlab.transforms.combine.method import Method
from ckptlab.transforms.common_names import as_saved, config_of_view, in_common_names
from ckptlab.transforms.dequantize import dequantized
from ckptlab.transforms.lora import lora
from ckptlab.transforms.select import select
from ckptlab.transforms.trim import trim
from ckptlab.view.view import View

# These options of a merge act on each model before it is combined. The others act on the result.
APPLIED = ("base", "dequantize", "states", "lora", "adapter_config", "trim_vocab", "include", "exclude")


def prepared_inputs(models: Sequence[View], method: Method, options: Options) -> list[View]:
    """Return the models, and then the base if the method has one. `options` has a value for each option of a merge."""
    _require_consistent(models, method, options)
    options = {**options, "base": options["base"] and dequantized(options["base"])}
    views = [*map(dequantized, models), *[options["base"]] * method.has_base]
    views = [trim(_folded(select(view, {"states": options["states"]}), options), options) for view in views]
    views = in_common_names(views).views
    return _selected(_exported(views, options) if options["format"] == "hf" or options["like"] else views, options)


def _require_consistent(models: Sequence[View], method: Method, options: Options) -> None:
    adapted = [view for view in models if has_adapters(view.states)]
    if options["states"] not in (None, [WEIGHT], [MASTER]):
        raise CkptlabError("Only weights are combined. Let states be 'weight' or 'master', or drop it.", None, "states")
    if adapted and options["lora"] != "fold":
        cause = f"{adapted[0].path} has LoRA adapters, whose factors cannot be combined one by one"
        raise CkptlabError(f"{cause}. Give lora='fold'.", adapted[0].path, "lora")
    for name in ("lora", "adapter_config"):
        if options[name] is not None and not adapted:
            raise CkptlabError(f"None of the models has LoRA adapters. Drop {name}.", None, name)
    if method.has_base and options["base"] is None:
        cause = f"The method {method.name} adds the models' changes to the model that they were tuned from"
        raise CkptlabError(f"{cause}. Give that as base.", None, "base")
    if options["base"] is not None and not (method.has_base or adapted):
        cause = f"The method {method.name} has no base, and takes every model alike"
        raise CkptlabError(f"{cause}. Drop base, or list it among the models.", None, "base", "method")
    if options["base"] is not None and has_adapters(options["base"].states):
        path = options["base"].path
        raise CkptlabError(f"The base {path} has adapters of its own. Fold them first.", path, "base")


def _folded(view: View, options: Options) -> View:
    return lora(view, options) if has_adapters(view.states) else view


def _exported(views: Sequence[View], options: Options) -> list[View]:
    """Give every view the output's names now, since SLERP and TIES would take a fused tensor as one."""
    configs = map(config_of_view, [*filter(None, [options["like"]]), *views])
    lent, exported = next((config for config in configs if "model_type" in config), {}), []
    for view in views:
        has_own = "model_type" in (own := config_of_view(view))
        saved = as_saved(view, own if has_own else overridden(lent, options["config"] or {}), options["config"])
        exported.append(saved if has_own or options["like"] else replace(saved, config=overridden(lent, saved.config)))
    return exported


def _selected(views: Sequence[View], options: Options) -> list[View]:
    """Apply `include` and `exclude`. A pattern need match in only one of the views."""
    names, where = {name for view in views for name in view.states}, views[0].path
    kept = names if options["include"] is None else matching(where, names, "include", options["include"])
    if not (kept := kept - matching(where, names, "exclude", options["exclude"])):
        raise CkptlabError("No weight is left to combine. Check include and exclude.", None, "include", "exclude")
    return [view.without(names - kept) for view in views]
