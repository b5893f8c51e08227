"""Write real data-parallel DeepSpeed (ZeRO 0-3) checkpoints on CPU, with ground truth.

Needs: pip install torch deepspeed transformers safetensors (peft for --lora, accelerate for
--trainer, ninja and a C++ compiler for --optimizer fused|cpu). Linux only: ranks are forked and
talk over loopback with gloo.

    python deepspeed_zero.py OUT --stage 3 --dp 4 --dtype bf16           # one case, in OUT
    python deepspeed_zero.py OUT --stage 3 --dp 4 --size 300m --steps 1 --no-truth   # benchmark
    python deepspeed_zero.py CORPUS --cases all      # the named cases, each in CORPUS/<name>

For a case written by an older release, put that release first on the path:

    pip install --no-deps --target old deepspeed==0.16.9
    PYTHONPATH=old python deepspeed_zero.py CORPUS --cases all

(0.9.5 also needs "pydantic<2" in that folder.) Make those first: `--cases all` under the current
release then also runs its converters on them.

OUT/checkpoint is replaced if it exists. The benchmark line above writes 3.4 GiB and needs about
14 GiB of memory.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import functools
import gc
import importlib.metadata
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.update(
    DS_ACCELERATOR="cpu",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",  # older releases rely on torch.load's former default
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

warnings.filterwarnings("ignore")

Tensors = dict[str, torch.Tensor]
RELEASE = importlib.metadata.version("deepspeed")
CURRENT = "0.20.3"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOMENTS = ("exp_avg", "exp_avg_sq")
# hidden, layers, heads, key/value heads, MLP width, vocabulary. Names are Llama's rough totals.
SIZES = {
    "micro": (12, 2, 2, 1, 19, 43),
    "tiny": (30, 2, 6, 2, 38, 67),
    "odd": (25, 2, 5, 1, 37, 67),
    "30m": (384, 4, 6, 2, 1024, 32003),
    "125m": (768, 12, 12, 4, 2048, 32003),
    "300m": (1024, 21, 16, 4, 2816, 32003),
    "1b": (2048, 20, 32, 8, 5632, 32003),
}


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything that decides one case."""

    stage: int = 2
    dp: int = 2
    dtype: str = "bf16"
    model: str = "llama"  # a transformers model type, or "convnet"
    size: str = "tiny"
    model_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    auto_class: str = "AutoModelForCausalLM"
    lora: bool = False
    freeze: tuple[str, ...] = ()  # parameters whose name contains one of these are frozen
    exclude_frozen: bool = False
    optimizer: str = "torch"  # torch.optim.AdamW, or DeepSpeed's "fused" or "cpu" Adam
    zero: dict[str, Any] = dataclasses.field(default_factory=dict)
    ds_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    steps: int = 3
    also_save_at: tuple[int, ...] = ()
    tag: str | None = None
    batch: int = 2
    seq: int = 8
    accum: int = 1
    seed: int = 0
    trainer: bool = False
    universal: bool = False
    truth: bool = True
    traffic: bool = False
    release: str = CURRENT
    note: str = ""


