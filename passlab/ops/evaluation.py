"""Running one node on the host: our array code where we have it, onnx.reference for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.core import dims
from passlab.core.errors import DeviceError
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, bind
from passlab.ops.facts import Array, Fact
from passlab.ops.namespace import NUMPY

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.data.values():
        if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value or ()


def handles(operator: Operator | None, types: Sequence[Any]) -> bool:
    """Whether our own array code covers a node whose operands and results have these types."""
    if operator is None or any(dtype is None for dtype in types):
        return False
    if operator.kind in (Kind.RESHAPE, Kind.VIEW) or dtypes.ORDINARY.issuperset(types):
        return True
    return operator.narrow_types and (dtypes.ORDINARY | dtypes.NARROW).issuperset(types)


def wrong_shape(where: str, found: Any, inferred: Any) -> DeviceError:
    return DeviceError(
        f"Cannot run {where}: `array` gives the shape {dims.text(found)}, "
        f"but `infer` gives {dims.text(inferred)}."
    )


def evaluate(
    node: ir.Node, opsets: Mapping[str, int], values: Mapping[ir.Value, Any]
) -> list[Array]:
    """The node's results. `values` holds its inputs, and whatever its subgraphs capture."""
    inputs = [None if value is None else values[value] for value in node.inputs]
    if all(x is None or isinstance(x, np.ndarray) for x in inputs) and any(
        x is not None for x in inputs
    ):
        facts = [None if x is None else Fact.of(x) for x in inputs]
        operator = bind(node, node.version or opsets.get(node.domain, 1), facts)
        if operator is not None:
            operands = [inputs[position] for position in operator.operands]
            found = operator.infer(*(facts[position] for position in operator.operands))
            types = [fact.dtype for fact in ([found] if isinstance(found, Fact) else found)]
            if handles(operator, types + [x.dtype for x in operands if x is not None]):
                with np.errstate(all="ignore"):
                    return operator.apply(NUMPY, operands, types)[: len(node.outputs)]
    return _ask_reference(node, opsets, values)


def _ask_reference(
    node: ir.Node, opsets: Mapping[str, int], values: Mapping[ir.Value, Any]
) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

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
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in found]
