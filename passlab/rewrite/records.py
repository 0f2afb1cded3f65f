"""What a run leaves behind: a record for each rewrite, and one for each execution of a pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from passlab.graph.editor import NodeRecord

if TYPE_CHECKING:
    from passlab.rewrite.passes import Pass


def counted(op_types: Iterable[str]) -> str:
    counts = Counter(op_types)
    return ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())


class Rewrite(NamedTuple):
    """One edit. Rewrites are numbered from 1, in the order in which they were made."""

    number: int
    pass_name: str
    manager: str
    node: str
    removed: tuple[NodeRecord, ...]
    added: tuple[NodeRecord, ...]

    @property
    def summary(self) -> str:
        """Such as "9 nodes became LayerNormalization"."""
        before = [node.op_type for node in reversed(self.removed)]
        before = [op_type for op_type in before if op_type != "Constant"] or before
        old = counted(before) if len(set(before)) <= 3 else f"{len(before)} nodes"
        new = counted(node.op_type for node in self.added)
        if old and new:
            return f"{old} became {new}"
        return f"removed {old}" if old else f"added {new}" if new else "changed inputs or weights"


@dataclass
class Span:
    """One execution of a pass. `path` names the managers around it, and then the pass."""

    path: tuple[str, ...]
    start: float
    nodes_before: int
    nodes_after: int
    first_rewrite: int  # How many rewrites came before.
    last_rewrite: int
    is_group: bool = False
    seconds: float = 0.0
    attempts: int = 0
    rewrites: int = 0
    bytes_saved: int = 0
    status: str = "ran"  # Or why it was skipped, or why a loop stopped.
    # Its position in each manager of the path, which may list the same pass twice.
    place: tuple[int, ...] = ()
    item: Pass | None = field(default=None, repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def manager(self) -> str:
        return "/".join(self.path[:-1])

    @property
    def changed(self) -> bool:
        return self.rewrites > 0
