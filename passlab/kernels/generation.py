"""Generates the CUDA kernels of a step: decides how threads share the work, and traces it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passlab.kernels.handwritten import own_kernels
from passlab.kernels.index import ZERO, Index, address, unflatten
from passlab.kernels.launches import BLOCK, KernelLaunch, finished
from passlab.kernels.memory import View
from passlab.kernels.phases import Fill, PhasedTracer, Scan, Scatter, put_in_scratch
from passlab.kernels.steps import Step, Unsupported
from passlab.kernels.tracing import Traced, Tracer
from passlab.kernels.writer import Reduction, Writer
from passlab.ops import PRIVATE, Kind
from passlab.ops.evaluation import wrong_shape

__all__ = ["KernelLaunch", "generate", "kernels_for"]

_MAX_THREADS_PER_ROW = 512
_PACK_BYTES = 16
# With this many threads a large GPU is full, and each may as well do more.
_ENOUGH_THREADS = 1 << 17


class Schedule(NamedTuple):
    """`threads` threads share a row. The output's `columns` axes lie within one row."""

    columns: tuple[int, ...]
    threads: int
    lanes: int


Formula = Callable[[Tracer], Traced]


def kernels_for(step: Step, patience: int = 1) -> list[KernelLaunch]:
    """With more `patience`, that many times fewer threads share a row."""
    label = "_".join(dict.fromkeys(step.op_types))
    for operation in step.operations:
        operator = operation.operator
        if operator is not None and operator.cuda:
            return own_kernels(operator, step, _copy)
        if operator is None or (operator.kind is Kind.GENERAL and not operator.traced):
            raise Unsupported(f"{operation.node.op_type} has no generated kernel")
        if operator.kind is Kind.GENERAL:
            return _in_phases(label, step, patience)

    def formula(value: ir.Value) -> Formula:
        return lambda xp: _traced(step, xp)[value]

    return [
        generate(label, formula(value), view, list(step.inputs.values()), step.fault_flag, patience)
        for value, view in step.outputs.items()
        if view.size
    ]


def _copy(source: View, out: View) -> KernelLaunch:
    return generate("copy", lambda xp: xp.narrow(xp.load(source), out.dtype), out, [source])


def _traced(step: Step, xp: Tracer) -> dict[ir.Value, Traced]:
    try:
        results = step.compute(xp, {value: xp.load(view) for value, view in step.inputs.items()})
    except (TypeError, AttributeError, ValueError) as error:
        if all(each.node.domain in ("", PRIVATE) for each in step.operations):
            raise
        raise Unsupported(f"its array code cannot be traced ({error})") from error
    for value, view in step.outputs.items():
        if results[value].shape != view.shape and step.operations:
            raise wrong_shape(step.describe(), results[value].shape, view.shape)
    return results


def _places(step: Step) -> list[View]:
    """Where each phase writes: straight into an output where it can, and else to scratch memory."""
    xp = PhasedTracer(Writer(probe=True))
    results, places = _traced(step, xp), xp.places
    # What is added to again and again must not be rounded each time.
    summed = {phase.place for phase in xp.phases if isinstance(phase, Scatter) and phase.function}
    for value, view in step.outputs.items():
        place = results[value].place
        if place is not None and (place not in summed or places[place].dtype == view.dtype):
            places[place] = view
    put_in_scratch([view for view in places if view not in step.outputs.values()])
    return places


def _in_phases(label: str, step: Step, patience: int) -> list[KernelLaunch]:
    places = _places(step)
    inputs = [*step.inputs.values(), *places]

    def trace(writer: Writer) -> tuple[PhasedTracer, dict[ir.Value, Traced]]:
        xp = PhasedTracer(writer, places)
        return xp, _traced(step, xp)

    def phase_kernel(number: int, phase: Fill | Scatter | Scan) -> KernelLaunch:
        out = places[phase.place]

        def formula(xp: Tracer) -> Traced:
            return xp.narrow(trace(xp.writer)[0].phases[number].x, out.dtype)

        if isinstance(phase, Fill):
            return generate(label, formula, out, inputs, step.fault_flag, patience)
        writer = Writer(fault_flag=step.fault_flag)
        writer.pointer(out, "out")
        xp = trace(writer)[0]
        return finished(label, writer, xp.phases[number].write(xp, out))  # type: ignore[union-attr]

    def result_kernel(value: ir.Value, out: View) -> KernelLaunch:
        return generate(
            label, lambda xp: trace(xp.writer)[1][value], out, inputs, step.fault_flag, patience
        )

    phases = trace(Writer(probe=True))[0].phases
    return [
        *(phase_kernel(number, phase) for number, phase in enumerate(phases) if phase.x.size),
        *(
            result_kernel(v, out)
            for v, out in step.outputs.items()
            if out.size and out not in places
        ),
    ]


