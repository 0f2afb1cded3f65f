"""Tensors whose read-only arrays are shared by every copy of a model."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.graph.structure import all_graphs
from passlab.ops import dtypes
from passlab.ops.facts import Array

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
        _label(self, like)

    def tobytes(self) -> bytes:
        substitute = stand_in.get()
        return (substitute and substitute(self)) or super().tobytes()


class Strings(ir.StringTensor):
    """Gives `str` objects, as runtimes do. onnx-ir gives bytes, which no input ever equals."""

    def __init__(
        self, items: Iterable[str | bytes], shape: Iterable[int], like: Any = None
    ) -> None:
        encoded = [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in items]
        super().__init__(encoded, shape=ir.Shape(shape))
        _label(self, like)

    def numpy(self) -> Array:
        decoded = [item.decode(errors="surrogateescape") for item in self.string_data()]
        return np.array(decoded, object).reshape(self.shape.numpy())


def _label(tensor: Any, like: Any) -> None:
    if like is not None:
        tensor.name, tensor.doc_string = like.name, like.doc_string
        tensor.metadata_props.update(like.metadata_props)


def tensor_of(array: Array, like: Any = None) -> Any:
    """`like` is a tensor whose name and metadata the new one takes."""
    if array.dtype.kind in "OSU":
        return Strings(array.ravel().tolist(), array.shape, like)
    return Weight(array, like)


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
