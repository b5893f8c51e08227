"""Tiny models of transformers, with and without PEFT's adapters, saved as in memory and as on disk."""

import dataclasses
from pathlib import Path

import peft
import torch
import transformers

TEXT = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 16, "initializer_range": 0.2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 3, "num_experts": 3, "n_routed_experts": 3, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 6, "shared_expert_intermediate_size": 6, "first_k_dense_replace": 0}
EXPERTS |= {"n_group": 1, "topk_group": 1}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4, "depth": 1, "embed_dim": 8, "num_heads": 2, "out_hidden_size": 8}
TOKENS = torch.arange(3, 15).view(2, 6)


def sizes(kind, wanted):
    """Keep the sizes that a config class has."""
    known = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)
    return {key: value for key, value in wanted.items() if key in known}


def build(architecture, text=None, **changes):
    """Make a model of a class. `text` is the model type of its language model, if it has a choice."""
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    kind = model_class.config_class
    given, default = sizes(kind, TEXT | EXPERTS), kind()
    for key, wanted in (("text_config", TEXT | EXPERTS), ("vision_config", VISION)):
        if key in kind.sub_configs:
            inner = transformers.CONFIG_MAPPING[text] if text and key == "text_config" else type(getattr(default, key))
            given[key] = {"model_type": inner.model_type, **sizes(inner, wanted), **changes.pop(key, {})}
    return shaken(model_class(kind(**given | changes)))


def shaken(model):
    """Move every parameter that is trained, as some start at zero."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_both_ways(folder, architecture, **changes):
    """Save a model by save_pretrained in `disk`, and its state dict in `memory`."""
    model, folder = build(architecture, **changes), Path(folder)
    model.save_pretrained(folder / "disk")
    model.config.save_pretrained(folder / "memory")
    torch.save(model.state_dict(), folder / "memory/pytorch_model.bin")


def adapt(folder, architecture, lora, base=None, tuned=None, labels=None, tokens=None, embeddings="auto"):
    """Save a `base`, an `adapter`, the `live` model that holds both, and PEFT's own fold, `merged`.

    The base is loaded as the class `tuned`, with so many `labels` and `tokens`. Return the adapted model's outputs.
    """
    folder = Path(folder)
    build(architecture, **base or {}).save_pretrained(folder / "base")
    options = {"num_labels": labels} if labels else {}
    model = getattr(transformers, tuned or architecture).from_pretrained(folder / "base", **options)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = shaken(peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | lora)))
    model.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    (folder / "adapter/README.md").unlink()
    model.config.architectures = [tuned or architecture]
    model.config.save_pretrained(folder / "live")
    torch.save(model.state_dict(), folder / "live/pytorch_model.bin")
    outputs = model(input_ids=TOKENS)[0].detach()
    model.merge_and_unload().save_pretrained(folder / "merged")
    return outputs


def outputs(folder, base=None, **options):
    """Load a model by its config, or an adapter onto `base`. Return the keys that did not fit, and the outputs."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(base or folder).architectures[0])
    model, report = kind.from_pretrained(base or folder, output_loading_info=True, **options)
    if base:
        model = peft.PeftModel.from_pretrained(model, folder)
    return sorted(str(key) for keys in report.values() for key in keys), model.eval()(input_ids=TOKENS)[0].detach()


def recorded_rules():
    """Return the rules that the installed transformers has, as name_rules.py would write them."""
    from on_torch import name_rules

    return name_rules.rule_sets()[0]
