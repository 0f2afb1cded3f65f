"""Cutting and joining that cancels out, or can be done in one step."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.structure import use_count
from passlab.ops.facts import Array
from passlab.ops.views import static_range
from passlab.passes.reshapes import reshaped, reshaping
from passlab.passes.sources import (
    Segment,
    counts_along,
    long_axes,
    made_by,
    only_reader,
    operand,
    segment_of,
)
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, const, op, require, var

_MATRIX = "(float[4,6] x) => (y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3}>"


def _slice(x: Any, name: str) -> Term:
    return op.Slice(x, *getattr(var, f"{name}_bounds"), **getattr(var, f"{name}_how")).named(name)


def _bounds(y: Tensor, graph: Rewriter) -> dict[int, tuple[Any, Any, int]]:
    cut: Any = (node := made_by(y, "Slice")) and graph.operator(node)
    require(cut is not None, "its axes or steps are not constants")
    return dict(cut.bounds(y.rank))


@rule(
    _slice(var.x, "y"),
    examples=[
        "(float[3] x) => (y) <int64[1] a = {0}, int64[1] b = {9}> { t = Slice(x, a, b) y = Neg(t) }"
    ],
)
def remove_slice(x: Tensor, y: Tensor, graph: Rewriter) -> Any:
    """Slice(x) = x, where it takes everything in order"""
    require(x.shape == y.shape, "it changes the shape")
    require(all(step > 0 for *_, step in _bounds(y, graph).values()), "it may reverse an axis")
    return x


@rule(
    _slice(_slice(var.x, "inner"), "y"),
    examples=[_MATRIX + "{ t = Slice(x, one, three, one) y = Slice(t, one, three, zero) }"],
)
def merge_slices(x: Tensor, inner: Tensor, y: Tensor, graph: Rewriter) -> Any:
    """Two Slices with constant bounds are one"""
    require(only_reader(inner.ir), "the first Slice is needed elsewhere too")
    merged, second = _bounds(inner, graph), _bounds(y, graph)
    numbers = itertools.chain(*merged.values(), *second.values())
    require(dims.is_static(numbers), "the bounds are not constants")
    for axis, bounds in second.items():
        if axis in merged:
            require(isinstance(x.shape[axis], int), "an axis of unknown size is cut twice")
            outer = static_range(*merged[axis], x.shape[axis])
            taken = static_range(*bounds, len(outer))
            require(outer.step > 0 and taken.step > 0 and taken, "an axis is reversed or emptied")
            merged[axis] = outer[taken[0]], outer[taken[-1]] + 1, outer.step * taken.step
        else:
            merged[axis] = bounds
    starts, ends, steps = map(list, zip(*merged.values(), strict=True))
    strided = {"steps": steps} if set(steps) != {1} else {}
    return op.Slice(x, starts=starts, ends=ends, axes=list(merged), **strided)


@rule(
    reshaping(_slice(var.x, "row"), "y"),
    examples=[_MATRIX + "{ t = Slice(x, zero, one, one) y = Squeeze(t, one) }"],
)
def gather_single_slice(x: Tensor, row: Tensor, y: Tensor, graph: Rewriter) -> Any:
    """Squeeze(Slice(x, i, i + 1)) = Gather(x, i)"""
    part = segment_of(row, graph)
    require(part and part.stop == part.start + 1 and only_reader(row.ir), "it is not one position")
    assert part is not None
    require(y.shape == row.shape[: part.axis] + row.shape[part.axis + 1 :], "other axes change")
    return op.Gather(x, part.start, axis=part.axis)


def _joins(a: Segment | None, b: Segment | None) -> bool:
    return bool(a and b and (a.source, a.axis, a.stop) == (b.source, b.axis, b.start))


@rule(
    op.Concat(*var.parts, axis=var.axis).named("y"),
    examples=["(float[2] x) => (y) { t = Concat<axis=0>(x, x) y = Concat<axis=0>(t, x) }"],
)
def simplify_concat(parts: list[Tensor], axis: int, y: Tensor, graph: Rewriter) -> Any:
    """Flattens nested Concats, drops empty operands, and gives back a tensor that was cut up"""
    axis, flat = axis % y.rank, []
    for part in parts:
        inner = made_by(part, "Concat") if only_reader(part.ir) else None
        if inner and inner.attributes.get_int("axis", 0) % y.rank == axis:
            flat += [operand(inner, i, graph) for i in range(len(inner.inputs))]
        elif part.rank != y.rank or part.shape[axis] != 0:
            flat.append(part)
    first = segment_of(flat[0], graph) if flat else None
    if first and (first.axis, first.start, first.source.shape) == (axis, 0, y.shape):
        segments = (segment_of(part, graph) for part in flat)
        if all(itertools.starmap(_joins, itertools.pairwise(segments))):
            return first.source
    require(flat and flat != parts, "there is nothing to simplify")
    return flat[0] if len(flat) == 1 else op.Concat(*flat, axis=axis)


_JOINED = op.Concat(*var.parts, axis=var.axis)
_PAIR = "(float[2] a, float[2] b) => (y) <int64[1] i = {2}, int64[1] j = {4}, int64[2] s = {2, 2}>"


def _part_at(parts: list[Tensor], axis: int, x: Tensor, graph: Rewriter) -> Tensor:
    wanted, start = segment_of(x, graph), 0
    require(wanted and wanted.axis == axis % x.rank, "it does not cut the joined axis")
    assert wanted is not None
    edges = {}
    for part in parts:
        edges[start, start + part.shape[axis]] = part
        start += part.shape[axis]
    require((wanted.start, wanted.stop) in edges, "it does not cut where the operands meet")
    return edges[wanted.start, wanted.stop]


@rule(
    _slice(_JOINED, "y"),
    examples=[_PAIR + "{ t = Concat<axis=0>(a, b) u = Slice(t, i, j) y = Neg(u) }"],
)
def cancel_concat_slice(parts: list[Tensor], axis: int, y: Tensor, graph: Rewriter) -> Any:
    """A Slice that takes one operand of a Concat is that operand"""
    return _part_at(parts, axis, y, graph)


@rule(
    op.Split(_JOINED, *var.sizes, **var.how),
    examples=[_PAIR + "{ t = Concat<axis=0>(a, b) u, v = Split(t, s) y = Sub(u, v) }"],
)
def cancel_concat_split(parts: list[Tensor], axis: int, node: ir.Node, graph: Rewriter) -> Any:
    """A Split where the operands of a Concat meet gives back those operands"""
    return [
        _part_at(parts, axis, graph.tensor(value), graph) if use_count(value) else None
        for value in node.outputs
    ]


@rule(
    op.Gather(var.x, const.indices, axis=var.axis).named("y"),
    examples=[{"x": (3, 2), "indices": [[0, 1, 2]], "axis": 0}],
)
def remove_gather(x: Tensor, indices: Array, axis: int, y: Tensor, graph: Rewriter) -> Any:
    """A Gather of every position in order only changes the shape"""
    require(indices.size == x.shape[axis], "it does not take each position once")
    require(
        (indices.ravel() % max(indices.size, 1) == np.arange(indices.size)).all(), "it reorders"
    )
    return reshaped(x, y.shape, graph)


_GRID = """(float[b,n] x) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}> {
    shape = Shape(x) b = Gather(shape, zero) n = Gather(shape, one)
    rows = Range(zero, b, one) row = Unsqueeze(rows, last) column = Range(zero, n, one)"""


def _counted_axis(x: Tensor, graph: Rewriter) -> int:
    """The one axis along which `x` counts up from zero, counted from the end."""
    axes = [axis for axis in long_axes(x.shape) if counts_along(x, axis, graph)]
    require(axes, "the indices are not known to be the positions in order")
    return axes[0]


@rule(
    op.Gather(var.x, (var.row * var.width + var.column).named("indices")).named("y"),
    examples=[
        _GRID + "f = Flatten<axis=2>(x) s = Mul(row, n) i = Add(s, column) y = Gather(f, i) }"
    ],
)
def remove_flat_gather(
    x: Tensor,
    row: Tensor,
    width: Tensor,
    column: Tensor,
    indices: Tensor,
    y: Tensor,
    graph: Rewriter,
) -> Any:
    """Gather(x, row * width + column) over a whole grid only changes the shape"""
    axes = [_counted_axis(row, graph), _counted_axis(column, graph)]
    require(long_axes(indices.shape) == axes, "the indices are not a grid")
    rows, columns = row.shape[axes[0]], column.shape[axes[1]]
    require([indices.shape[axis] for axis in axes] == [rows, columns], "the indices are broadcast")
    stride = width.fact.contents().ravel().tolist() if width.fact.is_small else None
    require(stride == [columns] and x.shape[0] == rows * columns, "the grid is not all of it")
    return reshaped(x, y.shape, graph)


@rule(
    op.GatherND(var.x, op.Concat(*var.coordinates, axis=-1)).named("y"),
    examples=[
        _GRID
        + """r = Expand(row, shape) c = Expand(column, shape) p = Unsqueeze(r, last)
        q = Unsqueeze(c, last) i = Concat<axis=-1>(p, q) t = GatherND(x, i) y = Neg(t) }"""
    ],
)
def remove_grid_gather(x: Tensor, coordinates: list[Tensor], y: Tensor, graph: Rewriter) -> Any:
    """GatherND(x, grid) of every position in order only changes the shape"""
    grid = coordinates[0].shape
    require(grid[-1] == 1 and {each.shape for each in coordinates} == {grid}, "it is not a grid")
    axes = long_axes(grid)
    taken = [(each, n) for each, n in zip(coordinates, x.shape, strict=False) if n != 1]
    require([grid[axis] for axis in axes] == [n for _, n in taken], "the grid is not all of it")
    counted = (counts_along(each, axis, graph) for (each, _), axis in zip(taken, axes, strict=True))
    require(all(counted), "the indices are not known to be the positions in order")
    return reshaped(x, y.shape, graph)
