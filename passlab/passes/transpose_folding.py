"""Rules by which a constant, a Reshape or a Gemm takes over a Transpose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.passes.shape_arithmetic import constant_target
from passlab.passes.transpose_handlers import Perm
from passlab.passes.transpose_regions import (
    composed,
    only_moves_ones,
    transposed,
)
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, any_of, const, op, optional, require, var


@rule(op.Transpose(const.x, perm=var.perm))
def fold_transpose(x: Array, perm: Perm) -> Any:
    """Stores a constant in the order in which it is read"""
    require(x.dtype.kind != "O", "it holds strings")
    return x.transpose(perm)


@rule(op.Transpose(var.x, perm=var.perm).named("y"))
def transpose_to_reshape(x: Tensor, perm: Perm, y: Tensor) -> Any:
    """A Transpose that moves only axes of size 1 is a Reshape, which copies nothing"""
    require(only_moves_ones(x.shape, perm), "it reorders elements")
    return x if x.shape == y.shape else op.Reshape(x, constant_target(x.shape, y.shape))


def _as_perm(before: Sequence[Any], after: Sequence[Any]) -> list[int]:
    """The Transpose that equals a Reshape which moves only axes of size 1."""
    same = [size for size in before if size != 1] == [size for size in after if size != 1]
    require(same and len(before) == len(after), "the Reshape does more than move axes of size 1")
    ones = (axis for axis, size in enumerate(before) if size == 1)
    others = (axis for axis, size in enumerate(before) if size != 1)
    return [next(ones if size == 1 else others) for size in after]


@rule(
    any_of(
        op.Transpose(op.Reshape(var.x, var.target, **var.settings).named("inner"), perm=var.then),
        op.Reshape(op.Transpose(var.x, perm=var.first).named("inner"), var.target, **var.settings),
    ).named("y")
)
def merge_reshape_into_transpose(
    x: Tensor, inner: Tensor, y: Tensor, first: Perm | None, then: Perm | None
) -> Any:
    """A Transpose takes over a Reshape beside it that moves only axes of size 1"""
    require(len(inner.ir.uses()) == 1 and not inner.ir.is_graph_output(), "both are needed")
    perm = composed(first or _as_perm(x.shape, inner.shape), then or _as_perm(inner.shape, y.shape))
    return transposed(x, perm)


def _matrix(name: str) -> Any:
    x = getattr(var, name).where(rank=2, dtype=dtypes.FLOATS)
    return any_of(op.Transpose(x, perm=[1, 0]).named(f"{name}_flipped"), x)


def _product(a: Any, b: Any) -> Any:
    return any_of(op.Gemm(a, b, optional(var.c), **var.settings), op.MatMul(a, b))


def _no_bias(graph: Rewriter) -> int | None:
    return None if graph.opset >= 11 else 0


@rule(_product(_matrix("a"), _matrix("b")))
def fold_transpose_into_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    a_flipped: Any,
    b_flipped: Any,
    settings: Any,
    graph: Rewriter,
) -> Any:
    """Gemm(Transpose(a), b) = Gemm(a, b, transA=1), and likewise for b and for MatMul"""
    require(a_flipped or b_flipped, "no operand is transposed")
    settings = dict(settings or {})
    for name, flipped in (("transA", a_flipped), ("transB", b_flipped)):
        settings[name] = int(bool(settings.get(name)) != bool(flipped)) or None
    return op.Gemm(a, b, c or _no_bias(graph), **settings)


_MATRIX_A, _MATRIX_B = (x.where(rank=2, dtype=dtypes.FLOATS) for x in (var.a, var.b))


@rule(op.Transpose(_product(_MATRIX_A, _MATRIX_B), perm=[1, 0]))
def fold_transpose_after_gemm(
    a: Tensor, b: Tensor, c: Tensor | None, settings: Any, graph: Rewriter
) -> Any:
    """Transpose(a @ b) = Transpose(b) @ Transpose(a), which is one Gemm"""
    require(b.constant is None, "runtimes prepare constant weights only on the right")
    require(c is None or c.constant is not None, "the bias would need a Transpose")
    settings = settings or {}
    flags = {"transA": int(not settings.get("transB")), "transB": int(not settings.get("transA"))}
    bias = np.atleast_2d(c.constant).T.copy() if c else _no_bias(graph)
    return op.Gemm(b, a, bias, **settings | flags)
