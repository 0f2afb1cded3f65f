"""Operators of detection models: they select by value, or sample where their data points."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.base import Operator, along
from passlab.ops.facts import Array, Fact
from passlab.ops.resizing import cubic_weight


class NonZero(Operator):
    def infer(self, x: Fact) -> Fact:
        return Fact(dtypes.INT64, (x.rank, None))

    def array(self, xp: Any, x: Array) -> Array:
        return xp.stack(xp.nonzero(x)) if x.ndim else xp.zeros((0, int(bool(x))))


class NonMaxSuppression(Operator):
    """Each choice depends on all before it, so the choosing is done on the host."""

    center_point_box: int

    def infer(self, boxes: Fact, scores: Fact, *limits: Any) -> Fact:
        return Fact(dtypes.INT64, (None, 3))

    def array(self, xp: Any, boxes: Array, scores: Array, *limits: Array) -> Array:
        boxes, scores = xp.on_host(boxes), xp.on_host(scores)
        if boxes.shape != (len(scores), scores.shape[2], 4):
            raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")
        count, overlap, floor = (
            default if given is None or not given.size else given.item()
            for given, default in itertools.zip_longest(limits, (0, 0.0, None))
        )
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            first, second = first - second / 2, first + second / 2
        lows, highs = np.minimum(first, second), np.maximum(first, second)
        areas, chosen = (highs - lows).prod(-1), []
        for image, label in np.ndindex(scores.shape[:2]):
            own, low, high, area = scores[image, label], lows[image], highs[image], areas[image]
            left = np.arange(own.size) if floor is None else np.flatnonzero(own > floor)
            left = left[np.argsort(-own[left], kind="stable")]
            for _ in range(min(int(count or 0), left.size)):
                best, left = left[0], left[1:]
                chosen.append((image, label, best))
                sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
                shared = np.maximum(sides, 0).prod(-1)
                left = left[~(shared / (area[left] + area[best] - shared) > overlap)]
                if not left.size:
                    break
        return np.array(chosen, np.int64).reshape(-1, 3)


class RoiAlign(Operator):
    coordinate_transformation_mode: str = "output_half_pixel"
    mode: str
    output_height: int
    output_width: int
    sampling_ratio: int
    spatial_scale: float

    def infer(self, x: Fact, rois: Fact, images: Fact) -> Fact:
        return Fact(x.dtype, (rois.shape[0], x.shape[1], self.output_height, self.output_width))

    def _taps(self, start: Any, end: Any, bins: int, size: int) -> tuple[Array, Array]:
        """Along one axis, the positions and weights of each bin's samples: two for a sample."""
        centered = self.coordinate_transformation_mode == "half_pixel"
        start, end = (edge * self.spatial_scale - 0.5 * centered for edge in (start, end))
        width = (end - start if centered else max(end - start, 1)) / bins
        samples = self.sampling_ratio or max(math.ceil(width), 0)
        at = start + width * (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples)
        inside, at = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
        low = at.astype(np.int64)
        weights = np.hstack([(low + 1 - at) * inside, (at - low) * inside])
        return np.hstack([low, np.minimum(low + 1, size - 1)]), weights

    def array(self, xp: Any, x: Array, rois: Array, images: Array) -> Array:
        images, pixels = xp.on_host(images), xp.ascontiguousarray(x.transpose((0, 2, 3, 1)))
        if ((images < 0) | (images >= len(x))).any():
            raise IndexError("a batch index is out of range")
        y = xp.zeros((len(rois), self.output_height, self.output_width, x.shape[1]), x.dtype)
        for number, (left, top, right, bottom) in enumerate(xp.on_host(rois)):
            rows, down = self._taps(top, bottom, self.output_height, x.shape[2])
            columns, across = self._taps(left, right, self.output_width, x.shape[3])
            if rows.size and columns.size:
                index = xp.asarray(rows[:, :, None, None]), xp.asarray(columns)
                weights = xp.asarray(np.multiply.outer(down, across)[..., None], x.dtype)
                terms = pixels[int(images[number])][index] * weights
                y[number] = terms.max((1, 3)) if self.mode == "max" else terms.mean((1, 3)) * 4
        return y.transpose((0, 3, 1, 2))


class GridSample(Operator):
    traced = True
    align_corners: int
    mode: str
    padding_mode: str

    def infer(self, x: Fact, grid: Fact) -> Fact:
        if grid.rank != x.rank:
            raise ValueError(f"a grid of {grid} does not fit an input of {x}")
        return Fact(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))

    def _inside(self, xp: Any, at: Array, size: int) -> Array:
        """Coordinates, moved into the image as the padding mode says."""
        if self.padding_mode == "reflection":
            low, span = (0, size - 1) if self.align_corners else (-0.5, size)
            at = low + span - xp.abs(xp.remainder(at - low, max(2 * span, 1)) - span)
        return xp.where(at > 0, xp.minimum(at, size - 1), 0)

    def _taps(self, xp: Any, fraction: Array, size: int) -> list[tuple[Array, Array]]:
        """Along one axis, each position that is read and its weight."""
        at = (
            (fraction + 1) / 2 * (size - 1)
            if self.align_corners
            else ((fraction + 1) * size - 1) / 2
        )
        if self.padding_mode != "zeros" and not self.mode.endswith("cubic"):
            at = self._inside(xp, at, size)
        low = xp.floor(at)
        if self.mode == "nearest":
            taps = [(xp.rint(at), xp.full_like(at, 1, at.dtype))]
        elif self.mode.endswith("linear"):
            taps = [(low, low + 1 - at), (low + 1, at - low)]
        else:
            taps = [(low + i, cubic_weight(xp, xp.abs(low + i - at), -0.75)) for i in range(-1, 3)]
        if self.padding_mode == "zeros":
            taps = [(tap, xp.where((tap >= 0) & (tap < size), weight, 0)) for tap, weight in taps]
        return [(self._inside(xp, tap, size).astype(dtypes.INT64), weight) for tap, weight in taps]

    def array(self, xp: Any, x: Array, grid: Array) -> Array:
        rank = x.ndim - 2
        pixels = x.transpose((0, *range(2, x.ndim), 1))
        image = xp.arange(x.shape[0]).reshape(along(0, rank + 1))
        axes = [self._taps(xp, grid[..., rank - 1 - i], x.shape[2 + i]) for i in range(rank)]

        def term(corner: tuple[tuple[Array, Array], ...]) -> Array:
            index, weights = zip(*corner, strict=True)
            weight = functools.reduce(operator.mul, weights)
            return pixels[(image, *index)] * weight.reshape((*weight.shape, 1))

        y = functools.reduce(operator.add, map(term, itertools.product(*axes)))
        return y.transpose((0, rank + 1, *range(1, rank + 1)))
