"""Moves the bias, residual and activation after a product into the library call itself."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.kernels.gemm import LIBRARY_TYPES
from passlab.ops.facts import Array
from passlab.passes.shape_arithmetic import constant_target
from passlab.planner.builder import Builder
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, any_of, const, op, optional, require, var

# Below this many columns, a product takes about as long as the copy that padding may need.
_WIDE = 1024

_A = var.a.where(dtype=LIBRARY_TYPES)


@rule(op.MatMul(_A, var.b))
def lower_matmul(a: Tensor, b: Tensor) -> Any:
    """MatMul(a, b) = Linear(a, b)"""
    return op.Linear(a, b)


@rule(
    op.Gemm(
        _A, var.b, optional(var.c), transA=var.ta, transB=var.tb, alpha=var.alpha, beta=var.beta
    )
)
def lower_gemm(
    a: Tensor, b: Tensor, c: Tensor | None, ta: int, tb: int, alpha: float, beta: float
) -> Any:
    """Gemm(a, b, c) = Linear(a, b) + beta * c"""
    require(a.rank == b.rank == 2, "the operands are not matrices")
    left, right = (op.Transpose(x, perm=[1, 0]) if t else x for x, t in ((a, ta), (b, tb)))
    product = op.Linear(left, right, alpha=alpha)
    return product if c is None or beta == 0 else product + (c if beta == 1 else c * beta)


@rule(op.Conv(_A, var.b, optional(var.bias), **var.settings))
def lower_conv(a: Tensor, b: Tensor, bias: Tensor | None, settings: dict[str, Any]) -> Any:
    """Conv(x, w, b) = FusedConv(x, w, b)"""
    return op.FusedConv(a, b, bias, **settings)


@rule(op.Linear(var.a, var.b, alpha=var.alpha) * const.factor.scalar)
def fuse_product_scale(a: Tensor, b: Tensor, alpha: float, factor: Array) -> Any:
    """Linear(a, b) * factor = Linear(a, b, alpha=factor)"""
    return op.Linear(a, b, alpha=alpha * float(factor))


@rule(op.Linear(var.a, var.b, None, optional(var.residual), alpha=var.alpha).named("y") + var.bias)
def fuse_bias(
    a: Tensor, b: Tensor, residual: Tensor | None, alpha: float, y: Tensor, bias: Tensor
) -> Any:
    """Linear(a, b) + row = Linear(a, b, row)"""
    is_row = bias.rank <= y.rank and bias.shape == (1,) * (bias.rank - 1) + y.shape[-1:]
    require(is_row and b.rank > 1, "the addend is not one row")
    return op.Linear(a, b, bias, residual, alpha=alpha)


def _product(*epilogue: Any) -> Any:
    calls = (
        product(var.a, var.b, optional(var.bias), *epilogue, activation="", **var.settings)
        for product in (op.Linear, op.FusedConv)
    )
    return any_of(*calls).named("y")


@rule(optional(op.Reshape(_product(), var.shape, **var.how)).named("z") + var.residual)
def fuse_residual(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    settings: dict[str, Any],
    y: Tensor,
    z: Tensor,
    residual: Tensor,
) -> Any:
    """Linear(a, b) + r = Linear(a, b, residual=r), also through a Reshape, and for FusedConv"""
    require(residual.shape == z.shape and residual != z, "the addend has another shape")
    product = getattr(op, y.op_type)
    if y == z:
        return product(a, b, bias, residual, **settings)
    require(y.op_type == "Linear", "reshaping a channels-last image would copy it")
    flat = op.Reshape(residual, constant_target(z.shape, y.shape))
    return op.Reshape(product(a, b, bias, flat, **settings), constant_target(y.shape, z.shape))


@rule(op.Relu(_product(optional(var.residual))))
def fuse_relu(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: dict[str, Any],
    y: Tensor,
) -> Any:
    """Relu(Linear(...)) = Linear(..., activation="relu"), and likewise for FusedConv"""
    return getattr(op, y.op_type)(a, b, bias, residual, activation="relu", **settings)


@rule(op.Gelu(op.Linear(var.a, var.b, optional(var.bias), alpha=var.alpha), approximate="tanh"))
def fuse_tanh_gelu(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float) -> Any:
    """cuBLASLt's GELU is the tanh form, so the exact one stays a kernel of its own"""
    return op.Linear(a, b, bias, alpha=alpha, activation="gelu_tanh")


_VIEW = any_of(
    op.Reshape(_product(optional(var.residual)), var.shape, **var.how),
    op.Transpose(_product(optional(var.residual)), perm=var.perm),
).named("z")


@rule(any_of(op.Relu(_VIEW), op.Gelu(_VIEW, approximate="tanh"), _VIEW + const.row))
def hoist_epilogue(y: Tensor, z: Tensor, perm: Any, row: Array, node: ir.Node) -> Any:
    """Moves a bias or activation in front of a Reshape or Transpose, next to its product"""
    require(len(y.ir.consumers()) == len(z.ir.consumers()) == 1, "the product has other readers")
    if row is None:
        require(y.op_type == "Linear" or node.op_type == "Relu", "cuDNN would not fuse it")
        result = op.Relu(y) if node.op_type == "Relu" else op.Gelu(y, approximate="tanh")
    else:
        keeps_rows = perm[-1] == y.rank - 1 if perm else y.shape[-1:] == z.shape[-1:]
        require(y.op_type == "Linear" and keeps_rows, "the view changes the rows")
        require(row.shape == y.shape[-1:], "the addend is not one row")
        result = y + row
    if perm:
        return op.Transpose(result, perm=perm)
    return op.Reshape(result, constant_target(y.shape, z.shape))


@rule(op.Linear(var.a, const.w.where(rank=2), optional(const.bias), **var.settings))
def pad_columns(a: Tensor, w: Array, bias: Array, settings: dict[str, Any], graph: Builder) -> Any:
    """Widens a large product, such as that with a vocabulary, to the rows that tensor cores need"""
    columns, missing = w.shape[1], -w.shape[1] % graph.target.tensor_core_multiple(a.dtype)
    require(missing and columns >= _WIDE, "it gains nothing")
    w, bias = (
        x if x is None else np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) for x in (w, bias)
    )
    return op.Slice(op.Linear(a, w, bias, **settings), starts=[0], ends=[columns], axes=[-1])


def fuse_epilogues() -> RuleSet:
    lowerings = [lower_matmul, lower_gemm, lower_conv]
    fusions = [
        fuse_product_scale,
        fuse_bias,
        fuse_residual,
        fuse_relu,
        fuse_tanh_gelu,
        hoist_epilogue,
    ]
    return RuleSet("fuse_epilogues", lowerings + fusions)
