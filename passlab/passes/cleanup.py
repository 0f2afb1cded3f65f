"""Removing what is unused or computed twice."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from passlab.graph.shapes import annotate, contradicts
from passlab.graph.structure import all_graphs, is_op, use_count
from passlab.ops import lookup
from passlab.ops.evaluation import RANDOM, subgraphs
from passlab.rewrite import direct_edits
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter


@graph_pass(uses_editor_only=True)
def remove_dead_code(graph: Rewriter) -> None:
    """Removes nodes and initializers that no output depends on."""
    for node in reversed(graph.nodes):
        if node.graph is not None and not any(map(use_count, node.outputs)):
            graph.remove(node)
    stored = (value for each in all_graphs(graph.ir.graph) for value in each.initializers.values())
    if unread := [v for v in stored if not use_count(v) and not v.is_graph_input()]:
        with graph.rewrite():
            graph.prune(unread)


@graph_pass(uses_editor_only=True)
def remove_dead_outputs(graph: Rewriter) -> None:
    """Drops optional results that nothing reads, such as the indices of a MaxPool."""
    for node in graph.find("MaxPool", "LayerNormalization", "Unique", "LSTM", "GRU", "RNN"):
        read = [index for index, value in enumerate(node.outputs) if use_count(value)]
        if read and read[-1] + 1 < len(node.outputs) and graph.allows(node):
            with graph.rewrite(node):
                node.resize_outputs(read[-1] + 1)
                graph.rewired.append(node)


@graph_pass(uses_editor_only=True)
def inline_branches(graph: Rewriter) -> None:
    """Replaces an If whose condition is a constant by the branch that it takes."""
    for node in reversed(list(graph.find("If"))):  # Outer ones first: they discard inner ones.
        condition = node.graph is not None and graph.constant(node.inputs[0])
        if isinstance(condition, np.ndarray) and condition.size == 1 and graph.allows(node):
            branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
            with graph.rewrite(node):
                results = graph.hoist(branch, node)
                for old, new in zip(node.outputs, results, strict=True):
                    if use_count(old):
                        graph.replace_value(old, new)
                graph.prune([*results, *node.outputs])


@graph_pass(uses_editor_only=True)
def correct_annotations(graph: Rewriter) -> None:
    """Rewrites the shapes noted on inner values where they contradict the inferred ones."""
    stale = [
        value
        for node in graph.nodes
        for value in node.outputs
        if value.shape is not None
        and not (value.is_graph_output() and node.graph is graph.ir.graph)
        and contradicts(value, graph.facts[value])
    ]
    if stale:
        with graph.rewrite():
            for value in stale:
                annotate(value, graph.facts[value])


@graph_pass(uses_editor_only=True)
def inline_functions(graph: Rewriter) -> None:
    """Replaces each call of one of the model's own functions by that function's body."""
    if graph.ir.functions:
        from onnx_ir.passes.common import InlinePass

        with direct_edits.watching(graph):
            InlinePass()(graph.ir)


def is_pure(node: ir.Node, graph: Rewriter) -> bool:
    """Whether the same inputs are known to always give the same results."""
    if node.domain:
        return lookup(node.domain, node.op_type) is not None
    if is_op(node, "Dropout"):
        return graph.operator(node) is not None
    return node.op_type not in RANDOM and not subgraphs(node)


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        array = attribute.value.numpy()
        small = array.size <= 64 and array.dtype.kind != "O"
        return (array.dtype, array.shape, array.tobytes()) if small else id(attribute)
    return repr(attribute.value)  # Unlike ==, this tells 0.0 from -0.0.


def _settings_key(node: ir.Node) -> Hashable:
    settings = sorted((name, _attribute_key(each)) for name, each in node.attributes.data.items())
    return node.op_identifier(), *settings, *(bool(value.name) for value in node.outputs)


@graph_pass(uses_editor_only=True)
def merge_duplicate_nodes(graph: Rewriter) -> None:
    """Common subexpressions: keeps the first of nodes that compute the same from the same."""
    readers: dict[Hashable, dict[Hashable, ir.Node]] = {}
    for node in graph.find():
        # Attributes can be large, so they are keyed only once two nodes read the same inputs.
        alike = readers.setdefault((node.graph, node.op_type, node.inputs), {})
        if not alike:
            alike[None] = node
            continue
        if (unkeyed := alike.pop(None, None)) is not None:
            alike[_settings_key(unkeyed)] = unkeyed
        original = alike.setdefault(key := _settings_key(node), node)
        if original.graph is None:
            alike[key] = node
        elif original is not node and not is_op(node, "Identity") and is_pure(node, graph):
            graph.replace(node, [value if value.name else None for value in original.outputs])
