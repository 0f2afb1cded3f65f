"""Turns a replacement term into nodes, which stay outside the graph until they are accepted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core.errors import PasslabError
from passlab.graph.editor import Editor
from passlab.graph.weights import tensor_of
from passlab.ops import dtypes
from passlab.ops.base import signature
from passlab.ops.schema import LATEST_OPSET, Signature, first_opset
from passlab.rewrite.arguments import Keyword, arrange
from passlab.rewrite.comparing import plain
from passlab.rewrite.terms import Call, Declined, Output, Tensor, Term


class Draft:
    """The nodes and constants of one replacement.

    With `any_opset`, a node may be of a newer opset than the model's, and carries its version.
    """

    def __init__(self, editor: Editor, any_opset: bool, reuse: Sequence[ir.Value] = ()) -> None:
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.late: list[ir.Node] = []  # What it reads that comes after the place where it goes.
        self._editor, self._facts, self._any_opset = editor, editor.facts, any_opset
        self._built: dict[Call, ir.Node] = {}
        # Each array is kept beside its value, so that its id is not used again.
        pairs = ((value, self._facts[value].constant) for value in reuse)
        self._known_arrays = {id(pair[1]): pair for pair in pairs}

    def discard(self) -> None:
        for node in self.nodes:
            node.resize_inputs(0)
            self._facts.forget(node)
        self._editor.prune(self.constants)

    def value(self, term: Any, like: Any = None, name: str = "constant") -> ir.Value:
        """The value for a term. Numbers and arrays take the element type `like` where they can."""
        if isinstance(term, Tensor):
            return term.ir
        if isinstance(term, ir.Value):
            return term
        if isinstance(term, Call):
            return self.node(term).outputs[0]
        if isinstance(term, Output):
            return self.node(term.call).outputs[term.index]
        if isinstance(term, Term):
            raise PasslabError(f"{term!r} is a pattern. Build results from the rule's arguments.")
        array = _typed(term, like)
        if id(array) not in self._known_arrays:
            self.constants.append(self._editor.add_constant(array, name))
            self._known_arrays[id(array)] = self.constants[-1], array
        return self._known_arrays[id(array)][0]

    def node(self, call: Call) -> ir.Node:
        if call not in self._built:
            version, found = self._signature(call)
            inputs, attributes = arrange(call, found)
            node = ir.Node(
                call.domain,
                call.op_type,
                self._inputs(call, inputs, found),
                list(self._attributes(call, attributes, found, version)),
                num_outputs=call.output_count,
                version=version if not call.domain and version != self._editor.opset else None,
            )
            self._built[call] = node
            self.nodes.append(node)
            self._facts.infer(node)
        return self._built[call]

    def _signature(self, call: Call) -> tuple[int, Signature | None]:
        version = self._editor.ir.opset_imports.get(call.domain, 1)
        if not call.domain:
            needed = first_opset(call.op_type, version)
            if needed is None:
                raise Declined(f"{call.op_type} is deprecated in opset {version}")
            if needed > version and not self._any_opset:
                raise Declined(f"{call.op_type} needs opset {needed}, and the model has {version}")
            version = needed
        return version, signature(call.domain, call.op_type, version)

    def _inputs(
        self, call: Call, arguments: list[Any], found: Signature | None
    ) -> list[ir.Value | None]:
        terms = [each.argument if isinstance(each, Keyword) else each for each in arguments]
        while terms and terms[-1] is None:
            terms.pop()
        values = [self.value(t) if isinstance(t, Term | ir.Value) else None for t in terms]
        variables = [found and found.type_variable(i) for i in range(len(terms))]
        types = {v: self._facts[x].dtype for v, x in zip(variables, values, strict=True) if x}
        for position, term in enumerate(terms):
            if term is not None and values[position] is None:
                variable = variables[position]
                allowed = found.allowed_types.get(variable or "", ()) if found else ()
                like = next(iter(allowed)) if len(allowed) == 1 else types.get(variable)
                if like is None and call.op_type == "Pow" and np.asarray(term).dtype.kind == "f":
                    like = types.get(variables[0])
                if like is None and variable and variable in types and not _is_numpy(term):
                    raise Declined(f"the element type for the number {term} is not known")
                role = found.inputs[min(position, len(found.inputs) - 1)] if found else "input"
                values[position] = self.value(term, like, f"{call.op_type}_{role}")
        return values

    def _attributes(
        self, call: Call, attributes: dict[str, Any], found: Signature | None, version: int
    ) -> Any:
        for name, value in attributes.items():
            if isinstance(value, Tensor):
                if value.constant is None:
                    raise Declined(f"{name} must be a constant in opset {version}")
                value = value.constant
            if value is None:
                continue
            kind = found.attributes.get(name) if found else None
            if found is not None and kind is None:
                _excuse_missing_attribute(call, name, value, version)
            elif kind == ir.AttributeType.TENSOR or (not kind and isinstance(value, np.ndarray)):
                yield ir.AttrTensor(name, tensor_of(np.asarray(value)))
            elif kind is None:
                yield ir.convenience.convert_attribute(name, plain(value))
            else:
                yield ir.Attr(name, kind, plain(value))


def _excuse_missing_attribute(call: Call, name: str, value: Any, version: int) -> None:
    """An attribute of a later opset may be left out if it is at its default."""
    latest = signature(call.domain, call.op_type, LATEST_OPSET)
    if latest is None or name not in (*latest.attributes, *latest.inputs):
        raise PasslabError(f"{call.op_type} has no attribute {name!r}.")
    if plain(value) != latest.defaults.get(name):
        raise Declined(f"{name} of {call.op_type} needs a newer opset than {version}")


def _is_numpy(term: Any) -> bool:
    return isinstance(term, np.ndarray | np.generic)


def _typed(term: Any, like: Any) -> Any:
    array = np.asarray(term)
    if array.dtype.kind == "O" and not all(isinstance(x, str | bytes) for x in array.flat):
        raise Declined(f"{term!r} is not a constant")
    if like is None:
        return array if _is_numpy(term) or array.dtype != np.float64 else array.astype(np.float32)
    converted = array.astype(like, copy=False)
    if like not in dtypes.FLOATS and converted is not array and (converted != array).any():
        raise Declined(f"{array.tolist()} does not fit into {like}")
    return converted
