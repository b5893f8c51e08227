"""A report as one HTML file that needs no network."""

import jinja2

from ckptlab import plots
from ckptlab.plots.browser import draw_script, plotly_script
from ckptlab.report.cells import columns_of
from ckptlab.report.contents import CAPTIONS, Contents

MOST_ROWS = 4_000  # of a table: every tensor of a 70B model, in a page still small enough to send


def html_page(contents: Contents) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ckptlab.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    frames = contents.frames
    figures = [plots.rank_sizes(frames["ranks"]), plots.traffic(frames["traffic"])]
    tables = [
        {
            "name": name,
            "caption": CAPTIONS.get(name, ""),
            "notes": frame.attrs.get("notes", ()),
            "rows": len(frame),
            "shown": min(len(frame), MOST_ROWS),
            "columns": columns_of(frame.head(MOST_ROWS)),
        }
        for name, frame in frames.items()
    ]
    page = environment.get_template("report.html").render(
        contents=contents,
        figures=[figure.to_json() for figure in figures],
        tables=tables,
        plotly_script=plotly_script().decode(),
        draw_script=draw_script(),
    )
    return page.encode(errors="backslashreplace")
