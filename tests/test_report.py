import csv
import json

import pandas as pd
import pytest

from ckptlab.errors import CkptlabError
from ckptlab.report import Contents, csv_folder, page, write_report
from ckptlab.storage.sink import Protected

MARKUP = '</script><img src="x">'


def contents(names=("a.weight", "b.weight")):
    tensors = pd.DataFrame({"name": names, "shape": [(3, 4)] * len(names), "bytes": 2**53 + 1})
    ranks = pd.DataFrame({"rank": pd.array([0, None], "Int64"), "weight_bytes": [10, 20], "bytes": [10, 20]})
    traffic = pd.DataFrame(columns=["rank", "op", "wire_bytes"])
    traffic.attrs["notes"] = [f"Pipeline traffic is not modelled. {MARKUP}"]
    frames = {"tensors": tensors, "ranks": ranks, "traffic": traffic}
    return Contents(MARKUP, {"Format": MARKUP}, [f"QKV is fused per head. {MARKUP}"], frames)


def write(path, report=None, overwrite=False):
    return write_report(path, report or contents(), protect=Protected(), overwrite=overwrite)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_page_holds_everything_and_plotly_once(tmp_path):
    text = write(tmp_path / "report.html").read_text()
    for expected in (
        "QKV is fused per head.",
        "Pipeline traffic is not modelled.",
        "b.weight",
        "9,007,199,254,740,993",
    ):
        assert expected in text
    assert text.count("* plotly.js v") == 1
    assert text.count("<div data-figure=") == 2


def test_names_stay_text_in_the_page(tmp_path):
    text = write(tmp_path / "report.html", contents([MARKUP])).read_text()
    assert '<img src="x">' not in text
    assert "<td>&lt;/script&gt;&lt;img" in text


def test_a_table_that_is_cut_short_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_ROWS", 2)
    text = write(tmp_path / "report.html", contents(["one.w", "two.w", "three.w"])).read_text()
    assert "first 2 of 3 rows" in text
    assert "two.w" in text
    assert "three.w" not in text


def test_csv_holds_every_row_as_exact_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_folder, "ROWS_AT_ONCE", 2)
    folder = write(tmp_path / "report", contents(list("abcde")))
    expected = [{"name": name, "shape": "[3, 4]", "bytes": "9007199254740993"} for name in "abcde"]
    assert rows_of(folder / "tensors.csv") == expected
    assert [row["rank"] for row in rows_of(folder / "ranks.csv")] == ["0", ""]
    assert (folder / "traffic.csv").read_text() == "rank,op,wire_bytes\n"


def test_the_manifest_holds_what_is_not_a_table(tmp_path):
    manifest = json.loads((write(tmp_path / "report") / "manifest.json").read_text())
    assert (manifest["version"], manifest["summary"]) == (1, {"Format": MARKUP})
    assert manifest["assumptions"] == contents().assumptions
    assert manifest["tables"]["traffic"]["notes"] == contents().frames["traffic"].attrs["notes"]


def test_names_are_never_formulas(tmp_path):
    risky, harmless = ["=1+1", "+1", "-1", "@A1", "\t=1", "'quoted"], ["a,=1", "a\r=1", "a\n=1"]
    folder = write(tmp_path / "report", contents(risky + harmless))
    assert [row["name"] for row in rows_of(folder / "tensors.csv")] == [f"'{name}" for name in risky] + harmless


def test_an_unknown_extension_lists_the_choices(tmp_path):
    with pytest.raises(CkptlabError, match=r"no \.pdf format.*\.html.*CSV"):
        write(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())


def test_a_report_replaces_a_file_only_when_asked(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("mine")
    with pytest.raises(CkptlabError, match="already exists"):
        write(path)
    assert path.read_text() == "mine"
    assert write(path, overwrite=True).read_text().startswith("<!doctype html>")


def test_a_report_is_never_written_into_its_source(tmp_path):
    with pytest.raises(CkptlabError, match="source"):
        write_report(tmp_path / "report.html", contents(), protect=Protected((str(tmp_path),)), overwrite=True)
    assert not list(tmp_path.iterdir())
