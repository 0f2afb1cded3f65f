"""Numbers for generated graphs: plain ones, and those at which identities tend to break."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.facts import Array

Sampler = Callable[[np.random.Generator, tuple[int, ...]], Any]


def _counting(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    count = np.prod(shape, dtype=int)
    return ((np.arange(count) + rng.integers(7)) % 7 - 3).reshape(shape)


def _normal(scale: float, mean: float = 0) -> Sampler:
    return lambda rng, shape: rng.normal(mean, scale, shape)


def _positive(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.uniform(0.5, 3, shape)


def _edges(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.choice([0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 6, -7, 12, -12], shape)


def _filled(number: float) -> Sampler:
    return lambda _, shape: np.full(shape, number)


def _nearly(number: float) -> Sampler:
    """All but the last element, for a rule that looks only at the first."""

    def make(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        array = np.full(shape, number)
        array.flat[-1:] = 3
        return array

    return make


INPUTS = (_counting, _normal(1), _positive, _edges, _normal(1e-8), _normal(8))
USUAL_CONSTANT = 3


def constant_samplers(numbers: Sequence[float]) -> list[Sampler]:
    """`numbers` are those that the rule itself mentions."""
    varied = [_filled(2), _filled(1), _filled(0), _positive, _normal(1), _counting, _normal(1)]
    special = (*numbers, 1, 0, -1, 0.5, 3, 6, 1e-5, 1e-9, 1.001)
    return [*varied, *map(_filled, special), _nearly(0), _nearly(1)]


def sample(sampler: Sampler, name: Any, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
    array = np.asarray(sampler(np.random.default_rng(zlib.crc32(repr(name).encode())), shape))
    if dtype == dtypes.BOOL:
        return np.asarray(array > 0.75)
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(array) if dtype.kind == "u" else array).astype(dtype)
