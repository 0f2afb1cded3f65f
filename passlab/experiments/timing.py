"""Interleaved timing, and intervals for the ratio of two times."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from passlab.ops.facts import Array

# Runs something n times, and returns the milliseconds for each run.
Stopwatch = Callable[[int], float]

_WARM_UP_RUNS = 3
_SAMPLE_MS = 2.0  # Shorter runs are repeated within one sample, to outweigh the timer.
_MIN_ROUNDS, _MAX_ROUNDS = 7, 200
_RESAMPLES = 2000


def wall_clock(work: Callable[[], object]) -> Stopwatch:
    def measure(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return (time.perf_counter() - start) * 1e3 / count

    return measure


def interleave(stopwatches: Sequence[Stopwatch], seconds: float) -> Array:
    """A row of times for each round. Each round takes the variants in a new order, so that drift
    in the machine's speed falls on all alike."""
    warm = [min(measure(1) for _ in range(_WARM_UP_RUNS)) for measure in stopwatches]
    counts = [int(np.clip(_SAMPLE_MS / max(ms, 1e-6), 1, 1000)) for ms in warm]
    rng, deadline = np.random.default_rng(0), time.perf_counter() + seconds
    rounds: list[Array] = []
    while len(rounds) < _MIN_ROUNDS or (
        len(rounds) < _MAX_ROUNDS and time.perf_counter() < deadline
    ):
        rounds.append(np.empty(len(stopwatches)))
        for i in rng.permutation(len(stopwatches)):
            rounds[-1][i] = stopwatches[i](counts[i])
    return np.array(rounds)


def speedups(times: Array) -> tuple[Array, Array, Array]:
    """Each variant's speedup over the first, and the ends of its 95% bootstrap interval."""
    picks = np.random.default_rng(0).integers(len(times), size=(_RESAMPLES, len(times)))
    medians, resampled = np.median(times, axis=0), np.median(times[picks], axis=1)
    low, high = np.percentile(resampled[:, :1] / resampled, [2.5, 97.5], axis=0)
    speedup = medians[0] / medians
    return speedup, np.minimum(low, speedup), np.maximum(high, speedup)
