"""Assertions for your own pytest files: the expected graph, no change, and the same numbers.

Wherever these take a model, they also take a graph in ONNX's text format; see `parse`.
"""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.checks.text import as_model, parse
from passlab.checks.verification import verify
from passlab.graph.model import Model
from passlab.graph.shapes import Facts, declared
from passlab.graph.structure import is_op, needed_nodes
from passlab.ops import dtypes
from passlab.ops.base import signature
from passlab.ops.facts import Array
from passlab.ops.schema import attribute_value
from passlab.rewrite.comparing import shown
from passlab.rewrite.passes import as_pass
from passlab.rewrite.rules import Rule
from passlab.rewrite.run import Run

__all__ = [
    "assert_rewrites",
    "assert_same_graph",
    "assert_same_numbers",
    "assert_unchanged",
    "parse",
]


def assert_same_numbers(a: Any, b: Any, inputs: Any = None, tolerance: float | None = None) -> None:
    """Asserts that `passlab.verify` finds no difference."""
    __tracebackhide__ = True
    first, second = as_model(a), b if isinstance(b, Run) else as_model(b)
    if not (verdict := verify(first, second, inputs, tolerance=tolerance)):
        raise AssertionError(repr(verdict))


def assert_same_graph(got: Any, expected: Any) -> None:
    """Asserts equal operators, wiring, attributes, constants and interface.

    Inner names, the order of independent nodes and rounding in constants do not count.
    """
    __tracebackhide__ = True
    ours, theirs = _Listing(as_model(got)), _Listing(as_model(expected))
    ours.adopt_constants(theirs)
    actual, wanted = ours.lines(), theirs.lines()
    if actual != wanted:
        lines = difflib.unified_diff(wanted, actual, "expected", "got", lineterm="", n=8)
        raise AssertionError("\n".join(["The graphs differ.", *lines]))


def assert_rewrites(item: Any, model: Any, expected: Any = None, inputs: Any = None) -> Run:
    """Asserts that a pass changes a model, into `expected` if given, and keeps its numbers."""
    __tracebackhide__ = True
    item, model = as_pass(item), as_model(model)
    run = item.run(model)
    if not run.log:
        reasons = item.why_not(model).reason[:3] if isinstance(item, Rule) else ()
        raise AssertionError("\n".join([f"{item.name!r} changed nothing.", *reasons]))
    if expected is not None:
        assert_same_graph(run, as_model(expected, model.opset))
    assert_same_numbers(model, run, inputs)
    return run


def assert_unchanged(item: Any, model: Any) -> None:
    """Asserts that a pass leaves a model alone."""
    __tracebackhide__ = True
    if log := as_pass(item).run(as_model(model)).log:
        first = log[0]
        raise AssertionError(f"{first.pass_name!r} fired at {first.node!r}: {first.summary}.")


class _Listing:
    """A model as lines of text, in an order and with names that follow from its structure."""

    def __init__(self, model: Model) -> None:
        self._model, self._facts = model, Facts(model.ir)
        self._names: dict[ir.Value, str] = {}
        self._known: list[Array] = []

    def adopt_constants(self, other: _Listing) -> None:
        """Makes constants that are equal up to rounding read the same in both listings."""
        self._known = other._known

    def lines(self) -> list[str]:
        graph = self._model.ir.graph
        self._names = {value: str(value.name) for value in graph.inputs}
        inputs = [f"input {value.name}: {declared(value)}" for value in graph.inputs]
        outputs = "outputs " + ", ".join(str(value.name) for value in graph.outputs)
        return [*inputs, *self._graph(graph, ""), outputs]

    def _graph(self, graph: ir.Graph, indent: str) -> Iterator[str]:
        needed = needed_nodes(graph, inner=False)
        unused = sorted(set(graph) - set(needed), key=lambda node: node.op_type)
        for node in needed:
            if not is_op(node, "Constant"):
                yield from self._node(node, indent)
        yield from (f"{indent}unused {n.op_type}" for n in unused if not is_op(n, "Constant"))
        yield f"{indent}return {', '.join(map(self._operand, graph.outputs))}"

    def _node(self, node: ir.Node, indent: str) -> Iterator[str]:
        found = signature(node.domain, node.op_type, self._facts.version(node))
        arguments, bodies = list(map(self._operand, node.inputs)), []
        for name, attribute in sorted(node.attributes.items()):
            value = attribute_value(attribute)
            if isinstance(value, ir.Graph):
                bodies.append((name, value))
            elif (text := self._setting(value)) != self._setting(
                found and found.defaults.get(name)
            ):
                arguments.append(f"{name}={text}")
        results = ", ".join(map(self._fresh_name, node.outputs))
        operator = f"{node.domain}.{node.op_type}".removeprefix(".")
        yield f"{indent}{results} = {operator}({', '.join(arguments)})"
        for name, body in bodies:
            yield f"{indent}  {name}({', '.join(map(self._fresh_name, body.inputs))}):"
            yield from self._graph(body, indent + "    ")

    def _fresh_name(self, value: ir.Value) -> str:
        return self._names.setdefault(value, f"%{len(self._names)}")

    def _setting(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return self._constant(value)
        return f"[{', '.join(map(shown, value))}]" if isinstance(value, tuple) else shown(value)

    def _operand(self, value: ir.Value | None) -> str:
        if value is None or value in self._names:
            return "absent" if value is None else self._names[value]
        return self._constant(self._facts[value].constant)

    def _constant(self, array: Array) -> str:
        if array is None:
            return "a sparse constant"
        alike = (x for x in self._known if (x.dtype, x.shape) == (array.dtype, array.shape))
        if array.dtype in dtypes.FLOATS:
            slack = 8 * dtypes.epsilon(array.dtype)
            array = next((x for x in alike if np.allclose(x, array, slack, 0, True)), array)
            self._known.append(array)
        contents = str(array.tolist()) if array.size <= 8 else _digest(array)
        return f"{array.dtype}{list(array.shape)} {contents}"


def _digest(array: Array) -> str:
    data = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
    return f"#{hashlib.sha256(data).hexdigest()[:8]}"
