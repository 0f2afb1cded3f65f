"""Matrix products as cuBLASLt calls: which layouts it can read, and how to describe them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from passlab.core import dims
from passlab.kernels.memory import View
from passlab.kernels.steps import Step, Unsupported
from passlab.ops import Operator, dtypes
from passlab.ops.products import Gemm, MatMul

LIBRARY_TYPES = dtypes.HALVES | {dtypes.FLOAT32}


class Matrices(NamedTuple):
    """Equally spaced matrices. Rows lie `leading` apart, or columns do if `transposed`."""

    view: View
    rows: int
    columns: int
    transposed: bool
    leading: int
    batch_stride: int


@dataclass(frozen=True)
class GemmLaunch:
    """out = activation(alpha * a @ b + beta * residual + bias), for each of `batch` matrices."""

    a: Matrices
    b: Matrices
    residual: Matrices
    out: Matrices
    batch: int
    alpha: float
    beta: float
    bias: View | None
    activation: str


def _matrices(view: View, batch: int) -> Matrices | None:
    flat = view.reshape((batch, *view.shape[-2:]))
    if flat is None or flat.strides[0] < 0:
        return None
    (_, rows, columns), (between, down, across) = flat.shape, flat.strides
    between = between if batch > 1 else 0
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrices(view, rows, columns, False, down if rows > 1 else columns, between)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return Matrices(view, rows, columns, True, across if columns > 1 else rows, between)
    return None


def arrange(operator: Operator, a: View, b: View) -> tuple[Matrices | None, Matrices | None, int]:
    """Both operands as cuBLASLt would read them, each None if it must be copied first."""
    if isinstance(operator, Gemm):
        a, b = operator.oriented(a, b)
    if len(a.shape) == 1:
        a = a.with_layout((1, *a.shape), (0, *a.strides))
    if len(b.shape) == 1:
        b = b.with_layout((*b.shape, 1), (*b.strides, 0))
    if math.prod(b.shape[:-2]) == 1 and (tall := a.reshape((-1, a.shape[-1]))):
        return _matrices(tall, 1), _matrices(b, 1), 1
    outer = batch_shape(a.shape, b.shape)
    left, right = (x.broadcast((*outer, *x.shape[-2:])) for x in (a, b))
    return _matrices(left, math.prod(outer)), _matrices(right, math.prod(outer)), math.prod(outer)


def batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return dims.broadcast_shapes(a[:-2], b[:-2])  # type: ignore[return-value]


def is_product(operator: Operator | None) -> bool:
    return isinstance(operator, MatMul | Gemm) or getattr(operator, "name", "") == "MatMulInteger"


def _check_integers(step: Step, left: Matrices, right: Matrices) -> None:
    if len(step.inputs) != 2 or {left.view.dtype, right.view.dtype} != {np.dtype(np.int8)}:
        raise Unsupported("it takes only int8 operands without zero points")
    multiples = left.leading, right.leading, left.view.offset, right.view.offset, right.columns
    if left.transposed or not right.transposed or any(number % 4 for number in multiples):
        raise Unsupported("its int8 kernels need sizes that are multiples of 4")


def cublaslt_calls(step: Step) -> list[GemmLaunch]:
    operator = step.sole_operator(Operator)
    if not is_product(operator):
        raise Unsupported
    (out,) = step.outputs.values()
    a, b, bias, residual = step.operand_views(4)
    if not a.size:
        raise Unsupported("an operand is empty")
    left, right, batch = arrange(operator, a, b)
    if left is None or right is None:
        raise Unsupported("the operands are not evenly spaced matrices")
    if not isinstance(operator, MatMul | Gemm):
        _check_integers(step, left, right)
    elif out.dtype not in LIBRARY_TYPES:
        raise Unsupported(f"it has no kernels for {out.dtype}")
    shape, beta = (batch, left.rows, right.columns), getattr(operator, "beta", 1.0)
    if isinstance(operator, Gemm) and bias is not None:
        if beta == 0:
            bias = None
        elif bias.shape == out.shape:
            bias, residual = None, bias
    if bias is not None and (beta != 1 or not bias.size == shape[2] == (1, *bias.shape)[-1]):
        raise Unsupported("the bias is not a plain row")
    result, addend = (_rows(view, shape) for view in (out, residual or out))
    alpha, activation = getattr(operator, "alpha", 1.0), getattr(operator, "activation", "")
    beta = beta if residual else 0
    return [GemmLaunch(left, right, addend, result, batch, alpha, beta, bias, activation)]


def _rows(view: View, shape: tuple[int, int, int]) -> Matrices:
    reshaped = view.reshape(shape)
    matrices = reshaped and _matrices(reshaped, shape[0])
    if not matrices or matrices.transposed:
        raise Unsupported("the result or the residual is not in rows")
    return matrices
