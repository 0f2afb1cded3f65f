"""Places every intermediate tensor in one allocation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from passlab.kernels.memory import ALIGNMENT, Buffer, Role
from passlab.planner.builder import Builder, Stage
from passlab.planner.plan import Memory, Plan

Lifetimes = dict[Buffer, tuple[int, int]]

# An arena this close to the bound is not worth another try.
_CLOSE_ENOUGH = 1.02


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lifetimes(plan: Plan) -> Lifetimes:
    """The first and last phase during which each buffer of the arena holds something needed."""
    last = plan.steps[-1].phase if plan.steps else 0
    spans: Lifetimes = {}
    uses = [(step.phase, view) for step in plan.steps for view in step.views]
    for phase, view in (*uses, *((last, view) for view in plan.outputs.values())):
        if view.buffer.role is Role.ARENA:
            spans[view.buffer] = spans.get(view.buffer, (phase,))[0], phase
    # Inputs stay to the end, so that a run can be repeated without copying them in again.
    spans.update((view.buffer, (0, last)) for view in plan.inputs.values())
    return spans


def _live_bytes(spans: Lifetimes) -> list[int]:
    changes = [0] * (max((last for _, last in spans.values()), default=0) + 2)
    for buffer, (first, last) in spans.items():
        changes[first] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
    return list(itertools.accumulate(changes))


def peak_bytes(plan: Plan) -> int:
    return max(_live_bytes(lifetimes(plan)))


def _first_fit(buffers: Sequence[Buffer], spans: Lifetimes) -> tuple[int, dict[Buffer, int]]:
    """Puts each buffer in turn at the lowest place that is free for all of its life."""
    firsts, lasts = np.array([spans[buffer] for buffer in buffers]).T
    taken: list[tuple[int, int]] = []
    for count, buffer in enumerate(buffers):
        together = (firsts[:count] <= lasts[count]) & (lasts[:count] >= firsts[count])
        offset = 0
        for start, end in sorted([taken[i] for i in together.nonzero()[0]]):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, _aligned(end))
        taken.append((offset, offset + buffer.nbytes))
    offsets = {buffer: start for buffer, (start, _) in zip(buffers, taken, strict=True)}
    return max(end for _, end in taken), offsets


@Stage
def reuse_memory(plan: Plan, graph: Builder) -> None:
    """Lets tensors that are never live together share memory."""
    if not (spans := lifetimes(plan)):
        return
    live = _live_bytes(spans)
    priorities = (
        lambda buffer, first, last: -buffer.nbytes,
        lambda buffer, first, last: (-max(live[first : last + 1]), first - last, -buffer.nbytes),
        lambda buffer, first, last: (-max(live[first : last + 1]), -buffer.nbytes),
        lambda buffer, first, last: -buffer.nbytes * (last - first + 1),
        lambda buffer, first, last: first,
    )
    tries = []
    for priority in priorities:
        tries.append(_first_fit(sorted(spans, key=lambda b: priority(b, *spans[b])), spans))
        if tries[-1][0] <= _CLOSE_ENOUGH * max(live):
            break
    for buffer, offset in min(tries, key=lambda tried: tried[0])[1].items():
        buffer.offset = offset
    plan.placed = True


@Stage
def measure_memory(plan: Plan, graph: Builder) -> None:
    """Gives a slot of its own to each tensor if no stage has placed them, and adds it all up."""
    spans = lifetimes(plan)
    if not plan.placed:
        offsets = itertools.accumulate((_aligned(buffer.nbytes) for buffer in spans), initial=0)
        for buffer, offset in zip(spans, offsets, strict=False):
            buffer.offset = offset
    plan.memory = Memory(
        arena_bytes=max((buffer.offset + buffer.nbytes for buffer in spans), default=0),
        lower_bound_bytes=max(_live_bytes(spans)),
        weight_bytes=sum(buffer.nbytes for buffer in plan.weights().values()),
    )
