"""Whole runs of the real Trainer, healthy or with something wrong, that save many steps."""

import random

import peft
import torch
import transformers

VOCAB = 48
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


class Events(transformers.TrainerCallback):
    """Saves at the given steps, and does to the run what `train` describes."""

    def __init__(self, saves, rate, scale, unfreeze):
        self.saves, self.rate, self.scale, self.unfreeze = saves, rate, scale, unfreeze

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        step = state.global_step + 1
        if self.rate and step >= self.rate[0]:
            for group in optimizer.param_groups:
                group["lr"] = self.rate[1]
        if self.unfreeze:
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(step >= self.unfreeze or "lm_head" in name)

    def on_step_end(self, args, state, control, model, **_):
        if self.scale and self.scale["first"] <= state.global_step <= self.scale.get("last", state.max_steps):
            model.get_parameter(self.scale["name"]).data[self.scale.get("expert", ...)] *= self.scale["by"]
        control.should_save = state.global_step in self.saves


def rows(seed, count, noise):
    """Each row counts up in threes, which a tiny model soon learns, with a share of random tokens that it cannot."""
    draw = random.Random(seed)
    for _ in range(count):
        first = draw.randrange(40)
        ids = [draw.randrange(40) if draw.random() < noise else (first + 3 * at) % 40 for at in range(16)]
        yield {"input_ids": torch.tensor(ids) + 4, "labels": torch.tensor(ids) + 4}


def build(kind, hidden, layers, lora, bf16, tied):
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 3 // 2, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": hidden // 2, "vocab_size": VOCAB}
    sizes |= {"tie_word_embeddings": tied, "use_cache": False} | (EXPERTS if "moe" in kind else {})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model = model.to(torch.bfloat16) if bf16 else model
    adapter = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if lora else model


def train(
    out, saves, kind="llama", hidden=16, layers=2, seed=0, lora=False, bf16=False, tied=False, noise=0.1,
    rate=None, scale=None, unfreeze=None, **arguments,
):  # fmt: skip
    """Train to the last of `saves`. `arguments` are the Trainer's.

    `rate` is a step and the learning rate from then on. `scale` multiplies the parameter `name`, or one `expert` of it,
    `by` a factor after each step from `first` to `last`. Until the step `unfreeze`, only the head is trained.
    """
    torch.manual_seed(seed)
    usual = {"learning_rate": 3e-3, "logging_steps": 1, "weight_decay": 0.1, "per_device_train_batch_size": 8}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "optim": "adamw_torch"}
    trainer = transformers.Trainer(
        build(kind, hidden, layers, lora, bf16, tied),
        transformers.TrainingArguments(out, max_steps=max(saves), seed=seed, **(usual | quiet | arguments)),
        train_dataset=list(rows(seed, 8 * max(saves), noise)),
        callbacks=[Events(saves, rate, scale, unfreeze)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def train_all(folder, runs):
    """Train each of `runs`, which maps a subfolder's name to the arguments of `train`."""
    for name, arguments in runs.items():
        train(f"{folder}/{name}", **arguments)
