"""The programs of a static Paddle job, a file for each rank. They are no checkpoint, so `detect` passes them by."""

from __future__ import annotations

import re

from ckptlab.core.topology import MAX_RANKS
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.storage.containers import paddle_dump, paddle_program
from ckptlab.storage.containers.paddle_program import Program
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

BINARY = re.compile(r"(?!start).*?([0-9]+)\.pdmodel")
DUMP = re.compile(r"main_sharding_([0-9]+)(?:\.txt)?")


def program_files(folder: Folder, only: File | None) -> dict[int, File]:
    """Return each rank's program file. A `.pdmodel` is taken before the text dump of the same rank."""
    files: dict[int, File] = {}
    for pattern in (DUMP, BINARY):
        found: dict[int, File] = {}
        for match, file in folder.matching(pattern):
            if only is None or file.name == only.name:
                if int(match[1]) >= MAX_RANKS or int(match[1]) in found:
                    raise CkptlabError(f"{file} does not name a rank of its own. Keep one job's programs in a folder.")
                found[int(match[1])] = file
        files |= found
    if not files:
        advice = "Give a folder of files that are named main_sharding_<rank> or rank_<rank>.pdmodel."
        raise CkptlabError(f"{only or folder} holds no rank's program. {advice}", only or folder)
    return dict(sorted(files.items()))


def read_program(file: File) -> Program:
    program = (paddle_dump if DUMP.fullmatch(file.name) else paddle_program).load(file)
    if not program.blocks[0].ops:
        raise UnsupportedError(f"{file} has no ops that ckptlab reads. Save the program with FLAGS_enable_pir_api=0.")
    return program
