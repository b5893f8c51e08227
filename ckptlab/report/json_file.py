"""A report as one strict JSON document: the manifest, and then `data`, with a row to a line."""

from collections.abc import Iterator

import pandas as pd

from ckptlab.report.contents import ReportContents
from ckptlab.report.values import as_json, converted


def json_document(contents: ReportContents) -> Iterator[bytes]:
    """In parts, since the pieces of a large job run to gigabytes."""
    yield as_json(contents.manifest(), indent=2).removesuffix("\n}").encode() + b',\n  "data": {'
    for index, name in enumerate(contents.frames):
        yield f"{',' if index else ''}\n    {as_json(name)}: [".encode()
        for batch, rows in enumerate(contents.pages(name)):
            yield f"{',' if batch else ''}{','.join(_records(rows))}".encode()
        yield b"\n    ]"
    yield b"\n  }\n}\n"


def _records(rows: pd.DataFrame) -> Iterator[str]:
    columns = [_members(name, values) for name, values in rows.items()]
    return (f"\n      {{{', '.join(members)}}}" for members in zip(*columns, strict=True))


def _members(name: str, values: pd.Series) -> list[str]:
    key = as_json(name)
    return converted(values, lambda value: f"{key}: {value if type(value) is int else as_json(value)}")
