"""What holds of every dataframe."""

import os
import shutil

import pandas as pd
import pytest

import ckptlab
from ckptlab import bundled
from ckptlab.basics.units import parse_bytes

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
SAMPLES = bundled.samples()


def test_a_column_with_no_value_keeps_its_dtype():
    ck = ckptlab.open(SAMPLES["deepspeed-zero2"])
    programs, text = ckptlab.open_programs(bundled.programs()), ck.tensors["name"].dtype
    reasons = ck.layouts(1, illegal=True)["reason"]
    unfilled = [ck.files["link_to"], ck.check()["file"], programs.owners["cast_of"], programs.check()["code"], reasons]
    unfilled += [ck.reshape(dp=1).traffic()["op"], ck.stats([])["name"]]
    assert [(column.isna().all(), column.dtype) for column in unfilled] == [(True, text)] * len(unfilled)
    assert pd.concat([ck.check(), programs.check()]).dtypes.equals(ck.check().dtypes)


def test_a_name_that_is_not_utf8_is_listed_and_reported(tmp_path):
    run = shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / os.fsdecode(b"caf\xe9"))
    (run / os.fsdecode(b"r\xe9sum\xe9.txt")).write_text("notes")
    assert r"r\udce9sum\udce9.txt" in ckptlab.open(run).files["file"].tolist()
    next(run.rglob("*pp_rank_1_*optim_states.pt")).unlink()
    assert r"caf\udce9" in ckptlab.check(run)["message"][0]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80GB", 80 * 10**9),
        (" 1.5 gib ", 3 * 2**29),
        ("7B", 7),
        ("4096", 4096),
        ("5G", 5 * 10**9),
        ("iB", None),
        ("", None),
    ],
)
def test_a_size_in_words(text, size):
    assert parse_bytes(text) == size
