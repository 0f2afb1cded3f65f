"""The cheapest way to give each of many items one of two forms: a minimum cut.

SciPy's maximum flow takes only 32-bit capacities, and longer to import than most runs take.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

# Items whose form is fixed.
NEW, OLD = "new", "old"


class Network:
    """Charges for pairs of items that end up in different forms, solved by Dinic's algorithm."""

    def __init__(self) -> None:
        self._index: dict[Hashable, int] = {NEW: 0, OLD: 1}
        self._edges: list[list[int]] = [[], []]
        self._heads: list[int] = []  # Edge i runs against edge i ^ 1.
        self._room: list[float] = []

    def charge(self, new: Iterable[Hashable], old: Iterable[Hashable], cost: float) -> None:
        """Charges `cost` once if any of `new` takes the new form and any of `old` keeps the old."""
        self._connect(self._any_of(new, True), self._any_of(old, False), cost)

    def _any_of(self, items: Iterable[Hashable], is_new: bool) -> int:
        vertices = {self._vertex(item) for item in items}
        if len(vertices) == 1:
            return vertices.pop()
        if (fixed := 0 if is_new else 1) in vertices:
            return fixed
        joint = self._vertex(object())
        for vertex in sorted(vertices):
            self._connect(*((vertex, joint) if is_new else (joint, vertex)), math.inf)
        return joint

    def _vertex(self, item: Hashable) -> int:
        vertex = self._index.setdefault(item, len(self._edges))
        if vertex == len(self._edges):
            self._edges.append([])
        return vertex

    def _connect(self, tail: int, head: int, room: float) -> None:
        self._edges[tail].append(len(self._heads))
        self._edges[head].append(len(self._heads) + 1)
        self._heads += head, tail
        self._room += room, 0

    def solve(self) -> set[Hashable]:
        """The fewest items that take the new form in any cheapest choice."""
        while 1 in (levels := self._levels()):
            self._saturate(levels)
        return {item for item, vertex in self._index.items() if vertex in levels}

    def _levels(self) -> dict[int, int]:
        levels, queue = {0: 0}, [0]
        for vertex in queue:
            for edge in self._edges[vertex] if vertex != 1 else ():
                if self._room[edge] and (head := self._heads[edge]) not in levels:
                    levels[head] = levels[vertex] + 1
                    queue.append(head)
        return levels

    def _saturate(self, levels: dict[int, int]) -> None:
        """Fills every path that only climbs. The sink counts as the top, so few rounds suffice."""
        heads, room = self._heads, self._room
        untried = {vertex: self._edges[vertex][::-1] for vertex in levels}
        path: list[int] = []
        while True:
            vertex = heads[path[-1]] if path else 0
            if vertex == 1:
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                del path[next(i for i, edge in enumerate(path) if not room[edge]) :]
            elif edges := untried[vertex]:
                head = heads[edges[-1]]
                if room[edges[-1]] and (head == 1 or levels.get(head) == levels[vertex] + 1):
                    path.append(edges[-1])
                else:
                    edges.pop()
            elif path:
                untried[heads[path.pop() ^ 1]].pop()
            else:
                return
