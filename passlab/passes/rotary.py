"""Recognizing rotary position embeddings."""

from __future__ import annotations

from typing import Any

from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.passes.sizes import shape_of, size_of
from passlab.passes.sources import (
    RESHAPES,
    Segment,
    axis_before_reshape,
    first_with_size,
    made_by,
    operand,
    segment_of,
)
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, op, require, var

_KEEP_HALVES = ("Cos", "Sin", "Cast", "Mul", "Expand", "Slice", "Gather", "Transpose", *RESHAPES)


_EXAMPLE = """(float[2,3,5,4] x, float[5,2] angles) => (y) <int64[2] halves = {2, 2}> {
    a, b = Split<axis=-1>(x, halves)"""


def _repeats_itself(x: Tensor, axis: int, graph: Rewriter) -> bool:
    """Whether the two halves of an axis, which is counted from the end, are equal."""
    if x.rank < -axis or x.shape[axis] == 1:
        return True
    if x.constant is not None:
        half, rows = x.shape[axis] // 2, x.constant.swapaxes(axis, 0)
        return bool(len(rows) == 2 * half and (rows[:half] == rows[half:]).all())
    node = made_by(x, "Concat", *_KEEP_HALVES)
    how: Any = node and graph.operator(node)
    if node is None or how is None:
        return False
    source = operand(node, 0, graph)
    before: int | None = axis
    if node.op_type == "Concat":
        return how.axis % x.rank == axis % x.rank and node.inputs == (source.ir, source.ir)
    if node.op_type == "Mul" and not _repeats_itself(operand(node, 1, graph), axis, graph):
        return False
    if node.op_type == "Slice" and axis % x.rank in how.bounds(x.rank):
        return False
    if node.op_type == "Gather" and how.axis % source.rank >= source.rank + axis:
        return False
    if node.op_type == "Transpose":
        before = how.perm and how.perm[axis] - x.rank
    elif node.op_type in RESHAPES:
        before = axis_before_reshape(x, source, axis)
    return before is not None and _repeats_itself(source, before, graph)


def _halved(first: Tensor, second: Tensor, graph: Rewriter) -> Tensor:
    """The tensor of rank 4 whose last axis these are the halves of."""
    low, high = segment_of(first, graph), segment_of(second, graph)
    require(low, "it is not made of the halves of one tensor")
    assert low is not None
    x, half = low.source, low.stop
    require(x.rank == 4 and x.dtype in FUSABLE, "it is not a batch of heads")
    halves = Segment(x, 3, 0, half), Segment(x, 3, half, x.shape[3])
    require((low, high) == halves and x.shape[3] == 2 * half, "the parts are not the two halves")
    return x


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, graph: Rewriter) -> Term:
    """RotaryEmbedding of `x`, by the first half-head of each table's last axis."""
    require(cos.shape == sin.shape and 2 <= cos.rank <= 4, "the tables differ in shape")
    batch, *middle, width = (1,) * (4 - cos.rank) + cos.shape
    head_axis = 1 if middle == [1, x.shape[2]] else 2
    fits = batch in (1, x.shape[0]) and (head_axis == 1 or middle == [x.shape[1], 1])
    require(fits, "the tables do not have one row for each position")
    half = x.shape[3] // 2

    def table(full: Tensor) -> Term:
        rows: Term = full
        if full.rank < 4:
            rows = op.Unsqueeze(rows, axes=list(range(4 - full.rank)))
        rows = op.Squeeze(rows, axes=[head_axis])
        if width != half:
            rows = op.Slice(rows, starts=[0], ends=[half], axes=[2])
        if batch != x.shape[0] and not graph.any_opset:  # Only `compile` broadcasts them.
            rows = op.Expand(rows, shape_of(size_of(*first_with_size(x, 0, graph)), 1, 1))
        return rows

    if head_axis == 1:
        return op.RotaryEmbedding(x, table(cos), table(sin))
    heads, size = x.shape[2:]
    require(isinstance(heads, int), "the number of heads is not fixed")
    flat = op.Reshape(x, [0, 0, heads * size])
    rotated = op.RotaryEmbedding(flat, table(cos), table(sin), num_heads=heads)
    return op.Reshape(rotated, [0, 0, heads, size])


@rule(
    var.x * var.cos + op.Concat(-var.second, var.first, axis=-1) * var.sin,
    examples=[
        _EXAMPLE
        + """ twice = Concat<axis=-1>(angles, angles) c = Cos(twice) s = Sin(twice)
        n = Neg(b) r = Concat<axis=-1>(n, a) p = Mul(x, c) q = Mul(r, s) y = Add(p, q) }"""
    ],
    needs_opset=23,
)
@rounds_differently
def fuse_rotary_embedding(
    x: Tensor, first: Tensor, second: Tensor, cos: Tensor, sin: Tensor, graph: Rewriter
) -> Any:
    """x * cos + concat(-x2, x1) * sin = RotaryEmbedding(x, cos, sin)"""
    require(_halved(first, second, graph) == x, "the halves are those of another tensor")
    require(cos.shape[-1:] == x.shape[-1:], "the tables are not as wide as a head")
    repeating = all(_repeats_itself(table, -1, graph) for table in (cos, sin))
    require(repeating, "the two halves may be turned by different angles")
    return _rotated(x, cos, sin, graph)


@rule(
    op.Concat(
        var.first * var.cos - var.second * var.sin,
        var.second * var.cos + var.first * var.sin,
        axis=-1,
    ),
    examples=[
        _EXAMPLE
        + """ c = Cos(angles) s = Sin(angles) ac = Mul(a, c) bs = Mul(b, s) bc = Mul(b, c)
        as = Mul(a, s) p = Sub(ac, bs) q = Add(bc, as) y = Concat<axis=-1>(p, q) }"""
    ],
    needs_opset=23,
)
@rounds_differently
def fuse_rotary_halves(
    first: Tensor, second: Tensor, cos: Tensor, sin: Tensor, graph: Rewriter
) -> Any:
    """concat(x1 * cos - x2 * sin, x2 * cos + x1 * sin) = RotaryEmbedding(x, cos, sin)"""
    require(cos.shape[-1:] == first.shape[-1:], "the tables are not as wide as half a head")
    return _rotated(_halved(first, second, graph), cos, sin, graph)
