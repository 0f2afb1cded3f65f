"""Interleaved timing, and intervals for the ratio of two times."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from passlab.ops.facts import Array
from passlab.rewrite.manager import collector_paused

# Runs something n times, and returns the milliseconds for each run.
Stopwatch = Callable[[int], float]

_WARM_UP_RUNS = 3
_SAMPLE_MS = 1.0  # Shorter runs are repeated within one sample, to outweigh the timer.
# Fewer than 6 rounds give no 95% interval for a median. Fewer than 30 can be tight by luck.
_MIN_ROUNDS, _FIRST_LOOK, _MAX_ROUNDS = 7, 30, 1000
_RESAMPLES = 1000
# Two builds of one graph differ by about this much, through where their memory happens to lie.
RESOLUTION = 0.01


def wall_clock(work: Callable[[], object]) -> Stopwatch:
    def measure(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return (time.perf_counter() - start) * 1e3 / count

    return measure


class Estimate(NamedTuple):
    """An entry for each variant. `control` is the speedup of the baseline over itself."""

    median_ms: Array
    speedup: Array
    low: Array
    high: Array
    control: float
    rounds: int


def measure(stopwatches: Sequence[Stopwatch], control: Stopwatch, seconds: float) -> Estimate:
    """Times the variants, and a second copy of the first, until the intervals are tight or
    `seconds` have passed. Each round takes them in a new order."""
    field = [*stopwatches, control]
    counts, rng = _runs_per_sample(field), np.random.default_rng(0)
    deadline, next_look = time.perf_counter() + seconds, _FIRST_LOOK
    times = np.empty((_MAX_ROUNDS, len(field)))
    with collector_paused():
        for rounds in range(1, _MAX_ROUNDS + 1):
            for i in rng.permutation(len(field)):
                times[rounds - 1, i] = field[i](counts[i])
            if rounds >= _MIN_ROUNDS and time.perf_counter() >= deadline:
                break
            if rounds == next_look:
                next_look *= 2
                _, low, high = _bootstrap(times[:rounds])
                if np.all(high / low < 1 + 2 * RESOLUTION):
                    break
    return estimate(times[:rounds])


def _runs_per_sample(field: Sequence[Stopwatch]) -> list[int]:
    """Variants of like speed get the same count, since a sample's first run finds cold caches."""
    warm = np.array([min(watch(1) for _ in range(_WARM_UP_RUNS)) for watch in field]).clip(1e-6)
    counts = _SAMPLE_MS / warm[0] * 4.0 ** np.round(np.log2(warm[0] / warm) / 2)
    return counts.clip(1, 1000).astype(int).tolist()


def estimate(times: Array) -> Estimate:
    """`times` has a row for each round. Its first column is the baseline, its last the control.

    Whatever the control seems to gain or lose is an error of the method, and widens every interval.
    """
    medians, low, high = _bootstrap(times)
    speedup = medians[0] / medians
    margin = max(speedup[-1], 1 / speedup[-1], 1 + RESOLUTION)
    low, high = np.minimum(low, speedup) / margin, np.maximum(high, speedup) * margin
    low[0] = high[0] = 1
    return Estimate(medians[:-1], speedup[:-1], low[:-1], high[:-1], speedup[-1], len(times))


def _bootstrap(times: Array) -> tuple[Array, Array, Array]:
    """The median times, and the ends of a 95% interval for each speedup over the first."""
    times = times.clip(1e-9)
    # The machine's speed drifts. Dividing by each round's pace leaves what the variants do.
    pace = np.exp(np.log(times).mean(axis=1, keepdims=True))
    steady = times / pace * np.median(pace)
    picks = np.random.default_rng(0).integers(len(times), size=(_RESAMPLES, len(times)))
    resampled = np.stack([np.median(column[picks], axis=1) for column in steady.T], axis=1)
    low, high = np.percentile(resampled[:, :1] / resampled, [2.5, 97.5], axis=0)
    return np.median(steady, axis=0), low, high
