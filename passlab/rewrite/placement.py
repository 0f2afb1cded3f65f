"""Keeps the nodes in order when a replacement reads what comes after the nodes it replaces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from passlab.graph.structure import nodes_from, read_values
from passlab.rewrite.terms import Declined

# A node that is inserted before an inserted one gets a longer position.
_LONGEST = 16


class Positions:
    """Tells which of two nodes of a graph comes first, without walking it for each question."""

    def __init__(self) -> None:
        self._known: dict[ir.Node, tuple[float, ...]] = {}
        self._counter = itertools.count()

    def forget(self) -> None:
        self._known = {}

    def note_inserted(self, node: ir.Node, before: ir.Node) -> None:
        position = self._known.get(before)
        if position is not None and len(position) < _LONGEST:
            self._known[node] = (*position[:-1], next(self._counter), math.inf)

    def note_reordered(self, nodes: Sequence[ir.Node]) -> None:
        """These nodes have taken each other's places, and now stand in this order."""
        if all(node in self._known for node in nodes):
            self._known.update(zip(nodes, sorted(map(self._known.__getitem__, nodes)), strict=True))
        else:
            self.forget()

    def sorted(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Nodes of one graph, in order of execution."""
        nodes = list(dict.fromkeys(nodes))
        if len(nodes) > 1 and not all(node in self._known for node in nodes):
            self._known.update((n, (at, math.inf)) for at, n in enumerate(nodes[0].graph or ()))
        return sorted(nodes, key=self._known.__getitem__) if len(nodes) > 1 else nodes


def _between(first: ir.Node, last: ir.Node) -> list[ir.Node]:
    return [*itertools.takewhile(lambda node: node is not last, nodes_from(first)), last]


def check_no_cycle(olds: Sequence[ir.Value], first: ir.Node, late: Sequence[ir.Node]) -> None:
    """Declines a replacement whose `late` sources, given in order, depend on what it replaces."""
    waiting, sources = set(olds), set(late)
    for node in _between(first, late[-1]):
        if not waiting.isdisjoint(read_values(node)):
            if node in sources:
                raise Declined(f"it would make a cycle through {node.name!r}")
            waiting.update(node.outputs)


def restore_order(first: ir.Node, last: ir.Node, positions: Positions) -> None:
    """Sorts a stretch of a graph, moving nodes forward only where one before them needs them."""
    stretch = _between(first, last)
    pending, order = set(stretch), []
    stack: list[tuple[ir.Node, bool]] = [(node, False) for node in reversed(stretch)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node in pending:
            pending.remove(node)
            sources = (value.producer() for value in reversed(read_values(node)))
            stack += [(node, True), *((each, False) for each in sources if each in pending)]
    graph = first.graph
    assert graph is not None
    marker = ir.Node("", "Marker", [], num_outputs=0, name="")
    first.prepend(marker)
    marker.append(order)
    graph.remove(marker)
    positions.note_reordered(order)


def move(node: ir.Node, before: ir.Node, first: ir.Node) -> None:
    """Puts `node` in front of `before`. `first` is whichever of the two comes first now."""
    moving, values = [node], set(node.outputs if first is node else read_values(node))
    if first is node:
        for each in _between(node, before)[1:-1]:
            if not values.isdisjoint(read_values(each)):
                moving.append(each)
                values.update(each.outputs)
    else:
        for each in reversed(_between(before, node)[1:-1]):
            if not values.isdisjoint(each.outputs):
                moving.append(each)
                values.update(read_values(each))
        moving.reverse()
    before.prepend(moving)
