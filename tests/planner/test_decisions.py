"""What the stages make of small graphs. Each plan is also run."""

import numpy as np
import pytest

import passlab
from tests.support import assert_no_fallback, assert_runs, noise, normal, parse


def case(text, expected, opset=17, **weights):
    return parse(text, opset, **weights), expected


W, B, K = normal(8, 16), normal(16), normal(8, 4, 3, 3)
CASES = {
    "a chain with broadcasts": case(
        """(float[3,5,8] x, float[5,1] g) => (float[3,5,8] y) {
            a = Mul(x, g) b = Relu(a) y = Sub(b, x) }""",
        ["Mul + Relu + Sub"],
    ),
    "a reduction with what precedes and follows it": case(
        """(float[5,40] x) => (float[5,40] y) {
            a = Abs(x) m = ReduceMax<axes=[1]>(a) s = Sqrt(m) y = Div(a, s) }""",
        ["Abs + ReduceMax + Sqrt + Div"],
    ),
    "reductions over different axes stay apart": case(
        "(float[6,6] x) => (float[6,6] y) { a = Softmax<axis=0>(x) y = Softmax<axis=1>(a) }",
        ["Softmax", "Softmax"],
    ),
    "a value that is also an output is stored": case(
        "(float[7] x) => (float[7] a, float[7] y) { a = Exp(x) y = Neg(a) }", ["Exp", "Neg"]
    ),
    "fusing around a product would be a cycle": case(
        """(float[4,8] x, float[8,8] w) => (float[4,8] y) {
            a = Tanh(x) b = MatMul(a, w) y = Mul(a, b) }""",
        ["Tanh", "Linear", "Mul"],
    ),
    "bias, residual and activation": case(
        """(float[2,3,8] x, float[2,3,16] r) => (float[2,3,16] y) {
            a = MatMul(x, w) c = Add(a, b) d = Add(r, c) y = Relu(d) }""",
        ["Linear"],
        w=W,
        b=B,
    ),
    "an epilogue through a Reshape": case(
        """(float[6,8] x, float[2,3,16] r) => (float[2,3,16] y) {
            a = MatMul(x, w) s = Reshape(a, shape) c = Add(s, b) d = Add(r, c) y = Relu(d) }""",
        ["Linear"],
        w=W,
        b=B,
        shape=np.int64([2, 3, 16]),
    ),
    "an epilogue through a Transpose": case(
        """(float[6,8] x) => (float[16,16] y) {
            a = MatMul(x, w) t = Transpose(a) r = Relu(t) y = MatMul(r, v) }""",
        ["Linear", "Linear"],
        w=W,
        v=normal(6, 16),
    ),
    "the tanh GELU is an epilogue": case(
        '(float[6,8] x) => (float[6,16] y) { a = MatMul(x, w) y = Gelu<approximate="tanh">(a) }',
        ["Linear"],
        20,
        w=W,
    ),
    "the exact GELU is not": case(
        "(float[6,8] x) => (float[6,16] y) { a = MatMul(x, w) y = Gelu(a) }",
        ["Linear", "Gelu"],
        20,
        w=W,
    ),
    "a residual after the activation is not": case(
        """(float[6,8] x, float[6,16] r) => (float[6,16] y) {
            a = MatMul(x, w) c = Relu(a) y = Add(c, r) }""",
        ["Linear", "Add"],
        w=W,
    ),
    "views feed a product": case(
        """(float[8,12] x) => (float[6,6] y) {
            a, b = Split<axis=1>(x) t = Transpose(a) y = MatMul(t, b) }""",
        ["Linear"],
    ),
    "padding is absorbed": case(
        "(float[1,4,6,6] x) => (float[1,8,5,6] y) { p = Pad(x, pads) y = Conv(p, k) }",
        ["FusedConv"],
        k=K,
        pads=np.int64([0, 0, 1, 0, 0, 0, 0, 2]),
    ),
    "a ConvTranspose of stride 1 is a Conv": case(
        """(float[1,8,5,5] x) => (float[1,8,6,8] y) {
            y = ConvTranspose<group=2, pads=[1,0,0,1], dilations=[1,2]>(x, k) }""",
        ["FusedConv"],
        k=K,
    ),
    "products write into a Concat": case(
        """(float[6,8] x, float[6,8] z) => (float[6,32] y) {
            a = MatMul(x, w) c = MatMul(z, w) y = Concat<axis=1>(a, c) }""",
        ["Linear", "Linear"],
        w=W,
    ),
    "kernels write into a Concat": case(
        """(float[2,64,70] x) => (float[2,192,70] y) {
            a = Relu(x) b = Softmax(x) c = Tanh(x) y = Concat<axis=1>(a, b, c) }""",
        ["Relu", "Softmax", "Tanh"],
    ),
    "unused outputs are dropped": case(
        """(float[3,8] x) => (float[3,8] y) {
            n, mean, factor = LayerNormalization(x, g) y = Tanh(n) }""",
        ["LayerNormalization + Tanh"],
        g=normal(8),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_launches(name, device):
    model, expected = CASES[name]
    program = assert_runs(model, noise(model), device, optimize="kernels")
    if device == "cuda":
        assert sorted(program.steps.operators) == sorted(expected)
        assert_no_fallback(program)


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ("2,4,7", (4, 3, 8), "strides=[4], pads=[2,2]"),
        ("1,4,5,3", (4, 3, 3, 2), "strides=[2,3], pads=[1,0,0,1], output_padding=[1,2], group=2"),
    ],
)
def test_a_strided_conv_transpose_runs_as_a_conv(image, weights, attributes, device):
    model = parse(
        f"(float[{image}] x) => (float[] y) {{ y = ConvTranspose<{attributes}>(x, k, b) }}",
        k=normal(*weights),
        b=normal(6 if "group" in attributes else 3),
    )
    assert "FusedConv" in set(assert_runs(model, noise(model), device).steps.operators)


