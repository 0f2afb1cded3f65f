"""Questions that several passes ask about where a value comes from, and where it goes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.editor import is_stored
from passlab.graph.structure import is_op, use_count
from passlab.ops import dtypes
from passlab.ops.base import along
from passlab.ops.facts import Array
from passlab.ops.views import static_range
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Tensor

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def made_by(x: Tensor, *op_types: str) -> ir.Node | None:
    """The node that produces `x`, if it is one of these standard operators."""
    node = x.ir.producer()
    return node if is_op(node, *op_types) else None


def operand(node: ir.Node, position: int, graph: Rewriter) -> Tensor:
    value = node.inputs[position]
    assert value is not None
    return graph.tensor(value)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs a value, if it is in the same graph."""
    if use_count(value) != 1 or value.is_graph_output():
        return None
    (reader,) = value.consumers()
    return reader if reader.graph is value.graph else None


def own_constant(value: ir.Value | None, graph: Rewriter) -> Array:
    """The contents of a constant that one node can change without the file growing, or None."""
    if value is None or (array := graph.constant(value)) is None:
        return None
    return (
        array
        if graph.facts[value].is_small or (is_stored(value) and use_count(value) == 1)
        else None
    )


def filling(x: Tensor, graph: Rewriter) -> Array:
    """The one number that fills a tensor, or None."""
    if node := made_by(x, "ConstantOfShape"):
        how: Any = graph.operator(node)
        return how and how.value.flat[0]
    array = operand(node, 0, graph).constant if (node := made_by(x, "Expand")) else x.constant
    if array is None or not array.size or array.flat[0] != array.flat[-1]:
        return None
    return array.flat[0] if (array == array.flat[0]).all() else None


def first_with_size(x: Tensor, axis: int, graph: Rewriter) -> tuple[Tensor, int]:
    """An input of the model with an axis of the same size, or else `x`.

    Asking an inner value for its shape would keep that value from being fused away.
    """
    for value in graph.ir.graph.inputs:
        if x.shape[axis] in (shape := graph.facts[value].shape or ()):
            return graph.tensor(value), shape.index(x.shape[axis])
    return x, axis


class Segment(NamedTuple):
    """`source[start:stop]` along one axis of fixed size."""

    source: Tensor
    axis: int
    start: int
    stop: int


def segment_of(x: Tensor, graph: Rewriter) -> Segment | None:
    """What part of another tensor `x` is, whether a Slice or a Split cuts it out."""
    node = made_by(x, "Slice", "Split")
    cut: Any = node and graph.operator(node)
    if node is None or cut is None or (source := operand(node, 0, graph)).fact.shape is None:
        return None
    if node.op_type == "Split":
        axis, index = cut.axis % source.rank, x.ir.index() or 0
        sizes = cut.sizes(source.shape[axis])
        if not dims.is_static((*sizes, source.shape[axis])):
            return None
        return Segment(source, axis, sum(sizes[:index]), sum(sizes[: index + 1]))
    (axis, bounds), *others = cut.bounds(source.rank).items() or [(0, (None,) * 3)]
    if others or not dims.is_static((*bounds, source.shape[axis])):
        return None
    start, end, step = bounds
    taken = static_range(start, end, step, source.shape[axis])
    return Segment(source, axis, taken.start, taken.stop) if taken and taken.step == 1 else None


def takes_prefix(node: ir.Node, graph: Rewriter) -> bool:
    """Whether a Slice leaves each element that it keeps at its position."""
    cut: Any = graph.operator(node)
    return cut is not None and set(cut.starts) <= {0} and set(cut.steps or ()) <= {1}


def long_axes(shape: dims.Shape) -> list[int]:
    """The axes whose size may be other than 1, counted from the end."""
    return [axis - len(shape) for axis, size in enumerate(shape) if size != 1]


def axis_before_reshape(x: Tensor, source: Tensor, axis: int) -> int | None:
    """Where an axis of `x` was in `source`, if only axes of size 1 have come or gone."""
    after, before = long_axes(x.shape), long_axes(source.shape)
    same = [x.shape[i] for i in after] == [source.shape[i] for i in before]
    return before[after.index(axis)] if same and axis in after else None


def counts_along(x: Tensor, axis: int, graph: Rewriter) -> bool:
    """Whether each element is its own position along an axis, which is counted from the end."""
    while x.fact.shape is not None and x.rank >= -axis and x.dtype in (dtypes.INT32, dtypes.INT64):
        if x.constant is not None:
            positions = np.arange(x.shape[axis]).reshape(along(0, -axis))
            return bool((x.constant == positions).all())
        node = made_by(x, "Range", "Expand", "Cast", "Slice", *RESHAPES)
        if node is None:
            break
        source = operand(node, 0, graph)
        if node.op_type == "Range":
            return bool(source.constant == 0 and graph.constant(node.inputs[2]) == 1)
        if source.fact.shape is None:
            break
        if node.op_type == "Slice":
            if not takes_prefix(node, graph):
                break
        elif node.op_type in RESHAPES:
            if (before := axis_before_reshape(x, source, axis)) is None:
                break
            axis = before
        elif source.rank < -axis or source.shape[axis] != x.shape[axis]:
            break
        x = source
    return False
