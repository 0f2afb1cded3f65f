"""Cuts a graph where shapes stop being known, so that each part can be planned when they are.

`cut` does it once for all shapes, so a new shape costs the planning of one part and not of all
that follows it. `first_plan` has the last word, and leaves what `cut` could not foresee as a rest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from passlab.core.errors import InputError
from passlab.graph.shapes import Facts, annotate
from passlab.graph.structure import describe, is_op, read_values
from passlab.kernels.steps import Operation
from passlab.ops import Fact
from passlab.ops.base import parameter_positions
from passlab.ops.containers import CONTAINER_OPERATORS
from passlab.ops.evaluation import RANDOM, handles, subgraphs
from passlab.planner.plan import Plan, Segment, Target
from passlab.rewrite.rewriter import Rewriter

_ALWAYS_EAGER = ("NonZero", "NonMaxSuppression", "Unique", "Compress", *CONTAINER_OPERATORS)
_READ_SHAPES_ONLY = ("Shape", "Size")


def _is_text_or_container(fact: Fact) -> bool:
    return fact.container is not None or (fact.dtype is not None and fact.dtype.kind in "OSU")


def _is_eager(node: ir.Node, facts: Facts, awaits_parameters: bool) -> bool:
    """Whether a node runs by itself between plans, whatever the shapes are."""
    if is_op(node, *_ALWAYS_EAGER) or subgraphs(node):
        return True
    # A slice is only a view. Planning for its bounds would mean planning each round of a loop.
    if awaits_parameters and is_op(node, "Slice"):
        return True
    values = (value for value in (*node.inputs, *node.outputs) if value is not None)
    return any(_is_text_or_container(facts[value]) for value in values)


def _parameters(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """Inputs such as a Reshape's target, whose contents are needed and are not known yet."""
    positions = parameter_positions(node, facts.version(node))
    given = (value for i, value in enumerate(node.inputs) if value is not None and i in positions)
    return [value for value in given if facts[value].constant is None]


def extract(
    model: ir.Model,
    nodes: Iterable[ir.Node],
    outputs: Sequence[ir.Value],
    inputs: Sequence[ir.Value] = (),
) -> tuple[ir.Model, list[ir.Value]]:
    """A copy of some nodes as a model, and the originals of its inputs, `inputs` first.

    Weights stay weights. The types and shapes of the inputs are for the caller to put right.
    """
    nodes = list(nodes)
    inside = {*inputs, *(value for node in nodes for value in node.outputs)}
    read = dict.fromkeys([*(value for node in nodes for value in read_values(node)), *outputs])
    outside = [value for value in read if value not in inside]
    stored = dict.fromkeys(v for v in outside if v.is_initializer() and not v.is_graph_input())
    taken = [*inputs, *(value for value in outside if value not in stored)]
    opsets = model.opset_imports
    view = ir.GraphView(
        taken, outputs, nodes=nodes, initializers=list(stored), opset_imports=opsets
    )
    return ir.Model(view.clone(), ir_version=model.ir_version), taken


def _segment(
    model: ir.Model,
    facts: Facts,
    nodes: list[ir.Node],
    outputs: list[ir.Value],
    by_value: Collection[ir.Value],
) -> Segment:
    part, inputs = extract(model, nodes, outputs)
    for original, copy in zip(inputs, part.graph.inputs, strict=True):
        copy.shape = None
        annotate(copy, facts[original])
    return Segment(part, frozenset(str(value.name) for value in inputs if value in by_value))


class _Cutting:
    """Gives each node the earliest part that it can be in. A part's eager nodes follow its plan."""

    def __init__(self, segment: Segment) -> None:
        graph = segment.model.graph
        self.facts = segment.facts or Facts(segment.model)
        self.part_of: dict[ir.Node, int] = {}
        self.eager: set[ir.Node] = set()
        # The first part whose planning can use a value's contents. Weights are not listed.
        self.known_from: dict[ir.Value, float] = {
            value: 0 if value.name in segment.by_value else self._once_computed(value, 0)
            for value in graph.inputs
        }
        for node in graph:
            self._place(node)

    def _once_computed(self, value: ir.Value, part: int) -> float:
        return part + 1 if self.facts[value].is_small else math.inf

    def _made_in(self, value: ir.Value) -> int:
        return self.part_of.get(value.producer(), 0)  # type: ignore[arg-type]

    def _place(self, node: ir.Node) -> None:
        reads = [value for value in read_values(node) if value in self.known_from]
        part = max((self._made_in(v) + (v.producer() in self.eager) for v in reads), default=0)
        parameters = (value for value in _parameters(node, self.facts) if value in self.known_from)
        needed = max((min(self.known_from[v], self._made_in(v) + 1) for v in parameters), default=0)
        varies = is_op(node, *RANDOM, "Dropout")
        if _is_eager(node, self.facts, needed > part):
            part, varies = max(map(self._made_in, reads), default=0), True
            self.eager.add(node)
        elif not reads and not varies:
            return  # It follows from weights alone, and joins each part that needs it.
        else:
            part = max(part, int(needed))
        self.part_of[node] = part
        is_known = is_op(node, *_READ_SHAPES_ONLY) or all(self.known_from[v] <= part for v in reads)
        for value in node.outputs:
            known = is_known and not varies
            self.known_from[value] = part if known else self._once_computed(value, part)

    def with_constants(self, nodes: list[ir.Node], outputs: list[ir.Value]) -> set[ir.Node]:
        found, pending = set(nodes), [*outputs, *(v for node in nodes for v in read_values(node))]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in self.part_of and node not in found:
                found.add(node)
                pending += read_values(node)
        return found

    def deciding(self, nodes: list[ir.Node]) -> set[ir.Value]:
        """The values whose contents the shapes in a part follow from."""
        found: set[ir.Value] = set()
        for node in reversed(nodes):
            awaited = _parameters(node, self.facts)
            if node not in self.eager:
                found.update(awaited)
                if not found.isdisjoint(node.outputs) and not is_op(node, *_READ_SHAPES_ONLY):
                    found.update(read_values(node))
        return found


