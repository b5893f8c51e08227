"""What the commands print: tables for people, and JSON for programs."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ckptlab.basics.display import printable
from ckptlab.basics.units import format_bytes, plural
from ckptlab.storage.urls import without_secrets

JSON_VERSION = 1
MOST_OF_A_CODE = 10
JSON_ROWS, TEXT_ROWS = 20_000, 200_000  # of a page of shards; as text, each page has its own heading


def _strict(value: Any) -> Any:
    """Replace infinities and NaN by text. JSON has none, and DeepSpeed's settings do."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _pages(table: Any, rows: int) -> Iterable[Any]:
    """Return a frame as one page, and `Shards` as several."""
    import pandas as pd

    return [table] if isinstance(table, pd.DataFrame) else table.pages(rows)


def _print_json(facts: Mapping[str, Any], tables: Mapping[str, Any]) -> None:
    """Print one indented document, a page of rows at a time."""
    print(json.dumps(_strict({"version": JSON_VERSION, **facts}), indent=1, default=str).removesuffix("\n}"), end="")
    for name, table in tables.items():
        print(f",\n {json.dumps(name)}: [", end="")
        for number, page in enumerate(_pages(table, JSON_ROWS)):
            rows = json.dumps(json.loads(page.to_json(orient="records")), indent=1)[1:-1].rstrip()
            print("," * bool(number) + rows.replace("\n", "\n "), end="")
        print("\n ]" if len(table) else "]", end="")
    print("\n}")


def _table(frame: Any, most: int | None) -> str:
    import pandas as pd

    def cell(column: str, value: Any) -> str:
        if not isinstance(value, tuple) and pd.isna(value):
            return "-"
        if column.endswith("bytes"):
            return format_bytes(value)
        return f"{value:,}" if column in ("parameters", "numel") else printable(str(value))

    if frame.empty:
        return "none"
    shown = frame.head(most) if most else frame
    cells = {printable(column): [cell(column, value) for value in shown[column]] for column in shown}
    rest = f"\n... and {len(frame) - len(shown):,} more rows; --json prints them all" * (len(shown) < len(frame))
    return pd.DataFrame(cells).to_string(index=False) + rest


def records(frame: Any) -> list[dict[str, Any]]:
    """Return a frame's rows for JSON. pandas' own `to_json` would round small numbers to 0."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def rounded(frame: Any, digits: int = 4) -> Any:
    """Return a frame whose floats are text of that many digits."""
    floats = frame.select_dtypes("float")
    return frame.assign(**{name: floats[name].map(f"{{:.{digits}g}}".format, "ignore") for name in floats})


def show(args: argparse.Namespace, subject: object, tables: Mapping[str, Any], in_full: bool, **facts: Any) -> None:
    if args.json:
        _print_json(facts, tables)
        return
    print(subject)
    for name, table in tables.items():
        if name != "problems":  # the subject prints them
            print(f"\n{name.capitalize()}")
            for page in _pages(table, TEXT_ROWS):
                print(_table(page, None if in_full else 40))


def findings_text(path: str, findings: Any, deep: bool) -> str:
    counts = [plural(int((findings["severity"] == severity).sum()), severity) for severity in ("error", "warning")]
    lines = [
        f"{path}: {' and '.join(counts)}, " + ("from every byte" if deep else "from headers; --deep reads the rest"),
        findings.attrs["resume"],
    ]
    return "\n".join(map(printable, [*lines, *_by_code(findings)]))


def _by_code(findings: Any) -> list[str]:
    lines = []
    for (severity, code), messages in findings.groupby(["severity", "code"], sort=False)["message"]:
        lines += ["", f"{severity}: {code}", *(f"  {message}" for message in messages[:MOST_OF_A_CODE])]
        if len(messages) > MOST_OF_A_CODE:
            lines.append(f"  ... and {len(messages) - MOST_OF_A_CODE:,} more; --json prints them all")
    return lines


def _restart_columns(steps: Any) -> dict[str, Any]:
    return {
        "can_resume": steps["can_resume"].map({True: "yes", False: "no"}),
        "newest_good": ["*" * newest for newest in steps["newest_good"]],
    }


def run_text(path: str, steps: Any, findings: Any) -> str:
    figures = {name: steps[name].map("{:.4g}".format, "ignore") for name in ("loss", "learning_rate", "grad_norm")}
    shown = steps[["step"]].assign(**figures, verdict=steps["verdict"]).dropna(axis=1, how="all")
    shown = shown.assign(**_restart_columns(steps))
    verdict = findings.attrs["verdict"]
    others = findings[[message not in verdict for message in findings["message"]]] if len(findings) else findings
    head = printable(f"{path}: {plural(len(steps), 'step')}")
    return "\n".join([head, _table(shown, None), *map(printable, [*_by_code(others), "", verdict])])


def scan_text(folder: str, rows: Any) -> str:
    from ckptlab.api.step_names import folder_of

    lines = [printable(f"{folder}: {plural(len(rows), 'checkpoint')}")]
    if not set(rows["checked"]) <= {"every byte"}:
        lines[0] += ", from headers and spot checks; --deep reads the rest"
    for run, steps in rows.groupby("run", sort=False):
        shown = steps.drop(columns=["run", "reason", "can_resume", "newest_good"]).dropna(axis=1, how="all")
        shown["path"] = [path.removeprefix(f"{folder_of(run)}/") for path in steps["path"]]
        reasons = (f"  {printable(why)}" for why in steps["reason"].dropna())
        lines += ["", printable(run), _table(shown.assign(**_restart_columns(steps)), None), *reasons]
    return "\n".join(lines)


def say(kind: str, message: object) -> None:
    print(f"ckptlab: {kind}: {printable(without_secrets(str(message)))}", file=sys.stderr)
