"""Many edits that make sense only together, logged as one rewrite."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from passlab.rewrite.drafting import Draft
from passlab.rewrite.rewriter import Rewriter


class Batch:
    """Edits that are not vetted one by one, each of which may change what earlier ones added."""

    def __init__(self, graph: Rewriter) -> None:
        self.graph = graph
        self.added: list[ir.Node] = []

    def settle(self) -> None:
        """Ends a step. The editor never rewires the nodes that the current step has added."""
        self.added += self.graph.added
        self.graph.added = []

    def replace(self, node: ir.Node, terms: Sequence[Any]) -> list[ir.Value]:
        """Replaces a node's outputs, and returns the values that took their place."""
        draft = Draft(self.graph, self.graph.any_opset)
        news = [draft.value(term) for term in terms]
        self.graph.substitute(list(zip(node.outputs, news, strict=True)), draft, node)
        self.settle()
        return news

    def derive(self, term: Any, source: ir.Value, scope: ir.Graph | None) -> ir.Value:
        """Adds a term over `source`, in front of all its readers in `scope`."""
        assert scope is not None
        draft, producer = Draft(self.graph, self.graph.any_opset), source.producer()
        value, is_local = draft.value(term), producer is not None and producer.graph is scope
        anchor: Any = producer if is_local else scope[0]
        for node in draft.nodes:
            self.graph.insert(node, anchor)
        if is_local:
            anchor.append(draft.nodes)
        self.settle()
        return value


def is_in_graph(value: ir.Value | None) -> bool:
    """A value made for one reader goes again if that reader turns out to be dead."""
    return value is not None and value.graph is not None


@contextlib.contextmanager
def batch(graph: Rewriter, root: ir.Node | None = None) -> Iterator[Batch]:
    edits = Batch(graph)
    with graph.rewrite(root):
        yield edits
        graph.added = edits.added + graph.added
