"""Generates one CUDA kernel for a step: decides how threads share the work, and traces it."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from passlab.kernels import dialect
from passlab.kernels.index import ZERO, Index, address, unflatten
from passlab.kernels.memory import View
from passlab.kernels.steps import Step, Unsupported
from passlab.kernels.tracing import Traced, Tracer
from passlab.kernels.writer import WARP, Reduction, Writer
from passlab.ops import Kind

_BLOCK = 256
_MAX_THREADS_PER_ROW = 512
_PACK_BYTES = 16
# With this many threads a large GPU is full, and each may as well do more.
_ENOUGH_THREADS = 1 << 17


@dataclass(frozen=True)
class KernelLaunch:
    """`source` compiles alone. The kernel takes a pointer to the start of each view."""

    name: str
    source: str
    grid: int
    block: int
    arguments: tuple[View, ...]


class Schedule(NamedTuple):
    """`threads` threads share a row. The output's `columns` axes lie within one row."""

    columns: tuple[int, ...]
    threads: int
    lanes: int


Formula = Callable[[Tracer], Traced]


def kernels_for(step: Step) -> list[KernelLaunch]:
    for operation in step.operations:
        operator = operation.operator
        if operator is None or (operator.kind is Kind.GENERAL and not operator.traced):
            raise Unsupported(f"{operation.node.op_type} has no generated kernel")

    def formula(value: ir.Value) -> Formula:
        return lambda xp: step.compute(xp, {v: xp.load(x) for v, x in step.inputs.items()})[value]

    label = "_".join(dict.fromkeys(step.op_types))
    return [
        generate(label, formula(value), view, list(step.inputs.values()), step.fault_flag)
        for value, view in step.outputs.items()
        if view.size
    ]


def generate(
    label: str, formula: Formula, out: View, inputs: Sequence[View], fault_flag: View | None = None
) -> KernelLaunch:
    """The kernel that fills `out` with the array that `formula` traces."""
    schedule, largest = _schedule(formula, out, inputs, fault_flag)
    writer = Writer(schedule.threads, schedule.lanes, fault_flag)
    writer.pointer(out, "out")
    row_axes = [axis for axis in out.order if axis not in schedule.columns]
    rows = math.prod(out.shape[axis] for axis in row_axes)
    if schedule.columns:
        row = _open_rows(writer, rows)
        loops, column = writer.row_loop(out.size // rows)
    else:
        lanes = schedule.lanes if schedule.threads == 1 else 1
        rows //= lanes
        row = _open_rows(writer, rows) * lanes
        loops, lane = writer.lane_loop(lanes)
        row, column = row + lane, ZERO
    at = [ZERO] * len(out.shape)
    for axes, index in ((row_axes, row), (schedule.columns, column)):
        for axis, each in zip(axes, unflatten(index, [out.shape[a] for a in axes]), strict=True):
            at[axis] = each
    with writer.nested(loops, writer.root):
        after = writer.store(out, address(at, out.strides), formula(Tracer(writer)).at(at), loops)
    (loops[-2] if len(loops) > 1 else writer.root).body += after
    threads = schedule.threads
    block = threads if threads > WARP else min(_BLOCK, -(-rows * threads // WARP) * WARP)
    name, source = _source(label, writer, block, wide=max(largest, rows * threads) >= 2**30)
    arguments = tuple(view for _, view in writer.parameters.values())
    return KernelLaunch(name, source, -(-rows * threads // block), block, arguments)


def _open_rows(writer: Writer, rows: int) -> Index:
    threads, body = writer.threads, writer.root.body
    number = "(index_t)blockIdx.x * blockDim.x + threadIdx.x"
    if threads == 1:
        body += [f"const index_t row = {number};", f"if (row >= {rows}) return;"]
    elif threads > WARP:
        body += ["const index_t thread = threadIdx.x, row = blockIdx.x;"]
    else:
        body += [
            f"const index_t thread = threadIdx.x % {threads}, wanted = ({number}) / {threads};",
            "// Spare threads repeat the last row, because a shuffle needs the whole warp.",
            f"const index_t row = wanted < {rows} ? wanted : {rows - 1};",
        ]
    return Index.variable("row", rows, writer.root)


def _schedule(
    formula: Formula, out: View, inputs: Sequence[View], fault_flag: View | None
) -> tuple[Schedule, int]:
    """The schedule, and the largest number of elements that an index has to count."""
    probe = Writer(fault_flag=fault_flag, probe=True)
    at = [Index.variable(f"axis{i}", size, probe.root) for i, size in enumerate(out.shape)]
    formula(Tracer(probe)).at(at)
    sizes = [view.buffer.nbytes // view.dtype.itemsize for view in (out, *inputs)]
    largest = max(*sizes, out.size, *(math.prod(each.shape) for each in probe.reductions))
    narrowest = min(max(view.dtype.itemsize, 2) for view in (out, *inputs))
    lanes = _PACK_BYTES // narrowest
    if not probe.reductions:
        return Schedule((), 1, math.gcd(lanes, _innermost_size(out))), largest
    shared = [each for each in probe.reductions if not each.in_window]
    if not shared:
        return Schedule((), 1, 1), largest
    needed = {name for each in shared for index in each.kept for name in index.variables()}
    if any(name.startswith("at") for name in needed):  # Rows that are chosen by the data.
        return Schedule((), 1, 1), largest
    columns = tuple(a for a in out.order if out.shape[a] > 1 and f"axis{a}" not in needed)
    rows = out.size // math.prod(out.shape[axis] for axis in columns)
    longest = max(shared, key=lambda each: each.extent)
    if not _is_contiguous(longest, inputs):
        if rows >= _BLOCK * 4:  # A thread for each row, so that neighbours read neighbours.
            return Schedule(columns, 1, 1), largest
        lanes = 1
    lanes = math.gcd(lanes, longest.extent)
    packs = longest.extent // lanes
    if rows * packs > 4 * _ENOUGH_THREADS:
        packs = -(-packs // 4)
    threads = min(1 << max(packs - 1, 0).bit_length(), _MAX_THREADS_PER_ROW)
    return Schedule(columns, threads, lanes if threads > 1 or columns else 1), largest


def _innermost_size(view: View) -> int:
    return next((view.shape[axis] for axis in reversed(view.order) if view.shape[axis] > 1), 1)


def _is_contiguous(reduction: Reduction, inputs: Sequence[View]) -> bool:
    """Whether the fastest axis of what is reduced is among the reduced axes."""
    orders = (view.order for view in inputs if view.shape == reduction.shape)
    order = next(orders, range(len(reduction.shape)))
    return [axis for axis in order if reduction.shape[axis] > 1][-1] in reduction.axes


def _source(label: str, writer: Writer, block: int, wide: bool) -> tuple[str, str]:
    parameters = ",\n    ".join(
        f"{'const ' * name.startswith('in')}{dialect.stored_type(view.dtype)}* __restrict__ {name}"
        for name, view in writer.parameters.values()
    )
    lines = [f"typedef unsigned {'long long' if wide else 'int'} index_t;", *writer.root.lines()]
    body = f"(\n    {parameters}) {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
    digest = hashlib.sha256(f"{block}{body}".encode()).hexdigest()[:10]
    name = f"{re.sub('[^a-z0-9]+', '_', label.lower()).lstrip('0123456789')[:48]}_{digest}"
    prelude = dict.fromkeys(text for mention, text in dialect.PRELUDE.items() if mention in body)
    head = f'extern "C" __global__ void __launch_bounds__({block}) {name}'
    return name, "".join(f"{text.lstrip()}\n\n" for text in prelude) + head + body
