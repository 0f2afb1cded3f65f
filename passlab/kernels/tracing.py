"""Runs operators' array code on arrays that hold no numbers, and gets CUDA C instead.

A traced array is a function from a position to the statement that computes that element. Nothing
is written until an element is asked for, so a chain of operators becomes one kernel by itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passlab.kernels import dialect
from passlab.kernels.index import ZERO, Index, address
from passlab.kernels.memory import View
from passlab.kernels.steps import Unsupported
from passlab.kernels.traced import Position, Shape, Traced
from passlab.kernels.writer import Reduction, Scalar, Writer
from passlab.ops import dtypes
from passlab.ops.dtypes import DType

__all__ = ["Traced", "Tracer"]


def _common_type(operands: Sequence[Any]) -> DType:
    types = {x.dtype for x in operands if hasattr(x, "dtype")}
    if len(types) == 1 and types <= dtypes.HALVES:
        return types.pop()
    return np.result_type(*(getattr(x, "dtype", x) for x in operands))


class Tracer:
    """The part of NumPy that array code may use if it is to become a kernel."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name in (*dialect.FLOAT_FUNCTIONS, *dialect.FUNCTIONS, *dialect.PREDICATES):
            return functools.partial(self.apply, name)
        raise Unsupported(f"its array code uses xp.{name}, which is not traced")

    def load(self, view: View) -> Traced:
        def element(at: Position) -> Scalar:
            return self.writer.load(view, address(at, view.strides))

        return Traced(self, view.shape, view.dtype, element)

    def asarray(self, x: Any, dtype: DType | None = None) -> Traced:
        if isinstance(x, Traced):
            return x if dtype is None else x.astype(dtype)
        array = np.asarray(x) if dtype is None else np.asarray(x).astype(dtype)
        if array.size != 1:
            return self.load(View.of_constant("table", array, array.dtype))
        scalar = Scalar(dialect.literal(array.item(), array.dtype), array.dtype)
        result = Traced(self, array.shape, array.dtype, lambda _: scalar)
        result.known = array.item()
        return result

    def stored(self, x: Traced) -> Traced:
        return x

    def is_zero(self, x: Traced) -> bool:
        return bool(x.known == 0)

    def known_scalar(self, x: Traced) -> Any:
        return x.known if x.size == 1 else None

    def _formula(self, template: str, dtype: DType, operands: Sequence[Traced]) -> Traced:
        def element(at: Position) -> Scalar:
            scalars = [x.at(at) for x in operands]
            return self.writer.let(dtype, template.format(*(x.text for x in scalars)), *scalars)

        return Traced(self, np.broadcast_shapes(*(x.shape for x in operands)), dtype, element)

    def apply(self, function: str, *operands: Any) -> Traced:
        dtype = _common_type(operands)
        if function in dialect.FLOAT_FUNCTIONS and dtype not in dtypes.FLOATS:
            dtype = dtypes.FLOAT64
        result = dtypes.BOOL if function in dialect.PREDICATES else dtype
        converted = [self.asarray(x, dtype) for x in operands]
        return self._formula(dialect.template(function, dtype), result, converted)

    def where(self, condition: Any, a: Any, b: Any) -> Traced:
        dtype = _common_type([a, b])
        operands = [self.asarray(condition), self.asarray(a, dtype), self.asarray(b, dtype)]
        return self._formula("{0} ? {1} : {2}", dtype, operands)

    def narrow(self, x: Traced, dtype: DType) -> Traced:
        """The store that follows does the rounding."""
        if dtype not in dtypes.HALVES or x.dtype == dtype:
            return x.astype(dtype)
        largest = dialect.literal(dtypes.largest_finite(dtype), dtype)
        result = self._formula(f"saturated({{0}}, {largest})", dtype, [x])
        result.place = x.place
        return result

    def clip(self, x: Traced, low: Any, high: Any) -> Traced:
        return self.minimum(self.maximum(x, low), high)

    def remainder(self, a: Traced, b: Traced) -> Traced:
        rest = self.fmod(a, b)
        if rest.dtype.kind == "u":
            return rest
        if rest.dtype in dtypes.FLOATS:  # A zero takes the divisor's sign too.
            rest = self.where(rest == 0, self.where(b < 0, -abs(rest), abs(rest)), rest)
        return self.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)

    def arange(self, size: int) -> Traced:
        self.writer.count_to(size)

        def element(at: Position) -> Scalar:
            return self.writer.let(dtypes.INT64, at[0].text, at[0])._replace(position=at[0])

        return Traced(self, (size,), dtypes.INT64, element)

    def broadcast_to(self, x: Any, shape: Sequence[int]) -> Traced:
        return self.asarray(x).moved(shape, lambda at: at)

    def full_like(self, x: Traced, fill: Any, dtype: DType) -> Traced:
        return self.broadcast_to(self.asarray(fill, dtype), x.shape)

    def take(self, x: Traced, indices: Traced, axis: int) -> Traced:
        return self.gather(x, [indices], axis)

    def checked(self, x: Traced, index: Sequence[Traced]) -> tuple[Traced, ...]:
        """Kernels check every index that they use."""
        return tuple(index)

    def pick(self, indices: Traced, size: int, at: Position) -> Index:
        """One element of `indices` as a position along an axis of this size."""
        if indices.known is not None and -size <= indices.known < size:
            return ZERO + indices.known % size
        return self.writer.position(indices.at(at), size)

    def gather(self, x: Traced, indices: Sequence[Traced], axis: int) -> Traced:
        """Indexes the axes from `axis` on, each with one array of `indices`."""
        chosen = np.broadcast_shapes(*(each.shape for each in indices))
        end, sizes = axis + len(chosen), x.shape[axis:]

        def source(at: Position) -> Position:
            picked = [self.pick(*pair, at[axis:end]) for pair in zip(indices, sizes, strict=False)]
            return [*at[:axis], *picked, *at[end:]]

        return x.moved((*x.shape[:axis], *chosen, *sizes[len(indices) :]), source)

    def placed(self, x: Traced, axis: int, start: int, size: int, other: Traced) -> Traced:
        """`x` at `start` along an axis of length `size`, and `other` around it."""
        length, writer = x.shape[axis], self.writer
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        writer.count_to(size)

        def element(at: Position) -> Scalar:
            index, end = at[axis], start + length
            if index.high < start or index.low >= end or not length:
                return other.at(at)
            # Outside `x` this wraps around: the element is safe to read, and is not used.
            inner = x.at([*at[:axis], (index + -start % length) % length, *at[axis + 1 :]])
            tests = [f"{index} >= {start}"] * (index.low < start)
            tests += [f"{index} < {end}"] * (index.high >= end)
            if not tests:
                return inner
            outer = other.at(at)
            choice = f"{' && '.join(tests)} ? {inner.text} : {outer.text}"
            return writer.let(x.dtype, choice, index, inner, outer)

        return Traced(self, shape, x.dtype, element)

    def concatenate(self, parts: Sequence[Traced], axis: int) -> Traced:
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2  # Halving keeps the nesting shallow, however many parts there are.
        first, second = (self.concatenate(half, axis) for half in (parts[:middle], parts[middle:]))
        start, length = first.shape[axis], second.shape[axis]
        shape = (*first.shape[:axis], start + length, *first.shape[axis + 1 :])
        wrapped = second.moved(
            shape, lambda at: [*at[:axis], (at[axis] + -start % length) % length, *at[axis + 1 :]]
        )
        return self.placed(first, axis, 0, start + length, wrapped)

    def padded(self, x: Traced, widths: Sequence[tuple[int, int]], fill: Any) -> Traced:
        filler = self.asarray(fill, x.dtype)
        for axis, (before, after) in enumerate(widths):
            if before or after:
                x = self.placed(x, axis, before, before + x.shape[axis] + after, filler)
        return x

    def windows(self, x: Traced, shape: Sequence[int]) -> Traced:
        outer = x.ndim - len(shape)
        counts = [size - span + 1 for size, span in zip(x.shape[outer:], shape, strict=True)]

        def source(at: Position) -> Position:
            shifted = zip(at[outer : x.ndim], at[x.ndim :], strict=True)
            return [*at[:outer], *(start + tap for start, tap in shifted)]

        return x.moved((*x.shape[:outer], *counts, *shape), source)

    def _reduce(self, function: str, x: Traced, axes: Shape, in_window: bool = False) -> Traced:
        axes = tuple(axis for axis in axes if x.shape[axis] != 1)
        if not axes:
            return x

        def element(at: Position) -> Scalar:
            def term(reduced: list[Index]) -> Scalar:
                inner = dict(zip(axes, reduced, strict=True))
                return x.at([inner.get(axis, index) for axis, index in enumerate(at)])

            reduction = Reduction(x.shape, axes, tuple(at), in_window)
            return self.writer.reduce(function, x.dtype, reduction, term)

        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return Traced(self, shape, x.dtype, element)

    def _reducing(self, function: str, x: Traced, axis: Shape | int, keepdims: bool) -> Traced:
        axes = tuple(a % x.ndim for a in ((axis,) if isinstance(axis, int) else axis))
        result = self._reduce(function, x, axes)
        kept = [size for i, size in enumerate(x.shape) if i not in axes]
        return result if keepdims else result.reshape(kept)

    def sum(self, x: Traced, axis: Shape | int, keepdims: bool = False) -> Traced:
        wide = x if x.dtype in dtypes.FLOATS or x.dtype.itemsize == 8 else x.astype(dtypes.INT64)
        return self._reducing("add", wide, axis, keepdims)

    def mean(self, x: Traced, axis: Shape | int, keepdims: bool = False) -> Traced:
        total = self.sum(x, axis, keepdims)
        return total / (x.size // max(total.size, 1))

    def prod(self, x: Traced, axis: Shape | int, keepdims: bool = False) -> Traced:
        return self._reducing("multiply", x, axis, keepdims)

    def max(self, x: Traced, axis: Shape | int, keepdims: bool = False) -> Traced:
        return self._reducing("maximum", x, axis, keepdims)

    def min(self, x: Traced, axis: Shape | int, keepdims: bool = False) -> Traced:
        return self._reducing("minimum", x, axis, keepdims)

    def reduce_windows(self, function: str, windows: Traced, rank: int) -> Traced:
        axes = tuple(range(windows.ndim - rank, windows.ndim))
        return self._reduce(function, windows, axes, in_window=True).reshape(windows.shape[:-rank])

    def matmul(self, a: Traced, b: Traced) -> Traced:
        """A loop for each element: slow, but right for every type and layout."""
        left = a.reshape((*a.shape[:-1], 1, a.shape[-1]) if a.ndim > 1 else (1, 1, a.size))
        right = b.transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)) if b.ndim > 1 else b
        if b.ndim > 1:
            right = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
        y = self.reduce_windows("add", left * right, 1)
        rows, columns = y.shape[-2:]
        return y.reshape((*y.shape[:-2], *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)))

    def integer_matmul(self, a: Traced, b: Traced) -> Traced:
        return self.matmul(a.astype(dtypes.INT32), b.astype(dtypes.INT32))
