import numpy as np
import pytest

import passlab
from passlab.checks.inputs import example_inputs
from tests.passes.cases import assert_becomes, optimized
from tests.support import normal, op_counts, parse

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "root2": 2**0.5}
NUMBERS |= {"eps": 1e-5, "tiny": 1e-12, "slope": 0.1}
CONSTANTS = {name: np.float32(x) for name, x in NUMBERS.items()}
CONSTANTS |= {"last": np.array([-1]), "middle": np.array([1]), "groups": np.array([0, 2, -1])}
CONSTANTS |= {"gain": normal(6), "bias": normal(6, seed=1), "channels": normal(4, 1)}
CONSTANTS |= {"ones": np.ones(2, np.float32), "zeros": np.zeros(2, np.float32)}
GELU = "a = Div(x, root2) e = Erf(a) p = Add(e, one) q = Mul(x, p) y = Mul(q, half)"
MOMENTS = "m = ReduceMean(x, last) c = Sub(x, m) q = Pow(c, two) v = ReduceMean(q, last) "
INVERSE = "e = Add(v, eps) s = Sqrt(e) r = Reciprocal(s) k = Mul(r, gain) "
LAYER_NORM = MOMENTS + "e = Add(v, eps) s = Sqrt(e) n = Div(c, s) g = Mul(n, gain) y = Add(g, bias)"

OPERATORS = {
    "gelu": (GELU, "Gelu"),
    "swish": ("s = Sigmoid(x) y = Mul(s, x)", "Swish"),
    "hard swish": (
        "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)",
        "HardSwish",
    ),
    "mish": ("e = Exp(x) a = Add(e, one) l = Log(a) t = Tanh(l) y = Mul(x, t)", "Mish"),
    "sigmoid": ("n = Neg(x) e = Exp(n) a = Add(one, e) y = Div(one, a)", "Sigmoid"),
    "leaky relu": ("m = Mul(x, slope) y = Max(m, x)", "LeakyRelu"),
    "too steep for a leaky relu": ("m = Mul(x, two) y = Max(m, x)", None),
    "softmax": (
        "m = ReduceMax(x, middle) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, middle) y = Div(e, s)",
        "Softmax",
    ),
    "layer norm": (LAYER_NORM, "LayerNormalization"),
    "layer norm of Keras": (
        MOMENTS + INVERSE + "p = Mul(x, k) h = Mul(m, k) o = Sub(bias, h) y = Add(p, o)",
        "LayerNormalization",
    ),
    "layer norm of Flax": (
        "m = ReduceMean<keepdims=0>(x, last) q = Mul(x, x) w = ReduceMean<keepdims=0>(q, last) "
        "mm = Mul(m, m) d = Sub(w, mm) f = Max(zero, d) v = Unsqueeze(f, last) "
        "u = Unsqueeze(m, last) c = Sub(x, u) " + INVERSE + "p = Mul(c, k) y = Add(p, bias)",
        "LayerNormalization",
    ),
    "rms norm": (
        "q = Mul(x, x) v = ReduceMean(q, last) " + INVERSE + "y = Mul(x, k)",
        "RMSNormalization",
    ),
    "group norm": (
        "g = Reshape(x, groups) n = InstanceNormalization(g, ones, zeros) s = Shape(x) "
        "r = Reshape(n, s) m = Mul(r, channels) y = Add(m, half)",
        "GroupNormalization",
    ),
    "a length with a real bound": ("n = ReduceL2(x, last) c = Clip(n, two) y = Div(x, c)", None),
}


def model(body, opset, **weights):
    return parse(f"(float[b,4,6] x) => (y) {{ {body} }}", opset, **CONSTANTS, **weights)


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    body, expected = OPERATORS[name]
    assert_becomes(model(body, 24), expected)


def test_an_operator_that_the_opset_lacks_stays_spelled_out():
    assert_becomes(model(GELU, 19), None)


def test_l2_normalization_is_fused_only_on_request():
    source = model("n = ReduceL2(x, last) c = Clip(n, tiny) y = Div(x, c)", 18)
    short = {name: x * np.float32(1e-14) for name, x in example_inputs(source).items()}
    assert passlab.verify(source, passlab.optimize(source), short)
    manager = passlab.pipelines.default()
    manager.config.enable("fuse_l2_normalization")
    run = manager.run(source, verify=True)
    assert op_counts(run) == {"LpNormalization": 1}
    assert not passlab.verify(source, run, short)


def test_the_tanh_approximation_is_used_only_on_request():
    manager = passlab.pipelines.default()
    manager.config.enable("approximate_gelu")
    for run, way in ((optimized(model(GELU, 20)), "none"), (manager.run(model(GELU, 20)), "tanh")):
        assert run.model.ir.graph[0].attributes.get_string("approximate", "none") == way


