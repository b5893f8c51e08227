import csv
import json
import math
import shutil
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from sweeps import sweep

import ckptlab
from ckptlab import bundled
from ckptlab.cli import main
from ckptlab.errors import CkptlabError
from ckptlab.report import ReportContents, markdown, page, values, workbook, write_report
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected

MARKUP = '</script><img src="x">'
EXTENSIONS = [".html", ".xlsx", ".md", ".json", ".csv", ".parquet", ""]
SAMPLES = bundled.samples()


def contents(names=("a.weight", "b.weight"), **more):
    findings = pd.DataFrame({"severity": ["error"], "code": ["cut"], "message": [f"A file is cut. {MARKUP}"]})
    tensors = pd.DataFrame({"name": pd.Series(names, dtype=object), "shape": [(3, 4)] * len(names), "bytes": 2**53 + 1})
    ranks = pd.DataFrame({"rank": pd.array([0, None], "Int64"), "weight_bytes": [10, 20], "bytes": [10, 20]})
    traffic = pd.DataFrame(columns=["rank", "op", "wire_bytes"])
    traffic.attrs["notes"] = [f"Pipeline traffic is left out. {MARKUP}"]
    layers = pd.DataFrame({"layer": ["head"], "pp_rank": [0]})
    frames = {"findings": findings, "layers": layers, "tensors": tensors, "ranks": ranks, "traffic": traffic} | more
    return ReportContents("checkpoint", MARKUP, {"Format": MARKUP}, {}, [f"QKV is fused per head. {MARKUP}"], frames)


def write(path, report=None, overwrite=False):
    return write_report(Output(path, overwrite), report or contents(), Protected())


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def strict_json(path):
    return json.loads(path.read_bytes(), parse_constant=pytest.fail)


def text_of(path):
    """What a reader sees beside the rows."""
    if path.suffix == ".xlsx":
        return str(list(openpyxl.load_workbook(path)["summary"].values))
    return (path / "manifest.json" if path.is_dir() else path).read_text()


def column_of(path, table, column):
    if path.suffix == ".xlsx":
        heading, *rows = openpyxl.load_workbook(path)[table].values
        return [row[heading.index(column)] for row in rows]
    if path.suffix == ".parquet":
        return pd.read_parquet(path / f"{table}.parquet")[column].tolist()
    rows = strict_json(path)["data"][table] if path.suffix == ".json" else rows_of(path / f"{table}.csv")
    return [row[column] for row in rows]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_every_format_says_what_is_assumed_and_left_out(tmp_path, extension):
    text = text_of(write(tmp_path / f"report{extension}", replace(contents(), left_out={"memory": "No such run."})))
    for expected in ("QKV is fused per head.", "Pipeline traffic is left out.", "No such run."):
        assert expected in text


@pytest.mark.parametrize("extension", [".xlsx", ".json", ".csv", ".parquet"])
def test_a_checkpoints_tables_read_back(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(values, "ROWS_AT_ONCE", 100)
    ck = ckptlab.open(SAMPLES["deepspeed-3d-gpt"])
    path, cast = ck.report(tmp_path / f"report{extension}"), str if extension == ".csv" else lambda value: value
    assert len(ck.shards) > 100
    for table, column in (("shards", "name"), ("shards", "bytes"), ("optimizer_groups", "lr"), ("files", "file")):
        assert column_of(path, table, column) == [cast(value) for value in getattr(ck, table)[column]]
    shapes = [json.loads(cell) if isinstance(cell, str) else cell for cell in column_of(path, "tensors", "shape")]
    assert list(map(tuple, shapes)) == list(ck.tensors["shape"])
    assert column_of(path, "findings", "message") == list(ck.check()["message"])


@pytest.mark.parametrize("name", sweep(SAMPLES, ["hf-sharded", "megatron-dist", "paddle-sharding"]))
def test_every_sample_has_a_typed_report(tmp_path, name):
    ck = ckptlab.open(SAMPLES[name])
    folder = ck.report(tmp_path / "report.parquet")
    manifest = strict_json(folder / "manifest.json")
    assert (manifest["version"], manifest["facts"]["format"], manifest["left_out"]) == (1, ck.format, {})
    for table in manifest["tables"].values():
        frame = pd.read_parquet(folder / table["file"])
        assert (len(frame), list(frame)) == (table["rows"], table["columns"])
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "ranks.parquet"), ck.ranks)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_a_plan_reports_its_new_layout(tmp_path, extension):
    plan = ckptlab.open(SAMPLES["deepspeed-3d-gpt"]).reshape(tp=1, dp=3)
    path = plan.report(tmp_path / f"plan{extension}")
    assert "on 6 ranks" in text_of(path)
    if extension not in (".html", ".md"):
        assert list(map(int, column_of(path, "ranks", "bytes"))) == list(plan.ranks["bytes"])


def test_a_layout_that_cannot_train_still_has_a_report(tmp_path):
    plan = ckptlab.open(SAMPLES["deepspeed-zero2"]).reshape(dp=3, ep=2)
    report = strict_json(plan.report(tmp_path / "plan.json"))
    assert "ep that divides dp" in report["left_out"]["traffic"]
    assert "error" in {row["severity"] for row in report["data"]["findings"]}


