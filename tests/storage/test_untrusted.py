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
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ckptlab
from ckptlab import CkptlabError
from ckptlab.storage.containers.unpickling import unpickle

HUGE = (2**40).to_bytes(8, "little")


def with_pickle(tmp_path, edit):
    """A real torch.save file whose pickle went through `edit`."""
    buffer = io.BytesIO()
    torch.save({"w": torch.ones(3, 5)}, buffer)
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(tmp_path / "file.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return tmp_path / "file.pt"


GREEDY = {
    "deep tuple": b"})" + b"\x85" * 200_000 + b"Ns",
    "deep tuple of integers": b"}K\x01" + b"\x85q\0" * 200_000 + b"Ns",
    "deep tuple through the memo": b"})q\0" + b"0(K\x01h\0tq\0" * 200_000 + b"Ns",
    "deep tuple through calls": b"}cbuiltins\ntuple\nq\0" + b"(h\0]" * 50_000 + b"N" + b"ao" * 50_000 + b"Ns",
    "deep size": b"}ctorch\nSize\nq\0" + b"(h\0]" * 50_000 + b"K\0" + b"ao" * 50_000 + b"Ns",
    "doubling tuple": b"})" + b"2\x86" * 80 + b"Ns",
    "doubling frozensets": b"}" + (b")q\0" + b"0(h\0K\x01\x86h\0K\x02\x86\x91q\0" * 45 + b"Ns") * 2,
    "bytearray": b"\x96" + HUGE,
    "bytes": b"\x8e" + HUGE,
    "call of bytes": b"cbuiltins\nbytes\n\x8a\x08" + HUGE + b"\x85R",
    "extension": b"\x82\x01",
    "state on our function": b"ctorch._utils\n_rebuild_tensor_v2\nN}X\x08\0\0\0__call__Ns\x86b",
}


@pytest.mark.parametrize("body", GREEDY.values(), ids=GREEDY)
def test_a_pickle_that_asks_too_much(tmp_path, body):
    with pytest.raises(CkptlabError, match=r"file\.pt is not a whole pickle"):
        ckptlab.open(with_pickle(tmp_path, lambda _: b"\x80\x02" + body + b"."))


@pytest.mark.parametrize("put", [b"r\xff\xff\xff\x0f", b"r\0\0\x80\0", b"p268435455\n"])
def test_a_far_memo_slot_costs_nothing(put):
    def load():
        with pytest.raises(CkptlabError, match="more memo slots"):
            unpickle(io.BytesIO(b"\x80\x02K\x07" + put + b"."), "memo")

    assert peak_bytes(load) < 10**6


@pytest.mark.parametrize("length", [2**18, 2**20])
def test_a_large_pickle_has_as_many_memo_slots_as_bytes_and_no_more(length):
    def load(*slots):
        puts = b"".join(b"r" + struct.pack("<I", slot) for slot in slots)
        return unpickle(io.BytesIO(b"\x80\x02" + b"N0" * (length // 2) + b"K\x07" + puts + b"."), "memo")

    assert load(2**16, length - 1, length) == 7
    with pytest.raises(CkptlabError, match="more memo slots"):
        load(2**16, length + 100)


def test_a_frame_that_ends_within_an_opcode_hides_nothing():
    hidden = b"\0\0\0\0Nr\xff\xff\xff\x0f."
    data = b"\x80\x04\x95\x03" + bytes(7) + b"B" + struct.pack("<I", len(hidden)) + hidden + b"."
    assert unpickle(io.BytesIO(data), "frame") == hidden


LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=200) | st.booleans()
KEYS = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=5).map(tuple) | st.frozensets(inner), max_leaves=8)


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(KEYS, st.lists(KEYS, max_size=3), max_size=4), st.integers(0, 5))
def test_sound_pickles_load_as_they_are_and_one_after_another(value, protocol):
    stream = io.BytesIO(pickle.dumps([value, value], protocol) * 2 + b"tail")
    assert [unpickle(stream, "sound") for _ in range(2)] == [[value, value]] * 2
    assert stream.read() == b"tail"


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_pickle_of_many_objects_and_long_values(protocol):
    value = [(str(number), (number, 2**40)) for number in range(25_000)] + ["long" * 50_000]
    assert unpickle(io.BytesIO(pickle.dumps(value + value[-9:], protocol)), "long") == value + value[-9:]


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
    saved = {"name": "run"}
    saved["self"] = saved
    torch.save({"model": {"w": torch.ones(1)}, "settings": saved}, tmp_path / "file.pt")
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
