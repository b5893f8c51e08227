"""Load each folder under EXPORTS with transformers, or with PEFT on its `base`, and save its logits on its `tokens`.

python export_logits.py EXPORTS
"""

import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM


def load(folder):
    """The model, and the keys that did not fit it."""
    if not (folder / "base").exists():
        model, report = AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
        return model, sorted(str(key) for keys in report.values() for key in keys)
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "out")
    report = model.load_adapter(folder / "out", "default")
    return model, [*report.missing_keys, *report.unexpected_keys]


if __name__ == "__main__":
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        model, unfit = load(folder)
        logits = model.float().eval()(torch.load(folder / "tokens")).logits.detach()
        torch.save({"class": type(model).__name__, "unfit": unfit, "logits": logits}, folder / "verdict")
