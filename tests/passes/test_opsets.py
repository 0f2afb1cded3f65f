import numpy as np
import onnx
import pytest

import passlab
from passlab.checks.testing import assert_rewrites, assert_same_numbers, parse
from passlab.passes.opsets import ConvertOpset
from tests.support import assert_close, inputs_for, normal, op_types, oracle

WEIGHTS = {
    "one": [1],
    "two": [2],
    "end": [-1],
    "pair": [1, 2],
    "half": np.float32(0.5),
    "zoom": np.float32([1, 1, 2, 1.5]),
    "both": np.float32([1, 1, 2, 0.6]),
    "g": normal(5),
    "c": normal(4),
    "picks": np.zeros((1, 1, 1, 1), np.int64),
}
BRANCH = "g{0} () => (float[] r{0}) {{ r{0} = Softmax<axis = {0}>(x) }}"


def graph(body, opset):
    used = {name: array for name, array in WEIGHTS.items() if f" {name}" in body}
    return parse(f"(float[n,4,3,5] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **used)


@pytest.mark.parametrize(
    ("body", "source", "target"),
    [
        ("y = Softmax(x)", 11, 13),
        ("y = Hardmax<axis = 2>(x)", 11, 23),
        ("y = LogSoftmax<axis = 1>(x)", 13, 11),
        ("y = Clip<min = -0.5>(x)", 9, 23),
        ('y = Clip(x, "", half)', 13, 9),
        ("y = Pad<pads = [0, 1, 0, 0, 0, 0, 2, 0], value = 2.0>(x)", 9, 23),
        ("y = Pad(x, pair, half, end)", 18, 9),
        ("y = Slice<starts = [1], ends = [3], axes = [2]>(x)", 9, 23),
        ("y = Slice(x, one, end, end, one)", 13, 9),
        ("y, i = TopK<k = 2>(x)", 9, 23),
        ("y, i = TopK(x, two)", 13, 9),
        ("a = ReduceSum<axes = [1], keepdims = 0>(x)  y = Unsqueeze<axes = [-1]>(a)", 11, 23),
        ("a = ReduceMax<keepdims = 0>(x, one)  y = Unsqueeze(a, end)", 18, 9),
        ("y = ReduceL1<noop_with_empty_axes = 1>(x)", 18, 17),
        ("a, y = Split<axis = 1>(x)", 13, 18),
        ("a, y = Split<axis = -1, num_outputs = 2>(x)", 18, 11),
        ('y = Upsample<mode = "linear">(x, zoom)', 9, 23),
        ("y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)", 7, 11),
        ("y = Resize(x, both)", 10, 13),
        ('y = Resize(x, "", zoom)', 13, 11),
        ("u = ReduceMax(x)  y = Scatter<axis = 1>(x, picks, u)", 9, 23),
        ("y = Dropout<ratio = 0.2>(x)", 9, 23),
        ("s = Shape<start = 1>(x)  y = Expand(x, s)", 15, 13),
        ("y = Gelu(x)", 20, 9),
        ("y = Mish(x)", 18, 13),
        ("y = HardSwish(x)", 14, 11),
        ("y = LayerNormalization(x, g, g)", 17, 9),
        ("y = GroupNormalization<num_groups = 2>(x, c, c)", 21, 17),
        ("y = Attention<is_causal = 1>(x, x, x)", 23, 14),
        ("y = Trilu(x)", 14, 11),
        (
            f"m = ReduceMax<keepdims = 0>(x)  b = Less(m, half)\n"
            f"y = If<then_branch = {BRANCH.format(1)}, else_branch = {BRANCH.format(2)}>(b)",
            11,
            18,
        ),
    ],
)
def test_the_numbers_stay(body, source, target):
    model, inputs = graph(body, source), {"x": normal(2, 4, 3, 5)}
    run = ConvertOpset(target).run(model)
    onnx.checker.check_model(run.to_onnx(), full_check=True)
    assert (run.model.opset, len(run.log)) == (target, 1)
    if source < 11:  # Only ONNX Runtime knows what all old operators mean.
        pytest.importorskip("onnxruntime")
    assert_close(oracle(run, inputs), oracle(model, inputs))


def test_nodes_change_in_place():
    before = "a = Softmax<axis = 3>(x)  y = ReduceSum<axes = [1]>(a)"
    after = "a = Softmax<axis = 3>(x)  y = ReduceSum(a, one)"
    assert_rewrites(ConvertOpset(18), graph(before, 11), graph(after, 18))


def test_broadcasting_of_opset_6():
    run, x = (
        ConvertOpset(13).run(graph("y = Add<broadcast = 1, axis = 1>(x, c)", 6)),
        normal(2, 4, 3, 5),
    )
    assert_close(oracle(run, {"x": x}), {"y": x + WEIGHTS["c"][:, None, None]})


@pytest.mark.parametrize(
    ("body", "source", "target", "reason"),
    [
        ("y = Round(x)", 11, 10, "Round node .* no such operator"),
        ('y = Pad<mode = "wrap">(x, pair, "", end)', 19, 18, "needs opset 19"),
        ("y = Slice(x, one, end, end, two)", 13, 9, "steps need opset 10"),
        ("m = ReduceMax<keepdims = 0>(x)  y = Pad(x, pair, m, end)", 18, 10, "not a constant"),
        ("y = Cast<to = 16>(x)", 13, 12, "cannot give bfloat16"),
        ("y = Relu(x)", 13, 8, "from 9 to"),
        ("y = Relu(x)", 13, 1000, "from 9 to"),
        ("y = Relu(x)", 13, "17", "must be an integer"),
        ("y = Relu(x)", 5, 13, "can be converted"),
    ],
)
def test_refusals(body, source, target, reason):
    with pytest.raises(passlab.PasslabError, match=reason):
        passlab.optimize(graph(body, source), opset=target)


def test_ir_version_follows():
    raised = ConvertOpset(23).run(graph("y = com.example.F(x)", 13))
    assert (raised.model.ir.ir_version, raised.model.ir.opset_imports["com.example"]) == (11, 1)
    assert ConvertOpset(11).run(raised).model.ir.ir_version == 6


def test_weights_are_shared_with_the_source():
    model = passlab.datasets.load("tiny_cnn")
    old, new = (m.ir.graph.initializers for m in (model, ConvertOpset(23).run(model).model))
    assert all(
        np.shares_memory(v.const_value.numpy(), new[k].const_value.numpy()) for k, v in old.items()
    )


@pytest.mark.parametrize("name", ["tiny_encoder", "tiny_decoder"])
def test_a_fused_model_comes_back_down(name):
    model = passlab.datasets.load(name)
    fused = passlab.optimize(model, opset=23)
    lowered = passlab.optimize(fused, opset=13)
    assert "Attention" in set(op_types(fused)) - set(op_types(lowered))
    onnx.checker.check_model(lowered.to_onnx(), full_check=True)
    assert_same_numbers(model, lowered, inputs_for(model, 2, 7))
