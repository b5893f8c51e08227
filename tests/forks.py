"""Other processes that start at once, since they are forked from one that has imported the large libraries.

That one has not imported ckptlab, and shares nothing with the tests' own process.
"""

import multiprocessing
import multiprocessing.forkserver


def context():
    multiprocessing.forkserver.set_forkserver_preload(["torch", "pandas", "distributed"])
    multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def start(script, *arguments, **environment):
    """Start a process as `python -c` would, in the working folder."""
    setup = f"import os, sys; sys.argv[1:] = {list(map(str, arguments))!r}; os.environ.update({environment!r})"
    process = context().Process(target=exec, args=(f"{setup}\n{script}", {}), daemon=True)
    process.start()
    return process


def status(script, *arguments, **environment):
    """Run a script to its end, and return its exit status."""
    process = start(script, *arguments, **environment)
    process.join()
    return process.exitcode
