"""Rebuilding a region in another layout, so that its Transposes cancel or shrink."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.passes.batching import Batch, batch, is_in_graph
from passlab.passes.settings import attributes
from passlab.passes.transpose_handlers import Perm, inverse
from passlab.passes.transpose_regions import (
    Region,
    composed,
    is_identity,
    perm_of,
    transposed,
)
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Call, op


def _in_order(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    inside = set(nodes)
    waiting = Counter(reader for node in nodes for reader in node.successors() if reader in inside)
    order = [node for node in nodes if not waiting[node]]
    for node in order:
        for reader in filter(inside.__contains__, node.successors()):
            waiting[reader] -= 1
            if not waiting[reader]:
                order.append(reader)
    return order


class _Relayout:
    """Rebuilds the chosen nodes of a region in the new layout, with Transposes at its border."""

    def __init__(self, edits: Batch, region: Region, nodes: list[ir.Node]) -> None:
        self._edits, self._graph, self._region = edits, edits.graph, region
        self._new_forms: dict[tuple[ir.Value, Perm], ir.Value] = {}
        self._bridges: list[ir.Value] = []
        readers = Counter(value for node in nodes for value in node.inputs if value is not None)
        self._stored = {value for value, n in readers.items() if region.can_store(value, n)}
        for node in _in_order(nodes):
            self._rebuild(node)
        for value in self._bridges:
            self._merge_readers(value)
        self._graph.prune(self._new_forms.values())

    def _new_form(self, value: ir.Value, perm: Perm, reader: ir.Node) -> ir.Value:
        if not is_in_graph(self._new_forms.get((value, perm))):
            new = self._edits.derive(self._reordered(value, perm), value, reader.graph)
            self._new_forms[value, perm] = new
            if new is not value and self._region.perms.get(value) == perm:
                self._share(value, perm, new)
        return self._new_forms[value, perm]

    def _reordered(self, value: ir.Value, perm: Perm) -> Any:
        region, x, order = self._region, self._graph.tensor(value), inverse(perm)
        if region.fits_as_it_is(value, perm):
            return x
        if region.perms.get(value) == perm:
            source, producer = region.source_perm(value), value.producer()
            if source is not None and producer is not None:
                return transposed(producer.inputs[0], composed(source, order))
            return transposed(x, order)
        if value in self._stored:
            array = x.constant.reshape(region.shape(value, len(perm)))
            return np.ascontiguousarray(array.transpose(order))
        missing = list(range(len(perm) - x.rank))
        return op.Transpose(op.Unsqueeze(x, axes=missing) if missing else x, perm=order)

    def _share(self, value: ir.Value, perm: Perm, new: ir.Value) -> None:
        """Drops the Transposes of `value` that give its new form a second time."""
        for reader in value.consumers():
            if reader is not new.producer() and self._region.reader_perm(reader) == inverse(perm):
                self._edits.replace(reader, [new])

    def _rebuild(self, node: ir.Node) -> None:
        layout, perm, result_perm, settings = self._region.moves[node]
        inputs = list(node.inputs)
        for position in layout.operands:
            value = inputs[position]
            assert value is not None
            inputs[position] = self._new_form(value, perm, node)
        call = Call(node.domain, node.op_type, tuple(inputs), attributes(node) | settings)
        bridged = [not is_identity(self._region.perms.get(old, ())) for old in node.outputs]
        pairs = zip(call.outputs(len(bridged)), bridged, strict=True)
        terms = [op.Transpose(new, perm=result_perm) if moves else new for new, moves in pairs]
        news = self._edits.replace(node, [layout.finish(call, perm)] if layout.finish else terms)
        for new, is_bridge in zip(news, bridged, strict=True):
            bridge = new.producer()
            if is_bridge and bridge is not None and bridge.graph is not None:
                assert bridge.inputs[0] is not None
                self._new_forms[new, result_perm] = bridge.inputs[0]
                self._bridges.append(new)

    def _merge_readers(self, value: ir.Value) -> None:
        bridge = value.producer()
        first = perm_of(bridge, self._graph) if bridge and bridge.graph is not None else None
        for reader in value.consumers():
            if bridge and first and (then := self._region.reader_perm(reader)):
                merged = transposed(bridge.inputs[0], composed(first, then))
                self._edits.replace(reader, [merged])


@graph_pass(uses_editor_only=True)
def push_transposes(graph: Rewriter) -> None:
    """Moves Transposes through other operators, to where they cancel or move fewer bytes."""
    pending = deque(graph.find("Transpose"))
    settled: set[tuple[ir.Value, Perm]] = set()
    while pending:
        node = pending.popleft()
        scope = node.graph
        perm = perm_of(node, graph) if scope is not None else None
        if scope is None or perm is None or is_identity(perm) or not graph.allows(node):
            continue
        for value, order in ((node.outputs[0], perm), (node.inputs[0], inverse(perm))):
            if value is None or (value, order) in settled or graph.constant(value) is not None:
                continue
            region = Region(graph, scope, value, order)
            if nodes := region.best():
                with batch(graph, node) as edits:
                    _Relayout(edits, region, nodes)
                pending.extendleft(new for new in graph.added if new.op_type == "Transpose")
                break
            settled.update(region.perms.items())
