"""Copying arrays whose elements lie in another order."""

from __future__ import annotations

from typing import Any

import numpy as np

_STRIP = 16
_CACHED_ELEMENTS = 1 << 16


def copy_into(target: Any, source: Any) -> None:
    """`target[...] = source`. A large transposed matrix goes in strips that stay in the cache."""
    is_large = source.size > _CACHED_ELEMENTS and source.shape == target.shape
    if not (is_large and source.ndim == 2 and source.strides[1] > source.strides[0] > 0):
        target[...] = source
        return
    for start in range(0, source.shape[1], _STRIP):
        target[:, start : start + _STRIP] = source[:, start : start + _STRIP]


def contiguous(array: Any) -> Any:
    if array.flags.c_contiguous:
        return array
    copy_into(copy := np.empty(array.shape, array.dtype), array)
    return copy
