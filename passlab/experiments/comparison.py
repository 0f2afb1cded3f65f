"""`compare`: do the variants of a model agree, and which is faster?"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from passlab.checks.agreement import TOLERANCES, worst_error
from passlab.checks.inputs import example_inputs
from passlab.core import hooks
from passlab.core.errors import PasslabError
from passlab.core.frames import DataFrame, frame
from passlab.devices.compiling import LEVELS, check_choice, compile
from passlab.devices.device import Arrays
from passlab.devices.onnxruntime import OnnxRuntime
from passlab.devices.program import Program
from passlab.experiments import timing

_COLUMNS = "variant median_ms speedup speedup_low speedup_high error agrees launches"
_COLUMNS += " device precision optimize"


class Comparison(hooks.Displayable):
    """`frame` has a row for each variant, and the first is the baseline.

    `speedup_low` and `speedup_high` bound a 95% interval. `error` is the relative L2 distance from
    the baseline's outputs. A variant that does not agree with them has no speedup.
    """

    def __init__(self, table: DataFrame, shapes: dict[str, tuple[int, ...]], rounds: int) -> None:
        self.frame, self.shapes, self.rounds = table, shapes, rounds

    @property
    def caption(self) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())
        devices = " and ".join(dict.fromkeys(self.frame.device))
        return f"Median of {self.rounds} interleaved rounds on {devices}. Inputs: {shapes}."

    def plot(self) -> Any:
        """A matplotlib figure with a bar and an interval for each variant."""
        return hooks.call("plot", self)

    def __repr__(self) -> str:
        table = self.frame.drop(columns="device").to_string(
            index=False, float_format="{:.3g}".format
        )
        return f"{table}\n{self.caption}"


class _Contestant(NamedTuple):
    outputs: Arrays
    stopwatch: timing.Stopwatch
    launches: float
    device: str
    precision: str
    optimize: str


def _entered(runner: Program | OnnxRuntime, inputs: Arrays, optimize: str) -> _Contestant:
    if isinstance(runner, OnnxRuntime):
        clock = timing.wall_clock(lambda: runner(inputs))
        return _Contestant(runner(inputs), clock, math.nan, runner.name, "fp32", optimize)
    outputs = {name: getattr(x, "get", lambda x=x: x)() for name, x in runner(inputs).items()}
    settings = runner.device_name, runner.precision, runner.optimize
    return _Contestant(outputs, runner.stopwatch(inputs), len(runner.steps), *settings)


def compare(
    variants: Mapping[str, Any],
    *,
    inputs: Arrays | None = None,
    device: str = "auto",
    optimize: str = "none",
    seconds: float = 2.0,
) -> Comparison:
    """Checks and times models, runs and programs against the first of them.

    Models and runs are all compiled at the level `optimize`, and programs run as they were built.
    On `device="onnxruntime"`, any level but "none" turns that runtime's optimizer on.
    """
    if not isinstance(variants, Mapping) or not variants:
        raise PasslabError('compare takes named variants: {"exported": model, "optimized": run}.')
    check_choice("device", device, ("auto", "cpu", "cuda", "onnxruntime"))
    check_choice("optimize level", optimize, LEVELS)

    def built(variant: Any) -> Program | OnnxRuntime:
        if isinstance(variant, Program):
            return variant
        if device == "onnxruntime":
            return OnnxRuntime(variant, optimizer=optimize != "none")
        return compile(variant, device=device, optimize=optimize)

    runners = [built(variant) for variant in variants.values()]
    inputs = example_inputs(runners[0].model, (1, 64, 224)) if inputs is None else inputs
    field = [_entered(runner, inputs, optimize) for runner in runners]
    times = timing.interleave([each.stopwatch for each in field], seconds)
    rows = []
    for name, each, median, *speedup in zip(
        variants, field, np.median(times, axis=0), *timing.speedups(times), strict=True
    ):
        error = worst_error(each.outputs, field[0].outputs)
        agrees = error <= max(TOLERANCES[each.precision], TOLERANCES[field[0].precision])
        rows.append(
            (name, median, *(speedup if agrees else [math.nan] * 3), error, agrees, *each[2:])
        )
    shapes = {name: tuple(np.shape(array)) for name, array in inputs.items()}
    return Comparison(frame(rows, _COLUMNS.split()), shapes, len(times))
