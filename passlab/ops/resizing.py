"""Resize: along each axis, a table says which elements make up a result, and with what weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from passlab.core import dims
from passlab.core.dims import MaybeDim
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, along, axes_of
from passlab.ops.facts import Array, Fact

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# With a scale whose denominator is this small, float32 gives every realistic size exactly.
_EXACT_DENOMINATOR = 256


def cubic_weight(xp: Any, distance: Array, a: float) -> Array:
    """Keys's cubic convolution kernel, at distances of 0 and more."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


def _scaled(size: MaybeDim, scale: float) -> MaybeDim:
    if not scale > 0:
        raise ValueError(f"the scale {scale} is not positive")
    if isinstance(size, int):
        return size if scale == 1 else int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.denominator > _EXACT_DENOMINATOR:
        return None
    return dims.floor_divide(dims.product((size, ratio.numerator)), ratio.denominator)


class Stretch(NamedTuple):
    """What happens to one axis. `start` and `end` are the part that is kept, as fractions."""

    size: Any
    count: Any
    scale: Any
    start: float
    end: float


class Resize(Operator):
    kind = Kind.WINDOW
    symbolic_fields = ("sizes",)
    roi: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    sizes: tuple[Any, ...] = ()
    axes: tuple[int, ...] = ()
    mode: str
    antialias: int = 0
    coordinate_transformation_mode: str = "asymmetric"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    nearest_mode: str = ""  # Before opset 11, it depends on the direction.

    def stretches(self, shape: Any) -> dict[int, Stretch]:
        axes = axes_of(self.axes or range(len(shape)), len(shape))
        sizes = [shape[axis] for axis in axes]
        if len(self.sizes or self.scales) != len(axes):
            raise ValueError(f"it needs a scale or a size for each of {len(axes)} axes")
        counts: Any = self.sizes
        scales: Any = self.scales
        keeps_aspect = self.keep_aspect_ratio_policy != "stretch"
        if not self.sizes:
            counts = list(map(_scaled, sizes, scales))
        elif not dims.is_static((*sizes, *counts)):
            scales = [None] * len(axes)
            counts = scales if keeps_aspect else counts
        else:
            if any(count < 0 or (count and not n) for count, n in zip(counts, sizes, strict=True)):
                raise ValueError(f"cannot resize {dims.text(sizes)} to {dims.text(counts)}")
            scales = [count / n if n else 1 for count, n in zip(counts, sizes, strict=True)]
            if keeps_aspect:
                common = (min if self.keep_aspect_ratio_policy == "not_larger" else max)(scales)
                scales, counts = [common] * len(axes), [int(common * n + 0.5) for n in sizes]
        crops = self.coordinate_transformation_mode == "tf_crop_and_resize" and self.roi
        roi = self.roi if crops else (0,) * len(axes) + (1,) * len(axes)
        rows = zip(sizes, counts, scales, roi[: len(axes)], roi[len(axes) :], strict=True)
        return {axis: Stretch(*row) for axis, row in zip(axes, rows, strict=True)}

    def infer(self, x: Fact) -> Fact:
        if self.mode not in ("nearest", "linear", "cubic"):
            raise ValueError(f"there is no mode {self.mode!r}")
        shape = list(x.shape)
        for axis, stretch in self.stretches(x.shape).items():
            shape[axis] = stretch.count
        return Fact(x.dtype, tuple(shape))

    def _sources(self, stretch: Stretch) -> Array:
        """Where in the input each result lies. In float32, ties fall as in other runtimes."""
        (size, count, scale, start, end), mode = stretch, self.coordinate_transformation_mode
        at = np.arange(count, dtype=np.float32 if self.mode == "nearest" else np.float64)
        if mode in ("align_corners", "tf_crop_and_resize"):
            if count == 1:
                return at + (start + end) / 2 * (size - 1) * (mode != "align_corners")
            return start * (size - 1) + at * (end - start) * (size - 1) / (count - 1)
        if mode == "asymmetric" or (mode == "pytorch_half_pixel" and count == 1):
            return at / scale
        if mode == "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        if mode not in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
            raise ValueError(f"there is no coordinate transformation {mode!r}")
        shift = (size - count / scale) / 2 if mode == "half_pixel_symmetric" else 0
        return shift + (at + 0.5) / scale - 0.5

    def _taps(self, sources: Array, stretch: Stretch) -> tuple[Array, Array]:
        """The positions and weights for each result, a row each."""
        sharpness = min(stretch.scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / sharpness)
        taps = np.floor(sources)[:, None] + np.arange(1 - reach, 1 + reach)
        distances = np.abs(taps - sources[:, None]) * sharpness
        if self.mode == "linear":
            weights = np.maximum(1 - distances, 0)
        else:
            weights = cubic_weight(np, distances, self.cubic_coeff_a)
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < stretch.size)
        totals = weights.sum(1, keepdims=True)
        return taps, weights / np.where(totals == 0, 1, totals)

    def _resampled(self, xp: Any, x: Array, axis: int, sources: Array, stretch: Stretch) -> Array:
        def take(positions: Array) -> Array:
            inside = np.clip(positions, 0, stretch.size - 1).astype(np.int32)
            return xp.take(x, xp.asarray(inside), axis)

        if self.mode == "nearest":
            rounding = self.nearest_mode or ("ceil" if stretch.scale < 1 else "floor")
            return take(_ROUNDINGS[rounding](sources))
        taps, weights = self._taps(sources, stretch)
        spread = weights.T.astype(x.dtype).reshape(taps.T.shape + (1,) * (x.ndim - axis - 1))
        terms = take(taps.T) * xp.asarray(spread)
        taps_last = (*range(axis), *range(axis + 1, x.ndim + 1), axis)
        return xp.reduce_windows("add", terms.transpose(taps_last), 1)

    def array(self, xp: Any, x: Array) -> Array:
        dtype, rounds = x.dtype, self.mode != "nearest" and x.dtype not in dtypes.FLOATS
        x = x.astype(dtypes.FLOAT32 if dtype.itemsize < 4 else dtypes.FLOAT64) if rounds else x
        outside = []
        # The last axes are the slowest to gather along, so they go first.
        for axis, stretch in sorted(self.stretches(x.shape).items(), reverse=True):
            if not stretch.count:
                x = x[(slice(None),) * axis + (slice(0),)]
                continue
            sources = self._sources(stretch)
            if not np.array_equal(sources, np.arange(stretch.size)):
                x = self._resampled(xp, x, axis, sources, stretch)
            if self.coordinate_transformation_mode == "tf_crop_and_resize":
                beyond = (sources < 0) | (sources > stretch.size - 1)
                outside += [beyond.reshape(along(axis, x.ndim))] * bool(beyond.any())
        for beyond in outside:
            x = xp.where(xp.asarray(beyond), x.dtype.type(self.extrapolation_value), x)
        return xp.clip(xp.rint(x), *dtypes.limits(dtype)) if rounds else x


class Upsample(Resize):
    since = 7
