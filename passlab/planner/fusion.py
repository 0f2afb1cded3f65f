"""Decides which nodes share a generated kernel.

A node joins the kernel of its readers if they are all in one. So a kernel has a single result, and
fusing can never make a cycle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from passlab.graph.shapes import Facts
from passlab.kernels.steps import Operation
from passlab.ops import Kind, Operator
from passlab.ops.elementwise import TRANSCENDENTAL
from passlab.planner.builder import Builder, Stage
from passlab.planner.plan import Plan

_MAX_NODES = 48
# A node is traced once for each distinct position at which the kernel needs it.
_MAX_POSITIONS = 4
_SAME_POSITION = frozenset({()})
_VIEWS = (Kind.RESHAPE, Kind.VIEW)
_FUSABLE = (*_VIEWS, Kind.ELEMENTWISE, Kind.MOVE, Kind.ROWS, Kind.WINDOW)


@dataclass
class _Kernel:
    root: ir.Node
    shape: tuple[int, ...]
    size: int = 1
    rows: Any = None  # The shape and axes that its reductions share.


@dataclass
class _Member:
    kernel: _Kernel
    operator: Operator
    positions: frozenset[tuple[Any, ...]]
    evaluations: int  # How many of its elements the kernel computes, repeats included.


def _rows(operation: Operation, facts: Facts) -> Any:
    operator, first = operation.operator, operation.operands[:1]
    if operator is None or operator.kind is not Kind.ROWS or not first or first[0] is None:
        return None
    shape = facts[first[0]].shape
    return shape, operator.reduced_axes(len(shape))


def _demand(value: ir.Value, reader: ir.Node, member: _Member, facts: Facts) -> tuple[Any, int]:
    """At which positions a member reads a value, and how many times in all."""
    kind, size = member.operator.kind, math.prod(facts[value].shape)
    made = max(math.prod(facts[reader.outputs[0]].shape), 1)
    if kind is Kind.ELEMENTWISE:
        return member.positions, member.evaluations
    if kind is Kind.ROWS and facts[value].shape == member.kernel.rows[0]:
        return member.positions, size
    moved = frozenset((*position, id(reader)) for position in member.positions)
    if kind is Kind.WINDOW:
        return moved, member.evaluations * math.prod(getattr(member.operator, "kernel_shape", ()))
    repeats = max(member.evaluations // made, 1)
    return moved, min(member.evaluations, size * repeats) if kind in _VIEWS else member.evaluations


def _joined(operation: Operation, readers: dict[ir.Node, _Member], facts: Facts) -> _Member | None:
    """The node as a member of its readers' kernel, or None if it is better off alone."""
    node, operator = operation.node, operation.operator
    assert operator is not None
    kernel = next(iter(readers.values())).kernel
    if kernel.size >= _MAX_NODES or any(m.kernel is not kernel for m in readers.values()):
        return None
    value = node.outputs[0]
    demands = [_demand(value, reader, member, facts) for reader, member in readers.items()]
    positions = frozenset().union(*(each for each, _ in demands))
    size, evaluations = math.prod(facts[value].shape), max(count for _, count in demands)
    if len(positions) > _MAX_POSITIONS:
        return None
    if operator.name == "Expand":
        evaluations = max(evaluations, size)
    if rows := _rows(operation, facts):
        shape, axes = rows
        reduced = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        fits = facts[value].shape == kernel.shape or (
            facts[value].shape in (shape, reduced) and kernel.shape in (shape, reduced)
        )
        if positions != _SAME_POSITION or not fits or kernel.rows not in (None, rows):
            return None
        kernel.rows = rows
    elif evaluations > size and operator.kind not in _VIEWS:
        # What depends on the row alone is computed once for it, outside the loop over columns.
        per_row = positions == _SAME_POSITION and facts[value].shape[-1:] in ((1,), ())
        cheap = operator.kind is Kind.ELEMENTWISE and operator.name not in TRANSCENDENTAL
        in_window = any(member.operator.kind is Kind.WINDOW for member in readers.values())
        if operator.kind is Kind.WINDOW or in_window or not (cheap or per_row):
            return None
    elif operator.kind is Kind.WINDOW and (positions != _SAME_POSITION or kernel.rows):
        return None
    kernel.size += 1
    return _Member(kernel, operator, positions, evaluations)


@Stage
def fuse_kernels(plan: Plan, graph: Builder) -> None:
    """Puts chains of elementwise, indexing and reducing nodes into one kernel each."""
    facts, results = graph.facts, set(plan.results)
    members: dict[ir.Node, _Member] = {}
    for operation in reversed(plan.operations):
        node, operator = operation.node, operation.operator
        if operator is None or operator.kind not in _FUSABLE or len(node.outputs) > 1:
            continue
        if node in plan.concatenated:
            continue
        value = node.outputs[0]
        readers = {reader: members[reader] for reader in value.consumers() if reader in members}
        member = None
        if readers and len(readers) == len(value.consumers()) and value not in results:
            member = _joined(operation, readers, facts) if graph.allows(node) else None
        if member is not None:
            members[node], plan.fused_into[node] = member, member.kernel.root
        elif operator.kind not in _VIEWS:
            kernel = _Kernel(node, facts[value].shape, rows=_rows(operation, facts))
            members[node] = _Member(kernel, operator, _SAME_POSITION, math.prod(kernel.shape))
