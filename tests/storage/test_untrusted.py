"""Small files that ask for much: each is refused with a CkptlabError, or read, in bounded time and memory."""

import io
import os
import pickle
import struct
import tracemalloc
import zipfile

import pytest
import torch
from cases import case

import ckptlab
from ckptlab import CkptlabError
from ckptlab.storage.containers.unpickling import unpickle_bytes

HUGE = (2**40).to_bytes(8, "little")


def with_pickle(tmp_path, edit):
    """A real torch.save file whose pickle went through `edit`."""
    buffer = io.BytesIO()
    torch.save({"w": torch.ones(3, 5)}, buffer)
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(tmp_path / "file.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return tmp_path / "file.pt"


@pytest.mark.parametrize(
    "body",
    [
        b"})" + b"\x85" * 200_000 + b"Ns",
        b"})" + b"2\x86" * 80 + b"Ns",
        b"\x96" + HUGE,
        b"\x8e" + HUGE,
        b"cbuiltins\nbytes\n\x8a\x08" + HUGE + b"\x85R",
        b"ctorch._utils\n_rebuild_tensor_v2\nN}X\x09\0\0\0_functionNs\x86b",
    ],
    ids=["deep tuple", "doubling tuple", "bytearray", "bytes", "call of bytes", "state on our function"],
)
def test_a_pickle_that_asks_too_much(tmp_path, body):
    with pytest.raises(CkptlabError, match=r"file\.pt"):
        ckptlab.open(with_pickle(tmp_path, lambda _: b"\x80\x02" + body + b"."))


def test_a_far_memo_slot_costs_nothing_even_the_second_time():
    tracemalloc.start()
    try:
        assert [unpickle_bytes(b"\x80\x02K\x07r\xff\xff\xff\x0f.", "memo", {}, str) for _ in range(2)] == [7, 7]
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [b"J\xff\xff\xff\x7f", b"J\xff\xff\xff\xff", b"\x8a\x09" + b"\x7f" * 9, b"N"])
def test_a_shape_is_held_to_its_storage(tmp_path, rows):
    with pytest.raises(CkptlabError, match=r"file\.pt describes a tensor"):
        ckptlab.open(with_pickle(tmp_path, lambda data: data.replace(b"K\x03K\x05\x86", rows + b"K\x05\x86")))


def test_a_pickle_that_inflates_past_the_limit(tmp_path, set_limits):
    set_limits(pickle_bytes=10**5)
    with pytest.raises(CkptlabError, match="has a pickle of over"):
        ckptlab.open(with_pickle(tmp_path, lambda data: data + bytes(10**6)))


def test_a_state_dict_that_repeats_itself(tmp_path, set_limits):
    set_limits(pickle_entries=10**4)
    tree = {"w": torch.ones(1)}
    for _ in range(20):
        tree = dict.fromkeys("abcd", tree)
    torch.save({"w": torch.ones(1), "tree": tree}, tmp_path / "file.pt")
    with pytest.raises(CkptlabError, match="entries among its weights"):
        ckptlab.open(tmp_path / "file.pt")


def test_settings_that_hold_themselves(tmp_path):
    settings = {"name": "run"}
    settings["self"] = settings
    torch.save({"model": {"w": torch.ones(1)}, "settings": settings}, tmp_path / "file.pt")
    assert ckptlab.open(tmp_path / "file.pt").metadata["settings"]["self"]["name"] == "run"


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"dp_world_size": 10**9}, "ranks"),
        ({"num_experts": [10**12]}, "experts"),
        ({"universal_checkpoint_info": {"tp_replicated_parameter_patterns": ["(a+)+$"]}}, "too intricate"),
    ],
)
def test_deepspeed_settings_that_ask_too_much(tmp_path, state, message):
    torch.save({"module": {"w": torch.ones(2)}, **state}, tmp_path / "mp_rank_00_model_states.pt")
    with pytest.raises(CkptlabError, match=message):
        ckptlab.open(tmp_path)


def test_the_standard_unpickler_is_left_as_it_was():
    assert pickle._Unpickler.dispatch[pickle.TUPLE[0]] is pickle._Unpickler.load_tuple


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["dcp-fsdp2-dp2-tp2", "megatron-dist-moe-ep2"])
def test_metadata_is_never_held_whole(tmp_path, name):
    copy = case(name).copy(tmp_path)
    os.truncate(copy.file(".metadata"), 2**30)  # torch reads the pickle at its start, and no more
    assert peak_bytes(copy.open) < 2**27
    os.truncate(copy.file(".metadata"), 3 * 2**30)
    with pytest.raises(CkptlabError, match=r"\.metadata has 3.* is not read"):
        copy.open()


def test_a_zip_directory_past_the_limit(tmp_path):
    size = 2**30 + 2**20
    with open(tmp_path / "file.pt", "wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(size + 4)
        file.write(struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, size, 4, 0))
    with pytest.raises(CkptlabError, match=r"file\.pt has a header field of over"):
        ckptlab.open(tmp_path / "file.pt")
