"""A quick look at operators and constants, which spares the matcher most nodes that cannot match.

A screen never rejects what the matcher would accept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from passlab.graph.shapes import Facts
from passlab.rewrite.matching import ASSOCIATIVE, COMMUTATIVE, leaves
from passlab.rewrite.terms import AnyOf, Call, Capture, Named, Output, Rest

NodeScreen = Callable[[ir.Node, Facts], bool]
_ValueScreen = Callable[[ir.Value, Facts], bool]

# More than a literal can be off by in any float type.
_SLACK = 0.02


@functools.lru_cache(maxsize=1024)  # The choices of a pattern share most of their parts.
def screen(call: Call) -> NodeScreen:
    """The screen for a node that is known to be of the call's operator."""
    if not call.domain and call.op_type in COMMUTATIVE:
        return _in_any_order(call)
    tests = []
    for position, pattern in enumerate(call.inputs):
        if isinstance(pattern, Rest):
            break
        if test := _value_screen(pattern):
            tests.append((position, test))

    def fits(node: ir.Node, facts: Facts) -> bool:
        inputs = node.inputs
        for position, test in tests:
            # What is not an input here may be an attribute, or optional.
            value = inputs[position] if position < len(inputs) else None
            if value is not None and not test(value, facts):
                return False
        return True

    return fits


def _in_any_order(call: Call) -> NodeScreen:
    op_type = call.op_type
    patterns = leaves(call) if op_type in ASSOCIATIVE else call.inputs
    tests = [test for pattern in patterns if (test := _value_screen(pattern))]
    levels = len(patterns) - 2 if op_type in ASSOCIATIVE else 0

    def fits(node: ir.Node, facts: Facts) -> bool:
        operands = level = node.inputs
        for _ in range(levels):
            inner = (value.producer() for value in level if value is not None)
            level = [v for each in inner if each and each.op_type == op_type for v in each.inputs]
            operands = [*operands, *level]
        if len(operands) < 2 + 2 * levels and levels:
            return False
        for test in tests:
            for value in operands:
                if value is None or test(value, facts):
                    break
            else:
                return False
        return True

    return fits


def _value_screen(pattern: Any) -> _ValueScreen | None:
    """None if it is not worth looking."""
    if isinstance(pattern, Named):
        return _value_screen(pattern.pattern)
    if isinstance(pattern, Call | Output):
        return _made_by(pattern.call if isinstance(pattern, Output) else pattern)
    if isinstance(pattern, AnyOf):
        return _either(pattern)
    if isinstance(pattern, Capture) and pattern.constant:
        return _constant(pattern)
    return _near(pattern) if isinstance(pattern, int | float) else None


def _made_by(call: Call) -> _ValueScreen:
    op_type, inputs_fit = call.op_type, screen(call)

    def fits(value: ir.Value, facts: Facts) -> bool:
        node = value.producer()
        return node is not None and node.op_type == op_type and inputs_fit(node, facts)

    return fits


@functools.lru_cache(maxsize=1024)
def _either(pattern: AnyOf) -> _ValueScreen | None:
    tests = [test for choice in pattern.choices if (test := _value_screen(choice))]

    def fits(value: ir.Value, facts: Facts) -> bool:
        for test in tests:  # noqa: SIM110  A generator would take as long as the tests.
            if test(value, facts):
                return True
        return False

    return fits if len(tests) == len(pattern.choices) else None


def _constant(capture: Capture) -> _ValueScreen:
    if capture.is_scalar:
        return lambda value, facts: (x := facts[value].constant) is not None and x.size == 1
    # A test may count on the type and rank that the capture asks for.
    test = None if capture.dtypes or capture.ranks else capture.test

    def fits(value: ir.Value, facts: Facts) -> bool:
        array = facts[value].constant
        try:
            return array is not None and (test is None or bool(test(array)))
        except Exception:  # The matcher may never get this far, and reports it if it does.
            return True

    return fits


def _near(number: float) -> _ValueScreen:
    def fits(value: ir.Value, facts: Facts) -> bool:
        array = facts[value].constant
        if array is None or array.size != 1 or array.dtype.kind not in "fiu":
            return array is not None and array.size == 1
        return not abs(array.item() - number) > _SLACK * abs(number)

    return fits
