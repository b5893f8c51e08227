"""Train a tiny model in bf16 under the real Trainer and DeepSpeed, on global batches that do not depend on dp."""

import accelerate
import torch
import torch.distributed as dist
import transformers
from transformers import DeepseekV3ForCausalLM, LlamaForCausalLM, MixtralForCausalLM, Trainer

GLOBAL_BATCH, STEPS, SAVED_STEP = 12, 7, 3
SIZES = {
    "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 24, "max_position_embeddings": 16,
}  # fmt: skip
MODELS = {
    "llama": (LlamaForCausalLM, {}),
    "mixtral": (MixtralForCausalLM, {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "deepseek_v3": (DeepseekV3ForCausalLM, {
        "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0,
        "moe_intermediate_size": 8, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    }),
}  # fmt: skip


class Recorder(transformers.TrainerCallback):
    """Saves one step, and keeps only the losses computed here: a resumed log also has the earlier ones."""

    def __init__(self, saves):
        self.saves, self.losses = saves, {}

    def on_step_end(self, args, state, control, **_):
        control.should_save = self.saves and state.global_step == SAVED_STEP

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.losses[state.global_step] = logs["loss"]


def with_frozen(model, word):
    """Freeze some parameters, and return an optimizer with two groups of all: the vectors, then the matrices."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad = word not in name
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == matrices]} for matrices in (False, True)]
    return torch.optim.AdamW(groups, lr=2e-2)


def pass_for_a_gpu_job():
    """Patch two checks: without a GPU, Accelerate takes a DeepSpeed job for one process, and bf16 is refused."""
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def train(family, stage, save=None, resume=None, frozen=None, zero=(), config=()):
    """Return the loss of each step that this run took.

    The folder `save` gets checkpoint-3. Parameters with `frozen` in their name are frozen, and yet given to the
    optimizer. `config` is added to DeepSpeed's config, and `zero` to its `zero_optimization`.
    """
    pass_for_a_gpu_job()
    torch.manual_seed(1 + bool(resume))  # a resumed run must owe nothing to its initial weights
    kind, sizes = MODELS[family]
    model = kind(kind.config_class(**SIZES | sizes, initializer_range=0.1))
    settings = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5} | dict(zero),
    }
    arguments = transformers.TrainingArguments(
        save or ".",
        max_steps=STEPS,
        save_strategy="no",
        logging_steps=1,
        learning_rate=2e-2,
        weight_decay=0.1,
        optim="adamw_torch",
        per_device_train_batch_size=GLOBAL_BATCH // dist.get_world_size(),
        bf16=True,
        deepspeed=settings | dict(config),
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    tokens = (torch.arange(GLOBAL_BATCH * STEPS)[:, None] + 5 * torch.arange(16)) % SIZES["vocab_size"]
    rows, recorder = [{"input_ids": row, "labels": row} for row in tokens], Recorder(bool(save))
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[recorder])
    if frozen:  # under DeepSpeed the Trainer drops an optimizer that it is given
        optimizer = with_frozen(model, frozen)
        trainer.create_optimizer = lambda *_, **__: setattr(trainer, "optimizer", optimizer) or optimizer
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    return recorder.losses
