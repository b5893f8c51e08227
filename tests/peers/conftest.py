"""Tests that run the real frameworks, in an environment of their own, on CPU and loopback.

A job is a function in scripts/ that returns what a framework loaded or computed. The test's assertions are the verdict.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
PYTHON = Path(os.environ.get("CKPTLAB_PEER_PYTHON") or HERE.parent.parent / ".venv-peers/bin/python")
ENVIRONMENT = {
    "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",  # a pool of threads does not survive a fork
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",  # unused, as ranks meet through a file
    "TORCHDYNAMO_DISABLE": "1",  # Megatron would compile its fused functions
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="session")
def peer(tmp_path_factory):
    """Return a function that runs a job, such as "on_torch.fsdp.resume", and returns the result of each rank.

    Arguments travel as JSON. Each package of scripts/ has one launcher for the whole session: its imports take longer
    than most jobs, and its patches must not reach the other frameworks.
    """
    launchers, logs = {}, tmp_path_factory.mktemp("logs")

    def start(package):
        command = [PYTHON, "-B", HERE / "scripts/launcher.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (logs / package).open("w") as log:
            launcher = subprocess.Popen(command, **pipes, stderr=log, text=True, env=os.environ | ENVIRONMENT)
        return running.enter_context(launcher)

    def run(job, *arguments, ranks=1, **options):
        package, folder = job.partition(".")[0], tmp_path_factory.mktemp("job")
        if package not in launchers:
            launchers[package] = start(package)
        request = json.dumps([job, arguments, options, ranks, folder], default=os.fspath)
        print(request, file=launchers[package].stdin, flush=True)
        if not (reply := launchers[package].stdout.readline()):
            pytest.fail(f"The launcher ended during {job}:\n{(logs / package).read_text()[-3000:]}")
        if error := json.loads(reply):
            pytest.fail(f"{job} failed; its output is in {logs / package}.\n{error}")
        return [torch.load(folder / f"rank{rank}") for rank in range(ranks)]

    with contextlib.ExitStack() as running:
        yield run
