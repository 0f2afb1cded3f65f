"""Turns the stages' decisions into steps."""

from __future__ import annotations

import math
from collections import defaultdict

import onnx_ir as ir

from passlab.graph.structure import use_count
from passlab.kernels.memory import Order, View, plain_order
from passlab.kernels.steps import Operation
from passlab.ops import Kind, dtypes
from passlab.ops.dtypes import DType
from passlab.ops.namespace import NUMPY
from passlab.planner import operands
from passlab.planner.builder import Builder, Stage
from passlab.planner.operands import Views
from passlab.planner.plan import Plan
from passlab.planner.tensors import Tensors


class _Lowering:
    def __init__(self, plan: Plan, graph: Builder) -> None:
        self.plan, self.facts = plan, graph.facts
        self.tensors = Tensors(plan, graph.facts)
        self.results = set(plan.results)

    def lower(self, operations: list[Operation]) -> None:
        last = operations[-1]
        if last.node in self.plan.concatenated:
            self._finish_concat(last.node)
        elif len(operations) > 1 or not self._alias(last):
            self._add_step(operations)

    def _alias(self, operation: Operation) -> bool:
        """Derives the results' views from the operand's, if strides can express them."""
        node, operator = operation.node, operation.operator
        if operator is None or not (operator.kind is Kind.RESHAPE or node in self.plan.aliases):
            return False
        assert operation.operands[0] is not None
        source, shape = self.tensors[operation.operands[0]], self.facts[node.outputs[0]].shape
        if operator.kind is Kind.RESHAPE:
            views = [view] if (view := source.reshape(shape)) else []
        elif not source.shape:  # Indexing the stand-in of a scalar would read it.
            views = [source.broadcast(shape)]
        else:
            derived = operator.array(NUMPY, source.stand_in())
            views = list(map(source.like, derived if isinstance(derived, list) else [derived]))
        self.tensors.update(zip(node.outputs, views, strict=False))
        return bool(views)

    def _add_step(self, operations: list[Operation]) -> None:
        last, literals = operations[-1], {}
        if is_library := operands.is_library_call(last):
            inputs = operands.library_operands(last, self.tensors)
        else:
            made = {value for operation in operations for value in operation.node.outputs}
            read = [v for each in operations for v in each.operands if v and v not in made]
            known = ((v, x) for v in read if (x := self.facts[v].constant) is not None)
            literals = {v: x for v, x in known if x.size == 1 or last.operator is None}
            inputs = {value: self.tensors[value] for value in read if value not in literals}
        outputs = {}
        for value in filter(use_count, last.node.outputs):
            if is_library:
                dtype = operands.result_type(last, value, self.tensors)
                order = operands.result_order(last, value, self.facts[value].rank, self.plan)
            else:
                dtype, order = self._type_for(value), self._order_for(value, inputs)
            view = self._place_in_concat(value, order)
            if view is None or (is_library and (view.dtype, view.order) != (dtype, order)):
                view = View.new(str(value.name), dtype, self.facts[value].shape, order)
            outputs[value] = self.tensors[value] = view
        self.tensors.add_step(operations, inputs, outputs, literals)

    def _type_for(self, value: ir.Value) -> DType:
        """Results are given back in the model's own type, and single numbers stay exact."""
        fact = self.facts[value]
        is_exact = value in self.results or math.prod(fact.shape) == 1
        return fact.dtype if is_exact else self.tensors.stored_type(value)

    def _order_for(self, value: ir.Value, inputs: Views) -> Order:
        """What the readers wish for, or else the order of the largest input of the same rank."""
        rank = self.facts[value].rank
        if value in self.plan.orders or value in self.results:
            return self.plan.orders.get(value) or plain_order(rank)
        alike = [view for view in inputs.values() if len(view.shape) == rank]
        return max(alike, key=lambda view: view.touched_bytes).order if alike else plain_order(rank)

    def _place_in_concat(self, part: ir.Value, order: Order) -> View | None:
        """The part's place in the result of its Concat. The first part suggests the order."""
        node = next(iter(part.consumers()), None) if self.plan.concatenated else None
        if node is None or node not in self.plan.concatenated:
            return None
        whole = node.outputs[0]
        if whole not in self.tensors:
            order = self.plan.orders.get(whole, order)
            self.tensors[whole] = self._place_in_concat(whole, order) or View.new(
                str(whole.name), self._type_for(whole), self.facts[whole].shape, order
            )
        view, axis = self.tensors[whole], node.attributes["axis"].value
        earlier = node.inputs[: node.inputs.index(part)]
        start = sum(self.facts[value].shape[axis] for value in earlier if value)
        return view.with_layout(self.facts[part].shape, view.strides, start * view.strides[axis])

    def _finish_concat(self, node: ir.Node) -> None:
        """Copies any part whose producer could not write it in place."""
        for part in filter(None, node.inputs):
            place = self._place_in_concat(part, self.tensors[part].order)
            if place != self.tensors[part]:
                self.tensors.add_step([], {part: self.tensors[part]}, {part: place})


@Stage
def build_steps(plan: Plan, graph: Builder) -> None:
    """Makes the list of steps, with copies where a library needs another type or layout."""
    if plan.steps or plan.outputs:
        return
    lowering = _Lowering(plan, graph)
    kernels: dict[ir.Node, list[Operation]] = defaultdict(list)
    for operation in plan.operations:
        root = plan.fused_into.get(operation.node, operation.node)
        kernels[root].append(operation)
        if root is operation.node:
            lowering.lower(kernels.pop(root))
    for value in plan.results:
        fact = graph.facts[value]
        view = lowering.tensors.dense(value, fact.dtype, plain_order(fact.rank))
        plan.outputs[str(value.name)] = view
    plan.set_order([[step] for step in plan.steps])
    plan.faults.nbytes = len(plan.steps) * dtypes.INT32.itemsize
    for number, step in enumerate(plan.steps):
        step.fault_flag = View(plan.faults, dtypes.INT32, (), (), number)
