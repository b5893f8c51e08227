"""Folding LoRA adapters into their base, or taking them out as PEFT would save them."""

from __future__ import annotations

from dataclasses import replace

from ckptlab.errors import CkptlabError
from ckptlab.models.adapters import Adapter, adapter_in
from ckptlab.models.recognition import trainer_fit
from ckptlab.transforms import Options
from ckptlab.transforms.convert import to_huggingface
from ckptlab.transforms.dequantize import dequantize
from ckptlab.transforms.lora.fold import folded
from ckptlab.transforms.lora.recorded import recorded_base
from ckptlab.transforms.select import select
from ckptlab.transforms.trim import trim
from ckptlab.view.view import View


def lora(view: View, options: Options) -> View:
    path, action, base = view.path, options["lora"], options["base"]
    if base is not None and action != "fold":
        cause = f"Cannot merge {path}: base is what adapters are folded into"
        raise CkptlabError(f"{cause}. Add lora='fold'.", path, "lora")
    if options["adapter_config"] is not None and not action:
        raise CkptlabError(f"Cannot merge {path}: adapter_config is for adapters. Add the option lora.", path, "lora")
    if not action:
        return view
    adapter = adapter_in(view, options["adapter_config"] or {})
    view = view.assuming(adapter.assumptions)
    if action == "extract":
        saved = adapter.as_peft_saves()
        return replace(view.with_weights(saved, saved.__getitem__), config=adapter.whole_config())
    if base is None and not adapter.holds_base:
        base = recorded_base(adapter)
    base = base and _under_its_names(select(dequantize(base, options), {}), adapter, options)
    return folded(view, adapter, base, options.get("config") or {})


def _under_its_names(base: View, adapter: Adapter, options: Options) -> View:
    """Convert a base that has a trainer's names, unless the adapter has them too."""
    if not trainer_fit(base) or any(f"{module}.weight" in base.states for module in adapter.modules):
        return base
    # The converted config counts the padding, so only the base itself knows the true vocabulary.
    return to_huggingface(trim(base, options) if options["trim_vocab"] is True else base, options.get("config"))
