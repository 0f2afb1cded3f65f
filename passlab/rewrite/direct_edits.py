"""Notices, logs and validates what a pass did to the IR without going through the editor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from passlab.graph.editor import NodeRecord
from passlab.graph.provenance import MODULE_KEY, Origin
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
    weights = [(value.name, value.const_value) for value in values]
    return interface, dict(model.opset_imports), list(model.functions), weights


def _drop_copies(gone: list[tuple[ir.Node, NodeRecord]], new: list[ir.Node]) -> bool:
    """A pass that returns a copy of the model has not changed the nodes that it only copied."""
    kept = set(new)
    originals = {record: node for node, record in gone if node not in kept}
    twins = {
        node: original
        for node in new
        if (original := originals.get(NodeRecord.of(node)))
        and _settings(original) == _settings(node)
    }
    for node, original in twins.items():
        node.meta.update(original.meta)
    copied = set(twins.values())
    gone[:] = [pair for pair in gone if pair[0] not in copied]
    new[:] = [node for node in new if node not in twins]
    return bool(twins)


def _settings(node: ir.Node) -> list[Any]:
    """The attributes but subgraphs, whose nodes are compared one by one."""
    kinds = ir.AttributeType
    return [
        (
            name,
            each.value.tobytes()
            if each.type == kinds.TENSOR and each.value.dtype != ir.DataType.STRING
            else repr(each.value),
        )
        for name, each in sorted(node.attributes.items())
        if each.type not in (kinds.GRAPH, kinds.GRAPHS)
    ] + [node.domain]


def _pass_on_origins(
    graph: Rewriter, gone: list[tuple[ir.Node, NodeRecord]], new: list[ir.Node]
) -> None:
    """A new node stands for the old one whose result it took over, and all that went with it."""
    makers = {name: (node, record) for node, record in gone for name in record.outputs}
    survivors = {value.name for node in new for value in node.outputs}
    origins: dict[ir.Node, tuple[Origin, list[ir.Node]]] = {}
    for node in reversed(new):
        pending = [makers[value.name] for value in node.outputs if value.name in makers]
        sources: dict[ir.Node, None] = {}
        while pending:
            source, record = pending.pop()
            if source not in sources:
                sources[source] = None
                pending += [makers[n] for n in record.inputs if n in makers and n not in survivors]
        inherited = (origins[reader] for reader in node.successors() if reader in origins)
        own = graph.origin(list(sources)[::-1]), list(sources)
        origin, replaced = origins[node] = own if sources else next(inherited, own)
        if replaced:
            origin.give_to(node)
            if module := replaced[0].metadata_props.get(MODULE_KEY):
                node.metadata_props.setdefault(MODULE_KEY, module)


class Watch:
    """The graph as it stood before a pass, kept up with the edits that were logged since."""

    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self._start()

    def _start(self) -> None:
        graph = self._graph
        self._types = {value: fact.dtype for value, fact in graph.facts.items()}
        self._rewired: list[ir.Node] = []
        self._nodes = {node: (_state(node), NodeRecord.of(node)) for node in graph.nodes}
        self._surroundings = _surroundings(graph.ir)
        self._malformed = {node.name for node in graph.facts.errors}
        self._logged = False

    def note_logged_edit(self) -> None:
        graph, self._logged = self._graph, True
        self._rewired += graph.rewired
        for node in (*graph.added, *graph.rewired):
            self._nodes[node] = _state(node), NodeRecord.of(node)
        for node, _ in graph.removed:
            self._nodes.pop(node, None)

    def catch_up(self) -> None:
        """Logs the direct edits so far, in the middle of a pass."""
        if self.settle():
            self._start()

    def settle(self) -> bool:
        """Returns whether anything has changed."""
        graph = self._graph
        now = {node: _state(node) for node in all_nodes(graph.ir.graph)}
        gone = [(n, record) for n, (state, record) in self._nodes.items() if now.get(n) != state]
        new = [n for n, state in now.items() if n not in self._nodes or self._nodes[n][0] != state]
        is_copy = _drop_copies(gone, new)
        edited = gone or new or (not self._logged and self._surroundings != _surroundings(graph.ir))
        if not edited and not self._logged:
            if is_copy:
                graph.resynchronize()
            return is_copy
        graph.focus = None
        graph.resynchronize()
        if graph.execution.validate:
            self._validate(new)
        if edited:
            _pass_on_origins(graph, gone, new)
            graph.added, graph.removed, graph.rewired = new, gone[::-1], []
            removed = tuple(record for _, record in graph.removed)
            graph.execution.record("", removed, tuple(map(NodeRecord.of, new)), graph)
        return True

    def _validate(self, changed: list[ir.Node]) -> None:
        graph = self._graph
        facts, types = graph.facts, self._types
        retyped = (v for v, fact in facts.items() if types.get(v, fact.dtype) != fact.dtype)
        readers = [*self._rewired, *(node for value in retyped for node in value.consumers())]
        malformed = [node for node in facts.errors if node.name not in self._malformed]
        for node in (*changed, *(n for n in readers if n.graph is not None), *malformed):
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
