"""Nodes that give back their input."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from passlab.graph.structure import use_count
from passlab.ops.facts import Array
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


@rule(
    any_of(
        *(f(var.x) for f in (op.Sum, op.Mean, op.Max, op.Min)),
        op.Split(var.x, *var.sizes, **var.how),
    ),
    examples=["(float[3] x) => (y) { t = Sum(x) y = Neg(t) }"],
)
def remove_single_operand(x: Tensor, node: ir.Node) -> Any:
    """Sum(x) = x, and likewise Mean, Max, Min and a Split into one part"""
    require(len(node.outputs) == 1, "it has several parts")
    return x


@rule(
    any_of(op.MaxPool(var.x, **var.settings), op.AveragePool(var.x, **var.settings)),
    examples=["(float[1,2,3] x) => (y) { t = MaxPool<kernel_shape=[1]>(x) y = Neg(t) }"],
)
def remove_unit_pool(x: Tensor, settings: dict[str, Any]) -> Any:
    """Pooling over windows of one element changes nothing"""
    sizes = {*settings["kernel_shape"], *settings.get("strides", ())}
    require(sizes == {1} and not any(settings.get("pads", ())), "the windows are not single")
    return x


_NEUTRAL: dict[str, float] = {"Add": 0, "Sub": 0, "Or": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_NEUTRAL |= {"Max": -math.inf, "Min": math.inf}


def _is_all(number: float) -> Any:
    def test(array: Array) -> bool:
        # Looking at one element first spares reading a large weight.
        return bool(array.size and array.flat[0] == number and (array == number).all())

    return const.c.where(test)


@rule(any_of(*(getattr(op, name)(var.x, _is_all(n)) for name, n in _NEUTRAL.items())).named("y"))
def remove_neutral_operand(x: Tensor, c: Array, y: Tensor) -> Any:
    """x + 0 = x * 1 = x, and likewise Sub, Div, Pow, And, Or, Max and Min"""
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
