"""`ckptlab lab`: start JupyterLab and land on the live explorer."""

import getpass
import os
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptlab.errors import CkptlabError
from ckptlab.launch.notebook import choose_folder, run_first_cell, write_copy
from ckptlab.launch.remote import environment_for
from ckptlab.launch.server import Server, running_server
from ckptlab.storage.folders import locate
from ckptlab.storage.urls import is_url

__all__ = ["lab"]


def lab(
    path: str | None = None,
    *,
    port: int | None = None,
    browser: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Serve the explorer on 127.0.0.1 until Ctrl-C, opened on a path, a URL or a sample. Returns the exit status."""
    if port is not None and not 0 <= port <= 65535:
        raise CkptlabError(f"There is no port {port}. Choose one from 1024 to 65535.")
    source = None if path is None else _locate(path, storage_options)
    environment = environment_for(source, storage_options)
    notebook = write_copy(choose_folder(source), source)
    print("Starting JupyterLab…", flush=True)
    try:
        with _signals_as_interrupts(), running_server(notebook, port, environment) as server:
            try:
                run_first_cell(notebook, server.start_kernel(notebook))
            except CkptlabError as error:
                print(f"{error}\nPress Shift+Enter in the notebook to start the explorer.", file=sys.stderr)
            print(_directions(server, notebook), flush=True)
            if browser and _has_display():
                # Through Jupyter's private redirect file: a token on a command line is visible to other users.
                threading.Thread(target=webbrowser.open, args=(server.redirect_file.as_uri(),), daemon=True).start()
            server.wait()
    except KeyboardInterrupt:
        print("\nStopped JupyterLab.")
    return 0


def _locate(path: str, storage_options: Mapping[str, Any] | None) -> str:
    """Refuse a wrong path before a server starts, and make a local one absolute."""
    folder, file = locate(path, storage_options)
    return path if is_url(path) else str(file or folder)


def _directions(server: Server, notebook: Path) -> str:
    try:
        login = f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        login = socket.gethostname()
    return (
        f"\nThe explorer is at\n\n    {server.address_of(notebook)}\n\n"
        "From another computer, run this there first, then open the same address:\n\n"
        f"    ssh -N -L {server.port}:127.0.0.1:{server.port} {login}\n\n"
        f"The notebook is {notebook}. Press Ctrl-C to stop."
    )


def _has_display() -> bool:
    """Say whether a browser can open. With no display, `webbrowser` would start a text one in this terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
