"""Tests that the real frameworks judge. Their scripts run in an environment of their own, on CPU and loopback."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PYTHON = Path(os.environ.get("CKPTLAB_PEER_PYTHON") or HERE.parent.parent / ".venv-peers/bin/python")


@pytest.fixture(scope="session")
def peer():
    """Runs a script, given by its path or its name in scripts/, and returns what it printed."""
    environment = os.environ | {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}", "DS_ACCELERATOR": "cpu"}

    def run(script, *args):
        command = [str(word) for word in (PYTHON, "-B", HERE / "scripts" / script, *args)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
        assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done.stdout

    return run
