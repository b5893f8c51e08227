"""Element types, by torch's names, without torch."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class DType(NamedTuple):
    size: int  # bytes
    safetensors: str | None
    storage_class: str | None = None  # in torch.save; newer dtypes have none


DTYPES = {
    "float64": DType(8, "F64", "DoubleStorage"),
    "float32": DType(4, "F32", "FloatStorage"),
    "float16": DType(2, "F16", "HalfStorage"),
    "bfloat16": DType(2, "BF16", "BFloat16Storage"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e4m3fnuz": DType(1, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": DType(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": DType(1, "F8_E8M0"),
    "complex64": DType(8, "C64", "ComplexFloatStorage"),
    "complex128": DType(16, None, "ComplexDoubleStorage"),
    "int64": DType(8, "I64", "LongStorage"),
    "int32": DType(4, "I32", "IntStorage"),
    "int16": DType(2, "I16", "ShortStorage"),
    "int8": DType(1, "I8", "CharStorage"),
    "uint64": DType(8, "U64"),
    "uint32": DType(4, "U32"),
    "uint16": DType(2, "U16"),
    "uint8": DType(1, "U8", "ByteStorage"),
    "bool": DType(1, "BOOL", "BoolStorage"),
}
# What models train in, and so what a cast may change. 8-bit floats mean nothing without their scales.
TRAINING_FLOATS = ("float64", "float32", "float16", "bfloat16")
SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def itemsize(dtype: str) -> int:
    return DTYPES[dtype].size


def main_dtype(tensors: Iterable[tuple[str, int]]) -> str | None:
    """The training float that has the most elements, among tensors given as (dtype, elements)."""
    elements = Counter[str]()
    for dtype, numel in tensors:
        elements[dtype] += numel
    return next((dtype for dtype, numel in elements.most_common() if numel and dtype in TRAINING_FLOATS), None)
