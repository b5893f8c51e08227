"""What PyTorch's distributed checkpoints call their files, and which folders hold one."""

from __future__ import annotations

import re

from ckptlab.formats.common.index_builder import Format, reader_in
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")  # of a save without collectives
DATA = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")
MEMBER = re.compile(rf"\.metadata|{DATA.pattern}|{RANK_METADATA.pattern}")
MAX_METADATA_BYTES = 2**31  # about ten million chunks
READ_STEP = 2**25  # bytes; few requests to a store, and no second copy of a large file
TRAINER_MODEL, TRAINER_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
SIDE_FILE = re.compile(r"((adapter_|generation_)?config|trainer_state|params)\.json|training_args\.bin|scheduler\.pt")
SHARD = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_([0-9]{1,6})_rank_([0-9]{1,6})\.pt")


def is_dcp(folder: Folder) -> bool:
    return bool(folder.matching(DATA) or folder.matching(RANK_METADATA)) or _is_pickle(folder.files.get(METADATA))


def _is_pickle(file: File | None) -> bool:
    """Other tools use the name `.metadata` too."""
    return file is not None and b"torch.distributed" in file.head(128)


def mentions(file: File, key: str) -> bool:
    """Tell whether a metadata file has this key among its bytes, without parsing it or holding it whole."""
    with file.open() as handle:
        starts = range(0, min(file.size, MAX_METADATA_BYTES), READ_STEP)
        return any(key.encode() in handle.read(at, min(READ_STEP + len(key), file.size - at)) for at in starts)


def _holds_dcp(folder: Folder) -> bool:
    return is_dcp(folder) or (TRAINER_MODEL in folder.folders and is_dcp(folder.folders[TRAINER_MODEL]))


DCP = Format(
    "PyTorch's .metadata and .distcp files",
    _holds_dcp,
    reader_in("ckptlab.formats.dcp.reader"),
    member=MEMBER,
    order=60,
)
SHARDED_SAFETENSORS = Format(
    "PyTorch's shard-*.safetensors",
    lambda folder: bool(folder.matching(SHARD)),
    reader_in("ckptlab.formats.dcp.sharded_safetensors"),
    member=SHARD,
    order=70,
)
DTENSOR = Format(
    "one model_world_size_N_rank_R.pt for each rank",
    lambda folder: any(match[1] == "model" for match, _ in folder.matching(RANK_FILE)),
    reader_in("ckptlab.formats.dtensor"),
    member=RANK_FILE,
    pointers={"latest_checkpointed_iteration.txt": lambda text: f"global_step_{text}"},
    order=80,
)