class NoStream:
    """Stands in for a GPU stream or event whose work is always done."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, _: str) -> Callable[..., bool]:
        return lambda *_, **__: True


@functools.cache
def import_deepspeed() -> Any:
    """Import DeepSpeed once, before any fork, set up for gloo on any x86 CPU."""
    old = tuple(map(int, RELEASE.split(".")[:2])) < (0, 15)
    intel = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch") if old else ()
    if old:  # names that these releases import, do not use here, and no longer find
        import numpy
        from torch.distributed.elastic.agent.server import api

        vars(numpy).setdefault("BUFSIZE", 8192)
        vars(api).update(log=None, _get_socket_with_port=None)
        sys.modules.update({name: types.ModuleType(name) for name in intel})
    import deepspeed

    for name in intel:
        del sys.modules[name]
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # The shared-memory all-reduce is for inference; leaving it out saves a compilation.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    accelerator = deepspeed.accelerator.get_accelerator()
    accelerator._communication_backend_name = "gloo"
    # DeepSpeed offers fp16 only where the CPU has fast kernels; torch's slow ones will do here.
    accelerator.is_fp16_supported = lambda: True
    if old:
        accelerator.supported_dtypes = lambda: list(DTYPES.values())
        accelerator.stream = lambda _: contextlib.nullcontext()
        accelerator.device_count = lambda: int(os.environ.get("LOCAL_SIZE", "1"))
        gather = dist.all_gather_into_tensor  # gloo cannot fill a tensor that requires grad
        dist.all_gather_into_tensor = lambda output_tensor, input_tensor, **options: gather(
            output_tensor.detach(), input_tensor.detach(), **options
        )
    if RELEASE.startswith("0.9."):  # it takes streams and events for granted
        type(accelerator).Stream = type(accelerator).Event = NoStream
        accelerator.current_stream = accelerator.default_stream = NoStream
        accelerator.memory_stats = lambda: None
        torch.Tensor.record_stream = lambda *_: None
    return deepspeed


def prepare(spec: Spec) -> None:
    """Do in the parent the imports and compilation that every rank would repeat."""
    deepspeed = import_deepspeed()
    with contextlib.suppress(ImportError):  # every ZeRO engine imports it, and it takes seconds
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    if spec.optimizer != "torch":
        builder = {"fused": "FusedAdamBuilder", "cpu": "CPUAdamBuilder"}[spec.optimizer]
        deepspeed.get_accelerator().create_op_builder(builder).load(verbose=False)
    if spec.trainer:
        importlib.import_module("transformers.trainer")


# --- Models ---------------------------------------------------------------------------------


class ConvNet(nn.Module):
    """BatchNorm statistics, integer and boolean buffers, and a 0-dim parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.embed = nn.Embedding(67, 19)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(19, 19, 3, padding=1), nn.BatchNorm2d(19), nn.GELU()) for _ in range(2)
        )
        self.head = nn.Linear(19, 67)
        self.register_buffer("keep", torch.arange(19) % 5 != 0)
        self.register_buffer("tokens_seen", torch.tensor(2**40 + 1))  # too big for a float32
        self.register_buffer("scratch", torch.ones(3), persistent=False)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor]:
        self.tokens_seen += input_ids.numel()
        x = (self.embed(input_ids) * self.keep).transpose(1, 2).unflatten(2, (2, -1))
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x.flatten(2).transpose(1, 2)) * self.temperature
        return (nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()),)


def build_model(spec: Spec, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    if spec.model == "convnet":
        model: Any = ConvNet()
    else:
        import transformers

        transformers.logging.set_verbosity_error()
        hidden, layers, heads, kv_heads, mlp, vocab = SIZES[spec.size]
        options = {
            "hidden_size": hidden,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "vocab_size": vocab,
            "max_position_embeddings": 16 if hidden < 100 else 1024,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "use_cache": False,
        }
        if spec.model == "gpt2":
            options["n_inner"] = mlp
        else:
            options |= {"num_key_value_heads": kv_heads, "intermediate_size": mlp}
        if spec.model == "llama":
            options["head_dim"] = hidden // heads // 2 * 2  # rotary embeddings need it even
        options = {k: v for k, v in (options | spec.model_config).items() if v is not None}
        config = transformers.AutoConfig.for_model(spec.model, **options)
        model = getattr(transformers, spec.auto_class).from_config(config)
        model.config.architectures = [type(model).__name__]
        model.config.dtype = DTYPES[spec.dtype]
    if spec.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM"))
    with torch.no_grad():
        for name, param in model.named_parameters():
            if param.dim() < 2 or "lora_B" in name:
                param.add_(torch.randn_like(param) * 0.1)
            if any(part in name for part in spec.freeze):
                param.requires_grad_(False)
    return model.to(DTYPES[spec.dtype]).train()


def draw_batch(spec: Spec) -> Tensors:
    vocab = spec.model_config.get("vocab_size", SIZES[spec.size][5])
    ids = torch.randint(3, vocab, (spec.batch, spec.seq))
    return {"input_ids": ids, "labels": ids}


# --- Engine ---------------------------------------------------------------------------------


def engine_config(spec: Spec) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": spec.batch,
        "gradient_accumulation_steps": spec.accum,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**6,
        "zero_optimization": {"stage": spec.stage, **spec.zero},
    }
    if spec.dtype == "bf16":
        config["bf16"] = {"enabled": True}
    if spec.dtype == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 7}
    return copy.deepcopy(config | spec.ds_config)


def group_names(model: nn.Module) -> list[list[str]]:
    """The trainable parameters with weight decay, and those without."""
    dims = {name: p.dim() for name, p in model.named_parameters() if p.requires_grad}
    return [[k for k in dims if dims[k] >= 2], [k for k in dims if dims[k] < 2]]


