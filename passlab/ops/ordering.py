"""Operators that depend on the order along an axis: running totals, ranks and reversal."""

from __future__ import annotations

from typing import Any, ClassVar

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, along, axis_of, scalar
from passlab.ops.facts import Array, Fact
from passlab.ops.indexing import positions


def _sliced(x: Array, axis: int, part: slice) -> Array:
    return x[(slice(None),) * axis + (part,)]


class CumSum(Operator):
    traced = True
    function: ClassVar[str] = "add"
    axis: Any
    exclusive: int
    reverse: int

    def array(self, xp: Any, x: Array) -> Array:
        axis = axis_of(scalar(self.axis), x.ndim)
        direction = slice(None, None, -1 if self.reverse else 1)
        x = _sliced(x, axis, direction)
        if self.exclusive:
            widths = [(int(i == axis), 0) for i in range(x.ndim)]
            x = _sliced(
                xp.padded(x, widths, dtypes.neutral(self.function, x.dtype)), axis, slice(-1)
            )
        y = xp.cumulative(self.function, x, axis)
        return _sliced(y, axis, direction) if self.reverse else y

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product(results[0])


class CumProd(CumSum):
    function = "multiply"


class TopK(Operator):
    """Of equal elements the earlier comes first, and a NaN is larger than any number."""

    traced = True
    symbolic_fields = ("K",)
    axis: int
    largest: int = 1
    sorted: int = 1
    K: Any = None  # An input, which was the attribute `k` before opset 10.
    k: int | None = None

    @property
    def count(self) -> Any:
        return scalar(self.K) if self.k is None else self.k

    def infer(self, x: Fact) -> list[Fact]:
        axis = axis_of(self.axis, x.rank)
        if dims.less(x.shape[axis], self.count) or dims.less(self.count, 0):
            raise ValueError(f"cannot take {self.count} of {x.shape[axis]} elements")
        shape = (*x.shape[:axis], self.count, *x.shape[axis + 1 :])
        return [Fact(x.dtype, shape), Fact(dtypes.INT64, shape)]

    def array(self, xp: Any, x: Array) -> list[Array]:
        axis = axis_of(self.axis, x.ndim)
        best = _sliced(xp.sorting_order(x, axis, bool(self.largest)), axis, slice(self.count))
        index = positions(xp, best.shape)
        index[axis] = best
        return [x[tuple(index)], best]


class ReverseSequence(Operator):
    kind = Kind.MOVE
    batch_axis: int
    time_axis: int

    def array(self, xp: Any, x: Array, lengths: Array) -> Array:
        index = positions(xp, x.shape[:2])
        time, lengths = index[self.time_axis], lengths.reshape(along(self.batch_axis, 2))
        index[self.time_axis] = xp.where(time < lengths, lengths - 1 - time, time)
        return x[xp.checked(x, index)]
