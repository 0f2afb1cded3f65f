"""Checks a small graph three ways: the operators left, the numbers, and that it is finished."""

import onnx

import passlab
from passlab.checks.inputs import example_inputs
from tests.support import assert_close, op_types, oracle


def optimized(model, *cases):
    """Optimizes a model, and compares it with its source on these inputs or on made-up ones."""
    run = passlab.optimize(model)
    for inputs in cases or [example_inputs(model, sizes) for sizes in ((2, 5, 6), (1, 1, 4))]:
        assert_close(oracle(run, inputs), oracle(model, inputs), 1e-5)
    onnx.shape_inference.infer_shapes(run.to_onnx(), check_type=True, strict_mode=True)
    assert not (again := passlab.optimize(run).log), again
    return run


def assert_becomes(model, expected, *cases):
    """`expected` lists the operators that are left, in any order. None means the same ones."""
    wanted = op_types(model) if expected is None else expected.split()
    left = op_types(optimized(model, *cases))
    assert sorted(left) == sorted(wanted), left
