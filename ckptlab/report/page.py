"""A report as one HTML file that needs no network."""

from collections.abc import Iterator
from typing import Any

import jinja2
from plotly.graph_objects import Figure

from ckptlab import plots
from ckptlab.basics.findings import SEVERITIES
from ckptlab.core.table import MASTER, WEIGHT
from ckptlab.plots.browser import draw_script, plotly_script
from ckptlab.plots.style import add_notes, take_notes
from ckptlab.report.cells import columns_of
from ckptlab.report.contents import ReportContents, label

MOST_ROWS = 5_000  # of a table: every tensor of a 70B model and the traffic of 1,024 ranks, in a page fit to send
MOST_LISTED = 12  # findings at the top of the page; their table has the rest


def html_page(contents: ReportContents) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ckptlab.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    findings = contents.frames["findings"]
    listed = findings[(findings["severity"] != "info") | (findings["code"] != "assumption")]
    no_fault = "fine" if contents.coverage.name.startswith("every") else "info"  # green is for what was read in full
    page = environment.get_template("report.html").render(
        contents=contents,
        gravest=next((severity for severity in SEVERITIES[:2] if severity in set(findings["severity"])), no_fault),
        findings=listed.head(MOST_LISTED).to_dict("records"),
        unlisted=max(len(listed) - MOST_LISTED, 0),
        timeline=[figure.to_json() for figure in contents.timeline],
        sections={
            "Values": [figure.to_json() for figure in _values(contents)],
            "Size": [figure.to_json() for figure in _sizes(contents)],
            "Estimates for training": [figure.to_json() for figure in _costs(contents)],
        },
        tables=[_table(contents, name) for name in contents.frames],
        plotly_script=plotly_script().decode(),
        draw_script=draw_script(),
    )
    return page.encode(errors="backslashreplace")


def _values(contents: ReportContents) -> Iterator[Figure]:
    if (stats := contents.frames.get("stats")) is not None:
        weights = stats[stats["state"].isin([WEIGHT, MASTER])]
        yield plots.stats_by_layer(weights.drop_duplicates("name", keep="last"))  # a master follows its weight
    if (changes := contents.frames.get("diff")) is not None:
        yield add_notes(figure := plots.diff_by_layer(changes), [*take_notes(figure), *contents.notes("diff")])


def _sizes(contents: ReportContents) -> Iterator[Figure]:
    frames = contents.frames
    if "ranks" not in frames:
        return
    if contents.kind == "plan":
        yield plots.before_after(frames["source_ranks"], frames["ranks"])
        yield plots.transfers(frames["transfers"])
    else:
        yield plots.rank_sizes(frames["ranks"])
    if frames["layers"]["pp_rank"].nunique() > 1:
        yield plots.layers(frames["layers"])


def _costs(contents: ReportContents) -> Iterator[Figure]:
    for name, plot in (("memory", plots.memory), ("traffic", plots.traffic)):
        if name in contents.frames:
            yield plot(contents.frames[name])


def _table(contents: ReportContents, name: str) -> dict[str, Any]:
    frame = contents.frames[name]
    return {
        "name": name,
        "label": label(name),
        "caption": contents.caption(name),
        "notes": contents.notes(name, MOST_ROWS),
        "rows": contents.rows(name),
        "shown": min(len(frame), MOST_ROWS),
        "columns": columns_of(frame.head(MOST_ROWS)),
    }
