"""Building the target of a Reshape from sizes, each an integer or else read at run time."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.rewrite.terms import Tensor, Term, op


def size_of(x: Tensor, axis: int) -> Any:
    """One size of a tensor: an integer, or a term of shape [1]."""
    size = x.shape[axis]
    return size if isinstance(size, int) else op.Gather(op.Shape(x), [axis % x.rank])


def divided(size: Any, divisor: int) -> Any:
    return size / divisor if isinstance(size, Term) else size // divisor


def shape_of(*sizes: Any) -> Any:
    if not any(isinstance(size, Term) for size in sizes):
        return np.array(sizes, np.int64)
    return op.Concat(*(size if isinstance(size, Term) else [size] for size in sizes), axis=0)
