"""Reading and changing a node's settings, whether its opset has them as attributes or as inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.ops.base import signature
from passlab.ops.schema import attribute_value
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Tensor, require


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute_value(attribute) for name, attribute in node.attributes.data.items()}


def setting(node: ir.Node, name: str, graph: Rewriter) -> Any:
    """An attribute, its default, or the contents of the input of that name, which must be fixed.

    Returns None for what is absent, and a list for a vector.
    """
    if name in node.attributes.data:
        value = attribute_value(node.attributes.data[name])
        return list(value) if isinstance(value, tuple) else value
    found = signature(node.domain, node.op_type, graph.facts.version(node))
    if found is None or name not in found.inputs:
        return found and found.defaults.get(name)
    given = input_at(node, found.inputs.index(name))
    if given is None:
        return None
    contents = graph.constant(given)
    require(contents is not None, f"{name} is not a constant")
    return contents.tolist()


class Site:
    """A node in its graph. `site["axes"]` is a setting."""

    def __init__(self, node: ir.Node, graph: Rewriter) -> None:
        self.node, self.graph = node, graph

    def input(self, position: int = 0) -> Any:
        """A Tensor, or None if the input is absent."""
        value = input_at(self.node, position)
        return None if value is None else self.graph.tensor(value)

    def output(self, position: int = 0) -> Tensor:
        return self.graph.tensor(self.node.outputs[position])

    def __getitem__(self, name: str) -> Any:
        return setting(self.node, name, self.graph)


class EditableSite(Site):
    """A node whose settings are changed in place."""

    def __init__(self, node: ir.Node, graph: Rewriter) -> None:
        super().__init__(node, graph)
        self._inputs, self._attributes = node.inputs, dict(node.attributes)
        self._constants: list[ir.Value | None] = []

    def restore(self) -> None:
        """Undoes the edits."""
        self.node.resize_inputs(len(self._inputs))
        for position, value in enumerate(self._inputs):
            self.node.replace_input_with(position, value)
        self.node.attributes.clear()
        self.node.attributes.update(self._attributes)

    def release(self) -> None:
        """Removes what the node no longer reads."""
        if self._constants:
            self.graph.rewired.append(self.node)
            self.graph.prune(filter(None, (*self._inputs, *self._constants)))

    def __setitem__(self, name: str, value: Any) -> None:
        self.node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def drop(self, *names: str) -> None:
        for name in names:
            self.node.attributes.pop(name, None)

    def set_input(self, position: int, array: Any) -> None:
        """Makes an input a constant, or leaves it out."""
        node, graph = self.node, self.graph
        node.resize_inputs(max(len(node.inputs), position + 1))
        value = None if array is None else graph.add_constant(np.asarray(array), node.op_type)
        self._constants.append(value)
        node.replace_input_with(position, value)
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
