"""Convolutions and pools: operators that slide a window over an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import PRIVATE, Kind, Operator, along
from passlab.ops.facts import Array, Fact
from passlab.ops.products import finish


class Sweep(NamedTuple):
    """How a window moves along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: Any
    after: Any
    count: Any

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Sliding(Operator, abstract=True):
    kind = Kind.WINDOW
    auto_pad: str = "NOTSET"
    kernel_shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    ceil_mode: int = 0

    @classmethod
    def implied(cls, attribute: str, operands: Sequence[Any]) -> Any:
        weights = len(operands) > 1 and operands[1].shape
        rank = len(weights or operands[0].shape) - 2
        return {
            "kernel_shape": weights[2:] if weights else None,
            "strides": (1,) * rank,
            "dilations": (1,) * rank,
            "pads": (0,) * 2 * rank,
        }.get(attribute)

    def stated(self, kernel: Sequence[int]) -> list[Sweep]:
        """The sweeps as far as the attributes give them, whatever the image."""
        rank = len(kernel)
        columns = (kernel, self.strides or (1,) * rank, self.dilations or (1,) * rank)
        pads = self.pads if self.pads and self.auto_pad in ("NOTSET", "") else (0,) * 2 * rank
        rows = zip(*columns, pads[:rank], pads[rank:], strict=True)
        return [Sweep(*row, count=None) for row in rows]  # type: ignore[misc]

    def sweeps(self, image: Sequence[Any], kernel: Sequence[int]) -> list[Sweep]:
        return [self._sweep(*pair) for pair in zip(image[2:], self.stated(kernel), strict=True)]

    def _sweep(self, size: Any, sweep: Sweep) -> Sweep:
        if self.auto_pad.startswith("SAME"):
            count: Any = dims.ceil_divide(size, sweep.stride)
            if not isinstance(size, int):
                return sweep._replace(before=None, after=None, count=count)
            padding = max((count - 1) * sweep.stride + sweep.span - size, 0)
            before = padding // 2 if self.auto_pad == "SAME_UPPER" else padding - padding // 2
            return sweep._replace(before=before, after=padding - before, count=count)
        room = size + sweep.before + sweep.after - sweep.span + sweep.stride
        count = dims.floor_divide(room, sweep.stride)
        if self.ceil_mode:  # One more window may fit, unless it starts in the padding.
            inside = dims.ceil_divide(size + sweep.before, sweep.stride)
            count = dims.minimum(dims.ceil_divide(room, sweep.stride), inside)
        if isinstance(count, int) and count <= 0 and size:
            raise ValueError(f"a window of {sweep.span} does not fit into size {size}")
        return sweep._replace(count=count)


def patches(xp: Any, x: Array, sweeps: Sequence[Sweep], fill: Any) -> Array:
    """The windows of an image, with axes (batch, channel, *position, *tap)."""
    widths = [
        (s.before, max((s.count - 1) * s.stride + s.span - s.before - size, 0))
        for s, size in zip(sweeps, x.shape[2:], strict=True)
    ]
    windows = xp.windows(xp.padded(x, [(0, 0), (0, 0), *widths], fill), [s.span for s in sweeps])
    starts = [slice(0, (s.count - 1) * s.stride + 1, s.stride) for s in sweeps]
    return windows[(..., *starts, *(slice(None, None, s.dilation) for s in sweeps))]


def convolve(
    xp: Any, x: Array, w: Array, sweeps: Sequence[Sweep], groups: int, multiply: Any = None
) -> Array:
    """A convolution as matrix products. It is fastest when x and w are channels-last."""
    rank, counts = len(sweeps), [s.count for s in sweeps]
    position, tap = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    points, taps = x.shape[0] * math.prod(counts), math.prod(w.shape[2:])
    inputs, outputs = w.shape[1], w.shape[0] // groups
    rows = patches(xp, x, sweeps, 0).transpose((0, *position, *tap, 1))
    rows = rows.reshape((points, taps, groups, inputs)).transpose((2, 0, 1, 3))
    filters = w.transpose((0, *position, 1)).reshape((groups, outputs, taps * inputs))
    multiply = multiply or xp.matmul
    y = multiply(rows.reshape((groups, points, taps * inputs)), filters.transpose((0, 2, 1)))
    y = y.transpose((1, 0, 2)).reshape((x.shape[0], *counts, w.shape[0]))
    return y.transpose((0, rank + 1, *range(1, rank + 1)))


class Filtering(Sliding, abstract=True):
    group: int = 1

    def filtered_shape(self, x: Fact, w: Fact) -> tuple[Any, ...]:
        if dims.equal(x.shape[1], w.shape[1] * self.group) is False:
            raise ValueError(f"an input of {x} does not fit weights of {w} in {self.group} groups")
        kernel = self.kernel_shape or w.shape[2:]
        if not dims.is_static(kernel):
            return (x.shape[0], w.shape[0], *(None for _ in kernel))
        counts = (sweep.count for sweep in self.sweeps(x.shape, kernel))
        return (x.shape[0], w.shape[0], *counts)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((2, *operands[1][1:], *results[0]))