def start_engine(spec: Spec, model: nn.Module, config: dict[str, Any]) -> Any:
    deepspeed = import_deepspeed()
    groups = [
        {"params": [model.get_parameter(name) for name in names], "weight_decay": decay}
        for names, decay in zip(group_names(model), (0.1, 0.0), strict=True)
    ]
    adam = {
        "torch": torch.optim.AdamW,
        "fused": deepspeed.ops.adam.FusedAdam,
        "cpu": deepspeed.ops.adam.DeepSpeedCPUAdam,
    }[spec.optimizer]
    optimizer = adam([group for group in groups if group["params"]], lr=3e-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_step(engine: Any, spec: Spec, recorder: Recorder | None = None) -> float:
    recorder = recorder or Recorder()
    for micro_step in range(spec.accum):
        recorder.phase, recorder.micro_step = "forward", micro_step
        loss = engine(**draw_batch(spec))[0]
        recorder.phase = "backward"
        engine.backward(loss)
        recorder.phase = "step"
        engine.step()
    return loss.item()


def unsharded_state(wrapper: Any, param: nn.Parameter) -> tuple[torch.Tensor, dict[str, Any]]:
    """Master weight and optimizer state of one parameter when ZeRO is off."""
    if hasattr(wrapper, "fp32_groups"):  # one master per parameter
        for group, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            for member, master in zip(group, masters, strict=True):
                if member is param:
                    return master, wrapper.optimizer.state[master]
    if hasattr(wrapper, "fp32_groups_flat"):  # one master per group
        for group, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            start = 0
            for member in group:
                span = slice(start, start + member.numel())
                start = span.stop
                if member is param:
                    state = wrapper.optimizer.state[flat]
                    moments = {key: state[key][span].view(param.shape) for key in MOMENTS}
                    return flat[span].view(param.shape), moments
    return param, wrapper.state[param]


def shuffled_state(wrapper: Any, param: nn.Parameter) -> tuple[torch.Tensor, dict[str, Any]]:
    """The same under round_robin_gradients, where DeepSpeed's accessors pick wrong elements.

    A working weight is a view of its group's flat buffer, and that view says where it lies.
    """
    index = [any(p is param for p in group) for group in wrapper.bit16_groups].index(True)
    partition = wrapper.single_partition_of_fp32_groups[index]

    def gather(local: torch.Tensor) -> torch.Tensor:
        pieces = [torch.empty_like(local) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, local.detach())
        return torch.cat(pieces).narrow(0, param.storage_offset(), param.numel()).view(param.shape)

    return gather(partition), {k: gather(wrapper.optimizer.state[partition][k]) for k in MOMENTS}


def live_state(engine: Any) -> tuple[Tensors, Tensors, Tensors]:
    """Gather (best-precision weights, Adam moments, working weights). Call on every rank."""
    deepspeed = import_deepspeed()
    weights: Tensors = {}
    moments: Tensors = {}
    working: Tensors = {}
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        # The links that the accessors follow are made before the second group has moments, and
        # 0.16 points them at the wrong buffer in a universal load.
        engine.optimizer._link_all_hp_params()
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    owners = {name for name, _ in engine.module.named_parameters()}
    for name, value in engine.module.state_dict(keep_vars=True).items():
        if hasattr(value, "ds_id"):  # put the ranks' pieces together without touching the cache
            pieces = [torch.empty_like(value.ds_tensor) for _ in range(dist.get_world_size())]
            dist.all_gather(pieces, value.ds_tensor.detach().contiguous())
            working[name] = torch.cat(pieces)[: value.ds_numel].view(value.ds_shape)
        else:
            working[name] = value.detach().clone()
        if not value.requires_grad:
            weights[name] = working[name].clone()
            continue
        if getattr(engine.optimizer, "round_robin_gradients", False):
            master, state = shuffled_state(engine.optimizer, value)
        elif hasattr(value, "ds_id") or hasattr(value, "_hp_mapping"):
            master = deepspeed.utils.safe_get_full_fp32_param(value)
            state = {k: deepspeed.utils.safe_get_full_optimizer_state(value, k) for k in MOMENTS}
        else:
            master, state = unsharded_state(engine.optimizer, value)
        weights[name] = master.detach().clone()
        if name in owners:
            moments |= {f"{name}::{key}": state[key].detach().clone() for key in MOMENTS}
    return weights, moments, working


def adam_of(engine: Any) -> torch.optim.Optimizer:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def adam_steps(engine: Any) -> set[int]:
    """The step counts that Adam's bias correction will use; 0 where there is none."""
    adam = adam_of(engine)
    in_groups = max(int(group.get("step", 0)) for group in adam.param_groups)
    return {int(state.get("step", in_groups)) for state in adam.state.values()} or {0}


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return torch.equal(*(t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (a, b)))


# --- Traffic --------------------------------------------------------------------------------


class Recorder:
    """Lists the collectives that go through torch.distributed while `on` is set."""

    # function: (operation, name of the argument that holds the full buffer, position of it)
    WATCHED = {  # noqa: RUF012
        "all_reduce": ("all_reduce", "tensor", 0),
        "all_reduce_coalesced": ("all_reduce", "tensors", 0),
        "reduce": ("reduce", "tensor", 0),
        "broadcast": ("broadcast", "tensor", 0),
        "all_gather": ("all_gather", "tensor_list", 0),
        "all_gather_into_tensor": ("all_gather", "output_tensor", 0),
        "reduce_scatter": ("reduce_scatter", "input_list", 1),
        "reduce_scatter_tensor": ("reduce_scatter", "input", 1),
        "all_to_all": ("all_to_all", "input_tensor_list", 1),
        "all_to_all_single": ("all_to_all", "input", 1),
        "send": ("send", "tensor", 0),
        "isend": ("send", "tensor", 0),
        "recv": ("recv", "tensor", 0),
        "irecv": ("recv", "tensor", 0),
    }

    def __init__(self) -> None:
        self.on = False
        self.phase = ""
        self.micro_step = 0
        self.calls: list[dict[str, Any]] = []

    def install(self) -> None:
        """Must come before the engine starts: DeepSpeed keeps references to these functions."""
        for function, details in self.WATCHED.items():
            setattr(dist, function, self.wrap(getattr(dist, function), *details))

    def wrap(self, function: Callable[..., Any], op: str, key: str, at: int) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self.on:
                buffer = kwargs[key] if key in kwargs else args[at]
                parts = buffer if isinstance(buffer, list | tuple) else [buffer]
                group = kwargs.get("group") or dist.group.WORLD
                self.calls.append({
                    "rank": dist.get_rank(),
                    "op": op,
                    "group": dist.get_process_group_ranks(group),
                    "payload_bytes": sum(t.numel() * t.element_size() for t in parts),
                    "dtype": str(parts[0].dtype).removeprefix("torch."),
                })  # fmt: skip
                if self.phase:
                    self.calls[-1] |= {"phase": self.phase, "micro_step": self.micro_step}
            return function(*args, **kwargs)

        return recorded

    def write(self, path: Path, step: int) -> None:
        per_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(per_rank, self.calls)
        if dist.get_rank() == 0:
            what = f"every torch.distributed collective of optimizer step {step}, on gloo"
            rows = ",\n".join(json.dumps(call) for calls in per_rank for call in calls)
            path.write_text(f'{{"what": "{what}", "calls": [\n{rows}\n]}}\n')


# --- Processes ------------------------------------------------------------------------------


def run_ranks(work: Callable[[], None], dp: int, timeout: float) -> None:
    """Fork `dp` ranks that each call `work`; raise the first error that one of them meets."""

    def rank_main(rank: int, folder: Path) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT="0")
        os.environ.update(WORLD_SIZE=str(dp), LOCAL_SIZE=str(dp), LOCAL_WORLD_SIZE=str(dp))
        try:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=dp)
            work()
            dist.barrier()
        except Exception as error:
            with contextlib.suppress(FileExistsError), (folder / "error").open("x") as file:
                text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
                file.write(f"rank {rank}: {type(error).__name__}: {text}")
            raise

    gc.freeze()  # DeepSpeed collects garbage often, which would copy every inherited page
    with tempfile.TemporaryDirectory() as name:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(r, Path(name))) for r in range(dp)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not any(p.exitcode for p in ranks):
            running = [p.sentinel for p in ranks if p.exitcode is None]
            if not running:
                break
            multiprocessing.connection.wait(running, timeout=1)
        codes = [p.exitcode for p in ranks]
        for process in ranks:
            process.kill()
            process.join()
        if codes != [0] * dp:
            error = Path(name, "error")
            raise RuntimeError(error.read_text() if error.exists() else f"exit codes {codes}")


