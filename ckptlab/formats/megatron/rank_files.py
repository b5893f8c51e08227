"""The legacy format's files, one for each model-parallel rank, with their tensors under the model's names."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckptlab.basics.progress import slow_loop
from ckptlab.basics.settings import first_whole
from ckptlab.core.topology import Grid, Topology
from ckptlab.errors import NO_PATH, DamagedError, UnsupportedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import EXTRA_STATE, Tensors, tensors_in
from ckptlab.formats.megatron import names
from ckptlab.formats.megatron.job import CHUNK_KEY, MegatronJob, recorded_degrees, saved_state
from ckptlab.models.experts import expert_number
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.folders import natural_key

ROLE = "weights and optimizer"
MAIN_STACKS = ("decoder.layers.", "language_model.encoder.layers.")  # what `num_layers` counts


@dataclass
class MegatronRank:
    """One model-parallel rank."""

    tp_rank: int
    stage: int
    ep_rank: int
    rank: int
    folder: str
    saved: Mapping[str, Any]  # empty if its file is lost
    chunks: list[Tensors] = field(default_factory=list)  # one for each virtual stage
    extra_states: list[dict[str, Any]] = field(default_factory=list)  # likewise

    @property
    def weights(self) -> Tensors:
        return {name: tensor for chunk in self.chunks for name, tensor in chunk.items()}


def read_parts(builder: IndexBuilder) -> tuple[MegatronJob, list[MegatronRank]]:
    """Read the job, and its ranks by stage, then expert rank, then tensor rank."""
    folders = {name: folder for name, folder in builder.folder.folders.items() if names.RANK_FOLDER.fullmatch(name)}
    files = {name: file for name, folder in folders.items() if (file := folder.files.get(names.MODEL_FILE))}
    if not files:
        advice = "Restore those files; a save that is split into model_rng.pt and optim.pt is not read."
        raise UnsupportedError(f"{builder} has mp_rank folders, but no {names.MODEL_FILE} in them. {advice}", builder)
    for file in (file for folder in folders.values() for file in folder.files.values()):
        builder.note(file, "other")
    saved = {name: fields(builder.load(file, ROLE)) for name, file in slow_loop(list(files.items()), "Reading headers")}
    job = _job(builder, saved_state(next(filter(None, saved.values()), {})), list(folders))
    parts = []
    for stage, ep_rank, tp_rank in itertools.product(range(job.grid.pp), range(job.grid.ep), range(job.grid.tp)):
        folder, rank = names.rank_folder(job.grid, tp_rank, stage, ep_rank), job.first_rank(tp_rank, stage, ep_rank)
        parts.append(MegatronRank(tp_rank, stage, ep_rank, rank, folder, saved.pop(folder, {})))
        if folder in files:
            builder.note(files[folder], ROLE, rank)
            _read_chunks(builder, job, parts[-1])
        else:
            builder.missing(f"{folder}/{names.MODEL_FILE}", rank)
    for folder in saved:
        message = f"{files[folder]} has no place in a job of {job.topology}. It may belong to another save."
        builder.fault("foreign-file", message, files[folder])
    _renumber(builder, job, parts)
    return job, parts


def _job(builder: IndexBuilder, metadata: dict[str, Any], folders: Sequence[str]) -> MegatronJob:
    topology = recorded_degrees(fields(metadata.get("args")))
    if topology.tp is None:
        topology = _degrees_of_folders(builder, folders)
    topology = replace(topology, dp=topology.dp or builder.hints.dp)
    grid = Grid.of(topology)
    job = MegatronJob(metadata, topology, replace(grid, dp=max(grid.dp, grid.ep)))
    if job.args.get("num_experts") and job.expert_tp != grid.tp:
        raise UnsupportedError(
            f"{builder} has an expert_tensor_parallel_size that differs from its tensor parallel size, which is not "
            "read in the legacy format. Save it with --ckpt-format torch_dist."
        )
    return job


def _degrees_of_folders(builder: IndexBuilder, folders: Sequence[str]) -> Topology:
    """Find the degrees without `args`. A second number is taken for the stage, and `_read_chunks` checks that."""
    places = [[int(n) for n in folder.split("_")[2:]] for folder in folders]
    tp, pp, ep = (max(place[axis] if axis < len(place) else 0 for place in places) + 1 for axis in range(3))
    builder.assume(f"No args were saved, so the mp_rank folders that are there (tp={tp}, pp={pp}) are taken to be all.")
    return Topology(tp, pp, None, ep)


def _read_chunks(builder: IndexBuilder, job: MegatronJob, part: MegatronRank) -> None:
    file = f"{builder.folder}/{part.folder}/{names.MODEL_FILE}"
    keys = sorted((key for key in part.saved if CHUNK_KEY.fullmatch(str(key))), key=natural_key)
    if part.saved and not keys:
        builder.fault("damaged-file", f"{file} holds no model. Restore it from a copy.", file, part.rank)
    elif part.saved and part.saved.get("iteration") != job.metadata.get("iteration"):
        steps = f"iteration {part.saved.get('iteration')}, and the first rank's of {job.metadata.get('iteration')}"
        builder.fault("foreign-file", f"{file} is of {steps}. Restore the files of one save.", file, part.rank)
    else:
        part.chunks = [tensors_in(part.saved[key], file) for key in keys]
        models = (fields(part.saved[key]) for key in keys)
        part.extra_states = [{k: v for k, v in one.items() if str(k).endswith(EXTRA_STATE)} for one in models]
    if not job.args and job.grid.ep == 1 < job.grid.pp and any(expert_number(n) == 0 for n in part.weights):
        cause = f"{file} has experts and no args, so its folder's second number may be a stage or an expert rank"
        raise UnsupportedError(f"{cause}. Save it with args, or with --ckpt-format torch_dist.", file)


def _renumber(builder: IndexBuilder, job: MegatronJob, parts: Sequence[MegatronRank]) -> None:
    """Give layers and experts the model's numbers.

    Layers run through every stage's first chunk, then every stage's second. To count them covers uneven stages.
    """
    virtual = range(max(len(part.chunks) for part in parts))
    counts = {place: Counter[str]() for place in itertools.product(virtual, range(job.grid.pp))}
    for part in parts:
        for index, chunk in enumerate(part.chunks):
            counts[index, part.stage] |= Counter(names.layer_counts(chunk))
    lost = set(range(job.grid.pp)) - {part.stage for part in parts if part.chunks}
    _account_for_layers(builder, job, counts, lost)
    firsts = dict(zip(counts, itertools.accumulate(counts.values(), initial=Counter[str]()), strict=False))
    for part in parts:
        experts = [number for name in part.weights if (number := expert_number(name)) is not None]
        first_expert = part.ep_rank * (max(experts, default=0) + 1)
        part.chunks, part.extra_states = (
            [
                {names.renumbered(name, firsts[index, part.stage], first_expert): one for name, one in chunk.items()}
                for index, chunk in enumerate(chunks)
            ]
            for chunks in (part.chunks, part.extra_states)
        )


def _account_for_layers(
    builder: IndexBuilder, job: MegatronJob, counts: dict[tuple[int, int], Counter[str]], lost: set[int]
) -> None:
    """Check the count against `args`, and give the layers that are left over to the stages that are lost."""
    total, expected = sum(counts.values(), Counter[str]()), first_whole([job.args], ["num_layers"])
    stack = next((stack for stack in MAIN_STACKS if total.keys() - {names.PREDICTION_STACK} == {stack}), None)
    unknown = [place for place in counts if place[1] in lost]
    if stack and expected and unknown:
        share = (expected - total[stack]) // len(unknown)
        if len(unknown) == 1 or all(counts[place][stack] == share for place in counts if place[1] not in lost):
            counts |= {place: Counter({stack: share}) for place in unknown}
            return
    if unknown:
        raise DamagedError("a stage is lost, so the layers after it cannot be numbered.", NO_PATH)
    if stack and expected and total[stack] != expected:
        message = f"{builder} holds {total[stack]} layers, and its args say {expected}. Are the files of one save?"
        builder.fault("foreign-file", message)
