"""`compare`: do the variants of a model agree, and which is faster?"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from passlab.checks.agreement import TOLERANCES, worst_error
from passlab.checks.inputs import example_inputs
from passlab.core.errors import InputError, PasslabError
from passlab.core.frames import DataFrame, frame
from passlab.devices.device import Arrays
from passlab.experiments import timing
from passlab.experiments.contestants import Contestant, Settings, enter, loaded, model_of
from passlab.experiments.results import Bars, Result, number, speedup_text
from passlab.graph.interface import Shapes
from passlab.graph.model import Model
from passlab.graph.structure import all_nodes
from passlab.ops import dtypes
from passlab.ops.evaluation import RANDOM
from passlab.passes.pipelines import SetInterface

SPEED_COLUMNS = ["median_ms", "speedup", "speedup_low", "speedup_high", "verdict"]
_BUILD_COLUMNS = ["launches", "arena_bytes", "weight_bytes", "build_seconds"]
_BUILD_COLUMNS += ["device", "precision", "optimize"]
COLUMNS = [*SPEED_COLUMNS, "error", "agrees", "nodes", *_BUILD_COLUMNS]
NO_DIFFERENCE = "no measurable difference"
_SIZES = (1, 64, 224)  # For dynamic batches, lengths and image sides.
_OUTPUT_PRECISIONS = {dtypes.FLOAT16: "fp16", dtypes.BFLOAT16: "bf16"}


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
    return example_inputs(first, _SIZES, seed)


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
            error.args = (f"Variant {name!r}: {error}",)
            raise

    field, control = [entered(*entry) for entry in entries], entered(*entries[0])
    estimate = timing.measure([each.stopwatch for each in field], control.stopwatch, seconds)
    is_random = _is_random(field[0], control)
    rows = []
    for i, (name, each) in enumerate(zip(variants, field, strict=True)):
        if i == 0:
            error, agrees = 0.0, True
        elif is_random:
            error, agrees = math.nan, _agree_by_chance(field[0], each, given)
        else:
            error = worst_error(each.outputs, field[0].outputs)
            agrees = error <= (_tolerance(field[0], each) if tolerance is None else tolerance)
        speedup, low, high = (x[i] if agrees else math.nan for x in estimate[1:4])
        verdict = verdict_of(low, high) if i else "baseline"
        nodes = each.model.node_count if each.model else math.nan
        built = (getattr(each, column) for column in _BUILD_COLUMNS)
        speed = estimate.median_ms[i], speedup, low, high, verdict
        rows.append((name, *speed, error, agrees, nodes, *built))
    return Comparison(frame(rows, ["variant", *COLUMNS]), given, estimate)


def verdict_of(low: float, high: float) -> str:
    if math.isnan(low):
        return "disagrees"
    return "faster" if low > 1 else "slower" if high < 1 else NO_DIFFERENCE


def _tolerance(*pair: Contestant) -> float:
    types = (getattr(x, "dtype", None) for each in pair for x in each.outputs.values())
    precisions = [*(each.precision for each in pair), *map(_OUTPUT_PRECISIONS.get, types)]
    return max(TOLERANCES[precision or "fp32"] for precision in precisions)


def _is_random(baseline: Contestant, again: Contestant) -> bool:
    """Whether the baseline is a model that draws random numbers, as Dropout does in training."""
    operators = {n.op_type for n in all_nodes(baseline.model.ir.graph)} if baseline.model else set()
    if "Dropout" in operators and worst_error(again.outputs, baseline.outputs):
        return True
    return bool(operators & RANDOM)


def _agree_by_chance(baseline: Contestant, other: Contestant, inputs: Arrays) -> bool:
    """Outputs that are drawn at random cannot be compared, but the models behind them can."""
    from passlab.checks.verification import verify

    types = [{k: np.asarray(x).dtype for k, x in c.outputs.items()} for c in (baseline, other)]
    if other.model is None or types[0] != types[1]:
        return False
    return bool(verify(baseline.model, other.model, inputs=inputs))
