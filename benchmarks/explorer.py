"""Time the explorer in Chromium, from a click or a key to what is drawn, on a hollow 70B checkpoint of 1,024 ranks."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from harness import CKPTLAB, arguments, machine, measure
from live import choose, hollow_70b, live_explorer, settle, show_tab, slider, until
from playwright.sync_api import Locator

from ckptlab import bundled

SHOWS = """(app, [selector, text]) =>
    [...app.querySelectorAll(selector)].some((one) => one.checkVisibility() && one.textContent.includes(text))"""
DRAWN = """(app, ranks) => [...app.querySelectorAll(".js-plotly-plot")].some((plot) =>
    plot.querySelector(".hm image") && plot.data[0].x.at(-1).endsWith(ranks - 1)) &&
    [...app.querySelectorAll(".bars")].some((bars) => bars.querySelectorAll(".point").length === ranks)"""
Times = dict[str, list[float]]


def stopwatch(app: Locator, times: Times) -> Callable[..., None]:
    """Each lap waits for a condition, and records the time since this call."""
    started = time.perf_counter()

    def lap(name: str, condition: str, argument: object) -> None:
        until(app, condition, argument)
        times[name].append(time.perf_counter() - started)

    return lap


def one_round(app: Locator, large: Path, times: Times) -> None:
    show_tab(app, "Overview")
    lap = stopwatch(app, times)
    choose(app, large)
    lap("first view (5 s)", SHOWS, [".slicetext", "79"])
    settle(app)

    show_tab(app, "Tensors")
    app.get_by_role("button", name="Shards").click()
    until(app, SHOWS, ["th", "dp_rank"])
    settle(app)
    rows = app.locator(".ckptlab-rows:visible").inner_text().split()[-1]
    for name, control, expected in (
        ("page", 'button[aria-label="Next page"]', [".ckptlab-rows", "13 to 24"]),
        ("sort", 'th button:text-is("bytes")', [".ckptlab-rows", "1 to 12"]),
    ):
        target = app.locator(f"{control}:visible").element_handle()
        lap = stopwatch(app, times)
        target.dispatch_event("click")
        lap(f"{name} of {rows} rows (0.5 s for 100,000)", SHOWS, expected)
    lap = stopwatch(app, times)
    app.locator('input[type="search"]:visible').fill("q_proj master")
    lap(f"search of {rows} rows (0.5 s for 100,000)", SHOWS, [".ckptlab-rows", "filtered"])
    app.get_by_role("button", name="Whole tensors").click()

    show_tab(app, "Reshape")
    until(app, DRAWN, 1024)
    slider(app, "Data parallel").focus()
    lap = stopwatch(app, times)
    app.page.keyboard.press("ArrowLeft")
    lap("a slider's problems (at once)", SHOWS, [".ckptlab-caption b", "dp=768"])
    lap("a slider's plots (2 s)", DRAWN, 768)
    choose(app, bundled.samples()["deepspeed-zero3"])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--large", type=Path, help="the hollow checkpoint, if it is made already")
    args, times = parser.parse_args(), defaultdict(list)
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        large = args.large or hollow_70b(Path(scratch))
        with live_explorer(Path(scratch)) as app:
            for _ in range(args.rounds):
                one_round(app, large, times)
        page = Path(scratch, "report.html")
        seconds = measure([*CKPTLAB, "report", large, page]).seconds
        times[f"HTML report of {page.stat().st_size / 1e6:.1f} MB (10 s, 15 MB)"].append(seconds)
    print(f"{'(target)':52}{'median s':>9}{'worst s':>9}")
    for name, seconds in times.items():
        print(f"{name:52}{statistics.median(seconds):9.2f}{max(seconds):9.2f}")


if __name__ == "__main__":
    main()
