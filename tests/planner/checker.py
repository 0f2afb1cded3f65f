"""Proves a plan's memory safe, from its steps alone and with none of the planner's own code."""

import itertools

import numpy as np

from passlab.kernels.memory import Role


def _range(view):
    """The bytes of the arena from a view's first element to its last."""
    reach = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
    size = view.dtype.itemsize
    assert (view.offset + low) >= 0 and (view.offset + high + 1) * size <= view.buffer.nbytes
    return slice(*(view.buffer.offset + (view.offset + at) * size for at in (low, high + 1)))


def _in_arena(views):
    return [view for view in views if view.buffer.role is Role.ARENA and view.size]


def _overlap(a, b):
    return a.start < b.stop and b.start < a.stop


def check_plan(plan):
    """Plays the plan, noting for each 256 bytes which buffer wrote to them last."""
    owners = np.zeros(plan.memory.arena_bytes // 256 + 1, np.int64)

    def cells(view):
        span = _range(view)
        assert view.buffer.offset % 256 == 0 and span.stop <= plan.memory.arena_bytes
        return owners[span.start // 256 : -(-span.stop // 256)]

    def assert_intact(views):
        for view in _in_arena(views):
            assert (cells(view) == id(view.buffer)).all(), f"{view.buffer.name} was overwritten"

    for view in _in_arena(plan.inputs.values()):
        cells(view)[:] = id(view.buffer)
    for _, steps in itertools.groupby(plan.steps, lambda step: step.phase):
        together = list(steps)  # They may run in any order, or at once.
        read = _in_arena(view for step in together for view in step.inputs.values())
        written = _in_arena(view for step in together for view in step.outputs.values())
        assert_intact(read)
        for a, b in (*itertools.product(written, read), *itertools.combinations(written, 2)):
            assert a.buffer is b.buffer or not _overlap(_range(a), _range(b))
        for view in written:
            cells(view)[:] = id(view.buffer)
    assert_intact([*plan.outputs.values(), *plan.inputs.values()])
    assert plan.memory.lower_bound_bytes <= plan.memory.arena_bytes
