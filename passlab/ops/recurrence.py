"""RNN, GRU and LSTM. The inputs of all time steps are projected in one product."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from passlab.core import dims
from passlab.ops.base import Operator
from passlab.ops.elementwise import PIECEWISE, TRANSCENDENTAL
from passlab.ops.facts import Array, Fact
from passlab.ops.products import matmul

Activation = Callable[[Array], Array]

_FORMULAS = {
    **TRANSCENDENTAL,
    **PIECEWISE,
    "Affine": lambda xp, x, *, alpha, beta: alpha * x + beta,
    "ScaledTanh": lambda xp, x, *, alpha, beta: alpha * xp.tanh(beta * x),
}
# The activations that a layer may name, with the defaults of their parameters.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}
_SPELLINGS = {name.lower(): name for name in _ACTIVATIONS}


class Recurrent(Operator, abstract=True):
    since = 7
    usual_activations: ClassVar[tuple[str, ...]]
    states: ClassVar[int] = 1
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None
    direction: str
    hidden_size: int | None = None
    layout: int = 0

    def cell(self, xp: Any, functions: list[Activation], r: Array, *rest: Array) -> Any:
        """Given the recurrent weights, their bias and any peepholes, returns a function from
        one step's projected input and the states to the next states."""
        raise NotImplementedError

    def is_supported(self) -> bool:
        return all(name.lower() in _SPELLINGS for name in self.activations)

    def infer(self, x: Fact, w: Fact, r: Fact, *optional: Any) -> list[Fact]:
        steps, batch, width = x.shape
        if dims.equal(width, w.shape[2]) is False:
            raise ValueError(f"an input of {x} does not fit weights of {w}")
        ways, size = 2 if self.direction == "bidirectional" else 1, self.hidden_size or r.shape[2]
        if self.layout:
            whole, last = (steps, batch, ways, size), (steps, ways, size)
        else:
            whole, last = (steps, ways, batch, size), (ways, batch, size)
        return [Fact(x.dtype, whole), *(Fact(x.dtype, last) for _ in range(self.states))]

    def clipped(self, xp: Any, x: Array) -> Array:
        return x if self.clip is None else xp.clip(x, -self.clip, self.clip)

    def _functions(self, xp: Any) -> list[Activation]:
        given = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        functions: list[Activation] = []
        for spelling in self.activations or self.usual_activations * 2:
            name = _SPELLINGS[spelling.lower()]
            values = {key: next(given[key], usual) for key, usual in _ACTIVATIONS[name].items()}
            functions.append(functools.partial(_FORMULAS[name], xp, **values))
        return functions

    def array(self, xp: Any, x: Array, w: Array, r: Array, *optional: Array) -> list[Array]:
        bias, lengths, *initial, peepholes = (*optional, *[None] * 5)[:5]
        if self.layout:
            x, *initial = (a if a is None else a.transpose((1, 0, 2)) for a in (x, *initial))
        (steps, batch, _), (ways, gates, size) = x.shape, r.shape
        if lengths is not None and ((lengths < 0) | (lengths > steps)).any():
            raise IndexError("a sequence length is out of range")
        bias = xp.zeros((ways, 2 * gates), x.dtype) if bias is None else bias
        y = xp.zeros((steps, ways, batch, size), x.dtype)
        finals = xp.zeros((self.states, ways, batch, size), x.dtype)
        functions, each = self._functions(xp), len(self.usual_activations)
        for way in range(ways):
            projected = matmul(xp, x, w[way].T) + bias[way, :gates]
            own = functions[way * each :][:each]
            peeps = None if peepholes is None else peepholes[way]
            advance = self.cell(xp, own, r[way].T, bias[way, gates:], peeps)
            pairs = zip(initial, finals[:, way], strict=False)
            states = [zeros if given is None else given[way] for given, zeros in pairs]
            for t in range(steps)[:: -1 if way or self.direction == "reverse" else 1]:
                following = advance(projected[t], *states)
                if lengths is None:
                    states, y[t, way] = following, following[0]
                else:
                    active = (t < lengths)[:, None]
                    y[t, way] = xp.where(active, following[0], 0)
                    states = [
                        xp.where(active, *pair) for pair in zip(following, states, strict=True)
                    ]
            finals[:, way] = xp.stack(states)
        if self.layout:
            return [y.transpose((2, 0, 1, 3)), *finals.transpose((0, 2, 1, 3))]
        return [y, *finals]

    def flops(self, operands: Any, results: Any) -> Any:
        x, w, r = operands[:3]
        return dims.product((2, *x[:2], *w[:2], w[2] + r[2]))


class RNN(Recurrent):
    usual_activations = ("Tanh",)

    def cell(self, xp: Any, functions: list[Activation], r: Array, *rest: Array) -> Any:
        return lambda x, h: [functions[0](self.clipped(xp, x + h @ r + rest[0]))]


class GRU(Recurrent):
    usual_activations = ("Sigmoid", "Tanh")
    linear_before_reset: int

    def cell(self, xp: Any, functions: list[Activation], r: Array, *rest: Array) -> Any:
        (gate, candidate), bias, size = functions, rest[0], len(r)
        gating, proposing = slice(2 * size), slice(2 * size, None)

        def advance(x: Array, h: Array) -> list[Array]:
            gates = gate(self.clipped(xp, x[:, gating] + h @ r[:, gating] + bias[gating]))
            keep, reset = gates[:, :size], gates[:, size:]
            if self.linear_before_reset:
                memory = reset * (h @ r[:, proposing] + bias[proposing])
            else:
                memory = (reset * h) @ r[:, proposing] + bias[proposing]
            return [(1 - keep) * candidate(self.clipped(xp, x[:, proposing] + memory)) + keep * h]

        return advance


class LSTM(Recurrent):
    usual_activations = ("Sigmoid", "Tanh", "Tanh")
    states = 2
    input_forget: int

    def cell(self, xp: Any, functions: list[Activation], r: Array, *rest: Array) -> Any:
        (gating, candidate, output), (bias, peepholes), size = functions, rest, len(r)

        def gate(sums: Array, number: int, c: Array) -> Array:
            part = slice(number * size, (number + 1) * size)
            total = sums[:, part] if peepholes is None else sums[:, part] + peepholes[part] * c
            return gating(self.clipped(xp, total))

        def advance(x: Array, h: Array, c: Array) -> list[Array]:
            sums = x + h @ r + bias  # For the input, output and forget gates, and the candidate.
            admit = gate(sums, 0, c)
            keep = 1 - admit if self.input_forget else gate(sums, 2, c)
            c = keep * c + admit * candidate(self.clipped(xp, sums[:, 3 * size :]))
            return [gate(sums, 1, c) * output(c), c]

        return advance
