"""How far apart two results are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from passlab.graph.model import Model
from passlab.graph.shapes import Facts
from passlab.graph.structure import all_nodes, is_op
from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.rewrite.comparing import shown

# The relative error that rounding alone can cause in a deep network.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}

# Attention masks add numbers of this size or more, which would drown the rest of a tensor.
_MASKING = 9e3


def relative_error(got: Array, want: Array) -> float:
    """The L2 norm of the difference over that of `want`.

    It is infinite if shapes, types, integers or the places of NaNs and infinities differ.
    """
    if isinstance(want, dict) and isinstance(got, dict):
        return worst_error(got, want)
    if isinstance(want, list) and isinstance(got, list):
        return worst_error(dict(enumerate(got)), dict(enumerate(want)))
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    if want.dtype not in dtypes.FLOATS:
        return 0.0 if np.array_equal(got, want) else math.inf
    if (got == want).all():
        return 0.0
    got, want = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return math.inf
        got, want = got[finite], want[finite]
    sizes = np.abs(want)
    masked = sizes >= _MASKING
    if masked.any() and sizes[~masked].max(initial=0) < sizes[masked].min() / 100:
        return max(_distance(got[part], want[part]) for part in (masked, ~masked))
    return _distance(got, want)


def _distance(got: Array, want: Array) -> float:
    scale = np.abs(want).max(initial=0)
    with np.errstate(over="ignore"):
        if not scale:
            return float(np.linalg.norm(got))
        return float(np.linalg.norm((got - want) / scale) / np.linalg.norm(want / scale))


def worst_error(got: Mapping[Any, Array], want: Mapping[Any, Array]) -> float:
    if got.keys() != want.keys():
        return math.inf
    return max((relative_error(got[name], want[name]) for name in want), default=0.0)


class TensorSet:
    """Float tensors, among which one can be looked up by its contents, up to a tolerance."""

    def __init__(self, tensors: Iterable[Array], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_shape: dict[Any, list[tuple[float, Array]]] = {}
        for x in filter(is_float, tensors):
            self._by_shape.setdefault(x.shape, []).append((_size(x), x))

    def __contains__(self, tensor: Array) -> bool:
        if not is_float(tensor):
            return False
        size = _size(tensor)
        return any(
            math.isclose(size, other, rel_tol=2 * self._tolerance)
            and relative_error(tensor, x) <= self._tolerance
            for other, x in self._by_shape.get(tensor.shape, ())
        )


def _size(x: Array) -> float:
    return float(np.linalg.norm(x[np.isfinite(x)].astype(np.float64)))


def is_float(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype in dtypes.FLOATS


def difference(got: Array, want: Array) -> str:
    """How two unequal results differ, to follow a tensor's name in a message."""
    if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
        return "has other contents"
    if got.shape != want.shape:
        return f"has shape {list(got.shape)}, expected {list(want.shape)}"
    if got.dtype != want.dtype:
        return f"is {got.dtype}, expected {want.dtype}"
    gaps = got != want
    if want.dtype in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            apart = np.abs(got.astype(np.float64) - want.astype(np.float64))
        gaps = np.where(gaps & ~(np.isnan(got) & np.isnan(want)), apart, 0)
    at = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
    worst = f"{shown(got[at])} at {list(at)}, expected {shown(want[at])}"
    error = relative_error(got, want)
    return f"has {worst}" if math.isinf(error) else f"has a relative error of {error:.2g} ({worst})"


def tolerance_for(model: Model, facts: Facts | None = None) -> float:
    """The error that rounding can cause, given the narrowest type in which a model computes."""
    facts = facts or Facts(model.ir)
    computing = (
        n for n in all_nodes(model.ir.graph) if not is_op(n, "Cast", "CastLike", "Constant")
    )
    types = {facts[value].dtype for node in computing for value in node.outputs}
    precision = (
        "bf16" if dtypes.BFLOAT16 in types else "fp16" if dtypes.FLOAT16 in types else "fp32"
    )
    return TOLERANCES[precision]
