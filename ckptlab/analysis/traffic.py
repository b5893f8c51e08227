"""What each rank sends in one optimizer step under DeepSpeed's ZeRO: its real collectives, not the paper's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from ckptlab.formats.snapshot import Snapshot
from ckptlab.layout.placement import Scheme
from ckptlab.layout.zero import flat_length
from ckptlab.storage.dtypes import SHORT_NAMES, itemsize

COLUMNS = ["rank", "axis", "op", "what", "calls", "payload_bytes", "wire_bytes"]
NUMBERS = dict.fromkeys(("rank", "calls", "payload_bytes", "wire_bytes"), "int64")
RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "reduce": 1}
FIRST_WITH_BUCKET_ALL_REDUCE = (0, 12, 4)
UNMODELLED_SETTINGS = ("zero_quantized_weights", "zero_quantized_gradients", "zero_hpz_partition_size")


class Collective(NamedTuple):
    op: str
    what: str
    calls: int
    payload_bytes: int


@dataclass(frozen=True)
class Settings:
    """The saved settings that decide the traffic, with DeepSpeed's defaults."""

    accumulation: int
    weight_size: int  # bytes per element
    gradient_size: int
    reduces_to_owner: bool
    bucket: int  # elements, like the rest
    persistence: int
    reuse_distance: int
    prefetch: int

    @classmethod
    def of(cls, snapshot: Snapshot, accumulation: int | None) -> Settings:
        training = snapshot.training
        zero, dtype = _zero_section(training.config), training.dtype or "float32"

        def number(key: str, default: float) -> int:
            value = zero.get(f"stage3_{key}", zero.get(key))
            return int(min(value, 2**62) if isinstance(value, int | float) else default)

        release = tuple(map(int, re.findall("[0-9]+", str(training.version))[:3])) or FIRST_WITH_BUCKET_ALL_REDUCE
        all_reduces = zero.get("use_multi_rank_bucket_allreduce", release >= FIRST_WITH_BUCKET_ALL_REDUCE)
        return cls(
            accumulation=accumulation or _saved_accumulation(training.config, snapshot.topology.dp or 1),
            weight_size=itemsize(dtype),
            gradient_size=itemsize(SHORT_NAMES.get(str(training.config.get("communication_data_type")), dtype)),
            reduces_to_owner=not all_reduces and zero.get("reduce_scatter", True),
            bucket=max(number("reduce_bucket_size", 5e8), 1),
            persistence=number("param_persistence_threshold", 1e5),
            reuse_distance=number("max_reuse_distance", 1e9),
            prefetch=number("prefetch_bucket_size", 5e7),
        )


def _zero_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    section = config.get("zero_optimization")
    return section if isinstance(section, Mapping) else {}


