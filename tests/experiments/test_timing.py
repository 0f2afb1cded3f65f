"""The statistics, on a simulated machine whose clock the stopwatches advance."""

import types

import numpy as np
import pytest

from passlab.experiments import timing


class Machine:
    def __init__(self, monkeypatch, seed=0, noise=0.05):
        self.now, self.noise, self.rng = 0.0, noise, np.random.default_rng(seed)
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))

    def build(self, ms, luck=0.0):
        """Runs are noisy, are sometimes interrupted, and drift. A build has its own luck."""
        ms *= np.exp(self.rng.normal(0, luck))

        def measure(count):
            drift = 1 + 6 * self.noise * np.sin(self.now * 5)
            taken = ms * drift * np.exp(self.rng.normal(0, self.noise))
            taken *= 3 if self.rng.random() < self.noise else 1
            self.now += taken * count / 1e3
            return taken

        return measure

    def measure(self, times, luck=0.0, seconds=2):
        def rebuild(i):
            self.now += 0.01
            return self.build([*times, times[0]][i], luck)

        field = [rebuild(i) for i in range(len(times) + 1)]
        return timing.measure(field, seconds, rebuild, 0.03)


def test_equal_variants_are_seldom_told_apart_even_when_builds_differ(monkeypatch):
    found = [Machine(monkeypatch, seed).measure([4, 4], luck=0.04) for seed in range(20)]
    assert sum(not each.low[1] <= 1 <= each.high[1] for each in found) <= 1


def test_a_slowdown_of_a_tenth_is_found(monkeypatch):
    found = [Machine(monkeypatch, seed).measure([4, 4.4], luck=0.02) for seed in range(20)]
    assert sum(each.high[1] < 1 for each in found) >= 19
    assert np.median([each.speedup[1] for each in found]) == pytest.approx(1 / 1.1, rel=0.01)


def test_timing_ends_when_the_interval_is_tight(monkeypatch):
    machine = Machine(monkeypatch, noise=0.001)
    assert machine.measure([2, 1], seconds=60).speedup[1] == pytest.approx(2, rel=0.01)
    assert machine.now < 1


def test_timing_ends_with_the_budget(monkeypatch):
    machine = Machine(monkeypatch, noise=0.15)
    machine.measure([2, 2], luck=0.1, seconds=1)
    assert 0.7 < machine.now < 1.2


def test_a_slow_model_gets_enough_rounds_for_an_interval(monkeypatch):
    found = Machine(monkeypatch).measure([5000, 5000], seconds=1)
    assert (found.rounds, found.heats) == (6, 1)


def test_interrupted_samples_are_taken_again():
    rng = np.random.default_rng(0)
    field = [lambda _, ms=ms: ms + 4 * (rng.random() < 0.5) for ms in (2, 1, 2)]
    found = timing.measure(field, seconds=60)
    assert 1.9 < found.low[1] < found.high[1] < 2.1


def test_six_wins_in_seven_rounds_are_not_yet_a_difference():
    times = np.ones((7, 3))
    times[:6, 1] = 0.5
    found = timing.estimate([times])
    assert found.low[1] <= 1 < found.speedup[1]


def test_a_control_that_seems_faster_widens_the_interval():
    found = timing.estimate([np.tile([1.0, 0.95, 0.9], (30, 1))])
    assert found.low[1] < 1 < found.speedup[1]
