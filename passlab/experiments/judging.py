"""Whether a variant computes what the baseline does."""

from __future__ import annotations

import math

from passlab.checks.agreement import TOLERANCES, tolerance_for, worst_error
from passlab.checks.sensitivity import NOISE_MARGIN
from passlab.checks.verification import Verdict, verify
from passlab.devices.device import Arrays
from passlab.experiments.contestants import Contestant
from passlab.graph.structure import all_nodes
from passlab.ops.evaluation import QUANTIZERS, RANDOM

_MOST_QUANTIZED_ERROR = 0.05


def agreement(
    baseline: Contestant,
    control: Contestant,
    other: Contestant,
    inputs: Arrays,
    tolerance: float | None,
) -> tuple[float, bool]:
    """The error of `other`, and whether it agrees. `control` is a second run of the baseline.

    Outputs that are drawn at random cannot be compared, and some models amplify rounding. There it
    is `verify` that decides, on the models behind the variants.
    """
    operators = {n.op_type for n in all_nodes(baseline.model.ir.graph)} if baseline.model else set()
    is_training = "Dropout" in operators and worst_error(control.outputs, baseline.outputs) > 0
    if is_training or operators & RANDOM:
        return math.nan, bool(_verdict(baseline, other, inputs, tolerance))
    error = worst_error(other.outputs, baseline.outputs)
    if tolerance is not None:
        return error, error <= tolerance
    if error <= TOLERANCES["fp32"] or error <= max(map(_rounding, (baseline, other))):
        return error, True
    if operators & QUANTIZERS and error <= _MOST_QUANTIZED_ERROR:
        return error, bool(_verdict(baseline, other, inputs, None))
    # The graphs say nothing about a program that does not run its graph as written.
    is_plain = all(
        (each.optimize, each.precision) == ("none", "fp32") for each in (baseline, other)
    )
    verdict = _verdict(baseline, other, inputs, None) if is_plain and error < math.inf else None
    return error, bool(verdict and error <= NOISE_MARGIN * verdict.error)


def _rounding(each: Contestant) -> float:
    return max(TOLERANCES[each.precision or "fp32"], tolerance_for(each.model) if each.model else 0)


def _verdict(
    a: Contestant, b: Contestant, inputs: Arrays, tolerance: float | None
) -> Verdict | None:
    return verify(a.model, b.model, inputs, tolerance=tolerance) if a.model and b.model else None
