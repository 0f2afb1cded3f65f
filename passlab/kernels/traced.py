"""An array that holds no numbers: a function from a position to the code for that element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from passlab.kernels.index import ZERO, Index, address, unflatten
from passlab.kernels.memory import dense_strides, plain_order
from passlab.kernels.steps import Unsupported
from passlab.kernels.writer import Scalar
from passlab.ops import dtypes
from passlab.ops.dtypes import DType

if TYPE_CHECKING:
    from passlab.kernels.tracing import Tracer

Position = Sequence[Index]
Shape = tuple[int, ...]


def _method(function: str, swapped: bool = False) -> Callable[..., Traced]:
    def method(x: Traced, *others: Any) -> Traced:
        return x.xp.apply(function, *((*others, x) if swapped else (x, *others)))

    return method


class Traced:
    def __init__(
        self, xp: Tracer, shape: Sequence[int], dtype: DType, element: Callable[[Position], Scalar]
    ) -> None:
        self.xp, self.shape, self.dtype = xp, tuple(shape), dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.known: Any = None  # The number that every element is, if that is a literal.
        self.place: int | None = None  # Where a phase has written it, if one has.
        self._element = element
        self._elements: dict[tuple[str, ...], Scalar] = {}

    def at(self, position: Position) -> Scalar:
        """The element at a position, which may have more axes, as in broadcasting."""
        own = position[len(position) - self.ndim :]
        own = [ZERO if size == 1 else index for size, index in zip(self.shape, own, strict=True)]
        key = tuple([index.text for index in own])
        if key not in self._elements:
            self._elements[key] = self._element(own)
        return self._elements[key]

    def moved(self, shape: Sequence[int], source: Callable[[Position], Position]) -> Traced:
        result = Traced(self.xp, shape, self.dtype, lambda at: self.at(source(at)))
        result.known = self.known
        return result

    def astype(self, dtype: Any, copy: bool = False) -> Traced:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.known is not None:
            with np.errstate(all="ignore"):
                number = np.array(self.known, self.dtype).astype(dtype)
            return self.xp.broadcast_to(number, self.shape)
        writer = self.xp.writer
        result = Traced(self.xp, self.shape, dtype, lambda at: writer.convert(self.at(at), dtype))
        result.place = self.place if {dtype, self.dtype} <= dtypes.FLOATS else None
        return result

    def reshape(self, shape: Sequence[int]) -> Traced:
        rest = max(-math.prod(shape), 1)
        shape = tuple(self.size // rest if size == -1 else size for size in shape)
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:

            def source(at: Position) -> Position:
                kept = (index for index, size in zip(at, shape, strict=True) if size != 1)
                return [ZERO if size == 1 else next(kept) for size in self.shape]

            return self.moved(shape, source)
        self.xp.writer.count_to(self.size)
        strides = dense_strides(shape, plain_order(len(shape)))
        return self.moved(shape, lambda at: unflatten(address(at, strides), self.shape))

    def transpose(self, perm: Sequence[int]) -> Traced:
        shape = [self.shape[axis] for axis in perm]
        return self.moved(shape, lambda at: [at[perm.index(axis)] for axis in range(self.ndim)])

    def __getitem__(self, key: Any) -> Traced:
        items = list(key) if isinstance(key, tuple) else [key]
        if isinstance(items and items[0], Traced):
            return self.xp.gather(self, items, 0)
        gap = next((i for i, item in enumerate(items) if item is ...), len(items))
        given = [item for item in items if item is not ...]
        items = [*given[:gap], *[slice(None)] * (self.ndim - len(given)), *given[gap:]]
        picks = [range(size)[item] for size, item in zip(self.shape, items, strict=True)]

        def source(at: Position) -> Position:
            free = iter(at)
            return [
                next(free) * pick.step + pick.start if isinstance(pick, range) else ZERO + pick
                for pick in picks
            ]

        return self.moved([len(pick) for pick in picks if isinstance(pick, range)], source)

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __and__, __or__, __xor__ = _method("bitwise_and"), _method("bitwise_or"), _method("bitwise_xor")
    __lshift__, __rshift__ = _method("left_shift"), _method("right_shift")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __rpow__ = _method("power", True)
    __neg__, __abs__, __pow__ = _method("negative"), _method("abs"), _method("power")

    def __invert__(self) -> Traced:
        return self.xp.apply("logical_not" if self.dtype == dtypes.BOOL else "invert", self)

    def __bool__(self) -> bool:
        raise Unsupported("its array code branches on the data")

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise Unsupported(
                f"its array code uses {function.__name__} in a way that is not traced"
            )
        return getattr(self.xp, function.__name__.replace("absolute", "abs"))(*operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return getattr(self.xp, function.__name__)(*arguments, **options)

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise Unsupported("its array code needs the numbers themselves")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported(f"its array code uses .{name}, which is not traced")
