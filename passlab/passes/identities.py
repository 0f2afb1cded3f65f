"""Nodes that give back their input."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from passlab.graph.structure import use_count
from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, any_of, const, op, optional, require, var


@rule(op.Identity(var.x))
def remove_identity(x: Tensor) -> Any:
    """Identity(x) = x"""
    return x


@rule(op.Dropout(var.x, optional(var.r), training_mode=var.training, **var.settings))
def remove_dropout(x: Tensor, training: Any, settings: dict[str, Any], node: ir.Node) -> Any:
    """Dropout(x) = x, outside training"""
    require(training in (None, False, (False,)), "it is in training mode")
    require(not any(map(use_count, node.outputs[1:])), "its mask is used")
    return x


@rule(op.Cast(var.x, to=var.to, **var.settings))
def remove_cast(x: Tensor, to: int) -> Any:
    """Cast(x) = x, where x already has the type"""
    require(dtypes.to_onnx(x.dtype) == to, "it changes the type")
    return x


@rule(op.CastLike(var.x, var.like, **var.settings))
def resolve_cast_like(x: Tensor, like: Tensor, settings: dict[str, Any]) -> Any:
    """CastLike(x, like) = Cast(x), where the type of `like` is known"""
    return op.Cast(x, to=like.dtype, **settings)


@rule(
    any_of(
        op.Reshape(var.x, var.shape, **var.settings),
        op.Expand(var.x, var.shape),
        op.Tile(var.x, var.shape),
        op.Flatten(var.x, **var.settings),
        op.Concat(var.x, **var.settings),
    ).named("y")
)
def remove_reshape(x: Tensor, y: Tensor) -> Any:
    """Reshape(x) = x where the shape stays, and likewise Expand, Tile, Flatten and Concat"""
    require(x.shape == y.shape, "it changes the shape")
    return x


@rule(op.Slice(var.x, *var.bounds, **var.settings).named("y"))
def remove_slice(x: Tensor, y: Tensor, node: ir.Node, graph: Rewriter) -> Any:
    """Slice(x) = x, where it takes everything in order"""
    require(x.shape == y.shape, "it changes the shape")
    steps = getattr(graph.operator(node), "steps", (0,))
    require(all(step > 0 for step in steps or ()), "it may reverse an axis")
    return x


def _is_all(number: int) -> Any:
    def test(array: Array) -> bool:
        # Looking at one element first spares reading a large weight.
        return bool(array.size and array.flat[0] == number and (array == number).all())

    return const.c.where(test)


@rule(
    any_of(
        var.x + _is_all(0),
        var.x - _is_all(0),
        var.x * _is_all(1),
        var.x / _is_all(1),
        var.x ** _is_all(1),
        var.x & _is_all(True),
        var.x | _is_all(False),
    ).named("y")
)
def remove_neutral_operand(x: Tensor, c: Array, y: Tensor) -> Any:
    """x + 0 = x * 1 = x, and likewise Sub, Div, Pow, And and Or"""
    require(c.ndim == 0 or x.shape == y.shape, "the constant enlarges the result")
    return x


@rule(op.Transpose(op.Transpose(var.x, perm=var.p), perm=var.q))
def merge_transposes(x: Tensor, p: tuple[int, ...], q: tuple[int, ...]) -> Any:
    """Two Transposes are one"""
    return op.Transpose(x, perm=[p[axis] for axis in q])


@rule(op.Transpose(var.x, perm=var.perm))
def remove_transpose(x: Tensor, perm: tuple[int, ...]) -> Any:
    """Transpose(x) = x, where no axis moves"""
    require(list(perm) == sorted(perm), "it moves an axis")
    return x
