"""Which folders are Megatron's."""

from __future__ import annotations

import re

from ckptlab.formats.common.index_builder import Format, reader_in
from ckptlab.formats.dcp.claims import is_dcp, mentions
from ckptlab.formats.megatron import names
from ckptlab.storage.folders import Folder

COMMON_KEY = "common_state/shard_0_1"  # in place of common.pt, from release 0.19


def _is_torch_dist(folder: Folder) -> bool:
    backend = folder.files.get(names.BACKEND_FILE)
    return bool(backend and b"sharded_backend" in backend.head(256)) or (
        is_dcp(folder) and (names.COMMON_FILE in folder.files or _lists_common_state(folder))
    )


def _lists_common_state(folder: Folder) -> bool:
    """Say whether the metadata has Megatron's common state, which later releases keep in place of common.pt.

    Without this sign, a save that lost its metadata.json would pass for plain DCP.
    """
    file = folder.files.get(".metadata")
    return bool(file and folder.name.startswith("iter_") and mentions(file, COMMON_KEY))


LEGACY = Format(
    f"Megatron's mp_rank_*/{names.MODEL_FILE}",
    lambda folder: any(map(names.RANK_FOLDER.fullmatch, folder.folders)),
    reader_in("ckptlab.formats.megatron.legacy"),
    member=re.compile(r"(model_optim_rng|distrib_optim)\.pt"),
    pointers={names.TRACKER: names.step_folder},
    order=40,
)
TORCH_DIST = Format(
    "Megatron's metadata.json",
    _is_torch_dist,
    reader_in("ckptlab.formats.megatron.torch_dist"),
    member=re.compile(r"common\.pt|metadata\.json|\.metadata|__[0-9]+_[0-9]+\.distcp"),
    pointers={names.TRACKER: names.step_folder},
    order=50,
)
