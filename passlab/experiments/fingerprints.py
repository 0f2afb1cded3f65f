"""A hash of what a graph computes: its nodes, their wiring, its weights and its interface."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core.collector import collector_paused
from passlab.graph.model import ModelLike, load
from passlab.graph.weights import Weight

# Weights never change, and the many graphs of an experiment share them.
_WEIGHTS: weakref.WeakKeyDictionary[Weight, Any] = weakref.WeakKeyDictionary()


@collector_paused()
def graph_hash(model: ModelLike) -> str:
    """SHA-256, blind to metadata and to the names of nodes and of inner tensors."""
    source, digest = load(model), hashlib.sha256()
    interface = [(v.name, str(v.type), str(v.shape)) for v in source.ir.graph.inputs]
    parts = [sorted(source.ir.opset_imports.items()), interface, list(source.outputs)]
    parts += _graph_parts(source.ir.graph, {})
    for key, function in sorted(source.ir.functions.items()):
        defaults = [(name, _attribute(each, {})) for name, each in function.attributes.items()]
        parts += [[key, defaults], *_graph_parts(function.graph, {})]
    for part in parts:
        digest.update(repr(part).encode())
    return digest.hexdigest()


def _graph_parts(graph: ir.Graph, numbers: dict[ir.Value, Any]) -> Iterator[list[Any]]:
    def reference(value: ir.Value | None) -> Any:
        if value is not None and value not in numbers:
            numbers[value] = _tensor(value.const_value)
        return None if value is None else numbers[value]

    for value in graph.inputs:
        numbers[value] = len(numbers)
        yield [_tensor(value.const_value)]
    for node in graph:
        attributes = [(k, _attribute(v, numbers)) for k, v in sorted(node.attributes.items())]
        inputs, outputs = list(map(reference, node.inputs)), [bool(v.name) for v in node.outputs]
        yield [node.domain, node.op_type, node.overload, inputs, attributes, outputs]
        for value in node.outputs:
            numbers[value] = len(numbers)
    yield list(map(reference, graph.outputs))


def _attribute(attribute: ir.Attr, numbers: dict[ir.Value, Any]) -> Any:
    if attribute.is_ref():
        return "reference", attribute.ref_attr_name
    kinds, value = ir.AttributeType, attribute.value
    if value is None:
        return None
    if attribute.type in (kinds.GRAPH, kinds.GRAPHS):
        graphs = [value] if attribute.type == kinds.GRAPH else value
        return [list(_graph_parts(graph, numbers)) for graph in graphs]
    if attribute.type == kinds.TENSOR:
        return _tensor(value)
    # As it would be saved: a float that a pass has set is still a double until then.
    return ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True)


def _tensor(tensor: Any) -> Any:
    if tensor is None:
        return None
    if not isinstance(tensor, Weight):
        return _contents(tensor)
    if tensor not in _WEIGHTS:
        _WEIGHTS[tensor] = _contents(tensor)
    return _WEIGHTS[tensor]


def _contents(tensor: Any) -> Any:
    array = tensor.numpy()
    is_text = tensor.dtype == ir.DataType.STRING
    data: Any = repr(array.tolist()).encode() if is_text else np.ravel(array).view(np.uint8)
    return int(tensor.dtype), array.shape, hashlib.sha256(data).hexdigest()
