"""What a checkpoint holds, from its headers alone: dataframes and the main facts. pandas is imported late."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptlab.analysis import headline
from ckptlab.api.costs import Costs
from ckptlab.basics.display import Described, Description
from ckptlab.basics.units import format_bytes, format_count, some
from ckptlab.core.index import CheckpointIndex, LostTensor
from ckptlab.core.topology import Topology
from ckptlab.formats import provenance
from ckptlab.models.layers import layers_of
from ckptlab.models.quantised import parameter_counts, quantised_weights
from ckptlab.view.view import View

if TYPE_CHECKING:
    import pandas as pd

    from ckptlab.analysis.shards import Shards


class Inventory(Costs, Described):
    """The half of a `Checkpoint` that reads no tensor data."""

    def __init__(self, index: CheckpointIndex) -> None:
        self._index, self._view = index, View.of(index)
        self.path: str = index.path
        self.format: str = index.format
        self.step: int | None = index.step
        self.topology: Topology = index.topology
        self.metadata: dict[str, Any] = index.metadata
        self.assumptions: list[str] = [assumption.text for assumption in index.assumptions]

    @cached_property
    def settings(self) -> pd.DataFrame:
        """A row per value in `metadata`, as text. The model, the step and the batch come first."""
        from ckptlab.analysis.settings import settings

        return settings(self.metadata)

    @cached_property
    def tensors(self) -> pd.DataFrame:
        """A row per whole tensor and state."""
        from ckptlab.analysis import frames

        return frames.tensors(self._index)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """A row per layer, in model order. Each tensor counts once."""
        from ckptlab.analysis import frames

        index = self._index
        return frames.layers(
            index.table, layers_of(index.table), index.coordinates, parameter_counts(index, index.table)
        )

    @cached_property
    def _shards(self) -> Shards:
        from ckptlab.analysis.frames import record_files
        from ckptlab.analysis.shards import Shards

        return Shards(self._index.table, self._index.coordinates, record_files(self._index))

    @cached_property
    def shards(self) -> pd.DataFrame:
        """A row per saved piece of a tensor."""
        return self._shards.frame()

    def shards_of(self, name: str | None = None, state: str | None = None, rank: int | None = None) -> pd.DataFrame:
        """The rows of `shards` that have these values, without building the others. An alias gives its owner's."""
        return self._shards.of(name, state, rank).frame()

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per rank of the job, with the bytes that it saved."""
        from ckptlab.analysis import frames

        return frames.ranks(self._index.table, self._index.coordinates)

    @cached_property
    def files(self) -> pd.DataFrame:
        """A row per file, with where its bytes went."""
        from ckptlab.analysis import frames

        return frames.files(self._index)

    @cached_property
    def optimizer_groups(self) -> pd.DataFrame:
        """A row per parameter group of the optimizer, with its settings and its names."""
        from ckptlab.analysis.groups import optimizer_groups

        return optimizer_groups(self._index)

    @cached_property
    def lost(self) -> pd.DataFrame:
        """A row per tensor and state that a rescue left out, or took from a replica."""
        import pandas as pd

        return pd.DataFrame(self._index.losses, columns=list(LostTensor._fields))

    @property
    def architecture(self) -> str | None:
        """The class or the model type that the saved config names."""
        return headline.architecture(self._index)

    @property
    def dtypes(self) -> list[str]:
        """The dtypes of the weights, the one with the most elements first."""
        return headline.dtypes(self._index)

    @property
    def trainable(self) -> int | None:
        """The number of parameters that the optimizer updates, if its saved state shows that."""
        return headline.trainable(self._index)

    @property
    def loss(self) -> float | None:
        """The last training loss that the trainer saved with this step."""
        return headline.loss(self._index)[0]

    @property
    def summary(self) -> dict[str, str]:
        """The main facts in words, for display. What the files do not give is left out."""
        index, table = self._index, self._index.table
        parameters = sum(parameter_counts(index, table).values())
        sizes = {entry.file.inode or entry.file: entry.file.size for entry in index.files}
        trainable, (loss, logged_at) = self.trainable, headline.loss(index)
        when = "" if logged_at == self.step else f" at step {logged_at:,}"
        facts = {
            "Architecture": self.architecture,
            "Format": self.format,
            "Step": "not recorded" if self.step is None else f"{self.step:,}",
            "Loss": None if loss is None else f"{loss:.4g}{when}",
            "Layout": str(self.topology),
            "Ranks": f"{len(index.coordinates):,}",
            "Parameters": format_count(parameters),
            "Trainable": None if trainable is None else format_count(trainable),
            "Dtype": some(self.dtypes, 2),
            "Quantised": some(sorted({weight.scheme for weight in quantised_weights(index).values()})),
            "Size on disk": format_bytes(sum(sizes.values())),
        }
        return {name: text for name, text in facts.items() if text}

    def _description(self) -> Description:
        notes = [*provenance.described(self.metadata), *(f"Assumed: {text}" for text in self.assumptions)]
        return f"Checkpoint {self.path}", self.summary, notes
