"""Whether a variant computes what the baseline does."""

from __future__ import annotations

import math

from passlab.checks.agreement import TOLERANCES, tolerance_for, worst_error
from passlab.checks.verification import verify
from passlab.devices.device import Arrays
from passlab.experiments.contestants import Contestant
from passlab.graph.structure import all_nodes
from passlab.ops.evaluation import RANDOM

_QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
_MOST_QUANTIZED_ERROR = 0.05


def agreement(
    baseline: Contestant,
    control: Contestant,
    other: Contestant,
    inputs: Arrays,
    tolerance: float | None,
) -> tuple[float, bool]:
    """The error of `other`, and whether it agrees. `control` is a second run of the baseline.

    Outputs that are drawn at random cannot be compared, and quantizers amplify rounding. There it
    is `verify` that decides, on the models behind the variants.
    """
    operators = {n.op_type for n in all_nodes(baseline.model.ir.graph)} if baseline.model else set()
    is_training = "Dropout" in operators and worst_error(control.outputs, baseline.outputs) > 0
    if is_training or operators & RANDOM:
        return math.nan, _models_agree(baseline, other, inputs, tolerance)
    error = worst_error(other.outputs, baseline.outputs)
    if tolerance is not None:
        return error, error <= tolerance
    if error <= TOLERANCES["fp32"] or error <= max(map(_rounding, (baseline, other))):
        return error, True
    is_excusable = bool(operators & _QUANTIZERS) and error <= _MOST_QUANTIZED_ERROR
    return error, is_excusable and _models_agree(baseline, other, inputs, None)


def _rounding(each: Contestant) -> float:
    return max(TOLERANCES[each.precision or "fp32"], tolerance_for(each.model) if each.model else 0)


def _models_agree(a: Contestant, b: Contestant, inputs: Arrays, tolerance: float | None) -> bool:
    return b.model is not None and bool(verify(a.model, b.model, inputs, tolerance=tolerance))
