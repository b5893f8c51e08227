"""Train a tiny model in bf16 under the real Trainer and DeepSpeed, on global batches that do not depend on dp.

python train_trainer.py RUNS

RUNS is a JSON list of objects with the fields of `Run`. They share one process, since the imports take longer than
the training. The last line printed is a JSON list: each run's loss by step, or the text of its error.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import deepspeed_zero as maker  # first: it sets the environment that the others read

# isort: split
import accelerate
import torch
import torch.distributed as dist
import transformers

GLOBAL_BATCH, STEPS, SAVED_STEP = 12, 7, 3
SIZES = {
    "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 24, "max_position_embeddings": 16,
}  # fmt: skip
MODELS = {
    "llama": {},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0,
        "moe_intermediate_size": 8, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
}  # fmt: skip


@dataclasses.dataclass
class Run:
    model: str
    stage: int
    dp: int
    save: str | None = None  # the folder that gets checkpoint-3
    resume: str | None = None
    frozen: str | None = None  # parameters with this in their name are frozen, and yet given to the optimizer
    zero: dict[str, Any] = dataclasses.field(default_factory=dict)  # added to `zero_optimization`
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # added to DeepSpeed's config


class Recorder(transformers.TrainerCallback):
    """Saves one step, and keeps only the losses computed here: a resumed log also has the earlier ones."""

    def __init__(self, saves: bool) -> None:
        self.saves, self.losses = saves, {}

    def on_step_end(self, args, state, control, **_) -> None:
        control.should_save = self.saves and state.global_step == SAVED_STEP

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            self.losses[state.global_step] = logs["loss"]


def with_frozen(model: torch.nn.Module, word: str) -> torch.optim.Optimizer:
    """Freeze some parameters, and return an optimizer with two groups of all: the vectors, then the matrices."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad = word not in name
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == matrices]} for matrices in (False, True)]
    return torch.optim.AdamW(groups, lr=2e-2)


def train(run: Run, scratch: Path) -> None:
    torch.manual_seed(1 + bool(run.resume))  # a resumed run must owe nothing to its initial weights
    sizes = transformers.AutoConfig.for_model(run.model, **SIZES | MODELS[run.model], initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(sizes)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": run.stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
        | run.zero,
    }
    arguments = transformers.TrainingArguments(
        run.save or str(scratch),
        max_steps=STEPS,
        save_strategy="no",
        logging_steps=1,
        learning_rate=2e-2,
        weight_decay=0.1,
        optim="adamw_torch",
        per_device_train_batch_size=GLOBAL_BATCH // run.dp,
        bf16=True,
        deepspeed=config | run.config,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    tokens = (torch.arange(GLOBAL_BATCH * STEPS)[:, None] + 5 * torch.arange(16)) % SIZES["vocab_size"]
    rows, recorder = [{"input_ids": row, "labels": row} for row in tokens], Recorder(bool(run.save))
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[recorder])
    if run.frozen:  # under DeepSpeed the Trainer drops an optimizer that it is given
        optimizer = with_frozen(model, run.frozen)
        trainer.create_optimizer = lambda *_, **__: setattr(trainer, "optimizer", optimizer) or optimizer
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=run.resume)
    if not dist.get_rank():
        (scratch / "losses").write_text(json.dumps(recorder.losses))


def outcome(run: Run) -> dict[str, float] | str:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            maker.run_ranks(lambda: train(run, Path(scratch)), run.dp, timeout=300)
        except RuntimeError as error:
            return str(error)
        return json.loads(Path(scratch, "losses").read_text())


if __name__ == "__main__":
    maker.prepare(maker.Spec(trainer=True))
    # Without a GPU, Accelerate takes a DeepSpeed job for one process, and the Trainer refuses bf16.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    transformers.logging.set_verbosity_error()
    print(json.dumps([outcome(Run(**fields)) for fields in json.loads(sys.argv[1])]))
