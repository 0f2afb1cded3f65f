"""Random models must mean the same to ONNX Runtime before and after they are optimized.

PASSLAB_SEEDS=START:STOP runs other seeds than the usual few.
"""

import os

import numpy as np
import onnx
import pytest

import passlab
from tests.passes.random_builder import OPSETS
from tests.passes.random_graphs import random_model
from tests.support import op_counts, oracle

pytest.importorskip("onnxruntime")

SEEDS = range(*map(int, os.environ.get("PASSLAB_SEEDS", "0:60").split(":")))


def assert_same(result, model, feeds):
    onnx.checker.check_model(result.to_onnx(), full_check=True)
    for inputs in feeds:
        got, want = oracle(result, inputs), oracle(model, inputs)
        assert list(got) == list(want)
        for name, expected in want.items():
            slack = 2e-4 * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(got[name], expected, 0, slack, err_msg=name, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_optimize(seed):
    model, feeds = random_model(seed)
    run = passlab.optimize(model)
    assert_same(run, model, feeds)
    assert not passlab.optimize(run).log


@pytest.mark.parametrize("seed", SEEDS)
def test_optimize_transposes(seed):
    model, feeds = random_model(seed)
    run = passlab.passes.optimize_transposes.run(model)
    assert_same(run, model, feeds)
    assert op_counts(run)["Transpose"] <= op_counts(model)["Transpose"]


@pytest.mark.parametrize("seed", SEEDS)
def test_optimize_at_another_opset(seed):
    model, feeds = random_model(seed)
    opset = OPSETS[1:][seed % len(OPSETS[1:])]
    run = passlab.optimize(model, opset=opset)
    assert run.model.opset == opset
    assert_same(run, model, feeds)
