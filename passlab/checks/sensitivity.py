"""Telling a wrong result from rounding that the model itself amplifies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passlab.checks.agreement import is_float, relative_error
from passlab.checks.inputs import Inputs
from passlab.checks.oracle import Oracle, stand_in
from passlab.graph.model import Model
from passlab.graph.structure import is_op
from passlab.graph.weights import tensor_of
from passlab.ops import dtypes
from passlab.ops.evaluation import QUANTIZERS

# An error is put down to rounding if it is within this many times the effect of one rounding of
# the inputs, and is not gross.
NOISE_MARGIN, _MOST_NOISE = 8, 0.05
# How often tensors that disagree are left out, since a sound pass may reuse a name.
_RETRIES = 3
_NOISY = "The first model's outputs move as much when the numbers that go into it are rounded."
_NUDGED_ELEMENTS = 1 << 16


def computed(model: Model) -> dict[str, ir.Node]:
    """The main graph's intermediate tensors in order, each with its node."""
    nodes = (node for node in model.ir.graph if not is_op(node, "Constant"))
    return {value.name: node for node in nodes for value in node.outputs if value.name}


def nudged(inputs: Inputs) -> Inputs:
    """Each float moved by about one rounding. Whole numbers are exact, and stay."""
    rng, moved = np.random.default_rng(0), {}
    for name, x in inputs.items():
        if is_float(x):
            step = rng.choice([-1, 1], x.shape) * dtypes.epsilon(x.dtype) * (x != np.round(x))
            moved[name] = np.asarray(x * (1 + step)).astype(x.dtype)
    return moved


def shaken(model: Model) -> Model:
    """A copy with its smaller weights nudged. A model of token ids has no other floats."""
    copy = model.ir.clone()
    stored = {name: value.const_value for name, value in copy.graph.initializers.items()}
    arrays = {
        name: x.numpy()
        for name, x in stored.items()
        if x is not None and x.size <= _NUDGED_ELEMENTS
    }
    for name, array in nudged(arrays).items():
        copy.graph.initializers[name].const_value = tensor_of(array)
    return Model(copy, model.name)


def _quantized(model: Model) -> set[str]:
    read = (n.inputs[0] for n in model.ir.graph if n.op_type in QUANTIZERS or is_op(n, "Round"))
    return {str(value.name) for value in read if value} & computed(model).keys()


@dataclass
class Discrepancy:
    """Two models whose outputs differ on these inputs. `want` has those of the first."""

    first: Model
    second: Model
    runtime: str
    inputs: Inputs
    want: Inputs
    tolerance: float

    def excuse(self, errors: Mapping[str, float]) -> str | None:
        """Why the errors of these outputs are still only rounding, if they are."""
        if (cuts := _quantized(self.first) & _quantized(self.second)) and self._agree_between(cuts):
            return "Quantizers amplify rounding here. The models agree from each to the next."
        if not self._is_like_noise(errors):
            return None
        if max(errors.values()) <= _MOST_NOISE and not cuts:
            return _NOISY
        shared = computed(self.first).keys() & computed(self.second).keys()
        if self._agree_between(shared - self.want.keys(), _RETRIES):
            return f"{_NOISY} The models agree from each tensor that they share to the next."
        return None

    def _is_like_noise(self, errors: Mapping[str, float]) -> bool:
        if math.inf in errors.values():
            return False
        moved = nudged(self.inputs)
        oracle = Oracle(self.first if moved else shaken(self.first), self.runtime)
        near = oracle({**self.inputs, **moved})
        noise = {name: relative_error(near[name], self.want[name]) for name in errors}
        return all(error <= NOISE_MARGIN * noise[name] < math.inf for name, error in errors.items())

    def _agree_between(self, cuts: set[str], retries: int = 0) -> bool:
        """Gives the second model the first one's tensor at each cut, so that no error builds up."""
        exact = Oracle(self.first, self.runtime, exposed=cuts)(self.inputs)
        cuts = {name for name in cuts if is_float(exact[name])}
        for _ in range(retries + 1):
            given = {stand_in(name): exact[name] for name in cuts}
            second = Oracle(self.second, self.runtime, self.first, overridden=cuts)
            got = second({**self.inputs, **given})
            wrong = {n for n in got if relative_error(got[n], exact[n]) > self.tolerance}
            if wrong.isdisjoint(cuts):
                break
            cuts -= wrong
        return not wrong
