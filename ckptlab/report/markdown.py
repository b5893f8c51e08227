"""A report as Markdown, short enough to paste into a ticket."""

import re
from collections.abc import Iterable, Iterator

from ckptlab.basics.display import printable
from ckptlab.report.cells import columns_of
from ckptlab.report.contents import ReportContents, label

MOST_ROWS = 100
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Markup anywhere; an underscore at the edge of a word; what makes a bare link; what would start a list.
MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+]", re.IGNORECASE)


def markdown_page(contents: ReportContents) -> bytes:
    return ("\n\n".join(_blocks(contents)) + "\n").encode()


def _blocks(contents: ReportContents) -> Iterator[str]:
    yield f"# {contents.heading}: {_literal(contents.title)}"
    yield _bullets(f"{name}: {value}" for name, value in {**contents.summary, "Findings": contents.verdict}.items())
    if contents.conclusion:
        yield _literal(contents.conclusion)
    yield "## Assumptions"
    yield _bullets(contents.assumptions) or "None was needed."
    yield from map(_literal, contents.gaps)
    for name in contents.frames:
        yield f"## {label(name)}"
        yield _literal(contents.scope) if name == "findings" else contents.caption(name)
        yield from map(_literal, contents.notes(name, MOST_ROWS))
        yield _table(contents, name)


def _bullets(texts: Iterable[str]) -> str:
    return "\n".join(f"- {_literal(text)}" for text in texts)


def _table(contents: ReportContents, name: str) -> str:
    if contents.frames[name].empty:
        return "None."
    columns = columns_of(contents.frames[name].head(MOST_ROWS))
    cells = [
        [_literal(column["name"]), "--:" if column["numeric"] else "---", *map(_literal, column["cells"])]
        for column in columns
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*cells, strict=True))


def _literal(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", printable(text)).translate(ENTITIES)
