"""Views in place of copies, and the order in memory of each tensor."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import onnx_ir as ir

from passlab.graph.structure import use_count
from passlab.kernels.memory import Order, plain_order
from passlab.kernels.steps import Operation
from passlab.ops import Kind
from passlab.ops.convolution import Conv
from passlab.ops.indexing import Concat
from passlab.ops.products import Gemm, MatMul
from passlab.ops.views import Transpose
from passlab.planner.builder import Builder, Stage
from passlab.planner.operands import is_library_call, required_order
from passlab.planner.plan import Plan

_KEEP_LAYOUT = (Kind.ELEMENTWISE, Kind.WINDOW, Kind.MOVE, Kind.ROWS)
# Below this size one kernel for a Concat and all its parts beats a launch for each part.
_SMALL_CONCAT = 1 << 14


def _kind(operation: Operation | None) -> Kind | None:
    return operation.operator.kind if operation and operation.operator else None


@Stage
def make_views(plan: Plan, graph: Builder) -> None:
    """Lets Transpose, Slice, Split and Expand share the memory of their input."""
    for operation in plan.operations:
        node = operation.node
        if _kind(operation) is Kind.VIEW and node not in plan.fused_into and graph.allows(node):
            plan.aliases.add(node)


@Stage
def concatenate_in_place(plan: Plan, graph: Builder) -> None:
    """Has the producers of a Concat's parts write straight into its result."""
    operations = {operation.node: operation for operation in plan.operations}
    for node, operation in operations.items():
        if not isinstance(operation.operator, Concat):
            continue
        shape = graph.facts[node.outputs[0]].shape
        axis = operation.operator.axis % len(shape)
        parts = [value for value in operation.operands if value is not None]
        producers = [operations.get(value.producer()) for value in parts]  # type: ignore[arg-type]
        is_outermost = math.prod(shape[:axis]) == 1
        products = [p for p in producers if p and isinstance(p.operator, MatMul | Gemm)]
        can_write = all(
            _kind(p) in _KEEP_LAYOUT or (p in products and (is_outermost or axis == len(shape) - 1))
            for p in producers
        )
        readers = [_kind(operations.get(reader)) for reader in node.outputs[0].consumers()]
        would_fuse = len(parts) == 2 and readers == [Kind.ELEMENTWISE]
        is_worthwhile = (products or math.prod(shape) >= _SMALL_CONCAT) and not would_fuse
        is_private = all(use_count(part) == 1 for part in parts)
        if can_write and is_worthwhile and is_private and graph.allows(node):
            plan.concatenated.add(node)


def _regions(plan: Plan) -> list[list[Operation]]:
    """Convolutions, grouped with all that hands one's layout on to another."""
    regions: dict[ir.Node | None, list[Operation]] = {}
    for operation in plan.operations:
        if isinstance(operation.operator, Conv) or _kind(operation) in _KEEP_LAYOUT:
            region = regions[operation.node] = [operation]
            for value in filter(None, operation.operands):
                other = regions.get(value.producer(), region)
                if other is not region:
                    smaller, region = sorted((other, region), key=len)
                    region += smaller
                    regions.update((each.node, region) for each in smaller)
    return list({id(region): region for region in regions.values()}.values())


def _prefers_channels_first(region: list[Operation], plan: Plan, graph: Builder) -> bool:
    """Compares the bytes that each layout would move beyond the region's own work."""
    facts, inside = graph.facts, {operation.node for operation in region}
    first = last = 0
    for operation in region:
        if isinstance(operation.operator, Conv) and (x := operation.operands[0]):
            y = operation.node.outputs[0]
            if plan.target.tensor_core_multiple(facts[x].dtype) > 1:
                first += facts[x].nbytes + facts[y].nbytes  # Tensor cores take channels last.
            elif any(operation.operands[2:]) or operation.operator.activation:
                first += facts[y].nbytes  # So do the engines that fuse an epilogue.
            # Only a convolution needs a copy. Any other kernel reads and writes both layouts.
            last += facts[x].nbytes * (x.producer() not in inside)
            last += facts[y].nbytes * (y.is_graph_output() or not inside.issuperset(y.consumers()))
    return first < last


def _wish(operation: Operation, position: int, rank: int, plan: Plan) -> Order | None:
    """The order of an operand that would spare this reader a copy."""
    node, kind = operation.node, _kind(operation)
    if node in plan.fused_into:
        return None
    if is_library_call(operation) and node.op_type != "Attention":
        return required_order(operation, position, rank, plan) or plain_order(rank)
    wanted = plan.orders.get(node.outputs[0])
    if isinstance(operation.operator, Transpose) and node in plan.aliases:
        perm = operation.operator.perm or plain_order(rank)[::-1]
        return wanted and tuple(perm[axis] for axis in wanted)
    return plain_order(rank) if kind is Kind.RESHAPE and not _only_adds_axes(node, plan) else None


def _only_adds_axes(node: ir.Node, plan: Plan) -> bool:
    return (
        node.op_type in ("Identity", "Squeeze", "Unsqueeze") and node.outputs[0] not in plan.orders
    )


@Stage
def choose_layouts(plan: Plan, graph: Builder) -> None:
    """Picks channels-first or channels-last for each group of convolutions, by cost, and has
    each kernel write its result in the order that most of its readers want."""
    # On the CPU, convolutions are matrix products, which are fastest with channels last.
    for region in _regions(plan) if plan.target.device == "cuda" else ():
        if _prefers_channels_first(region, plan, graph):
            plan.channels_first.update(operation.node for operation in region)
    facts = graph.facts
    votes: dict[ir.Value, Counter[Order]] = defaultdict(Counter)
    for value in plan.results:
        votes[value][plain_order(facts[value].rank)] += 1
    for operation in reversed(plan.operations):
        for value in operation.node.outputs:
            if value in votes:
                plan.orders[value] = votes[value].most_common(1)[0][0]
        for position, operand in enumerate(operation.operands):
            if operand and (wish := _wish(operation, position, facts[operand].rank, plan)):
                votes[operand][wish] += 1
