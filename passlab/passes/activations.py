"""Recognizing activations that were exported as arithmetic."""

from __future__ import annotations

import math
from typing import Any

from passlab.ops.facts import Array
from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, require, var

_X = var.x.where(dtype=FUSABLE)


def _half_of_x_times(gate: Term) -> Term:
    return any_of(0.5 * _X * (1 + gate), _X * (1 + gate) / 2, _X * (0.5 + 0.5 * gate))


@rule(_half_of_x_times(op.Erf(any_of(_X / math.sqrt(2), _X * math.sqrt(0.5)))), needs_opset=20)
@rounds_differently
def fuse_gelu(x: Tensor) -> Any:
    """x / 2 * (1 + erf(x / sqrt(2))) = Gelu(x)"""
    return op.Gelu(x)


_CUBIC = any_of(0.044715 * _X**3, 0.044715 * _X * _X * _X)


@rule(_half_of_x_times(op.Tanh(math.sqrt(2 / math.pi) * (_X + _CUBIC))), needs_opset=20)
@rounds_differently
def fuse_gelu_tanh(x: Tensor) -> Any:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) = Gelu(x, approximate="tanh")"""
    return op.Gelu(x, approximate="tanh")


@rule(op.Gelu(_X), enabled=False, tolerance=1e-2)
def approximate_gelu(x: Tensor) -> Any:
    """Gelu(x) is close to Gelu(x, approximate="tanh"). This is lossy"""
    return op.Gelu(x, approximate="tanh")


@rule(_X * op.Sigmoid(any_of(_X * const.alpha.scalar, _X)), needs_opset=24)
@rounds_differently
def fuse_swish(x: Tensor, alpha: Array) -> Any:
    """x * sigmoid(alpha * x) = Swish(x)"""
    return op.Swish(x, alpha=1.0 if alpha is None else float(alpha))


_RELU6 = op.Clip(_X + 3, 0, 6)


@rule(any_of(_RELU6 / 6, _RELU6 * (1 / 6)))
@rounds_differently
def fuse_hard_sigmoid(x: Tensor) -> Any:
    """clip(x + 3, 0, 6) / 6 = HardSigmoid(x)"""
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@rule(any_of(_X * _RELU6 / 6, _X * _RELU6 * (1 / 6)))
@rounds_differently
def fuse_hard_gate(x: Tensor) -> Any:
    """x * clip(x + 3, 0, 6) / 6 = x * HardSigmoid(x)"""
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@rule(_X * op.HardSigmoid(_X, alpha=1 / 6, beta=0.5), needs_opset=14)
@rounds_differently
def fuse_hard_swish(x: Tensor) -> Any:
    """x * HardSigmoid(x) = HardSwish(x)"""
    return op.HardSwish(x)


@rule(op.Log(op.Exp(_X) + 1))
@rounds_differently
def fuse_softplus(x: Tensor) -> Any:
    """log(exp(x) + 1) = Softplus(x)"""
    return op.Softplus(x)


@rule(_X * op.Tanh(op.Softplus(_X)), needs_opset=18)
@rounds_differently
def fuse_mish(x: Tensor) -> Any:
    """x * tanh(softplus(x)) = Mish(x)"""
    return op.Mish(x)


@rule(any_of(1 / (1 + op.Exp(-_X)), op.Reciprocal(1 + op.Exp(-_X))))
@rounds_differently
def fuse_sigmoid(x: Tensor) -> Any:
    """1 / (1 + exp(-x)) = Sigmoid(x)"""
    return op.Sigmoid(x)


_SLOPED = _X * const.slope.scalar


@rule(any_of(op.Where(any_of(_X > 0, _X >= 0), _X, _SLOPED), op.Max(_X, _SLOPED).named("larger")))
def fuse_leaky_relu(x: Tensor, slope: Array, larger: Tensor | None) -> Any:
    """where(x > 0, x, slope * x) = LeakyRelu(x)"""
    require(larger is None or 0 < slope <= 1, "the slope is not between 0 and 1")
    return op.LeakyRelu(x, alpha=float(slope))


_EXPONENTIAL = op.Exp(_X - op.ReduceMax(_X, axes=var.axes))


@rule(_EXPONENTIAL / op.ReduceSum(_EXPONENTIAL, axes=var.also))
@rounds_differently
def fuse_softmax(x: Tensor, axes: Any, also: Any, graph: Rewriter) -> Any:
    """exp(x - max) / sum(exp(x - max)) = Softmax(x)"""
    require(axes and also and len(axes) == len(also) == 1, "it is not over one axis")
    axis = axes[0] % x.rank
    require(axis == also[0] % x.rank, "the maximum and the sum are over different axes")
    require(graph.opset >= 13 or axis == x.rank - 1, "Softmax flattens before opset 13")
    return op.Softmax(x, axis=axis)
