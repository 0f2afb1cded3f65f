"""Moves the bias, residual and activation after a product into the library call itself."""

from __future__ import annotations

from typing import Any

from passlab.kernels.gemm import LIBRARY_TYPES
from passlab.ops.facts import Array
from passlab.passes.shape_arithmetic import constant_target
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, any_of, const, op, optional, require, var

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


def fuse_epilogues() -> RuleSet:
    lowerings = [lower_matmul, lower_gemm, lower_conv]
    fusions = [fuse_product_scale, fuse_bias, fuse_residual, fuse_relu]
    return RuleSet("fuse_epilogues", lowerings + fusions)
