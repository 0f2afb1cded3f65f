"""ONNX's own node test cases, from the installed package."""

import functools
import warnings

import numpy as np
import onnx

from passlab.ops.evaluation import RANDOM


def _value(item):
    if isinstance(item, list):
        return [_value(each) for each in item]
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


class Case:
    def __init__(self, case):
        self.name, self.model, self.rtol, self.atol = case.name, case.model, case.rtol, case.atol
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        self.inputs = {v.name: _value(x) for v, x in zip(graph.input, inputs, strict=True)}
        self.outputs = {v.name: _value(x) for v, x in zip(graph.output, outputs, strict=True)}
        self.op_types = {node.op_type for node in graph.node}
        # ONNX does not say which generator is used, so the numbers of these are only examples.
        self.is_random = bool(self.op_types & RANDOM)
        values = (*self.inputs.values(), *self.outputs.values())
        self.has_only_tensors = all(hasattr(x, "dtype") for x in values)

    def check(self, results):
        for name, want in self.outputs.items():
            self._compare(results[name], want)

    def _compare(self, got, want):
        if want is None or isinstance(want, list):
            assert type(got) is type(want), self.name
            for pair in zip(got or (), want or (), strict=True):
                self._compare(*pair)
            return
        want = np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), self.name
        if self.is_random:
            return
        if want.dtype.kind in "biuO":
            np.testing.assert_array_equal(got, want, err_msg=self.name)
        else:  # The cases compute in 16 bits where passlab computes in 32.
            slack = {"float16": 4e-3, "bfloat16": 3e-2}.get(want.dtype.name, 0)
            rtol, atol = max(self.rtol, slack), max(self.atol, slack, 1e-6)
            a, b = got.astype(np.complex128), want.astype(np.complex128)
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=self.name)


@functools.cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return [Case(case) for case in collect_testcases(None)]


def cases():
    """Those that are deterministic, and take and give only tensors."""
    return [
        case
        for case in all_cases()
        if case.has_only_tensors and not case.is_random and "training_dropout" not in case.name
    ]
