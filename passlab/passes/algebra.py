"""Identities of arithmetic and logic."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.passes.sources import only_reader
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, optional, require, var

_X = var.x


@rule(any_of(-(-_X), ~(~_X)))  # noqa: B002
def cancel_negations(x: Tensor) -> Any:
    """-(-x) = x, and likewise Not"""
    return x


_IDEMPOTENT = (op.Relu, op.Abs, op.Floor, op.Ceil, op.Round, op.Sign)


@rule(any_of(*(function(function(_X).named("once")) for function in _IDEMPOTENT)))
def remove_repetition(once: Tensor) -> Any:
    """Relu(Relu(x)) = Relu(x), and likewise Abs, Floor, Ceil, Round and Sign"""
    return once


@rule(any_of(_X + -var.y, _X - -var.y))
def absorb_negation(x: Tensor, y: Tensor, node: ir.Node) -> Any:
    """x + (-y) = x - y, and x - (-y) = x + y"""
    return x - y if node.op_type == "Add" else x + y


@rule(op.Where(~var.condition, var.a, var.b))
def swap_where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    """Where(Not(c), a, b) = Where(c, b, a)"""
    return op.Where(condition, b, a)


@rule(
    op.Where(const.condition, var.a, var.b).named("y"),
    examples=[{"condition": [True], "a": (2, 3), "b": (3,)}],
)
def resolve_where(condition: Array, a: Tensor, b: Tensor, y: Tensor) -> Any:
    """Where(true, a, b) = a, and Where(false, a, b) = b"""
    chosen = a if condition.all() else b
    require(chosen is a or not condition.any(), "it takes from both")
    require(chosen.shape == y.shape, "it enlarges the result")
    return chosen


_FLOAT = _X.where(dtype=dtypes.FLOATS)


@rule(_FLOAT * any_of(op.Reciprocal(var.y), 1 / var.y).named("inverse"))
@rounds_differently
def divide_directly(x: Tensor, y: Tensor, inverse: Tensor) -> Any:
    """x * (1 / y) = x / y"""
    require(only_reader(inverse.ir) and x.constant is None, "nothing is gained")
    return x / y


def _bounded(x: Any, name: str) -> Term:
    low, high = (getattr(const, f"{name}_{side}").scalar for side in ("low", "high"))
    return any_of(
        op.Clip(x, optional(low), optional(high)),
        op.Relu(x).named(f"{name}_relu"),
        op.Max(x, low),
        op.Min(x, high),
    )


@rule(
    _bounded(_bounded(_X.where(dtype=FUSABLE), "inner").named("between"), "outer"),
    examples=["(float[9] x) => (y) <float c = {0.5}> { t = Relu(x) y = Min(t, c) }"],
)
def merge_clips(x: Tensor, between: Tensor, **found: Any) -> Any:
    """Any two of Clip, Relu, Max and Min with constant bounds are one Clip"""
    require(only_reader(between.ir), "the first result is needed elsewhere too")
    lows = [found[f"{name}_low"] for name in ("inner", "outer")]
    lows += [0 for name in ("inner", "outer") if found[f"{name}_relu"]]
    highs = [found[f"{name}_high"] for name in ("inner", "outer")]
    lows, highs = ([float(bound) for bound in side if bound is not None] for side in (lows, highs))
    require(np.isfinite(lows + highs).all(), "a bound is not finite")
    low, high = max(lows, default=None), min(highs, default=None)
    require(low is None or high is None or low <= high, "the ranges do not overlap")
    return op.Clip(x, low, high)


# Sums and products of these can be regrouped: integers exactly, the rest with digits to spare.
_REGROUPABLE = _X.where(dtype={dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64})
# Regrouping a sum may cancel this many digits, as a ratio.
_CANCELLATION = 256


def shifted(x: Any, name: str) -> Term:
    return any_of(x + getattr(const, f"{name}_plus"), x - getattr(const, f"{name}_minus"))


def scaled(x: Any, name: str) -> Term:
    return any_of(x * getattr(const, f"{name}_times"), x / getattr(const, f"{name}_over"))


def shift_of(found: dict[str, Any], name: str) -> Array:
    """What `shifted` has captured, as an addend."""
    plus = found[f"{name}_plus"]
    return np.asarray(-found[f"{name}_minus"] if plus is None else plus)


def factor_of(found: dict[str, Any], name: str) -> Array:
    """What `scaled` has captured, as a factor."""
    times, over = found[f"{name}_times"], found[f"{name}_over"]
    if over is None:
        return times if times.dtype in dtypes.INTEGERS else times.astype(np.float64)
    require(over.dtype in dtypes.FLOATS and over.all(), "it divides integers, or by zero")
    return 1 / over.astype(np.float64)


def _combined(function: Any, a: Array, b: Array, x: Tensor) -> Array:
    size = dims.product(np.broadcast_shapes(a.shape, b.shape))
    require(size in (a.size, b.size), "the constants broadcast to a larger one")
    with np.errstate(all="ignore"):
        result = np.asarray(function(a, b)).astype(x.dtype)
    if x.dtype in dtypes.FLOATS:
        require(np.isfinite(result).all(), "the constant would overflow")
    return result


def _peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _sum(a: Array, b: Array, x: Tensor) -> Array:
    total = _combined(np.add, a, b, x)
    keeps_digits = max(_peak(a), _peak(b)) <= _CANCELLATION * _peak(total)
    require(keeps_digits or x.dtype in dtypes.INTEGERS, "the constants cancel")
    return total


def _product(a: Array, b: Array, x: Tensor) -> Array:
    total = _combined(np.multiply, a, b, x)
    if x.dtype in dtypes.FLOATS:
        vanishes = (np.abs(total) < np.finfo(x.dtype).tiny) & (a != 0) & (b != 0)
        require(not vanishes.any(), "the constant would underflow")
    return total


@rule(shifted(shifted(_REGROUPABLE, "a").named("between"), "b"))
@rounds_differently
def merge_shifts(x: Tensor, between: Tensor, **found: Any) -> Any:
    """(x + a) + b = x + (a + b)"""
    require(only_reader(between.ir), "the first sum is needed elsewhere too")
    return x + _sum(shift_of(found, "a"), shift_of(found, "b"), x)


@rule(scaled(scaled(_REGROUPABLE, "a").named("between"), "b"))
@rounds_differently
def merge_scales(x: Tensor, between: Tensor, **found: Any) -> Any:
    """(x * a) * b = x * (a * b)"""
    require(only_reader(between.ir), "the first product is needed elsewhere too")
    return x * _product(factor_of(found, "a"), factor_of(found, "b"), x)


_SHIFTED_THEN_SCALED = scaled(shifted(_REGROUPABLE.named("start"), "a").named("total"), "b")


@rule(
    any_of(
        shifted(_SHIFTED_THEN_SCALED.named("product"), "c"),
        scaled(shifted(scaled(_REGROUPABLE, "z").named("product"), "a").named("total"), "b"),
    )
)
@rounds_differently
def merge_affine_chain(x: Tensor, total: Tensor, product: Tensor, **found: Any) -> Any:
    """(x + a) * b + c, and (x * z + a) * b, are each one product and one sum"""
    require(only_reader(total.ir) and only_reader(product.ir), "a step is needed elsewhere too")
    factor = factor_of(found, "b")
    shift = _product(shift_of(found, "a"), factor, x)
    if found["start"] is None:
        return x * _product(factor_of(found, "z"), factor, x) + shift
    last = shift_of(found, "c")
    require(_peak(shift) <= _CANCELLATION * _peak(last), "the last addend would lose its digits")
    return x * factor.astype(x.dtype) + _sum(shift, last, x)
