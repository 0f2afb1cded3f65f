"""What every experiment returns: a tidy table that can draw itself."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from passlab.core import hooks
from passlab.core.frames import DataFrame

Item = TypeVar("Item")


class Bars(NamedTuple):
    """A bar chart as data. `low` and `high` are whiskers, and bars start from `reference`."""

    labels: list[str]
    values: list[float]
    low: list[float]
    high: list[float]
    notes: list[str]
    axis: str
    reference: float | None = None


class Result(hooks.Displayable):
    """`frame` has all the data, `summary` is the part to read, and `caption` says how it arose."""

    def __init__(self, table: DataFrame, caption: str) -> None:
        self.frame, self.caption = table, caption

    @property
    def summary(self) -> DataFrame:
        raise NotImplementedError

    def bars(self) -> Bars | None:
        return None

    def plot(self) -> Any:
        """A matplotlib figure."""
        return hooks.call("plot", self)

    def __repr__(self) -> str:
        table = self.summary
        return self.caption if table.empty else f"{table.to_string(index=False)}\n{self.caption}"


def progress(items: Iterable[Item], doing: str, total: int | None = None) -> Iterable[Item]:
    """Shows a bar once the work has taken a while."""
    from tqdm.auto import tqdm

    return tqdm(items, doing, total, leave=False, delay=2)


def number(value: float, style: str = ",.0f") -> str:
    """A number for a summary, where an unknown one is left blank."""
    return "" if math.isnan(value) else format(value, style)


def speedup_text(row: Any) -> str:
    if math.isnan(row.speedup):
        return ""
    interval = f" ({row.speedup_low:.2f} to {row.speedup_high:.2f})"
    return f"{row.speedup:.2f}x{'' if row.speedup_low == row.speedup_high else interval}"


def speedup_bars(labels: Iterable[str], table: DataFrame, axis: str) -> Bars:
    notes = [number(row.speedup, ".2f") or row.verdict for row in table.itertuples()]
    columns = table.speedup, table.speedup_low, table.speedup_high
    values, low, high = (list(map(float, column)) for column in columns)
    return Bars(list(labels), values, low, high, notes, axis, reference=1.0)