def test_layouts_are_converted_only_at_the_ends_and_channels_are_padded(cuda):
    model = parse(
        """(float[2,3,8,8] x) => (float[2,8,4,4] y) {
            a = Conv(x, k1, b) r = Relu(a) c = Conv(r, k2, b) y = Sigmoid(c) }""",
        k1=normal(8, 3, 3, 3) / 4,
        k2=normal(8, 8, 3, 3) / 8,
        b=normal(8),
    )
    steps = assert_runs(model, noise(model), cuda, 5e-3, precision="fp16").steps
    assert list(steps.operators) == ["Pad", "FusedConv", "FusedConv", "Sigmoid"]
    assert list(steps.layout) == ["channels-last"] * 3 + ["plain"]
    assert steps.output[0] == "float16[2, 8, 8, 8]"


def test_the_parts_of_a_concat_are_reordered_for_alignment(device):
    model = parse(
        """(float[1,3,5,5] a, float[1,8,5,5] b) => (float[1,2,3,3] y) {
            c = Concat<axis=1>(a, b) y = Conv(c, k) }""",
        k=normal(2, 11, 3, 3),
    )
    graph = assert_runs(model, noise(model), device).plans[0].graph.graph
    assert [value.name for value in graph[0].inputs] == ["b", "a"]


def test_a_wide_product_is_padded_for_tensor_cores(cuda):
    text = "(float[3,8] x) => (float[3,1029] y) { y = Gemm(x, w, b) }"
    model = parse(text, w=normal(8, 1029), b=normal(1029))
    steps = assert_runs(model, noise(model), cuda, 5e-3, precision="fp16").steps
    assert list(steps.output[steps.implementation == "cublaslt"]) == ["float16[3, 1032]"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("per_column", [False, True])
def test_quantized_products_are_int8_gemms(dtype, per_column, device):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    columns = (12,) if per_column else ()
    model = parse(
        """(float[2,5,16] x) => (float[2,5,12] y) {
            q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear<axis=1>(w, w_scale, w_zero) y = MatMul(a, b) }""",
        scale=np.float32(0.03),
        zero=dtype(17),
        w=rng.integers(limits.min, limits.max + 1, (16, 12)).astype(dtype),
        w_scale=rng.uniform(0.01, 0.02, columns).astype(np.float32),
        w_zero=rng.integers(0, 100, columns).astype(dtype),
    )
    steps = assert_runs(model, noise(model), device).steps
    (product,) = steps[steps.operators == "MatMulInteger"].implementation
    assert product == ("cublaslt" if device == "cuda" else "numpy")


def test_scores_that_overflow_fp16_and_huge_masks_give_no_nans(device):
    model = parse(
        """(float[4,8] q, float[8,4] k, float[4,4] hide) => (float[4,4] y, float[4,4] z) {
            m = Mul(hide, lowest) z = MatMul(m, zeros)
            s = MatMul(q, k) t = Add(s, m) y = Softmax(t) }""",
        lowest=np.finfo(np.float32).min,
        zeros=np.zeros((4, 4), np.float32),
    )
    large = np.full((4, 8), 100, np.float32)
    inputs = {"q": large, "k": large.T, "hide": np.eye(4, dtype=np.float32)}
    assert_runs(model, inputs, device, 5e-3, precision="fp16")


BRANCHES = parse(
    "(float[64,64] x) => (float[64,64] y) {"
    + "".join(f"wide{i} = MatMul(x, up{i})\n" for i in range(5))
    + "".join(f"narrow{i} = MatMul(wide{i}, down)\n" for i in range(5))
    + "y = Max(narrow0, narrow1, narrow2, narrow3, narrow4) }",
    down=normal(512, 64),
    **{f"up{i}": normal(64, 512, seed=i) for i in range(5)},
)


def _unfused(enable=(), disable=()):
    stages = passlab.stages()
    stages.config.enable(*enable)
    stages.config.disable(passlab.pipelines.compiler_fusion(), *disable)  # It merges the branches.
    return {"stages": stages, "optimize": "kernels"}


def test_the_order_keeps_the_peak_low():
    ordered = assert_runs(BRANCHES, noise(BRANCHES), "cpu", **_unfused())
    as_written = assert_runs(BRANCHES, noise(BRANCHES), "cpu", **_unfused(disable=["order_steps"]))
    assert ordered.memory.arena_bytes < as_written.memory.arena_bytes / 2


def test_independent_branches_run_on_several_streams(device):
    program = assert_runs(BRANCHES, noise(BRANCHES), device, **_unfused(enable=["assign_streams"]))
    assert list(program.steps.stream) == [0, 1, 2, 3, 0] * 2 + [0]
