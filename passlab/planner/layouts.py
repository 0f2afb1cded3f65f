"""Views in place of copies, and the order in memory of each tensor."""

from __future__ import annotations

import onnx_ir as ir

from passlab.kernels.memory import Order, channels_last, plain_order
from passlab.kernels.steps import Operation
from passlab.ops import Kind
from passlab.ops.convolution import Conv
from passlab.ops.views import Transpose
from passlab.planner.builder import Builder, Stage
from passlab.planner.plan import Plan


@Stage
def make_views(plan: Plan, graph: Builder) -> None:
    """Lets Transpose, Slice, Split and Expand share the memory of their input."""
    for operation in plan.operations:
        node, operator = operation.node, operation.operator
        is_view = operator is not None and operator.kind is Kind.VIEW
        if is_view and node not in plan.fused_into and graph.allows(node):
            plan.aliases.add(node)


def required_order(operation: Operation, position: int, rank: int) -> Order | None:
    """The order in which a library call needs an operand, where it is particular about that."""
    if isinstance(operation.operator, Conv) and rank > 2:
        return channels_last(rank)
    is_product = operation.operator is not None and operation.operator.kind is Kind.PRODUCT
    return plain_order(rank) if is_product and position >= 2 else None


def _wish(operation: Operation, position: int, rank: int, plan: Plan) -> Order | None:
    """The order of an operand that would spare this reader a copy."""
    node, operator = operation.node, operation.operator
    if operator is None or node in plan.fused_into:
        return None
    if operator.kind is Kind.PRODUCT:
        return required_order(operation, position, rank) or plain_order(rank)
    wanted = plan.orders.get(node.outputs[0])
    if isinstance(operator, Transpose) and node in plan.aliases:
        perm = operator.perm or plain_order(rank)[::-1]
        return wanted and tuple(perm[axis] for axis in wanted)
    return plain_order(rank) if operator.kind is Kind.RESHAPE else None


@Stage
def choose_layouts(plan: Plan, graph: Builder) -> None:
    """Has each kernel write its result in the order that the readers want."""
    facts = graph.facts
    wishes: dict[ir.Value, Order] = plan.orders
    wishes.update((value, plain_order(facts[value].rank)) for value in plan.results)
    for operation in reversed(plan.operations):
        for position, value in enumerate(operation.operands):
            if value is not None and (wish := _wish(operation, position, facts[value].rank, plan)):
                wishes[value] = wish