def test_a_rescued_checkpoint_reports_its_damage(tmp_path):
    run = shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "run")
    lost = next(run.glob("*/*rank_2*optim_states.pt"))
    lost.unlink()
    text = ckptlab.open(run, rescue=True).report(tmp_path / "report.html").read_text()
    assert '<span class="tag error">' in text
    assert lost.name in text


def test_the_page_holds_findings_exact_sizes_and_plotly_once(tmp_path):
    text = write(tmp_path / "report.html", contents([MARKUP])).read_text()
    for expected in ("1 error", "A file is cut.", "9,007,199,254,740,993", "<td>&lt;/script&gt;&lt;img"):
        assert expected in text
    assert '<img src="x">' not in text
    assert text.count("* plotly.js v") == 1


@pytest.mark.parametrize(("module", "extension"), [(page, ".html"), (markdown, ".md"), (workbook, ".xlsx")])
def test_a_table_that_is_cut_short_says_so(tmp_path, monkeypatch, module, extension):
    monkeypatch.setattr(module, "MOST_ROWS", 2)
    monkeypatch.setattr(workbook, "SAMPLE_ROWS", 2)
    path = write(tmp_path / f"report{extension}", contents(["one.w", "two.w", "three.w"]))
    assert "first 2 of 3 rows. A .parquet" in text_of(path)
    rows = column_of(path, "tensors (first 2)", "name") if module is workbook else text_of(path)
    assert "two.w" in rows
    assert "three.w" not in rows


@pytest.mark.parametrize("extension", [".xlsx", ".json", ".csv", ".parquet"])
def test_large_numbers_stay_exact_and_unknown_ones_empty(tmp_path, extension):
    path = write(tmp_path / f"report{extension}")
    assert {str(size) for size in column_of(path, "tensors", "bytes")} == {"9007199254740993"}
    known, unknown = column_of(path, "ranks", "rank")
    assert str(known) == "0"
    assert pd.isna(unknown) or unknown == ""
    assert column_of(path, "traffic", "op") == []


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_settings_of_any_type_and_broken_text_can_be_written(tmp_path, extension):
    settings = {"lr": [math.inf, math.nan], "mixed": [True, {"a": ()}], "betas": [(0.9, 1), None], "big": [2**70, 1]}
    path = write(tmp_path / f"report{extension}", contents(["a\ud800"], optimizer_groups=pd.DataFrame(settings)))
    if extension == ".json":
        first = {"lr": "inf", "mixed": True, "betas": [0.9, 1], "big": 2**70}
        second = {"lr": None, "mixed": {"a": []}, "betas": None, "big": 1}
        assert strict_json(path)["data"]["optimizer_groups"] == [first, second]
    if extension == ".parquet":
        assert column_of(path, "optimizer_groups", "mixed") == ["true", '{"a": []}']
    assert "\\ud800" in (text_of(path) if extension in (".html", ".md") else column_of(path, "tensors", "name")[0])


def test_names_are_never_formulas_in_csv(tmp_path):
    risky, harmless = ["=1+1", "+1", "-1", "@A1", "\t=1", "'quoted"], ["a,=1", "a\r=1", "a\n=1"]
    folder = write(tmp_path / "report", contents(risky + harmless))
    assert column_of(folder, "tensors", "name") == [f"'{name}" for name in risky] + harmless


def test_names_stay_text_in_excel(tmp_path):
    names = ["=1+1", "{=A1}", "https://example.com", "007", "<r><t>x</t></r>"]
    path = write(tmp_path / "report.xlsx", contents([*names, "x" * 40_000]))
    *cells, long = openpyxl.load_workbook(path)["tensors"]["A"][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(name, "s", None) for name in names]
    assert long.value.endswith(workbook.CUT_CELL)


def test_names_stay_text_in_markdown(tmp_path):
    names = [MARKUP, "a|b", "a\\|b", "*a* _b_ __c__ ~~d~~", "`a`", "![a](b)", "&amp;", "<http://a.b>", "q_proj"]
    text = write(tmp_path / "report.md", contents(names)).read_text()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} == {"text"}
    assert set(names) <= {span.content for span in spans}
    assert "| q_proj |" in text


def test_an_unknown_extension_lists_the_choices(tmp_path):
    with pytest.raises(CkptlabError, match=r"no \.pdf format.*\.html.*\.parquet"):
        write(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())


def test_a_report_replaces_a_file_only_when_asked(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("mine")
    with pytest.raises(CkptlabError, match="already exists"):
        write(path)
    assert path.read_text() == "mine"
    assert strict_json(write(path, overwrite=True))["format"] == "ckptlab-report"


def test_a_report_is_never_written_into_its_source(tmp_path):
    with pytest.raises(CkptlabError, match="source"):
        write_report(Output(tmp_path / "report.html", overwrite=True), contents(), Protected((str(tmp_path),)))
    assert not list(tmp_path.iterdir())


def test_the_command_reports_a_checkpoint_or_a_reshape(tmp_path, capsys):
    source, out = str(SAMPLES["deepspeed-3d-gpt"]), tmp_path / "report.json"
    assert main(["report", source, str(out)]) == 0
    assert (capsys.readouterr().out, strict_json(out)["kind"]) == (f"Wrote {out}\n", "checkpoint")
    assert main(["report", source, str(out), "--tp", "7"]) == 2
    assert main(["report", source, str(out), "--tp", "7", "--overwrite", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["errors"] > 0
    assert strict_json(out)["facts"]["topology"]["tp"] == 7
