"""ONNX's node test cases with their inputs frozen: what is folded must be what they expect."""

import os

import numpy as np
import onnx
import pytest

import passlab
from tests.node_cases import cases

# The usual run takes every fourth case, and PASSLAB_ALL_CASES=1 takes all.
STRIDE = 1 if os.environ.get("PASSLAB_ALL_CASES") else 4
PARTS = 4


def frozen(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.ClearField("input")
    model.ir_version = max(model.ir_version, 4)
    for name, array in case.inputs.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def results(model):
    outputs = {value.name: value.const_value for value in model.ir.graph.outputs}
    if None in outputs.values():
        return passlab.compile(model, device="cpu", optimize="none")({})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def holds(case, model):
    try:
        case.check(results(model))
    except (AssertionError, passlab.PasslabError):
        return False
    return True


@pytest.mark.parametrize("part", range(PARTS))
def test_folding_gives_the_expected_outputs(part):
    wrong, folded, chosen = [], 0, cases()[::STRIDE][part::PARTS]
    for case in chosen:
        source = passlab.load(frozen(case))
        model = passlab.optimize(source).model
        folded += not model.node_count
        # What is left to run is held against the optimizer only if its source runs right.
        if not holds(case, model) and (not model.node_count or holds(case, source)):
            wrong.append(case.name)
    assert not wrong
    assert folded > 0.7 * len(chosen)