class Conv(Filtering):
    kind = Kind.PRODUCT
    activation = ""

    def infer(self, x: Fact, w: Fact, *epilogue: Any) -> Fact:
        return Fact(x.dtype, self.filtered_shape(x, w))

    def array(
        self, xp: Any, x: Array, w: Array, bias: Array = None, residual: Array = None
    ) -> Array:
        y = convolve(xp, x, w, self.sweeps(x.shape, w.shape[2:]), self.group)
        bias = None if bias is None else bias.reshape(along(1, y.ndim))
        return finish(xp, y, bias, residual, self.activation)


class FusedConv(Conv):
    """activation(conv(x, w) + bias + residual): what one cuDNN graph computes."""

    domain = PRIVATE
    inputs = ("x", "w", "bias", "residual")
    activation: str = ""


class Pooling(Sliding, abstract=True):
    def infer(self, x: Fact) -> Any:
        counts = (sweep.count for sweep in self.sweeps(x.shape, self.kernel_shape))
        return Fact(x.dtype, (*x.shape[:2], *counts))

    def pool(self, xp: Any, x: Array, function: str, fill: Any) -> Array:
        windows = patches(xp, x, self.sweeps(x.shape, self.kernel_shape), fill)
        return xp.reduce_windows(function, windows, len(self.kernel_shape))

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((*self.kernel_shape, *results[0]))


class MaxPool(Pooling):
    storage_order: int = 0

    def infer(self, x: Fact) -> Any:
        y = super().infer(x)
        return y if self.outputs == 1 else [y, Fact(dtypes.INT64, y.shape)]

    def array(self, xp: Any, x: Array) -> Any:
        lowest = dtypes.limits(x.dtype)[0]
        y = self.pool(xp, x, "maximum", lowest)
        if self.outputs == 1:
            return y
        sweeps, image = self.sweeps(x.shape, self.kernel_shape), x.shape[2:]
        windows = patches(xp, x, sweeps, lowest)
        wins = (windows == y.reshape(y.shape + (1,) * len(image))) | (windows != windows)
        numbers = patches(xp, xp.arange(x.size).reshape(x.shape), sweeps, x.size)
        first = xp.reduce_windows("minimum", xp.where(wins, numbers, x.size), len(image))
        if self.storage_order:  # The same position, counted with the first spatial axis fastest.
            counted = xp.arange(x.size).reshape((*x.shape[:2], *image[::-1]))
            first = xp.take(
                counted.transpose((0, 1, *range(x.ndim - 1, 1, -1))).reshape((x.size,)), first, 0
            )
        return y, first


class AveragePool(Pooling):
    count_include_pad: int = 0

    def array(self, xp: Any, x: Array) -> Array:
        counted = np.ones((), x.dtype)
        for s, size in zip(self.sweeps(x.shape, self.kernel_shape), x.shape[2:], strict=True):
            taps = np.arange(s.count)[:, None] * s.stride + np.arange(s.taps) * s.dilation
            low, high = s.before, s.before + size
            if self.count_include_pad:
                low, high = 0, high + s.after
                # Without dilations PyTorch settles it: only the stated padding is counted.
                if s.dilation > 1 and (taps >= high).any():
                    raise ValueError(
                        "ONNX and ONNX Runtime disagree on the average of a dilated window that "
                        "ceil_mode lets hang over the padding. Set count_include_pad to 0"
                    )
            counted = np.multiply.outer(counted, ((low <= taps) & (taps < high)).sum(1))
        divisor = counted.flat[0] if np.ptp(counted) == 0 else counted
        return self.pool(xp, x, "add", 0) / xp.asarray(divisor.astype(x.dtype))


class LpPool(Pooling):
    since = 2
    p: int = 2

    def array(self, xp: Any, x: Array) -> Array:
        return xp.power(self.pool(xp, xp.power(xp.abs(x), self.p), "add", 0), 1 / self.p)


class LRN(Operator):
    kind = Kind.WINDOW
    needs_ranks = False
    alpha: float
    beta: float
    bias: float
    size: int

    @property
    def kernel_shape(self) -> tuple[int]:
        return (self.size,)

    def array(self, xp: Any, x: Array) -> Array:
        squares = (x * x).transpose((0, *range(2, x.ndim), 1))
        widths = [(0, 0)] * (x.ndim - 1) + [((self.size - 1) // 2, self.size // 2)]
        sums = xp.reduce_windows("add", xp.windows(xp.padded(squares, widths, 0), [self.size]), 1)
        sums = sums.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))
        return x / xp.power(self.bias + self.alpha / self.size * sums, self.beta)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((2, self.size, *results[0]))
