"""Operators that write to the positions that their data names."""

from __future__ import annotations

from typing import Any

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Operator, along, axis_of
from passlab.ops.facts import Array, Fact
from passlab.ops.indexing import positions

_COMBINATIONS = {
    "none": None,
    "add": "add",
    "mean": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def _require_shape(what: str, fact: Fact, shape: tuple[Any, ...]) -> None:
    if fact.rank != len(shape) or False in map(dims.equal, fact.shape, shape):
        raise ValueError(f"{what} are {fact}, but must be of shape {dims.text(shape)}")


def _from_zero(xp: Any, indices: Array, size: int) -> Array:
    """For indices that may not count from the end: a negative one is put out of range."""
    return xp.where(indices < 0, size, indices)


class Scattering(Operator, abstract=True):
    traced = True
    reduction: str = "none"

    def is_supported(self) -> bool:
        return self.reduction in _COMBINATIONS

    def scatter(self, xp: Any, x: Array, index: list[Array], updates: Array) -> Array:
        y = xp.scattered(x, index, updates, _COMBINATIONS[self.reduction])
        if self.reduction != "mean":
            return y
        counts, each = (xp.full_like(like, 1, dtypes.INT32) for like in (x, updates))
        counts = xp.scattered(counts, index, each, "add").astype(y.dtype)
        if y.dtype in dtypes.FLOATS:
            return y / counts
        return xp.truncate_divide(y, counts) - (xp.fmod(y, counts) < 0)  # Rounded down.


class ScatterElements(Scattering):
    axis: int

    def infer(self, x: Fact, indices: Fact, updates: Fact) -> Fact:
        _require_shape("the updates", updates, indices.shape)
        _require_shape("the indices", indices, (None,) * x.rank)
        axis_of(self.axis, x.rank)
        return Fact(x.dtype, x.shape)

    def array(self, xp: Any, x: Array, indices: Array, updates: Array) -> Array:
        index = positions(xp, indices.shape)
        index[self.axis] = indices
        return self.scatter(xp, x, index, updates)


class Scatter(ScatterElements):
    pass


class ScatterND(Scattering):
    def infer(self, x: Fact, indices: Fact, updates: Fact) -> Fact:
        *outer, depth = indices.shape
        if isinstance(depth, int):
            if depth > x.rank:
                raise ValueError(f"indices of {indices} name more axes than {x} has")
            _require_shape("the updates", updates, (*outer, *x.shape[depth:]))
        return Fact(x.dtype, x.shape)

    def array(self, xp: Any, x: Array, indices: Array, updates: Array) -> Array:
        *outer, depth = indices.shape
        if depth:
            return self.scatter(xp, x, [indices[..., i] for i in range(depth)], updates)
        whole = xp.broadcast_to(xp.asarray(0), outer)
        return self.scatter(xp, x.reshape((1, *x.shape)), [whole], updates).reshape(x.shape)


class TensorScatter(Operator):
    traced = True
    axis: int
    mode: str

    def infer(self, cache: Fact, update: Fact, starts: Any = None) -> Fact:
        axis = axis_of(self.axis, cache.rank)
        _require_shape("the updates", update, (*cache.shape[:axis], None, *cache.shape[axis + 1 :]))
        return Fact(cache.dtype, cache.shape)

    def array(self, xp: Any, cache: Array, update: Array, starts: Array = None) -> Array:
        axis = axis_of(self.axis, cache.ndim)
        *index, at = positions(xp, update.shape[: axis + 1])
        if starts is not None:
            at = at + starts.reshape(along(0, axis + 1))
        size = cache.shape[axis]
        at = xp.remainder(at, size) if self.mode == "circular" else _from_zero(xp, at, size)
        return xp.scattered(cache, [*index, at], update, None)


class MaxUnpool(Operator):
    traced = True
    symbolic_fields = ("output_shape",)
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    output_shape: tuple[Any, ...] = ()

    def unpooled_shape(self, shape: Any) -> tuple[Any, ...]:
        rank = len(self.kernel_shape)
        strides, pads = self.strides or (1,) * rank, self.pads or (0,) * 2 * rank
        rows = zip(shape[2:], self.kernel_shape, strides, pads[:rank], pads[rank:], strict=True)
        sizes = [(n - 1) * stride + taps - a - b for n, taps, stride, a, b in rows]
        return self.output_shape or (*shape[:2], *sizes)

    def infer(self, x: Fact, indices: Fact) -> Fact:
        _require_shape("the indices", indices, x.shape)
        return Fact(x.dtype, self.unpooled_shape(x.shape))

    def array(self, xp: Any, x: Array, indices: Array) -> Array:
        shape = self.unpooled_shape(x.shape)
        zeros = xp.broadcast_to(xp.asarray(0, x.dtype), (dims.product(shape),))
        return xp.scattered(zeros, [_from_zero(xp, indices, zeros.size)], x, None).reshape(shape)
