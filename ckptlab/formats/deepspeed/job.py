"""The job that saved a tag: its degrees, its settings, and each model-parallel rank's engine state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptlab.basics.settings import first_whole
from ckptlab.core.regions import Shape
from ckptlab.core.topology import MAX_RANKS, Grid
from ckptlab.errors import DamagedError, UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.deepspeed import names
from ckptlab.storage.containers import sniffing
from ckptlab.storage.containers.plain import plain
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File

# The keys of a model-states file that hold or describe tensors, and so are no metadata.
TENSOR_KEYS = ("module", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "buffer_names")
DEFAULT_SUB_GROUP_SIZE = 10**9


@dataclass
class ModelParallelRank:
    """What the data ranks of one tensor rank of one stage saved. A state that could not be read is empty."""

    tp_rank: int
    stage: int
    engine: Mapping[str, Any]
    optimizers: list[Mapping[str, Any]] = field(default_factory=list)  # by data rank; none without ZeRO files
    other_engines: dict[int, Mapping[str, Any]] = field(default_factory=dict)  # stage 3: by data rank, from 1
    expert_optimizers: dict[int, Any] = field(default_factory=dict)  # without ZeRO: by expert rank

    @property
    def param_shapes(self) -> list[dict[str, Shape]]:
        saved = self.engine.get("param_shapes") or []
        groups = [saved] if isinstance(saved, Mapping) else saved
        return [{name: tuple(shape) for name, shape in group.items()} for group in groups]

    @property
    def frozen_shapes(self) -> dict[str, Shape]:
        return {name: tuple(shape) for name, shape in (self.engine.get("frozen_param_shapes") or {}).items()}

    @property
    def buffer_names(self) -> list[str]:
        return list(self.engine.get("buffer_names") or ())

    @property
    def parameter_names(self) -> list[str]:
        """Every name that the engine lists, as it spells it."""
        slices = [group for saved in self.optimizers for group in saved.get("param_slice_mappings") or ()]
        trained = [name for group in self.param_shapes or slices for name in group]
        return [*trained, *self.frozen_shapes, *self.buffer_names]


@dataclass
class DeepSpeedJob:
    grid: Grid
    parts: list[ModelParallelRank]  # by model-parallel rank
    metadata: dict[str, Any]
    partitions_weights: bool  # stage 3
    optimizer_files: dict[File, Mapping[str, Any]] = field(default_factory=dict)  # all that each ZeRO file holds

    @property
    def config(self) -> Mapping[str, Any]:
        return fields(self.metadata.get("ds_config"))

    def rank(self, part: ModelParallelRank, data_rank: int = 0) -> int:
        return self.grid.rank(part.tp_rank, part.stage, data_rank)

    def stages(self) -> list[list[ModelParallelRank]]:
        return [self.parts[first : first + self.grid.tp] for first in range(0, len(self.parts), self.grid.tp)]


def zero_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return fields(config.get("zero_optimization"))


def sub_group_size(config: Mapping[str, Any]) -> float:
    """Return the elements per rank at which stage 3 starts another flat buffer. DeepSpeed accepts them as text too."""
    try:
        return float(zero_section(config).get("sub_group_size", DEFAULT_SUB_GROUP_SIZE))
    except (TypeError, ValueError, OverflowError):
        return math.inf


def read_job(builder: IndexBuilder, *, complete: bool = True, least_tp: int = 1) -> DeepSpeedJob:
    """Read the model-states files.

    `complete` says that every rank's must be there. `least_tp` serves if they record no degree.
    """
    found = builder.folder.matching(names.MODEL_STATES)
    partitioned = (any if complete else all)(match["data"] for match, _ in found)  # a universal folder may have both
    files = {(int(m["model"]), int(m["data"] or 0)): file for m, file in found if bool(m["data"]) == partitioned}
    if not files:
        builder.missing(names.model_states(0), 0)
    engines = {model: _load_engine(builder, file) for (model, data), file in sorted(files.items()) if not data}
    first = next(
        filter(None, itertools.chain(engines.values(), (_load_engine(builder, f) for f in files.values()))), {}
    )
    if not first:
        raise DamagedError(f"{builder} has no readable model states. Restore them, or use an earlier save.")
    metadata = plain({key: value for key, value in first.items() if key not in TENSOR_KEYS and value is not None})
    grid = _grid(builder, metadata, engines, max(least_tp, *(model + 1 for model, _ in files)))
    parts = [ModelParallelRank(m % grid.tp, m // grid.tp, engines.get(m, {})) for m in range(grid.tp * grid.pp)]
    job = DeepSpeedJob(grid, parts, metadata, partitioned)
    for model, part in enumerate(parts):
        for data in range(grid.dp if partitioned else 1):
            if file := files.pop((model, data), None):
                _take_engine(builder, job, part, data, file)
            elif complete or (part.frozen_shapes and partitioned):
                builder.missing(names.model_states(model, data if partitioned else None), job.rank(part, data))
    _note_strays(builder, job, list(files.values()))
    return job


def _load_engine(builder: IndexBuilder, file: File) -> Mapping[str, Any]:
    saved = fields(builder.load(file, "metadata"))
    return saved if not saved or "module" in saved else {"module": saved}  # a released model may be a bare state dict


def _take_engine(builder: IndexBuilder, job: DeepSpeedJob, part: ModelParallelRank, data_rank: int, file: File) -> None:
    rank, holds_tensors = job.rank(part, data_rank), bool(part.frozen_shapes or part.buffer_names)
    if data_rank and holds_tensors:
        part.other_engines[data_rank] = fields(builder.load(file, "weights", rank))
    elif data_rank:  # it only repeats the first rank's, and a thousand of them take seconds to unpickle
        builder.load(file, "metadata", rank, sniffing.require_whole)
    else:
        weights = holds_tensors if job.partitions_weights else part.engine.get("module")
        roles = ["weights"] * bool(weights) + ["optimizer"] * bool(part.engine.get("optimizer"))
        builder.note(file, " and ".join(roles) or "metadata", rank)
    engine = part.other_engines.get(data_rank, {}) if data_rank else part.engine
    step, expected = engine.get("global_steps"), job.metadata.get("global_steps")
    if step is not None and step != expected:
        message = f"{file} was saved at step {step}, and other files at step {expected}. Keep the files of one save."
        builder.fault("foreign-file", message, file, rank)


def _grid(
    builder: IndexBuilder, metadata: Mapping[str, Any], engines: Mapping[int, Mapping[str, Any]], seen: int
) -> Grid:
    mp = first_whole([metadata], ["mp_world_size"], 1) or seen
    dp = first_whole([metadata], ["dp_world_size"], 1) or builder.hints.dp or 1
    if mp * dp > MAX_RANKS:
        raise UnsupportedError(f"{builder} claims {mp * dp:,} ranks; at most {MAX_RANKS:,} are read.")
    settings = [metadata.get("checkpoint_parallel_dimensions"), metadata.get("args")]
    tp = first_whole(settings, ["tp_degree", "tensor_model_parallel_size", "model_parallel_size"], 1)
    if any(engine.get("module") is not None for engine in engines.values()):
        tp = mp = max(mp, tp or 1)  # only a pipeline has no module
    elif tp is None:
        # Ranks of one stage train the same names; that holds even if a tensor rank's layer files are all lost.
        trained = [list(map(list, engines.get(m, {}).get("param_shapes") or ())) for m in range(mp)]
        in_names = [int(match["tensor"] or 0) + 1 for match, _ in builder.folder.matching(names.LAYER)]
        tp = max([*in_names, trained.count(trained[0]) if trained[0] else 1])
    if mp % tp:
        raise DamagedError(f"{builder} has {mp} model-parallel ranks, which tp={tp} does not divide. Is it one save?")
    return Grid(tp, mp // tp, dp)


def read_optimizers(builder: IndexBuilder, job: DeepSpeedJob) -> None:
    """Fill each part's `optimizers` from the ZeRO files, if there are any."""
    found = builder.folder.matching(names.OPTIMIZER_STATES)
    if not found:
        return
    if len(prefixes := {match["prefix"] for match, _ in found}) > 1:
        raise DamagedError(f"{builder} holds optimizer files of runs in two precisions. Keep those of one save.")
    files, prefix = {(int(m["model"]), int(m["data"])): file for m, file in found}, prefixes.pop()
    wanted: list[tuple[ModelParallelRank, int, File]] = []
    for model, part in enumerate(job.parts):
        part.optimizers = [{}] * job.grid.dp
        for data in range(job.grid.dp):
            if file := files.pop((model, data), None):
                wanted.append((part, data, file))
            else:
                builder.missing(names.optimizer_states(prefix, model, data), job.rank(part, data))
    loaded = builder.load_all([(file, job.rank(part, data)) for part, data, file in wanted], "optimizer")
    for (part, data, file), saved in zip(wanted, loaded, strict=True):
        job.optimizer_files[file] = fields(saved)
        part.optimizers[data] = fields(fields(saved).get("optimizer_state_dict"))
        if saved is not None and not part.optimizers[data]:
            message = f"{file} holds no optimizer state. Restore it from a copy."
            builder.fault("foreign-file", message, file, job.rank(part, data))
    _note_strays(builder, job, list(files.values()))


def _note_strays(builder: IndexBuilder, job: DeepSpeedJob, files: list[File]) -> None:
    for file in files:
        message = f"{file} belongs to none of the job's {job.grid.world} ranks. Move away what an earlier save left."
        builder.fault("stray-file", message, file)
