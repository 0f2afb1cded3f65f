"""Finds which nodes two models have in common, and groups the rest into rewrites."""

from __future__ import annotations

import zlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.graph.editor import NodeRecord
from passlab.graph.structure import is_op
from passlab.ops.base import signature
from passlab.ops.evaluation import subgraphs
from passlab.ops.schema import attribute_value
from passlab.rewrite.records import Rewrite
from passlab.views.graphs.rewrites import Side


class Pairing:
    """Pairs the nodes that both models have: by name where names survive, and by their places in
    the data flow where they do not. What stays unpaired has changed."""

    def __init__(self, before: Side, after: Side) -> None:
        self._surveys = before.survey, after.survey
        self._opsets = before.model.ir.opset_imports, after.model.ir.opset_imports
        self._checksums: dict[Hashable, int] = {}
        self._nodes = [[n for n in s.nodes if not is_op(n, "Constant")] for s in self._surveys]
        self._kinds = [{n: self._kind(n, side) for n in self._nodes[side]} for side in (0, 1)]
        self._pairs: dict[ir.Node, ir.Node] = {}
        self._taken: set[ir.Node] = set()
        self._values: dict[ir.Value, ir.Value] = {}
        self._pending: deque[tuple[ir.Value, ir.Value]] = deque()
        self._pair_all()

    def _contents(self, array: Any) -> Hashable:
        if not isinstance(array, np.ndarray) or array.dtype.kind == "O":
            return repr(np.asarray(array, object).tolist())
        place = array.ctypes.data, array.shape, array.strides, array.dtype
        # Models that passes derived from each other share their large weights.
        if array.size < 4096 or place not in self._checksums:
            flat = np.ascontiguousarray(array).reshape(-1)
            self._checksums[place] = zlib.crc32(flat.view(np.uint8).data)
        return array.dtype, array.shape, self._checksums[place]

    def _stored(self, value: ir.Value | None, side: int) -> Hashable:
        if value is None:
            return "absent"
        if value.const_value is None and not is_op(value.producer(), "Constant"):
            return None
        fact = self._surveys[side].fact(value)
        array = value.const_value.numpy() if value.const_value is not None else fact.constant
        return self._contents(array)

    def _kind(self, node: ir.Node, side: int) -> Hashable:
        """All that there is to a node, but for its name and the tensors that flow in."""
        found = signature(node.domain, node.op_type, self._opsets[side].get(node.domain, 1))
        given = (each for each in node.attributes.values() if each.type != ir.AttributeType.GRAPH)
        settings = {
            **(found.defaults if found else {}),
            **{a.name: attribute_value(a) for a in given},
        }
        attributes = frozenset((name, self._contents(value)) for name, value in settings.items())
        operands = tuple(self._stored(value, side) for value in node.inputs)
        return node.domain, node.op_type, attributes, operands, len(node.outputs)

    def _pair(self, old: ir.Node | None, new: ir.Node | None) -> bool:
        if old not in self._kinds[0] or old in self._pairs or new in self._taken:
            return False
        if old is None or new is None or self._kinds[0][old] != self._kinds[1].get(new):
            return False
        self._pairs[old] = new
        self._taken.add(new)
        for pair in zip(old.outputs, new.outputs, strict=True):
            self._join(*pair)
        for a, b in zip(subgraphs(old), subgraphs(new), strict=False):
            for pair in zip(a.inputs, b.inputs, strict=False):
                self._join(*pair)
        return True

    def _join(self, old: ir.Value, new: ir.Value) -> None:
        self._values[old] = new
        self._pending.append((old, new))

    def _pair_all(self) -> None:
        before, after = self._surveys
        for old in self._nodes[0]:
            self._pair_by_name(old)
        named = {value.name: value for value in after.inputs}
        for position, value in enumerate(before.inputs):
            same_place = after.inputs[position : position + 1]
            if (twin := named.get(value.name) or next(iter(same_place), None)) is not None:
                self._join(value, twin)
        self._pair_unique_kinds()
        self._spread()
        for old_value, new_value in self._results():
            self._pair(old_value.producer(), new_value.producer())
        self._spread()
        self._pair_leftovers()

    def _pair_by_name(self, old: ir.Node) -> None:
        """Exporters number their nodes, so a name alone may be a coincidence."""
        new = self._surveys[1].by_name.get(str(old.name))
        if new is not None and any(
            a and b and a.name == b.name
            for a, b in zip((*old.outputs, *old.inputs), (*new.outputs, *new.inputs), strict=False)
        ):
            self._pair(old, new)

    def _unpaired(self) -> Iterable[tuple[list[ir.Node], list[ir.Node]]]:
        alike: dict[Hashable, tuple[list[ir.Node], list[ir.Node]]] = defaultdict(lambda: ([], []))
        for side, done in enumerate((self._pairs, self._taken)):
            for node, kind in self._kinds[side].items():
                if node not in done:
                    alike[kind][side].append(node)
        return alike.values()

    def _pair_unique_kinds(self) -> None:
        for olds, news in self._unpaired():
            if len(olds) == len(news) == 1:
                self._pair(olds[0], news[0])

    def _pair_leftovers(self) -> None:
        """What no data flow leads to, such as the body of a loop, is paired in order."""
        for olds, news in self._unpaired():
            for old, new in zip(olds, news, strict=True) if len(olds) == len(news) else ():
                self._pair(old, new)

    def _spread(self) -> None:
        """From each pair of values to their readers, and to what their producers read."""
        while self._pending:
            old, new = self._pending.popleft()
            if (producer := old.producer()) is not None:
                for a, b in zip(producer.inputs, self._pairs[producer].inputs, strict=True):
                    if a is not None and b is not None:
                        self._pair(a.producer(), b.producer())
            readers = defaultdict(list)
            for node, position in new.uses():
                readers[position, self._kinds[1].get(node)].append(node)
            for node, position in old.uses():
                fitting = readers[position, self._kinds[0].get(node)]
                free = [each for each in fitting if each not in self._taken]
                # Among twins, such as the readers of a mask, another operand must decide.
                if len(free) == 1 or (free := [e for e in free if self._reads_same(node, e)]):
                    self._pair(node, free[0])

    def _reads_same(self, old: ir.Node, new: ir.Node) -> bool:
        pairs = zip(old.inputs, new.inputs, strict=True)
        return all(self._values.get(a) is b for a, b in pairs if a and self._stored(a, 0) is None)

    def _results(self) -> Iterator[tuple[ir.Value, ir.Value]]:
        before, after = (survey.outputs for survey in self._surveys)
        named = {value.name: value for value in after}
        if named.keys().isdisjoint(value.name for value in before):
            return zip(before, after, strict=False)
        return ((value, named[value.name]) for value in before if value.name in named)

    def _sources(self, old: ir.Node, new: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
        return zip(self._surveys[0].sources(old), self._surveys[1].sources(new), strict=False)

    def _is_rewired(self, old: ir.Value, new: ir.Value) -> bool:
        """Whether a reader moved from one surviving tensor to another."""
        survives = old in self._values and (new.producer() in self._taken or new.is_graph_input())
        return survives and self._values[old] is not new

    def rewrites(self) -> list[Rewrite]:
        """Changed nodes belong together if they touch, or if they feed the same surviving input."""
        rewired = {
            old: new
            for old, new in self._pairs.items()
            if any(self._is_rewired(*pair) for pair in self._sources(old, new))
        }
        for a, b in self._results():
            if self._is_rewired(a, b) and (producer := a.producer()) is not None:
                rewired[producer] = self._pairs[producer]
        kept = self._pairs.keys() - rewired.keys(), self._taken - set(rewired.values())
        changed = [(s, node) for s in (0, 1) for node in self._nodes[s] if node not in kept[s]]
        leaders = {each: each for each in changed}

        def leader(item: Any) -> Any:
            while leaders[item] != item:
                leaders[item] = leaders[leaders[item]]
                item = leaders[item]
            return item

        def unite(a: Any, b: Any) -> None:
            if a in leaders and b in leaders:
                leaders[leader(b)] = leader(a)

        for side, node in changed:
            for value in self._surveys[side].sources(node):
                unite((side, node), (side, value.producer()))
        for old, new in rewired.items():
            unite((0, old), (1, new))
        fed = (pair for old, new in self._pairs.items() for pair in self._sources(old, new))
        for a, b in (*fed, *self._results()):
            unite((0, a.producer()), (1, b.producer()))
        groups: dict[Any, tuple[list[NodeRecord], list[NodeRecord]]] = {}
        for side, node in changed:
            groups.setdefault(leader((side, node)), ([], []))[side].append(NodeRecord.of(node))
        return [
            Rewrite(number, "", "", (old or new)[-1].name, tuple(reversed(old)), tuple(new))
            for number, (old, new) in enumerate(groups.values(), 1)
        ]
