"""The facts about a node's results, given those about its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Operator, bind, signature
from passlab.ops.creation import constant_array
from passlab.ops.elementwise import SYMBOLIC
from passlab.ops.evaluation import is_quick
from passlab.ops.facts import Fact
from passlab.ops.namespace import NUMPY
from passlab.ops.schema import Signature


class ShapeError(Exception):
    """A node's inputs do not fit together."""


def infer(node: ir.Node, version: int, inputs: Sequence[Fact | None]) -> list[Fact]:
    """Returns a Fact for each output. A size that is not known is None."""
    if node.op_type == "Constant" and not node.domain:
        array = constant_array(node)
        if array is not None:
            return [Fact.of(array)]
    try:
        operator = bind(node, version, inputs)
        if operator is not None:
            operands = [inputs[position] for position in operator.operands]
            if not operator.needs_ranks or all(x is None or x.shape is not None for x in operands):
                found = operator.infer(*operands)
                results = [found] if isinstance(found, Fact) else found[: operator.outputs]
                return _with_contents(node, operator, inputs, operands, results)
    except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError) as error:
        raise ShapeError(str(error)) from error
    return _ask_onnx(node, signature(node.domain, node.op_type, version), inputs)


def _with_contents(
    node: ir.Node,
    operator: Operator,
    inputs: Sequence[Fact | None],
    operands: list[Any],
    results: list[Fact],
) -> list[Fact]:
    """Adds the contents of small results, where those of the inputs are known."""
    first = results[0]
    if operator.is_random:
        return results
    if first.constant is not None or first.symbols is not None or not first.is_small:
        return results
    given = [fact for fact in inputs if fact is not None]
    if all(fact.constant is not None for fact in given):
        types = [result.dtype for result in results]
        ordinary = dtypes.ORDINARY.issuperset([*types, *(fact.dtype for fact in given)])
        if not ordinary or not all(fact.is_small for fact in (*given, *results)):
            return results
        if not is_quick(node, operator):
            return results
        with np.errstate(all="ignore"):
            arrays = operator.apply(NUMPY, [x and x.constant for x in operands], types)
        return [Fact.of(array) for array in arrays]
    if first.dtype not in dtypes.SIZE_TYPES or not operands:
        return results
    if not all(x is not None and x.dtype in dtypes.SIZE_TYPES and x.is_small for x in operands):
        return results
    parameters = (fact for i, fact in enumerate(inputs) if i not in operator.operands)
    if any(fact is not None and fact.constant is None for fact in parameters):
        return results
    symbols = _symbolic_results(operator, operands, first)
    if symbols is None:
        return results
    listed = symbols if isinstance(symbols, list) else [symbols]
    return [Fact.of_symbols(first.dtype, np.asarray(each, object)) for each in listed]


def _symbolic_results(operator: Operator, operands: list[Fact], result: Fact) -> Any:
    contents = [x.contents() for x in operands]
    name = operator.name
    if name == "Gather":
        indices = operands[1].constant
        return None if indices is None else _boxed(operator.array(NUMPY, contents[0], indices))
    if operator.moves_symbols:
        return operator.array(NUMPY, *contents)
    if name in ("Cast", "CastLike"):
        return contents[0] if dtypes.BOOL not in (result.dtype, operands[0].dtype) else None
    if name == "ReduceProd" and dims.product(result.shape) == 1:
        return np.full(result.shape, dims.product(contents[0].flat), object)
    if name in SYMBOLIC:
        return _boxed(np.frompyfunc(SYMBOLIC[name], len(contents), 1)(*contents))
    return None


def _boxed(item: Any) -> Any:
    return np.asarray(item, object)


def fact_of_type(proto: onnx.TypeProto, sizes: dict[str, dims.Dim]) -> Fact:
    """Reads a type. Dimensions with a name that is not in `sizes` are unknown."""
    if not proto.HasField("tensor_type"):
        return Fact(container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
        for dim in tensor.shape.dim
    )
    dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
    return Fact(dtype, shape if tensor.HasField("shape") else None)


def _ask_onnx(node: ir.Node, found: Signature | None, inputs: Sequence[Fact | None]) -> list[Fact]:
    unknown = [Fact() for _ in node.outputs]
    if found is None or found.schema is None or ir.AttributeType.GRAPH in found.attributes.values():
        return unknown
    sizes: dict[str, dims.Dim] = {}
    types, contents = {}, {}
    for position, fact in enumerate(inputs):
        if fact is None:
            continue
        name = f"input{position}"
        if fact.container is not None:
            types[name] = fact.container
            continue
        if fact.dtype is None:
            return unknown
        shape = fact.shape and [n if isinstance(n, int) else repr(n) for n in fact.shape]
        sizes.update((repr(size), size) for size in fact.shape or ())
        types[name] = onnx.helper.make_tensor_type_proto(dtypes.to_onnx(fact.dtype), shape)
        if fact.constant is not None and fact.is_small:
            contents[name] = onnx.numpy_helper.from_array(fact.constant)
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if fact is None else f"input{i}" for i, fact in enumerate(inputs)],
        output=[f"output{i}" for i in range(len(node.outputs))],
        attribute=[ir.serde.serialize_attribute(a) for a in node.attributes.values()],
    )
    try:
        inferred = onnx.shape_inference.infer_node_outputs(found.schema, proto, types, contents)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise ShapeError(str(error)) from error
    return [fact_of_type(inferred.get(name, onnx.TypeProto()), sizes) for name in proto.output]
