"""What an attention mask is, and the form in which Attention wants it."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.base import scalar
from passlab.ops.facts import Array
from passlab.passes.sources import RESHAPES, counts_along, filling, made_by, operand, takes_prefix
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Tensor, op

# Added to a float32 score, this leaves nothing of it.
ABSORBING = -1e20
# The two sides of the diagonal: the keys that a query may see, and those after it.
PAST, FUTURE = "past", "future"
_OTHER = {PAST: FUTURE, FUTURE: PAST, None: None}
# Where `key compared with query` holds, and where `query compared with key` does.
_COMPARISONS = {
    "LessOrEqual": (PAST, None),
    "Greater": (FUTURE, None),
    "GreaterOrEqual": (None, PAST),
    "Less": (None, FUTURE),
}


def _is_marked(array: Array) -> Array:
    """True in a condition, and shutting a key out in an additive mask."""
    return array if array.dtype == dtypes.BOOL else array.astype(np.float64) <= ABSORBING


def _constant_side(array: Array) -> str | None:
    marked, past = _is_marked(array), np.tri(*array.shape[-2:], dtype=np.bool_)
    if (array[~marked] != 0).any():
        return None
    return PAST if (marked == past).all() else FUTURE if (marked != past).all() else None


def marked_side(x: Tensor, graph: Rewriter) -> str | None:
    """The side of the diagonal that is marked, if all of it is and the other side is all zero."""
    if x.fact.shape is None or x.rank < 2:
        return None
    if x.constant is not None:
        return _constant_side(x.constant)
    node = made_by(x, "Where", "Not", "Trilu", "Expand", "Slice", "Cast", *RESHAPES, *_COMPARISONS)
    if node is None:
        return None
    first = operand(node, 0, graph)
    if node.op_type in _COMPARISONS:
        second = operand(node, 1, graph)
        for side, key, query in zip(
            _COMPARISONS[node.op_type], (first, second), (second, first), strict=True
        ):
            counted = counts_along(key, -1, graph) and counts_along(query, -2, graph)
            if counted and (query.shape[-2], key.shape[-1]) == x.shape[-2:]:
                return side
        return None
    if node.op_type == "Trilu":
        how: Any = graph.operator(node)
        number = filling(first, graph)
        if how is None or number is None or not _is_marked(number):
            return None
        return {(1, 1): FUTURE, (0, 0): PAST}.get((how.upper, scalar(how.k)))
    if node.op_type == "Slice":
        return marked_side(first, graph) if takes_prefix(node, graph) else None
    if (first.fact.shape or ())[-2:] != x.shape[-2:]:
        return None
    side = marked_side(first, graph)
    if node.op_type == "Where":
        chosen, other = (filling(operand(node, i, graph), graph) for i in (1, 2))
        if chosen is None or other is None:
            return None
        if other == 0 and _is_marked(chosen):
            return side
        return _OTHER[side] if chosen == 0 and _is_marked(other) else None
    if node.op_type == "Cast" and x.dtype != dtypes.BOOL:
        return None
    return _OTHER[side] if node.op_type == "Not" else side


def above_lowest(mask: Any, dtype: dtypes.DType, graph: Rewriter) -> Any:
    """The mask with the lowest finite number raised by one step.

    ONNX Runtime reads that number as minus infinity, and answers a row that is full of it with
    zeros. The arithmetic that Attention replaces gives such a row even weights.
    """
    factor = np.array(1 - dtypes.epsilon(dtype) / 2, dtype)
    if isinstance(mask, Tensor) and (node := made_by(mask, "Where")):
        choices = [graph.constant(value) for value in node.inputs[1:]]
        if all(each is not None and each.size == 1 for each in choices):
            raised = (x * factor if x == -dtypes.largest_finite(dtype) else x for x in choices)
            return op.Where(operand(node, 0, graph), *raised)
    return mask * factor
