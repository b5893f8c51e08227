"""A Paddle program as text, which is how the sharding optimizer dumps it to `main_sharding_<rank>`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckptlab.storage.containers.paddle_program import DENSE, Op, Program, ProgramBlock, Variable
from ckptlab.storage.containers.unpickling import parsing
from ckptlab.storage.dtypes import DTYPES
from ckptlab.storage.files import File

BLOCK = re.compile(r"\{ // block(?:_idx:| )(\d+)(?: +parent_idx:(-?\d+) +forward_idx:.*)?")
VARIABLE = re.compile(
    r"(?P<persist>persist )?(?:trainable )?(?P<role>param|var) (?P<name>.+?) : (?P<kind>\w+)"
    r"(?:\.shape\((?P<shape>[^)]*)\)\.dtype\((?P<dtype>[\w.]+)\)\.stop_gradient\(\w+\).*|\))"
)
OP = re.compile(r"(?:\{(?P<outputs>.*?)\} = )?(?P<type>\w+)\(inputs=\{(?P<inputs>.*?)\}(?P<attrs>.*)\)")
SLOT = re.compile(r"([\w@]+)=\[([^\]]*)\]")
QUOTED = re.compile(r"'([^']*)'")
ATTRIBUTE = re.compile(r", ([\w@]+) = ")
BLOCK_INDEX = re.compile(r"block\[(\d+)\]")
KINDS = {"LOD_TENSOR": DENSE, "DENSE_TENSOR": DENSE, "SELECTED_ROWS": "selected_rows", "STEP_SCOPES": "scopes"}
WORDS = {"True": True, "False": False}


def load(file: File) -> Program:
    with parsing(file, "a whole Paddle program"):
        lines = ((number, text) for number, line in enumerate(file.text().splitlines(), 1) if (text := line.strip()))
        blocks = tuple(_block(number, line, lines) for number, line in lines)
        if not blocks:
            raise ValueError("it has no block")
        return Program(blocks)


def _block(start: int, heading: str, lines: Iterator[tuple[int, str]]) -> ProgramBlock:
    """Takes from `lines` up to the closing brace."""
    if not (head := BLOCK.fullmatch(heading)):
        raise ValueError(f"line {start} does not open a block")
    index = int(head[1])
    variables: dict[str, Variable] = {}
    ops: list[Op] = []
    for number, line in lines:
        if line == "}":
            return ProgramBlock(index, int(head[2] or (0 if index else -1)), variables, tuple(ops))
        if match := VARIABLE.fullmatch(line):
            variables[match["name"]] = _variable(match)
        elif match := OP.fullmatch(line):
            ops.append(_op(match))
        else:
            raise ValueError(f"line {number} is cut, or is neither a variable nor an op")
    raise ValueError(f"it ends inside block {index}")


def _variable(match: re.Match[str]) -> Variable:
    return Variable(
        match["name"],
        KINDS.get(match["kind"], "other"),
        match["dtype"] if match["dtype"] in DTYPES else None,
        tuple(map(int, (match["shape"] or "").replace(",", " ").split())),
        persistable=bool(match["persist"]),
        is_parameter=match["role"] == "param",
    )


def _op(match: re.Match[str]) -> Op:
    inputs, outputs = (
        {slot: tuple(QUOTED.findall(names)) for slot, names in SLOT.findall(match[side] or "")}
        for side in ("inputs", "outputs")
    )
    parts = ATTRIBUTE.split(match["attrs"])
    return Op(match["type"], inputs, outputs, dict(zip(parts[1::2], map(_value, parts[2::2]), strict=True)))


def _value(text: str) -> Any:
    """Strings have no quotes, so one that spells a number comes back as that number."""
    if text in WORDS:
        return WORDS[text]
    if text.startswith("[") and text.endswith("]"):
        return QUOTED.findall(text) or [_value(item) for item in text[1:-1].split(", ") if item]
    if block := BLOCK_INDEX.fullmatch(text):
        return int(block[1])
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return text
