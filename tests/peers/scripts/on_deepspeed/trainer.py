"""Train a tiny model under the real Trainer, with DeepSpeed, FSDP2 or neither. Its batches do not depend on dp."""

import json

import accelerate
import torch
import torch.distributed as dist
import transformers
from transformers import DeepseekV3ForCausalLM, LlamaForCausalLM, MixtralForCausalLM, Qwen3ForCausalLM, Trainer

GLOBAL_BATCH, STEPS, SAVED_STEP = 12, 7, 3
SIZES = {
    "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 24, "max_position_embeddings": 16,
}  # fmt: skip
MODELS = {
    "llama": (LlamaForCausalLM, {}),
    "tied qwen3": (Qwen3ForCausalLM, {"head_dim": 8, "tie_word_embeddings": True}),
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


def under_deepspeed(stage, bf16, zero, config):
    pass_for_a_gpu_job()
    settings = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5} | dict(zero),
    }
    return {"bf16": bf16, "deepspeed": settings | dict(config)}


def under_fsdp():
    """Return the arguments for FSDP2, and patch Accelerate, which drops the plugin where there is no GPU."""
    state = accelerate.state.AcceleratorState
    initialise = state.__init__

    def with_plugin(self, *arguments, fsdp_plugin=None, **options):
        initialise(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            self.fsdp_plugin, self.distributed_type = fsdp_plugin, accelerate.DistributedType.FSDP

    state.__init__ = with_plugin
    return {"use_cpu": True, "fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


def parameter_names(model_types):
    """Return the names of each model type's parameters, in transformers' order, with every optional bias."""
    sizes = {"num_hidden_layers": 11, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    configs = {kind: transformers.AutoConfig.for_model(kind, **sizes) for kind in model_types}
    with torch.device("meta"):
        models = {kind: transformers.AutoModelForCausalLM.from_config(config) for kind, config in configs.items()}
    return {kind: [name for name, _ in model.named_parameters()] for kind, model in models.items()}


def config_of(family):
    kind, sizes = MODELS[family]
    return json.loads(kind.config_class(**SIZES | sizes).to_json_string())


def train(family, stage, save=None, resume=None, frozen=None, zero=(), config=(), bf16=True, **settings):
    """Return the loss of each step that this run took. `stage` is ZeRO's, or "fsdp" or "ddp", which run in fp32.

    The folder `save` gets checkpoint-3. Parameters with `frozen` in their name are frozen, and yet given to the
    optimizer. `config` is added to DeepSpeed's config, and `zero` to its `zero_optimization`. `settings` go to the
    Trainer's arguments.
    """
    if isinstance(stage, int):
        backend = under_deepspeed(stage, bf16, zero, config)
    else:
        backend = under_fsdp() if stage == "fsdp" else {"use_cpu": True}
    torch.manual_seed(1 + bool(resume))  # a resumed run must owe nothing to its initial weights
    kind, sizes = MODELS[family]
    model = kind(kind.config_class(**SIZES | sizes, initializer_range=0.1))
    arguments = transformers.TrainingArguments(
        save or ".",
        max_steps=STEPS,
        save_strategy="no",
        logging_steps=1,
        learning_rate=2e-2,
        weight_decay=0.1,
        optim="adamw_torch",
        per_device_train_batch_size=GLOBAL_BATCH // dist.get_world_size(),
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **backend | settings,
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
