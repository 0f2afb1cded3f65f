"""The types and shapes of a graph as plain data, so that a replay need not infer them again."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.shapes import Facts, declared
from passlab.graph.structure import all_nodes
from passlab.ops import Fact, dtypes, lookup
from passlab.ops.base import parameter_positions

# No larger constant has a say in any shape.
_LARGEST_SETTING = 65_536
_FUNCTIONS = {
    "min": dims.minimum,
    "max": dims.maximum,
    "broadcast": dims.broadcast,
    "floordiv": dims.floor_divide,
}


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


def _interface_digest(model: ir.Model) -> str:
    inputs = [(value.name, repr(declared(value))) for value in model.graph.inputs]
    return _digest(inputs, sorted(model.opset_imports.items()))


def _attribute(attribute: ir.Attr, node: ir.Node) -> Any:
    if attribute.type == ir.AttributeType.GRAPH:
        return [value.name for value in attribute.value.outputs]
    if attribute.type == ir.AttributeType.TENSOR:
        return None if node.op_type == "Constant" else repr(attribute.value.numpy())
    return None if node.op_type == "Constant" else attribute.value


def _node_digest(node: ir.Node, facts: Facts, gives_contents: bool) -> str:
    """Covers all that the node's facts follow from. That leaves out the numbers in weights."""
    reads_all = gives_contents or lookup(node.domain, node.op_type) is None
    settings = parameter_positions(node, facts.version(node))
    inputs: list[Any] = []
    for position, value in enumerate(node.inputs):
        inputs.append(value and value.name)
        if value is not None and (array := facts[value].constant) is not None:
            inputs += array.dtype.str, array.shape
            matters = reads_all or position in settings or array.dtype in dtypes.SIZE_TYPES
            if matters and array.size <= _LARGEST_SETTING:
                inputs.append(array.tolist())
        elif value is not None and value.is_graph_input():
            inputs.append(repr(facts[value]))
    attributes = [(name, _attribute(each, node)) for name, each in node.attributes.data.items()]
    return _digest(node.op_identifier(), inputs, attributes, [v.name for v in node.outputs])


def _is_plain(fact: Fact) -> bool:
    has_other_contents = fact.constant is not None and fact.dtype not in dtypes.SIZE_TYPES
    return fact.container is None and not has_other_contents


def describe_facts(model: ir.Model) -> dict[str, Any]:
    """`sizes` lists the symbolic dimensions, each after its parts, and the rest refers to them."""
    facts = Facts(model)
    sizes: list[Any] = []
    numbers: dict[Any, str] = {}

    def size(dim: Any) -> Any:
        if isinstance(dim, dims.Sym) and dim not in numbers:
            if (atom := dim.atom) is not None:
                entry = [str(atom), atom.function, *map(size, atom.args)]
            else:
                terms = dim.terms.items()
                entry = [[n, *(size(dims.Sym({(a,): 1})) for a in atoms)] for atoms, n in terms]
            numbers[dim] = str(len(sizes))
            sizes.append(entry)
        return numbers[dim] if isinstance(dim, dims.Sym) else dim

    def plain(fact: Fact) -> list[Any]:
        known = fact.constant is not None or fact.symbols is not None
        contents = [list(map(size, fact.contents().ravel().tolist()))] if known else []
        return [
            0 if fact.dtype is None else int(dtypes.to_onnx(fact.dtype)),
            fact.shape and list(map(size, fact.shape)),
            *contents,
        ]

    def entry(node: ir.Node) -> list[Any]:
        found = [facts[value] for value in node.outputs]
        is_inferred = node.op_type != "Constant" and node not in facts.errors
        saved = is_inferred and all(map(_is_plain, found))
        outputs = list(map(plain, found)) if saved else []
        return [_node_digest(node, facts, any(len(each) > 2 for each in outputs)), *outputs]

    inputs = [plain(facts[v]) if _is_plain(facts[v]) else None for v in model.graph.inputs]
    nodes = list(map(entry, all_nodes(model.graph)))
    return {"interface": _interface_digest(model), "inputs": inputs, "nodes": nodes, "sizes": sizes}


class SavedFacts(Facts):
    """Reads the facts of each node from `describe_facts`, until one is not the node described.

    `restored` counts the nodes up to there. The others, and new ones, are inferred as usual.
    """

    def __init__(self, model: ir.Model, saved: dict[str, Any]) -> None:
        self.restored = 0
        self._entries: Iterator[list[Any]] = iter(())
        self._sizes: list[dims.Dim] = []
        self._inputs: dict[str, Fact] = {}
        if saved["interface"] == _interface_digest(model):
            self._entries = iter(saved["nodes"])
            for entry in saved["sizes"]:
                self._sizes.append(self._symbol(entry))
            pairs = zip(model.graph.inputs, saved["inputs"], strict=True)
            self._inputs = {str(value.name): self._fact(*each) for value, each in pairs if each}
        super().__init__(model, self._inputs)
        self._entries = iter(())

    def _size(self, item: Any) -> Any:
        return self._sizes[int(item)] if isinstance(item, str) else item

    def _symbol(self, entry: list[Any]) -> dims.Dim:
        if isinstance(entry[0], list):
            total: dims.Dim = sum(math.prod(map(self._size, term)) for term in entry)
            return total
        text, function, *arguments = entry
        if function in _FUNCTIONS:
            size = functools.reduce(_FUNCTIONS[function], map(self._size, arguments))
            return dims.fresh() if size is None else size  # type: ignore[no-any-return]
        is_named = not function and not text.startswith("?")
        return dims.Sym({(dims.Atom(text),): 1}) if is_named else dims.fresh()

    def _fact(self, code: int, shape: Any, contents: Any = None) -> Fact:
        dtype: Any = dtypes.from_onnx(code) if code else None
        shape = shape if shape is None else tuple(map(self._size, shape))
        if contents is None:
            return Fact(dtype, shape)
        return Fact.of_symbols(
            dtype, np.array(list(map(self._size, contents)), object).reshape(shape)
        )

    def infer(self, node: ir.Node) -> bool:
        digest, *outputs = next(self._entries, None) or [""]
        if digest and digest == _node_digest(node, self, any(len(each) > 2 for each in outputs)):
            self.restored += 1
            if outputs:
                self.update(zip(node.outputs, (self._fact(*x) for x in outputs), strict=True))
                return True
        else:
            self._entries = iter(())
        return super().infer(node)
