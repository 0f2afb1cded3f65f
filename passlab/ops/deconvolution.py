"""ConvTranspose, as an ordinary convolution that computes all the phases of a stride at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from passlab.core import dims
from passlab.ops.base import Kind, along
from passlab.ops.convolution import Filtering, Sweep, convolve
from passlab.ops.facts import Array, Fact


def _lengthened(xp: Any, x: Array, axis: int, extra: int) -> Array:
    return xp.padded(x, [(0, extra * (i == axis)) for i in range(x.ndim)], 0)


def _by_phase(xp: Any, w: Array, axis: int, sweep: Sweep) -> Array:
    """Splits an axis of taps into (tap, phase), with the taps reversed."""
    before, after, taps = w.shape[:axis], w.shape[axis + 1 :], sweep.taps
    if sweep.stride > 1:
        spaced = _lengthened(
            xp, w.reshape((*before, taps, 1, *after)), axis + 1, sweep.dilation - 1
        )
        w = spaced.reshape((*before, taps * sweep.dilation, *after))
        w = _lengthened(xp, w, axis, -w.shape[axis] % sweep.stride)
    w = w.reshape((*before, w.shape[axis] // sweep.stride, sweep.stride, *after))
    return w[(slice(None),) * axis + (slice(None, None, -1),)]


class ConvTranspose(Filtering):
    kind = Kind.GENERAL
    traced = True
    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()

    @classmethod
    def implied(cls, attribute: str, operands: Sequence[Any]) -> Any:
        return (
            super().implied(attribute, operands)
            if attribute != "output_padding"
            else ((0,) * (operands[1].rank - 2))
        )

    def sweeps(self, image: Sequence[Any], kernel: Sequence[int]) -> list[Sweep]:
        """`count` is the result's size. `before` and `after` are cropped, or added if negative."""
        rank, sweeps = len(kernel), []
        extras = self.output_padding or (0,) * rank
        for i, (size, sweep) in enumerate(zip(image[2:], self.stated(kernel), strict=True)):
            whole = (size - 1) * sweep.stride + sweep.span + extras[i]
            count = whole - sweep.before - sweep.after
            if self.output_shape or self.auto_pad.startswith("SAME"):
                count = self.output_shape[i - rank] if self.output_shape else size * sweep.stride
                spare = whole - count
                if isinstance(spare, int):
                    half = max(spare, 0) // 2
                    before = half if self.auto_pad == "SAME_UPPER" else max(spare, 0) - half
                    sweep = sweep._replace(before=before, after=spare - before)
            if isinstance(count, int) and count < 0:
                raise ValueError(f"the pads {list(self.pads)} are larger than the result")
            sweeps.append(sweep._replace(count=count))
        return sweeps

    def infer(self, x: Fact, w: Fact, bias: Any = None) -> Fact:
        if dims.equal(x.shape[1], w.shape[0]) is False:
            raise ValueError(f"an input of {x} does not fit weights of {w}")
        counts = (sweep.count for sweep in self.sweeps(x.shape, self.kernel_shape or w.shape[2:]))
        return Fact(x.dtype, (x.shape[0], w.shape[1] * self.group, *counts))

    def array(self, xp: Any, x: Array, w: Array, bias: Array = None) -> Array:
        sweeps, groups = self.sweeps(x.shape, w.shape[2:]), self.group
        rank, inputs, outputs = len(sweeps), w.shape[0] // groups, w.shape[1]
        w = w.reshape((groups, inputs, *w.shape[1:]))
        for i, sweep in enumerate(sweeps):
            w = _by_phase(xp, w, 3 + 2 * i, sweep)
        taps, strides = w.shape[3::2], w.shape[4::2]
        w = w.transpose((0, *range(4, w.ndim, 2), 2, 1, *range(3, w.ndim, 2)))
        w = w.reshape((groups * math.prod(strides) * outputs, inputs, *taps))
        full = []
        for size, count, sweep in zip(x.shape[2:], taps, sweeps, strict=True):
            dilation = sweep.dilation if sweep.stride == 1 else 1
            reach = (count - 1) * dilation
            full.append(Sweep(count, 1, dilation, reach, reach, size + reach))
        y = convolve(xp, x, w, full, groups)
        counts = y.shape[2:]
        y = y.reshape((x.shape[0], groups, *strides, outputs, *counts))
        woven = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
        sizes = [count * stride for count, stride in zip(counts, strides, strict=True)]
        y = y.transpose((0, *woven, 1, 2 + rank)).reshape((x.shape[0], *sizes, groups * outputs))
        y = y.transpose((0, rank + 1, *range(1, rank + 1)))
        for axis, sweep in enumerate(sweeps, 2):
            y = _lengthened(xp, y, axis, max(sweep.before + sweep.count - y.shape[axis], 0))
        y = y[(..., *(slice(sweep.before, sweep.before + sweep.count) for sweep in sweeps))]
        return y if bias is None else y + bias.reshape(along(1, y.ndim))

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((2, *operands[1][1:], *operands[0]))
