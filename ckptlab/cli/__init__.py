"""The command line. Exit 0; 1 for an error among the findings; 2 with one line for bad input."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from ckptlab.cli.arguments import parser
from ckptlab.cli.printing import say
from ckptlab.errors import CkptlabError, CkptlabWarning

BAD_INPUT, INTERRUPTED = 2, 130


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Warnings take one line."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", CkptlabWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        yield


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or leaving spends a quarter of a second collecting torch's objects
    try:
        args = parser().parse_args(argv)
        with _as_a_command():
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
