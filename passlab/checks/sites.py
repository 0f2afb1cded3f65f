"""An operator of a pattern, at the moment when a node is being made up for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from passlab.checks.choices import Choices

T = TypeVar("T")
Shape = tuple[int, ...]

_SIZES = (1, 2, 3, 4, 6)
TYPES = tuple(map(np.dtype, ("f4", "i8", "f2", "f8", "i4", "?", "u1", "i1")))


class Site:
    """One operator of a pattern, while its node is being made up.

    `target` is the shape that its reader would like, `shapes` are those of the operands so far,
    and `given` has the parameters so far. `earlier` has the last value of each parameter.
    """

    def __init__(
        self, choices: Choices, key: Any, op_type: str, target: Shape, earlier: dict[str, Any]
    ) -> None:
        self.choices, self.key, self.op_type = choices, key, op_type
        self.target, self.earlier = target, earlier
        self.shapes: list[Shape] = []
        self.given: dict[str, Any] = {}
        self.outputs = 1

    def pick(self, label: Any, options: Sequence[T], usual: int = 0) -> T:
        return self.choices.pick((self.key, label), options, usual)

    def size(self, label: Any) -> int:
        """Sizes are often equal, which lets a wrong axis get as far as wrong numbers."""
        common = self.choices.pick("size", _SIZES, 2)
        return self.pick(label, _SIZES, _SIZES.index(common))

    def with_rank(self, shape: Shape, rank: int) -> Shape:
        added = (self.size(("size", axis)) for axis in range(len(shape), rank))
        return (*added, *shape)[-rank:] if rank else ()

    def any_shape(self, label: str = "") -> Shape:
        rank = self.pick(f"{label}rank", (0, 1, 2, 3, 4, 2, 4, 5), 3)
        return tuple(self.size((label, axis)) for axis in range(rank))

    def each(self, label: str, count: int, options: Sequence[T], usual: int = 0) -> list[T]:
        return [self.pick((label, i), options, usual) for i in range(count)]

    def get(self, name: str, default: Any) -> Any:
        return default if self.given.get(name) is None else self.given[name]

    @property
    def shape(self) -> Shape:
        return self.shapes[0] if self.shapes else self.target

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spatial(self) -> int:
        return self.rank - 2


def by_names(table: dict[str, T]) -> dict[str, T]:
    """A table in which one key may list several names."""
    return {name: item for names, item in table.items() for name in names.split()}
