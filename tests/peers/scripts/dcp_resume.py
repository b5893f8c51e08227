"""Load a DCP folder into real FSDP2 at any dp and compare it with a case's truth, bit for bit.

    pip install torch==2.13.0 safetensors numpy
    python dcp_resume.py FOLDER CASE --dp N [--weights-only] [--moments-only]

CASE is any corpus case: the model is built from the names, shapes and dtypes of its truth, so the
case may come from another framework. FOLDER holds `.metadata`, or Trainer's two DCP folders.
Weights may sit under any one prefix, and AdamW state under `<prefix>state.<name>.`. The optimizer
is restored with set_optimizer_state_dict, which also needs `step` and `param_groups`;
--moments-only asks for the two moments alone. Exit status 0 on a match; the last line is the
verdict. FOLDER is unpickled without restriction: give it only files you trust.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # optimizers import it; pay once, before forking
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# isort: split
from dcp_common import (
    MOMENTS,
    RankError,
    Tensors,
    differences,
    plain,
    read_case,
    run_ranks,
    same_bits,
)


class Holder(nn.Module):
    def forward(self) -> None:
        """Never called; fully_shard wants one."""


def find_prefix(keys: Iterable[str], names: list[str]) -> str:
    """The prefix under which the most of `names` are stored."""
    stored = set(keys)
    found = {k.removesuffix(n) for k in stored for n in names[:8] if f".{k}".endswith(f".{n}")}
    if not found:
        raise KeyError(f"no stored key ends in {names[0]}")
    return max(sorted(found), key=lambda prefix: sum(prefix + n in stored for n in names))


def nest(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {prefix[:-1]: state} if prefix else state


def build(weights: Tensors, moments: Tensors, keys: set[str]) -> nn.Module:
    """A zeroed model. Names with equal truth are tied, unless each has its own stored moments."""
    model, made = Holder(), {}

    def has_moments(name: str) -> bool:
        return any(key.endswith(f"state.{name}.exp_avg") for key in keys)

    for name in sorted(weights, key=lambda name: not has_moments(name)):
        truth, owner = weights[name], model
        *path, leaf = name.split(".")
        for part in path:
            if part not in owner._modules:
                owner._modules[part] = Holder()
            owner = owner._modules[part]
        untrained = moments and f"{name}::exp_avg" not in moments
        if untrained or truth.ndim == 0 or not truth.is_floating_point():
            owner.register_buffer(leaf, torch.zeros_like(truth))
        else:
            twins = (p for other, p in made.items() if same_bits(weights[other], truth))
            twin = next(twins, None) if moments and not has_moments(name) else None
            made[name] = nn.Parameter(torch.zeros_like(truth)) if twin is None else twin
            owner.register_parameter(leaf, made[name])
    return model


def stored_groups(folder: Path, keys: set[str], prefix: str) -> list[list[str]]:
    """The parameter names of each stored group; none if the optimizer was saved flattened."""
    wanted: dict[str, Any] = {}
    while (key := f"{prefix}param_groups.{len(wanted)}.params") in keys:
        wanted[key] = None
    if wanted:
        dcp.load(wanted, checkpoint_id=folder)
    return list(wanted.values())


def resume(folder: Path, weights: Tensors, moments: Tensors, moments_only: bool) -> Tensors:
    """Runs on every rank; returns what the live model and optimizer hold after loading."""
    model_folder = adam_folder = folder
    if (folder / "pytorch_model_fsdp_0").is_dir():
        model_folder, adam_folder = folder / "pytorch_model_fsdp_0", folder / "optimizer_0"
    keys: set[str] = set()
    for part in {model_folder, adam_folder} if moments else {model_folder}:
        keys |= set(dcp.FileSystemReader(part).read_metadata().state_dict_metadata)

    model = build(weights, moments, keys)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    state = get_model_state_dict(model)
    dcp.load(nest(find_prefix(keys, list(weights)), state), checkpoint_id=model_folder)
    set_model_state_dict(model, state)
    loaded = {name: plain(tensor) for name, tensor in model.state_dict().items()}
    if not moments:
        return loaded

    by_name = dict(model.named_parameters(remove_duplicate=False))
    prefix = find_prefix(keys, [f"state.{name}.exp_avg" for name in by_name])
    groups = [] if moments_only else stored_groups(adam_folder, keys, prefix)
    optimizer = torch.optim.AdamW(
        [{"params": [by_name[name] for name in group]} for group in groups] or model.parameters()
    )
    options = StateDictOptions(flatten_optimizer_state_dict=not groups and not moments_only)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    wanted = state
    if moments_only:
        wanted = {"state": {n: {m: s[m] for m in MOMENTS} for n, s in state["state"].items()}}
    dcp.load(nest(prefix, wanted), checkpoint_id=adam_folder)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    for name, parameter in by_name.items():
        loaded |= {f"{name}::{m}": plain(optimizer.state[parameter][m]) for m in MOMENTS}
    return loaded | {"::step": next(iter(optimizer.state.values()))["step"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", type=Path)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--weights-only", action="store_true")
    parser.add_argument("--moments-only", action="store_true")
    args = parser.parse_args()
    facts, weights, moments = read_case(args.case)
    moments = {} if args.weights_only else moments
    try:
        loaded = run_ranks(lambda: resume(args.folder, weights, moments, args.moments_only), args.dp, Path.cwd())
    except RankError as error:
        print(f"FAIL: FSDP2 at dp={args.dp} could not load it: {error}")
        return 1
    truth = weights | moments
    if wrong := differences(truth, loaded):
        print(f"FAIL: {len(wrong)} of {len(truth)} tensors differ, e.g. {', '.join(wrong[:3])}")
        return 1
    if moments and not args.moments_only and facts["step"] not in (None, int(loaded["::step"])):
        print(f"FAIL: Adam's step is {int(loaded['::step'])}, not {facts['step']}")
        return 1
    print(f"OK: {len(weights)} weights and {len(moments)} moments match bit for bit at dp={args.dp}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
