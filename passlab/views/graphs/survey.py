"""What a reader needs to know about each node of a graph, and the box that says it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph import provenance
from passlab.graph.editor import Editor
from passlab.graph.model import Model
from passlab.graph.shapes import Facts
from passlab.graph.structure import all_nodes, is_op
from passlab.ops import Fact, Kind, lookup
from passlab.ops.evaluation import RANDOM, subgraphs
from passlab.rewrite.matching import COMMUTATIVE
from passlab.views.graphs.diagram import Box
from passlab.views.markup import as_key, shortened

TIMES = "\N{MULTIPLICATION SIGN}"
_STYLES = {
    Kind.PRODUCT: "product",
    Kind.ROWS: "rows",
    Kind.WINDOW: "rows",
    Kind.ELEMENTWISE: "elementwise",
}
# The attributes that tell most about a node, in the order in which one is picked for its box.
_TELLING = ("perm", "to", "kernel_shape", "equation", "axes", "axis", "mode", "approximate")
_MAKE_TENSORS = ("ConstantOfShape", "Expand", "Range", "Tile")


class Survey:
    """`constants` are nodes that depend on no input, and `arithmetic` are those that compute
    shapes. Pictures leave both out unless asked."""

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        inputs: Iterable[ir.Value],
        outputs: Iterable[ir.Value],
        facts: Mapping[ir.Value, Fact],
    ) -> None:
        self.nodes, self.inputs, self.outputs, self.facts = nodes, [*inputs], [*outputs], facts
        self.by_name = {str(node.name): node for node in nodes}
        self.owners = {inner: node for node in nodes for inner in subgraphs(node)}
        self.constants: set[ir.Node] = set()
        self.arithmetic: set[ir.Node] = set()
        results = set(self.outputs)
        for node in nodes:
            if not any(value in results or value.is_graph_output() for value in node.outputs):
                self._classify(node)

    @classmethod
    def of(cls, model: Model) -> Survey:
        whole, nodes = model.ir, all_nodes(model.ir.graph)
        if len({node.name for node in nodes} - {None, ""}) < len(nodes):
            editor = Editor(whole.clone())  # It gives nodes the names that passes know them by.
            whole, nodes = editor.ir, editor.nodes
        inputs = (value for value in whole.graph.inputs if value.const_value is None)
        return cls(nodes, inputs, whole.graph.outputs, Facts(whole))

    def _classify(self, node: ir.Node) -> None:
        if node.op_type in RANDOM or subgraphs(node):
            return
        varying = [value for value in node.inputs if value and not self.is_constant(value)]
        if not varying:
            self.constants.add(node)
        elif is_op(node, "Shape", "Size") or (
            all(value.producer() in self.arithmetic for value in varying)
            and all(self._could_be_shape(value, node) for value in node.outputs)
        ):
            self.arithmetic.add(node)

    def _could_be_shape(self, value: ir.Value, node: ir.Node) -> bool:
        fact = self.fact(value)
        if fact.shape is not None and (fact.rank > 1 or dims.is_static(fact.shape)):
            return fact.is_small
        return node.op_type not in _MAKE_TENSORS

    def fact(self, value: ir.Value) -> Fact:
        try:
            return self.facts[value]
        except KeyError:
            return Fact()

    def is_constant(self, value: ir.Value) -> bool:
        return value.const_value is not None or value.producer() in self.constants

    def is_plumbing(self, node: ir.Node) -> bool:
        return node in self.constants or node in self.arithmetic

    def sources(self, node: ir.Node) -> list[ir.Value]:
        """A node's inputs, and the results of its subgraphs."""
        results = (value for inner in subgraphs(node) for value in inner.outputs)
        return [*(value for value in node.inputs if value is not None), *results]

    def weights(self, node: ir.Node) -> list[ir.Value]:
        """The stored tensors that a node reads, directly or through nodes that are left out."""
        found, pending, seen = [], [node], {node}
        while pending:
            for value in filter(None, pending.pop().inputs):
                producer = value.producer()
                if value.const_value is not None or is_op(producer, "Constant"):
                    found.append(value)
                elif producer is not None and producer in self.constants and producer not in seen:
                    seen.add(producer)
                    pending.append(producer)
        return [value for value in found if self.fact(value).is_static]

    def path(self, node: ir.Node) -> tuple[str, ...]:
        """The modules around a node. One with subgraphs is a module that holds them."""
        owner = self.owners.get(node.graph) if node.graph is not None else None
        if owner is None:
            outer = provenance.module_path(node)
        else:
            names = (k for k, each in owner.attributes.items() if each.value is node.graph)
            outer = (*self.path(owner), next(names, "body"))
        return (*outer, str(node.name).rpartition("/")[2]) if subgraphs(node) else outer

    def box(self, node: ir.Node, caption: str = "") -> Box:
        types = ", ".join(type_text(self.fact(value)) for value in node.outputs[:2])
        return Box(
            node_key(node),
            node.op_type,
            self.note(node),
            " · ".join(filter(None, (shortened(caption, 18), types))),
            "faint" if self.is_plumbing(node) else style_of(node.domain, node.op_type),
            str(node.name),
        )

    def note(self, node: ir.Node) -> str:
        """A node's constant operands, or else its most telling attribute."""
        values = node.outputs if is_op(node, "Constant") else filter(None, node.inputs)
        texts = [constant_text(self.fact(v)) if self.is_constant(v) else None for v in values]
        if any(texts):
            return operands_text(node.op_type, texts)
        name = next((name for name in _TELLING if name in node.attributes), None)
        return f"{name}={attribute_text(node.attributes[name])}" if name else ""


