"""Recognizing normalizations that were exported as arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.core import dims
from passlab.ops.facts import Array
from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, optional, require, var

_X = var.x.where(dtype=FUSABLE)


def _over_root_mean_square(x: Term) -> Term:
    square = any_of(x**2, x * x)
    root = op.Sqrt(op.ReduceMean(square, axes=var.axes) + const.epsilon.scalar)
    return any_of(x / root, x * any_of(op.Reciprocal(root), 1 / root))


def _row_shape(x: Tensor, axes: tuple[int, ...] | None) -> tuple[int, ...]:
    """The shape of what is normalized together, which must be the last axes."""
    trailing = list(range(x.rank - len(axes or ()), x.rank))
    require(axes and sorted(a % x.rank for a in axes) == trailing, "the axes are not the last ones")
    row = x.shape[trailing[0] :]
    require(dims.is_static(row), "the normalized size is not fixed")
    return row


def _as_row(vector: Array, x: Tensor, row: tuple[int, ...]) -> Array:
    outer = vector.shape[: -len(row)]
    fits = vector.ndim <= x.rank and set(outer) <= {1}
    require(fits and dims.broadcast_shapes(vector.shape[len(outer) :], row) == row, "not per row")
    return np.broadcast_to(vector.reshape(vector.shape[len(outer) :]), row)


@rule(_over_root_mean_square(_X - op.ReduceMean(_X, axes=var.axes)))
@rounds_differently
def fuse_layer_norm(x: Tensor, axes: tuple[int, ...], epsilon: Array) -> Any:
    """(x - mean) / sqrt(variance + epsilon) = LayerNormalization(x)"""
    row = _row_shape(x, axes)
    return op.LayerNormalization(x, np.ones(row), axis=-len(row), epsilon=float(epsilon))


@rule(_over_root_mean_square(_X))
@rounds_differently
def fuse_rms_norm(x: Tensor, axes: tuple[int, ...], epsilon: Array) -> Any:
    """x / sqrt(mean(x * x) + epsilon) = RMSNormalization(x)"""
    row = _row_shape(x, axes)
    ones = np.ones(row, x.dtype)
    return op.RMSNormalization(x, ones, axis=-len(row), epsilon=float(epsilon))


_LAYER_NORM = op.LayerNormalization(
    var.x, const.scale, optional(const.bias), axis=var.axis, **var.settings
)


@rule(
    any_of(
        _LAYER_NORM, op.RMSNormalization(var.x, const.scale, axis=var.axis, **var.settings)
    ).named("y")
    * const.factor
)
@rounds_differently
def fold_norm_scale(
    x: Tensor,
    y: Tensor,
    scale: Array,
    bias: Array,
    factor: Array,
    axis: int,
    settings: dict[str, Any],
) -> Any:
    """Norm(x, scale, bias) * factor = Norm(x, scale * factor, bias * factor)"""
    require(dims.is_static(x.shape[axis:]), "the normalized size is not fixed")
    factor = _as_row(factor, x, x.shape[axis:])
    norm = getattr(op, y.op_type)
    return norm(x, scale * factor, None if bias is None else bias * factor, axis=axis, **settings)


@rule(_LAYER_NORM + const.shift)
@rounds_differently
def fold_norm_shift(
    x: Tensor, scale: Array, bias: Array, shift: Array, axis: int, settings: dict[str, Any]
) -> Any:
    """LayerNormalization(x, scale, bias) + shift = LayerNormalization(x, scale, bias + shift)"""
    require(dims.is_static(x.shape[axis:]), "the normalized size is not fixed")
    shift = _as_row(shift, x, x.shape[axis:])
    total = shift if bias is None else bias + shift
    return op.LayerNormalization(x, scale, total, axis=axis, **settings)
