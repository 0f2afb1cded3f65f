"""Sequences are lists of arrays, and an empty optional is None. Neither is changed in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from passlab.ops.base import axis_of
from passlab.ops.facts import Array

Arrays = list[Array]


def _insert(xp: Any, items: Arrays, item: Array, position: Array = None) -> Arrays:
    at = len(items) if position is None else position.item()
    if abs(at) > len(items):
        raise IndexError(at)
    return [*items[:at], item, *items[at:]]


def _erase(xp: Any, items: Arrays, position: Array = None) -> Arrays:
    kept = list(items)
    del kept[-1 if position is None else position.item()]
    return kept


def _split(xp: Any, x: Array, split: Array = None, *, axis: int = 0, keepdims: int = 1) -> Arrays:
    axis = axis_of(axis, x.ndim)
    size, lead = x.shape[axis], (slice(None),) * axis
    if split is None and not keepdims:
        return [x[(*lead, position, ...)] for position in range(size)]
    lengths = 1 if split is None else split.tolist()
    if isinstance(lengths, int):
        lengths = [min(lengths, size - start) for start in range(0, size, lengths)]
    if sum(lengths) != size or min(lengths, default=0) < 0:
        raise ValueError(f"the lengths {lengths} do not split {size} elements")
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x[(*lead, slice(*edge))] for edge in edges]


def _join(xp: Any, items: Arrays, *, axis: int, new_axis: int = 0) -> Array:
    return (xp.stack if new_axis else xp.concatenate)([xp.asarray(x) for x in items], axis)


def _content(xp: Any, optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


# Keyword-only parameters are attributes.
CONTAINER_OPERATORS: dict[str, Callable[..., Any]] = {
    "SequenceEmpty": lambda xp, *, dtype=None: [],
    "SequenceConstruct": lambda xp, *items: list(items),
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": lambda xp, items, position: items[position.item()],
    "SequenceLength": lambda xp, items: np.array(len(items), np.int64),
    "SplitToSequence": _split,
    "ConcatFromSequence": _join,
    "Optional": lambda xp, content=None, *, type=None: content,
    "OptionalHasElement": lambda xp, optional=None: np.array(optional is not None),
    "OptionalGetElement": _content,
}
