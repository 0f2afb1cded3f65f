"""Finding the nodes around a Transpose that could run in another layout, and which of them should.

Every tensor in such a region has an old form and a new one. A Transpose is needed wherever a form
is read that its producer does not give, so the best choice of nodes is a minimum cut.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passlab.graph.editor import is_stored
from passlab.graph.structure import is_op, use_count
from passlab.passes.cuts import NEW, OLD, Network
from passlab.passes.settings import Site
from passlab.passes.transpose_handlers import Groups, Layout, Perm, handler_of, inverse
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Call, Declined, op, require
from passlab.rewrite.vetting import SMALL_COPY_BYTES

# What a size that is known only at run time counts as.
_TYPICAL_SIZE = 256


class Move(NamedTuple):
    """How one node would run in the new layout."""

    layout: Layout
    perm: Perm
    result_perm: Perm
    settings: dict[str, Any]


class Cost(NamedTuple):
    bytes: int
    nodes: int


class Charge(NamedTuple):
    """A cost that arises if any of `new` takes the new form while any of `old` keeps the old."""

    new: Sequence[Hashable]
    old: Sequence[Hashable]
    cost: Cost


def is_identity(perm: Sequence[int]) -> bool:
    return all(axis == position for position, axis in enumerate(perm))


def transposed(x: Any, perm: Sequence[int]) -> Any:
    return x if is_identity(perm) else op.Transpose(x, perm=perm)


def composed(first: Sequence[int], then: Sequence[int]) -> Perm:
    return tuple(first[axis] for axis in then)


def only_moves_ones(shape: Sequence[Any], perm: Sequence[int]) -> bool:
    """Whether a Transpose of a tensor of this shape leaves its elements in order."""
    others = [axis for axis in perm if shape[axis] != 1]
    return others == sorted(others)


def perm_of(node: ir.Node | None, graph: Rewriter) -> Perm | None:
    """The permutation of a Transpose. None for other nodes, and if it is not known or malformed."""
    if node is None or not is_op(node, "Transpose") or node.inputs[0] is None:
        return None
    shape = graph.facts[node.inputs[0]].shape
    if "perm" not in node.attributes:
        return None if shape is None else tuple(reversed(range(len(shape))))
    perm = tuple(node.attributes["perm"].value)
    return perm if is_identity(sorted(perm)) and len(perm) == len(shape or perm) else None


def _carried(perm: Perm, groups: Groups, rank: int) -> Perm:
    """The permutation of the other side of `groups`, whose axes in no group stay where they are."""
    ordered = sorted(groups, key=lambda group: perm[group[0][0]])
    places = [perm[axis] for axes, _ in ordered for axis in axes]
    require(places == sorted(places), "axes that belong together would be parted")
    order = [axis for _, axes in ordered for axis in axes]
    for axis in sorted(set(range(rank)).difference(order)):
        order.insert(axis, axis)
    return inverse(order)


class Region:
    """The nodes that can follow `value` into the order `perm`, without crossing a Transpose."""

    def __init__(self, graph: Rewriter, scope: ir.Graph, value: ir.Value, perm: Perm) -> None:
        self._graph, self._facts, self._scope = graph, graph.facts, scope
        self.perms: dict[ir.Value, Perm] = {value: perm}
        self.moves: dict[ir.Node, Move] = {}
        self._values = [value]
        self._sides: dict[tuple[ir.Value, Perm], list[ir.Node]] = {}
        self._crossed: set[ir.Node | None] = set(self._transposes_at(value))
        for each in self._values:
            for node, position in ((each.producer(), None), *each.uses()):
                if node is not None and node not in self.moves and node.graph is scope:
                    self._try(node, position, self.perms[each])

    def _transposes_at(self, value: ir.Value) -> list[ir.Node | None]:
        return [n for n in (value.producer(), *value.consumers()) if is_op(n, "Transpose")]

    def _try(self, node: ir.Node, position: int | None, perm: Perm) -> None:
        """Adds a node, given the order of the operand at `position`, or else of its result."""
        handler = handler_of(node)
        if handler is None or node in self._facts.errors:
            return
        try:
            layout = handler(Site(node, self._graph))
            require(position in layout.operands if position is not None else not layout.finish)
            move = self._move(node, layout, perm, is_result=position is None)
            self._join(node, move, None if position is None else node.inputs[position])
        except Declined:
            return

    def _move(self, node: ir.Node, layout: Layout, perm: Perm, is_result: bool) -> Move:
        site, result = Site(node, self._graph), perm
        if layout.groups is not None and is_result:
            perm = _carried(result, [(b, a) for a, b in layout.groups], site.input().rank)
        elif layout.groups is not None:
            result = _carried(perm, layout.groups, site.output().rank)
        return Move(layout, perm, () if layout.finish else result, layout.settings(perm, result))

    def _join(self, node: ir.Node, move: Move, entry: ir.Value | None) -> None:
        rank, perms, sides = len(move.perm), {}, []
        for position in move.layout.operands:
            value = node.inputs[position]
            assert value is not None
            shape = self._facts[value].shape
            require(shape is not None or value is entry or len(move.layout.operands) == 1)
            require(len(shape or ()) <= rank)
            if shape is not None and (len(shape) < rank or is_stored(value)):
                sides.append(value)
            else:
                perms[value] = move.perm
        for value in node.outputs:
            if self._facts[value].shape != () and value.name:
                perms[value] = move.result_perm
        fresh, crossed = {}, set()
        for value, perm in perms.items():
            if value in self.perms:
                require(self.perms[value] == perm)
                continue
            fresh[value] = perm
            # The costs hold only if a Transpose has at most one end in the region.
            for transpose in () if is_identity(perm) else self._transposes_at(value):
                require(transpose not in self._crossed and transpose not in crossed)
                crossed.add(transpose)
        require(self._graph.allows(node))
        self.moves[node] = move
        self.perms.update(fresh)
        self._values += [value for value, perm in fresh.items() if not is_identity(perm)]
        self._crossed |= crossed
        for value in sides:
            self._sides.setdefault((value, move.perm), []).append(node)

    def shape(self, value: ir.Value, rank: int) -> tuple[Any, ...]:
        """A value's shape, as it broadcasts to `rank`."""
        shape = self._facts[value].shape
        return (None,) * rank if shape is None else (1,) * (rank - len(shape)) + tuple(shape)

    def fits_as_it_is(self, value: ir.Value, perm: Sequence[int]) -> bool:
        """Whether a value is its own new form, because only axes of size 1 trade places."""
        shape = self.shape(value, len(perm))
        return all(size == 1 or perm[axis] == axis for axis, size in enumerate(shape))

    def can_store(self, value: ir.Value, readers: int) -> bool:
        """Whether a constant can be stored in a new order without enlarging the file much."""
        fact = self._facts[value]
        if fact.constant is None or fact.constant.dtype.kind == "O":
            return False
        return fact.nbytes <= SMALL_COPY_BYTES or use_count(value) <= readers

    def _cost(self, value: ir.Value, perm: Sequence[int]) -> Cost:
        """Of the Transpose between a value and itself with the axes in the order `perm`."""
        if self.fits_as_it_is(value, perm):
            return Cost(0, 0)
        shape, dtype = self.shape(value, len(perm)), self._facts[value].dtype
        if only_moves_ones(shape, perm):
            return Cost(0, 1)
        count = math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in shape)
        return Cost(count * (4 if dtype is None else dtype.itemsize), 1)

    def _charges(self) -> Iterator[Charge]:
        for value in self._values:
            yield from self._charges_for(value, self.perms[value])
        for (value, perm), readers in self._sides.items():
            if not self.fits_as_it_is(value, perm):
                cost = self._cost(value, inverse(perm))
                cost = cost._replace(nodes=1 + (self._facts[value].rank < len(perm)))
                if not self.can_store(value, 0):
                    alone = self.can_store(value, len(readers))
                    yield Charge(readers, readers if alone else [OLD], cost)
        for node, move in self.moves.items():
            extra = sum(isinstance(each, Call) for each in move.settings.values())
            if extra or move.layout.finish:
                yield Charge([node], [OLD], Cost(0, extra + bool(move.layout.finish)))

    def _charges_for(self, value: ir.Value, perm: Perm) -> Iterator[Charge]:
        producer, undoing = value.producer(), inverse(perm)
        source = self.source_perm(value)
        want_old: list[Hashable] = [OLD] if value.is_graph_output() else []
        want_new: list[Hashable] = []
        for node, position in value.uses():
            move, other = self.moves.get(node), self.reader_perm(node)
            if move is not None and position in move.layout.operands and move.perm == perm:
                want_old.append(node)
                want_new.append(node)
            elif other is None or source is not None:
                want_old.append(OLD)
            elif other == undoing:
                want_new.append(NEW)
            elif producer in self.moves:
                result, now = node.outputs[0], inverse(composed(perm, other))
                yield Charge([NEW], [producer], self._cost(value, other))
                yield Charge([producer], [OLD], self._cost(result, now))
        if source is not None:
            assert producer is not None
            x: Any = producer.inputs[0]
            yield Charge([NEW], want_old, self._cost(x, source))
            yield Charge(want_new, [OLD], self._cost(x, composed(source, undoing)))
        else:
            maker = producer if producer in self.moves else OLD
            yield Charge([maker], want_old, self._cost(value, undoing))
            yield Charge(want_new, [maker], self._cost(value, undoing))

    def reader_perm(self, node: ir.Node | None) -> Perm | None:
        """The permutation of a Transpose that may be changed."""
        if node is None or node.graph is not self._scope:
            return None
        perm = perm_of(node, self._graph)
        return perm if perm is not None and self._graph.allows(node) else None

    def source_perm(self, value: ir.Value) -> Perm | None:
        return self.reader_perm(value.producer())

    def best(self) -> list[ir.Node]:
        """The nodes to move. That moves fewer bytes or needs fewer nodes, and never more."""
        if not self.moves:
            return []
        charges = [each for each in self._charges() if each.new and each.old and each.cost.nodes]
        before = _total(charges, {NEW})
        # Bytes come first. If that takes more nodes, the fewest nodes may still save bytes.
        for per_byte, per_node in ((2 * len(charges), 1), (1, 2 * before.bytes + 1)):
            network = Network()
            for new, old, cost in charges:
                network.charge(new, old, cost.bytes * per_byte + cost.nodes * per_node)
            chosen = network.solve()
            after = _total(charges, chosen)
            if after == before:
                break
            if after.bytes <= before.bytes and after.nodes <= before.nodes:
                return [node for node in self.moves if node in chosen]
        return []


def _total(charges: Sequence[Charge], chosen: set[Hashable]) -> Cost:
    due = [c.cost for c in charges if not chosen.isdisjoint(c.new) and not chosen.issuperset(c.old)]
    return Cost(sum(cost.bytes for cost in due), sum(cost.nodes for cost in due))
