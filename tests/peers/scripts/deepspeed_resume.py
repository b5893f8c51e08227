"""Make real DeepSpeed resume from a checkpoint and hold what it loaded to a corpus case's truth.

Needs what deepspeed_zero.py needs, and that file beside this one.

    python deepspeed_resume.py CASE FOLDER --dp 5 [--stage 3] [--dtype bf16]

CASE is a corpus case made by deepspeed_zero.py: it gives the model, the engine settings and the
truth. FOLDER is a tag folder, or a folder with `latest` or `latest_universal` in it; a tag that
contains `zero/` is loaded as a universal checkpoint. FOLDER is only read, but DeepSpeed unpickles
it, so it must be trusted.

The model starts from other random weights. After load_checkpoint these must equal the truth bit
for bit: fp32 masters, working weights (the masters, rounded), frozen weights, buffers (on rank 0),
and both Adam moments. Adam's step count and the engine's must be the case's, and each parameter
group must have its learning rate and weight decay. Then one training step must give a finite loss,
advance both counts, and change the trainable weights.

Three things that DeepSpeed does to any universal checkpoint are noted in the verdict and do not
fail it: frozen weights are not loaded; under ZeRO-3 all groups get the first group's settings; and
under ZeRO-3 the sub groups share one step tensor, which then runs fast.

Exit status: 0 match, 1 mismatch, 2 DeepSpeed did not load it or could not train from it. The last
line is the verdict.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import deepspeed_zero as maker
import torch
import torch.distributed as dist
from deepspeed_zero import adam_of, adam_steps
from safetensors import safe_open
from safetensors.torch import load_file


def find_tag(folder: Path) -> Path:
    for pointer in (folder / "latest_universal", folder / "latest"):
        if pointer.is_file():
            return folder / pointer.read_text().strip()
    return folder


def differences(what: str, found: maker.Tensors, truth: maker.Tensors) -> list[str]:
    wrong = [k for k in truth if k not in found or not maker.same_bits(found[k], truth[k])]
    return [f"{len(wrong)} of {len(truth)} {what} differ (first: {wrong[0]})"] if wrong else []


def settings(engine: Any) -> list[dict[str, float]]:
    groups = adam_of(engine).param_groups
    return [{key: group[key] for key in ("lr", "weight_decay")} for group in groups]


def check_rank(spec: maker.Spec, model: Any, case: Path, tag: Path, report: Path) -> None:
    config = maker.engine_config(spec)
    config["zero_optimization"] = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    if (tag / "zero").is_dir():
        config["checkpoint"] = {"load_universal": True}
    engine = maker.start_engine(spec, model, config)
    fresh = settings(engine)
    first = "zero_pp_rank_0_mp_rank_00" if spec.stage == 3 else "mp_rank_00"
    if not (tag / f"{first}_model_states.pt").exists():  # DeepSpeed's own error has no message
        raise FileNotFoundError(f"stage {spec.stage} needs {first}_model_states.pt")
    path, _ = engine.load_checkpoint(str(tag.parent), tag=tag.name, load_module_strict=not spec.exclude_frozen)
    if path is None:
        raise FileNotFoundError("DeepSpeed found no checkpoint there")

    truth = load_file(case / "weights.safetensors")
    if dist.get_rank():  # buffers may differ from rank to rank
        for name, _ in model.named_buffers():
            truth.pop(name, None)
    notes = []
    frozen = [k for k, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]
    if frozen and "checkpoint" in config:
        truth = {name: value for name, value in truth.items() if name not in frozen}
        notes.append(f"a universal load skips frozen weights, so {len(frozen)} are unchecked")
    weights, moments, working = maker.live_state(engine)
    best = {name: value.to(weights[name].dtype) for name, value in truth.items()}
    problems = differences("weights", weights, best)
    rounded = {name: value.to(working[name].dtype) for name, value in truth.items()}
    problems += differences("working weights", working, rounded)
    problems += differences("moments", moments, load_file(case / "optimizer.safetensors"))
    with safe_open(case / "optimizer.safetensors", "pt") as file:
        step = int(file.metadata()["adam_step"])
    if adam_steps(engine) != {step}:
        problems.append(f"Adam's step is {sorted(adam_steps(engine))}, not {step}")
    if engine.global_steps != spec.steps:
        problems.append(f"global_steps is {engine.global_steps}, not {spec.steps}")
    for index, (before, after) in enumerate(zip(fresh, settings(engine), strict=True)):
        for key in before:
            if before[key] != after[key] and not (spec.trainer and key == "lr"):
                # ZeRO-3's universal loader gives every group the settings of the first, whatever
                # the checkpoint says; no writer can help that.
                unavoidable = spec.stage == 3 and "checkpoint" in config and index > 0
                text = f"{key} of group {index} became {after[key]}, was {before[key]}"
                (notes if unavoidable else problems).append(text)

    if not problems:
        for group, before in zip(adam_of(engine).param_groups, fresh, strict=True):
            group["lr"] = before["lr"]  # a finished schedule leaves it at 0
        torch.manual_seed(dist.get_rank())
        loss = maker.train_step(engine, spec)
        stepped, _, _ = maker.live_state(engine)
        trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        if not math.isfinite(loss) or not all(stepped[k].isfinite().all() for k in trainable):
            problems.append("the next step is not finite")
        if all(maker.same_bits(stepped[name], weights[name]) for name in trainable):
            problems.append("the next step changed no weight")
        counters = [state.get("step") for state in adam_of(engine).state.values()]
        if len(counters) > 1 and torch.is_tensor(counters[0]) and counters[0] is counters[1]:
            notes.append(f"sub groups share one Adam step tensor, now at {int(counters[0])}")
        elif (adam_steps(engine), engine.global_steps) != ({step + 1}, spec.steps + 1):
            problems.append("the next step did not advance the step counts")
    per_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(per_rank, problems)
    if dist.get_rank() == 0:
        problems = next((found for found in per_rank if found), [])
        counts = f"{len(truth)} weights and {len(moments)} moments"
        report.write_text(json.dumps({"problems": problems, "notes": notes, "counts": counts}))


def resume(case: Path, folder: Path, timeout: float = 300, **changes: Any) -> tuple[int, str]:
    """Return (exit status, verdict). `changes` are dp, stage or dtype; None keeps the case's."""
    saved = maker.Spec(**json.loads((case / "case.json").read_text())["config"]["spec"])
    spec = dataclasses.replace(saved, **{k: v for k, v in changes.items() if v is not None})
    tag = find_tag(folder.resolve())
    kind = "universal" if (tag / "zero").is_dir() else "native"
    what = f"deepspeed {maker.RELEASE}, {kind}, stage {spec.stage}, dp {spec.dp}"
    maker.prepare(spec)
    model = maker.build_model(spec, spec.seed + 1)
    with tempfile.TemporaryDirectory() as name:
        report = Path(name, "report.json")
        try:
            maker.run_ranks(lambda: check_rank(spec, model, case, tag, report), spec.dp, timeout)
        except RuntimeError as error:
            return 2, f"FAILED ({what}): {' '.join(str(error).split())[:300]}"
        result = json.loads(report.read_text())
    if result["problems"]:
        return 1, f"MISMATCH ({what}): {'; '.join(result['problems'])}"
    notes = "".join(f"; note: {note}" for note in result["notes"])
    return 0, f"MATCH ({what}): {result['counts']} bit for bit, one more step taken{notes}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dp", type=int, help="default: the case's")
    parser.add_argument("--stage", type=int, choices=range(4), help="default: the case's")
    parser.add_argument("--dtype", choices=maker.DTYPES, help="default: the case's")
    parser.add_argument("--timeout", type=float, default=300, help="seconds the ranks may take")
    status, verdict = resume(**vars(parser.parse_args()))
    sys.stderr.flush()
    print(verdict)
    return status


if __name__ == "__main__":
    sys.exit(main())
