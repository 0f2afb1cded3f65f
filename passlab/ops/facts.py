"""What is known about a value before the model runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from passlab.core import dims
from passlab.ops.dtypes import DType

Array = Any  # A NumPy, CuPy or traced array.

# Contents are tracked up to this many elements: enough for shapes, axes and short tables.
SMALL = 64


def _overflows(item: Any) -> bool:
    return type(item) is int and not -(2**63) <= item < 2**63


class Fact:
    """A value's element type, shape and contents, each None where it is not known.

    `constant` is the whole array. `symbols` is for a small integer tensor that is computed from
    shapes: an object array of dimensions. `container` is the type of a sequence, map or optional.
    """

    __slots__ = ("constant", "container", "dtype", "shape", "symbols")

    def __init__(
        self,
        dtype: DType | None = None,
        shape: Any = None,
        constant: Array = None,
        symbols: Array = None,
        container: onnx.TypeProto | None = None,
    ) -> None:
        self.dtype: Any = dtype
        self.shape: Any = shape  # A tuple of dimensions, or None if even the rank is unknown.
        self.constant = constant
        self.symbols = symbols
        self.container = container

    @classmethod
    def of(cls, array: Array) -> Fact:
        return cls(array.dtype, array.shape, array)

    @classmethod
    def of_symbols(cls, dtype: DType, symbols: Array) -> Fact:
        # Python's integers grow where the model's would wrap around.
        items = [None if _overflows(item) else item for item in symbols.ravel().tolist()]
        symbols = np.array(items, object).reshape(symbols.shape)
        if all(isinstance(item, int) for item in items):
            return cls.of(symbols.astype(np.int64).astype(dtype))
        known = any(item is not None for item in items)
        return cls(dtype, symbols.shape, symbols=symbols if known else None)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.dtype is not None and dims.is_static(self.shape)

    @property
    def is_small(self) -> bool:
        return dims.is_static(self.shape) and math.prod(self.shape) <= SMALL

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def contents(self) -> Array:
        """The elements of a small tensor as an object array, with None for the unknown ones."""
        if self.symbols is not None:
            return self.symbols
        if self.constant is not None:
            return self.constant.astype(object)
        return np.full(self.shape, None, object)

    def __repr__(self) -> str:
        if self.container is not None:
            return str(self.container.WhichOneof("value")).removesuffix("_type")
        return f"{'?' if self.dtype is None else self.dtype}{dims.text(self.shape)}"
