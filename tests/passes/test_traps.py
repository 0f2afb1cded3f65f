"""Small models that tempt an optimizer into a wrong rewrite. Each says how in its first line."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import passlab
from passlab.devices.onnxruntime import OnnxRuntime
from tests.support import assert_close

pytest.importorskip("onnxruntime")

TRAPS = sorted(Path(__file__).with_name("traps").glob("*.onnxtxt"))
SIZES = [(3, 5, 2, 7), (1,), (6, 2, 4, 1)]


def runnable(model):
    """Operators of the made-up domain become one that ONNX Runtime has, and no pass knows."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for node in copy.graph.node:
        if node.domain == "com.example":
            gain = 2.0 + sum(f"{node.op_type}{node.attribute}".encode()) % 7
            node.CopyFrom(onnx.helper.make_node("Selu", node.input, node.output, gamma=gain))
    return OnnxRuntime(copy)


def fed_inputs(model):
    stored = {tensor.name for tensor in model.graph.initializer if model.ir_version < 4}
    return [value for value in model.graph.input if value.name not in stored]


def interface(model):
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [(value.name, value.type, value.name in stored) for value in fed_inputs(model)]
    return inputs, [(value.name, value.type) for value in model.graph.output]


def inputs_at(model, sizes, flag):
    """Unnamed sizes all differ, and initializers that may be overridden are."""
    rng, supply, named, inputs = np.random.default_rng(0), itertools.cycle(sizes), {}, {}
    for value in fed_inputs(model):
        tensor, shape = value.type.tensor_type, []
        for dim in tensor.shape.dim:
            size = dim.dim_value if dim.HasField("dim_value") else next(supply)
            shape.append(
                size if dim.dim_param in ("", "?") else named.setdefault(dim.dim_param, size)
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        numbers = rng.normal(0, 2 if dtype.kind == "f" else 40, shape)
        inputs[value.name] = np.asarray(np.abs(numbers) if dtype.kind == "u" else numbers, dtype)
        if dtype.kind == "b":
            inputs[value.name] = np.asarray((numbers > 0) ^ flag)
    return inputs


def spread_of(session, inputs):
    runs = [session(inputs) for _ in range(300)]
    return [np.std([run[name] for run in runs], axis=0).mean() for name in runs[0]]


def test_all_traps_are_there():
    assert len(TRAPS) == 55


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap_holds(path):
    source = onnx.parser.parse_model(path.read_text(encoding="utf-8"))
    run = passlab.optimize(source)
    result = run.to_onnx()
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source)
    assert result.ByteSize() <= source.ByteSize() + 1024
    assert not passlab.optimize(run).log
    before, after = runnable(source), runnable(result)
    for sizes, flag in itertools.product(SIZES, (False, True)):
        inputs = inputs_at(source, sizes, flag)
        if path.stem.startswith("random"):
            assert spread_of(after, inputs) == pytest.approx(spread_of(before, inputs), rel=0.3)
        else:
            assert_close(after(inputs), before(inputs))
