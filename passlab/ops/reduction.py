"""Operators that reduce axes to one element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, axes_of
from passlab.ops.facts import Array, Fact

Axes = tuple[int, ...]


def total(xp: Any, x: Array, axes: Axes) -> Array:
    return xp.sum(x, axis=axes, keepdims=True)


def mean(xp: Any, x: Array, axes: Axes) -> Array:
    return total(xp, x, axes) / math.prod(x.shape[axis] for axis in axes)


def largest(xp: Any, x: Array, axes: Axes) -> Array:
    if x.size == 0:
        return xp.full_like(total(xp, x, axes), dtypes.limits(x.dtype)[0], dtype=x.dtype)
    return xp.max(x, axis=axes, keepdims=True)


def smallest(xp: Any, x: Array, axes: Axes) -> Array:
    if x.size == 0:
        return xp.full_like(total(xp, x, axes), dtypes.limits(x.dtype)[1], dtype=x.dtype)
    return xp.min(x, axis=axes, keepdims=True)


def _log_sum_exp(xp: Any, x: Array, axes: Axes) -> Array:
    peak = largest(xp, x, axes)
    peak = xp.where(xp.isinf(peak), 0, peak)
    return xp.log(total(xp, xp.exp(x - peak), axes)) + peak


# Each keeps the reduced axes, at size 1.
REDUCTIONS: dict[str, Callable[[Any, Array, Axes], Array]] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceMax": largest,
    "ReduceMin": smallest,
    "ReduceProd": lambda xp, x, axes: xp.prod(x, axis=axes, keepdims=True),
    "ReduceL1": lambda xp, x, axes: total(xp, xp.abs(x), axes),
    "ReduceL2": lambda xp, x, axes: xp.sqrt(total(xp, x * x, axes)),
    "ReduceSumSquare": lambda xp, x, axes: total(xp, x * x, axes),
    "ReduceLogSum": lambda xp, x, axes: xp.log(total(xp, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


class Reducing(Operator, abstract=True):
    kind = Kind.ROWS
    formula: ClassVar[Callable[[Any, Array, Axes], Array]]
    keepdims: int = 1

    def reduced_shape(self, shape: Any) -> Any:
        axes = self.reduced_axes(len(shape))
        if self.keepdims:
            return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)

    def infer(self, x: Fact) -> Fact:
        return Fact(x.dtype, self.reduced_shape(x.shape))

    def reduce(self, xp: Any, x: Array, axes: Axes) -> Array:
        return type(self).formula(xp, x, axes)

    def array(self, xp: Any, x: Array) -> Array:
        result = xp.asarray(self.reduce(xp, x, self.reduced_axes(x.ndim)))
        return result.reshape(self.reduced_shape(x.shape))

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product(operands[0])


class Reduce(Reducing, abstract=True):
    axes: Axes | None = None
    noop_with_empty_axes: int = 0

    def reduced_axes(self, rank: int) -> Axes:
        if self.axes in (None, ()):
            return () if self.noop_with_empty_axes else tuple(range(rank))
        return tuple(sorted(set(axes_of(self.axes, rank))))


for _name, _formula in REDUCTIONS.items():
    type(_name, (Reduce,), {"formula": _formula})


class GlobalAveragePool(Reducing):
    formula = mean

    def reduced_axes(self, rank: int) -> Axes:
        return tuple(range(2, rank))


class GlobalMaxPool(GlobalAveragePool):
    formula = largest


class GlobalLpPool(GlobalAveragePool):
    since = 2
    p: int

    def reduce(self, xp: Any, x: Array, axes: Axes) -> Array:
        return xp.power(total(xp, xp.power(xp.abs(x), self.p), axes), 1 / self.p)


class ArgMax(Reducing):
    formula = largest
    axis: int
    select_last_index: int = 0

    def reduced_axes(self, rank: int) -> Axes:
        return axes_of(self.axis, rank)

    def infer(self, x: Fact) -> Fact:
        return Fact(dtypes.INT64, self.reduced_shape(x.shape))

    def reduce(self, xp: Any, x: Array, axes: Axes) -> Array:
        (axis,) = axes
        size = x.shape[axis]
        position = xp.arange(size).reshape((size,) + (1,) * (x.ndim - axis - 1))
        best = (x == super().reduce(xp, x, axes)) | (x != x)  # A NaN wins, as in NumPy.
        if self.select_last_index:
            return largest(xp, xp.where(best, position, 0), axes)
        return smallest(xp, xp.where(best, position, size), axes)


class ArgMin(ArgMax):
    formula = smallest
