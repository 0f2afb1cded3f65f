"""Walking a graph and its subgraphs, and checking that it is well formed."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from passlab.core.errors import ModelError
from passlab.ops.evaluation import subgraphs


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes in order of execution; those of a subgraph come before the node that owns it."""
    nodes = []
    for node in graph:
        if node.attributes.data:
            for inner in subgraphs(node):
                nodes += all_nodes(inner)
        nodes.append(node)
    return nodes


def with_inner(node: ir.Node) -> list[ir.Node]:
    """The nodes of a node's subgraphs, and then the node."""
    return [*(each for graph in subgraphs(node) for each in all_nodes(graph)), node]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        if node.attributes.data:
            for inner in subgraphs(node):
                yield from all_graphs(inner)


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs


def read_values(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    for inner in subgraphs(node):
        local = set(defined_values(inner))
        values += [value for each in inner for value in read_values(each) if value not in local]
    return values


def needed_nodes(graph: ir.Graph, inner: bool = True) -> list[ir.Node]:
    """The nodes that the outputs depend on, in an order that follows from the wiring alone."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    pending: list[ir.Value | ir.Node] = list(reversed(graph.outputs))
    while pending:
        item = pending.pop()
        if isinstance(item, ir.Node):
            for body in subgraphs(item) if inner else ():
                order += needed_nodes(body)
            order.append(item)
        elif (node := item.producer()) is not None and node.graph is graph and node not in seen:
            seen.add(node)
            pending += [node, *reversed(read_values(node))]
    return order


def use_count(value: ir.Value) -> int:
    """How many node inputs and graph outputs read a value."""
    # The public `uses()` copies them all, which is quadratic for a widely shared constant.
    return len(value._uses) + value.is_graph_output()


def nodes_from(node: ir.Node) -> Iterator[ir.Node]:
    """A node and those after it in its graph. onnx-ir can only start at the beginning."""
    assert node.graph is not None
    link = node.graph._nodes._value_ids_to_boxes[id(node)]
    while link.value is not None:
        yield link.value
        link = link.next


def rewire(node: ir.Node, position: int, value: ir.Value) -> None:
    """Changes one input. `Node.replace_input_with` is slow for a node with thousands of them."""
    inputs = node.inputs
    if (old := inputs[position]) is None or getattr(node, "device_configurations", None):
        node.replace_input_with(position, value)
        return
    node._inputs = (*inputs[:position], value, *inputs[position + 1 :])
    old._remove_usage(node, position)
    value._add_usage(node, position)


def unlink(node: ir.Node) -> None:
    """Takes a node out of its graph for good. `Graph.remove` takes time for each graph output."""
    assert node.graph is not None
    for position, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, position)
    node._inputs = ()
    node.graph._nodes.remove(node)
    node.graph = None


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether a node is one of these operators of the standard domain."""
    return node is not None and node.op_type in op_types and not node.domain


def describe(node: ir.Node) -> str:
    domain = f"{node.domain}." if node.domain else ""
    result = next((value.name for value in node.outputs if value.name), None)
    label = repr(node.name) if node.name or not result else f"that gives {result!r}"
    return f"{domain}{node.op_type} node {label}"


def _first_early_read(graph: ir.Graph, ready: set[ir.Value]) -> tuple[str, ir.Value] | None:
    """The first reader of a value that has not been computed yet, and that value."""
    local = {*graph.inputs, *graph.initializers.values()}
    ready |= local
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in ready:
                return f"{describe(node)} reads", value
        if node.attributes.data:
            for inner in subgraphs(node):
                if found := _first_early_read(inner, ready):
                    return found
        local.update(node.outputs)
        ready.update(node.outputs)
    ready -= local
    missing = (value for value in graph.outputs if value not in local)
    return next(((f"graph {graph.name!r} has the output", value) for value in missing), None)


def sort_and_check(graph: ir.Graph) -> None:
    """Puts the nodes in order of execution, or says why there is none."""
    if (found := _first_early_read(graph, set())) is None:
        return
    try:
        graph.sort()
    except ValueError as error:
        raise ModelError(f"it has a cycle: {found[0]} {found[1].name!r} too early") from error
    if found := _first_early_read(graph, set()):
        raise ModelError(f"{found[0]} {found[1].name!r}, which nothing produces")
