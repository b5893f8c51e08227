"""Paddle's static programs: the ProgramDesc protobuf in full, and the parameters of 3.x's JSON."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptlab.errors import UnsupportedError
from ckptlab.storage.containers.paddle_sniffing import HEAD_BYTES, JSON_START
from ckptlab.storage.containers.protobuf import Message
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.dtypes import DTYPES
from ckptlab.storage.files import File

MAX_PROGRAM_BYTES = 2**31  # protobuf's own limit
DTYPE_OF_CODE = {dtype.paddle: name for name, dtype in DTYPES.items() if dtype.paddle is not None}
JSON_DTYPE_WORDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint", "c": "complex"}  # as in `0.t_f32`
DENSE = "dense"
KINDS = {7: DENSE, 8: "selected_rows", 9: "feed", 10: "fetch", 11: "scopes", 13: "array", 15: "reader", 17: "raw"}


@dataclass(frozen=True)
class Variable:
    name: str
    kind: str  # one of `KINDS`, or "other"
    dtype: str | None  # None if it is no tensor, or of a type that we don't know
    shape: tuple[int, ...]  # -1 where it is known only at run time
    persistable: bool
    is_parameter: bool


@dataclass(frozen=True)
class Op:
    type: str
    inputs: Mapping[str, tuple[str, ...]]  # each slot's variables
    outputs: Mapping[str, tuple[str, ...]]
    attrs: Mapping[str, Any]  # a block is given by its index


@dataclass(frozen=True)
class ProgramBlock:
    index: int
    parent: int  # -1 for the first block
    variables: Mapping[str, Variable]
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class Program:
    blocks: tuple[ProgramBlock, ...]
    version: int = 0

    def variable(self, name: str, block: int = 0) -> Variable | None:
        """What `name` means in a block: its own variable, or the nearest parent's."""
        for _ in self.blocks:  # bounded, as damaged parents may form a loop
            if not 0 <= block < len(self.blocks):
                break
            if name in self.blocks[block].variables:
                return self.blocks[block].variables[name]
            block = self.blocks[block].parent
        return None

    def saved_variables(self) -> list[Variable]:
        """What a save writes, in the order of a combined file."""
        every = (variable for block in self.blocks for variable in block.variables.values())
        saved = {variable.name: variable for variable in every if variable.persistable and variable.kind == DENSE}
        return [saved[name] for name in sorted(saved)]


def load(file: File) -> Program:
    """A JSON program gives one block with its parameters, and no ops."""
    if file.size > MAX_PROGRAM_BYTES:
        raise UnsupportedError(f"{file} is too large to be a Paddle program. Restore it from a copy.", file)
    with parsing(file, "a whole Paddle program"):
        if JSON_START.match(file.head(HEAD_BYTES)):
            return _from_json(file.json())
        program = Message(file.head(file.size))
        if 1 not in program:
            raise ValueError("it has no block")
        return Program(tuple(map(_block, program.messages(1))), program.message(4).integer(1))


def _block(block: Message) -> ProgramBlock:
    variables = {variable.name: variable for variable in map(_variable, block.messages(3))}
    return ProgramBlock(block.integer(1), block.integer(2), variables, tuple(map(_op, block.messages(4))))


def _variable(variable: Message) -> Variable:
    described = variable.message(2)
    tensor = described.message(2) if 2 in described else described.message(3 if 3 in described else 4).message(1)
    dtype, shape = DTYPE_OF_CODE.get(tensor.integer(1, -1)), tuple(tensor.integers(2))
    flags = (bool(variable.integer(number)) for number in (3, 5))
    return Variable(variable.text(1), KINDS.get(described.integer(1), "other"), dtype, shape, *flags)


def _op(op: Message) -> Op:
    inputs, outputs = ({slot.text(1): tuple(slot.texts(2)) for slot in op.messages(number)} for number in (1, 2))
    attrs = {attr.text(1): ATTRIBUTES.get(attr.integer(2), lambda _: None)(attr) for attr in op.messages(4)}
    return Op(op.text(3), inputs, outputs, attrs)


def _scalar(scalar: Message) -> Any:
    pair = scalar.message(5)
    values = (
        bool(scalar.integer(2)),
        scalar.integer(3),
        scalar.real(4, "d"),
        complex(pair.real(1, "d"), pair.real(2, "d")),
    )
    return dict(enumerate(values, 1)).get(scalar.integer(1))


ATTRIBUTES: dict[int, Callable[[Message], Any]] = {  # by AttrType
    0: lambda attr: attr.integer(3),
    1: lambda attr: attr.real(4),
    2: lambda attr: attr.text(5),
    3: lambda attr: attr.integers(6),
    4: lambda attr: attr.reals(7),
    5: lambda attr: attr.texts(8),
    6: lambda attr: bool(attr.integer(10)),
    7: lambda attr: list(map(bool, attr.integers(11))),
    8: lambda attr: attr.integer(12),  # a block
    9: lambda attr: attr.integer(13),
    10: lambda attr: attr.integers(14),  # blocks
    11: lambda attr: attr.integers(15),
    12: lambda attr: attr.reals(16, "d"),
    13: lambda attr: attr.text(17),  # a variable
    14: lambda attr: attr.texts(18),
    15: lambda attr: attr.real(19, "d"),
    16: lambda attr: _scalar(attr.message(20)),
    17: lambda attr: list(map(_scalar, attr.messages(21))),
}


def _from_json(saved: Mapping[str, Any]) -> Program:
    variables = {}
    for op in saved["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p":
            name, (element, shape) = str(op["A"][3]), op["O"]["TT"]["D"][:2]
            word, bits = re.findall("t_([a-z]*)(.*)", element["#"])[0]
            spelled = JSON_DTYPE_WORDS.get(word, word) + bits
            dtype = spelled if spelled in DTYPE_OF_CODE.values() else None
            variables[name] = Variable(name, DENSE, dtype, tuple(map(int, shape)), persistable=True, is_parameter=True)
    return Program((ProgramBlock(0, -1, variables, ()),), int(saved["base_code"]["version"]))