def write_truth(engine: Any, spec: Spec, suffix: str = "") -> None:
    weights, moments, working = live_state(engine)
    for name, value in working.items():
        if not same_bits(weights[name].to(value.dtype), value):
            raise RuntimeError(f"the gathered master of {name} does not round to the live weight")
    if spec.exclude_frozen:
        kept = engine.module_state_dict(exclude_frozen_parameters=True)
        weights = {name: value for name, value in weights.items() if name in kept}
    if dist.get_rank() == 0:
        save_file(weights, f"weights{suffix}.safetensors")
        if not suffix:
            (step,) = adam_steps(engine)
            save_file(moments, "optimizer.safetensors", metadata={"adam_step": str(step)})


def train_and_save(spec: Spec, model: nn.Module) -> None:
    recorder = Recorder()
    recorder.install()
    engine = start_engine(spec, model, engine_config(spec))
    torch.manual_seed(1000 * spec.seed + dist.get_rank() + 1)
    options = {"exclude_frozen_parameters": True} if spec.exclude_frozen else {}
    for step in range(1, spec.steps + 1):
        last = step == spec.steps
        recorder.on = last and spec.traffic
        train_step(engine, spec, recorder)
        recorder.on = False
        if last or step in spec.also_save_at:
            engine.save_checkpoint("checkpoint", tag=spec.tag if last else None, **options)
            if spec.truth:
                write_truth(engine, spec, "" if last else f".global_step{step}")
    if engine.skipped_steps:
        raise RuntimeError("a step overflowed and was skipped")
    if spec.traffic:
        recorder.write(Path("traffic.json"), spec.steps)
    if dist.get_rank() == 0 and hasattr(model, "config"):
        model.config.save_pretrained("checkpoint")


