"""The decisions behind a generated graph, kept so that it can be varied and made simpler."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Choices:
    """Picks among options, which are listed simplest first. One key always gets one answer.

    What is not `fixed` is left to `rng`, or without one is the simplest option.
    """

    def __init__(self, fixed: Mapping[Any, int], rng: random.Random | None = None) -> None:
        self.made: dict[Any, int] = {}
        self._counts: dict[Any, int] = {}
        self._fixed, self._rng = fixed, rng
        # Plain graphs satisfy a rule's conditions more often, and odd ones find more faults.
        self._plainness = rng.choice((0.2, 0.5, 0.8)) if rng else 1

    def pick(self, key: Any, options: Sequence[T], usual: int = 0) -> T:
        if key not in self.made:
            self._counts[key] = len(options)
            if key in self._fixed or self._rng is None:
                self.made[key] = self._fixed.get(key, 0)
            elif self._rng.random() < self._plainness:
                self.made[key] = min(usual, len(options) - 1)
            else:
                self.made[key] = self._rng.randrange(len(options))
        return options[self.made[key] % len(options)]

    def varied(self, rng: random.Random, tried: Counter[Any]) -> Choices:
        """The same choices, but for a few. `tried` steers towards what has not been tried."""
        fixed = dict(self.made)
        others = [(key, i) for key, n in self._counts.items() for i in range(n) if i != fixed[key]]
        # A choice among few options tends to matter more than one among many.
        weights = [1 / (self._counts[key] * (1 + tried[key, i]) ** 2) for key, i in others]
        changes = rng.choices(others, weights, k=rng.choice((1, 2, 4))) if others else []
        tried.update(changes)
        return Choices({**fixed, **dict(changes)}, rng)

    def simpler(self, key: Any) -> Iterator[Choices]:
        for index in range(min(self.made.get(key, 0), 4)):
            yield Choices({**self.made, key: index})
