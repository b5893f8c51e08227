"""The user's copy of the explorer's notebook, which is run before the page opens so that it comes up live."""

import contextlib
import hashlib
import json
import os
from itertools import count
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.blocking.client import BlockingKernelClient
from nbformat.sign import NotebookNotary

from ckptlab import bundled
from ckptlab.errors import CkptlabError
from ckptlab.formats.detect import run_folder
from ckptlab.launch.remote import URL_VARIABLE
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.urls import is_url, without_secrets

STEM = "ckptlab-explore"
RUN_SECONDS = 300


def choose_folder(source: str | None) -> Path:
    """Return the working folder, unless it is read-only or inside the checkpoint or its run."""
    folders = []
    if source is not None and not is_url(source):
        folders.append(source)
        with contextlib.suppress(CkptlabError):  # the explorer will say what is wrong with it
            folders.append(str(run_folder(source) or source))
    return Path(Protected(tuple(folders)).folder_outside())


def write_copy(folder: Path, source: str | None) -> Path:
    """Write the notebook, opened on `source`, under the first name that holds nothing of the user's."""
    notebook = nbformat.read(bundled.notebook("explore"), as_version=4)
    if source is not None:
        notebook.cells[0].source = _opening(notebook.cells[0].source, source)
    notebook.metadata["ckptlab"] = {"cells": _digest(notebook)}
    paths = (folder / (f"{STEM}.ipynb" if number == 1 else f"{STEM}-{number}.ipynb") for number in count(1))
    path = next(path for path in paths if not os.path.lexists(path) or _is_unchanged(path))
    nbformat.write(notebook, path)
    return path


def run_first_cell(path: Path, connection_file: Path) -> None:
    """Run the cell in the notebook's kernel and save its output, whose widgets the page then finds alive."""
    notebook = nbformat.read(path, as_version=4)
    cell = notebook.cells[0]

    def keep(message: dict[str, Any]) -> None:
        if message["msg_type"] in ("execute_result", "display_data", "stream", "error"):
            cell.outputs.append(nbformat.v4.output_from_msg(message))

    client = BlockingKernelClient()
    try:
        client.load_connection_file(str(connection_file))
        client.start_channels(hb=False)  # with the heartbeat on, a slow start is taken for a dead kernel
        client.wait_for_ready(RUN_SECONDS)
        reply = client.execute_interactive(cell.source, output_hook=keep, allow_stdin=False, timeout=RUN_SECONDS)
    except (OSError, RuntimeError) as error:
        raise CkptlabError(f"The notebook's kernel did not answer: {error}.") from error
    finally:
        client.stop_channels()
    cell.execution_count = reply["content"].get("execution_count")
    NotebookNotary().sign(notebook)  # JupyterLab draws widgets only in a notebook that it trusts
    nbformat.write(notebook, path)


def _opening(code: str, source: str) -> str:
    if without_secrets(source) == source:
        return code.replace("explore()", f"explore({source!r})")
    return "import os\n\n" + code.replace("explore()", f"explore(os.environ[{URL_VARIABLE!r}])")


def _digest(notebook: Any) -> str:
    """Hash what the user typed. Running a notebook changes its outputs and may add an empty cell."""
    sources = ["".join(cell["source"]) for cell in notebook["cells"]]
    return hashlib.sha256(json.dumps([source for source in sources if source.strip()]).encode()).hexdigest()


def _is_unchanged(path: Path) -> bool:
    try:
        notebook = json.loads(path.read_bytes())
        return os.access(path, os.W_OK) and notebook["metadata"]["ckptlab"]["cells"] == _digest(notebook)
    except (OSError, ValueError, LookupError, TypeError):
        return False
