"""Operators that make a tensor out of attributes and shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.core.dims import MaybeDim
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, scalar
from passlab.ops.facts import Array, Fact

_CONSTANT_TYPES = {"int": np.int64, "float": np.float32}


def constant_array(node: ir.Node) -> Array:
    """The contents of a Constant node, or None if they are sparse, text or a function's."""
    for name, attribute in node.attributes.data.items():
        if attribute.value is None:
            return None
        if name == "value":
            return attribute.value.numpy()
        if dtype := _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")):
            return np.array(attribute.value, dtype)
    return None


def _symbols(items: Any) -> Fact:
    return Fact.of_symbols(dtypes.INT64, np.array(items, object))


class Shape(Operator):
    start: int = 0
    end: int | None = None

    def infer(self, x: Fact) -> Fact:
        return _symbols(x.shape[self.start : self.end])

    def array(self, xp: Any, x: Array) -> Array:
        return np.array(x.shape[self.start : self.end], np.int64)


class Size(Operator):
    def infer(self, x: Fact) -> Fact:
        return _symbols(dims.product(x.shape))

    def array(self, xp: Any, x: Array) -> Array:
        return np.array(x.size, np.int64)


class ConstantOfShape(Operator):
    kind = Kind.ELEMENTWISE
    symbolic_fields = ("input",)
    input: tuple[MaybeDim, ...]
    value: Any = np.zeros(1, np.float32)

    def infer(self) -> Fact:
        if any(dims.less(size, 0) for size in self.input):
            raise ValueError(f"the shape {dims.text(self.input)} is negative")
        return Fact(self.value.dtype, self.input)

    def array(self, xp: Any) -> Array:
        return xp.broadcast_to(xp.asarray(self.value.reshape(())), self.input)


class Range(Operator):
    kind = Kind.ELEMENTWISE
    symbolic_fields = ("start", "limit")
    start: Any
    limit: Any
    delta: Any

    def length(self) -> MaybeDim:
        start, limit, delta = scalar(self.start), scalar(self.limit), scalar(self.delta)
        if start is None or limit is None:
            return None
        if isinstance(delta, int):
            span = limit - start if delta > 0 else start - limit
            return dims.maximum(dims.ceil_divide(span, abs(delta)), 0)
        return max(math.ceil((limit - start) / delta), 0)

    def infer(self) -> Fact:
        return Fact(self.parameter_type, (self.length(),))

    def array(self, xp: Any) -> Array:
        return xp.arange(self.length()) * scalar(self.delta) + scalar(self.start)
