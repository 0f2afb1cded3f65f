"""Operator signatures, read from ONNX's schemas."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir

from passlab.ops import dtypes

LATEST_OPSET = onnx.defs.onnx_opset_version()

_TENSOR = ir.AttributeType.TENSOR
_Option = onnx.defs.OpSchema.FormalParameterOption


@dataclass(frozen=True)
class Signature:
    """The inputs and attributes that an operator has in one opset."""

    inputs: tuple[str, ...]
    attributes: dict[str, ir.AttributeType]
    defaults: dict[str, Any]
    required: frozenset[str] = frozenset()
    min_inputs: int = 0
    variadic: bool = False
    # For each input, the name of its type variable and the tensor types that this admits.
    type_variables: tuple[str, ...] = ()
    allowed_types: dict[str, frozenset[dtypes.DType]] = field(default_factory=dict)
    # Likewise for each output.
    results: tuple[tuple[str, frozenset[dtypes.DType]], ...] = ()
    deprecated: bool = False
    schema: onnx.defs.OpSchema | None = None

    def lack(self, node: ir.Node) -> str | None:
        """What a node is missing, to follow its name in a message."""
        if len(node.inputs) < self.min_inputs:
            return f"needs {self.min_inputs} inputs, not {len(node.inputs)}"
        if self.required and (missing := self.required - node.attributes.data.keys()):
            return f"lacks the attribute {min(missing)!r}"
        return None

    def result(self, position: int) -> tuple[str, frozenset[dtypes.DType]]:
        return self.results[min(position, len(self.results) - 1)]

    def type_variable(self, position: int) -> str | None:
        known = self.type_variables
        return (known[min(position, len(known) - 1)] or None) if known else None


def attribute_value(attribute: ir.Attr) -> Any:
    """An attribute as a number, string, tuple, array or graph."""
    value = attribute.value
    return value.numpy() if attribute.type == _TENSOR else value


@functools.cache
def _tensor_types() -> dict[str, dtypes.DType]:
    return {f"tensor({code.name.lower()})": code.numpy() for code in ir.DataType if code}


def _admitted(formal: onnx.defs.OpSchema.FormalParameter) -> frozenset[dtypes.DType]:
    types = _tensor_types()
    return frozenset(types[name] for name in formal.types if name in types)


@functools.cache
def standard_signature(domain: str, op_type: str, version: int) -> Signature | None:
    if not onnx.defs.has(op_type, version, domain):
        return None
    schema = onnx.defs.get_schema(op_type, version, domain)
    inputs = schema.inputs
    attributes: dict[str, Any] = schema.attributes
    return Signature(
        inputs=tuple(formal.name for formal in inputs),
        attributes={name: ir.AttributeType[a.type.name] for name, a in attributes.items()},
        defaults={
            name: attribute_value(ir.serde.deserialize_attribute(a.default_value))
            for name, a in attributes.items()
            if a.default_value.type
        },
        required=frozenset(name for name, a in attributes.items() if a.required),
        min_inputs=schema.min_input,
        variadic=any(formal.option == _Option.Variadic for formal in inputs),
        type_variables=tuple(f.type_str if f.is_homogeneous else "" for f in inputs),
        allowed_types={formal.type_str: _admitted(formal) for formal in inputs},
        results=tuple((formal.type_str, _admitted(formal)) for formal in schema.outputs),
        deprecated=schema.deprecated,
        schema=schema,
    )


@functools.cache
def standard_names() -> frozenset[str]:
    return frozenset(s.name for s in onnx.defs.get_all_schemas() if not s.domain)


@functools.cache
def first_opset(op_type: str, start: int) -> int | None:
    """The oldest opset from `start` on that has this operator."""
    for version in range(start, LATEST_OPSET + 1):
        found = standard_signature("", op_type, version)
        if found is not None and not found.deprecated:
            return version
    return None
