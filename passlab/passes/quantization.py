"""Removing the round trips from integers to floats and back that change no number."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.graph.structure import use_count
from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, optional, require, var

_Q = var.q.where(dtype=(np.int8, np.uint8, np.int16, np.uint16))
_SCALE = const.scale.where(dtype=dtypes.FLOAT32)
_REAL = op.DequantizeLinear(_Q, _SCALE, optional(const.zero), axis=var.axis)
_MOVES = "Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather Expand Tile MaxPool"


def _quantized(x: Term) -> Term:
    call = op.QuantizeLinear(x, _SCALE, optional(const.new_zero), axis=var.new_axis)
    y: Term = call.named("y")
    return y


def _require_lossless(q: Tensor, y: Tensor, scale: Array, zero: Array, new_zero: Array) -> None:
    require(q.dtype == y.dtype, "the integers have another type")
    zeros = [np.ravel(0 if each is None else each) for each in (zero, new_zero)]
    require((zeros[0] == zeros[1]).all(), "the zero points differ")
    require(((scale > 1e-30) & (scale < 1e30)).all(), "the scale is not an ordinary number")


def _example(middle: str) -> str:
    return f"""(uint8[2,3] q) => (y) <float s = {{0.1}}, uint8 z = {{7}}>
    {{ x = DequantizeLinear(q, s, z)  {middle} }}"""


@rule(_quantized(_REAL), examples=[_example("y = QuantizeLinear(x, s, z)")])
def remove_requantization(
    q: Tensor, y: Tensor, scale: Array, zero: Array, new_zero: Array, axis: Any, new_axis: Any
) -> Any:
    """QuantizeLinear(DequantizeLinear(q)) = q, where both have one scale and zero point"""
    _require_lossless(q, y, scale, zero, new_zero)
    require(scale.size == 1 or (axis - new_axis) % q.rank == 0, "the axes differ")
    return q


_MOVED = any_of(*(getattr(op, name)(_REAL, *var.others, **var.settings) for name in _MOVES.split()))


@rule(
    _quantized(_MOVED.named("moved")),
    examples=[_example("t = Transpose(x)  y = QuantizeLinear(t, s, z)")],
)
def move_quantized(
    q: Tensor,
    y: Tensor,
    moved: Tensor,
    others: list[Tensor],
    settings: dict[str, Any],
    scale: Array,
    zero: Array,
    new_zero: Array,
) -> Any:
    """What only moves or selects elements does so on the integers, between equal quantizations"""
    _require_lossless(q, y, scale, zero, new_zero)
    require(scale.size == 1, "there is a scale for each channel")
    require(use_count(moved.ir) == 1, "the real numbers are needed too")
    return getattr(op, moved.op_type)(q, *others, **settings)
