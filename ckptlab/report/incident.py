"""What the report of a run holds: the verdict, the timeline and the findings."""

from collections.abc import Callable, Mapping

import pandas as pd
from plotly.graph_objects import Figure

from ckptlab.basics.units import format_bytes, plural
from ckptlab.report.contents import Coverage, ReportContents

MOST_EXPERT_PLOTS = 3
FACTS = ("suspect_step", "suspect_layer", "newest_good_step", "newest_good", "share")
STEPS_FIRST = ["step", "verdict", "newest_good", "can_resume", "loss", "learning_rate", "grad_norm", "checked"]


def incident_report(
    path: str,
    summary: Mapping[str, str],
    frames: Mapping[str, pd.DataFrame],
    timeline: Callable[[str, str | None], Figure],
) -> ReportContents:
    """`frames` are a run's findings, steps, history and log. `timeline` draws a measure, of all layers or of one."""
    findings, steps = frames["findings"], frames["steps"]
    verdict, assumed = findings.attrs, (text for texts in steps.attrs["assumptions"].values() for text in texts)
    summary = {**summary, "Size on disk": format_bytes(steps["bytes"].sum())}
    suspect, layer, good = verdict["suspect_step"], verdict["suspect_layer"], verdict["newest_good_step"]
    if suspect is not None:
        summary["Went wrong at"] = f"step {suspect:,}" + f", layer {layer}" * (layer is not None)
    summary["Newest good" if suspect is None else "Go back to"] = "none" if good is None else f"step {good:,}"

    figures = [timeline("relative_update", None)] + ([timeline("max_abs", None)] if len(frames["history"]) else [])
    with_experts = findings.loc[findings["expert"].notna(), "layer"].unique()[:MOST_EXPERT_PLOTS]
    figures += [timeline("relative_update", layer) for layer in with_experts]
    return ReportContents(
        "run",
        path,
        summary,
        {"path": path} | {key: verdict[key] for key in FACTS},
        list(dict.fromkeys(assumed)),
        {**frames, "steps": steps[[*STEPS_FIRST, *steps.columns.drop(STEPS_FIRST)]]},
        coverage=_coverage(frames["history"]),
        timeline=figures,
    )


def _coverage(history: pd.DataFrame) -> Coverage:
    read, steps = history.attrs, plural(history["step"].nunique(), "step")
    meaning = (
        f"The steps were held against the run's own trend, from {read['read']}. Checksums and replicas were not "
        "checked; a deep check of the step that you restart from does that."
    )
    if read["sampled"]:
        return Coverage("sample", f"a {100 * read['share']:g}% sample of {steps}", meaning)
    return Coverage("every value", f"every value of {steps}", meaning)
