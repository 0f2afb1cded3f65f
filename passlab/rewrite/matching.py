"""The matcher. It backtracks, and the same code serves both running a rule and explaining it.

Each method yields once for every way in which its part of the pattern fits, and undoes its
bindings when it is resumed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.graph.shapes import Facts
from passlab.graph.structure import is_op
from passlab.ops import Kind, lookup
from passlab.ops.base import signature
from passlab.ops.schema import Signature, attribute_value
from passlab.rewrite.arguments import Keyword, arrange
from passlab.rewrite.comparing import (
    default_attribute,
    matches_literal,
    plain,
    same_array,
    same_attribute,
    shown,
)
from passlab.rewrite.terms import (
    OTHER_ATTRIBUTES,
    AnyOf,
    Call,
    Capture,
    Declined,
    Named,
    Output,
    Rest,
    Tensor,
    Term,
)

COMMUTATIVE = frozenset(
    {"Add", "Mul", "And", "Or", "Xor", "Max", "Min", "Sum", "Mean", "Equal"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
ASSOCIATIVE = frozenset({"Add", "Mul", "And", "Or"})

_ROLES = {("Div", 1): "divisor", ("Pow", 1): "exponent", ("Mul", 1): "factor", ("Add", 1): "addend"}

Ways = Iterator[None]
Slot = tuple[ir.Node, int]  # A node, and a position among its inputs.


class Miss(NamedTuple):
    """Why a pattern does not fit. `matched` counts the parts that did."""

    matched: int
    node: ir.Node
    reason: str


def _role(slot: Slot) -> str:
    node, position = slot
    if node.op_type in COMMUTATIVE:
        return _ROLES.get((node.op_type, 1), "operand")
    return _ROLES.get((node.op_type, position), f"input {position}")


def leaves(call: Call) -> list[Any]:
    """The operands of nested sums, or nested products, as one list."""
    nested = (call.domain, call.op_type)
    return [
        leaf
        for each in call.inputs
        for leaf in (
            leaves(each)
            if isinstance(each, Call) and (each.domain, each.op_type) == nested
            else [each]
        )
    ]


@functools.lru_cache(maxsize=4096)
def _prepared(call: Call, version: int) -> tuple[Signature | None, list[Any], dict[str, Any]]:
    found = signature(call.domain, call.op_type, version)
    inputs, attributes = arrange(call, found)
    if not call.domain and call.op_type in ASSOCIATIVE:
        inputs = leaves(call)
    if not call.domain and call.op_type in COMMUTATIVE:  # What rules out most goes first.
        inputs.sort(key=lambda each: isinstance(each, Capture | Rest) + isinstance(each, Rest))
    return found, inputs, attributes


class Matcher:
    def __init__(self, facts: Facts, explain: bool = False) -> None:
        self.facts = facts
        self.explain = explain
        self.captures: dict[str, Any] = {}
        self.constants: dict[str, ir.Value] = {}  # The values behind the captured arrays.
        self.nodes: list[ir.Node] = []
        self.miss: Miss | None = None
        self._bound: dict[Call, ir.Node] = {}

    def fail(self, node: ir.Node, reason: Callable[[], str], weight: int = 1) -> None:
        """Notes a mismatch. A higher weight marks one that is only in the details."""
        if self.explain:
            matched = 2 * (len(self.nodes) + len(self.captures)) + weight
            if self.miss is None or matched > self.miss.matched:
                self.miss = Miss(matched, node, reason())

    def root(self, pattern: Any, node: ir.Node) -> Iterator[ir.Value]:
        """Yields the output of `node` that the pattern stands for, once for each way."""
        for output in node.outputs:
            for _ in self.value(pattern, output, (node, -1)):
                yield output

    def value(self, pattern: Any, value: ir.Value | None, slot: Slot) -> Ways:
        if isinstance(pattern, AnyOf):
            source = value and value.producer()
            op_type = source and source.op_type
            for choice in pattern.choices:
                if self.explain or not isinstance(choice, Call) or choice.op_type == op_type:
                    yield from self.value(choice, value, slot)
        elif isinstance(pattern, Keyword):
            contents = None if value is None else self.facts[value].constant
            if value is not None and contents is None:
                self.fail(slot[0], lambda: f"{pattern.name} is not a constant")
            else:
                yield from self._attribute(pattern.name, pattern.argument, plain(contents), slot[0])
        elif pattern is None or value is None:
            if pattern is value:
                yield
            else:
                state = "is absent" if value is None else "is not in the pattern"
                self.fail(slot[0], lambda: f"{_role(slot)} {state}")
        elif isinstance(pattern, Call):
            yield from self._call(pattern, 0, value, slot)
        elif isinstance(pattern, Capture):
            yield from self._capture(pattern, value, slot)
        elif isinstance(pattern, Output):
            yield from self._call(pattern.call, pattern.index, value, slot)
        elif isinstance(pattern, Named):
            for _ in self.value(pattern.pattern, value, slot):
                yield from self._capture(pattern.capture, value, slot)
        elif self._literal(pattern, value, slot):
            yield

    def _call(self, call: Call, index: int, value: ir.Value, slot: Slot) -> Ways:
        node, reader = value.producer(), slot[0]
        if node is None or node.op_type != call.op_type or node.domain != call.domain:
            self.fail(reader, lambda: f"{_role(slot)} {_source(value)}, expected {call.op_type}", 0)
        elif value.index() != index:
            self.fail(reader, lambda: f"{_role(slot)} is not output {index} of {call.op_type}", 0)
        elif node.graph is not reader.graph:
            self.fail(reader, lambda: f"{_role(slot)} comes from outside this subgraph")
        elif call in self._bound:
            if self._bound[call] is node:
                yield
            else:
                self.fail(reader, lambda: f"{_role(slot)} is a second {call.op_type} node")
        else:
            found, inputs, attributes = _prepared(call, self.facts.version(node))
            self._bound[call] = node
            self.nodes.append(node)
            for _ in self._inputs(inputs, node):
                yield from self._attributes(attributes, node, found)
            self.nodes.pop()
            del self._bound[call]

    def _inputs(self, patterns: list[Any], node: ir.Node) -> Ways:
        count = len(node.inputs)
        slots = [(node, position) for position in range(count)]
        if node.domain or node.op_type not in COMMUTATIVE:
            absent = len(patterns) - count - any(isinstance(each, Rest) for each in patterns)
            yield from self._in_order(patterns, slots + [(node, count + i) for i in range(absent)])
        elif node.op_type in ASSOCIATIVE and len(patterns) > count:
            if not isinstance(patterns[-1], Rest):
                self.fail(node, lambda: f"it has fewer than {len(patterns)} operands in all", 0)
            for operands in self._regroupings([], slots, len(patterns)):
                yield from self._in_any_order(patterns, operands)
        else:
            yield from self._in_any_order(patterns, slots)

    def _in_order(self, patterns: Sequence[Any], slots: Sequence[Slot]) -> Ways:
        if not patterns and not slots:
            yield
            return
        first, rest = (patterns[0] if patterns else None), patterns[1:]
        if isinstance(first, Rest):
            taken = len(slots) - len(rest)
            ways, slots = self._rest(first.capture, slots[:taken]), slots[taken:]
        else:
            ways, slots = self.value(first, _input(slots[0]), slots[0]), slots[1:]
        for _ in ways:
            yield from self._in_order(rest, slots)

    def _in_any_order(self, patterns: Sequence[Any], slots: list[Slot]) -> Ways:
        if not patterns or not slots or isinstance(patterns[0], Rest):
            if slots or not patterns or isinstance(patterns[0], Rest):
                yield from self._in_order(patterns, slots)
            return
        for i, slot in enumerate(slots):
            for _ in self.value(patterns[0], _input(slot), slot):
                yield from self._in_any_order(patterns[1:], slots[:i] + slots[i + 1 :])

    def _regroupings(self, kept: list[Slot], open_: list[Slot], count: int) -> Iterator[list[Slot]]:
        """The ways to see a tree of one operator as that operator on `count` operands."""
        if len(kept) + len(open_) == count:
            yield kept + open_
        elif open_:
            (reader, _), value = open_[0], _input(open_[0])
            inner = value and value.producer()
            if inner and is_op(inner, reader.op_type) and inner.graph is reader.graph:
                self.nodes.append(inner)
                yield from self._regroupings(kept, [(inner, 0), (inner, 1), *open_[1:]], count)
                self.nodes.pop()
            yield from self._regroupings([*kept, open_[0]], open_[1:], count)

    def _rest(self, capture: Capture, slots: Sequence[Slot]) -> Ways:
        items = []
        for slot in slots:
            value = _input(slot)
            item = None if value is None else self._captured(capture, value, slot)
            if value is not None and item is None:
                return
            items.append(item)
        if slots or capture.name not in self.captures:
            yield from self._bind(capture.name, items, slots[0][0] if slots else self.nodes[-1])

    def _attributes(self, patterns: dict[str, Any], node: ir.Node, found: Signature | None) -> Ways:
        present = node.attributes.data
        if not patterns and not present:
            yield
            return
        actual = {name: attribute_value(attribute) for name, attribute in present.items()}
        others = {name: value for name, value in actual.items() if name not in patterns}
        try:
            for name in patterns.keys() - actual.keys():
                actual[name] = default_attribute(name, node, found, self.facts)
            for name, value in () if OTHER_ATTRIBUTES in patterns else others.items():
                default = default_attribute(name, node, found, self.facts)
                if not same_attribute(name, value, default, node, self.facts):
                    reason = f"{name} is {shown(value)}, but the pattern leaves it at its default"
                    self.fail(node, reason.__str__)
                    return
        except LookupError as error:
            self.fail(node, f"the default of {error} depends on a rank that is not known".__str__)
            return
        actual[OTHER_ATTRIBUTES] = others
        yield from self._each_attribute(list(patterns.items()), actual, node)

    def _each_attribute(
        self, patterns: list[tuple[str, Any]], actual: dict[str, Any], node: ir.Node
    ) -> Ways:
        if not patterns:
            yield
            return
        name, pattern = patterns[0]
        for _ in self._attribute(name, pattern, actual[name], node):
            yield from self._each_attribute(patterns[1:], actual, node)

    def _attribute(self, name: str, pattern: Any, actual: Any, node: ir.Node) -> Ways:
        if isinstance(pattern, AnyOf):
            for choice in pattern.choices:
                yield from self._attribute(name, choice, actual, node)
        elif isinstance(pattern, Capture):
            item = np.asarray(actual) if pattern.constant and actual is not None else actual
            if self._passes_test(pattern, item, node):
                yield from self._bind(pattern.name, item, node)
        elif not isinstance(pattern, Term) and same_attribute(
            name, actual, pattern, node, self.facts
        ):
            yield
        else:
            self.fail(node, lambda: f"{name} is {shown(actual)}, expected {shown(pattern)}")

    def _capture(self, capture: Capture, value: ir.Value, slot: Slot) -> Ways:
        item = self._captured(capture, value, slot)
        if item is not None:
            if capture.constant and capture.name not in self.captures:
                self.constants[capture.name] = value
            yield from self._bind(capture.name, item, slot[0])

    def _captured(self, capture: Capture, value: ir.Value, slot: Slot) -> Any:
        """What the rule would receive for this value, or None if it does not qualify."""
        fact, node, name = self.facts[value], slot[0], capture.name
        item: Any = fact.constant if capture.constant else Tensor(value, fact)
        if item is None:
            self.fail(node, lambda: f"{name} ({value.name!r}) is not a constant", 0)
        elif capture.is_scalar and not self._acts_as_scalar(item, slot):
            self.fail(node, lambda: f"{name} has shape {list(item.shape)}, expected a scalar")
        elif capture.dtypes and (fact.dtype is None or fact.dtype not in capture.dtypes):
            expected = " or ".join(sorted(map(str, capture.dtypes)))
            self.fail(node, lambda: f"{name} is {fact}, expected {expected}")
        elif capture.ranks and (fact.shape is None or fact.rank not in capture.ranks):
            self.fail(node, lambda: f"{name} is {fact}, expected rank {shown(capture.ranks)[1:-1]}")
        else:
            item = item.reshape(()) if capture.is_scalar else item
            return item if self._passes_test(capture, item, node) else None
        return None

    def _passes_test(self, capture: Capture, item: Any, node: ir.Node) -> bool:
        try:
            if capture.test is None or capture.test(item):
                return True
            self.fail(node, lambda: f"{capture.name} fails the pattern's test")
        except Declined as declined:
            self.fail(node, declined.__str__)
        return False

    def _bind(self, name: str, item: Any, node: ir.Node) -> Ways:
        if name not in self.captures:
            self.captures[name] = item
            yield
            del self.captures[name]
        elif _same_capture(self.captures[name], item):
            yield
        else:
            self.fail(node, lambda: f"{name} stands for two different things")

    def _acts_as_scalar(self, array: Any, slot: Slot) -> bool:
        if array.size != 1 or array.ndim == 0:
            return bool(array.size == 1)
        node, position = slot
        described = lookup(node.domain, node.op_type)
        if described is None or described.kind is not Kind.ELEMENTWISE:
            return False
        others = (fact for i, fact in enumerate(self.facts.of_inputs(node)) if i != position)
        return any(fact and len(fact.shape or ()) >= array.ndim for fact in others)

    def _literal(self, literal: Any, value: ir.Value, slot: Slot) -> bool:
        array, node = self.facts[value].constant, slot[0]
        if array is None:
            self.fail(node, lambda: f"{_role(slot)} {_source(value)}, expected {shown(literal)}", 0)
            return False
        shape = np.shape(literal)
        fits = array.shape == shape if shape else self._acts_as_scalar(array, slot)
        if fits and matches_literal(array, literal):
            return True
        self.fail(node, lambda: f"{_role(slot)} is {shown(array)}, expected {shown(literal)}")
        return False


def _input(slot: Slot) -> ir.Value | None:
    node, position = slot
    return node.inputs[position] if position < len(node.inputs) else None


def _source(value: ir.Value) -> str:
    node = value.producer()
    if node is not None:
        return f"comes from {node.domain}{'.' if node.domain else ''}{node.op_type}"
    return "is an input of the graph" if value.is_graph_input() else "is a constant"


def _same_capture(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a != b:
        a, b = a.constant, b.constant
        return a is not None and b is not None and same_array(a, b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and same_array(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_capture, a, b))
    return bool(a == b)
