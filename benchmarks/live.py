"""The explorer in a real browser, on a JupyterLab of its own."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import CKPTLAB, synthetic_zero
from playwright.sync_api import Locator, expect, sync_playwright

PATIENCE_MS = 120_000
PRIVATE_FOLDERS = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "XDG_CACHE_HOME")


def hollow_70b(scratch: Path) -> Path:
    return synthetic_zero(scratch / "llama-70b", "--dp", 1024, "--stage", 3, "--size", "70b", "--hollow")


@contextmanager
def live_explorer(folder: Path) -> Iterator[Locator]:
    environment = os.environ | {name: str(folder / f".{name}") for name in PRIVATE_FOLDERS}
    command = [*CKPTLAB, "lab", "--no-browser", "--port=0"]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.strip() for line in server.stdout if "http://" in line)
            with sync_playwright() as playwright:
                chromium = shutil.which("chromium") or shutil.which("chromium-browser")
                browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
                page = browser.new_page(viewport={"width": 1400, "height": 2300})
                page.on("pageerror", lambda error: print("Page error:", error))
                page.set_default_timeout(PATIENCE_MS)
                expect.set_options(timeout=PATIENCE_MS)
                page.goto(url)
                page.locator(".treemap .slice").first.wait_for()
                yield page.locator(".ckptlab-explorer")
        finally:
            server.terminate()


def choose(app: Locator, path: Path) -> None:
    """Returns once the tab in front has been given the checkpoint."""
    field = app.get_by_label("Path", exact=True)
    field.fill(str(path))
    field.press("Enter")
    until(app, "(app, path) => [...app.querySelectorAll('pre')].some((one) => one.innerText.includes(path))", str(path))


def until(app: Locator, condition: str, argument: object = None) -> None:
    """Looks on every frame, where Playwright's own waits slow to twice a second."""
    explorer = "document.querySelector('.ckptlab-explorer')"
    app.page.wait_for_function(f"(argument) => ({condition})({explorer}, argument)", arg=argument)


def settle(app: Locator) -> None:
    until(app, "(app) => ![...app.querySelectorAll('.ckptlab-stale')].some((one) => one.offsetParent)")


def show_tab(app: Locator, title: str) -> None:
    app.get_by_role("tab", name=title).click()
    app.locator(".ckptlab-tab .ckptlab-code:visible").wait_for()
    settle(app)


def slider(app: Locator, label: str) -> Locator:
    return app.locator(".widget-slider", has_text=label).get_by_role("slider")