def test_what_feeds_a_quantizer_keeps_its_arithmetic():
    body = LAYER_NORM.replace("y =", "z =") + " y, scale, point = DynamicQuantizeLinear(z)"
    assert_becomes(model(body, 24), None)
    reasons = passlab.passes.fuse_layer_norm.why_not(model(body, 24)).reason
    assert reasons[0] == "it feeds a quantizer"


WEIGHTS = {"w": normal(4, 2, 3), "v": normal(4), "positive": np.abs(normal(4, seed=1)) + 0.1}
WEIGHTS |= {"matrix": normal(6, 6), "tall": normal(24, 4), "m2": normal(6, 6, seed=2)}
WEIGHTS |= {"m3": normal(6, 12), "rows": np.array([-1, 6]), "back": np.array([-1, 4, 6])}
CONV, NORM = "Conv<group=2>", "BatchNormalization(c, v, positive, v, positive)"
AFFINE = " m = Mul(c, channels) y = Sub(m, channels)"

FOLDS = {
    "batch norm": (f"c = {CONV}(x, w) y = {NORM}", "Conv"),
    "grouped transposed": (f"c = ConvTranspose<group=2>(x, w, v) y = {NORM}", "ConvTranspose"),
    "batch norm of a product": (f"f = Flatten(x) c = MatMul(f, tall) y = {NORM}", "Flatten Gemm"),
    "batch norm across rows": (f"c = MatMul(x, matrix) y = {NORM}", None),
    "scale and shift": (f"c = {CONV}(x, w, v)" + AFFINE, "Conv"),
    "batch norm spelled out": (
        f"c = {CONV}(x, w) d = Sub(c, channels) q = Abs(channels) r = Sqrt(q) n = Div(d, r) "
        "m = Mul(n, channels) y = Add(m, half)",
        "Conv",
    ),
    "after a batch norm": (
        "c = BatchNormalization(x, v, v, v, positive)" + AFFINE,
        "BatchNormalization",
    ),
    "scale along the width": (f"c = {CONV}(x, w) y = Mul(c, v)", None),
    "gemm with beta": (
        "f = Flatten(x) c = Gemm<alpha=0.5, beta=2.0>(f, tall, v) m = Mul(c, v) y = Add(m, v)",
        "Flatten Gemm",
    ),
    "before a conv": (f"m = Mul(x, channels) a = Add(m, half) y = {CONV}(a, w)", "Conv"),
    "shift before padding": ("a = Add(x, half) y = Conv<group=2, pads=[1,1]>(a, w)", None),
    "distant scale": (
        "p = MatMul(x, matrix) q = Add(p, bias) t = Transpose<perm=[0,2,1]>(x) s = MatMul(q, t) "
        "y = Div(s, three)",
        "MatMul Add Transpose MatMul",
    ),
    "flattened rows": (
        "r = Reshape(x, rows) g = Gemm<transB=1>(r, matrix, bias) y = Reshape(g, back)",
        "MatMul Add",
    ),
    "three siblings": (
        "p = MatMul(x, matrix) q = MatMul(x, m2) r = MatMul(x, m3) s = Mul(p, q) "
        "y = Concat<axis=2>(r, s)",
        "MatMul Split Mul Concat",
    ),
    "a pair with biases": (
        "p = MatMul(x, matrix) q = MatMul(x, m2) s = Add(p, bias) t = Add(gain, q) y = Mul(s, t)",
        "MatMul Add Split Mul",
    ),
    "a bare pair": ("p = MatMul(x, matrix) q = MatMul(x, m2) y = Mul(p, q)", None),
}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", FOLDS)
def test_folding_into_weights(name, opset):
    body, expected = FOLDS[name]
    assert_becomes(model(body, opset, **WEIGHTS), expected)


def test_dynamically_quantized_siblings_merge_exactly():
    weights, body = {}, "q, scale, point = DynamicQuantizeLinear(x) "
    for i in range(3):
        weights[f"w{i}"] = (normal(6, 5, seed=i) * 30).astype(np.int8)
        weights[f"s{i}"], weights[f"z{i}"] = normal(5, seed=i), np.zeros(5, np.int8)
        body += f"p{i} = MatMulInteger(q, w{i}, point, z{i}) c{i} = Cast<to=1>(p{i}) "
        body += f"k{i} = Mul(scale, s{i}) r{i} = Mul(c{i}, k{i}) "
    run = optimized(model(body + "y = Concat<axis=2>(r2, r0, r1)", 13, **weights))
    once = dict.fromkeys(["DynamicQuantizeLinear", "MatMulInteger", "Cast", "Split", "Concat"], 1)
    assert op_counts(run) == {**once, "Mul": 2}
