"""Calling a program."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import passlab
from passlab import PasslabError
from passlab.devices import specializing
from tests.support import assert_close, inputs_for, normal, oracle, parse

LINEAR = parse(
    """(float[N,8] x, float[N,1] gain) => (float[N,8] y) {
        a = MatMul(x, w) b = Tanh(a) y = Mul(b, gain) }""",
    w=normal(8, 8),
)


def feeds(rows, seed=0):
    return {"x": normal(rows, 8, seed=seed), "gain": normal(rows, 1, seed=seed)}


def test_results_are_not_overwritten_and_shapes_may_change(device, monkeypatch):
    monkeypatch.setattr(specializing, "MAX_PLANS", 2)
    program = passlab.compile(LINEAR, device=device)
    calls = [feeds(rows, seed) for seed, rows in enumerate((3, 3, 3, 0, 5, 1, 3))]
    for inputs, result in [(inputs, program(inputs)) for inputs in calls]:
        assert_close(result, oracle(LINEAR, inputs))


class Foreign:
    """An array of another library, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_strided_arrays_lists_and_dlpack(device):
    program, inputs = passlab.compile(LINEAR, device=device), feeds(4)
    want = oracle(LINEAR, inputs)
    backwards = np.asfortranarray(inputs["x"][::-1])[::-1]
    assert_close(program({"x": backwards, "gain": inputs["gain"].tolist()}), want)
    assert_close(program(inputs | {"x": Foreign(inputs["x"])}), want)


def test_device_inputs_give_device_outputs(cuda):
    program, inputs = passlab.compile(LINEAR, device=cuda), feeds(4)
    runner = program._runner
    there = inputs | {"x": runner.to_device(inputs["x"].T.copy()).T}
    first, _ = program(there)["y"], program(there | {"gain": inputs["gain"] * 2})
    assert runner.is_on_device(first)
    assert_close({"y": first.get()}, oracle(LINEAR, inputs))
    assert type(program(inputs)["y"]) is np.ndarray


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gains": normal(3, 1)}, "no input 'gains'. Did you mean 'gain'"),
        ({"gain": None}, "Missing input: 'gain'"),
        ({"x": normal(3, 8, dtype="f8")}, "'x' is float64, but the model takes float32"),
        ({"x": normal(3, 9)}, r"'x' has shape \[3, 9\], but the model takes \[N, 8\]"),
        ({"x": normal(8)}, r"'x' has shape \[8\]"),
        ({"gain": normal(4, 1)}, "Dimension N is 4 in input 'gain', but 3 in 'x'"),
        ({"x": [[1], [2, 3]]}, "'x' is no array"),
    ],
)
def test_wrong_inputs_are_named(change, message):
    program = passlab.compile(LINEAR, device="cpu")
    program(feeds(3))
    with pytest.raises(PasslabError, match=message):
        program({name: x for name, x in (feeds(3) | change).items() if x is not None})


@pytest.mark.parametrize("token", [256, -257, 2**40])
def test_a_bad_token_id_is_an_error_and_the_program_goes_on(token, device):
    model = passlab.datasets.load("tiny_encoder")
    program, inputs = passlab.compile(model, device=device), inputs_for(model, 2, 7)
    program(inputs)
    bad = inputs["input_ids"].copy()
    bad[1, 3] = token
    with pytest.raises(PasslabError, match=r"index is out of range in .*Gather"):
        program(inputs | {"input_ids": bad})
    assert_close(program(inputs), oracle(model, inputs))


def test_a_length_that_the_model_cannot_take_names_the_node():
    model = passlab.datasets.load("tiny_encoder")
    with pytest.raises(PasslabError, match=r"node '/model/.*"):
        passlab.compile(model, device="cpu")(inputs_for(model, 1, 300))


