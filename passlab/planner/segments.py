"""Cuts a graph where shapes stop being known, so that all before the cut can be planned."""

from __future__ import annotations

import onnx_ir as ir

from passlab.core.errors import InputError
from passlab.graph.shapes import annotate
from passlab.graph.structure import describe, read_values, use_count
from passlab.kernels.steps import Operation
from passlab.ops import Fact
from passlab.ops.base import parameter_positions
from passlab.ops.evaluation import handles, subgraphs
from passlab.planner.plan import Plan, Segment, Target
from passlab.rewrite.rewriter import Rewriter


def _fits_in_memory(fact: Fact) -> bool:
    return fact.is_static and fact.dtype.kind not in "OSU"


def _operation(node: ir.Node, graph: Rewriter) -> Operation:
    operator, facts = graph.operator(node), graph.facts
    if operator is not None:
        operands = tuple(node.inputs[position] for position in operator.operands)
        values = [value for value in (*operands, *node.outputs) if value is not None]
        if handles(operator, [facts[value].dtype for value in values]):
            return Operation(node, operator, operands)
    return Operation(node, None, tuple(node.inputs))


def _awaited_parameters(node: ir.Node, graph: Rewriter) -> list[ir.Value]:
    """Inputs such as a Reshape's target, whose contents are not known yet."""
    positions = parameter_positions(node, graph.facts.version(node))
    given = (value for i, value in enumerate(node.inputs) if value is not None and i in positions)
    return [value for value in given if graph.constant(value) is None]


def first_plan(graph: Rewriter, target: Target) -> Plan:
    """Sorts the nodes into those that can be planned, those that run eagerly, and the rest."""
    graph.refresh_facts()
    facts = graph.facts
    planned: list[Operation] = []
    eager: list[ir.Node] = []
    later: list[ir.Node] = []
    unready: set[ir.Value] = set()
    by_value: set[ir.Value] = set()
    for node in graph.ir.graph:
        results = [value for value in node.outputs if value.name]
        if all(facts[value].constant is not None for value in results):
            continue
        reads = [value for value in read_values(node) if facts[value].constant is None]
        if awaited := _awaited_parameters(node, graph):
            by_value.update(awaited)
        if awaited or not unready.isdisjoint(reads):
            later.append(node)
        elif node in facts.errors and graph.operator(node) is not None:
            raise InputError(f"{describe(node)} cannot run on these inputs: {facts.errors[node]}.")
        elif not any(True for _ in subgraphs(node)) and all(
            _fits_in_memory(facts[value]) for value in (*read_values(node), *results)
        ):
            planned.append(_operation(node, graph))
            continue
        else:
            eager.append(node)
        unready.update(results)

    outputs = list(graph.ir.graph.outputs)
    wanted = dict.fromkeys([*outputs, *(v for node in eager + later for v in read_values(node))])
    known = {value: array for value in wanted if (array := graph.constant(value)) is not None}
    return Plan(
        target,
        planned,
        results=[v for v in wanted if v not in unready and v not in known and v.producer()],
        constants={str(value.name): array for value, array in known.items()},
        eager=eager,
        rest=_rest(graph, later, by_value) if later else None,
        opsets=graph.ir.opset_imports,
    )


def _rest(graph: Rewriter, nodes: list[ir.Node], by_value: set[ir.Value]) -> Segment:
    made = dict.fromkeys(value for node in nodes for value in node.outputs if use_count(value))
    read = dict.fromkeys(v for node in nodes for v in read_values(node) if v not in made)
    stored = [value for value in read if value.is_initializer() and not value.is_graph_input()]
    inputs = [value for value in read if value not in set(stored)]
    outputs = [value for value in made if value.is_graph_output()]
    opsets = graph.ir.opset_imports
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=stored, opset_imports=opsets)
    rest = view.clone()
    for original, copy in zip(inputs, rest.inputs, strict=True):
        annotate(copy, graph.facts[original])
    names = frozenset(str(value.name) for value in by_value if value in read)
    return Segment(ir.Model(rest, ir_version=graph.ir.ir_version), names)
