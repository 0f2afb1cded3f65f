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
    only_reader,
)
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, any_of, const, op, require, var

_UNARY = ("Not", "IsNaN", "IsInf")
_ARITHMETIC = ["Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min"]
_BINARY = [getattr(op, name) for name in (*_ARITHMETIC, *PREDICATES) if name not in _UNARY]
_WIDE = any_of(op.Expand(var.x, var.shape), op.ConstantOfShape(var.shape, **var.how)).named("wide")
_ROW = "(float[b,3] x, float[3] row) => (y) { shape = Shape(x) wide = Expand(row, shape)"


@rule(
    any_of(
        *(f(*pair, **var.settings) for f in _BINARY for pair in ((_WIDE, var.a), (var.a, _WIDE))),
        op.Where(_WIDE, var.a, var.b),
        op.Where(var.a, _WIDE, var.b),
        op.Where(var.a, var.b, _WIDE),
    ).named("y"),
    examples=[_ROW + " y = Add(x, wide) }"],
)
def remove_broadcast(
    x: Tensor | None,
    wide: Tensor,
    a: Tensor,
    b: Tensor | None,
    y: Tensor,
    node: ir.Node,
    graph: Rewriter,
) -> Any:
    """a + Expand(x) = a + x, where a has the full shape, and likewise for all that broadcasts"""
    require(graph.opset >= 8, "the opset is older than broadcasting")
    shapes = [each.shape for each in (x, a, b) if each and each != wide]
    require(dims.broadcast_shapes((), *shapes) == y.shape, "the result needs the expanded shape")
    narrow = filling(wide, graph) if x is None else x
    require(narrow is not None, "the constant is not known")
    inputs = [narrow if value is wide.ir else value for value in node.inputs]
    return getattr(op, node.op_type)(*inputs, **attributes(node))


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
