"""`compare`: do the variants of a model agree, and which is faster?"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from passlab.checks.inputs import example_inputs
from passlab.core.errors import InputError, PasslabError
from passlab.core.frames import DataFrame, frame
from passlab.devices.device import Arrays
from passlab.experiments import timing
from passlab.experiments.contestants import Contestant, Settings, enter, loaded, model_of
from passlab.experiments.judging import agreement
from passlab.experiments.results import Bars, Result, number, speedup_text
from passlab.graph.interface import Shapes, fitting_sizes
from passlab.graph.model import Model
from passlab.passes.pipelines import SetInterface

SPEED_COLUMNS = ["median_ms", "speedup", "speedup_low", "speedup_high", "verdict"]
_BUILD_COLUMNS = ["launches", "arena_bytes", "weight_bytes", "build_seconds"]
_BUILD_COLUMNS += ["device", "precision", "optimize"]
COLUMNS = [*SPEED_COLUMNS, "error", "agrees", "nodes", *_BUILD_COLUMNS]
_SIZES = (1, 64, 224)  # For dynamic batches, lengths and image sides.


class Comparison(Result):
    """`frame` has a row for each variant, and the first is the baseline.

    `speedup_low` and `speedup_high` bound a 95% interval. `error` is the relative L2 distance from
    the baseline's outputs. A variant that does not agree with them has no speedup. `control` is
    the speedup that a second copy of the baseline seemed to have.
    """

    def __init__(self, table: DataFrame, inputs: Arrays, estimate: timing.Estimate) -> None:
        self.shapes = shapes_of(inputs)
        self.rounds, self.control = estimate.rounds, estimate.control
        super().__init__(
            table,
            f"Median of {self.rounds} interleaved rounds on {devices_text(table)}, with 95% "
            f"intervals. The baseline against itself: {self.control:.3f}x. "
            f"Inputs: {shapes_text(self.shapes)}.",
        )

    @property
    def summary(self) -> DataFrame:
        rows = (
            (
                str(row.variant),
                number(row.median_ms, ".3g" if row.median_ms < 100 else ",.0f"),
                speedup_text(row),
                row.verdict,
                number(row.error, ".1e") if row.error else "0",
                number(row.nodes),
                number(row.launches),
                row.optimize,
                row.precision,
                row.device,
            )
            for row in self.frame.itertuples()
        )
        columns = "variant ms speedup verdict error nodes launches optimize precision device"
        table = frame(rows, columns.split())
        alike = [name for name in ("precision", "device") if table[name].nunique() == 1]
        return table.drop(columns=alike)

    def bars(self) -> Bars:
        table = self.frame
        notes = [f"{r.speedup:.2f}x" if r.agrees else r.verdict for r in table.itertuples()]
        baseline, labels = table.median_ms[0], list(map(str, table.variant))
        low, high = list(baseline / table.speedup_high), list(baseline / table.speedup_low)
        return Bars(labels, list(table.median_ms), low, high, notes, "median time (ms)")


def shapes_of(inputs: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: tuple(getattr(array, "shape", ())) for name, array in inputs.items()}


def shapes_text(shapes: Shapes) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "none"


def devices_text(table: DataFrame) -> str:
    return " and ".join(filter(None, dict.fromkeys(table.device.fillna("")))) or "no device"


def check_seconds(seconds: float) -> None:
    if not isinstance(seconds, numbers.Real) or not seconds >= 0:
        raise PasslabError(f"`seconds` is a time budget of 0 or more, and not {seconds!r}.")


def inputs_for(
    models: Sequence[Model], inputs: Arrays | None, shapes: Shapes | None, seed: int = 0
) -> Arrays:
    """The given inputs, or seeded ones that suit all the models, pinned or not."""
    if inputs is not None:
        if shapes or not isinstance(inputs, Mapping):
            raise InputError("Give either `inputs`, as a dict of arrays, or `shapes`.")
        return dict(inputs)
    if not models:
        raise InputError("No variant is a model, so no inputs can be made up. Pass `inputs`.")
    first = models[0]
    dynamic = {name for name, fact in first.inputs.items() if not fact.is_static}
    others = (item for model in models[1:] for item in model.inputs.items())
    pinned = {name: fact.shape for name, fact in others if name in dynamic and fact.is_static}
    if pinned or shapes:
        first = SetInterface({**pinned, **(shapes or {})}, None).run(first).model
    return example_inputs(first, fitting_sizes(first.ir, _SIZES), seed)


def compare(
    variants: Mapping[str, Any],
    *,
    inputs: Arrays | None = None,
    device: str = "auto",
    optimize: str = "none",
    precision: str = "fp32",
    shapes: Shapes | None = None,
    seconds: float = 2.0,
    tolerance: float | None = None,
    seed: int = 0,
) -> Comparison:
    """Checks and times variants of a model against the first of them.

    Models and runs are all compiled at the level `optimize`; on `device="onnxruntime"`, any level
    but "none" turns that runtime's optimizer on. Programs run as they were built. A PyTorch module
    is called with tensors, and any other callable with the dict of inputs.

    Without `inputs`, seeded ones are made, of `shapes` if given. Timing ends when the intervals
    are tight or after `seconds`. `tolerance` is the largest error that counts as agreement.
    """
    if not isinstance(variants, Mapping) or not variants:
        raise PasslabError('compare takes named variants: {"exported": model, "optimized": run}.')
    settings = Settings(device, optimize, precision)
    check_seconds(seconds)
    entries = [(name, loaded(variant)) for name, variant in variants.items()]
    models = [model for _, variant in entries if (model := model_of(variant))]
    given = inputs_for(models, inputs, shapes, seed)
    output_names = list(models[0].outputs) if models else []

    def entered(name: str, variant: Any) -> Contestant:
        try:
            return enter(variant, given, output_names, settings)
        except PasslabError as error:
            hint = ""
            if inputs is None and isinstance(error, InputError):
                hint = f" They were made up: {shapes_text(shapes_of(given))}. Give `shapes`."
            error.args = (f"Variant {name!r}: {error}{hint}",)
            raise

    entries.append(entries[0])
    *field, control = everyone = [entered(*entry) for entry in entries]

    def rebuilt(i: int) -> timing.Stopwatch:
        return (entered(*entries[i]) if isinstance(entries[i][1], Model) else everyone[i]).stopwatch

    building = float(np.nansum([each.build_seconds for each in everyone]))
    watches = [each.stopwatch for each in everyone]
    estimate = timing.measure(watches, seconds, rebuilt if building else None, building)
    rows = []
    for i, (name, each) in enumerate(zip(variants, field, strict=True)):
        error, agrees = agreement(field[0], control, each, given, tolerance) if i else (0.0, True)
        speedup, low, high = (x[i] if agrees else math.nan for x in estimate[1:4])
        verdict = _verdict(low, high) if i else "baseline"
        nodes = each.model.node_count if each.model else math.nan
        built = (getattr(each, column) for column in _BUILD_COLUMNS)
        speed = estimate.median_ms[i], speedup, low, high, verdict
        rows.append((name, *speed, error, agrees, nodes, *built))
    return Comparison(frame(rows, ["variant", *COLUMNS]), given, estimate)


def _verdict(low: float, high: float) -> str:
    if math.isnan(low):
        return "disagrees"
    return "faster" if low > 1 else "slower" if high < 1 else "no measurable difference"