def node_key(node: ir.Node) -> str:
    return f"n:{as_key(node.name)}"


def tensor_key(value: ir.Value) -> str:
    return f"t:{as_key(value.name)}"


def style_of(domain: str, op_type: str) -> str:
    described = lookup(domain, op_type)
    return _STYLES.get(described.kind, "") if described else ""


def operands_text(op_type: str, texts: Sequence[str | None]) -> str:
    """The constant operands. A dot stands for each other operand if the order is not the usual."""
    known = [text for text in texts if text is not None]
    usual = op_type in COMMUTATIVE or list(texts[len(texts) - len(known) :]) == known
    return ", ".join(known if usual else (text or "·" for text in texts))


def type_text(fact: Fact) -> str:
    """Such as "f32[batch, 768]", or nothing if nothing is known."""
    if fact.dtype is None:
        return repr(fact) if fact.container is not None else ""
    kind = re.sub(r"(float|int)(?=\d)", lambda word: word[0][0], str(fact.dtype))
    if fact.shape is None:
        return kind
    sizes = (
        shortened(s, 10) if isinstance(s, int) or dims.is_named(s) else "?" for s in fact.shape
    )
    return f"{kind}[{', '.join(sizes)}]"


def constant_text(fact: Fact) -> str:
    """The contents of a short constant, and the shape of any other."""
    array = fact.constant
    if array is not None and array.ndim <= 1 and array.size <= (5 if _is_whole(array) else 1):
        return value_text(array.tolist())
    if array is not None and array.size == 1:
        return value_text(array.item())
    return f"⟨{TIMES.join(map(str, fact.shape))}⟩" if fact.shape else "constant"


def _is_whole(array: Any) -> bool:
    return bool(array.dtype.kind in "iub")


def value_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return value_text(value.tolist()) if value.size <= 8 else type_text(Fact.of(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_text, value[:64]))}{', …' * (len(value) > 64)}]"
    if isinstance(value, int) and abs(value) >= 2**62:  # How Slice says "to the end".
        return "∞" if value > 0 else "-∞"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def attribute_text(attribute: ir.Attr) -> str:
    value = attribute.value
    if attribute.type == ir.AttributeType.GRAPH:
        return f"a graph of {len(value)} nodes"
    if attribute.type == ir.AttributeType.TENSOR and value is not None:
        return value_text(value.numpy())
    if attribute.name == "to" and value in list(ir.DataType):
        return ir.DataType(value).name.lower()
    return value_text(value)
