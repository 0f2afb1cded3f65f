"""Operators that work on each position alone. Most are one row of a table."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator
from passlab.ops.facts import Array, Fact


class Elementwise(Operator, abstract=True):
    kind = Kind.ELEMENTWISE
    needs_ranks = False

    def result_type(self, *operands: Fact) -> Any:
        return operands[0].dtype

    def infer(self, *operands: Any) -> Fact:
        shapes = [x.shape for x in operands if x is not None]
        shape = None if None in shapes else dims.broadcast_shapes(*shapes)
        return Fact(self.result_type(*operands), shape)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product(results[0])


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _softplus(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def gelu(xp: Any, x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))


def _is_inf(xp: Any, x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return xp.isinf(x) & xp.where(x > 0, bool(detect_positive), bool(detect_negative))


def _same_name(function: str) -> Callable[..., Array]:
    return lambda xp, *operands: getattr(xp, function)(*operands)


# Keyword-only parameters are attributes, with the defaults of ONNX's schema.
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": lambda xp, a, b: a + b,
    "Sub": lambda xp, a, b: a - b,
    "Mul": lambda xp, a, b: a * b,
    "Div": lambda xp, a, b: a / b if a.dtype.kind == "f" else xp.truncate_divide(a, b),
    "Mod": lambda xp, a, b, *, fmod: xp.fmod(a, b) if fmod else xp.remainder(a, b),
    "Neg": lambda xp, x: -x,
    "Reciprocal": lambda xp, x: 1 / x,
    "Sum": lambda xp, *xs: functools.reduce(operator.add, xs),
    "Mean": lambda xp, *xs: functools.reduce(operator.add, xs) / len(xs),
    "Max": lambda xp, *xs: functools.reduce(xp.maximum, xs),
    "Min": lambda xp, *xs: functools.reduce(xp.minimum, xs),
    "BitwiseAnd": lambda xp, a, b: a & b,
    "BitwiseOr": lambda xp, a, b: a | b,
    "BitwiseXor": lambda xp, a, b: a ^ b,
    "BitwiseNot": lambda xp, x: ~x,
    "BitShift": lambda xp, a, b, *, direction: a << b if direction == "LEFT" else a >> b,
    "Round": _same_name("rint"),
    **{name: _same_name(name.lower()) for name in ("Abs", "Sign", "Floor", "Ceil", "Sqrt", "Erf")},
}
TRANSCENDENTAL: dict[str, Callable[..., Array]] = {
    **{name: _same_name(name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p")},
    **{name: _same_name(name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{
        f"A{name}": _same_name(f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Gelu": gelu,
    "Swish": lambda xp, x, *, alpha: x * _sigmoid(xp, x if alpha == 1 else alpha * x),
    "SwiGLU": lambda xp, a, b, *, alpha: a * _sigmoid(xp, alpha * a) * b,
    "GeGLU": lambda xp, a, b, *, approximate: gelu(xp, a, approximate=approximate) * b,
    "Mish": lambda xp, x: x * xp.tanh(_softplus(xp, x)),
    "Elu": lambda xp, x, *, alpha: xp.where(x < 0, alpha * xp.expm1(x), x),
    "Celu": lambda xp, x, *, alpha: xp.where(x < 0, alpha * xp.expm1(x / alpha), x),
    "Selu": lambda xp, x, *, alpha, gamma: gamma * xp.where(x <= 0, alpha * xp.expm1(x), x),
}
PIECEWISE: dict[str, Callable[..., Array]] = {
    "Relu": lambda xp, x: xp.maximum(x, 0),
    "LeakyRelu": lambda xp, x, *, alpha: xp.where(x < 0, alpha * x, x),
    "PRelu": lambda xp, x, slope: xp.where(x < 0, slope * x, x),
    "ThresholdedRelu": lambda xp, x, *, alpha: xp.where(x > alpha, x, 0),
    "HardSigmoid": lambda xp, x, *, alpha, beta: xp.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda xp, x: x * xp.clip(x / 6 + 0.5, 0, 1),
    "Softsign": lambda xp, x: x / (1 + xp.abs(x)),
    "Shrink": lambda xp, x, *, bias, lambd: xp.where(
        x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0)
    ),
}
PREDICATES: dict[str, Callable[..., Array]] = {
    "Equal": lambda xp, a, b: a == b,
    "Less": lambda xp, a, b: a < b,
    "LessOrEqual": lambda xp, a, b: a <= b,
    "Greater": lambda xp, a, b: a > b,
    "GreaterOrEqual": lambda xp, a, b: a >= b,
    "And": lambda xp, a, b: a & b,
    "Or": lambda xp, a, b: a | b,
    "Xor": lambda xp, a, b: a ^ b,
    "Not": lambda xp, x: ~x,
    "IsNaN": _same_name("isnan"),
    "IsInf": _is_inf,
}


class Formula(Elementwise, abstract=True):
    """An operator that is a row of one of the tables above."""

    formula: ClassVar[Callable[..., Array]]
    keywords: ClassVar[tuple[str, ...]]

    def result_type(self, *operands: Fact) -> Any:
        return dtypes.BOOL if self.name in PREDICATES else operands[0].dtype

    def array(self, xp: Any, *operands: Array) -> Array:
        attributes = {name: getattr(self, name) for name in self.keywords}
        return type(self).formula(xp, *operands, **attributes)


for _name, _formula in (ARITHMETIC | TRANSCENDENTAL | PIECEWISE | PREDICATES).items():
    _keywords = tuple(inspect.getfullargspec(_formula).kwonlyargs)
    _members = {"formula": _formula, "keywords": _keywords}
    type(_name, (Formula,), {**_members, "__annotations__": dict.fromkeys(_keywords, Any)})


class Pow(Elementwise):
    def array(self, xp: Any, x: Array, exponent: Array) -> Array:
        known = xp.known_scalar(exponent)
        if known in (2, 3) and exponent.ndim <= x.ndim:
            return x * x if known == 2 else x * x * x
        return xp.power(x, exponent.astype(x.dtype) if x.dtype.kind == "f" else exponent)


class Where(Elementwise):
    def result_type(self, *operands: Fact) -> Any:
        return operands[1].dtype

    def array(self, xp: Any, condition: Array, a: Array, b: Array) -> Array:
        return xp.where(condition, a, b)


class Clip(Elementwise):
    # The bounds are attributes before opset 11. As inputs they may vary, so they are operands.
    never_parameters = ("min", "max")
    min: float | None = None
    max: float | None = None

    def infer(self, x: Fact, *bounds: Any) -> Fact:
        return Fact(x.dtype, x.shape)

    def array(self, xp: Any, x: Array, low: Array = None, high: Array = None) -> Array:
        for bound, attribute, limit in ((low, self.min, xp.maximum), (high, self.max, xp.minimum)):
            if bound is not None:
                x = limit(x, bound.reshape(()))
            elif attribute is not None:
                x = limit(x, attribute)
        return x


class Casting(Elementwise, abstract=True):
    narrow_types = True
    saturate: int = 1
    round_mode: str = "up"

    def fitted(self, xp: Any, x: Array, dtype: dtypes.DType) -> Array:
        """`x`, changed so that a plain conversion to `dtype` gives what ONNX asks for."""
        if x.dtype in dtypes.NARROW:
            x = x.astype(dtypes.FLOAT32)
        if dtype not in dtypes.MINIFLOATS:
            return x
        x = x if x.dtype in dtypes.FLOATS else x.astype(dtypes.FLOAT32)
        largest = dtypes.largest_finite(dtype)
        if dtype == dtypes.POWER_OF_TWO:
            fraction, exponent = xp.frexp(
                xp.clip(xp.abs(x.astype(dtypes.FLOAT64)), 1 / largest, None)
            )
            carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75}.get(self.round_mode, 0)
            x = xp.where(xp.isfinite(x), xp.ldexp(1.0, exponent - 1 + carry), xp.abs(x))
        return xp.clip(x, -largest, largest) if self.saturate else x


class Cast(Casting):
    since = 6
    to: int

    def result_type(self, *operands: Fact) -> Any:
        return dtypes.from_onnx(self.to)

    def array(self, xp: Any, x: Array) -> Array:
        return self.fitted(xp, x, dtypes.from_onnx(self.to))


class CastLike(Casting):
    def infer(self, x: Fact, like: Fact) -> Fact:
        return Fact(like.dtype, x.shape)

    def array(self, xp: Any, x: Array, like: Array) -> Array:
        return self.fitted(xp, x, like.dtype)


def _truncated_quotient(a: dims.Dim, b: dims.Dim) -> dims.MaybeDim:
    if dims.nonnegative(a) and dims.nonnegative(b):
        return dims.floor_divide(a, b)
    return dims.exact_quotient(a, b)


def _remainder(a: dims.Dim, b: dims.Dim) -> dims.MaybeDim:
    quotient = dims.floor_divide(a, b) if dims.nonnegative(a) and dims.nonnegative(b) else None
    return None if quotient is None else a - quotient * b


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _known(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *items: None if None in items else function(*items)


# The same operators on one element of a shape tensor, where None is an unknown element.
SYMBOLIC: dict[str, Any] = {
    "Add": _known(operator.add),
    "Sub": _known(operator.sub),
    "Mul": _known(operator.mul),
    "Div": _known(_truncated_quotient),
    "Mod": _known(_remainder),
    "Neg": _known(operator.neg),
    "Abs": lambda x: x if dims.nonnegative(x) else None,
    "Max": lambda *xs: functools.reduce(dims.maximum, xs),
    "Min": lambda *xs: functools.reduce(dims.minimum, xs),
    "Equal": dims.equal,
    "Less": dims.less,
    "Greater": lambda a, b: dims.less(b, a),
    "LessOrEqual": lambda a, b: _negated(dims.less(b, a)),
    "GreaterOrEqual": lambda a, b: _negated(dims.less(a, b)),
    "Not": _negated,
    "And": lambda a, b: False if False in (a, b) else a and b,
    "Or": lambda a, b: True if True in (a, b) else None if None in (a, b) else False,
    "Where": lambda condition, a, b: a if a == b or condition else None if condition is None else b,
}
