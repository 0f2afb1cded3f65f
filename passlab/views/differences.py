"""How two models differ, told as the rewrites that would turn one into the other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from passlab.core import hooks
from passlab.core.frames import DataFrame, frame
from passlab.graph.model import Model
from passlab.rewrite.records import Rewrite
from passlab.views.graphs.rewrites import Side
from passlab.views.markup import plural, times
from passlab.views.pairing import Pairing

_LISTED_KINDS = 12


def by_kind(rewrites: Iterable[Rewrite]) -> dict[str, list[Rewrite]]:
    """Rewrites that read alike, the most frequent first."""
    kinds = defaultdict(list)
    for rewrite in rewrites:
        kinds[rewrite.summary].append(rewrite)
    return dict(sorted(kinds.items(), key=lambda kind: -len(kind[1])))


class Diff(hooks.Displayable):
    """Truthy if the graphs differ. Names, and the way a constant is stored, are no difference."""

    def __init__(self, before: Model, after: Model) -> None:
        self.before, self.after = before, after
        self.sides = Side(before), Side(after)
        self.log = Pairing(*self.sides).rewrites()
        self.notes = list(_interface_changes(before, after))

    @property
    def frame(self) -> DataFrame:
        """A row for each group of neighbouring nodes that changed."""
        rows = (
            (each.number, each.summary, *(tuple(n.name for n in half) for half in halves))
            for each in self.log
            for halves in [(each.removed, each.added)]
        )
        return frame(rows, ["number", "summary", "removed", "added"])

    def plot(self) -> Any:
        """A matplotlib figure of the operator counts in both models."""
        return hooks.call("plot", self)

    def __bool__(self) -> bool:
        return bool(self.log or self.notes)

    def __repr__(self) -> str:
        kinds = [f"{kind}, {times(len(each))}" for kind, each in by_kind(self.log).items()]
        if more := kinds[_LISTED_KINDS:]:
            kinds[_LISTED_KINDS:] = [f"and {plural(len(more), 'more kind')}"]
        counts = f"{self.before.node_count:,} -> {self.after.node_count:,} nodes"
        title = f"Diff of {self.before.name!r} and {self.after.name!r}: {counts}"
        return "\n  ".join([title, *([*self.notes, *kinds] or ["no difference"])])


def _interface_changes(before: Model, after: Model) -> Iterator[str]:
    if before.opset != after.opset:
        yield f"opset {before.opset} became {after.opset}"
    for role in ("input", "output"):
        old, new = getattr(before, f"{role}s"), getattr(after, f"{role}s")
        for name in {**old, **new}:
            if repr(old.get(name)) != repr(new.get(name)):
                yield f"{role} {name}: {old.get(name, 'absent')} became {new.get(name, 'absent')}"
