"""What ckptlab raises, and warns of. A message names the file, the cause and what to do."""

import contextlib
from collections.abc import Iterator

NO_PATH = ""  # as an error's file: its message lacks the path, which `about` will put in front


class CkptlabError(Exception):
    """Bad input, or a job that cannot be done. Nothing has been lost.

    `file` is the path or URL at fault. `options` are the options or hints to change, and `option` is the first.
    """

    def __init__(self, message: str, file: object = None, *options: str) -> None:
        super().__init__(message)
        self.file, self.options = None if file is None else str(file), options
        self.option = options[0] if options else None


class PathNotFoundError(CkptlabError, FileNotFoundError):
    """A path names nothing."""


class UnknownNameError(CkptlabError, KeyError):
    """The checkpoint has no such tensor or state."""

    __str__ = Exception.__str__  # KeyError's would quote the message


class DamagedError(CkptlabError):
    """A file of the checkpoint is missing, cut or malformed."""


class ReaderError(CkptlabError):
    """A reader failed, by a bug or on files that it did not expect. This says nothing of whether they are sound."""


class NoTensorsError(CkptlabError):
    """A sound file that is no checkpoint."""


class HintError(CkptlabError, ValueError):
    """A hint is unknown or contradicts the files, or the files cannot be read without one."""


class UnsupportedError(CkptlabError):
    """The files use a feature that ckptlab recognises and does not read."""


class StoreError(CkptlabError):
    """A remote store fails, or an object in it has changed. This says nothing of whether a checkpoint is sound."""


class ChangedError(StoreError):
    """A file has changed since it was listed, as it does while it is being saved."""


class CancelledError(CkptlabError):
    """A job was cancelled, and has left no output."""


class CkptlabWarning(UserWarning):
    """A result rests on an assumption, or leaves something out."""


def damaged(file: object, cause: str) -> DamagedError:
    """Return the error for a file that only a copy can mend. `cause` completes a sentence that begins with the file."""
    return DamagedError(f"{file} {cause}. Restore it from a copy.", file)


@contextlib.contextmanager
def about(file: object, kinds: tuple[type[CkptlabError], ...] = (CkptlabError,)) -> Iterator[None]:
    """Give `file` to the errors of these kinds that are raised inside without one."""
    try:
        yield
    except kinds as error:
        if error.file == NO_PATH:
            error.args = (f"{file}: {error}",)
        error.file = error.file or str(file)
        raise


@contextlib.contextmanager
def unless_unreadable() -> Iterator[None]:
    """Pass over a file that cannot be read, as it may be no part of the checkpoint. A store's failure is raised."""
    try:
        yield
    except StoreError:
        raise
    except CkptlabError:
        pass
