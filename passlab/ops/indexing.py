"""Operators that copy elements from one position to another."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.core import dims
from passlab.core.dims import MaybeDim
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, along, axes_of, axis_of, scalar
from passlab.ops.facts import Array, Fact


class Moving(Operator, abstract=True):
    kind = Kind.MOVE


def _agreed(sizes: tuple[Any, ...]) -> MaybeDim:
    """The most telling of several sizes that must be equal."""
    numbers = {size for size in sizes if isinstance(size, int)}
    if len(numbers) > 1:
        raise ValueError(f"sizes {sorted(numbers)} must be equal")
    return numbers.pop() if numbers else next(filter(dims.is_named, sizes), sizes[0])


class Concat(Moving):
    since = 4
    narrow_types = True
    moves_symbols = True
    axis: int

    def infer(self, *parts: Fact) -> Fact:
        axis = axis_of(self.axis, parts[0].rank)
        columns = zip(*(part.shape for part in parts), strict=True)
        shape = [sum(sizes) if i == axis else _agreed(sizes) for i, sizes in enumerate(columns)]
        return Fact(parts[0].dtype, tuple(shape))

    def array(self, xp: Any, *parts: Array) -> Array:
        return xp.concatenate(parts, axis_of(self.axis, parts[0].ndim))


class Tile(Moving):
    since = 6
    symbolic_fields = ("repeats",)
    repeats: tuple[Any, ...]

    def infer(self, x: Fact) -> Fact:
        return Fact(x.dtype, tuple(map(dims.product, zip(x.shape, self.repeats, strict=True))))

    def array(self, xp: Any, x: Array) -> Array:
        pairs = list(zip(self.repeats, x.shape, strict=True))
        spread = x.reshape([n for size in x.shape for n in (1, size)])
        repeated = xp.broadcast_to(spread, [n for pair in pairs for n in pair])
        return repeated.reshape([count * size for count, size in pairs])


class Pad(Moving):
    since = 2
    symbolic_fields = ("pads",)
    mode: str
    pads: tuple[Any, ...]
    axes: tuple[int, ...] | None = None
    value: float = 0

    def widths(self, rank: int) -> list[tuple[Any, Any]]:
        widths = [(0, 0)] * rank
        axes = axes_of(self.axes or range(rank), rank)
        pairs = zip(self.pads[: len(axes)], self.pads[len(axes) :], strict=True)
        for axis, pair in zip(axes, pairs, strict=True):
            widths[axis] = pair
        return widths

    def infer(self, x: Fact, fill: Any = None) -> Fact:
        pairs = zip(x.shape, self.widths(x.rank), strict=True)
        return Fact(x.dtype, tuple(None if None in pair else n + sum(pair) for n, pair in pairs))

    def array(self, xp: Any, x: Array, fill: Array = None) -> Array:
        widths = self.widths(x.ndim)
        added = [(max(before, 0), max(after, 0)) for before, after in widths]
        crops = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
        if self.mode == "constant":
            return xp.padded(x, added, self.value if fill is None else fill.reshape(()))[crops]
        x = x[crops]
        for axis, width in enumerate(added):
            if any(width):
                sources = np.pad(np.arange(x.shape[axis], dtype=np.int32), width, self.mode)  # type: ignore[call-overload]
                x = xp.take(x, xp.asarray(sources), axis)
        return x


def positions(xp: Any, shape: tuple[int, ...]) -> list[Array]:
    """For each axis, the position along it, ready to broadcast to `shape`."""
    return [xp.arange(size).reshape(along(axis, len(shape))) for axis, size in enumerate(shape)]


class Gather(Moving):
    narrow_types = True
    moves_symbols = True
    axis: int

    def infer(self, x: Fact, indices: Fact) -> Fact:
        axis = axis_of(self.axis, x.rank)
        return Fact(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def array(self, xp: Any, x: Array, indices: Array) -> Array:
        return xp.take(x, indices, axis_of(self.axis, x.ndim))


class GatherElements(Moving):
    axis: int

    def infer(self, x: Fact, indices: Fact) -> Fact:
        return Fact(x.dtype, indices.shape)

    def array(self, xp: Any, x: Array, indices: Array) -> Array:
        index = positions(xp, indices.shape)
        index[self.axis] = indices
        return x[xp.checked(x, index)]


class GatherND(Moving):
    batch_dims: int = 0

    def infer(self, x: Fact, indices: Fact) -> Fact:
        *outer, depth = indices.shape
        known = isinstance(depth, int)
        return Fact(x.dtype, (*outer, *x.shape[self.batch_dims + depth :]) if known else None)

    def array(self, xp: Any, x: Array, indices: Array) -> Array:
        batches = positions(xp, indices.shape[:-1])[: self.batch_dims]
        return x[xp.checked(x, [*batches, *(indices[..., i] for i in range(indices.shape[-1]))])]


class Trilu(Moving):
    symbolic_fields = ("k",)
    upper: int
    k: Any = 0

    def array(self, xp: Any, x: Array) -> Array:
        rows, columns = positions(xp, x.shape[-2:])
        diagonal, k = columns - rows, scalar(self.k)
        return xp.where(diagonal >= k if self.upper else diagonal <= k, x, x.dtype.type(0))


class EyeLike(Moving):
    dtype: int | None = None
    k: int

    def infer(self, like: Fact) -> Fact:
        return Fact(dtypes.from_onnx(self.dtype) if self.dtype else like.dtype, like.shape)

    def array(self, xp: Any, like: Array) -> Array:
        rows, columns = positions(xp, like.shape)
        return columns - rows == self.k


class OneHot(Moving):
    symbolic_fields = ("depth",)
    axis: int
    depth: Any

    @property
    def classes(self) -> Any:
        depth = scalar(self.depth)
        return int(depth) if isinstance(depth, float) else depth

    def infer(self, indices: Fact, values: Fact) -> Fact:
        axis = axis_of(self.axis, indices.rank + 1)
        if dims.less(self.classes, 0):
            raise ValueError(f"the depth {self.classes} is negative")
        return Fact(values.dtype, (*indices.shape[:axis], self.classes, *indices.shape[axis:]))

    def array(self, xp: Any, indices: Array, values: Array) -> Array:
        axis = axis_of(self.axis, indices.ndim + 1)
        hot = indices.astype(dtypes.INT64).reshape(
            (*indices.shape[:axis], 1, *indices.shape[axis:])
        )
        hot = xp.where(hot < 0, hot + self.classes, hot)
        classes = xp.arange(self.classes).reshape(along(axis, hot.ndim))
        return xp.where(hot == classes, values[1], values[0])


class DepthToSpace(Moving):
    blocksize: int
    mode: str = "DCR"

    def infer(self, x: Fact) -> Fact:
        (n, c, h, w), b = x.shape, self.blocksize
        return Fact(x.dtype, (n, dims.floor_divide(c, b * b), h * b, w * b))

    def array(self, xp: Any, x: Array) -> Array:
        (n, c, h, w), b = x.shape, self.blocksize
        c //= b * b
        if self.mode == "DCR":
            blocks = x.reshape((n, b, b, c, h, w)).transpose((0, 3, 4, 1, 5, 2))
        else:
            blocks = x.reshape((n, c, b, b, h, w)).transpose((0, 1, 4, 2, 5, 3))
        return blocks.reshape((n, c, h * b, w * b))


class SpaceToDepth(Moving):
    blocksize: int
    mode: str = "DCR"

    def infer(self, x: Fact) -> Fact:
        (n, c, h, w), b = x.shape, self.blocksize
        return Fact(x.dtype, (n, c * b * b, dims.floor_divide(h, b), dims.floor_divide(w, b)))

    def array(self, xp: Any, x: Array) -> Array:
        (n, c, h, w), b = x.shape, self.blocksize
        perm = (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)
        blocks = x.reshape((n, c, h // b, b, w // b, b)).transpose(perm)
        return blocks.reshape((n, c * b * b, h // b, w // b))