def test_calls_from_several_threads(device):
    program = passlab.compile(LINEAR, device=device)
    calls = [feeds(2 + seed % 2, seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, result in zip(calls, pool.map(program, calls), strict=True):
            assert_close(result, {"y": np.tanh(inputs["x"] @ normal(8, 8)) * inputs["gain"]})


def test_outputs_that_are_inputs_or_constants_and_defaults_that_are_overridden(device):
    model = parse(
        """(float[3] x, float s) => (float[3] same, int64[1] n, float[3] y) {
            same = Identity(x) n = Shape(x) y = Mul(x, s) }""",
        s=np.float32(2),
    )
    program, x = passlab.compile(model, device=device), normal(3)
    for inputs in ({"x": x}, {"x": x, "s": np.array(5, "f")}, {"x": x}):
        results = program(inputs)
        assert_close(results, oracle(model, inputs))
        assert not np.shares_memory(results["same"], x)
        results["n"][0] = 0


def test_shapes_and_outputs():
    program = passlab.compile(LINEAR, device="cpu", shapes={"x": (3, 8)}, outputs=["b"])
    assert_close(program({"x": normal(3, 8)}), {"b": np.tanh(normal(3, 8) @ normal(8, 8))})
    with pytest.raises(PasslabError, match=r"takes \[3, 8\]"):
        program({"x": normal(4, 8)})


def test_levels():
    model = passlab.datasets.load("tiny_cnn")
    assert passlab.compile(model, dry_run=True).optimize == "full"
    assert passlab.compile(passlab.optimize(model), dry_run=True).optimize == "kernels"
    as_written = passlab.compile(model, dry_run=True, optimize="none").steps
    assert list(as_written.operators).count("BatchNormalization") == 15


def test_an_operator_that_cannot_run_is_named():
    model = parse("(float[N] x) => (float[N] y) { [odd] y = com.example.Mystery(x) }")
    with pytest.raises(PasslabError, match=r"com\.example\.Mystery node 'odd'"):
        passlab.compile(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "no device 'gpu'"),
        ({"precision": "fp8"}, "no precision 'fp8'"),
        ({"optimize": "all"}, "no optimize level 'all'"),
        ({"force": {"MatMull": "host"}}, "Did you mean 'MatMul'"),
        ({"force": {"Tanh": "cublaslt"}, "shapes": {"x": (2, 8)}}, "cannot run on 'cublaslt'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(PasslabError, match=message):
        passlab.compile(LINEAR, dry_run=True, **options)


def _python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_without_cuda_packages():
    printed = _python(
        """
import sys
sys.modules.update(cupy=None, cuda=None, cudnn=None)
import passlab
model = passlab.datasets.load("tiny_cnn")
print(passlab.compile(model), len(passlab.compile(model, dry_run=True).kernels))
passlab.compile(model)({"pixel_values": __import__("numpy").zeros((1, 3, 64, 64), "f")})
try:
    passlab.compile(model, device="cuda")
except passlab.PasslabError as error:
    print(error)
print("heavy:", {"pandas", "matplotlib", "IPython", "anywidget"} & set(sys.modules))
"""
    ).stdout
    assert "on CPU (NumPy)" in printed and "needs CuPy" in printed and "[cuda13]" in printed
    assert "heavy: set()" in printed


def test_a_dry_run_cannot_be_called_and_its_profile_is_an_estimate():
    program = passlab.compile(LINEAR, dry_run=True, shapes={"x": (1000, 8)})
    with pytest.raises(PasslabError, match="dry run"):
        program(feeds(1000))
    profile = program.profile()
    assert "time_us" not in profile and "estimate" in profile.attrs["floor_us"]
    assert (profile.bytes[0], profile.flops[0]) == (4 * (2 * 8000 + 64), 2 * 1000 * 64)
    assert profile.floor_us[0] == pytest.approx(profile.bytes[0] / 3.35e6)


def test_a_profile_with_inputs_has_times(device):
    profile = passlab.compile(LINEAR, device=device).profile(feeds(3))
    assert len(profile) == 2 and (profile.time_us > 0).all()
