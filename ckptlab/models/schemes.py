"""Recognising a quantisation scheme from the names, dtypes and shapes of a weight's parts, and from the config."""

from __future__ import annotations

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckptlab.basics.units import is_whole
from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.table import TensorInfo
from ckptlab.errors import DamagedError
from ckptlab.models.config import saved_config
from ckptlab.models.conv1d import CONV1D, Verdict, conv1d_verdict
from ckptlab.storage.dtypes import TRAINING_FLOATS, itemsize
from ckptlab.storage.probes import numbers
from ckptlab.view.expressions import stored
from ckptlab.view.lowering import read_plan
from ckptlab.view.tiles import tile_counts

FP8, COMPRESSED, PACKED, MXFP4, NF4, FP4 = "fp8", "compressed-tensors", "pack-quantized", "mxfp4", "nf4", "fp4"
FP8_BLOCK = (128, 128)
MX_GROUP, NV_GROUP = 32, 16  # the values that share a scale
MOST_SETTINGS_BYTES = 2**16  # of a tensor that holds a shape, or bitsandbytes' JSON
BYTE_CODES = re.compile(r"float8_e[45].*|int8")
BITSANDBYTES_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class QuantisedWeight(NamedTuple):
    """One weight of the model, which is stored as codes and the tensors that decode them."""

    name: str  # as the plain model has it
    scheme: str
    shape: Shape  # likewise
    parts: Mapping[str, str]  # the stored name of each role that is there, such as "codes" and "scales"
    block: Shape = ()  # the values that share a scale; empty if that is not known
    bits: int = 8
    settings: Mapping[str, Any] = {}  # what else its scheme needs
    damage: str | None = None  # such as "'x.weight_scale' is missing"

    @property
    def codes(self) -> str:
        return self.parts["codes"]

    def moved(self, old: str, new: str) -> QuantisedWeight:
        """Return the like weight of another module. All of this one's names start with `old`."""
        parts = {role: part.replace(old, new, 1) for role, part in self.parts.items()}
        return QuantisedWeight(self.name.replace(old, new, 1), self.scheme, self.shape, parts, *self[4:])


class _Group(NamedTuple):
    """One way in which the config says that weights are quantised. In `block`, 0 stands for a whole axis."""

    block: Shape
    bits: int = 8
    has_zeros: bool = False


