"""Tensors whose read-only arrays are shared by every copy of a model."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.graph.structure import all_graphs
from passlab.ops import dtypes
from passlab.ops.facts import Array

_STRIP = 16
_TENSOR_KINDS = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)

# While a model is being saved, this returns the bytes that stand in for a weight.
stand_in: contextvars.ContextVar[Callable[[Weight], bytes | None] | None] = contextvars.ContextVar(
    "stand_in", default=None
)


class Weight(ir.Tensor[Any]):
    """A tensor that can be left out when its model is serialized, and streamed afterwards."""

    def __init__(self, array: Array, like: Any = None) -> None:
        array = np.asarray(array).view()
        array.flags.writeable = False
        super().__init__(array, dtypes.to_onnx(array.dtype))
        if like is not None:
            self.name, self.doc_string = like.name, like.doc_string
            self.metadata_props.update(like.metadata_props)

    def tobytes(self) -> bytes:
        substitute = stand_in.get()
        return (substitute and substitute(self)) or super().tobytes()


def flattened(array: Array) -> Array:
    """The elements in order. A transposed matrix is copied in strips that stay in the cache."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return array.ravel()
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP):
        copy[:, start : start + _STRIP] = array[:, start : start + _STRIP]
    return copy.ravel()


def tensor_of(array: Array) -> Any:
    if array.dtype.kind not in "OSU":
        return Weight(array)
    strings = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    return ir.StringTensor(strings, shape=ir.Shape(array.shape))


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from all_graphs(model.graph)
    for function in model.functions.values():
        yield from all_graphs(function.graph)


def convert_tensors(model: ir.Model, convert: Callable[[Any], Any]) -> None:
    """Replaces each initializer and tensor attribute by `convert` of it."""
    for graph in _graphs(model):
        for value in graph.initializers.values():
            value.const_value = convert(value.const_value)
        for node in graph:
            attributes = node.attributes.data
            for name, old in attributes.items():
                if (kind := old.type) in _TENSOR_KINDS and old.value is not None:
                    is_list = kind == ir.AttributeType.TENSORS
                    new = list(map(convert, old.value)) if is_list else convert(old.value)
                    attributes[name] = ir.Attr(name, kind, new, doc_string=old.doc_string)
