"""Turns the stages' decisions into steps, giving every tensor a view and adding needed copies."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import onnx_ir as ir

from passlab.graph.structure import use_count
from passlab.kernels import gemm
from passlab.kernels.memory import Order, View, channels_last, plain_order
from passlab.kernels.steps import Operation, Step
from passlab.ops import Kind, dtypes
from passlab.ops.convolution import Conv
from passlab.ops.dtypes import DType
from passlab.ops.namespace import NUMPY
from passlab.ops.products import Gemm, MatMul
from passlab.planner.builder import Builder, Stage
from passlab.planner.layouts import required_order
from passlab.planner.plan import Plan


class _Lowering:
    def __init__(self, plan: Plan, graph: Builder) -> None:
        self.plan, self.facts = plan, graph.facts
        self.results = set(plan.results)
        self.views: dict[ir.Value, View] = {}
        self.copies: dict[Any, View] = {}

    def stored(self, value: ir.Value) -> DType:
        return self.plan.target.stored(self.facts[value].dtype)

    def view(self, value: ir.Value) -> View:
        if value not in self.views:
            fact, name = self.facts[value], str(value.name)
            if fact.constant is not None:
                # Short vectors, such as a norm's scale, cost nothing to keep at full precision.
                dtype = self.stored(value) if fact.rank > 1 else fact.dtype
                self.views[value] = View.of_constant(name, fact.constant, dtype)
            else:
                view = View.new(name, fact.dtype, fact.shape, plain_order(fact.rank))
                self.views[value] = self.plan.inputs[name] = view
        return self.views[value]

    def converted(self, value: ir.Value, dtype: DType, order: Order, shape: Any = None) -> View:
        """A dense view of a value: its own, a weight stored that way, or else a copy."""
        view, fact = self.view(value), self.facts[value]
        shape = shape or view.shape
        if (view.dtype, view.shape) == (dtype, shape) and view.is_dense(order):
            return view
        key = value, dtype, order, shape
        if key not in self.copies:
            if fact.constant is not None:
                spread = NUMPY.broadcast_to(fact.constant, shape)
                self.copies[key] = View.of_constant(str(value.name), spread, dtype, order)
            else:
                self.copies[key] = View.new(str(value.name), dtype, shape, order)
                self.add_step([], {value: view}, {value: self.copies[key]})
        return self.copies[key]

    def add_step(self, operations: Any, inputs: Any, outputs: Any, literals: Any = ()) -> None:
        if any(view.size for view in outputs.values()):
            step = Step(operations, inputs, outputs, self.facts, self.plan.opsets, dict(literals))
            self.plan.steps.append(step)

    def alias(self, operation: Operation) -> bool:
        """Derives the results' views from the operand's, if strides can express them."""
        node, operator = operation.node, operation.operator
        if operator is None or (
            operator.kind is not Kind.RESHAPE and node not in self.plan.aliases
        ):
            return False
        assert operation.operands[0] is not None
        source = self.view(operation.operands[0])
        if operator.kind is Kind.RESHAPE:
            view = source.reshape(self.facts[node.outputs[0]].shape)
            if view is None:
                return False
            views = [view]
        else:
            derived = operator.array(NUMPY, source.stand_in()[...]) if source.shape else None
            if derived is None:
                return False
            views = list(map(source.like, derived if isinstance(derived, list) else [derived]))
        self.views.update(zip(node.outputs, views, strict=True))
        return True

    def library_operands(self, operation: Operation, dtype: DType) -> dict[ir.Value, View]:
        """Operands of one type, in layouts that cuBLASLt and cuDNN can read."""
        operator = operation.operator
        views: dict[ir.Value, View] = {}
        for position, value in enumerate(operation.operands):
            if value is not None:
                view = views[value] = views.get(value) or self.view(value)
                order = required_order(operation, position, len(view.shape))
                if order or view.dtype != dtype or self.facts[value].rank < 2:
                    views[value] = self.converted(value, dtype, order or view.order)
        a, b = operation.operands[:2]
        assert a is not None and b is not None
        if isinstance(operator, MatMul | Gemm) and views[a].size and views[b].size:
            for spread in (False, True):  # Broadcasting is the last resort: it takes more memory.
                outer = gemm.batch_shape(views[a].shape, views[b].shape) if spread else None
                for value, fit in zip(
                    (a, b), gemm.arrange(operator, views[a], views[b]), strict=False
                ):
                    if fit is None:
                        shape = views[value].shape
                        shape = shape if outer is None else (*outer, *shape[-2:])
                        views[value] = self.converted(value, dtype, plain_order(len(shape)), shape)
        return views

    def order_for(self, value: ir.Value, inputs: dict[ir.Value, View]) -> Order:
        """What the readers wish for, or else the order of the largest input of the same rank."""
        rank = self.facts[value].rank
        if value in self.plan.orders or value in self.results:
            return self.plan.orders.get(value) or plain_order(rank)
        alike = [view for view in inputs.values() if len(view.shape) == rank]
        return max(alike, key=lambda view: view.touched_bytes).order if alike else plain_order(rank)

    def lower(self, operations: list[Operation]) -> None:
        last = operations[-1]
        if len(operations) == 1 and self.alias(last):
            return
        kind = last.operator.kind if last.operator else None
        made = {value for operation in operations for value in operation.node.outputs}
        read = [v for each in operations for v in each.operands if v is not None and v not in made]
        literals = {}
        if kind is Kind.PRODUCT:
            inputs = self.library_operands(last, self.stored(last.node.outputs[0]))
        else:
            constants = ((value, self.facts[value].constant) for value in read)
            literals = {v: x for v, x in constants if x is not None and (x.size == 1 or not kind)}
            inputs = {value: self.view(value) for value in read if value not in literals}
        outputs = {}
        for value in filter(use_count, last.node.outputs):
            fact, dtype = self.facts[value], self.stored(value)
            if kind is Kind.PRODUCT:
                order = (channels_last if isinstance(last.operator, Conv) else plain_order)(
                    fact.rank
                )
            else:
                order = self.order_for(value, inputs)
                # Results are given back in the model's own type, and single numbers stay exact.
                dtype = fact.dtype if value in self.results or math.prod(fact.shape) == 1 else dtype
            outputs[value] = self.views[value] = View.new(str(value.name), dtype, fact.shape, order)
        self.add_step(operations, inputs, outputs, literals)


@Stage
def build_steps(plan: Plan, graph: Builder) -> None:
    """Makes the list of steps."""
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
        plan.outputs[str(value.name)] = lowering.converted(
            value, fact.dtype, plain_order(fact.rank)
        )
    plan.set_order([[step] for step in plan.steps])
    plan.faults.nbytes = len(plan.steps) * dtypes.INT32.itemsize
    for number, step in enumerate(plan.steps):
        step.fault_flag = View(plan.faults, dtypes.INT32, (), (), number)
