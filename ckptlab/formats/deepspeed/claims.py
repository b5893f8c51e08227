"""Which folders are DeepSpeed's, and which are ModelScope's, whose trainer saves through it."""

from __future__ import annotations

import re

from ckptlab.formats.common.index_builder import Format, reader_in
from ckptlab.formats.deepspeed import names
from ckptlab.storage.folders import Folder

PARAMETERS, OPTIMIZER, MASTER_FILE = "zero", "optimizer_state.pt", "fp32.pt"  # of a universal checkpoint
CONFIGURATION, OUTPUT = "configuration.json", "output"  # in ModelScope's work folder
TRAINER_STATE = re.compile(r"(?P<tag>.+?)(?:_mp_rank_(?P<tensor>[0-9]+))?_trainer_state\.pth")
FLAT_MODEL_STATES = re.compile(r"(?!zero_pp|layer_|expert_)(?P<tag>.+)_mp_rank_(?P<tensor>[0-9]{1,4})_model_states\.pt")


def _is_deepspeed(folder: Folder) -> bool:
    return any(map(names.ANY.fullmatch, folder.files))


def _is_universal(folder: Folder) -> bool:
    zero = folder.folders.get(PARAMETERS)
    return zero is not None and (OPTIMIZER in zero.files or any(MASTER_FILE in f.files for f in zero.folders.values()))


def _is_modelscope(folder: Folder) -> bool:
    if folder.matching(FLAT_MODEL_STATES) and folder.matching(TRAINER_STATE):
        return True
    return _is_deepspeed(folder) and (
        CONFIGURATION in folder.siblings or any(map(TRAINER_STATE.fullmatch, folder.siblings))
    )


DEEPSPEED = Format(
    "DeepSpeed's `latest` or *_model_states.pt",
    _is_deepspeed,
    reader_in("ckptlab.formats.deepspeed.reader"),
    member=names.ANY,
    pointers=names.POINTERS,
    order=30,
)
UNIVERSAL = Format(
    "DeepSpeed's universal zero/ folder",
    _is_universal,
    reader_in("ckptlab.formats.deepspeed.universal"),
    member=names.ANY,
    pointers=names.POINTERS,
    order=10,
)
MODELSCOPE = Format(
    "ModelScope's work folder",
    _is_modelscope,
    reader_in("ckptlab.formats.modelscope"),
    member=names.ANY,
    pointers=names.POINTERS,
    order=20,
)
