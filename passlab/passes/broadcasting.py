"""Expands that broadcasting makes needless."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.ops.elementwise import PREDICATES
from passlab.passes.settings import attributes
from passlab.passes.sizes import shape_of, size_of
from passlab.passes.sources import (
    counts_along,
    filling,
    first_with_size,
    long_axes,
    made_by,
    only_reader,
    operand,
)
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, any_of, const, op, require, var

_BROADCASTING = ["Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Where"]
_BROADCASTING += sorted(PREDICATES.keys() - {"Not", "IsNaN", "IsInf"})
_ROW = "(float[b,3] x, float[3] row) => (y) { shape = Shape(x) wide = Expand(row, shape)"


def _narrow(x: Tensor, graph: Rewriter) -> tuple[Any, dims.Shape] | None:
    """What `x` is a broadcast of, and its shape."""
    if node := made_by(x, "Expand"):
        source = operand(node, 0, graph)
        return source, source.shape
    if made_by(x, "ConstantOfShape") and (number := filling(x, graph)) is not None:
        return number, ()
    return None


@rule(
    any_of(*(getattr(op, name)(*var.operands, **var.settings) for name in _BROADCASTING)).named(
        "y"
    ),
    examples=[_ROW + " y = Add(x, wide) }"],
)
def remove_broadcast(operands: list[Tensor], y: Tensor, node: ir.Node, graph: Rewriter) -> Any:
    """x + Expand(z) = x + z, where x has the full shape, and likewise for all that broadcasts"""
    for position, each in enumerate(operands):
        if found := _narrow(each, graph):
            require(graph.opset >= 8, "the opset is older than broadcasting")
            before, after = operands[:position], operands[position + 1 :]
            others = (other.shape for other in (*before, *after))
            if dims.broadcast_shapes(found[1], *others) == y.shape:
                return getattr(op, node.op_type)(*before, found[0], *after, **attributes(node))
    return None


_EXPANDED = op.Expand(var.x, var.shape).named("wide")


@rule(
    any_of(
        op.Cast(_EXPANDED, **var.settings),
        op.Not(_EXPANDED),
        _EXPANDED & var.other,
        op.Where(_EXPANDED, const.a.scalar, const.b.scalar),
        op.Sub(const.a.scalar, _EXPANDED),
        _EXPANDED * const.b.scalar,
    ),
    examples=[_ROW + " y = Cast<to=11>(wide) }"],
)
def delay_expand(x: Tensor, shape: Tensor, wide: Tensor, node: ir.Node, graph: Rewriter) -> Any:
    """f(Expand(x)) = Expand(f(x)), so that f has fewer elements to work on"""
    require(only_reader(wide.ir), "the expanded tensor is needed elsewhere too")
    inputs = [x if value is wide.ir else value for value in node.inputs]
    return op.Expand(getattr(op, node.op_type)(*inputs, **attributes(node)), shape)


@rule(
    op.Expand(var.x, var.shape).named("y"),
    examples=[
        """(float[b,1] x) => (y) <int64[1] first = {0}, int64[1] three = {3}> {
        s = Shape(x) b = Gather(s, first) t = Concat<axis=0>(b, three) y = Expand(x, t) }"""
    ],
)
def freeze_expand_target(x: Tensor, shape: Tensor, y: Tensor) -> Any:
    """Gives an Expand a constant target, with 1 for each size that stays"""
    require(shape.constant is None, "the target is a constant already")
    before = (1,) * (y.rank - x.rank) + x.shape
    target = [1 if old == new else new for old, new in zip(before, y.shape, strict=True)]
    require(target and dims.is_static(target), "a new size is not fixed")
    return op.Expand(x, target)


@rule(
    op.Expand(_EXPANDED, var.target).named("y"),
    examples=[_ROW + " y = Expand(wide, shape) }"],
)
def merge_expands(x: Tensor, target: Tensor, y: Tensor) -> Any:
    """Expand(Expand(x)) = Expand(x), where the second target says it all"""
    require(target.fact.is_small, "the rank of the target is not known")
    sizes = tuple(target.fact.contents().tolist())
    require(dims.broadcast_shapes(x.shape, sizes) == y.shape, "the first Expand adds to the shape")
    return op.Expand(x, target)


@rule(
    var.positions >= 0,
    examples=[
        """(bool[n] m) => (y) <int64 zero = {0}, int64 one = {1}> {
        n = Size(m) p = Range(zero, n, one) y = GreaterOrEqual(p, zero) }"""
    ],
)
def resolve_position_sign(positions: Tensor, graph: Rewriter) -> Any:
    """position >= 0 is always true. PyTorch writes this for a mask that is not causal"""
    counted = any(counts_along(positions, axis, graph) for axis in long_axes(positions.shape))
    require(counted, "the numbers may be negative")
    sizes = (size_of(*first_with_size(positions, axis, graph)) for axis in range(positions.rank))
    return op.Expand(np.True_, shape_of(*sizes))
