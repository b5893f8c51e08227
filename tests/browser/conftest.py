"""Real Chromium, on a real JupyterLab that `ckptlab lab` started."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from driving import enter, shown
from playwright.sync_api import expect, sync_playwright

import ckptlab
from ckptlab import bundled

SAMPLES = bundled.samples()
# On a loaded machine anywidget's 2 s timer fires. The explorer recovers, but anywidget logs a page error.
PATIENT_TIMERS = "{ const old = AbortSignal.timeout; AbortSignal.timeout = (ms) => old.call(AbortSignal, ms * 60) }"
PATIENCE_MS = 60_000  # only a failing test waits this long
QUIET = "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic"
PRIVATE_FOLDERS = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")


@dataclass
class Lab:
    process: subprocess.Popen
    folder: Path
    runtime: Path
    printed: str

    @property
    def url(self):
        return next(word for word in self.printed.split() if word.startswith("http://"))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture(scope="module")
def lasting_page(browser):
    """For tests that share a notebook, which is slow to load."""
    with watched_page(browser) as page:
        yield page


@contextmanager
def watched_page(browser):
    """A page that fails its test on any script error, and on any request that would leave the machine."""
    faults = []

    def is_remote(url):
        return urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname != "127.0.0.1"

    def refuse(route):
        faults.append(f"request to {route.request.url}")
        route.abort()

    page = browser.new_page(viewport={"width": 1360, "height": 1200})
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: faults.append(error.stack or error.message))
    page.route(is_remote, refuse)
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="session")
def start_lab(tmp_path_factory):
    @contextmanager
    def start(*arguments):
        folder, home = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("jupyter")
        command = [sys.executable, "-m", "ckptlab", "lab", *map(str, arguments), "--no-browser", "--port", "0"]
        environment = os.environ | {name: str(home / name) for name in PRIVATE_FOLDERS}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                printed = ""
                while "Ctrl-C" not in printed:
                    line = process.stdout.readline()
                    assert line, f"ckptlab lab ended after printing: {printed}"
                    printed += line
                yield Lab(process, folder, home / "JUPYTER_RUNTIME_DIR", printed)
            finally:
                process.send_signal(signal.SIGTERM)

    return start


@pytest.fixture(scope="module")
def lab(start_lab):
    with start_lab(SAMPLES["deepspeed-zero3-lora"]) as lab:
        yield lab


@pytest.fixture(scope="module")
def app(lab, lasting_page):
    lasting_page.add_init_script(PATIENT_TIMERS)
    lasting_page.goto(lab.url)
    app = lasting_page.locator(".ckptlab-explorer")
    expect(app.locator(".treemap .slice").first).to_be_visible()  # with no keystroke
    expect(app.locator(".ckptlab-code:visible")).to_contain_text("deepspeed-zero3-lora")
    return app


@pytest.fixture
def visit(app, tmp_path):
    """Opens a copy, so that its path in the page proves that the page has caught up."""

    def visit(source):
        path = shutil.copytree(SAMPLES[source], tmp_path / source) if source in SAMPLES else source
        enter(app, "Path", path)
        expect(shown(app, ".ckptlab-tab .ckptlab-code")).to_contain_text(str(path))
        expect(shown(app, ".ckptlab-header dd[data-mark]")).to_be_visible()
        return ckptlab.open(path)

    return visit
