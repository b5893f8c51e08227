"""Make LoRA runs with PEFT, and load exports with transformers or PEFT."""

from functools import partial
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, LlamaConfig

SIZES = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {"gpt2": GPT2Config, "llama": partial(LlamaConfig, intermediate_size=20)}


def make_lora(folder, family, options, tokens):
    """Save a `base`, an `adapter`, and the `live` model that holds both. Return its logits and PEFT's own fold."""
    folder = Path(folder)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(CONFIGS[family](**SIZES, initializer_range=0.2))
    base.save_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=7, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", save_embedding_layers="embed_tokens" in options.get("target_modules", ()))
    base.config.save_pretrained(folder / "live")
    torch.save(model.state_dict(), folder / "live/pytorch_model.bin")
    logits = model(torch.tensor(tokens)).logits.detach()
    return {"logits": logits, "folded": dict(model.merge_and_unload().state_dict())}


def load(folder, tokens, base=None):
    """Load a model, or an adapter onto `base`. Return its class, the keys that did not fit it, and its logits."""
    if base is None:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        unfit = sorted(str(key) for keys in report.values() for key in keys)
    else:
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        report = model.load_adapter(folder, "default")
        unfit = [*report.missing_keys, *report.unexpected_keys]
    logits = model.float().eval()(torch.tensor(tokens)).logits.detach()
    return {"class": type(model).__name__, "unfit": unfit, "logits": logits}


def save_families(folder, configs):
    """Save a random model of each config: as published, and with its experts fused. Return each type's defaults."""
    for name, keys in configs.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))
        model.save_pretrained(Path(folder, name))
        model.save_pretrained(Path(folder, f"{name}-fused"), save_original_format=False)
    return {keys["model_type"]: AutoConfig.for_model(keys["model_type"]).to_dict() for keys in configs.values()}
