"""The view of each value while steps are being made, and copies for readers that need another."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from passlab.graph.shapes import Facts
from passlab.kernels.memory import Order, View, plain_order
from passlab.kernels.steps import Step
from passlab.ops.dtypes import DType
from passlab.ops.namespace import NUMPY
from passlab.planner.plan import Plan


class Tensors(dict[ir.Value, View]):
    """Constants and the plan's inputs get their views when they are first read."""

    def __init__(self, plan: Plan, facts: Facts) -> None:
        self.plan, self.facts = plan, facts
        self._copies: dict[Any, View] = {}

    def stored_type(self, value: ir.Value) -> DType:
        return self.plan.target.stored(self.facts[value].dtype)

    def __missing__(self, value: ir.Value) -> View:
        fact, name = self.facts[value], str(value.name)
        if fact.constant is not None:
            # Short vectors, such as a norm's scale, cost nothing to keep at full precision.
            dtype = self.stored_type(value) if fact.rank > 1 else fact.dtype
            self[value] = View.of_constant(name, fact.constant, dtype)
        else:
            view = View.new(name, fact.dtype, fact.shape, plain_order(fact.rank))
            self[value] = self.plan.inputs[name] = view
        return self[value]

    def dense(self, value: ir.Value, dtype: DType, order: Order, shape: Any = None) -> View:
        """A dense, aligned view of a value: its own, a weight stored that way, or else a copy."""
        view, fact = self[value], self.facts[value]
        shape = shape or view.shape
        if (view.dtype, view.shape) == (dtype, shape) and view.is_dense(order) and view.is_aligned:
            return view
        key = value, dtype, order, shape
        if key not in self._copies:
            if fact.constant is not None:
                spread = NUMPY.broadcast_to(fact.constant, shape)
                self._copies[key] = View.of_constant(str(value.name), spread, dtype, order)
            else:
                self._copies[key] = View.new(str(value.name), dtype, shape, order)
                self.add_step([], {value: view}, {value: self._copies[key]})
        return self._copies[key]

    def typed(self, value: ir.Value, dtype: DType) -> View:
        """Any view of this type. Where a value repeats, only one instance of it is converted."""
        view = self[value]
        if view.dtype == dtype:
            return view
        if self.facts[value].constant is not None:
            return View.of_constant(str(value.name), self.facts[value].constant, dtype)
        if all(view.strides) or not view.size:
            return self.dense(value, dtype, view.order)
        shape = [size if step else 1 for size, step in zip(view.shape, view.strides, strict=True)]
        copy = View.new(str(value.name), dtype, tuple(shape), view.order)
        self.add_step([], {value: view.with_layout(shape, view.strides)}, {value: copy})
        return copy.broadcast(view.shape)

    def add_step(self, operations: Any, inputs: Any, outputs: Any, literals: Any = ()) -> None:
        if any(view.size for view in outputs.values()):
            step = Step(operations, inputs, outputs, self.facts, self.plan.opsets, dict(literals))
            self.plan.steps.append(step)