def _saved_accumulation(config: Mapping[str, Any], dp: int) -> int:
    """DeepSpeed works it out from the two batch sizes when it is not given."""
    keys = ("gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu")
    steps, batch, micro = (value if isinstance(value := config.get(key), int) else None for key in keys)
    return max(steps or (batch // (micro * dp) if batch and micro else 1), 1)


def traffic(snapshot: Snapshot, scheme: Scheme, accumulation: int | None) -> pd.DataFrame:
    """`attrs["notes"]` says what is left out."""
    rows, dp = [], scheme.grid.dp
    if snapshot.training.framework == "deepspeed" and scheme.zero_stage is not None and dp > 1:
        settings = Settings.of(snapshot, accumulation)
        for tp_rank, stage in scheme.parts():
            groups = scheme.local_groups(tp_rank, stage)
            if scheme.zero_stage == 3:
                calls = list(_stage3(settings, dp, groups, _uses(snapshot, scheme, tp_rank)))
            else:
                calls = list(_up_to_stage2(settings, scheme, groups, snapshot.training.always_partitioned))
            rows += [
                (rank, "dp", *call, round(call.payload_bytes * RING_PASSES[call.op] * (dp - 1) / dp))
                for rank in scheme.grid.data_group(tp_rank, stage).tolist()
                for call in calls
                if call.payload_bytes
            ]
    frame = pd.DataFrame(rows, columns=COLUMNS).astype(NUMBERS).sort_values("rank", kind="stable", ignore_index=True)
    frame.attrs["notes"] = list(_unmodelled(snapshot, scheme))
    return frame


def _unmodelled(snapshot: Snapshot, scheme: Scheme) -> Iterator[str]:
    if snapshot.training.framework != "deepspeed" or scheme.zero_stage is None or snapshot.topology.dp is None:
        yield f"Traffic is modelled only for DeepSpeed runs that saved their settings, not for {snapshot.format} files."
        return
    for axis, kind in (("tp", "Tensor"), ("pp", "Pipeline"), ("ep", "Expert")):
        if (degree := getattr(scheme.grid, axis)) > 1:
            yield f"{kind}-parallel traffic ({axis}={degree}) is not modelled: only the data axis is shown."
    zero = _zero_section(snapshot.training.config)
    if used := [key for key in UNMODELLED_SETTINGS if zero.get(key) and (zero[key] is True or zero[key] != 1)]:
        yield f"ZeRO++ ({', '.join(used)}) is not modelled: these are the figures without it."


def _up_to_stage2(
    settings: Settings, scheme: Scheme, groups: Sequence[Mapping[str, int]], bf16_optimizer: bool
) -> Iterator[Collective]:
    """Stages 1 and 2 never call reduce_scatter, whatever the setting of that name says."""
    dp, totals = scheme.grid.dp, [sum(group.values()) for group in groups]
    padded = sum(flat_length(total, dp) * dp for total in totals)
    elements = padded if bf16_optimizer else sum(totals)
    times = settings.accumulation if scheme.zero_stage == 2 else 1
    to_owner = settings.reduces_to_owner and scheme.partition != "none" and not bf16_optimizer
    calls = max(-(-elements // settings.bucket), dp if to_owner else 1)
    op = "reduce" if to_owner else "all_reduce"
    yield Collective(op, "gradients", calls * times, elements * settings.gradient_size * times)
    if scheme.partition != "none":
        yield Collective("all_gather", "weights", sum(map(bool, totals)), padded * settings.weight_size)


def _uses(snapshot: Snapshot, scheme: Scheme, tp_rank: int) -> list[tuple[str, int]]:
    """The parameters that a forward pass uses, in order, with their elements. A tied one is used twice."""
    table, layers = snapshot.table, snapshot.layers
    position = {label: at for at, label in enumerate(layers.labels)}
    owners = (table.ties.get(name, name) for name in sorted(table.select(), key=lambda n: position[layers.of[n]]))
    return [(name, scheme.shards[name][tp_rank].numel) for name in owners if name not in scheme.buffers]


def _stage3(
    settings: Settings, dp: int, groups: Sequence[Mapping[str, int]], uses: Sequence[tuple[str, int]]
) -> Iterator[Collective]:
    def padded(numels: Sequence[int]) -> int:
        return sum(-(-numel // dp) * dp for numel in numels)

    # A parameter stays whole if its next use is within the reuse distance.
    gathered: dict[str, list[int]] = {"forward": [], "backward": []}
    passed, released_at = 0, dict[str, int]()
    for phase, order in (("forward", uses), ("backward", uses[::-1])):
        for name, numel in order:
            kept = name in released_at and passed - released_at[name] < settings.reuse_distance
            if numel > settings.persistence and not kept:
                gathered[phase].append(numel)
            passed = released_at[name] = passed + numel
    times = settings.accumulation
    for phase, numels in gathered.items():
        calls = min(len(numels), -(-sum(numels) // max(settings.prefetch, 1)))
        yield Collective(
            "all_gather", f"weights, {phase}", calls * times, padded(numels) * settings.weight_size * times
        )
    persistent = [numel for numel in dict(uses).values() if numel <= settings.persistence]
    yield Collective("all_gather", "weights, persistent", len(persistent), padded(persistent) * settings.weight_size)
    trained = padded([numel for group in groups for numel in group.values()])
    calls = -(-trained // settings.bucket)
    yield Collective("reduce_scatter", "gradients", calls * times, trained * settings.gradient_size * times)
