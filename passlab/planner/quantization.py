"""Quantized products as one int8 GEMM, with the zero points corrected for outside it."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, const, op, optional, require, var

_BYTES = (np.int8, np.uint8)
_A, _W = var.a.where(dtype=_BYTES), const.w.where(dtype=_BYTES, rank=2)
# A longer sum of products of bytes could overflow 32 bits.
_MAX_TERMS = 2**31 // 255**2


def _is_single(x: Tensor | None) -> bool:
    return x is None or x.shape in ((), (1,))


_ACTIVATIONS = op.DequantizeLinear(_A, var.a_scale, optional(var.a_zero), axis=var.a_axis)
_WEIGHTS = op.DequantizeLinear(_W, const.w_scale, optional(const.w_zero), axis=var.axis)


def _dequantized_product(
    a: Tensor, a_scale: Tensor, a_zero: Tensor | None, w: Array, w_scale: Array, w_zero: Array
) -> Any:
    require(_is_single(a_scale) and a.rank > 1, "the activations have more than one scale")
    require(len(w) <= _MAX_TERMS, "the sums could overflow")
    sums = op.MatMulInteger(a, w, a_zero, w_zero)
    return op.Cast(sums, to=a_scale.dtype) * (a_scale * w_scale)


@rule(_ACTIVATIONS @ _WEIGHTS)
def fuse_quantized_matmul(axis: int, a_axis: int, **operands: Any) -> Any:
    """Dequantize(a) @ Dequantize(w) = MatMulInteger(a, w) * (a's scale * w's scale)"""
    require(operands["w_scale"].size == 1 or axis % 2 == 1, "the scales are not per column")
    require(operands["a_scale"].dtype == dtypes.FLOAT32, "the sums may not fit the result's type")
    return _dequantized_product(**operands)


@rule(op.Gemm(_ACTIVATIONS, _WEIGHTS, optional(var.c), transB=var.transposed))
def fuse_quantized_gemm(
    axis: int, a_axis: int, c: Tensor | None, transposed: int, **operands: Any
) -> Any:
    """Likewise for Gemm"""
    require(operands["w_scale"].size == 1 or axis % 2 != transposed, "scales are not per column")
    require(operands["a_scale"].dtype == dtypes.FLOAT32, "the sums may not fit the result's type")
    product = _dequantized_product(**operands | {"w": operands["w"].T} if transposed else operands)
    return product if c is None else product + c


def _shift(dtype: Any) -> int:
    """What is subtracted from a byte to make it signed."""
    return 128 if dtype == np.uint8 else 0


@rule(op.MatMulInteger(_A, _W, optional(var.a_zero), optional(const.w_zero)))
def factor_zero_points(a: Tensor, w: Array, a_zero: Tensor | None, w_zero: Array) -> Any:
    """(a - p) @ (w - q) = a @ w - p * sum(w - q) - sum(a) * q, with a and w made signed"""
    require(_is_single(a_zero) and a.rank > 1, "the activations have more than one zero point")
    is_plain = a_zero is None and w_zero is None and a.dtype == w.dtype == np.int8
    require(not is_plain, "it is a plain int8 product already")
    signed_w = w if w.dtype == np.int8 else (w ^ 128).view(np.int8)
    q = np.asarray((0 if w_zero is None else w_zero.astype(np.int32)) - _shift(w.dtype), np.int32)
    wide_a = op.Cast(a, to=np.int32) - _shift(a.dtype)
    signed_a = a if a.dtype == np.int8 else op.Cast(wide_a, to=np.int8)
    p = np.int32(0) if a_zero is None else op.Cast(a_zero, to=np.int32)
    column_sums = signed_w.sum(0, dtype=np.int32) - len(w) * q
    result = op.MatMulInteger(signed_a, signed_w) - (p - _shift(a.dtype)) * column_sums
    if q.any():
        result = result - op.ReduceSum(op.Cast(signed_a, to=np.int32), axes=[-1]) * q
    return result


def fuse_quantization() -> RuleSet:
    rules = [fuse_quantized_matmul, fuse_quantized_gemm, factor_zero_points]
    return RuleSet("fuse_quantization", rules)
