"""What ONNX has and onnx-ir lacks. Sparse tensors become dense, and maps travel as opaque types."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from passlab.core.errors import ModelError

MAX_DENSIFIED_BYTES = 1 << 30

_DISGUISE = "passlab.map"
_GRAPH, _SPARSE = onnx.AttributeProto.GRAPH, onnx.AttributeProto.SPARSE_TENSOR


def adapted(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy if anything in it has to change."""
    if not any(True for _ in _obstacles(proto)):
        return proto
    proto, densifier = copy.deepcopy(proto), _Densifier()
    for item in list(_obstacles(proto)):
        if isinstance(item, onnx.TypeProto):
            name = item.SerializeToString().hex()
            item.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_DISGUISE, name=name))
        elif isinstance(item, onnx.GraphProto):
            item.initializer.extend(map(densifier, item.sparse_initializer))
            item.ClearField("sparse_initializer")
        else:
            item.CopyFrom(onnx.helper.make_attribute("value", densifier(item.sparse_tensor)))
    return proto


def restored(kind: onnx.TypeProto) -> onnx.TypeProto:
    """Gives a type that holds a map its own form back, in place."""
    if kind.opaque_type.domain == _DISGUISE:
        kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))
    return kind


def value_types(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto]:
    return (value.type for value in (*graph.input, *graph.output, *graph.value_info))


def _obstacles(proto: onnx.ModelProto) -> Iterator[Any]:
    """The types that hold maps, and the graphs and attributes that hold sparse tensors."""
    yield from filter(_holds_map, value_types(proto.graph))
    if proto.graph.sparse_initializer:
        yield proto.graph
    for body in (proto.graph, *proto.functions):
        yield from _sparse_holders(body.node)


def _sparse_holders(nodes: Iterable[onnx.NodeProto]) -> Iterator[Any]:
    for node in nodes:
        for attribute in node.attribute:
            kind = attribute.type
            if kind == _SPARSE and node.op_type == "Constant":
                yield attribute
            elif kind == _GRAPH:
                if attribute.g.sparse_initializer:
                    yield attribute.g
                yield from _sparse_holders(attribute.g.node)


def _holds_map(kind: onnx.TypeProto) -> bool:
    while (case := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, str(case)).elem_type
    return case == "map_type"


class _Densifier:
    def __init__(self) -> None:
        self._room = MAX_DENSIFIED_BYTES

    def __call__(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        name, shape = sparse.values.name, tuple(sparse.dims)
        if any(onnx.external_data_helper.uses_external_data(t) for t in _parts(sparse)):
            raise ModelError(f"the sparse tensor {name!r} has external data. Save it in one file")
        values, places = map(onnx.numpy_helper.to_array, _parts(sparse))
        self._room -= (size := math.prod(shape) * values.itemsize)
        if self._room < 0:
            raise ModelError(
                f"the sparse tensor {name!r} would take {size:,} bytes when dense, "
                "and all of them together may take 1 GiB"
            )
        array = np.full(shape, "" if values.dtype.kind == "O" else 0, values.dtype)
        array.flat[np.ravel_multi_index(places.T, shape) if places.ndim == 2 else places] = values
        return onnx.numpy_helper.from_array(array, name)


def _parts(sparse: onnx.SparseTensorProto) -> tuple[onnx.TensorProto, onnx.TensorProto]:
    return sparse.values, sparse.indices
