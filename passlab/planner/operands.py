"""The types and layouts in which cuBLASLt and cuDNN read their operands and write their results."""

from __future__ import annotations

import onnx_ir as ir

from passlab.kernels import gemm
from passlab.kernels.memory import Order, View, channels_last, plain_order
from passlab.kernels.steps import Operation
from passlab.ops import Kind, dtypes
from passlab.ops.convolution import Conv
from passlab.ops.dtypes import DType
from passlab.planner.plan import Plan
from passlab.planner.tensors import Tensors

Views = dict[ir.Value, View]


def is_library_call(operation: Operation) -> bool:
    operator = operation.operator
    if operator is None:
        return False
    is_plain_product = gemm.is_product(operator) and len(operation.operands) == 2
    return is_plain_product or operator.kind is Kind.PRODUCT or operator.name == "Attention"


def _image_order(node: ir.Node, rank: int, plan: Plan) -> Order:
    return plain_order(rank) if node in plan.channels_first or rank < 3 else channels_last(rank)


def required_order(operation: Operation, position: int, rank: int, plan: Plan) -> Order | None:
    """The order in which a product needs an operand, where it is particular about that."""
    if isinstance(operation.operator, Conv):
        return _image_order(operation.node, rank, plan)
    return plain_order(rank) if position >= 2 else None


def result_order(operation: Operation, value: ir.Value, rank: int, plan: Plan) -> Order:
    if isinstance(operation.operator, Conv):
        return _image_order(operation.node, rank, plan)
    wanted = plan.orders.get(value) if operation.node.op_type == "Attention" else None
    return wanted if wanted and wanted[-1] == rank - 1 else plain_order(rank)


def result_type(operation: Operation, value: ir.Value, tensors: Tensors) -> DType:
    """A bare product can write a result of the model in float32, which saves converting it."""
    is_bare = gemm.is_product(operation.operator) and not any(operation.operands[2:])
    if (
        is_bare
        and value in tensors.plan.results
        and not getattr(operation.operator, "activation", "")
    ):
        return tensors.facts[value].dtype
    return tensors.stored_type(value)


def library_operands(operation: Operation, tensors: Tensors) -> Views:
    views: Views = {}
    is_attention = operation.node.op_type == "Attention"
    for position, value in enumerate(operation.operands):
        if value is None:
            continue
        dtype, rank = tensors.stored_type(value), tensors.facts[value].rank
        view = views.get(value) or tensors[value]
        order = None if is_attention else required_order(operation, position, rank, tensors.plan)
        if is_attention and rank and view.shape[-1] > 1 and view.strides[-1] != 1:
            order = plain_order(rank)
        if order is not None or rank < 2:
            view = tensors.dense(value, dtype, order or plain_order(rank))
        views[value] = view if view.dtype == dtype else tensors.typed(value, dtype)
    if gemm.is_product(operation.operator):
        _make_matrices(operation, views, tensors)
    return views


def _make_matrices(operation: Operation, views: Views, tensors: Tensors) -> None:
    """Copies an operand that is not a set of evenly spaced matrices."""
    operator, (a, b) = operation.operator, operation.operands[:2]
    assert operator is not None and a is not None and b is not None
    if not (views[a].size and views[b].size):
        return
    if views[b].dtype not in dtypes.FLOATS and len(views[b].shape) == 2 and a is not b:
        # Integer tensor cores read both operands along the sum.
        views[a] = tensors.dense(a, views[a].dtype, plain_order(len(views[a].shape)))
        views[b] = tensors.dense(b, views[b].dtype, (1, 0))
    for spread in (False, True):  # Broadcasting is the last resort: it takes more memory.
        outer = gemm.batch_shape(views[a].shape, views[b].shape) if spread else None
        for value, fit in zip((a, b), gemm.arrange(operator, views[a], views[b]), strict=False):
            if fit is None:
                shape, dtype = views[value].shape, views[value].dtype
                shape = shape if outer is None else (*outer, *shape[-2:])
                views[value] = tensors.dense(value, dtype, plain_order(len(shape)), shape)
