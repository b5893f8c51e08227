"""Naming the variables of a combined file, which only its program can do."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckptlab.basics.units import plural, some
from ckptlab.errors import DamagedError
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.common.state_dicts import Tensors
from ckptlab.storage.containers import paddle_program
from ckptlab.storage.containers.paddle_program import Program, Variable
from ckptlab.storage.containers.paddle_sniffing import is_program
from ckptlab.storage.files import File
from ckptlab.storage.tensors import StoredTensor

BROADCAST = "@BroadCast"
SPLITTING_OPS = {"c_identity", "c_embedding", "c_concat", "c_split", "mp_allreduce_sum"}


def load_program(builder: IndexBuilder, file: File) -> Program | None:
    program: Program | None = builder.load(file, "metadata", parse=paddle_program.load)
    if program and any(op.type in SPLITTING_OPS for block in program.blocks for op in block.ops):
        builder.assume(
            f"{file} is a tensor-parallel program. Its split weights are read as they were saved: one rank's slices."
        )
    if program and builder.file and any(BROADCAST in name for name in program.blocks[0].variables):
        builder.assume(f"{builder.file} has only the first rank's shard. Open its folder for the whole model.")
    return program


def parameters_of(program: Program) -> set[str]:
    """A sharded program declares its own, and receives the other ranks'."""
    variables = program.blocks[0].variables
    received = {name.partition(BROADCAST)[0].partition(".cast_")[0] for name in variables if BROADCAST in name}
    return received | {name for name, variable in variables.items() if variable.is_parameter and variable.persistable}


def name_variables(builder: IndexBuilder, file: File, tensors: Sequence[StoredTensor]) -> Tensors:
    """By the program of the same stem if there is one, or else by any beside it that fits."""
    stem = file.name.rpartition(".")[0] or file.name
    others = [other for other in builder.folder.files.values() if other != file]
    sources = [other for other in others if other.name.rpartition(".")[0] == stem and is_program(other)]
    sources = sources or list(filter(is_program, others))
    if not sources:
        usual = (f"{stem}.json", f"{stem}.pdmodel")
        for other in (other for other in others if other.name in usual):
            builder.fault("damaged-file", f"{other} is not a Paddle program. Restore it from a copy.", other)
        if not builder.faults:
            paths = " nor ".join(f"{builder.folder}/{name}" for name in usual)
            message = f"{file} has no names, and no program is beside it: neither {paths}. Restore the one it had."
            builder.fault("missing-file", message)
        cause = f"{file} holds {plural(len(tensors), 'variable')} with no names, and no program is beside it"
        raise DamagedError(f"{cause}. Put the .pdmodel or .json that it was saved from in its folder.", file)
    listed = [program.saved_variables() for source in sources if (program := load_program(builder, source))]
    orders = {tuple(variable.name for variable in variables) for variables in listed if _fit(variables, tensors)}
    if len(orders) != 1:
        cause = "fit several programs" if orders else "are not, in number, shape or dtype, those of the program"
        found = f"The {plural(len(tensors), 'variable')} of {file} {cause} ({some([one.name for one in sources])})"
        advice = "Check that it is whole, and keep beside it only the program that it was saved from."
        raise DamagedError(f"{found}. {advice}", file)
    return dict(zip(orders.pop(), tensors, strict=True))


def _fit(variables: Sequence[Variable], tensors: Sequence[StoredTensor]) -> bool:
    return len(variables) == len(tensors) and all(map(_describes, variables, tensors))


def _describes(variable: Variable, tensor: StoredTensor) -> bool:
    sizes = zip(variable.shape, tensor.shape, strict=False)
    same = len(variable.shape) == len(tensor.shape) and all(declared in (-1, size) for declared, size in sizes)
    return variable.dtype in (None, tensor.dtype) and (same or math.prod(variable.shape) == tensor.numel == 1)
