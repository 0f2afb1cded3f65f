"""Softmax and the normalizations."""

from __future__ import annotations

import math
from typing import Any

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, along, axes_of, axis_of
from passlab.ops.facts import Array, Fact
from passlab.ops.reduction import Axes, largest, mean, smallest, total


class Normalizing(Operator, abstract=True):
    kind = Kind.ROWS
    needs_ranks = False

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((5, *results[0]))


def softmax(xp: Any, x: Array, axes: Axes) -> Array:
    weights = xp.exp(x - largest(xp, x, axes))
    return weights * (1 / total(xp, weights, axes))


class Softmax(Normalizing):
    axis: int

    def reduced_axes(self, rank: int) -> Axes:
        axis = axis_of(self.axis, rank)
        return (axis,) if self.version >= 13 else tuple(range(axis, rank))

    def array(self, xp: Any, x: Array) -> Array:
        return softmax(xp, x, self.reduced_axes(x.ndim))


class LogSoftmax(Softmax):
    def array(self, xp: Any, x: Array) -> Array:
        axes = self.reduced_axes(x.ndim)
        shifted = x - largest(xp, x, axes)
        return shifted - xp.log(total(xp, xp.exp(shifted), axes))


class Hardmax(Softmax):
    def array(self, xp: Any, x: Array) -> Array:
        axes = self.reduced_axes(x.ndim)
        row = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        position = xp.arange(math.prod(row)).reshape(row)
        best = (x == largest(xp, x, axes)) | (x != x)
        return position == smallest(xp, xp.where(best, position, position.size), axes)


def _standardized(xp: Any, x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """Returns x at zero mean and unit variance, its mean, and one over its deviation."""
    center = mean(xp, x, axes)
    centered = x - center
    factor = 1 / xp.sqrt(mean(xp, centered * centered, axes) + epsilon)
    return centered * factor, center, factor


def _per_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(along(1, max(x.ndim, 2))[: x.ndim])


class LayerNormalization(Normalizing):
    axis: int
    epsilon: float

    def reduced_axes(self, rank: int) -> Axes:
        return tuple(range(axis_of(self.axis, rank), rank))

    def infer(self, x: Fact, *affine: Any) -> list[Fact]:
        statistics = None
        if x.shape is not None:
            axis = axis_of(self.axis, x.rank)
            statistics = x.shape[:axis] + (1,) * (x.rank - axis)
        return [Fact(x.dtype, x.shape), *(Fact(dtypes.FLOAT32, statistics) for _ in range(2))]

    def array(self, xp: Any, x: Array, scale: Array, bias: Array = None) -> Any:
        y, center, factor = _standardized(xp, x, self.reduced_axes(x.ndim), self.epsilon)
        return y * scale if bias is None else y * scale + bias, center, factor


class RMSNormalization(LayerNormalization):
    def infer(self, x: Fact, scale: Fact) -> list[Fact]:
        return [Fact(scale.dtype, x.shape)]

    def array(self, xp: Any, x: Array, scale: Array, bias: None = None) -> Array:
        return x * (1 / xp.sqrt(mean(xp, x * x, self.reduced_axes(x.ndim)) + self.epsilon)) * scale


class InstanceNormalization(Normalizing):
    epsilon: float

    def reduced_axes(self, rank: int) -> Axes:
        return tuple(range(2, rank))

    def array(self, xp: Any, x: Array, scale: Array, bias: Array) -> Array:
        y = _standardized(xp, x, self.reduced_axes(x.ndim), self.epsilon)[0]
        return y * _per_channel(scale, x) + _per_channel(bias, x)


class GroupNormalization(InstanceNormalization):
    num_groups: int

    def array(self, xp: Any, x: Array, scale: Array, bias: Array) -> Array:
        shape = (x.shape[0], self.num_groups, x.shape[1] // self.num_groups, *x.shape[2:])
        y = _standardized(xp, x.reshape(shape), self.reduced_axes(len(shape)), self.epsilon)[0]
        # Opset 18 has a scale for each group, and later ones have one for each channel.
        per_group = (self.num_groups, -1) + (1,) * (x.ndim - 2)
        return (y * scale.reshape(per_group) + bias.reshape(per_group)).reshape(x.shape)


class LpNormalization(Normalizing):
    axis: int
    p: int

    def reduced_axes(self, rank: int) -> Axes:
        return (axis_of(self.axis, rank),)

    def array(self, xp: Any, x: Array) -> Array:
        axes = self.reduced_axes(x.ndim)
        norm = total(xp, xp.abs(x), axes) if self.p == 1 else xp.sqrt(total(xp, x * x, axes))
        return xp.where(norm == 0, 0, x / norm)


class MeanVarianceNormalization(Normalizing):
    axes: Axes
    epsilon: float = 1e-9

    def reduced_axes(self, rank: int) -> Axes:
        return tuple(sorted(axes_of(self.axes or range(rank), rank)))

    def array(self, xp: Any, x: Array) -> Array:
        axes = self.reduced_axes(x.ndim)
        centered = x - mean(xp, x, axes)
        return centered / (xp.sqrt(mean(xp, centered * centered, axes)) + self.epsilon)


class BatchNormalization(Normalizing):
    since = 7
    kind = Kind.MOVE  # Its per-channel operands do not broadcast as elementwise ones do.
    epsilon: float
    momentum: float
    training_mode: int = 0

    def is_supported(self) -> bool:
        return self.outputs == (3 if self.training_mode else 1)

    def infer(self, x: Fact, *statistics: Fact) -> Any:
        results = [Fact(each.dtype, each.shape) for each in (x, *statistics[2:])]
        return results if self.training_mode else results[0]

    def array(self, xp: Any, x: Array, *statistics: Array) -> Any:
        wide = dtypes.widened(x.dtype)
        x = x.astype(wide, copy=False)
        scale, bias, *used = (_per_channel(s.astype(wide), x) for s in statistics)
        running = []
        if self.training_mode:
            axes = (0, *range(2, x.ndim))
            center = mean(xp, x, axes)
            earlier, used = used, [center, mean(xp, (x - center) * (x - center), axes)]
            running = [
                (old * self.momentum + new * (1 - self.momentum)).reshape((old.size,))
                for old, new in zip(earlier, used, strict=True)
            ]
        center, variance = used
        y = (x - center) * (scale / xp.sqrt(variance + self.epsilon)) + bias
        return [y, *running] if running else y
