"""Tables. pandas is imported only when one is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame
else:
    DataFrame = Any

__all__ = ["DataFrame", "frame"]


def frame(rows: Iterable[Any], columns: Sequence[str]) -> DataFrame:
    """A table of tuples or dicts, which has its columns even when it has no rows."""
    import pandas as pd

    return pd.DataFrame(list(rows), columns=list(columns))
