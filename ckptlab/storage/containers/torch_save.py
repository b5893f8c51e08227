"""Reading torch.save files, zip and legacy, without torch. Tensors come back as `StoredTensor`s."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ckptlab.basics.limits import current_limits
from ckptlab.errors import DamagedError, UnsupportedError, damaged
from ckptlab.storage.containers.unpickling import Globals, fields, global_name, parsing, stand_in_class, unpickle
from ckptlab.storage.containers.zips import END, END64, LOCATOR, LOCATOR_MAGIC
from ckptlab.storage.dtypes import DTYPES, TRAINING_FLOATS, itemsize
from ckptlab.storage.files import File, Handle
from ckptlab.storage.records import ZIP_MAGIC, NegatedRecord, Record, ZipRecord
from ckptlab.storage.tensors import StoredTensor

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # after the pickle's protocol, and its frame if any
STORAGE_DTYPES = {info.storage_class: name for name, info in DTYPES.items() if info.storage_class}
STORAGE_DTYPES["UntypedStorage"] = "uint8"


def is_torch_save(head: bytes) -> bool:
    return head.startswith(ZIP_MAGIC) or (head.startswith(b"\x80") and LEGACY_MAGIC in head[:24])


@dataclass(frozen=True, slots=True)
class Storage:
    record: Record
    dtype: str | None  # None for a class of storage that we don't know, such as a quantised one

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a storage takes no state")


def load(file: File) -> Any:
    with file.open() as handle:
        if handle.read(0, min(4, file.size)) == ZIP_MAGIC:
            return load_zip(handle)
        return _load_legacy(handle)


def load_zip(handle: Handle, start: int = 0, size: int | None = None) -> Any:
    """The object in the zip that fills `size` bytes from `start`; by default the whole file."""
    file = handle.file
    with parsing(file, "a whole torch.save file: it is cut short or damaged"):
        members = zipfile.ZipFile(handle.stream(start, size)).infolist()
    # Every record sits under one folder, named after the file as it was first called.
    folder = next((m.filename.removesuffix("data.pkl") for m in members if m.filename.endswith("/data.pkl")), None)
    if folder is None:
        raise DamagedError(f"{file} is a zip, but not one that torch.save wrote. Unpack it and open what is inside.")
    records = {member.filename.removeprefix(folder): _zip_record(handle, start, member) for member in members}
    if "constants.pkl" in records:
        raise UnsupportedError(f"{file} is a TorchScript archive. Load it with torch.jit and save its state_dict().")
    if "byteorder" in records and _contents(handle, records["byteorder"]) != b"little":
        raise UnsupportedError(f"{file} was saved on a big-endian machine. Load and save it again with torch.", file)

    def storage(key: Any) -> Storage:
        record = records.get(f"data/{key[2]}")
        if record is None:
            raise damaged(file, f"lacks its record data/{key[2]}")
        return Storage(record, _storage_dtype(key[1]))

    return unpickle(io.BytesIO(_contents(handle, records["data.pkl"])), file, TENSOR_GLOBALS, storage)


def zip_records(handle: Handle) -> Iterator[tuple[str, ZipRecord]]:
    """Every member of the zips that lie end to end in a file, the last zip first; none if it begins otherwise."""
    end = handle.file.size if handle.file.head(len(ZIP_MAGIC)) == ZIP_MAGIC else 0
    while end:
        with parsing(handle.file, f"made of whole zips up to byte {end:,}"):
            start = _zip64_start(handle, end)
            members = zipfile.ZipFile(handle.stream(start, end - start)).infolist()
            if (first := start + min(member.header_offset for member in members)) >= end:
                raise ValueError("its members lie past its end")
            end = first
        yield from ((member.filename.partition("/")[2], _zip_record(handle, start, member)) for member in members)


def _zip64_start(handle: Handle, end: int) -> int:
    """Return where the ZIP64 archive that ends at `end` begins, or 0 for another kind, whose start zipfile finds.

    The locator counts from its own archive's start. Current Pythons follow it from the start of the stream, where it
    can land on the end record of an earlier archive.
    """
    end_record = end - END.size - LOCATOR.size - END64.size
    if end_record < 0:
        return 0
    magic, _, offset, _ = LOCATOR.unpack(handle.read(end_record + END64.size, LOCATOR.size))
    return max(end_record - offset, 0) if magic == LOCATOR_MAGIC else 0


def has_altered_pickle(file: File) -> bool:
    with file.open() as handle:
        pickles = (record for name, record in zip_records(handle) if name == "data.pkl" and record.crc)
        return any(zlib.crc32(_contents(handle, record)) != record.crc for record in pickles)


def _zip_record(handle: Handle, start: int, member: zipfile.ZipInfo) -> ZipRecord:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
        raise UnsupportedError(f"{handle.file} is encrypted or oddly compressed. Zip it again without either.")
    deflated = member.compress_size if member.compress_type == zipfile.ZIP_DEFLATED else None
    record = ZipRecord(handle.file, start + member.header_offset, member.file_size, member.CRC, deflated)
    handle.require(record.start, record.disk_bytes)
    return record


def _contents(handle: Handle, record: Record) -> bytearray:
    if record.nbytes > current_limits().pickle_bytes:
        raise UnsupportedError(f"{handle.file} has a pickle of over 256 MiB. Save its arrays as tensors.")
    data = bytearray(record.nbytes)
    record.readinto(handle, 0, memoryview(data))
    return data


def _storage_dtype(storage_class: Any) -> str | None:
    return STORAGE_DTYPES.get((global_name(storage_class) or "").rpartition(".")[2])


def _load_legacy(handle: Handle) -> Any:
    """Storages follow the pickles, and only the object gives their sizes: so it is unpickled twice."""
    file, stream = handle.file, handle.stream()
    if not is_torch_save(handle.read(0, min(24, file.size))):
        raise DamagedError(f"{file} is not a torch.save file. Copy it again from its origin, or use an earlier save.")
    _, _, system = (unpickle(stream, file) for _ in range(3))
    if not fields(system).get("little_endian"):
        raise UnsupportedError(f"{file} was saved on a big-endian machine. Load and save it again with torch.", file)
    object_start, storages = stream.tell(), dict[str, Storage]()

    def note_size(key: Any) -> Storage:
        dtype = _storage_dtype(key[1])
        if dtype is None or key[5] is not None:
            raise UnsupportedError(f"{file} holds a kind of storage that is not read. Save it again with torch.", file)
        return storages.setdefault(key[2], Storage(Record(file, 0, key[4] * itemsize(dtype)), dtype))

    unpickle(stream, file, TENSOR_GLOBALS, note_size)
    placed: dict[str, Storage] = {}
    with parsing(file, "a whole torch.save file"):
        keys, position = unpickle(stream, file), stream.tell()
        for key in keys:
            position += struct.calcsize("<q")  # the element count
            nbytes = storages[key].record.nbytes
            handle.require(position, nbytes)
            placed[key] = Storage(Record(file, position, nbytes), storages[key].dtype)
            position += nbytes
    stream.seek(object_start)
    return unpickle(stream, file, TENSOR_GLOBALS, lambda key: placed[key[2]])


def _tensor(storage: Storage, dtype: str | None, offset: int, shape: Any, strides: Any, flags: Any) -> Any:
    if dtype not in DTYPES:
        return stand_in_class("torch", f"Tensor[{dtype or 'quantised'}]")(storage)
    record = storage.record
    negate, conjugate = (bool(fields(flags).get(flag)) for flag in ("neg", "conj"))
    if negate or conjugate:
        record = NegatedRecord(record.file, record.start, record.nbytes, record, dtype, negate, conjugate)
    return StoredTensor(record, dtype, shape, offset, strides)


def _tensor_v2(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, storage.dtype, offset, shape, strides, rest[2] if len(rest) > 2 else None)


def _tensor_v3(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype = (global_name(rest[2]) or "").removeprefix("torch.")
    return _tensor(storage, dtype, offset, shape, strides, rest[3] if len(rest) > 3 else None)


def _with_attributes(tensor: Any, state: Any) -> Any:
    if isinstance(tensor, StoredTensor):
        tensor.attributes = fields(state[0] if isinstance(state, tuple) else state)
    else:
        tensor.state = state  # a stand-in, as for a DTensor
    return tensor


def _from_type(function: Callable[..., Any], kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    made = _with_attributes(function(*args), state)
    return _training_weight(made) or made


def _training_weight(wrapper: Any) -> StoredTensor | None:
    """Return the tensor in one of torchao's training wrappers, which change how a weight is used but not its values.

    Its quantised tensors hold codes of another dtype or shape, and so stay wrapped.
    """
    if global_name(wrapper) != "torch._utils._rebuild_wrapper_subclass":
        return None
    kind, dtype, shape = wrapper.args[:3]
    inner = fields(wrapper).get("_tensor") or fields(wrapper).get("_data")
    if not (isinstance(inner, StoredTensor) and (global_name(kind) or "").startswith("torchao.")):
        return None
    is_same = (f"torch.{inner.dtype}", inner.shape) == (global_name(dtype), tuple(shape))
    return inner if is_same and inner.dtype in TRAINING_FLOATS else None


TENSOR_GLOBALS: Globals = {
    ("torch._utils", "_rebuild_tensor"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor_v3,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *rest: _with_attributes(tensor, rest[2]),
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): lambda tensor, *_: tensor,
    ("torch._tensor", "_rebuild_from_type"): _from_type,
    ("torch._tensor", "_rebuild_from_type_v2"): _from_type,
}
