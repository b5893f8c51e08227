"""Predicted traffic, held to the collectives that the real runs made."""

import json
from collections import Counter

import pytest
from cases import CASES, case

from ckptlab import CkptlabError

RECORDED = [one for one in CASES if one.name.startswith("ds-") and (one.folder / "traffic.json").exists()]
SCALAR_BYTES = 8  # overflow flags and norms are not modelled


@pytest.mark.parametrize("source", RECORDED, ids=lambda one: one.name)
def test_payloads_equal_the_recorded_ones_to_the_byte(source):
    recorded = Counter()
    for call in json.loads((source.folder / "traffic.json").read_text())["calls"]:
        if call["payload_bytes"] > SCALAR_BYTES or call["op"] != "all_reduce":
            recorded[call["rank"], call["op"]] += call["payload_bytes"]
    frame = source.open().traffic()
    assert frame.groupby(["rank", "op"])["payload_bytes"].sum().to_dict() == recorded
    assert frame.attrs["notes"] == []


def test_stage_2_reduces_in_every_micro_step_and_a_ring_sends_it_twice():
    rows = case("ds-zero2-bf16-dp4-accum2").open().traffic(accumulation=5).set_index(["rank", "op"])
    assert rows.loc[0, "all_reduce"]["payload_bytes"] == 5 * 29700
    assert rows.loc[0, "all_reduce"]["wire_bytes"] == 5 * 29700 * 2 * 3 // 4


@pytest.mark.parametrize(("name", "text"), [("hf-trainer", "huggingface"), ("ds3d-plain-pp3-dp2", "pp=3")])
def test_what_is_not_modelled_is_said(name, text):
    assert text in case(name).open().traffic().attrs["notes"][0]


def test_an_impossible_setting():
    with pytest.raises(CkptlabError, match="accumulation=0"):
        case("ds-zero2-bf16-dp4-accum2").open().traffic(accumulation=0)