def train_with_trainer(spec: Spec, model: nn.Module) -> None:
    import accelerate
    import transformers

    # Without a GPU, Accelerate takes a DeepSpeed job for one process and the Trainer refuses bf16.
    gloo = ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState._prepare_backend = lambda *_: gloo
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    recorder = Recorder()
    recorder.install()

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            recorder.on = spec.traffic and state.global_step + 1 == spec.steps

        def on_step_end(self, *_: Any, **__: Any) -> None:
            recorder.on = False

        def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if spec.truth and state.global_step == spec.steps:
                write_truth(trainer.model_wrapped, spec)

    arguments = transformers.TrainingArguments(
        output_dir="checkpoint",
        deepspeed=engine_config(spec),
        bf16=spec.dtype == "bf16",
        fp16=spec.dtype == "fp16",
        per_device_train_batch_size=spec.batch,
        gradient_accumulation_steps=spec.accum,
        max_steps=spec.steps,
        save_steps=min((spec.steps, *spec.also_save_at)),
        logging_steps=1,
        learning_rate=3e-3,
        weight_decay=0.1,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    rows = [draw_batch(spec)["input_ids"][0] for _ in range(256)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Watch()])
    trainer.train()
    if spec.traffic:
        recorder.write(Path("traffic.json"), spec.steps)


# --- DeepSpeed's own converters -------------------------------------------------------------


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with (
        open(os.devnull, "w") as sink,
        contextlib.redirect_stdout(sink),
        contextlib.redirect_stderr(sink),
    ):
        yield


def compare(found: Tensors, truth: Tensors) -> dict[str, Any]:
    """Widening a float or flattening a tensor counts as a match, and is reported."""
    lists: dict[str, list[str]] = {key: [] for key in ("missing", "different", "cast", "flat")}
    for name, want in truth.items():
        got = found.get(name)
        if got is None:
            lists["missing"].append(name)
            continue
        if got.shape != want.shape and got.shape == (want.numel(),):
            lists["flat"].append(name)
            got = got.view(want.shape)
        if got.dtype != want.dtype:
            lists["cast"].append(name)
            got, want = got.double(), want.double()
        if not same_bits(got, want):
            lists["different"].append(name)
    report: dict[str, Any] = {"worked": True}
    report["matches_truth"] = not (lists["missing"] or lists["different"])
    for key, names in lists.items():
        if names:
            report[key] = {"count": len(names), "first": names[:3]}
    return report


