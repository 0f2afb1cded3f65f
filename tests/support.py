"""Small models, inputs and an oracle for the tests."""

import importlib.util
from collections import Counter

import numpy as np
import onnx
import onnx.parser

import passlab
from passlab.devices.onnxruntime import OnnxRuntime
from tests.planner.checker import check_plan


def parse(text, opset=17, **weights):
    """A model from ONNX's text format, given as `(inputs) => (outputs) { nodes }`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.example": 1]>'
    model = onnx.parser.parse_model(f"{header} test {text}")
    if "com.example" not in text:
        del model.opset_import[1]
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def noise(model):
    """Inputs for a model whose inputs are floats of fixed shapes."""
    inputs = enumerate(passlab.load(model).inputs.items())
    return {name: normal(*fact.shape, seed=i, dtype=fact.dtype) for i, (name, fact) in inputs}


def op_types(model):
    return [node.op_type for node in passlab.load(model).ir.graph.all_nodes()]


def op_counts(model):
    return Counter(op_types(model))


def oracle(model, inputs):
    """The outputs on ONNX Runtime with its optimizer off.

    A GPU machine may lack that, and onnx.reference gets some operators wrong. There, the oracle is
    the CPU device on the graph as written, which these tests check wherever ONNX Runtime exists.
    """
    if importlib.util.find_spec("onnxruntime"):
        return OnnxRuntime(model)(inputs)
    return passlab.compile(model, device="cpu", optimize="none")(inputs)


def assert_close(got, want, tolerance=1e-4):
    """Equal names, shapes and types. Floats agree to a relative L2 error, and the rest exactly."""
    assert list(got) == list(want)
    for name, expected in want.items():
        actual = got[name]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        finite = np.isfinite(expected) if expected.dtype.kind == "f" else np.False_
        finite = np.broadcast_to(finite, expected.shape)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=name)
        if finite.any():
            a, b = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
            error = np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30)
            assert error <= tolerance, f"{name}: relative error {error:.3g}"


def assert_runs(model, inputs, device, tolerance=1e-4, **options):
    """Compiles a model and checks two calls: on a GPU, the second replays the captured graph."""
    program, want = passlab.compile(model, device=device, **options), oracle(model, inputs)
    assert_close(program(inputs), want, tolerance)
    assert_close(program(inputs), want, tolerance)
    for plan in program.plans:
        check_plan(plan)
    # The safety net must not hide a wrong library call from the tests.
    notes = [note for plan in program.plans for s in plan.steps for note in s.passed_over.values()]
    assert not any("differs" in note for note in notes), notes
    return program


def assert_no_fallback(program):
    """Every product and convolution went to its library, and all else to a generated kernel."""
    steps = program.steps
    tuned = {"cublaslt", "cudnn", "cudnn-attention", "fused-attention", "generated"}
    assert set(steps.implementation) <= tuned, steps.to_string()
    assert not steps.note.any(), steps[steps.note != ""].to_string()


def text_inputs(model, batch, length, seed=0):
    """Token ids, with the last row padded."""
    ids = np.random.default_rng(seed).integers(1, 250, (batch, length))
    mask = np.ones_like(ids)
    mask[-1, length - length // 3 :] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    return {name: inputs[name] for name in passlab.load(model).inputs}


def inputs_for(model, batch, length):
    """Inputs for a text or image model of the catalog."""
    image = passlab.load(model).inputs.get("pixel_values")
    if image is None:
        return text_inputs(model, batch, length)
    return {"pixel_values": normal(batch, *image.shape[1:])}