def generate(
    label: str,
    formula: Formula,
    out: View,
    inputs: Sequence[View],
    fault_flag: View | None = None,
    patience: int = 1,
) -> KernelLaunch:
    """The kernel that fills `out` with the array that `formula` traces."""
    schedule = _schedule(formula, out, inputs, fault_flag, patience)
    writer = Writer(schedule.threads, schedule.lanes, fault_flag)
    writer.pointer(out, "out")
    row_axes = [axis for axis in out.order if axis not in schedule.columns]
    rows = math.prod(out.shape[axis] for axis in row_axes)
    if schedule.columns:
        row = writer.open_rows(rows)
        loops, column = writer.row_loop(out.size // rows)
    else:
        lanes = schedule.lanes if schedule.threads == 1 else 1
        rows //= lanes
        row = writer.open_rows(rows) * lanes
        loops, lane = writer.lane_loop(lanes)
        row, column = row + lane, ZERO
    at = [ZERO] * len(out.shape)
    for axes, index in ((row_axes, row), (schedule.columns, column)):
        for axis, each in zip(axes, unflatten(index, [out.shape[a] for a in axes]), strict=True):
            at[axis] = each
    with writer.nested(loops, writer.root):
        after = writer.store(out, address(at, out.strides), formula(Tracer(writer)).at(at), loops)
    (loops[-2] if len(loops) > 1 else writer.root).body += after
    return finished(label, writer, rows, [out.size])


def _schedule(
    formula: Formula, out: View, inputs: Sequence[View], fault_flag: View | None, patience: int
) -> Schedule:
    probe = Writer(fault_flag=fault_flag, probe=True)
    at = [Index.variable(f"axis{i}", size, probe.root) for i, size in enumerate(out.shape)]
    formula(Tracer(probe)).at(at)
    narrowest = min(max(view.dtype.itemsize, 2) for view in (out, *inputs))
    lanes = _PACK_BYTES // narrowest
    if not probe.reductions:
        return Schedule((), 1, math.gcd(lanes, _innermost_size(out)))
    shared = [each for each in probe.reductions if not each.in_window]
    if not shared:
        return Schedule((), 1, 1)
    needed = {name for each in shared for index in each.kept for name in index.variables()}
    if any(name.startswith("at") for name in needed):  # Rows that are chosen by the data.
        return Schedule((), 1, 1)
    columns = tuple(a for a in out.order if out.shape[a] > 1 and f"axis{a}" not in needed)
    rows = out.size // math.prod(out.shape[axis] for axis in columns)
    longest = max(shared, key=lambda each: each.extent)
    if not _is_contiguous(longest, inputs):
        if rows >= BLOCK * 4:  # A thread for each row, so that neighbours read neighbours.
            return Schedule(columns, 1, 1)
        lanes = 1
    lanes = math.gcd(lanes, longest.extent)
    packs = -(-longest.extent // lanes // patience)
    if rows * packs > 4 * _ENOUGH_THREADS:
        packs = -(-packs // 4)
    threads = min(1 << max(packs - 1, 0).bit_length(), _MAX_THREADS_PER_ROW)
    return Schedule(columns, threads, lanes if threads > 1 or columns else 1)


def _innermost_size(view: View) -> int:
    return next((view.shape[axis] for axis in reversed(view.order) if view.shape[axis] > 1), 1)


def _is_contiguous(reduction: Reduction, inputs: Sequence[View]) -> bool:
    """Whether the fastest axis of what is reduced is among the reduced axes."""
    orders = (view.order for view in inputs if view.shape == reduction.shape)
    order = next(orders, range(len(reduction.shape)))
    return [axis for axis in order if reduction.shape[axis] > 1][-1] in reduction.axes