def to_universal(source: Path, target: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    options = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.parse_arguments = lambda: options  # 0.12's main takes no argument
    with quiet():
        ds_to_universal.main(*[options][: ds_to_universal.main.__code__.co_argcount])


def read_universal(folder: Path) -> Tensors:
    found = {}
    for path in folder.glob("zero/*/*.pt"):
        value = torch.load(path, weights_only=False)
        name = path.parent.name + ("" if path.stem == "fp32" else f"::{path.stem}")
        found[name] = value["param"] if isinstance(value, dict) else value
    return found


def check_converters(case: Path, saved: Path) -> dict[str, Any]:
    """Run zero_to_fp32 and ds_to_universal on the save folder and hold them to the truth."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    weights = load_file(case / "weights.safetensors")
    moments = load_file(case / "optimizer.safetensors")

    def fp32() -> dict[str, Any]:
        with quiet():
            return compare(get_fp32_state_dict_from_zero_checkpoint(str(saved)), weights)

    def universal() -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as name:
            to_universal(saved / (saved / "latest").read_text(), Path(name, "out"))
            return compare(read_universal(Path(name, "out")), weights | moments)

    report: dict[str, Any] = {"release": RELEASE}
    for name, check in (("zero_to_fp32", fp32), ("ds_to_universal", universal)):
        try:
            report[name] = check()
        except (AssertionError, AttributeError, ImportError, KeyError, OSError,
                RuntimeError, TypeError, ValueError) as error:  # fmt: skip
            text = re.sub(r"(?<![\w.])/\S*/", "", str(error).replace(f"{case}/", ""))[:200]
            report[name] = {"worked": False, "error": f"{type(error).__name__}: {text}"}
    return report


# --- Cases ----------------------------------------------------------------------------------


def make_case(spec: Spec, case: Path, maker: str, timeout: float = 300) -> None:
    prepare(spec)
    case = case.resolve()
    saved = case / "checkpoint"
    shutil.rmtree(saved, ignore_errors=True)
    case.mkdir(parents=True, exist_ok=True)
    model = build_model(spec, spec.seed)
    train = train_with_trainer if spec.trainer else train_and_save
    with contextlib.chdir(case):  # so that no absolute path is pickled
        run_ranks(lambda: train(spec, model), spec.dp, timeout)
    for path in case.rglob("*.safetensors"):
        path.chmod(0o644)
    for script in saved.rglob("*.py"):
        script.write_bytes(b"")
        script.chmod(0o644)
    if spec.trainer:
        saved /= f"checkpoint-{spec.steps}"
    peer = check_converters(case, saved) if spec.truth else None
    if spec.universal:
        native = saved / (saved / "latest").read_text()
        to_universal(native, native.with_name(f"{native.name}_universal"))
        shutil.rmtree(native)
        for leftover in (saved / "latest", *saved.glob("*.py")):
            leftover.unlink()
    defaults = dataclasses.asdict(Spec())
    changed = {k: v for k, v in dataclasses.asdict(spec).items() if v != defaults[k]}
    # Without ZeRO's files the optimizer state is numbered, and nothing names the numbers.
    nameless = spec.stage == 0 and not any(saved.rglob("*_optim_states.pt"))
    record = {
        "writer": f"deepspeed {RELEASE} / torch {torch.__version__.split('+')[0]}",
        "written_by_framework": True,
        "maker": maker,
        "tp": 1,
        "pp": 1,
        "dp": spec.dp,
        "ep": 1,
        "zero_stage": spec.stage,
        "step": spec.steps,
        "open": str(saved.relative_to(case)),
        "note": spec.note,
        "hints": {"optimizer_groups": group_names(model)} if nameless else {},
        "config": {
            "dtype": spec.dtype,
            "micro_batch_size": spec.batch,
            "sequence_length": spec.seq,
            "hidden_size": getattr(getattr(model, "config", None), "hidden_size", 19),
            "gradient_accumulation_steps": spec.accum,
            "parameters": sum(p.numel() for p in model.parameters()),
            "trainable_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "deepspeed": engine_config(spec),
            "spec": {key: value for key, value in changed.items() if key != "note"},
        },
        "peer": peer,
    }
    (case / "case.json").write_text(json.dumps(record, indent=1) + "\n")


def recheck(case: Path) -> None:
    """Add to case.json what the installed release's converters make of an older release's case."""
    import_deepspeed()
    case = case.resolve()
    record = json.loads((case / "case.json").read_text())
    record["peer_newer_release"] = check_converters(case, case / record["open"])
    (case / "case.json").write_text(json.dumps(record, indent=1) + "\n")


def make_named(cases: dict[str, Spec], names: list[str], corpus: Path, command: str) -> int:
    """Make the named cases; "all" stands for those meant for the installed release."""
    if names == ["all"]:
        names = [name for name, spec in cases.items() if spec.release == RELEASE]
        for name, spec in cases.items():
            if spec.release != RELEASE == CURRENT and (corpus / name / "case.json").exists():
                recheck(corpus / name)
    failures = 0
    for name in names:
        try:
            if cases[name].release != RELEASE:
                raise RuntimeError(f"needs deepspeed {cases[name].release}, found {RELEASE}")
            make_case(cases[name], corpus / name, f"makers/{command} {name}")
            print(f"made {name}", flush=True)
        except RuntimeError as error:
            failures += 1
            print(f"FAILED {name}: {error}", flush=True)
    return min(failures, 1)


NOTHING_PERSISTS = {"stage3_param_persistence_threshold": 0}
NOTHING_KEPT = NOTHING_PERSISTS | {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
# fmt: off
CASES: dict[str, Spec] = {
    "ds-zero0-fp32-dp2": Spec(
        stage=0, dp=2, dtype="fp32", traffic=True,
        note="ZeRO off, fp32: one model-states file that also holds a plain torch optimizer."),
    "ds-zero0-bf16-dp2": Spec(
        stage=0, dp=2, model="gpt2", size="odd", traffic=True,
        note="ZeRO off, bf16, torch AdamW: no optimizer files; the fp32 masters are a nameless "
        "list (optimizer.fp32_groups) in the model-states file. Tied embeddings."),
    "ds-zero0-fp16-fused-dp2": Spec(
        stage=0, dp=2, dtype="fp16", optimizer="fused",
        note="ZeRO off, fp16, FusedAdam: one nameless flat fp32 master per parameter group "
        "(optimizer.fp32_groups_flat) in the model-states file."),
    "ds-zero1-bf16-dp2": Spec(
        stage=1, dp=2, traffic=True, note="ZeRO-1, Llama with grouped-query attention."),
    "ds-zero1-bf16opt-dp3": Spec(
        stage=1, dp=3, model="gpt2", size="odd", traffic=True, accum=2,
        ds_config={"data_types": {"grad_accum_dtype": "fp32"}},
        note="fp32 gradient accumulation selects BF16_Optimizer: no zero_stage key, and the "
        "padding stays in the fp32 partitions. Two accumulation steps."),
    "ds-zero2-fp16-dp3": Spec(
        stage=2, dp=3, dtype="fp16", model="gpt2", size="odd", traffic=True,
        note="ZeRO-2, GPT-2 with tied embeddings, dynamic loss scale. The last rank's fp32 "
        "partitions are shorter than its moments."),
    "ds-zero2-bf16-dp4-accum2": Spec(
        stage=2, dp=4, accum=2, traffic=True, optimizer="fused",
        zero={"round_robin_gradients": True},
        note="round_robin_gradients shuffles the flat order: param_shapes follows the shuffle and "
        "param_slice_mappings does not, so it is wrong. FusedAdam; two accumulation steps."),
    "ds-zero2-bf16-dp3-aligned": Spec(
        stage=2, dp=3, model="gpt2", size="odd", traffic=True,
        zero={"parameter_alignment": True, "use_multi_rank_bucket_allreduce": False},
        note="parameter_alignment puts gaps between parameters (param_alignment_paddings). "
        "Gradients are reduced to their owner, not all-reduced."),
    "ds-zero3-bf16-dp4": Spec(
        stage=3, dp=4, traffic=True, zero=NOTHING_PERSISTS,
        note="ZeRO-3, Llama with grouped-query attention, no persistent parameters."),
    "ds-zero3-bf16-dp3-subgroups": Spec(
        stage=3, dp=3, model="gpt2", size="odd", traffic=True, zero={"sub_group_size": 700},
        note="Two parameter groups cut into several sub groups; tied embeddings; per-parameter "
        "padding. At the default persistence threshold every parameter is persistent."),
    "ds-zero3-fp32-dp2-regather": Spec(
        stage=3, dp=2, dtype="fp32", traffic=True, accum=2, zero=NOTHING_KEPT,
        note="fp32 ZeRO-3 that releases every parameter after use, so that the backward pass "
        "gathers again. Two accumulation steps."),
    "ds-zero3-lora-dp3": Spec(
        stage=3, dp=3, lora=True, size="odd", model="gpt2", traffic=True, zero=NOTHING_PERSISTS,
        note="LoRA: the frozen base is only in frozen_param_fragments, in bf16, one padded "
        "piece in each rank's model-states file. The tied embedding is frozen too."),
    "ds-zero2-lora-dp2": Spec(
        stage=2, dp=2, lora=True, traffic=True,
        note="LoRA under ZeRO-2: frozen weights are whole, in bf16, in the model-states file."),
    "ds-zero2-exclude-frozen-dp2": Spec(
        stage=2, dp=2, lora=True, exclude_frozen=True,
        note="Saved with exclude_frozen_parameters: the base model is not in the checkpoint, "
        "nor in the truth."),
    "ds-zero2-buffers-dp2": Spec(
        stage=2, dp=2, model="convnet",
        note="BatchNorm statistics, int64 and bool buffers, 0-dim tensors. No config.json."),
    "ds-zero3-buffers-dp3": Spec(
        stage=3, dp=3, model="convnet",
        note="As ds-zero2-buffers-dp2, but every rank saves its own BatchNorm statistics and "
        "they differ; the truth is rank 0's. Ranks 1 and 2 hold only padding of `temperature`."),
    "ds-zero2-offload-dp2": Spec(
        stage=2, dp=2, optimizer="cpu", zero={"offload_optimizer": {"device": "cpu"}},
        note="Optimizer offload with DeepSpeedCPUAdam: the step count is a Python int."),
    "ds-zero3-offload-dp2": Spec(
        stage=3, dp=2, optimizer="cpu",
        zero={"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
        note="Optimizer and parameter offload with DeepSpeedCPUAdam."),
    "ds-zero2-elastic-dp3": Spec(
        stage=2, dp=3, model="gpt2", size="odd", zero={"elastic_checkpoint": True},
        note="elastic_checkpoint: base_optimizer_state is a list, the moments are unpadded, and "
        "the hyperparameters are gone."),
    "ds-run-three-tags": Spec(
        stage=2, dp=2, size="micro", steps=10, also_save_at=(2, 9),
        note="A run folder; `latest` names global_step10, which sorts first as text. The truth "
        "of the other tags is in weights.<tag>.safetensors."),
    "ds-trainer-zero3-dp2": Spec(
        stage=3, dp=2, trainer=True, traffic=True,
        zero={"stage3_gather_16bit_weights_on_model_save": True, "reduce_bucket_size": "auto",
              "stage3_param_persistence_threshold": "auto", "stage3_prefetch_bucket_size": "auto"},
        note="A Hugging Face Trainer output folder. checkpoint-3 has a bf16 model.safetensors "
        "beside the ZeRO-3 tag, which has the fp32 masters. Only the norms are persistent."),
    "ds-universal-from-zero2": Spec(
        stage=2, dp=3, dtype="fp16", model="gpt2", size="odd", universal=True,
        note="ds_to_universal of ds-zero2-fp16-dp3. dp and zero_stage are those of the source."),
    "ds-universal-from-zero3": Spec(
        stage=3, dp=4, zero=NOTHING_PERSISTS, universal=True,
        note="ds_to_universal of ds-zero3-bf16-dp4: tensors are flat, and their shapes are only "
        "in the copied model-states files. dp and zero_stage are those of the source."),
    "ds-0.16-zero0-bf16-dp3": Spec(
        stage=0, dp=3, model="gpt2", size="odd", release="0.16.9", traffic=True,
        note="In this release bf16 without ZeRO means BF16_Optimizer, which is sharded like "
        "ZeRO-1 into bf16_zero_pp_rank_* files although the stage is 0."),
    "ds-0.16-zero2-bf16-dp3": Spec(
        stage=2, dp=3, model="gpt2", size="odd", release="0.16.9", traffic=True,
        note="ZeRO-2 from 2025."),
    "ds-0.16-zero3-bf16-dp4": Spec(
        stage=3, dp=4, size="odd", release="0.16.9", traffic=True,
        zero=NOTHING_PERSISTS | {"sub_group_size": 900},
        note="ZeRO-3 from 2025, sub groups. The padding holds leftover memory, not zeros."),
    "ds-0.12-zero2-fp16-dp3": Spec(
        stage=2, dp=3, dtype="fp16", model="gpt2", size="odd", release="0.12.6", traffic=True,
        note="ZeRO-2 from late 2023."),
    "ds-0.12-zero3-bf16-dp4": Spec(
        stage=3, dp=4, model="gpt2", size="odd", release="0.12.6", traffic=True,
        zero=NOTHING_PERSISTS, note="ZeRO-3 from late 2023, tied embeddings."),
    "ds-0.9-zero2-bf16-dp3": Spec(
        stage=2, dp=3, model="gpt2", size="odd", release="0.9.5", traffic=True,
        note="ZeRO-2 from mid 2023. shared_params is empty although lm_head.weight is tied; "
        "only the shared storage in `module` shows it."),
    "ds-0.9-zero3-fp16-dp2": Spec(
        stage=3, dp=2, dtype="fp16", model="gpt2", size="odd", release="0.9.5",
        note="ZeRO-3 from mid 2023, tied embeddings."),
}
# fmt: on


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("out", type=Path)
    add("--cases", nargs="+", choices=["all", *CASES], metavar="NAME", help="named cases, or all")
    add("--stage", type=int, choices=range(4), default=2)
    add("--dp", type=int, default=2)
    add("--dtype", choices=DTYPES, default="bf16")
    add("--model", choices=["llama", "gpt2", "convnet"], default="llama")
    add("--size", choices=SIZES, default="tiny")
    add("--steps", type=int, default=3)
    add("--batch", type=int, default=2)
    add("--seq", type=int, default=8)
    add("--accum", type=int, default=1)
    add("--optimizer", choices=["torch", "fused", "cpu"], default="torch")
    add("--zero", type=json.loads, default={}, help="more zero_optimization settings, as JSON")
    add("--lora", action="store_true")
    add("--trainer", action="store_true", help="let the Hugging Face Trainer train and save")
    add("--universal", action="store_true", help="keep only the output of ds_to_universal")
    add("--traffic", action="store_true", help="record the last step's collectives")
    add("--no-truth", dest="truth", action="store_false", help="no truth files, no converters")
    add("--timeout", type=float, default=1800, help="seconds the ranks may take")
    options = vars(parser.parse_args())
    out, names, timeout = (options.pop(key) for key in ("out", "cases", "timeout"))
    if names:
        return make_named(CASES, names, out, "deepspeed_zero.py CORPUS --cases")
    words = ["OUT" if Path(word) == out else word for word in sys.argv[1:]]
    spec = Spec(**options, release=RELEASE)
    make_case(spec, out, " ".join(["makers/deepspeed_zero.py", *words]), timeout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
