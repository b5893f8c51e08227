"""A JupyterLab server as a child process, on loopback and behind its token."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote

from jupyter_core.paths import jupyter_runtime_dir

from ckptlab.errors import CkptlabError

START_SECONDS, STOP_SECONDS = 180, 20
FLAGS = (
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--log-level=WARN",
    # These three would each ask the internet for something.
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        """Waits until `process` is serving."""
        self._process, self._log = process, log
        self._runtime = Path(jupyter_runtime_dir())
        self.redirect_file = self._runtime / f"jpserver-{process.pid}-open.html"
        started = time.time()
        # Jupyter writes this file last. An older one is from a killed server that had the same process id.
        self._wait_until(lambda: self.redirect_file.exists() and self.redirect_file.stat().st_mtime > started - 60)
        info = json.loads((self._runtime / f"jpserver-{process.pid}.json").read_text())
        self.url: str = info["url"]
        self.port: int = info["port"]
        self.token: str = info["token"]
        self._wait_until(self._is_listening)  # it writes its files a moment before it listens

    def address_of(self, notebook: Path) -> str:
        return f"{self.url}{_route(notebook)}?token={self.token}"

    def start_kernel(self, notebook: Path) -> Path:
        """Start the kernel that the page will join when it opens `notebook`. Returns its connection file."""
        session = {"path": notebook.name, "name": notebook.name, "type": "notebook", "kernel": {"name": "python3"}}
        request = urllib.request.Request(
            f"{self.url}api/sessions", json.dumps(session).encode(), {"Authorization": f"token {self.token}"}
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with without_proxy.open(request, timeout=START_SECONDS) as response:
                return self._runtime / f"kernel-{json.load(response)['kernel']['id']}.json"
        except OSError as error:
            raise CkptlabError(f"JupyterLab did not start a kernel: {error}.") from error

    def wait(self) -> None:
        """Return when the server is shut down from its menu."""
        if self._process.wait() != 0:
            raise CkptlabError(f"JupyterLab stopped unexpectedly. {self._last_words()}")

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        started = time.time()
        while not ready():
            if self._process.poll() is not None or time.time() - started > START_SECONDS:
                raise CkptlabError(f"JupyterLab did not start. {self._last_words()}")
            time.sleep(0.1)

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if any("is not available" in line or "already in use" in line for line in lines):
            return "The port is in use: choose another with --port."
        return f"It said: {lines[-1]}" if lines else "It gave no reason."


@contextmanager
def running_server(notebook: Path, port: int | None, environment: Mapping[str, str]) -> Iterator[Server]:
    """Serve the folder of `notebook`. With no `port`, Jupyter takes 8888 or a free one near it."""
    command = [sys.executable, "-m", "jupyterlab", *FLAGS]
    command += [f"--ServerApp.root_dir={notebook.parent}", f"--LabApp.default_url=/{_route(notebook)}"]
    if port is not None:
        command += [f"--port={port}", "--ServerApp.port_retries=0"]
    environment = _for_jupyter(environment)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield Server(process, log)
        finally:
            _stop(process)


def _for_jupyter(environment: Mapping[str, str]) -> dict[str, str]:
    config = Path(__file__).with_name("jupyter_config")  # turns off a pop-up that would cover the explorer
    return {
        "JUPYTER_TOKEN": secrets.token_hex(24),  # even where a password is set, since `start_kernel` needs one
        **environment,
        "JUPYTER_PREFER_ENV_PATH": "1",  # this environment's "python3" kernel, which has ckptlab
        "JUPYTER_CONFIG_PATH": os.pathsep.join(filter(None, [environment.get("JUPYTER_CONFIG_PATH"), str(config)])),
    }


def _route(notebook: Path) -> str:
    """Return the route of the single-document view, which has no file browser and so the full width."""
    return f"doc/tree/{quote(notebook.name)}"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.kill()
        process.wait()
