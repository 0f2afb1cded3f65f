"""What a model must satisfy to be loaded, so that no later step has to ask."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping

import onnx_ir as ir

from passlab.core.errors import ModelError
from passlab.graph.structure import all_nodes, defined_values, describe, sort_and_check
from passlab.ops.evaluation import subgraphs
from passlab.ops.schema import LATEST_OPSET, standard_signature

# protobuf reads 100 levels of messages, and a subgraph takes three.
MAX_NESTING = 30
TOO_DEEP = f"its subgraphs or types nest more than {MAX_NESTING} deep"
# Functions that each call the next twice would otherwise fill any memory.
MAX_INLINED_NODES = 1_000_000


def validate(model: ir.Model) -> None:
    """Raises ModelError, or else leaves the nodes in order of execution."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if (opset := model.opset_imports.get("", 0)) > LATEST_OPSET:
        raise ModelError(
            f"it has opset {opset}, and the installed onnx knows opsets up to {LATEST_OPSET}. "
            "Upgrade onnx"
        )
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        _check_graph(graph, graph.opset_imports, 0)
        sort_and_check(graph)
    if model.functions:
        _check_calls(model)


def _check_graph(graph: ir.Graph, opsets: Mapping[str, int], depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(TOO_DEEP)
    names: list[object] = [value.name for value in defined_values(graph)]
    for node in graph:
        domain, op_type = node.domain, node.op_type
        names += node.name, op_type, domain
        if not isinstance(domain, str) or not isinstance(op_type, str):
            break
        found = standard_signature(domain, op_type, opsets.get(domain, 0))
        if found is not None and (lack := found.lack(node)):
            raise ModelError(f"in opset {opsets[domain]}, the {describe(node)} {lack}")
        if not node.outputs:  # An omitted output is not saved, and spares each pass a special case.
            node.resize_outputs(1)
            node.outputs[0].name = ""
        if node.attributes.data:
            for inner in subgraphs(node):
                _check_graph(inner, opsets, depth + 1)
    if bytes in set(map(type, names)):  # protobuf gives bytes for a string that is not UTF-8.
        name = next(name for name in names if isinstance(name, bytes))
        raise ModelError(f"the name {name!r} is not UTF-8, so the file is damaged")


def _check_calls(model: ir.Model) -> None:
    def operators(graph: ir.Graph) -> list[ir.OperatorIdentifier]:
        return [node.op_identifier() for node in all_nodes(graph)]

    bodies = {key: operators(function.graph) for key, function in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = sum(sizes[each] for each in bodies[key]) if key in bodies else 1
    except graphlib.CycleError as error:
        raise ModelError(f"its function {error.args[1][0][1]!r} calls itself") from None
    total = sum(sizes[key] for key in operators(model.graph) if key in bodies)
    if total > MAX_INLINED_NODES:
        raise ModelError(f"its functions expand to more than {MAX_INLINED_NODES:,} nodes")
