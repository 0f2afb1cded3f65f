"""Recognizing activations that were exported as arithmetic."""

from __future__ import annotations

import math
from typing import Any

from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, op, var

_X = var.x


def _half_of_x_times(gate: Term) -> Term:
    return any_of(0.5 * _X * (1 + gate), _X * (1 + gate) / 2, _X * (0.5 + 0.5 * gate))


@rule(_half_of_x_times(op.Erf(any_of(_X / math.sqrt(2), _X * math.sqrt(0.5)))))
def fuse_gelu(x: Tensor) -> Any:
    """x / 2 * (1 + erf(x / sqrt(2))) = Gelu(x)"""
    return op.Gelu(x)


_CUBIC = any_of(0.044715 * _X**3, 0.044715 * _X * _X * _X)


@rule(_half_of_x_times(op.Tanh(math.sqrt(2 / math.pi) * (_X + _CUBIC))))
def fuse_gelu_tanh(x: Tensor) -> Any:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) = Gelu(x, approximate="tanh")"""
    return op.Gelu(x, approximate="tanh")
