"""What the model-parallel DeepSpeed makers share: ranks on CPU, tensor-parallel layers, ground truth.

A library, not a script. Requires: pip install torch deepspeed==0.20.3 safetensors numpy
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import inspect
import io
import json
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import deepspeed
import torch
import torch._dynamo  # optimizers import it lazily; pay for it once, before the fork
import torch.distributed as dist
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.checkpoint import DeepSpeedCheckpoint, ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state, zero_to_fp32
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MOMENTS = ("exp_avg", "exp_avg_sq")
WRITER = f"deepspeed {deepspeed.__version__} / torch {torch.__version__.split('+')[0]}"
FP16_NOTE = " fp16 ran through a CPU accelerator subclass that declares fp16 support."


class HalfCapableCPU(CPU_Accelerator):
    """The stock class offers fp16 only with fast kernels; torch's slow ones are enough here."""

    def is_fp16_supported(self) -> bool:
        return True


set_accelerator(HalfCapableCPU())
# The shared-memory all-reduce serves inference only and would be compiled on first use.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
if deepspeed.__version__.startswith("0.15."):  # it predates torch.load's weights_only default
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything needed to rebuild a run. Stored in case.json as config.spec."""

    family: str
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    dtype: str = "bf16"
    zero: int = 1
    fp32_grads: bool = False
    layers: int = 4
    decoder_layers: int = 0
    hidden: int = 16
    ffn: int = 44
    heads: int = 4
    kv_heads: int = 4
    experts: int = 0
    vocab: int = 37
    vocab_multiple: int = 8
    seq: int = 8
    micro_batch: int = 2
    accumulation: int = 1
    steps: int = 3
    qkv: str = "grouped"
    partition: str = "type:transformer"
    drift: bool = False
    seed: int = 1

    @property
    def world(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def padded_vocab(self) -> int:
        unit = self.vocab_multiple * self.tp
        return -(-self.vocab // unit) * unit

    def ds_config(self, universal: bool = False) -> dict[str, Any]:
        config: dict[str, Any] = {
            "train_batch_size": self.micro_batch * self.accumulation * self.dp,
            "train_micro_batch_size_per_gpu": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": 1.0,
            "steps_per_print": 1000,
            "zero_optimization": {"stage": self.zero, "reduce_bucket_size": 500_000},
        }
        if self.dtype == "bf16":
            config["bf16"] = {"enabled": True}
        if self.dtype == "fp16":
            config["fp16"] = {"enabled": True, "loss_scale": 0, "initial_scale_power": 8}
        if self.fp32_grads:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        if universal:
            config["checkpoint"] = {"load_universal": True}
        return config

    def tokens(self, *key: int | str) -> Tensor:
        """One micro-batch, a function of the key alone, with one extra position for the labels."""
        return torch.randint(self.vocab, (self.micro_batch, self.seq + 1), generator=seeded(*key))


def seeded(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


# Ranks ------------------------------------------------------------------------------------------


def launch(work: Callable[[], Any], world: int, timeout: float = 300) -> Any:
    """Fork `world` ranks that meet through a file, and return what rank 0 returns."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(work, rank, world, scratch)) for rank in range(world)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in ranks]
            if any(codes) or None not in codes:
                break
            time.sleep(0.05)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        if errors := sorted(scratch.glob("error*"), key=lambda path: path.stat().st_mtime_ns):
            raise RuntimeError(errors[0].read_text())
        if codes != [0] * world:
            raise RuntimeError(f"ranks timed out or died, exit codes {codes}")
        return pickle.loads((scratch / "result").read_bytes())


