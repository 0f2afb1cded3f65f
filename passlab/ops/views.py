"""Operators whose results can share the memory of their operand."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from passlab.core import dims
from passlab.core.dims import Dim, MaybeDim
from passlab.ops.base import Kind, Operator, axes_of, axis_of
from passlab.ops.facts import Array, Fact

# From here on a bound means "to the end". ONNX Runtime too reads the largest int32 that way.
FAR = 2**31 - 1


class Reshaping(Operator, abstract=True):
    kind = Kind.RESHAPE
    moves_symbols = True

    def new_shape(self, shape: Any) -> Any:
        return shape

    def infer(self, x: Fact) -> Fact:
        return Fact(x.dtype, self.new_shape(x.shape))

    def array(self, xp: Any, x: Array) -> Array:
        return x.reshape(self.new_shape(x.shape))


class Identity(Reshaping):
    needs_ranks = False

    def infer(self, x: Fact) -> Fact:
        return Fact(x.dtype, x.shape, x.constant, x.symbols, x.container)


class Dropout(Reshaping):
    since = 7
    needs_ranks = False
    ratio: Any = None
    seed: int = 0
    training_mode: Any = False

    def is_supported(self) -> bool:
        return self.outputs == 1 and self.training_mode in (False, (False,))


class Reshape(Reshaping):
    symbolic_fields = ("shape",)
    needs_ranks = False
    shape: tuple[MaybeDim, ...]
    allowzero: int = 0

    def new_shape(self, shape: Any) -> Any:
        target = [
            (shape and shape[i]) if size == 0 and not self.allowzero else size
            for i, size in enumerate(self.shape)
        ]
        # An entry that may be negative at run time may be the -1.
        target = [size if size == -1 or dims.nonnegative(size) else None for size in target]
        total = None if shape is None else dims.product(shape)
        open_axes = [i for i, size in enumerate(target) if size in (-1, None)]
        for axis in open_axes:
            target[axis] = None
        if len(open_axes) == 1:
            rest = dims.product(size for size in target if size is not None)
            target[open_axes[0]] = dims.floor_divide(total, rest)
        if isinstance(total, int) and dims.is_static(target) and dims.product(target) != total:
            raise ValueError(f"cannot reshape {dims.text(shape)} to {list(self.shape)}")
        return tuple(target)


class Flatten(Reshaping):
    axis: int

    def new_shape(self, shape: Any) -> Any:
        return dims.product(shape[: self.axis]), dims.product(shape[self.axis :])


class Squeeze(Reshaping):
    axes: tuple[int, ...] | None = None

    def new_shape(self, shape: Any) -> Any:
        if self.axes in (None, ()):
            return tuple(size for size in shape if size != 1) if dims.is_static(shape) else None
        axes = axes_of(self.axes, len(shape))
        if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in axes):
            raise ValueError(f"cannot squeeze axes {list(axes)} of {dims.text(shape)}")
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)


class Unsqueeze(Reshaping):
    axes: tuple[int, ...] | int

    def new_shape(self, shape: Any) -> Any:
        rank = len(shape) + (1 if isinstance(self.axes, int) else len(self.axes))
        axes, sizes = axes_of(self.axes, rank), iter(shape)
        if len(set(axes)) < len(axes):
            raise ValueError(f"axes {list(axes)} repeat")
        return tuple(1 if axis in axes else next(sizes) for axis in range(rank))


class Viewing(Operator, abstract=True):
    kind = Kind.VIEW
    moves_symbols = True


class Transpose(Viewing):
    needs_ranks = False
    perm: tuple[int, ...] | None = None

    @classmethod
    def implied(cls, attribute: str, operands: Sequence[Any]) -> Any:
        return tuple(reversed(range(operands[0].rank)))

    def infer(self, x: Fact) -> Fact:
        if x.shape is None:
            return Fact(x.dtype, self.perm and (None,) * len(self.perm))
        perm = self.perm or self.implied("perm", [x])
        if sorted(perm) != list(range(x.rank)):
            raise ValueError(f"{list(perm)} is not a permutation of {x.rank} axes")
        return Fact(x.dtype, tuple(x.shape[axis] for axis in perm))

    def array(self, xp: Any, x: Array) -> Array:
        return x.transpose(self.perm or tuple(reversed(range(x.ndim))))


class Expand(Viewing):
    symbolic_fields = ("shape",)
    shape: tuple[MaybeDim, ...]

    def infer(self, x: Fact) -> Fact:
        return Fact(x.dtype, dims.broadcast_shapes(x.shape, self.shape))

    def array(self, xp: Any, x: Array) -> Array:
        return xp.broadcast_to(x, dims.broadcast_shapes(x.shape, self.shape))


def _position(index: MaybeDim, size: Dim) -> MaybeDim:
    """Where a bound of a forward slice falls."""
    if isinstance(index, int) and abs(index) >= FAR and not isinstance(size, int):
        return size if index > 0 else 0
    if dims.nonnegative(index):
        return dims.minimum(index, size)
    return dims.maximum(size + index, 0) if index is not None and dims.less(index, 0) else None


def static_range(start: int, end: int, step: int, size: int) -> range:
    """The positions that a Slice selects. Unlike Python, it clamps an early start to 0."""
    return range(size)[max(start, -size) : end : step]


def slice_length(start: MaybeDim, end: MaybeDim, step: int, size: Dim) -> MaybeDim:
    if isinstance(start, int) and isinstance(end, int) and isinstance(size, int):
        return len(static_range(start, end, step, size))
    if step < 0:
        starts_last = isinstance(start, int) and (start == -1 or start >= FAR)
        whole = starts_last and isinstance(end, int) and end <= -FAR
        return dims.ceil_divide(size, -step) if whole else None
    first, last = _position(start, size), _position(end, size)
    if first is None or last is None:
        return None
    return dims.ceil_divide(dims.maximum(last - first, 0), step)


class Slice(Viewing):
    symbolic_fields = ("starts", "ends")
    starts: tuple[Any, ...]
    ends: tuple[Any, ...]
    axes: tuple[int, ...] | None = None
    steps: tuple[int, ...] | None = None

    def bounds(self, rank: int) -> dict[int, tuple[Any, Any, int]]:
        """The start, end and step for each sliced axis."""
        axes = axes_of(self.axes or range(len(self.starts)), rank)
        steps = self.steps or (1,) * len(axes)
        return dict(zip(axes, zip(self.starts, self.ends, steps, strict=True), strict=True))

    def infer(self, x: Fact) -> Fact:
        shape = list(x.shape)
        for axis, bounds in self.bounds(x.rank).items():
            shape[axis] = slice_length(*bounds, shape[axis])
        return Fact(x.dtype, tuple(shape))

    def array(self, xp: Any, x: Array) -> Array:
        index = [slice(None)] * x.ndim
        for axis, (start, end, step) in self.bounds(x.ndim).items():
            index[axis] = slice(max(start, -x.shape[axis]), end, step)
        return x[tuple(index)]


class Split(Viewing):
    since = 2
    symbolic_fields = ("split",)
    axis: int
    split: tuple[MaybeDim, ...] | None = None
    num_outputs: int | None = None

    def sizes(self, total: Dim) -> Sequence[Any]:
        if self.split:
            if dims.is_static((*self.split, total)) and sum(self.split) != total:  # type: ignore[arg-type]
                raise ValueError(f"sizes {list(self.split)} do not add up to {total}")
            return self.split
        each: Any = dims.ceil_divide(total, self.outputs)
        last = total - each * (self.outputs - 1) if self.num_outputs else each
        return [*[each] * (self.outputs - 1), last]

    def infer(self, x: Fact) -> list[Fact]:
        axis = axis_of(self.axis, x.rank)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        return [Fact(x.dtype, (*before, size, *after)) for size in self.sizes(x.shape[axis])]

    def array(self, xp: Any, x: Array) -> list[Array]:
        axis = axis_of(self.axis, x.ndim)
        edges = itertools.accumulate(self.sizes(x.shape[axis]), initial=0)
        return [x[(slice(None),) * axis + (slice(*edge),)] for edge in itertools.pairwise(edges)]
