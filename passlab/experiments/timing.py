"""Interleaved timing, and intervals for the ratio of two times."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, stdtrit

from passlab.core.collector import collector_paused
from passlab.ops.facts import Array

# Runs something n times, and returns the milliseconds for each run.
Stopwatch = Callable[[int], float]

# Each variant has run before it gets here, and caches matter little to a long run.
_WARM_UP_RUNS, _WARM_MS = 3, 50.0
_SAMPLE_MS = 1.0  # Shorter runs are repeated within one sample, to outweigh the timer.
# Fewer than 6 rounds give no 95% interval for a median. Fewer than 30 can be tight by luck.
_MIN_ROUNDS, _FIRST_LOOK, _MAX_ROUNDS = 6, 30, 500
_MIN_HEATS, _MAX_HEATS = 4, 10
_RESAMPLES = 1000
# A short sample that is this much slower than the best was likely interrupted, and is taken again.
_INTERRUPTED, _SHORT_MS, _RETAKES = 1.5, 10.0, 4
RESOLUTION = 0.01  # No smaller difference is ever claimed.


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
    heats: int


def measure(
    field: Sequence[Stopwatch],
    seconds: float,
    rebuild: Callable[[int], Stopwatch] | None = None,
    build_seconds: float = 0,
) -> Estimate:
    """Times the baseline, the other variants and, last in `field`, a copy of the baseline.

    Two builds of one graph can differ by 10%, through where their memory and threads happen to
    lie. So while time remains, the whole field is built anew and runs another heat.
    """
    warm = np.array(list(map(_warm_ms, field))).clip(1e-6)
    rng = np.random.default_rng(0)
    least_seconds = _MIN_ROUNDS * (warm @ _runs_per_sample(warm)) / 1e3
    deadline, heats = time.perf_counter() + seconds, []
    while True:
        left, share = deadline - time.perf_counter(), max(seconds / _MAX_HEATS, least_seconds)
        is_last = rebuild is None or left < 2 * share + build_seconds
        heats.append(_heat(field, warm, left if is_last else share, rng))
        found = estimate(heats)
        is_tight = len(heats) >= _MIN_HEATS and max(found.high / found.low) < 1 + 5 * RESOLUTION
        if rebuild is None or is_last or is_tight or len(heats) == _MAX_HEATS:
            return found
        start = time.perf_counter()
        built = {i: rebuild(i) for i in rng.permutation(len(field)).tolist()}
        field, build_seconds = [built[i] for i in sorted(built)], time.perf_counter() - start


def _warm_ms(watch: Stopwatch) -> float:
    times = [watch(1)]
    while len(times) < _WARM_UP_RUNS and times[-1] < _WARM_MS:
        times.append(watch(1))
    return min(times)


def _heat(
    field: Sequence[Stopwatch], warm: Array, seconds: float, rng: np.random.Generator
) -> Array:
    """A row of times for each round, which takes the variants in a new order."""
    counts = _runs_per_sample(warm)
    deadline, next_look = time.perf_counter() + seconds, _FIRST_LOOK
    times, best = np.empty((_MAX_ROUNDS, len(field))), warm.copy()
    with collector_paused():
        for rounds in range(1, _MAX_ROUNDS + 1):
            for i in rng.permutation(len(field)):
                times[rounds - 1, i] = _sample(field[i], counts[i], best[i])
                best[i] = min(best[i], times[rounds - 1, i])
            if rounds >= _MIN_ROUNDS and time.perf_counter() >= deadline:
                break
            if rounds == next_look:
                next_look *= 2
                low, high = _bootstrap(_steady(times[:rounds]))
                if max(high / low) < 1 + 2 * RESOLUTION:
                    break
    return times[:rounds]


def _sample(watch: Stopwatch, count: int, best: float) -> float:
    taken = watch(count)
    for _ in range(_RETAKES if best * count < _SHORT_MS else 0):
        if taken > _INTERRUPTED * best:
            taken = min(taken, watch(count))
    return taken


def _runs_per_sample(warm: Array) -> list[int]:
    """Variants of like speed get the same count, since a sample's first run finds cold caches."""
    counts = _SAMPLE_MS / warm[0] * 4.0 ** np.round(np.log2(warm[0] / warm) / 2)
    return counts.clip(1, 1000).astype(int).tolist()


def estimate(heats: Sequence[Array]) -> Estimate:
    """A heat has a row for each round. Its first column is the baseline, and its last the control.

    An interval covers the noise of the rounds, whatever the control seems to gain or lose, and
    the spread between the heats.
    """
    steady = _steady(np.concatenate(heats))
    medians = np.median(steady, axis=0)
    speedup = medians[0] / medians
    low, high = _bootstrap(steady)
    margin = max(speedup[-1], 1 / speedup[-1], 1 + RESOLUTION)
    spread = _spread(heats) * (1 + RESOLUTION)
    low, high = (
        np.minimum(low / margin, speedup / spread),
        np.maximum(high * margin, speedup * spread),
    )
    low[0] = high[0] = 1
    sizes = len(steady), len(heats)
    return Estimate(medians[:-1], speedup[:-1], low[:-1], high[:-1], speedup[-1], *sizes)


def _steady(times: Array) -> Array:
    """The machine's speed drifts. Dividing by each round's pace leaves what the variants do."""
    times = times.clip(1e-9)
    pace = np.exp(np.log(times).mean(axis=1, keepdims=True))
    return times / pace * np.median(pace)


def _bootstrap(times: Array) -> Array:
    """The ends of a 95% interval for each speedup over the first column."""
    count = len(times)
    picks = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    resampled = np.stack([np.median(column[picks], axis=1) for column in times.T], axis=1)
    low, high = np.percentile(resampled[:, :1] / resampled, [2.5, 97.5], axis=0)
    if count >= _FIRST_LOOK:
        return np.array([low, high])
    # With few rounds the bootstrap is too sure of itself. The sign test's interval is exact.
    ratios = np.sort(times[:, :1] / times, axis=0)
    cut = max(int(sum(bdtr(np.arange(count), count, 0.5) <= 0.025)) - 1, 0)
    return np.array([np.minimum(low, ratios[cut]), np.maximum(high, ratios[-1 - cut])])


def _spread(heats: Sequence[Array]) -> Array:
    """Half of a 95% interval over the heats, as a factor. Two have only their distance.

    It is Tukey and McLaughlin's for a trimmed mean, so that one unlucky build does not decide.
    """
    logs = np.log([np.median(_steady(heat), axis=0) for heat in heats])
    ratios, count = np.sort(logs[:, :1] - logs, axis=0), len(heats)
    if count < 3:
        return np.exp(ratios[-1] - ratios[0])
    cut = count // 5
    kept, deviation = count - 2 * cut, ratios.clip(ratios[cut], ratios[-1 - cut]).std(0, ddof=1)
    return np.exp(stdtrit(kept - 1, 0.975) * deviation * np.sqrt(count) / kept)
