"""Attributes and sizes that ONNX's node cases leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import passlab
from passlab.core import dims
from passlab.core.errors import InputError
from passlab.graph.shapes import Facts
from passlab.ops.namespace import Namespace
from tests.ops.batches import side_by_side, single
from tests.support import assert_close, normal, oracle, parse

pytest.importorskip("onnxruntime")


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def resizes():
    x, scales, sizes = normal(1, 2, 7, 6), np.float32([1, 1, 1.7, 0.6]), np.int64([1, 2, 3, 20])
    ways = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}]
    modes += [
        {"nearest_mode": m} for m in ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor")
    ]
    for way, mode in itertools.product(ways, modes):
        for given in ([None, scales], [None, None, sizes]):
            options = {"coordinate_transformation_mode": way, **mode}
            yield single("Resize", [x, *given], constants=(2, 3), **options)


def old_resizes():
    for mode, scale in itertools.product(("nearest", "linear"), (2.5, 0.6)):
        inputs = [normal(1, 2, 7, 6), np.float32([1, 1, scale, scale])]
        yield single("Resize", inputs, 10, constants=(1,), mode=mode)


def short_time_transforms():
    step, length = np.int64(3), np.int64(7)
    for signal, onesided in ((normal(2, 20), 1), (normal(2, 20, 1), 0), (normal(2, 20, 2), 0)):
        for rest in ([normal(7)], [None, length], [normal(7), length]):
            yield single("STFT", [signal, step, *rest], constants=(1, 3), onesided=onesided)


def transposed_convolutions():
    x, w, bias = normal(2, 4, 5, 3), normal(4, 3, 3, 4), normal(6)
    for options in (
        {"strides": (1, 1), "dilations": (2, 1), "pads": (1, 0, 2, 3)},
        {"strides": (2, 3), "dilations": (2, 2), "output_padding": (1, 2)},
        {"strides": (5, 4), "pads": (1, 1, 0, 1)},
        {"strides": (2, 1), "auto_pad": "SAME_UPPER"},
        {"strides": (2, 3), "auto_pad": "SAME_LOWER"},
        {"strides": (2, 2), "output_shape": (10, 7)},
    ):
        yield single("ConvTranspose", [x, w, bias], constants=(1, 2), group=2, **options)
    yield single("ConvTranspose", [normal(1, 3, 9), normal(3, 2, 16)], strides=(8,), pads=(4, 4))


def scans():
    for shape, axis in (((3, 1001), 1), ((70001,), 0), ((300, 5), 0), ((2, 0, 3), 1)):
        for exclusive, reverse in ((0, 0), (1, 1)):
            inputs = [integers(-9, 9, *shape), np.array(axis)]
            yield single("CumSum", inputs, constants=(1,), exclusive=exclusive, reverse=reverse)


def scatters():
    types = (np.float32, np.float64, np.int8, np.int16, np.int64)
    for dtype, reduction in itertools.product(types, ("add", "mul", "max", "min")):
        x, updates = integers(1, 9, 5, 3, dtype=dtype), integers(-1, 3, 9, 3, dtype=dtype)
        yield single("ScatterElements", [x, integers(-5, 5, 9, 3), updates], reduction=reduction)
        yield single("ScatterND", [x, integers(-5, 5, 9, 1), updates], reduction=reduction)
    yield single("ScatterND", [normal(4, 3), integers(0, 4, 0, 1), normal(0, 3)])


def selections():
    tied = integers(0, 6, 3, 37, 2, dtype=np.float32)
    for largest in (0, 1):
        yield single("TopK", [tied, np.int64([5])], 19, 2, (1,), axis=1, largest=largest)
    for order in (0, 1):
        window = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 0, 1, 1)}
        image = integers(0, 4, 2, 3, 7, 5, dtype=np.float32)
        yield single("MaxPool", [image], outputs=2, storage_order=order, **window)
    yield single("LRN", [normal(2, 7, 3, 2)], size=5, alpha=0.3, beta=0.6)
    yield single("ReverseSequence", [normal(5, 3, 2), np.int64([5, 1, 3])])


def quantized():
    a, b = integers(0, 256, 2, 5, 700, dtype=np.uint8), integers(0, 256, 700, 6, dtype=np.uint8)
    yield single("MatMulInteger", [a, b, np.array(3, np.uint8), b[0]], constants=(1, 3))
    yield single("MatMulInteger", [np.full_like(a, 255), np.full_like(b, 255)])
    x, w = (
        integers(0, 256, 1, 4, 6, 5, dtype=np.uint8),
        integers(0, 256, 6, 2, 3, 3, dtype=np.uint8),
    )
    zero, scale, window = np.array(131, np.uint8), np.array(0.02, np.float32), (1, 1, 1, 1)
    yield single("ConvInteger", [x, w, zero, zero], group=2, pads=window)
    inputs = [
        x,
        scale,
        zero,
        w,
        abs(normal(6)) / 99,
        zero,
        scale * 9,
        zero,
        np.arange(6, dtype="i"),
    ]
    yield single("QLinearConv", inputs, group=2, pads=window)
    for x in (normal(3, 1000), normal(1009), abs(normal(7)), np.zeros(4, np.float32)):
        yield single("DynamicQuantizeLinear", [x], outputs=3)
    extremes = np.float32([0.01, 0.03, 0.05, -0.01, 1e30, -1e30, np.inf, -np.inf])
    yield single("QuantizeLinear", [extremes, scale, zero], constants=(1, 2))


def samplings():
    grid = normal(2, 4, 3, 2) * 1.5
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    for number, (mode, padding) in enumerate(itertools.product(modes, paddings)):
        options = {"mode": mode, "padding_mode": padding, "align_corners": number % 2}
        yield single("GridSample", [normal(2, 3, 5, 6), grid], **options)


def detections():
    corners = np.sort(abs(normal(6, 2, 2)) * 9, 1).reshape(6, 4)
    for mode, ratio in (("avg", 0), ("avg", 2), ("max", 1)):
        inputs = [normal(2, 3, 8, 9), corners, integers(0, 2, 6)]
        size = {"output_height": 2, "output_width": 3, "spatial_scale": 0.7}
        yield single("RoiAlign", inputs, mode=mode, sampling_ratio=ratio, **size)
    for centered in (0, 1):
        limits = np.int64([9]), np.float32([0.2]), np.float32([-0.5])
        inputs = [abs(normal(2, 60, 4)), normal(2, 3, 60), *limits]
        yield single("NonMaxSuppression", inputs, center_point_box=centered)


def recurrences():
    lengths = np.int32([4, 1, 3])
    for name, gates, options in (
        ("RNN", 1, {"activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.2, 0.2]}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"clip": 0.7}),
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
    ):
        weights = normal(2, gates * 5, 2), normal(2, gates * 5, 5) / 2, normal(2, gates * 10)
        inputs = [normal(4, 3, 2), *weights, lengths, normal(2, 3, 5)]
        inputs += [normal(2, 3, 5, seed=1), normal(2, 15)] * (name == "LSTM")
        outputs = 2 + (name == "LSTM")
        yield single(name, inputs, 19, outputs, hidden_size=5, direction="bidirectional", **options)


WITH_KERNELS = [
    *(resizes, old_resizes, transposed_convolutions, scans),
    *(scatters, selections, quantized, samplings),
]


@pytest.mark.parametrize("family", [*WITH_KERNELS, detections, recurrences, short_time_transforms])
def test_results_are_those_of_onnx_runtime(family, device):
    models, inputs = zip(*family(), strict=True)
    whole, given, split = side_by_side(models, inputs)
    program = passlab.compile(whole, device=device, optimize="kernels")
    wanted = split(oracle(whole, given))
    for _ in range(2):
        for model, got, want in zip(models, split(program(given)), wanted, strict=True):
            try:
                assert_close(got, want, 1e-5)
            except AssertionError as error:
                raise AssertionError(str(model.graph.node[0])) from error
    if family in WITH_KERNELS:
        assert not program.steps.implementation.isin(["host", "array", "reference"]).any()


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_scattering_out_of_range_is_an_error(index, device):
    model, inputs = single("ScatterND", [normal(5, 2), np.int64([[1], [index]]), normal(2, 2)])
    program = passlab.compile(model, device=device)
    with pytest.raises(InputError, match="out of range in ScatterND"):
        program(inputs)
    valid = {**inputs, "in1": np.int64([[1], [-1]])}
    assert_close(program(valid), oracle(model, valid))


def test_array_code_checks_indices_itself_where_its_library_would_wrap_them():
    xp, x = Namespace(np, "scipy.special"), normal(5, 2)
    assert len(xp.checked(x, [np.int64([-5, 4]), np.int64([1])])) == 2
    for index in ([np.int64([5])], [np.int64([0]), np.int64([-3])]):
        with pytest.raises(IndexError):
            xp.checked(x, index)


def test_sixteen_bit_storage_sums_a_scatter_in_float32(device):
    model = parse(
        """(float[2] x, int64[3000] at, float[3000] ones) => (float[2] y) {
            sums = ScatterElements<reduction="add">(x, at, ones)
            y = Neg(sums) }""",
        18,
    )
    inputs = {"x": np.zeros(2, "f"), "at": np.zeros(3000, int), "ones": np.ones(3000, "f")}
    assert passlab.compile(model, device=device, precision="fp16")(inputs)["y"][0] == -3000


def test_each_call_draws_new_numbers(device):
    model = parse(
        """(float[50000] x) => (float[50000] y, float[3] few) {
            y = RandomNormalLike<mean=2.0, scale=3.0, seed=1.0>(x)
            few = RandomUniform<shape=[3], low=4.0, high=5.0>() }"""
    )
    program = passlab.compile(model, device=device)
    first, second = (program({"x": normal(50000)}) for _ in range(2))
    assert first["y"].mean() == pytest.approx(2, abs=0.1)
    assert first["y"].std() == pytest.approx(3, abs=0.1)
    assert ((first["few"] >= 4) & (first["few"] <= 5)).all()
    assert not any(np.array_equal(first[name], second[name]) for name in first)


N, T = dims.named("n"), dims.named("t")


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Resize(x, , scales)", (N, 4, 2 * T)),
        ("ConvTranspose<strides=[4], pads=[1, 1]>(x, w)", (N, 2, 4 * T)),
        ('Einsum<equation="...ct,cok">(x, w)', (N, 6, 2, T)),
        ("CumSum(x, one)", (N, 4, T)),
        ("Attention<q_num_heads=2, kv_num_heads=2>(rows, rows, rows)", (N, T, 4)),
        ("GRU<hidden_size=1>(rows, gates, memory)", (N, 1, T, 1)),
    ],
)
def test_shapes_stay_symbolic(node, shape):
    text = f"(float[n,4,t] x, float[n,t,4] rows) => (y) {{ y = {node} }}"
    weights = {"w": normal(4, 2, 6), "gates": normal(1, 3, 4), "memory": normal(1, 3, 1)}
    model = passlab.load(parse(text, 23, scales=np.float32([1, 1, 2]), one=1, **weights)).ir
    assert Facts(model)[model.graph.outputs[0]].shape == shape
