"""Recognizing normalizations that were exported as arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.core import dims
from passlab.ops.facts import Array
from passlab.passes.affine import per_channel
from passlab.passes.reshapes import reshaping
from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, optional, require, var

_X = var.x.where(dtype=FUSABLE)


_EPSILON = const.epsilon.scalar


def _mean(x: Any) -> Term:
    return op.ReduceMean(x, axes=var.axes, keepdims=var.keep)


def _as_column(x: Term, name: str) -> Term:
    """A statistic as it meets the rows. JAX drops the reduced axes, and restores them later."""
    return any_of(x, reshaping(x, f"{name}_restored")).named(name)


def _square(x: Term) -> Term:
    return any_of(x**2, x * x)


def _inverse_root(x: Term) -> Term:
    root = op.Sqrt(x)
    return any_of(op.Reciprocal(root), 1 / root, x**-0.5)


def _normalized(x: Term, variance: Term) -> Term:
    """x over the root of a variance. Flax multiplies the scale into the inverse root first."""
    shifted = _as_column(variance, "spread") + _EPSILON
    inverse = _inverse_root(shifted)
    return any_of(x / op.Sqrt(shifted), x * inverse, x * inverse * const.scale)


_MEAN = _mean(_X)
_CENTER = _as_column(_MEAN, "center")
_CENTERED = _X - _CENTER
_VARIANCE = any_of(
    _mean(_square(_CENTERED)),
    optional(op.Max(_mean(_square(_X)) - _square(_MEAN), 0)),
)
# Keras does not center first: x * k + (bias - mean * k), where k = scale / deviation.
_GAIN = _inverse_root(_as_column(_VARIANCE, "spread") + _EPSILON) * const.scale


def _row_shape(x: Tensor, axes: tuple[int, ...] | None, *statistics: Tensor) -> tuple[int, ...]:
    """The shape of what is normalized together, which must be the last axes."""
    trailing = list(range(x.rank - len(axes or ()), x.rank))
    require(axes and sorted(a % x.rank for a in axes) == trailing, "the axes are not the last ones")
    row, column = x.shape[trailing[0] :], x.shape[: trailing[0]] + (1,) * len(trailing)
    require(all(each.shape == column for each in statistics), "a statistic meets other rows")
    require(dims.is_static(row), "the normalized size is not fixed")
    return row


def _as_row(vector: Array, x: Tensor, row: tuple[int, ...]) -> Array:
    outer = vector.shape[: -len(row)]
    fits = vector.ndim <= x.rank and set(outer) <= {1}
    require(fits and dims.broadcast_shapes(vector.shape[len(outer) :], row) == row, "not per row")
    return np.broadcast_to(vector.reshape(vector.shape[len(outer) :]), row)


@rule(
    any_of(_normalized(_CENTERED, _VARIANCE), _X * _GAIN + (const.bias - _CENTER * _GAIN)),
    needs_opset=17,
)
@rounds_differently
def fuse_layer_norm(
    x: Tensor,
    axes: tuple[int, ...],
    epsilon: Array,
    scale: Array,
    bias: Array,
    center: Tensor,
    spread: Tensor,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) = LayerNormalization(x)"""
    row = _row_shape(x, axes, center, spread)
    scale = np.ones(row) if scale is None else _as_row(scale, x, row)
    bias = None if bias is None else _as_row(bias, x, row)
    return op.LayerNormalization(x, scale, bias, axis=-len(row), epsilon=float(epsilon))


@rule(_normalized(_X, _mean(_square(_X))), needs_opset=23)
@rounds_differently
def fuse_rms_norm(
    x: Tensor, axes: tuple[int, ...], epsilon: Array, scale: Array, spread: Tensor
) -> Any:
    """x / sqrt(mean(x * x) + epsilon) = RMSNormalization(x)"""
    row = _row_shape(x, axes, spread)
    scale = np.ones(row, x.dtype) if scale is None else _as_row(scale, x, row)
    return op.RMSNormalization(x, scale, axis=-len(row), epsilon=float(epsilon))


_LENGTH = op.ReduceL2(_X, axes=var.axes)
_FLOORED = any_of(op.Clip(_LENGTH, const.floor.scalar), op.Max(_LENGTH, const.floor.scalar))
# PyTorch's guard against dividing by zero. LpNormalization guards against zero alone.
_ZERO_GUARD = np.float32(1e-12)


@rule(
    (_X / optional(op.Expand(_FLOORED, var.shape))).named("y"),
    examples=[{"x": (2, 4), "axes": [1], "floor": 1e-12}],
    enabled=False,
)
@rounds_differently
def fuse_l2_normalization(x: Tensor, y: Tensor, axes: tuple[int, ...], floor: Array) -> Any:
    """x / max(ReduceL2(x), 1e-12) = LpNormalization(x), but for vectors shorter than 1e-12"""
    require(axes and len(axes) == 1 and x.shape == y.shape, "it is not along one axis")
    require(0 < floor <= _ZERO_GUARD, "the lower bound does more, or less, than guard zero")
    return op.LpNormalization(x, axis=axes[0] % x.rank, p=2)


_GROUPED = op.InstanceNormalization(
    reshaping(_X, "groups"), const.ones, const.zeros, epsilon=var.epsilon
)


@rule(
    reshaping(_GROUPED, "y") * const.scale + const.bias,
    examples=[
        """(float[1,4,3] x) => (y) <int64[3] g = {0, 2, -1}, float[2] one = {1, 1},
        float[2] zero = {0, 0}, float[4,1] c = {1, 2, 3, 4}> { t = Reshape(x, g) s = Shape(x)
        n = InstanceNormalization(t, one, zero) u = Reshape(n, s) v = Mul(u, c) y = Add(v, c) }"""
    ],
    needs_opset=21,
)
@rounds_differently
def fuse_group_norm(x: Tensor, y: Tensor, groups: Tensor, epsilon: float, **found: Any) -> Any:
    """InstanceNormalization of groups of channels, scaled and shifted = GroupNormalization(x)"""
    require(x.shape == y.shape and x.rank > 2, "the shape is not restored")
    channels, count = x.shape[1], found["ones"].size
    require(isinstance(channels, int) and channels % count == 0, "the groups cut channels")
    require(groups.shape[0] == x.shape[0], "the groups mix the batch")
    require((found["ones"] == 1).all() and not found["zeros"].any(), "the groups are scaled")
    scale, bias = (
        np.broadcast_to(per_channel(found[name], x.shape, 1), channels)
        for name in ("scale", "bias")
    )
    return op.GroupNormalization(x, scale, bias, num_groups=count, epsilon=epsilon)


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
