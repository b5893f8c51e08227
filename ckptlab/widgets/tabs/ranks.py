"""The Ranks tab: the size of each rank, and what one of them saved."""

import ipywidgets
import pandas as pd

from ckptlab.analysis.frames import COORDINATES
from ckptlab.api.checkpoint import Checkpoint
from ckptlab.api.options import STEP_SETTINGS
from ckptlab.basics.units import format_bytes
from ckptlab.core.table import NO_RANK
from ckptlab.plots.style import UNKNOWN, rank_label
from ckptlab.widgets.code import call
from ckptlab.widgets.form import Form
from ckptlab.widgets.panel import Panel, Plot, Rows, clear_panels
from ckptlab.widgets.parts import box, caption, heading, set_visible, switch
from ckptlab.widgets.tabs.base import Tab

WITH_FILES = "ck.ranks.join(ck.files.groupby('rank')['bytes'].sum().rename('file_bytes'), on='rank')"


class RanksTab(Tab):
    """`rank` is the one that was clicked: a number, "unknown", or None."""

    def build(self) -> list[ipywidgets.Widget]:
        self.which, self.balance = switch("Saved", "Held in training"), caption("")
        self.sizes, self.rows = Plot(), Rows("Click a rank, or its bar, for its pieces and files.")
        self.imbalance, self.name = Panel(self.balance), heading("")
        self.files = Rows(none="No file is its alone.")
        self.pieces = Rows("The pieces that it saved.", "It saved no piece.")
        self.detail = box("card", self.name, self.files, self.pieces).add_class("ckptlab-stack")
        self.form = Form(STEP_SETTINGS)
        self.watch(self.which, *self.form.fields.values(), then=self._draw)
        self.sizes.chart.on_click(lambda label: self.act(self._inspect, label))
        self.rows.table.on_pick(lambda row: self.act(self._inspect, rank_label(row["rank"])))
        return [box("row", self.which, self.imbalance), self.form, self.sizes, self.detail, self.rows]

    def reset(self) -> None:
        super().reset()
        self.rank: int | str | None = None
        set_visible(self.detail, False)
        self.form.show()

    def fill(self) -> None:
        self.form.say_saved(self.saved_settings())
        self._draw()

    def _draw(self) -> None:
        checkpoint, held, settings = self.checkpoint, self._held, self.form.values
        set_visible(self.form, held)

        def ranks() -> pd.DataFrame:
            return checkpoint.memory(**settings) if held else _with_files(checkpoint)

        self.sizes.draw(lambda: checkpoint.plot.memory(**settings) if held else checkpoint.plot.rank_sizes())
        self.rows.draw(ranks)
        self.imbalance.ask(
            lambda _: f"{'' if held else _scope(checkpoint)} {_imbalance(ranks())}",
            lambda words: setattr(self.balance, "value", words),
        )

    def python(self) -> list[str]:
        held = [call(function, **self.form.values) for function in ("ck.plot.memory", "ck.memory")]
        lines = held if self._held else ["ck.plot.rank_sizes()", WITH_FILES]
        test = ".isna()" if self.rank == UNKNOWN else f" == {self.rank}"
        pieces = f"ck.shards[ck.shards['rank']{test}]" if self.rank == UNKNOWN else f"ck.shards_of(rank={self.rank})"
        return lines if self.rank is None else [*lines, f"ck.files[ck.files['rank']{test}]", pieces]

    @property
    def _held(self) -> bool:
        return bool(self.which.value != "Saved")

    def _inspect(self, label: str) -> None:
        checkpoint = self.checkpoint
        rank = self.rank = UNKNOWN if label == UNKNOWN else int(float(label))

        def of_rank(frame: pd.DataFrame) -> pd.DataFrame:
            mine = frame["rank"].isna() if rank == UNKNOWN else frame["rank"] == rank
            return frame[mine].drop(columns=["rank", *COORDINATES], errors="ignore")

        self.name.value = f"Rank {rank}"
        clear_panels(self.detail)
        set_visible(self.detail, True)
        self.files.draw(lambda: of_rank(checkpoint.files))
        self.pieces.draw(lambda: of_rank(checkpoint.shards_of(rank=rank if isinstance(rank, int) else NO_RANK)))


def _with_files(checkpoint: Checkpoint) -> pd.DataFrame:
    return checkpoint.ranks.join(checkpoint.files.groupby("rank")["bytes"].sum().rename("file_bytes"), on="rank")


def _scope(checkpoint: Checkpoint) -> str:
    tensors, files = (format_bytes(int(frame["bytes"].sum())) for frame in (checkpoint.ranks, checkpoint.files))
    return f"The bars count the bytes of tensors, <b>{tensors}</b> in all. The files take <b>{files}</b>."


def _imbalance(ranks: pd.DataFrame) -> str:
    sizes = ranks["bytes"][ranks["rank"].notna()]
    if len(sizes) < 2 or not sizes.any():
        return ""
    return f"Imbalance: the largest rank is <b>{sizes.max() / sizes.mean() - 1:.1%}</b> above the mean."