def cut(segment: Segment) -> list[Segment]:
    """The parts in order. Values pass between them by name."""
    cutting, graph = _Cutting(segment), segment.model.graph
    last = max(cutting.part_of.values(), default=0)
    if not last:
        return [segment]
    parts: dict[int, list[ir.Node]] = defaultdict(list)
    last_read = dict.fromkeys(graph.outputs, last + 1)
    for node, part in cutting.part_of.items():
        parts[part].append(node)
        last_read.update((v, max(last_read.get(v, 0), part)) for v in read_values(node))
    position = {node: number for number, node in enumerate(graph)}
    segments = []
    for part in range(last + 1):
        made = (value for node in parts[part] for value in node.outputs)
        outputs = [value for value in made if last_read.get(value, 0) > part]
        if part == last:
            outputs += [value for value in graph.outputs if value not in cutting.known_from]
        nodes = sorted(cutting.with_constants(parts[part], outputs), key=position.__getitem__)
        by_value = cutting.deciding(nodes)
        by_value.update(value for value in graph.inputs if value.name in segment.by_value)
        segments.append(_segment(segment.model, cutting.facts, nodes, outputs, by_value))
    return segments


def _operation(node: ir.Node, graph: Rewriter) -> Operation:
    operator, facts = graph.operator(node), graph.facts
    if operator is not None:
        operands = tuple(node.inputs[position] for position in operator.operands)
        values = [value for value in (*operands, *node.outputs) if value is not None]
        if handles(operator, [facts[value].dtype for value in values]):
            return Operation(node, operator, operands)
    return Operation(node, None, tuple(node.inputs))


def first_plan(graph: Rewriter, target: Target) -> Plan:
    """Sorts the nodes into those that can be planned, those that run eagerly, and the rest."""
    graph.refresh_facts()
    facts = graph.facts
    planned: list[Operation] = []
    eager: list[ir.Node] = []
    later: list[ir.Node] = []
    unready: set[ir.Value] = set()
    deferred: set[ir.Value] = set()
    by_value: set[ir.Value] = set()
    for node in graph.ir.graph:
        results = [value for value in node.outputs if value.name]
        if all(facts[value].constant is not None for value in results):
            continue
        reads, awaited = read_values(node), _parameters(node, facts)
        if _is_eager(node, facts, bool(awaited)):
            group = eager if deferred.isdisjoint(reads) else later
        elif awaited or any(v in unready and facts[v].constant is None for v in reads):
            by_value.update(awaited)
            group = later
        elif node in facts.errors and graph.operator(node) is not None:
            raise InputError(f"{describe(node)} cannot run on these inputs: {facts.errors[node]}.")
        elif all(facts[value].is_static for value in (*reads, *results)):
            planned.append(_operation(node, graph))
            continue
        else:
            group = eager
        group.append(node)
        unready.update(results)
        if group is later:
            deferred.update(results)

    outputs = list(graph.ir.graph.outputs)
    wanted = dict.fromkeys([*outputs, *(v for node in eager + later for v in read_values(node))])
    known = {value: array for value in wanted if (array := graph.constant(value)) is not None}
    remaining = [value for value in dict.fromkeys(outputs) if value in deferred]
    return Plan(
        target,
        planned,
        results=[v for v in wanted if v not in unready and v not in known and v.producer()],
        constants={str(value.name): array for value, array in known.items()},
        eager=eager,
        rest=_segment(graph.ir, facts, later, remaining, by_value) if later else None,
        opsets=graph.ir.opset_imports,
    )