def _rank(work: Callable[[], Any], rank: int, world: int, scratch: Path) -> None:
    if not os.environ.get("MAKER_VERBOSE"):
        sink = os.open(os.devnull, os.O_WRONLY)
        os.dup2(sink, 1)
        os.dup2(sink, 2)
    try:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        Traffic.install()
        dist.init_process_group(
            "gloo", f"file://{scratch}/store", datetime.timedelta(seconds=240), world_size=world, rank=rank
        )
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        result = work()
        if rank == 0:
            (scratch / "result").write_bytes(pickle.dumps(result))
        dist.barrier()
    except Exception:
        (scratch / f"error{rank}").write_text(traceback.format_exc())
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def everyone(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def own_group(rank_lists: list[list[int]]) -> Any:
    """Create every group, as all ranks must, and return the one this rank is in."""
    groups = [(ranks, dist.new_group(ranks)) for ranks in rank_lists]
    return next(group for ranks, group in groups if dist.get_rank() in ranks)


class Traffic:
    """Records what passes through torch.distributed while `calls` is a list."""

    calls: list[dict[str, Any]] | None = None
    # function -> (operation, the argument that is the whole buffer)
    WRAPPED: ClassVar = {
        "all_reduce": ("all_reduce", "tensor"),
        "reduce": ("reduce", "tensor"),
        "broadcast": ("broadcast", "tensor"),
        "all_gather": ("all_gather", "tensor_list"),
        "all_gather_into_tensor": ("all_gather", "output_tensor"),
        "reduce_scatter": ("reduce_scatter", "input_list"),
        "reduce_scatter_tensor": ("reduce_scatter", "input"),
        "all_to_all_single": ("all_to_all", "input"),
        "send": ("send", "tensor"),
        "isend": ("send", "tensor"),
        "recv": ("recv", "tensor"),
        "irecv": ("recv", "tensor"),
    }
    PLUMBING: ClassVar = ("/deepspeed/comm/", "/torch/", "/utils/nvtx.py", "contextlib")

    @classmethod
    def install(cls) -> None:
        for name, (op, argument) in cls.WRAPPED.items():
            setattr(dist, name, cls._wrap(getattr(dist, name), op, argument))

    @classmethod
    def _wrap(cls, function: Callable[..., Any], op: str, argument: str) -> Callable[..., Any]:
        signature = inspect.signature(function)

        def recorded(*args: Any, **kwargs: Any) -> Any:
            if cls.calls is not None:
                given = signature.bind(*args, **kwargs).arguments
                buffers = given[argument] if isinstance(given[argument], list) else [given[argument]]
                rank = dist.get_rank()
                if op in ("send", "recv"):
                    group = [rank, given["dst"]] if op == "send" else [given["src"], rank]
                else:
                    group = dist.get_process_group_ranks(given.get("group") or dist.group.WORLD)
                frame = sys._getframe(1)
                while any(part in frame.f_code.co_filename for part in cls.PLUMBING):
                    frame = frame.f_back
                cls.calls.append(
                    {
                        "rank": rank,
                        "op": op,
                        "group": group,
                        "payload_bytes": sum(b.numel() * b.element_size() for b in buffers),
                        "dtype": str(buffers[0].dtype).removeprefix("torch."),
                        "caller": frame.f_code.co_qualname,
                    }
                )
            return function(*args, **kwargs)

        return recorded


# Tensor parallelism -----------------------------------------------------------------------------


class TP:
    """This rank's tensor-parallel group."""

    group: Any = None
    rank = 0
    size = 1

    @classmethod
    def use(cls, group: Any) -> None:
        cls.group, cls.rank, cls.size = group, dist.get_rank(group), dist.get_world_size(group)


@dataclasses.dataclass(frozen=True)
class Cut:
    """A tensor is `blocks` equal blocks along `dim`; a rank holds its share of each, back to back."""

    dim: int
    blocks: int = 1

    def shard(self, whole: Tensor, rank: int, size: int) -> Tensor:
        return torch.cat([b.chunk(size, self.dim)[rank] for b in whole.chunk(self.blocks, self.dim)], self.dim)

    def join(self, shards: list[Tensor]) -> Tensor:
        pieces = [shard.chunk(self.blocks, self.dim) for shard in shards]
        return torch.cat([piece[block] for block in range(self.blocks) for piece in pieces], self.dim)


def mark(param: nn.Parameter, cut: Cut) -> nn.Parameter:
    param.cut = cut
    param.tensor_model_parallel = param.model_parallel = True  # read by DeepSpeed's gradient norm
    return param


def sharded(shape: tuple[int, ...], cut: Cut) -> nn.Parameter:
    if shape[cut.dim] % (TP.size * cut.blocks):
        raise ValueError(f"shape {shape} cannot be cut {TP.size} ways along dimension {cut.dim}")
    return mark(nn.Parameter(cut.shard(torch.zeros(shape), TP.rank, TP.size)), cut)


class EnterTP(torch.autograd.Function):
    """Identity going forward; sums the gradient over the tensor-parallel group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad = grad.contiguous().clone()
        if TP.size > 1:
            dist.all_reduce(grad, group=TP.group)
        return grad


class LeaveTP(torch.autograd.Function):
    """Sums over the tensor-parallel group going forward; identity for the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous().clone()
        if TP.size > 1:
            dist.all_reduce(x, group=TP.group)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class ColumnLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True, blocks: int = 1) -> None:
        super().__init__()
        self.weight = sharded((outputs, inputs), Cut(0, blocks))
        self.bias = sharded((outputs,), Cut(0, blocks)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(EnterTP.apply(x), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = sharded((outputs, inputs), Cut(1))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = LeaveTP.apply(F.linear(x, self.weight))
        return y if self.bias is None else y + self.bias


class VocabEmbedding(nn.Module):
    def __init__(self, rows: int, hidden: int) -> None:
        super().__init__()
        self.weight = sharded((rows, hidden), Cut(0))

    def forward(self, ids: Tensor) -> Tensor:
        local, mine = _local_ids(ids, len(self.weight))
        return LeaveTP.apply(F.embedding(local, self.weight) * mine.unsqueeze(-1))


def _local_ids(ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    local = ids - TP.rank * rows
    return local.clamp(0, rows - 1), (local >= 0) & (local < rows)


def token_losses(logits: Tensor, labels: Tensor, vocab: int | None = None) -> Tensor:
    """Cross entropy over vocabulary shards. With `vocab`, padding rows are left out of the softmax."""
    rows = logits.shape[-1]
    logits = logits.float()
    if vocab is not None:
        logits = logits.masked_fill(torch.arange(rows) + TP.rank * rows >= vocab, -1e30)
    peak = logits.detach().amax(-1, keepdim=True)
    if TP.size > 1:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=TP.group)
    logits = logits - peak
    local, mine = _local_ids(labels, rows)
    target = LeaveTP.apply(logits.gather(-1, local.unsqueeze(-1)).squeeze(-1) * mine)
    return LeaveTP.apply(logits.exp().sum(-1)).log() - target


def randomise(module: nn.Module, seed: int, salt: Callable[[str], int] = lambda name: 0) -> None:
    """Draw each whole tensor from its name, then keep this rank's shard."""
    for name, param in module.named_parameters():
        cut = getattr(param, "cut", None)
        shape = [n * TP.size if cut and dim == cut.dim else n for dim, n in enumerate(param.shape)]
        spread = min(0.25, 2 / shape[-1] ** 0.5) if param.ndim > 1 else 0.25
        whole = spread * torch.randn(shape, generator=seeded(seed, name, salt(name)))
        whole += float(param.ndim == 1 and name.endswith("weight"))
        param.data.copy_(cut.shard(whole, TP.rank, TP.size) if cut else whole)


@contextlib.contextmanager
def in_fp32(module: nn.Module) -> Iterator[None]:
    """Evaluate 16-bit weights in fp32 arithmetic, so that a loss hardly depends on the degrees."""
    kept = [(param, param.data) for param in module.parameters()]
    for param, data in kept:
        param.data = data.float()
    with torch.no_grad():
        yield
    for param, data in kept:
        param.data = data


def decay_groups(module: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    params = list(module.parameters())
    return [p for p in params if p.ndim > 1], [p for p in params if p.ndim == 1]


# Ground truth -----------------------------------------------------------------------------------


@dataclasses.dataclass
class Piece:
    """One rank's view of one tensor, whole across data parallelism."""

    name: str
    states: dict[str, Tensor]  # "live", and with an optimizer "master" and the moments
    cut: Cut | None
    tp_rank: int
    stage: int = 0


def live_states(engine: Any, param: nn.Parameter, with_optimizer: bool) -> dict[str, Tensor]:
    states = {"live": param.detach()}
    optimizer = engine.optimizer
    if with_optimizer and hasattr(param, "_hp_mapping"):
        # ZeRO-1/2 links moments to parameters after the first group's update, which misses later groups.
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()
        states["master"] = safe_get_full_fp32_param(param)
        states |= {key: safe_get_full_optimizer_state(param, key) for key in MOMENTS}
    elif with_optimizer and (state := optimizer.state.get(param)):  # a plain torch optimizer
        states |= {"master": param} | {key: state[key] for key in MOMENTS}
    return {key: value.detach().clone() for key, value in states.items()}


@dataclasses.dataclass
class Snapshot:
    states: dict[str, dict[str, Tensor]]  # name -> state -> whole tensor
    cuts: dict[str, Cut | None]
    # name -> largest difference from the copy that counts (first stage, first tensor rank)
    tp_drift: dict[str, float]
    stage_drift: dict[str, float]


def assemble(mine: list[Piece]) -> Snapshot:
    by_name: dict[str, dict[tuple[int, int], Piece]] = {}
    for pieces in everyone(mine):
        for piece in pieces:
            first = by_name.setdefault(piece.name, {}).setdefault((piece.stage, piece.tp_rank), piece)
            if not torch.equal(first.states["live"], piece.states["live"]):
                raise RuntimeError(f"data-parallel copies of {piece.name} differ")
    snapshot = Snapshot({}, {}, {}, {})
    for name, pieces in by_name.items():
        home = min(stage for stage, _ in pieces)
        shards = [pieces[key] for key in sorted(pieces) if key[0] == home]
        cut = snapshot.cuts[name] = shards[0].cut
        snapshot.states[name] = {
            key: cut.join([shard.states[key] for shard in shards]) if cut else value
            for key, value in shards[0].states.items()
        }
        for (stage, tp_rank), piece in pieces.items():
            if stage == home and cut:
                continue
            model, drift = (shards[0], snapshot.tp_drift) if stage == home else (shards[tp_rank], snapshot.stage_drift)
            if gap := (best(piece.states).double() - best(model.states).double()).abs().max().item():
                drift[name] = max(gap, drift.get(name, 0.0))
    return snapshot


def best(states: dict[str, Tensor]) -> Tensor:
    return states.get("master", states["live"])


class Run(Protocol):
    """A model inside a DeepSpeed engine, on one rank."""

    engine: Any

    def train_step(self) -> float: ...
    def check_loss(self) -> float: ...
    def pieces(self, with_optimizer: bool) -> list[Piece]: ...


def train(run: Run, steps: int) -> list[dict[str, Any]]:
    """Train, and return every rank's communication during the last step."""
    for _ in range(steps - 1):
        run.train_step()
    Traffic.calls = []
    run.train_step()
    calls, Traffic.calls = Traffic.calls, None
    if run.engine.skipped_steps:
        raise RuntimeError("a step overflowed")
    return [call for rank in everyone(calls) for call in rank]


# Writing a case ---------------------------------------------------------------------------------


@contextlib.contextmanager
def fresh_case(folder: Path) -> Iterator[None]:
    """Work inside an empty case folder, so that only relative paths get pickled."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        yield
        for script in Path().rglob("*.py"):
            script.write_bytes(b"")


def write_truth(states: dict[str, dict[str, Tensor]]) -> None:
    save_file({name: best(s).contiguous().clone() for name, s in states.items()}, "weights.safetensors")
    moments = {f"{n}::{key}": s[key].contiguous().clone() for n, s in states.items() for key in MOMENTS if key in s}
    if moments:
        save_file(moments, "optimizer.safetensors")


def write_traffic(calls: list[dict[str, Any]], step: int) -> None:
    what = (
        f"Every torch.distributed call of optimizer step {step}, on every rank. For send and recv, group is "
        "[source, destination]; for all_to_all, payload_bytes is one rank's input; caller is the issuing function."
    )
    rows = ",\n".join(json.dumps(call, separators=(",", ":")) for call in calls)
    Path("traffic.json").write_text(f'{{"what": {json.dumps(what)}, "calls": [\n{rows}\n]}}\n')


def describe(spec: Spec, maker: str, note: str, snapshot: Snapshot, loss: float) -> dict[str, Any]:
    cuts: dict[str, list[str]] = {}
    for name, cut in snapshot.cuts.items():
        if cut and spec.tp > 1:
            cuts.setdefault(f"dim {cut.dim}, {cut.blocks} block(s)", []).append(name)
    return {
        "writer": WRITER,
        "written_by_framework": True,
        "maker": maker,
        **{key: getattr(spec, key) for key in ("tp", "pp", "dp", "ep")},
        "zero_stage": spec.zero or None,
        "step": spec.steps,
        "open": "checkpoint",
        "note": note + FP16_NOTE * (spec.dtype == "fp16"),
        "hints": {},
        "config": {"spec": dataclasses.asdict(spec), "deepspeed": spec.ds_config()},
        "truth": {
            "check_loss": loss,
            "tp_cuts": cuts,
            "tp_drift": snapshot.tp_drift,
            "stage_drift": snapshot.stage_drift,
            "tied": [],
        },
    }


def write_case(case: dict[str, Any]) -> None:
    Path("case.json").write_text(json.dumps(case, indent=1) + "\n")


def command_line(doc: str, cases: dict[str, Any]) -> Iterator[tuple[str, Path, dict[str, int]]]:
    """Yield (case name, its folder, size overrides) for each case asked for."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="folder that receives one subfolder per case")
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(cases)}")
    sizes = ("layers", "hidden", "ffn", "heads", "kv_heads", "vocab", "tp", "pp", "dp")
    for size in sizes:
        parser.add_argument(f"--{size.replace('_', '-')}", type=int)
    args = parser.parse_args()
    for name in args.cases or cases:
        yield name, args.out.resolve() / name, {s: getattr(args, s) for s in sizes if getattr(args, s)}
        print(f"made {name}", flush=True)


# DeepSpeed's own readers, held to the truth -------------------------------------------------------


def attempt(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return {"worked": True} | work()
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].name
        text = str(error).replace(f"{Path.cwd()}/", "")[:200]
        return {"worked": False, "error": f"{type(error).__name__} in {where}: {text}"}


def compare(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Any]:
    both = [name for name in expected if name in found]
    problems = {
        "missing": [name for name in expected if name not in found],
        "unexpected": sorted(name for name in found if name not in expected),
        "wrong_shape": [n for n in both if found[n].shape != expected[n].shape],
        "wrong_values": [
            n
            for n in both
            if found[n].shape == expected[n].shape and not torch.equal(found[n].double(), expected[n].double())
        ],
    }
    report = {key: {"count": len(names), "first": names[:4]} for key, names in problems.items() if names}
    return {"matches_truth": not report, "of": len(expected)} | report


def read_with_class(tag: Path, layer_truth: dict[str, Tensor] | None = None) -> dict[str, Any]:
    """What DeepSpeedCheckpoint says about a tag folder."""

    def survey() -> dict[str, Any]:
        seen = DeepSpeedCheckpoint(str(tag))
        return {
            "tp": seen.tp_degree,
            "pp": seen.pp_degree,
            "dp": seen.dp_degree,
            "iteration": seen.get_iteration(),
            "layer_keys": seen.layer_keys,
            "embedding_layer": seen.get_embedding_layer_id() if seen.layer_keys else None,
            "final_norm_layer": seen.get_final_norm_layer_id() if seen.layer_keys else None,
            "pp_to_transformer_map": seen.pp_to_transformer_map,
        }

    def grid(tp: int, pp: int) -> dict[str, Any]:
        seen = DeepSpeedCheckpoint(str(tag), tp_degree=tp, pp_degree=pp)
        return {
            "files": {
                f"pp{p} tp{t}": [Path(file).name for file in seen.get_2d_parallel_files(tp_index=t, pp_index=p)]
                for p in range(pp)
                for t in range(tp)
            }
        }

    def merged() -> dict[str, Any]:
        seen = DeepSpeedCheckpoint(str(tag), tp_degree=1, pp_degree=1)
        layers = [seen.get_embedding_state(0), *seen.get_transformer_state(0, 0), seen.get_final_norm_state(0)]
        numbers = [int(key.removeprefix("layer_")) for key in seen.layer_keys]
        found = {f"{n}.{k}": v for n, layer in zip(numbers, layers, strict=True) for k, v in layer.items()}
        return compare(found, layer_truth)

    report = attempt(survey)
    if report["worked"]:
        tp, pp = report["tp"], report["pp"]
        targets = sorted({(max(tp // 2, 1), pp), (tp, max(pp // 2, 1)), (1, 1)} - {(tp, pp)})
        report["2d_map"] = {f"tp{t} pp{p}": attempt(lambda t=t, p=p: grid(t, p)) for t, p in targets}
        if layer_truth:
            report["merged_to_tp1_pp1"] = attempt(merged)
    return report


def to_universal(tag: Path, out: Path, inject: bool = False) -> None:
    ds_to_universal.main(
        argparse.Namespace(
            input_folder=str(tag),
            output_folder=str(out),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=inject,
        )
    )


def converters(
    tag: Path, states: dict[str, dict[str, Tensor]], trim: dict[str, int], prefix: str = ""
) -> dict[str, Any]:
    """Run ds_to_universal and zero_to_fp32.

    `trim` gives the rows the universal format should keep, `prefix` what optimizer names have in front.
    """
    states = {prefix * ("master" in s) + name: s for name, s in states.items()}

    def universal(inject: bool) -> dict[str, Any]:
        try:
            to_universal(tag, Path("converted/tag"), inject)
            found = {
                f"{file.parent.name}::{file.stem}": torch.load(file, weights_only=False)["param"]
                for file in Path("converted/tag/zero").glob("*/*.pt")
                if file.stem != "step"
            }
        finally:
            shutil.rmtree("converted", ignore_errors=True)
        expected = {f"{name}::fp32": best(s)[: trim.get(name)] for name, s in states.items()}
        expected |= {f"{n}::{k}": s[k][: trim.get(n)] for n, s in states.items() for k in MOMENTS if k in s}
        return compare(found, expected)

    def fp32() -> dict[str, Any]:
        found = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(tag.parent), tag.name)
        return compare(found, {name: best(s) for name, s in states.items()})

    report = {"ds_to_universal": attempt(lambda: universal(False))}
    if "universal_checkpoint_info" in report["ds_to_universal"].get("error", ""):
        report["ds_to_universal --inject_missing_state"] = attempt(lambda: universal(True))
    return report | {"zero_to_fp32": attempt(fp32)}
