"""The `xp` that array code receives when it runs on real arrays."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.facts import Array

# Sums of this many products of bytes stay below 2**24, so float32 holds them exactly.
_EXACT_TERMS = 256
# A minimax fit: erf(x) = tanh(x * P(x * x)) within 3e-7 of its size, in float32 arithmetic.
_ERF_TERMS = (
    *(1.41852232e-07, -5.66847587e-06, 8.76373297e-05, -0.000619784667),
    *(-0.00019183079, 0.102769056, 1.12837927),
)
_CACHED_ELEMENTS = 1 << 15


class Namespace:
    """NumPy or CuPy, with the few functions that neural networks need and they lack."""

    def __init__(self, module: Any, special_functions: str) -> None:
        self._module = module
        self._special_functions = special_functions

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        setattr(self, name, value)
        return value

    def erf(self, x: Array) -> Array:
        return importlib.import_module(self._special_functions).erf(x)

    def narrow(self, x: Array, dtype: dtypes.DType) -> Array:
        """Converts for storage. Finite values, such as large masks, stay finite in 16 bits."""
        if dtype in dtypes.HALVES and x.dtype != dtype:
            largest = dtypes.largest_finite(dtype)
            x = self.where(self.isinf(x), x, self.clip(x, -largest, largest))
        return x.astype(dtype, copy=False)

    def truncate_divide(self, a: Array, b: Array) -> Array:
        """Integer division as in C, which rounds towards zero."""
        return (a - self.fmod(a, b)) // b

    def integer_matmul(self, a: Array, b: Array) -> Array:
        """The exact int32 product of numbers from -255 to 255, at the speed of a float product."""
        a, b = a.astype(dtypes.FLOAT32), b.astype(dtypes.FLOAT32)
        starts = range(0, max(a.shape[-1], 1), _EXACT_TERMS)
        parts = (slice(start, start + _EXACT_TERMS) for start in starts)
        products = (a[..., part] @ (b[..., part, :] if b.ndim > 1 else b[part]) for part in parts)
        return functools.reduce(self.add, (each.astype(dtypes.INT32) for each in products))

    def stored(self, x: Array) -> Array:
        """Marks what a kernel should write to memory, rather than compute again for each use."""
        return x

    def checked(self, x: Array, index: Sequence[Array]) -> tuple[Array, ...]:
        """An index into `x`. CuPy would wrap one that is out of range."""
        for each, size in zip(index, x.shape, strict=False):
            if ((each < -size) | (each >= size)).any():
                raise IndexError(f"an index is out of range for size {size}")
        return tuple(index)

    def scattered(
        self, x: Array, index: Sequence[Array], updates: Array, function: str | None
    ) -> Array:
        """A copy of `x` where `updates` replace x[index], or are combined with it by a function."""
        y, index = x.copy(), self.checked(x, index)
        if function is None:
            y[index] = updates
        else:
            getattr(self, function).at(y, index, updates)
        return y

    def cumulative(self, function: str, x: Array, axis: int) -> Array:
        """Running totals, with "add" or "multiply"."""
        return (self.cumsum if function == "add" else self.cumprod)(x, axis, x.dtype)

    def sorting_order(self, x: Array, axis: int, descending: bool) -> Array:
        """A stable argsort in either direction."""
        if not descending:
            return self.argsort(x, axis, kind="stable")
        backwards = self.sorting_order(self.flip(x, axis), axis, False)
        return x.shape[axis] - 1 - self.flip(backwards, axis)

    def on_host(self, x: Array) -> Array:
        if isinstance(x, list):
            return [self.on_host(each) for each in x]
        return x.get() if hasattr(x, "get") and hasattr(x, "dtype") else x

    def is_zero(self, x: Array) -> bool:
        """Whether `x` is at hand on the host, and holds only zeros."""
        return isinstance(x, np.ndarray) and not x.any()

    def known_scalar(self, x: Array) -> Any:
        """The number that `x` holds, if it is just one and is at hand on the host."""
        return x.item() if isinstance(x, np.ndarray) and x.size == 1 else None

    def windows(self, x: Array, shape: Sequence[int]) -> Array:
        """Every window of this shape over the last axes; the window's own axes are appended."""
        axes = tuple(range(x.ndim - len(shape), x.ndim))
        return self._module.lib.stride_tricks.sliding_window_view(x, tuple(shape), axes)

    def reduce_windows(self, function: str, windows: Array, rank: int) -> Array:
        """Combines the last `rank` axes, a tap at a time: they are too short to reduce fast."""
        taps = (windows[(..., *tap)] for tap in np.ndindex(windows.shape[-rank:]))
        return functools.reduce(getattr(self, function), taps)

    def padded(self, x: Array, widths: Sequence[tuple[int, int]], fill: Any) -> Array:
        """Constant padding that keeps the order of `x` in memory."""
        if not any(before or after for before, after in widths):
            return x
        shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
        result = self._module.empty_like(x, shape=shape)
        result[...] = fill
        result[tuple(slice(w[0], w[0] + n) for n, w in zip(x.shape, widths, strict=True))] = x
        return result


class _Host(Namespace):
    def checked(self, x: Array, index: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(index)

    def erf(self, x: Array) -> Array:
        """SciPy's takes an element at a time, and would be a quarter of a transformer's time."""
        if x.dtype != dtypes.FLOAT32:
            return super().erf(x)
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        blocks = np.nditer([x, None], flags, buffersize=_CACHED_ELEMENTS)
        with blocks, np.errstate(over="ignore"):
            for block, out in blocks:
                square = block * block
                total = square * _ERF_TERMS[0]
                for term in _ERF_TERMS[1:-1]:
                    total += term
                    total *= square
                total += _ERF_TERMS[-1]
                total *= block
                np.tanh(total, out=out)
            return blocks.operands[1]


NUMPY = _Host(np, "scipy.special")
