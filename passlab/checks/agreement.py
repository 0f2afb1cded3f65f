"""How far apart two results are."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from passlab.ops import dtypes
from passlab.ops.facts import Array

# The relative error that rounding alone can cause in a deep network.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}


def relative_error(got: Array, want: Array) -> float:
    """The L2 norm of the difference over that of `want`.

    It is infinite if shapes, types or the places of NaNs and infinities differ.
    """
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    if want.dtype not in dtypes.FLOATS:
        return 0.0 if np.array_equal(got, want) else math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    difference, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(difference / size if size else difference)


def worst_error(got: Mapping[str, Array], want: Mapping[str, Array]) -> float:
    if got.keys() != want.keys():
        return math.inf
    return max((relative_error(got[name], want[name]) for name in want), default=0.0)
