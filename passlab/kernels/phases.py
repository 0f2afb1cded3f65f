"""Array code that takes several kernels, because one reads all over what another has written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from passlab.kernels.index import address, unflatten
from passlab.kernels.memory import ALIGNMENT, Role, View, plain_order
from passlab.kernels.steps import Unsupported
from passlab.kernels.traced import Position, Traced
from passlab.kernels.tracing import Tracer
from passlab.kernels.writer import Writer
from passlab.ops import dtypes

# One thread adds up a line if it is this short, or if this many lines keep a GPU busy anyway.
_SHORT_LINE = 256
_MANY_LINES = 1 << 14
# Sorting compares every pair of a line's elements, which is quick only up to here.
_MAX_SORTED = 4096


@dataclass(frozen=True)
class Fill:
    """Writes all of `x` to the place with this number."""

    place: int
    x: Traced


@dataclass(frozen=True)
class Scatter:
    """A thread for each element of `x`, which goes to the position `target(at)`."""

    place: int
    x: Traced
    target: Callable[[Position], Position]
    function: str | None

    def write(self, xp: Tracer, out: View) -> int:
        at = unflatten(xp.writer.open_rows(self.x.size), self.x.shape)
        where, element = address(self.target(at), out.strides), xp.narrow(self.x, out.dtype).at(at)
        if self.function is None:
            xp.writer.store(out, where, element, [])
        else:
            xp.writer.update(out, where, element, self.function)
        return self.x.size


@dataclass(frozen=True)
class Scan:
    """A thread for each line of `x` along an axis, which writes the line's running totals."""

    place: int
    x: Traced
    axis: int
    function: str

    def write(self, xp: Tracer, out: View) -> int:
        x, axis, writer = self.x, self.axis, xp.writer
        others = x.shape[:axis] + x.shape[axis + 1 :]
        line = unflatten(writer.open_rows(math.prod(others)), others)
        with writer.running_total(
            self.function, x.dtype, x.shape[axis], lambda k: x.at([*line[:axis], k, *line[axis:]])
        ) as (loop, k, total):
            element = xp.narrow(Traced(xp, (), x.dtype, lambda _: total), out.dtype).at([])
            where = address([*line[:axis], k, *line[axis:]], out.strides)
            writer.store(out, where, element, [loop])
        return math.prod(others)


def put_in_scratch(views: Sequence[View]) -> None:
    """Places new buffers side by side in the memory that a step has to itself."""
    offset = 0
    for view in views:
        view.buffer.role, view.buffer.offset = Role.SCRATCH, offset
        offset += -(-view.buffer.nbytes // ALIGNMENT) * ALIGNMENT


class PhasedTracer(Tracer):
    """Lists the phases, and reads the result of each from its place.

    The code is traced again for each kernel. The first trace makes up the places.
    """

    def __init__(self, writer: Writer, places: Sequence[View] = ()) -> None:
        super().__init__(writer)
        self.places = list(places)
        self.phases: list[Fill | Scatter | Scan] = []
        self._used = 0

    def _reserve(self, x: Traced) -> tuple[int, Traced]:
        """The number of the next place, and what it will hold, which is like `x`."""
        place, self._used = self._used, self._used + 1
        if place == len(self.places):
            self.places.append(View.new("scratch", x.dtype, x.shape, plain_order(x.ndim)))
        contents = self.load(self.places[place]).astype(x.dtype)
        contents.place = place
        return place, contents

    def stored(self, x: Traced) -> Traced:
        place, contents = self._reserve(x)
        self.phases.append(Fill(place, x))
        return contents

    def scattered(
        self, x: Traced, index: Sequence[Traced], updates: Traced, function: str | None
    ) -> Traced:
        y, chosen = self.stored(x), np.broadcast_shapes(*(each.shape for each in index))

        def target(at: Position) -> Position:
            pairs = zip(index, x.shape, strict=False)
            return [*(self.pick(*pair, at[: len(chosen)]) for pair in pairs), *at[len(chosen) :]]

        spread = self.broadcast_to(updates, chosen + x.shape[len(index) :])
        self.phases.append(Scatter(self._used - 1, spread, target, function))
        return y

    def cumulative(self, function: str, x: Traced, axis: int) -> Traced:
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size <= _SHORT_LINE or not 0 < x.size < size * _MANY_LINES:
            place, contents = self._reserve(x)
            self.phases.append(Scan(place, x, axis, function))
            return contents
        # Totals within each stretch of a line, and then what all the stretches before it come to.
        length = min(math.isqrt(size), _SHORT_LINE)
        count, neutral = -(-size // length), dtypes.neutral(function, x.dtype)
        lead, whole = (slice(None),) * axis, count * length
        x = self.placed(x, axis, 0, whole, self.asarray(neutral, x.dtype))
        within = self.cumulative(function, x.reshape((*before, count, length, *after)), axis + 1)
        ends = within[(*lead, slice(-1), slice(-1, None))]
        ends = self.placed(ends, axis, 1, count, self.asarray(neutral, x.dtype))
        y = self.apply(function, self.cumulative(function, ends, axis), within)
        return y.reshape((*before, whole, *after))[(*lead, slice(size))]

    def sorting_order(self, x: Traced, axis: int, descending: bool) -> Traced:
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size > _MAX_SORTED:
            raise Unsupported(f"it sorts more than {_MAX_SORTED} elements at a time")
        lines = x.transpose((*range(axis), *range(axis + 1, x.ndim), axis))
        lines = lines.reshape((math.prod(before + after), size))
        own, other = lines.reshape((*lines.shape, 1)), lines.reshape((lines.shape[0], 1, size))
        high, low = (other, own) if descending else (own, other)

        def exceeds(a: Traced, b: Traced) -> Traced:
            return (a > b) | ((a != a) & (b == b))

        numbers = self.arange(size)
        is_earlier = numbers < numbers.reshape((size, 1))
        ahead = exceeds(high, low) | (is_earlier & ~exceeds(low, high))
        ranks = self.reduce_windows("add", ahead.astype(dtypes.INT32), 1)
        line = self.arange(lines.shape[0]).reshape((lines.shape[0], 1))
        order = self.scattered(self.full_like(lines, 0, dtypes.INT64), [line, ranks], numbers, None)
        back = (*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))
        return order.reshape((*before, *after, size)).transpose(back)