class Recogniser:
    """Finds the quantised weights of one checkpoint. `config` is its quantization_config, which may be empty."""

    def __init__(self, index: CheckpointIndex, config: Mapping[str, Any]) -> None:
        self._index, self._config, self._numbers = index, config, index.table.select()
        self.tensors = {name: index.table.tensors[number] for name, number in self._numbers.items()}
        self._method = method_of(config)
        self._groups = _groups_of(config)
        self._has_fp8_scales = any(name.endswith("weight_scale_inv") for name in self.tensors)
        names = "\n".join(self.tensors)
        self._may_be_4bit = self._loads_in(4) or ".absmax" in names or ".quant_state." in names  # of bitsandbytes
        self._reads = 0

    def weights(self) -> Iterator[tuple[str, QuantisedWeight]]:
        """Yield the name of each weight's codes, and the weight. Tied names are left out.

        Most weights are known from their own module's names, dtypes and shapes. One then stands for all like it.
        """
        kinds, ties = _kinds_of_modules(self.tensors), self._index.table.ties
        known: dict[tuple[int, str], tuple[str, QuantisedWeight]] = {}
        for name, info in self.tensors.items():
            if name in ties or (info.dtype in TRAINING_FLOATS and not self._may_be_4bit):
                continue
            module, _, last = name.rpartition(".")
            reads, key = self._reads, (kinds[module], last)
            if module and (first := known.get(key)):
                yield name, first[1].moved(first[0], module)
            elif weight := self._weight(name):
                if module and not (weight.damage or self._may_be_4bit or self._reads > reads):
                    known[key] = module, weight
                yield name, weight

    def _weight(self, name: str) -> QuantisedWeight | None:
        """Return the weight whose codes have this name, if there is one."""
        codes = self.tensors[name]
        if found := self._bitsandbytes_4bit(name, codes):
            return found
        if codes.dtype in TRAINING_FLOATS or len(codes.shape) < 2 or not codes.numel:
            return None
        module, dot, last = name.rpartition(".")
        module += dot
        if last == "qweight" and codes.dtype == "int32" and len(codes.shape) == 2:
            return self._gptq_or_awq(module, codes)
        if last == "weight_packed" and codes.dtype == "int32":
            return self._packed_integers(module, codes)
        if codes.dtype == "uint8":
            return self._packed_floats(name, module, codes)
        if last == "weight" and codes.dtype == "int8" and (f"{module}SCB" in self.tensors or self._loads_in(8)):
            weight = self._found(
                name, "bitsandbytes-int8", codes.shape, name, scales=f"{module}SCB", format=f"{name}_format"
            )
            return self._checked(weight, scales=(f"{module}SCB", codes.shape[:1]))
        return self._byte_codes(name, module, codes) if BYTE_CODES.fullmatch(codes.dtype) else None

    def _loads_in(self, bits: int) -> bool:
        return bool(self._config.get(f"load_in_{bits}bit") or self._config.get(f"_load_in_{bits}bit"))

    @functools.cached_property
    def _conv1d(self) -> Verdict:
        return conv1d_verdict(saved_config(self._index), {name: info.shape for name, info in self.tensors.items()})

    def _found(self, name: str, scheme: str, shape: Shape, codes: str, /, **parts: str) -> QuantisedWeight:
        present = {role: part for role, part in parts.items() if part in self.tensors}
        return QuantisedWeight(name, scheme, shape, {"codes": codes, **present})

    def _checked(self, weight: QuantisedWeight, **needed: tuple[str, Shape | None]) -> QuantisedWeight:
        """Note the first of the needed parts that is missing, or has another shape than the one given."""
        for name, shape in needed.values():
            if name not in self.tensors:
                return weight._replace(damage=f"{name!r} is missing")
            if shape is not None and not _is_shaped(found := self.tensors[name].shape, shape):
                return weight._replace(damage=f"{name!r} has shape {found}, not {shape}")
        return weight

    def _read(self, name: str) -> Any:
        """Return the values of a small tensor of settings. Raise ValueError if there are none."""
        self._reads += 1
        if name not in self.tensors or not 0 < (tensor := self.tensors[name]).nbytes <= MOST_SETTINGS_BYTES:
            raise ValueError
        try:
            return numbers(read_plan(stored(self._index, self._numbers[name])).read(), tensor.dtype)
        except DamagedError:
            raise ValueError from None

    def _unreadable(self, weight: QuantisedWeight, name: str) -> QuantisedWeight:
        return weight._replace(damage=f"{name!r} {'cannot be read' if name in self.tensors else 'is missing'}")

    def _byte_codes(self, name: str, module: str, codes: TensorInfo) -> QuantisedWeight | None:
        """Recognise FP8 or int8 codes, which have the weight's own shape."""
        is_fp8 = self._method == FP8 or (not self._method and self._has_fp8_scales)
        usual = f"{name}_scale_inv" if is_fp8 else f"{name}_scale"
        others = [f"{name}_scale_inv", f"{name}_scale"]
        if name == f"{module}weight" and (is_fp8 or codes.dtype != "int8"):  # DeepSeek's and Mistral's own code
            others += [f"{module}scale", f"{module}qscale_weight"]
        if (scales := next(filter(self.tensors.get, others), None)) is None:
            is_expected = self._method == COMPRESSED or (is_fp8 and codes.dtype != "int8")
            if not (is_expected and name.endswith(("weight", "proj"))):
                return None
            scales = usual
        scheme = self._method or (FP8 if is_fp8 else COMPRESSED)
        weight = self._found(
            name, scheme, codes.shape, name, scales=scales, zeros=f"{name}_zero_point", groups=f"{name}_g_idx"
        )
        if scheme not in (FP8, COMPRESSED) or (scheme == FP8 and codes.dtype == "int8"):
            return weight._replace(scheme=f"{scheme}-{codes.dtype}" if scheme == FP8 else scheme)
        return self._with_blocks(weight, scales, self._groups)

    def _with_blocks(self, weight: QuantisedWeight, scales: str, groups: Iterable[_Group]) -> QuantisedWeight:
        """Find the block that gives the scales their shape. That shape alone cannot, as edge blocks are partial."""
        if scales not in self.tensors:
            return self._unreadable(weight, scales)
        shape, told = weight.shape, tuple(groups)
        block, has_zeros = _fitting_block(shape, self.tensors[scales].shape, told)
        if block is None:
            return self._checked(weight, scales=(scales, tile_counts(shape, _block_in(shape, told[0].block))))
        if not block:
            return weight
        weight = weight._replace(block=block)
        needed, zeros = dict[str, tuple[str, Shape | None]](), f"{weight.name}_zero_point"
        if "zeros" in weight.parts or has_zeros:
            *outer, rows, columns = tile_counts(shape, weight.block)
            is_packed = "zeros" not in weight.parts or self.tensors[zeros].dtype == "int32"
            rows = _words(rows, weight.bits) if is_packed and weight.scheme == PACKED else rows
            needed["zeros"] = zeros, (*outer, rows, columns)
        if "groups" in weight.parts:
            needed["groups"] = weight.parts["groups"], shape[-1:]
        return self._checked(weight, **needed) if needed else weight

    def _packed_integers(self, module: str, codes: TensorInfo) -> QuantisedWeight:
        name, (*outer, words) = f"{module}weight", codes.shape
        scales, recorded = f"{name}_scale", f"{name}_shape"
        parts = {"scales": scales, "shape": recorded, "zeros": f"{name}_zero_point", "groups": f"{name}_g_idx"}
        guess = words * 32 // (self._groups[0].bits if self._groups else 4)
        weight = self._found(name, PACKED, (*outer, guess), f"{name}_packed", **parts)
        if (formats := formats_of(self._config)) and PACKED not in formats:  # such as Marlin's order
            return weight._replace(scheme=formats[0])
        # The config usually gives the width, which saves a read for each of up to 100,000 weights.
        count = self.tensors[scales].shape[-1:] if scales in self.tensors else ()
        widths = {(n * group.block[-1], group.bits) for group in self._groups for n in count if group.block[0] == 1}
        widths = {(width, bits) for width, bits in widths if not width or _words(width, bits) == words}
        if len(widths) == 1 and (width := min(widths)[0]) and recorded in self.tensors:
            shape = (*outer, width)
        else:
            try:
                shape = tuple(int(size) for size in self._read(recorded))
            except (ValueError, OverflowError):
                return self._unreadable(weight, recorded)
        allowed = {group.bits for group in self._groups} or range(1, 9)
        bits = [one for one in allowed if (*shape[:-1], _words(shape[-1], one)) == codes.shape]
        if not bits:
            return weight._replace(damage=f"{weight.codes!r} has shape {codes.shape}, which does not pack {shape}")
        weight = weight._replace(shape=shape, bits=bits[0])
        groups = [group for group in self._groups if group.bits == weight.bits]
        return self._with_blocks(weight, scales, groups) if len(bits) == 1 else weight

    def _packed_floats(self, name: str, module: str, codes: TensorInfo) -> QuantisedWeight | None:
        """Recognise MXFP4 and NVFP4, which hold two values in each byte."""
        if name.endswith(("_blocks", ".blocks")) and codes.shape[-1] == MX_GROUP // 2 and len(codes.shape) > 2:
            scales, (*outer, rows, groups, _) = name.removesuffix("blocks") + "scales", (1, *codes.shape)
            is_turned = name.endswith("_blocks") and len(codes.shape) == 4  # transformers' experts are [in, out]
            shape = (*outer, groups * MX_GROUP, rows) if is_turned else (*outer, rows, groups * MX_GROUP)
            weight = self._found(name[: -len("_blocks")], MXFP4, shape[1:], name, scales=scales)
            block = (*[1] * (len(weight.shape) - 1), MX_GROUP)
            weight = weight._replace(block=block, bits=4, settings={"transposed": is_turned})
            return self._checked(weight, scales=(scales, codes.shape[:-1]))
        plain, formats = f"{module}weight", " ".join(formats_of(self._config))
        scales, second = f"{plain}_scale", f"{plain}_scale_2" if name == plain else f"{plain}_global_scale"
        scale_dtype = self.tensors[scales].dtype if scales in self.tensors else None
        is_nvfp4 = second in self.tensors or scale_dtype == "float8_e4m3fn"
        if name != f"{plain}_packed" and not (name == plain and is_nvfp4):
            return None
        shape = (*codes.shape[:-1], codes.shape[-1] * 2)
        if is_nvfp4:
            weight = self._found(plain, "nvfp4", shape, name, scales=scales, global_scale=second)
            counts = tile_counts(shape, _block_in(shape, (1, NV_GROUP)))
            return self._checked(weight, scales=(scales, counts), global_scale=(second, None))
        if formats and MXFP4 not in formats:
            return self._found(plain, formats, codes.shape, name, scales=scales)
        weight = self._found(plain, MXFP4, shape, name, scales=scales)
        weight = weight._replace(block=_block_in(shape, (1, MX_GROUP)), bits=4)
        return self._checked(weight, scales=(scales, tile_counts(shape, weight.block)))

    def _gptq_or_awq(self, module: str, codes: TensorInfo) -> QuantisedWeight:
        """GPTQ packs the inputs of an [in, out] matrix, and AWQ its outputs."""
        scales, zeros, groups = (f"{module}{part}" for part in ("scales", "qzeros", "g_idx"))
        (rows, columns), config = codes.shape, self._config
        found = self.tensors[scales].shape if scales in self.tensors else ()
        scheme = self._method or ("gptq" if groups in self.tensors or found[-1:] == (columns,) else "awq")
        layout = str(config.get("version" if scheme == "awq" else "checkpoint_format") or scheme).lower()
        packs_rows = scheme == "gptq" or (scheme != "awq" and found[-1:] == (columns,))
        bits = config.get("bits", config.get("w_bit"))
        if not is_whole(bits, 1):  # the zero points are packed alike, and the scales are not
            packed = self.tensors[zeros].shape if zeros in self.tensors else ()
            bits = max(1, 32 * packed[-1] // found[-1]) if packed and found and found[-1] else 4
        elif config.get("dynamic") and groups in self.tensors:  # some modules have other settings than the config's
            bits = max(1, 32 * rows // max(self.tensors[groups].numel, 1))
        shape = (columns, rows * 32 // bits) if packs_rows else (columns * 32 // bits, rows)
        weight = self._found(
            f"{module}weight", scheme, shape, f"{module}qweight", scales=scales, zeros=zeros, groups=groups
        )
        if layout not in ("gptq", "gptq_v2", "awq", "gemm"):
            return weight._replace(shape=shape[::-1]) if layout == "gemv" else weight
        size: Any = None if config.get("dynamic") else config.get("group_size")
        count = -(-shape[1] // size) if is_whole(size, 1) else 1 if size == -1 or not found else found[0]
        return self._checked(weight, scales=(scales, (count, shape[0])), zeros=(zeros, (count, _words(shape[0], bits))))

    def _bitsandbytes_4bit(self, name: str, codes: TensorInfo) -> QuantisedWeight | None:
        """Recognise NF4 and FP4, whose codes are one column of any dtype, and whose shape is in a tensor of JSON."""
        if 1 not in codes.shape[1:] and len(codes.shape) != 1:
            return None
        states = {kind: f"{name}.quant_state.bitsandbytes__{kind}" for kind in (NF4, FP4)}
        kind = next((kind for kind, state in states.items() if state in self.tensors), None)
        is_expected = self._loads_in(4) and codes.dtype == "uint8" and name.endswith("weight")
        if not (kind or is_expected or f"{name}.absmax" in self.tensors):
            return None
        kind = kind or (FP4 if self._config.get("bnb_4bit_quant_type") == FP4 else NF4)
        parts = {part: f"{name}.{part}" for part in BITSANDBYTES_PARTS}
        weight = self._found(name, kind, (codes.nbytes * 2,), name, state=states[kind], **parts)
        try:
            state = json.loads(self._read(states[kind]).tobytes())
            shape, sizes = tuple(state["shape"]), [state["blocksize"], state.get("nested_blocksize", 1)]
            if not all(is_whole(size, 1) for size in (*shape, *sizes)):
                raise ValueError
            nested = {"block": sizes[1], "offset": float(state["nested_offset"])} if "nested_blocksize" in state else {}
        except (ValueError, TypeError, KeyError, RecursionError):
            return self._unreadable(weight, states[kind])
        count = math.prod(shape)
        if codes.numel != -(-count // (2 * itemsize(codes.dtype))):
            return weight._replace(damage=f"{name!r} has shape {codes.shape}, which does not pack {shape}")
        blocks = -(-count // sizes[0])
        lengths = {"absmax": blocks, "quant_map": 16}
        lengths |= {"nested_absmax": -(-blocks // sizes[1]), "nested_quant_map": 256} if nested else {}
        # bitsandbytes is handed the transpose of a Conv1D's weight.
        is_turned, is_assumed = (
            self._conv1d if len(shape) == 2 and CONV1D.fullmatch(name.rpartition(".")[0]) else (False, False)
        )
        weight = weight._replace(shape=shape[::-1] if is_turned else shape, block=(sizes[0],), bits=4)
        weight = weight._replace(settings={"nested": nested, "transposed": is_turned, "axes_assumed": is_assumed})
        return self._checked(weight, **{part: (parts[part], (length,)) for part, length in lengths.items()})


def _kinds_of_modules(tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    """Number the modules, so that those whose tensors have the same last names, dtypes and shapes are equal."""
    held, kinds = defaultdict[str, list[object]](list), dict[tuple[object, ...], int]()
    for name, info in tensors.items():
        module, _, last = name.rpartition(".")
        held[module] += last, info.dtype, info.shape
    return {module: kinds.setdefault(tuple(own), len(kinds)) for module, own in held.items()}


def method_of(config: Mapping[str, Any]) -> str:
    """Return the library or scheme that a quantization_config names. It is empty for a plain model."""
    is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    method = config.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else config.get("quant_algo")) or ""
    return str(method).lower().replace("compressed_", "compressed-")[:40]


def formats_of(config: Mapping[str, Any]) -> list[str]:
    """Return the formats that a config of compressed-tensors names, such as "pack-quantized"."""
    named = (one.get("format") for one in (config, *_config_groups(config)))
    return list(dict.fromkeys(one[:40] for one in named if isinstance(one, str) and one != "mixed-precision"))


def _config_groups(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = config.get("config_groups")
    return [one for one in groups.values() if isinstance(one, Mapping)] if isinstance(groups, Mapping) else []


def _groups_of(config: Mapping[str, Any]) -> list[_Group]:
    found: list[tuple[Any, Any, bool]] = [(config.get("weight_block_size"), 8, False)]
    for weights in (group.get("weights") for group in _config_groups(config)):
        if isinstance(weights, Mapping):
            size = weights.get("group_size")
            blocks = {"tensor": (0, 0), "channel": (1, 0), "block": weights.get("block_structure")}
            block = blocks.get(str(weights.get("strategy")), (1, size) if is_whole(size, 1) else None)
            found.append((block, weights.get("num_bits", 8), weights.get("symmetric") is False))
    return [
        _Group(tuple(block), bits, has_zeros)
        for block, bits, has_zeros in found
        if isinstance(block, list | tuple) and len(block) == 2 and all(is_whole(size, 0) for size in block)
        if is_whole(bits, 1) and bits <= 8
    ]


@functools.lru_cache(maxsize=1024)
def _fitting_block(shape: Shape, scales: Shape, told: tuple[_Group, ...]) -> tuple[Shape | None, bool]:
    """Return the block that gives scales of this shape, and whether it always has zero points.

    The block is empty if it cannot be told, and None if none of the config's fits.
    """
    ways = [(_block_in(shape, group.block), group) for group in told or _usual_groups(shape, scales)]
    fitting = [(block, group) for block, group in ways if _is_shaped(scales, tile_counts(shape, block))]
    if len({block for block, _ in fitting}) != 1:
        return None if told and not fitting else (), False
    return fitting[0][0], all(group.has_zeros for _, group in fitting)


def _usual_groups(shape: Shape, scales: Shape) -> list[_Group]:
    """Return the blocks to try where no config gives any: the tensor, a row, 128x128, or equal groups of a row."""
    groups = scales[-1] if scales and scales[-1] and not shape[-1] % scales[-1] else 1
    return [_Group(block) for block in ((0, 0), (1, 0), FP8_BLOCK, (1, shape[-1] // groups))]


def _block_in(shape: Shape, block: Shape) -> Shape:
    """Return a block of a matrix as it applies to `shape`, which may be a stack of matrices."""
    inner = (min(length or size, size) for length, size in zip(block, shape[-2:], strict=True))
    return (*[1] * (len(shape) - 2), *inner)


def _is_shaped(found: Shape, wanted: Shape) -> bool:
    """Tell whether a tensor has the wanted shape, or that shape without its last axes of length 1."""
    return (*found, *[1] * (len(wanted) - len(found))) == wanted


def _words(count: int, bits: int) -> int:
    """Return how many 32-bit words hold `count` codes."""
    return -(-count * bits // 32)
