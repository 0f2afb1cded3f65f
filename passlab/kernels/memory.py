"""Buffers, and strided views of them."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from passlab.core.copying import contiguous
from passlab.ops.dtypes import DType
from passlab.ops.facts import Array
from passlab.ops.namespace import NUMPY

# Every buffer starts at a multiple of this, which is what cuBLASLt likes best.
ALIGNMENT = 256

# The axes of a tensor from the slowest to the fastest in memory.
Order = tuple[int, ...]


class Role(enum.Enum):
    ARENA = "a slot in the plan's one allocation"
    WEIGHT = "constant, and shared by the plans for all shapes"
    SCRATCH = "lives only during its step, at its offset in that step's workspace"
    FAULTS = "a flag for each step, which its kernel sets on an index that is out of range"


@dataclass(eq=False)
class Buffer:
    name: str
    nbytes: int
    role: Role = Role.ARENA
    offset: int = 0  # In the arena.
    source: Array = None  # For a weight: its elements, with the axes in the order of storage.
    dtype: DType | None = None

    @property
    def key(self) -> Hashable:
        """Equal for weights with the same bytes, as long as their sources stay alive."""
        source = self.source
        layout = source.size if source.flags.c_contiguous else (source.shape, source.strides)
        return source.ctypes.data, layout, source.dtype, self.dtype

    def contents(self) -> Array:
        """A weight's bytes. They are copied only if their type or order must change."""
        assert self.dtype is not None
        return np.atleast_1d(contiguous(NUMPY.narrow(self.source, self.dtype)))


def plain_order(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """The order that strides imply. Axes that say nothing about it keep their places."""
    telling = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in telling else axis for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """A tensor in memory. Strides and offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def new(cls, name: str, dtype: DType, shape: tuple[int, ...], order: Order) -> View:
        buffer = Buffer(name, math.prod(shape) * dtype.itemsize)
        return cls(buffer, dtype, shape, dense_strides(shape, order))

    @classmethod
    def of_constant(cls, name: str, array: Array, dtype: DType, order: Order | None = None) -> View:
        """Without an order, the array keeps its own, and what it repeats is stored once."""
        shape = array.shape
        if order is None:
            array = array[(..., *(slice(None if step else 1) for step in array.strides))]
            order = order_of(array.shape, array.strides)
        size = array.size * dtype.itemsize
        buffer = Buffer(name, size, Role.WEIGHT, source=array.transpose(order), dtype=dtype)
        return cls(buffer, dtype, array.shape, dense_strides(array.shape, order)).broadcast(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def place(self) -> Hashable:
        """Equal for views that a kernel reaches through one pointer."""
        return self.buffer, self.offset, self.dtype

    @property
    def is_aligned(self) -> bool:
        """Whether it starts at a multiple of 16 bytes, which cuDNN takes for granted."""
        return self.offset * self.dtype.itemsize % 16 == 0

    @property
    def order(self) -> Order:
        return order_of(self.shape, self.strides)

    @property
    def touched_bytes(self) -> int:
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(sizes) * self.dtype.itemsize

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the elements follow one another in this order, by default the plain one."""
        wanted = dense_strides(self.shape, order or plain_order(len(self.shape)))
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def with_layout(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return dataclasses.replace(
            self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + shift
        )

    def transpose(self, perm: Sequence[int]) -> View:
        return self.with_layout([self.shape[a] for a in perm], [self.strides[a] for a in perm])

    def broadcast(self, shape: Sequence[int]) -> View:
        extra = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[extra:], strict=True)
        return self.with_layout(shape, [0] * extra + [s if n == m else 0 for n, s, m in kept])

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None if no strides can express it."""
        try:
            return self.like(self.stand_in().reshape(shape, copy=False))
        except ValueError:
            return None

    def stand_in(self) -> Array:
        """An array with this layout and no memory, on which NumPy can work out other views.

        Its elements must never be read.
        """
        return np.lib.stride_tricks.as_strided(_NOWHERE, self.shape, self.strides)

    def like(self, derived: Array) -> View:
        """The view that corresponds to a view of `stand_in()`."""
        shift = derived.ctypes.data - _NOWHERE.ctypes.data if derived.size else 0
        return self.with_layout(derived.shape, derived.strides, shift)


_NOWHERE = np.zeros(1, np.uint8)


def array_in(memory: Array, start: int, view: View) -> Array:
    """A view as an array, given the bytes that hold its buffer from `start` on."""
    if not view.size:
        return np.empty(view.shape, view.dtype)
    size = view.dtype.itemsize
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory, start + view.offset * size, strides)
