"""What a report holds, whatever its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

CAPTIONS = {
    "tensors": "A row for each whole tensor and state.",
    "layers": "A row for each layer, in model order.",
    "shards": "A row for each saved piece of a tensor.",
    "ranks": "A row for each rank, with the bytes that it saved.",
    "files": "A row for each file, and where its bytes went.",
    "traffic": "A row for each rank, axis and op of one optimizer step.",
}


@dataclass(frozen=True)
class Contents:
    title: str
    summary: Mapping[str, str]
    assumptions: Sequence[str]
    frames: Mapping[str, pd.DataFrame]
