"""Shared by the PyTorch, Megatron and Hugging Face makers and their resume checks.

Requires: torch, safetensors, numpy. Not a script.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
MOMENTS = ("exp_avg", "exp_avg_sq")
TORCH = f"torch {torch.__version__.split('+')[0]}"


class RankError(RuntimeError):
    """A rank raised, died or ran out of time."""


def _rank_main(job: Callable[[], Any], rank: int, world: int, tmp: Path, cwd: Path) -> None:
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        MASTER_ADDR="127.0.0.1",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_WORLD_SIZE=str(world),
    )
    os.chdir(cwd)
    torch.set_num_threads(1)
    code = 0
    try:
        dist.init_process_group(
            "gloo",
            init_method=(tmp / "store").as_uri(),
            rank=rank,
            world_size=world,
            timeout=timedelta(seconds=300),
        )
        result = job()
        if rank == 0:
            torch.save(result, tmp / "result")
        dist.barrier()
    except BaseException as error:
        traceback.print_exc()
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
        with (tmp / "errors").open("a") as log:
            print(f"{type(causes[0]).__name__}:", *str(causes[0]).split()[:50], file=log)
        code = 1
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def run_ranks(job: Callable[[], Any], world: int, cwd: Path, seconds: float = 1200) -> Any:
    """Fork `world` gloo ranks on loopback, run `job` in `cwd`, return rank 0's result."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        tmp = Path(name)
        ranks = [fork.Process(target=_rank_main, args=(job, rank, world, tmp, cwd)) for rank in range(world)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + seconds
        while True:
            codes = [process.exitcode for process in ranks]
            if None not in codes or any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        for process in ranks:
            process.kill()
            process.join()
        if any(code != 0 for code in codes):
            log = tmp / "errors"
            raise RankError(log.read_text().splitlines()[0] if log.exists() else f"exit {codes}")
        return torch.load(tmp / "result", weights_only=False)


def gather(item: Any) -> list[Any]:
    """Every rank's `item`, in rank order."""
    items: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A full, contiguous copy that owns its storage. Collective for a DTensor."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal in dtype, shape and every byte."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return a.numel() == 0 or torch.equal(plain(a).reshape(-1).view(torch.uint8), plain(b).reshape(-1).view(torch.uint8))


def differences(truth: Mapping[str, torch.Tensor], got: Mapping[str, Any]) -> list[str]:
    """The names in `truth` that `got` lacks or holds with other bits."""
    return [
        name
        for name, want in truth.items()
        if not isinstance(got.get(name), torch.Tensor) or not same_bits(want, got[name])
    ]


def try_peer(tool: str, truth: Tensors, convert: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Run a framework's own converter or loader; the result goes under "peer" in case.json."""
    try:
        wrong = differences(truth, convert())
    except Exception as error:
        text = " ".join(f"{type(error).__name__}: {error}".split())
        return {"tool": tool, "worked": False, "matched": False, "error": text[:240]}
    record: dict[str, Any] = {"tool": tool, "worked": True, "matched": not wrong}
    if wrong:
        record["differs"] = f"{len(wrong)} of {len(truth)}, e.g. {', '.join(wrong[:3])}"
    return record


def new_case(out: Path, name: str) -> Path:
    """An empty `<out>/<name>/checkpoint`; returns the case folder."""
    case = out.resolve() / name
    shutil.rmtree(case, ignore_errors=True)
    (case / "checkpoint").mkdir(parents=True)
    return case


def write_case(case: Path, weights: Tensors, moments: Tensors, **facts: Any) -> None:
    """Write the truth files and case.json."""
    save_file({k: plain(v) for k, v in weights.items()}, case / "weights.safetensors")
    if moments:
        save_file({k: plain(v) for k, v in moments.items()}, case / "optimizer.safetensors")
    record = {
        "writer": TORCH,
        "written_by_framework": True,
        "maker": None,
        "tp": 1,
        "pp": 1,
        "dp": 1,
        "ep": 1,
        "zero_stage": None,
        "step": None,
        "open": "checkpoint",
        "note": "",
        "hints": {},
        "config": {},
    } | facts
    (case / "case.json").write_text(json.dumps(record, indent=1) + "\n")
    files = [path for path in case.rglob("*") if path.is_file()]
    for path in files:
        path.chmod(0o644)
    size = sum(path.stat().st_size for path in files)
    print(f"{case.name}: {size // 1000} KB, peer {record.get('peer')}", flush=True)


def read_case(case: Path) -> tuple[dict[str, Any], Tensors, Tensors]:
    """A case's facts, weights and Adam moments (empty where it has none)."""
    moments = case / "optimizer.safetensors"
    return (
        json.loads((case / "case.json").read_text()),
        load_file(case / "weights.safetensors"),
        load_file(moments) if moments.exists() else {},
    )
