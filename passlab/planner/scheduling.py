"""The order of the steps, and the streams that they run on."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from passlab.kernels.memory import Buffer, Role, View
from passlab.kernels.steps import Step
from passlab.planner.arena import peak_bytes
from passlab.planner.builder import Builder, Stage
from passlab.planner.plan import Plan

MAX_STREAMS = 4


def _arena(views: Iterable[View]) -> set[Buffer]:
    return {view.buffer for view in views if view.buffer.role is Role.ARENA}


def _prerequisites(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """For each step, the earlier ones that write to a buffer which it reads."""
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    needs = {}
    for step in steps:
        read = dict.fromkeys(view.buffer for view in step.inputs.values())
        needs[step] = list(dict.fromkeys(each for buffer in read for each in writers[buffer]))
        for view in step.outputs.values():
            writers[view.buffer].append(step)
    return needs


def _on_demand(steps: Sequence[Step], needs: dict[Step, list[Step]]) -> list[Step]:
    """Each step as late as it can be: just before the first that needs it."""
    position = {step: number for number, step in enumerate(steps)}
    needed = {each for step in steps for each in needs[step]}
    order: dict[Step, None] = {}
    pending = [step for step in reversed(steps) if step not in needed]
    while pending:
        # The latest prerequisite tends to have the longest chain behind it, so it goes first.
        waiting = [each for each in needs[pending[-1]] if each not in order]
        if waiting:
            pending.append(max(waiting, key=position.__getitem__))
        else:
            order[pending.pop()] = None
    return list(order)


def _freeing_first(steps: Sequence[Step], needs: dict[Step, list[Step]]) -> list[Step]:
    """The given order, but a step that frees more than it takes runs as soon as it can."""
    readers = Counter(buffer for step in steps for buffer in _arena(step.inputs.values()))
    position = {step: number for number, step in enumerate(steps)}
    waiting = {step: len(needs[step]) for step in steps}
    followers = defaultdict(list)
    for step in steps:
        for each in needs[step]:
            followers[each].append(step)

    def rank(step: Step) -> tuple[bool, int]:
        freed = sum(b.nbytes for b in _arena(step.inputs.values()) if readers[b] == 1)
        return freed < sum(b.nbytes for b in _arena(step.outputs.values())), position[step]

    ready, order = sorted(rank(step) for step in steps if not waiting[step]), []
    while ready:
        order.append(step := steps[heapq.heappop(ready)[1]])
        readers.subtract(_arena(step.inputs.values()))
        for follower in followers[step]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, rank(follower))
    return order


@Stage
def order_steps(plan: Plan, graph: Builder) -> None:
    """Takes, of the graph's order and two others, the one with the least memory live at once."""
    needs = _prerequisites(plan.steps)

    def peak(order: list[Step]) -> int:
        plan.set_order([[step] for step in order])
        return peak_bytes(plan)

    orders = plan.steps, _on_demand(plan.steps, needs), _freeing_first(plan.steps, needs)
    plan.set_order([[step] for step in min(orders, key=peak)])


@Stage
def assign_streams(plan: Plan, graph: Builder) -> None:
    """Runs independent steps side by side, breadth first. It takes more memory."""
    depth: dict[Step, int] = {}
    for step, needs in _prerequisites(plan.steps).items():
        depth[step] = 1 + max((depth[each] for each in needs), default=0)
    levels = itertools.groupby(sorted(depth, key=depth.__getitem__), depth.__getitem__)
    plan.set_order([list(steps) for _, steps in levels])
    for _, together in itertools.groupby(plan.steps, lambda step: step.phase):
        for number, step in enumerate(together):
            step.stream = number % MAX_STREAMS
