"""Running one node by itself: our array code where we have it, onnx.reference for the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.core import dims
from passlab.core.errors import DeviceError
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, bind, parameter_positions
from passlab.ops.containers import CONTAINER_OPERATORS
from passlab.ops.facts import Array, Fact
from passlab.ops.namespace import NUMPY

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)
# In any domain: these include ONNX Runtime's own.
QUANTIZERS = frozenset(
    {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
    | {"FakeQuantize", "Quant"}
)
_GRAPH_KINDS = frozenset({ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS})
_LARGEST_WINDOW = 1 << 16


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if (kind := attribute.type) in _GRAPH_KINDS and attribute.value is not None:
            found += [attribute.value] if kind == ir.AttributeType.GRAPH else attribute.value
    return found


def handles(operator: Operator | None, types: Sequence[Any]) -> bool:
    """Whether our own array code covers a node whose operands and results have these types."""
    if operator is None or any(dtype is None for dtype in types):
        return False
    if operator.kind in (Kind.RESHAPE, Kind.VIEW) or dtypes.ORDINARY.issuperset(types):
        return True
    return operator.narrow_types and (dtypes.ORDINARY | dtypes.NARROW).issuperset(types)


def is_quick(node: ir.Node, operator: Operator | None) -> bool:
    """Whether the work of a node follows from the sizes of its operands and results.

    It does not where attributes ask for a huge window, padding or number of samples.
    """
    if operator is not None and operator.kind in (Kind.RESHAPE, Kind.VIEW, Kind.ELEMENTWISE):
        return True
    kinds = ir.AttributeType.INT, ir.AttributeType.INTS
    given = (each.value for each in node.attributes.data.values() if each.type in kinds)
    return all(np.prod(np.abs(x).clip(1), dtype=float) <= _LARGEST_WINDOW for x in given)


def wrong_shape(where: str, found: Any, inferred: Any) -> DeviceError:
    return DeviceError(
        f"Cannot run {where}: `array` gives the shape {dims.text(found)}, "
        f"but `infer` gives {dims.text(inferred)}."
    )


def evaluate(
    node: ir.Node, opsets: Mapping[str, int], values: Mapping[ir.Value, Any], xp: Any = NUMPY
) -> list[Array]:
    """The node's results. `values` holds its inputs, and whatever its subgraphs capture."""
    inputs = [None if value is None else values[value] for value in node.inputs]
    if not node.domain and node.op_type == "Identity":
        return inputs
    if not node.domain and node.op_type in CONTAINER_OPERATORS:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return [CONTAINER_OPERATORS[node.op_type](xp, *inputs, **attributes)]
    if all(x is None or hasattr(x, "dtype") for x in inputs):
        version = node.version or opsets.get(node.domain, 1)
        if (results := _with_array_code(node, version, inputs, xp)) is not None:
            return results
    return _ask_reference(node, opsets, {value: NUMPY.on_host(x) for value, x in values.items()})


def _with_array_code(
    node: ir.Node, version: int, inputs: Sequence[Array], xp: Any
) -> list[Array] | None:
    parameters = parameter_positions(node, version)
    facts = [
        None if x is None else Fact(x.dtype, x.shape, NUMPY.on_host(x) if i in parameters else None)
        for i, x in enumerate(inputs)
    ]
    operator = bind(node, version, facts)
    if operator is None:
        return None
    operands = [inputs[position] for position in operator.operands]
    found = operator.infer(*(facts[position] for position in operator.operands))
    inferred = ([found] if isinstance(found, Fact) else found)[: len(node.outputs)]
    types = [fact.dtype for fact in inferred]
    if not handles(operator, types + [x.dtype for x in operands if x is not None]):
        return None
    if all(x is None or type(x) is np.ndarray for x in operands):
        xp = NUMPY  # Only parameters were on the device.
    with np.errstate(all="ignore"):
        results = operator.apply(xp, [x if x is None else xp.asarray(x) for x in operands], types)
    for result, fact in zip(results, inferred, strict=True):
        if fact.is_static and result.shape != fact.shape:
            raise wrong_shape(f"{node.op_type} node {node.name!r}", result.shape, fact.shape)
    return results


def _ask_reference(
    node: ir.Node, opsets: Mapping[str, int], values: Mapping[ir.Value, Any]
) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    if not node.domain and {"broadcast", "axis"} <= node.attributes.keys():
        raise DeviceError(f"Cannot run {node.op_type} with an axis to broadcast along.")
    feeds = {str(value.name): x for value, x in values.items()}
    names = [value.name for value in node.outputs if value.name]
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "node",
        [onnx.ValueInfoProto(name=name) for name in feeds],
        [onnx.ValueInfoProto(name=name) for name in names],
    )
    versions = {**opsets, node.domain: node.version} if node.version else dict(opsets)
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(graph, opsets=versions).run(None, feeds)
    named = dict(zip(names, results, strict=True))
    found = [named.get(value.name or "") for value in node.outputs]
    arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in found)
    return [
        x.astype(object) if isinstance(x, np.ndarray) and x.dtype.kind == "U" else x for x in arrays
    ]
