"""The command line. Exit 0; 1 for an error among the findings; 2 with one line for bad input."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from ckptlab.basics.collector import collector_paused
from ckptlab.cli.cluster import client_at
from ckptlab.cli.printing import say
from ckptlab.errors import CkptlabError, CkptlabWarning

BAD_INPUT, INTERRUPTED = 2, 130


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Print each warning on one line, and collect garbage seldom.

    Python's default rate of collection slows torch's import by a fifth.
    """
    with warnings.catch_warnings(), contextlib.ExitStack() as restoring:
        restoring.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        warnings.simplefilter("always", CkptlabWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        yield


@contextlib.contextmanager
def _starting_quickly() -> Iterator[None]:
    """Pause the garbage collector, and start numpy with one BLAS thread.

    Imports leave no garbage to collect, and the pool of BLAS threads, which we never use, spins as it starts.
    """
    variable = "OPENBLAS_NUM_THREADS"
    unset = variable not in os.environ
    os.environ.setdefault(variable, "1")
    try:
        with collector_paused():
            yield
    finally:
        if unset:
            del os.environ[variable]  # or `lab` would hand it to the user's kernels


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or leaving spends a quarter of a second collecting torch's objects
    try:
        with _starting_quickly():
            from ckptlab.cli.arguments import parser
            from ckptlab.formats.registry import formats

            formats()  # imports the readers
            words = sys.argv[1:] if argv is None else argv
            args = parser(words[0] if words else None).parse_args(words)
        with _as_a_command(), client_at(getattr(args, "executor", None)) as args.executor:
            return args.run(args)
    except CkptlabError as error:
        say("error", error)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("ckptlab: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as in `ckptlab inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
