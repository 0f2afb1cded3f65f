"""Places every intermediate tensor in one allocation."""

from __future__ import annotations

import itertools

import numpy as np

from passlab.kernels.memory import ALIGNMENT, Buffer, Role
from passlab.planner.builder import Builder, Stage
from passlab.planner.plan import Memory, Plan


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lifetimes(plan: Plan) -> dict[Buffer, tuple[int, int]]:
    """The first and last step during which each buffer of the arena holds something needed."""
    last = max(len(plan.steps) - 1, 0)
    # Inputs stay to the end, so that a run can be repeated without copying them in again.
    spans = {view.buffer: (0, last) for view in plan.inputs.values()}
    uses = [(i, view) for i, step in enumerate(plan.steps) for view in step.views]
    for number, view in (*uses, *((last, view) for view in plan.outputs.values())):
        first, latest = spans.get(view.buffer, (number, number))
        spans[view.buffer] = first, max(latest, number)
    return {buffer: span for buffer, span in spans.items() if buffer.role is Role.ARENA}


@Stage
def reuse_memory(plan: Plan, graph: Builder) -> None:
    """Lets tensors that are never live together share memory. The largest are placed first."""
    spans = lifetimes(plan)
    buffers = sorted(spans, key=lambda buffer: -buffer.nbytes)
    firsts, lasts = np.array([spans[buffer] for buffer in buffers]).reshape(-1, 2).T
    for count, buffer in enumerate(buffers):
        together = (firsts[:count] <= lasts[count]) & (lasts[:count] >= firsts[count])
        neighbours = sorted((buffers[i] for i in np.flatnonzero(together)), key=lambda b: b.offset)
        buffer.offset = 0
        for other in neighbours:
            if buffer.offset + buffer.nbytes <= other.offset:
                break
            buffer.offset = max(buffer.offset, _aligned(other.offset + other.nbytes))
    plan.placed = bool(buffers)


@Stage
def measure_memory(plan: Plan, graph: Builder) -> None:
    """Gives a slot of its own to each tensor if no stage has placed them, and adds it all up."""
    spans = lifetimes(plan)
    if not plan.placed:
        offsets = itertools.accumulate((_aligned(buffer.nbytes) for buffer in spans), initial=0)
        for buffer, offset in zip(spans, offsets, strict=False):
            buffer.offset = offset
    changes = [0] * (len(plan.steps) + 2)
    for buffer, (first, last) in spans.items():
        changes[first] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
    buffers = (view.buffer for step in plan.steps for view in step.inputs.values())
    weights = {buffer.key: buffer.nbytes for buffer in buffers if buffer.role is Role.WEIGHT}
    plan.memory = Memory(
        arena_bytes=max((buffer.offset + buffer.nbytes for buffer in spans), default=0),
        lower_bound_bytes=max(itertools.accumulate(changes)),
        weight_bytes=sum(weights.values()),
    )
