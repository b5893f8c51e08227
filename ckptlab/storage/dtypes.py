"""Element types, by torch's names, without torch."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class DType(NamedTuple):
    size: int  # bytes
    safetensors: str | None
    storage_class: str | None = None  # in torch.save; newer dtypes have none
    paddle: int | None = None  # its number in Paddle's programs
    mantissa: int = 0  # the stored bits of a float whose values we can check
    short: str | None = None  # only for what models train in
    packed: int = 1  # the values in one element, side by side on the last axis

    @property
    def sign(self) -> int:
        return 1 << (8 * self.size - 1)

    @property
    def first_special(self) -> int:
        """Return the bits of the lowest magnitude that is not finite. e4m3 has one NaN, and no infinity."""
        return self.sign - (1 if self.mantissa == 3 else 1 << self.mantissa)

    @property
    def smallest(self) -> float:
        """Return the gap between 0 and the next float."""
        return 2.0 ** (2 - (self.sign >> self.mantissa) // 2 - self.mantissa)


DTYPES = {
    "float64": DType(8, "F64", "DoubleStorage", 6, 52, "fp64"),
    "float32": DType(4, "F32", "FloatStorage", 5, 23, "fp32"),
    "float16": DType(2, "F16", "HalfStorage", 4, 10, "fp16"),
    "bfloat16": DType(2, "BF16", "BFloat16Storage", 22, 7, "bf16"),
    "float8_e4m3fn": DType(1, "F8_E4M3", None, 32, 3),
    "float8_e5m2": DType(1, "F8_E5M2", None, 33, 2),
    "float8_e4m3fnuz": DType(1, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": DType(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": DType(1, "F8_E8M0"),
    "float4_e2m1fn_x2": DType(1, "F4", packed=2),
    "complex64": DType(8, "C64", "ComplexFloatStorage", 23),
    "complex128": DType(16, None, "ComplexDoubleStorage", 24),
    "int64": DType(8, "I64", "LongStorage", 3),
    "int32": DType(4, "I32", "IntStorage", 2),
    "int16": DType(2, "I16", "ShortStorage", 1),
    "int8": DType(1, "I8", "CharStorage", 21),
    "uint64": DType(8, "U64", None, 38),
    "uint32": DType(4, "U32", None, 37),
    "uint16": DType(2, "U16", None, 36),
    "uint8": DType(1, "U8", "ByteStorage", 20),
    "bool": DType(1, "BOOL", "BoolStorage", 0),
}
SHORT_NAMES = {dtype.short: name for name, dtype in DTYPES.items() if dtype.short}
TRAINING_FLOATS = tuple(SHORT_NAMES.values())  # what a cast may change: 8-bit floats mean nothing without their scales


def itemsize(dtype: str) -> int:
    return DTYPES[dtype].size


def main_dtype(tensors: Iterable[tuple[str, int]]) -> str | None:
    """Return the training float that has the most elements, among tensors given as (dtype, elements)."""
    elements = Counter[str]()
    for dtype, numel in tensors:
        elements[dtype] += numel
    return next((dtype for dtype, numel in elements.most_common() if numel and dtype in TRAINING_FLOATS), None)
