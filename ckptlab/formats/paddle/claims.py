"""What Paddle calls its files, and which folders hold one of its checkpoints."""

from __future__ import annotations

import re

from ckptlab.formats.common.index_builder import Format, reader_in
from ckptlab.formats.paddle.names import state_name
from ckptlab.storage.containers.paddle_sniffing import is_paddle_save, is_pickle, is_variables
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

METADATA = re.compile(r"([0-9]{1,9})\.metadata")
DISTCP_FILE = re.compile(r"[0-9]{1,6}_[0-9]{1,9}\.distcp")
TAGS = r"(?:tp|pp|shard|moe)[0-9]{2,6}(?:_[a-z]+[0-9]{2,6})*"
FLEET_FILE = re.compile(rf"model_state\.({TAGS})\.pdparams|optimizer\.({TAGS})\.pdopt")
RANK_FOLDER = re.compile(r"(?:rank|shard|gpu|worker)[_-]?([0-9]{1,5})")
WEIGHTS, OPTIMIZER = "model.pdmodel", "model.pdopt"
OPTIMIZER_SUFFIX = ".pdopt"
SNIFFED_FILES = 16  # every folder is asked whether it is ours, so the answer must be cheap
NOT_VARIABLES = (".json", ".safetensors", ".bin", ".pt", ".pth", ".txt", ".md", ".py", ".log", ".pdmodel")
COMBINED = ".pdiparams"
USUAL_NAME = re.compile(r".+\.[wb]_[0-9]+")
SCHEDULER_FILE = "scheduler.pdparams"


def _is_metadata(file: File) -> bool:
    return is_pickle(file) and bool(re.search(rb"paddle\.distributed\.[\w.]*metadata", file.head(128)))


def _is_distcp(folder: Folder) -> bool:
    return bool(folder.matching(DISTCP_FILE)) or any(_is_metadata(file) for _, file in folder.matching(METADATA))


def rank_folders(folder: Folder) -> dict[int, Folder]:
    return {int(match[1]): child for name, child in folder.folders.items() if (match := RANK_FOLDER.fullmatch(name))}


def _is_group_sharded(folder: Folder) -> bool:
    files = (child.files.get(WEIGHTS) for child in rank_folders(folder).values())
    return any(file and is_pickle(file) for file in files)


def saved_pairs(folder: Folder) -> list[tuple[File, File]]:
    """Each file of weights that has an optimizer's file. A `.pdmodel` may be a pickle or a program."""
    pairs = []
    for name in (name for name in folder.files if name.endswith(OPTIMIZER_SUFFIX)):
        stem = name.removesuffix(OPTIMIZER_SUFFIX)
        weights = folder.files.get(f"{stem}.pdparams")
        if not weights and stem == "optimizer":  # PaddleNLP's pair
            weights = folder.files.get("model_state.pdparams")
        if not weights and (model := folder.files.get(f"{stem}.pdmodel")) and is_pickle(model):
            weights = model
        if weights:
            pairs.append((weights, folder.files[name]))
    return pairs


def _is_saved(folder: Folder) -> bool:
    """A folder with more models than one is for the user to choose from."""
    models = [name for name in folder.files if name.endswith(".pdparams") and name != SCHEDULER_FILE]
    return len(models) <= 1 and len(saved_pairs(folder)) == 1


def is_named_as_variables(name: str) -> bool:
    return name.endswith(COMBINED) or bool(USUAL_NAME.fullmatch(name) or state_name(name))


def _is_static(folder: Folder) -> bool:
    names = sorted(
        (name for name in folder.files if not name.endswith(NOT_VARIABLES)), key=is_named_as_variables, reverse=True
    )
    return any(is_variables(folder.files[name]) for name in names[:SNIFFED_FILES])


DISTCP = Format(
    "Paddle's 0.metadata with 0_0.distcp",
    _is_distcp,
    reader_in("ckptlab.formats.paddle.distcp"),
    member=DISTCP_FILE,
    claims_file=_is_metadata,
    order=100,
)
FLEET = Format(
    "fleet's model_state.tp00_pp00.pdparams and optimizer.shard00.pdopt",
    lambda folder: bool(folder.matching(FLEET_FILE)),
    reader_in("ckptlab.formats.paddle.fleet"),
    member=FLEET_FILE,
    order=110,
)
GROUP_SHARDED = Format(
    "Paddle's group-sharded rank_0/model.pdmodel",
    _is_group_sharded,
    reader_in("ckptlab.formats.paddle.group_sharded"),
    order=120,
)
SAVED = Format(
    "Paddle's .pdparams with its .pdopt",
    _is_saved,
    reader_in("ckptlab.formats.paddle.saved"),
    claims_file=is_paddle_save,
    order=130,
)
STATIC = Format(
    "Paddle's saved variables or .pdiparams",
    _is_static,
    reader_in("ckptlab.formats.paddle.static"),
    claims_file=is_variables,
    order=140,
)
