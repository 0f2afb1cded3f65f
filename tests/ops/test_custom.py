"""Operators that a user defines."""

import numpy as np
import pytest

import passlab
from passlab import op, var
from passlab.core.errors import DeviceError
from passlab.ops import base
from tests.emulator import nvrtc
from tests.support import assert_close, normal, op_types, oracle, parse

MODEL = parse(
    """(float[n,5] x) => (float[5,n] y) {
        turned = Transpose(x)
        positive = Relu(turned)
        square = Mul(positive, positive)
        y = Sqrt(square) }"""
)
INPUTS = {"x": normal(70, 5)}


@pytest.fixture(autouse=True)
def forgetting():
    before = dict(base.OPERATORS)
    yield
    base.OPERATORS.clear()
    base.OPERATORS.update(before)
    base.signature.cache_clear()
    base._binding.cache_clear()


def rewritten(verify=False, **attributes):
    @passlab.rule(op.Mul(op.Relu(var.x), op.Relu(var.x)))
    def fuse_squared_relu(x):
        return op.SquaredRelu(x, **attributes)

    run = passlab.Manager("mine", [fuse_squared_relu]).run(MODEL, verify=verify)
    assert "SquaredRelu" in op_types(run)
    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3)])
def test_own_source_runs_whatever_the_layout_and_precision(precision, tolerance, device):
    class SquaredRelu(passlab.Operator):
        gain: float = 0.5
        cuda = "const T positive = x[i] > 0 ? x[i] : 0; out[i] = gain * positive * positive;"

        def array(self, xp, x):
            return self.gain * np.maximum(x, 0) ** 2

    program = passlab.compile(rewritten(True, gain=1.0), device=device, precision=precision)
    assert_close(program(INPUTS), oracle(MODEL, INPUTS), tolerance)
    if device == "cuda":
        assert any(SquaredRelu.cuda in source for source in program.kernels.values())
        nvrtc.assert_compiles_without_spills(program.kernels)


def test_an_elementwise_operator_fuses_with_no_source(cuda):
    class SquaredRelu(passlab.Operator):
        kind = passlab.Kind.ELEMENTWISE

        def array(self, xp, x):
            return np.maximum(x, 0) ** 2

    program = passlab.compile(rewritten(), device=cuda)
    assert_close(program(INPUTS), oracle(MODEL, INPUTS))
    assert list(program.steps.operators) == ["Transpose + SquaredRelu + Sqrt"]


def test_code_that_cannot_be_traced_runs_as_array_code(cuda):
    class SquaredRelu(passlab.Operator):
        kind = passlab.Kind.ELEMENTWISE

        def array(self, xp, x):
            y = x * x
            y[x < 0] = 0
            return y

    program = passlab.compile(rewritten(), device=cuda)
    assert_close(program(INPUTS), oracle(MODEL, INPUTS))
    assert "array" in set(program.steps.implementation)


def test_a_new_definition_replaces_the_old_and_verify_sees_it():
    class SquaredRelu(passlab.Operator):
        def array(self, xp, x):
            return x * x

    with pytest.raises(passlab.VerificationError, match="fuse_squared_relu"):
        rewritten(verify=True)

    class SquaredRelu(passlab.Operator):  # noqa: F811
        def array(self, xp, x):
            return xp.maximum(x, 0) * x

    run = rewritten(verify=True)
    table = passlab.compare({"plain": MODEL, "fused": run}, inputs=INPUTS, device="cpu").frame
    assert (table.error.fillna(0) < 1e-6).all()


def test_own_shapes_launch_and_several_results(device):
    class Extremes(passlab.Operator):
        domain = "com.example"
        cuda = """
            const T* row = x + blockIdx.x * x_shape[1];
            T best = threadIdx.x ? -row[0] : row[0];
            for (int k = 1; k < x_shape[1]; ++k) {
              const T next = threadIdx.x ? -row[k] : row[k];
              best = next > best ? next : best;
            }
            best = (threadIdx.x ? -best : best) + (shift ? *shift : 0);
            (threadIdx.x ? out1 : out)[blockIdx.x] = best;
        """

        def infer(self, x, shift=None):
            return [passlab.Fact(np.float32, [x.shape[0]])] * 2

        def launch(self, x, shift=None):
            return x.shape[0], 2

        def array(self, xp, x, shift=None):
            return [each + (0 if shift is None else shift) for each in (x.max(1), x.min(1))]

    model = parse(
        """(float[n,5] x) => (a, b, c) {
        a, b = com.example.Extremes(x)
        unused, c = com.example.Extremes(x, two) }""",
        two=np.float32(2),
    )
    x = INPUTS["x"]
    wanted = {"a": x.max(1), "b": x.min(1), "c": x.min(1) + 2}
    assert_close(passlab.compile(model, device=device)(INPUTS), wanted)


def test_a_users_operator_never_hides_a_standard_one():
    with pytest.raises(passlab.PasslabError, match="ONNX has an operator Relu"):

        class Relu(passlab.Operator):
            def array(self, xp, x):
                return -x

    assert_close(passlab.compile(MODEL, device="cpu")(INPUTS), oracle(MODEL, INPUTS))


@pytest.mark.parametrize(
    ("formula", "message"),
    [(lambda x: x[:1], "`array` gives the shape"), (lambda x: x.__imul__(2), "read-only")],
)
def test_faulty_array_code_is_reported(formula, message):
    class SquaredRelu(passlab.Operator):
        def array(self, xp, x):
            return formula(x)

    with pytest.raises(DeviceError, match=message):
        passlab.compile(rewritten(), device="cpu")(INPUTS)


def test_faulty_definitions_are_refused_at_once():
    with pytest.raises(passlab.PasslabError, match="needs a method array"):

        class Empty(passlab.Operator):
            pass

    with pytest.raises(passlab.PasslabError, match=r"Odd\.table is annotated"):

        class Odd(passlab.Operator):
            table: dict

            def array(self, xp, x):
                return x
