"""Seeded random graphs through the planner."""

import pytest

import passlab
from passlab.planner import layouts
from tests.passes.random_graphs import random_model
from tests.support import assert_runs


def run(seed, device):
    (model, feeds), stages = random_model(seed), passlab.stages()
    if seed % 3 == 0:
        stages.config.enable("assign_streams")
    options = {"optimize": "kernels", "stages": stages} if seed % 4 else {"optimize": "none"}
    assert_runs(model, feeds[0], device, 1e-3, **options)


@pytest.fixture(autouse=True)
def every_concat_in_place(monkeypatch):
    monkeypatch.setattr(layouts, "_SMALL_CONCAT", 1)


@pytest.mark.parametrize("seed", range(60))
def test_on_the_cpu(seed):
    run(seed, "cpu")


@pytest.mark.parametrize("seed", range(100, 112))
def test_on_cuda(seed, cuda):
    run(seed, cuda)
