"""Notices, logs and validates what a pass did to the IR without going through the editor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from passlab.graph.editor import NodeRecord
from passlab.graph.shapes import declared
from passlab.graph.structure import all_graphs, all_nodes
from passlab.ops import Fact
from passlab.rewrite import vetting
from passlab.rewrite.terms import Declined

if TYPE_CHECKING:
    from passlab.rewrite.rewriter import Rewriter


def _state(node: ir.Node) -> tuple[Any, ...]:
    return node.op_identifier(), node.inputs, node.outputs, tuple(node.attributes.data.values())


def _surroundings(model: ir.Model) -> tuple[Any, ...]:
    """All but the nodes: the interface, the opsets and the weights."""
    interface = [
        (v.name, v.dtype, str(v.shape)) for v in (*model.graph.inputs, *model.graph.outputs)
    ]
    values = (value for graph in all_graphs(model.graph) for value in graph.initializers.values())
    weights = [(value, value.const_value) for value in values]
    return interface, dict(model.opset_imports), list(model.functions), weights


class Watch:
    """The graph as it stood before a pass, kept up with the edits that were logged since."""

    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self._nodes = {node: (_state(node), NodeRecord.of(node)) for node in graph.nodes}
        self._surroundings = _surroundings(graph.ir)
        self._malformed = set(graph.facts.errors)
        self._logged = False

    def note_logged_edit(self) -> None:
        graph, self._logged = self._graph, True
        for node in (*graph.added, *graph.rewired):
            self._nodes[node] = _state(node), NodeRecord.of(node)
        for node, _ in graph.removed:
            self._nodes.pop(node, None)

    def settle(self) -> None:
        graph = self._graph
        now = {node: _state(node) for node in all_nodes(graph.ir.graph)}
        gone = [(n, record) for n, (state, record) in self._nodes.items() if now.get(n) != state]
        new = [n for n, state in now.items() if n not in self._nodes or self._nodes[n][0] != state]
        edited = gone or new or (not self._logged and self._surroundings != _surroundings(graph.ir))
        if not edited and not self._logged:
            return
        graph.focus = None
        graph.resynchronize()
        if graph.execution.validate:
            self._validate(new)
        if edited:
            with graph.rewrite():
                graph.added, graph.removed = new, gone[::-1]

    def _validate(self, changed: list[ir.Node]) -> None:
        graph = self._graph
        for node in (*changed, *(n for n in graph.facts.errors if n not in self._malformed)):
            graph.focus = node
            try:
                vetting.check_node(node, graph.facts)
            except Declined as declined:
                raise vetting.Invalid(str(declined)) from None
        graph.focus = None
        for value in graph.ir.graph.outputs:
            vetting.check_same_type(value.name, Fact(declared(value).dtype), graph.facts[value])


@contextlib.contextmanager
def watching(graph: Rewriter) -> Iterator[None]:
    watch = Watch(graph)
    graph.execution.watches.append(watch)
    try:
        yield
    finally:
        graph.execution.watches.pop()
    watch.settle()
