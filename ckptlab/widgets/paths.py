"""Paths as the user types them. One may be a URL, whose password or signature stays in the kernel."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets

from ckptlab.api.checkpoint import Checkpoint
from ckptlab.errors import CkptlabError
from ckptlab.formats.replacing import stale_files
from ckptlab.storage.folders import Folder
from ckptlab.storage.sinks.handover import INCOMING
from ckptlab.storage.sinks.local import LocalSink
from ckptlab.storage.sinks.outputs import Output
from ckptlab.storage.sinks.protected import Protected
from ckptlab.storage.urls import is_url, without_secrets

OUTPUT_FOLDER = "ckptlab-output"
PAST_A_BUCKET = re.compile("://[^/]*/.")
QUOTED = re.compile(r"""^(["'])(.*)\1$""")  # as a shell, a file manager or Python prints a path


class _Paths:
    """Text with a path on each line. Once used, a path is shown without its secrets, and still means the whole."""

    value: str

    def __init__(self, **traits: Any) -> None:
        self._whole: dict[str, str] = {}
        super().__init__(**traits)

    def show(self, *paths: str) -> None:
        self._whole = {without_secrets(path): path for path in paths}
        self.value = "\n".join(map(without_secrets, paths))

    @property
    def paths(self) -> list[str]:
        lines = (QUOTED.sub(r"\2", line.strip()) for line in self.value.split("\n"))
        return [self._whole.get(line, line) for line in lines if line]

    def use_all(self) -> list[str]:
        self.show(*(paths := self.paths))
        return paths


class PathLines(_Paths, ipywidgets.Textarea):
    pass


class PathField(_Paths, ipywidgets.Text):
    def __init__(self, label: str, **options: Any) -> None:
        super().__init__(description=label, **options)
        self.add_class("ckptlab-grow")

    @property
    def path(self) -> str:
        return "\n".join(self.paths)

    def use(self) -> str:
        if not self.use_all():
            raise CkptlabError(f"Type a path in the box named {self.description}.")
        return self.path


class OutputField(PathField):
    """A path that is sent key by key, so that it can be tried as it is typed.

    Past a URL's bucket it is sent only on Enter or on leaving the box, as half a URL may name a huge folder to list.
    """

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.observe(lambda _: setattr(self, "continuous_update", not PAST_A_BUCKET.search(self.path)), "value")


def require_room(
    out: str,
    source: Protected,
    overwrite: bool,
    *,
    names: Callable[[], Iterable[str]] | None = None,
    nbytes: int = 0,
    is_file: bool = False,
    **storage: Any,
) -> None:
    """Refuse a place as a job would, and write nothing. `names` lists its files, and `storage` is for `Output`."""
    if not out:
        raise CkptlabError("Type a path for the output.")
    if is_url(out):
        output = Output(out, overwrite, **storage)
        (output.require_room_for_file if is_file else output.sink)(source)
        return
    sink = LocalSink(out, source, overwrite=overwrite, is_file=is_file)
    sink.require_writable(nbytes)
    if overwrite and names and sink.out.is_dir() and not (sink.out / INCOMING).exists():  # a job tidies that up first
        stale_files(list(names()), Folder(None, [str(sink.out)]), warn=lambda _: None)


def suggested_output(checkpoint: Checkpoint, kind: str) -> str:
    """A path with no extension under the working folder, named for the checkpoint."""
    return suggested_place(checkpoint.path, checkpoint._index.protected, kind, checkpoint.step)


def suggested_place(path: str, source: Protected, kind: str, step: int | None = None) -> str:
    """A path with no extension under the working folder and outside `source`, named for `path`."""
    *_, run, name = ["", *without_secrets(path).rstrip("/").split("/")]
    if run and step is not None and name.endswith(str(step)):
        name = f"{run}-{name}"  # global_step500 does not tell one run from another
    return os.path.join(source.folder_outside(), OUTPUT_FOLDER, f"{name.replace('.', '-')}-{kind}")
