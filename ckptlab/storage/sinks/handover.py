"""How a new output takes its place among the files of a folder that exists.

Several files cannot be replaced in one step. So the new output first lies whole in the subfolder `INCOMING`, beside
a record of what is left to do. Then the old files go, and only then do the new ones come, so the two never mix. The
record goes last. While it is there, `open` reads that subfolder, and the next job on the folder finishes the work.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from ckptlab.errors import CkptlabError
from ckptlab.storage.folders import Folder
from ckptlab.storage.sinks.base import OutputLayout, require_inside

INCOMING, RECORD = "ckptlab-incoming", ".ckptlab-handover.json"


class Handover(NamedTuple):
    """Paths within the output."""

    stale: Sequence[str]  # the files of an earlier output that no new file replaces
    files: Sequence[str]
    seals: Sequence[str]  # the other new files, which go first and come last, in this order

    @classmethod
    def planned(cls, layout: OutputLayout, out: Folder) -> Handover:
        stale = layout.find_stale(layout.names, out) if layout.find_stale else []
        return cls(stale, [name for name in layout.names if name not in layout.seals], layout.seals)

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decoded(cls, data: bytes, out: object) -> Handover:
        try:
            handover = cls(**json.loads(data))
            require_inside(out, [name for names in handover for name in names])
        except (TypeError, ValueError):
            raise CkptlabError(f"{out}/{INCOMING} is in the way. Move it elsewhere, or choose another name.") from None
        return handover


def unfinished(out: object, cause: object) -> CkptlabError:
    advice = f"Keep {out}/{INCOMING}, and run the job again."
    return CkptlabError(f"The new output is not yet in place in {out} ({cause}). {advice}", out)
