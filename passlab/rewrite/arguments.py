"""Sorts a call's arguments into inputs and attributes, as one opset wants them.

ONNX has moved `axes`, `pads` and others from attributes to inputs. A rule may write them either
way, and works in every opset.
"""

from __future__ import annotations

from typing import Any

from passlab.ops.base import signature
from passlab.ops.schema import LATEST_OPSET, Signature
from passlab.rewrite.terms import Call, Rest


class Keyword:
    """An argument that was written as an attribute, and is an input in this opset."""

    def __init__(self, name: str, argument: Any) -> None:
        self.name, self.argument = name, argument


def arrange(call: Call, found: Signature | None) -> tuple[list[Any], dict[str, Any]]:
    inputs, attributes = list(call.inputs), dict(call.attributes)
    if found is None or found.variadic:
        return inputs, attributes
    if len(inputs) > len(found.inputs) and not isinstance(inputs[-1], Rest):
        latest = signature(call.domain, call.op_type, LATEST_OPSET)
        for name in reversed(latest.inputs[len(found.inputs) : len(inputs)] if latest else ()):
            if name not in found.attributes:
                break
            attributes[name] = inputs.pop()
    for position, name in enumerate(found.inputs):
        if name in attributes and name not in found.attributes:
            inputs += [None] * (position + 1 - len(inputs))
            inputs[position] = Keyword(name, attributes.pop(name))
    return inputs, attributes
