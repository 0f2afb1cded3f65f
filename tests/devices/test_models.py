"""Whole models, as exporters write them, against ONNX Runtime on the source."""

from pathlib import Path

import pytest

import passlab
from tests.support import assert_close, assert_no_fallback, assert_runs, inputs_for, oracle

BUNDLED = ["tiny_cnn", "tiny_encoder", "tiny_decoder"]
TOLERANCES = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 5e-3, "bf16": 5e-2}


@pytest.mark.parametrize("level", ["none", "kernels"])
@pytest.mark.parametrize("name", BUNDLED)
def test_the_lower_levels(name, level, device):
    model = passlab.datasets.load(name)
    program = assert_runs(model, inputs_for(model, 2, 7), device, 1e-5, optimize=level)
    if device == "cuda":
        assert_no_fallback(program)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", [*BUNDLED, "vit", "gpt2"])
def test_each_precision_at_odd_sizes(name, precision, device):
    path = Path(__file__).with_name(f"small_{name}.onnx")
    model = passlab.datasets.load(name) if name in BUNDLED else passlab.load(path)
    inputs = inputs_for(model, 3, 37)
    program = assert_runs(model, inputs, device, TOLERANCES[precision], precision=precision)
    if device == "cuda":
        assert_no_fallback(program)


@pytest.mark.real_models
@pytest.mark.parametrize("name", ["minilm", "resnet50_ts"])
def test_real_models_optimize_save_and_run_at_two_shapes(name, device, tmp_path):
    source = passlab.datasets.load(name)
    passlab.optimize(source).save(tmp_path / "optimized.onnx")
    program = passlab.compile(tmp_path / "optimized.onnx", device=device)
    for batch, length in ((1, 37), (2, 128)):
        inputs = inputs_for(source, batch, length)
        want = oracle(source, inputs)
        assert_close(oracle(tmp_path / "optimized.onnx", inputs), want)
        assert_close(program(inputs), want)
        assert_close(program(inputs), want)
    if device == "cuda":
        assert_no_fallback(program)
