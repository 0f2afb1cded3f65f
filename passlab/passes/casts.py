"""Casts that change nothing, or whose work the next Cast repeats."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, op, require, var


@rule(op.Cast(var.x, to=var.to, **var.settings), examples=[{"x": (3,), "to": 1}])
def remove_cast(x: Tensor, to: int) -> Any:
    """Cast(x) = x, where x already has the type"""
    require(dtypes.to_onnx(x.dtype) == to, "it changes the type")
    return x


@rule(op.CastLike(var.x, var.like, **var.settings))
def resolve_cast_like(x: Tensor, like: Tensor, settings: dict[str, Any]) -> Any:
    """CastLike(x, like) = Cast(x), where the type of `like` is known"""
    return op.Cast(x, to=like.dtype, **settings)


def _holds_all(wide: dtypes.DType, narrow: dtypes.DType) -> bool:
    if narrow in dtypes.INTEGERS and wide in dtypes.FLOATS:
        return dtypes.limits(narrow)[1] * dtypes.epsilon(wide) <= 2
    return narrow == dtypes.BOOL or bool(np.can_cast(narrow, wide))


@rule(
    op.Cast(op.Cast(var.x, to=var.via).named("between"), to=var.to).named("y"),
    examples=[{"x": (3,), "via": 11, "to": 10}],
)
def merge_casts(x: Tensor, between: Tensor, y: Tensor) -> Any:
    """Cast(Cast(x)) = Cast(x), where the first loses nothing"""
    require({x.dtype, between.dtype, y.dtype} <= dtypes.ORDINARY, "a type is an unusual one")
    require(_holds_all(between.dtype, x.dtype), "the first Cast loses information")
    return x if x.dtype == y.dtype else op.Cast(x, to=y.dtype)
