import itertools
from random import Random

import numpy as np
import onnx
import pytest

import passlab
from passlab.checks.testing import assert_rewrites, assert_unchanged, parse
from passlab.passes import transposes
from passlab.passes.cuts import NEW, OLD, Network
from passlab.passes.transpose_handlers import HANDLERS, Layout, handler
from passlab.passes.transposes import ConvertLayout, optimize_transposes
from tests.support import assert_close, normal, op_counts, op_types, oracle

IN, OUT = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
WEIGHTS = {
    "channel": normal(5, 1, 1),
    "row": normal(4),
    "mask": normal(5, 3, 1) > 0,
    "half": np.float32(0.5),
    "scales": np.float32([0.1, 0.2, 0.3, 0.4, 0.5]),
    "zeros": np.int8([0, 1, 2, 3, 4]),
    "zoom": np.float32([1, 1, 2, 3]),
    "zero": np.int64(0),
    "one": [1],
    "two": [2],
    "last": [-1],
    "parts": [2, 3],
    "picks": [2, 0],
    "grid": [[2, 0], [1, 1]],
    "pads": [0, 1, 0, 2, 0, 0, 1, 0],
    "repeats": [1, 2, 1, 3],
    "flat": [0, 5, 12],
    "deep": [0, 5, 3, 2, 2],
    "mixed": [0, 6, 10],
}


def graph(body, opset=18, inputs="", outputs="y"):
    """`t` is the input in channels-first."""
    used = {name: array for name, array in WEIGHTS.items() if name in body}
    text = f"(float[n,3,4,5] x{inputs}) => ({outputs}) {{ t = {IN}(x) {body} }}"
    return parse(text, opset, **used)


@pytest.mark.parametrize(
    "body",
    [
        "u = Relu(t)",
        "u = Add(t, channel)",
        "u = Sub(row, t)",
        "u = PRelu(t, channel)",
        "u = Where(mask, t, half)",
        "u = Clip(t, half)",
        "a = Cast<to = 11>(t)  u = Cast<to = 1>(a)",
        "a = Sigmoid(t)  u = Concat<axis = -3>(t, a)",
        "a, b = Split<axis = 1>(t, parts)  u = Concat<axis = 1>(b, a)",
        'u = Pad<mode = "reflect">(t, pads)',
        "u = Pad(t, parts, half, one)",
        "u = Slice(t, one, last, two)",
        "u = Gather<axis = 1>(t, picks)",
        "u = Tile(t, repeats)",
        "a = ReduceMax(t, two)  b = Squeeze(a, two)  u = Unsqueeze(b, last)",
        "a = ReduceMean<keepdims = 0>(t, one)  b = Unsqueeze(a, one)  u = Sub(t, b)",
        "u = ArgMax<axis = 1>(t)",
        "u, i = TopK<axis = 1>(t, two)",
        "u = CumSum(t, zero)",
        "u = LogSoftmax<axis = 1>(t)",
        'u = Resize<mode = "nearest">(t, "", zoom)',
        'u = Resize<mode = "linear">(t, "", zoom)',
        "q = QuantizeLinear(t, scales, zeros)  u = DequantizeLinear(q, scales, zeros)",
    ],
)
def test_a_pair_cancels_around(body):
    run = assert_rewrites(optimize_transposes, graph(f"{body} y = {OUT}(u)"))
    assert "Transpose" not in op_types(run)


@pytest.mark.parametrize(
    ("body", "perm"),
    [
        ("u = Reshape(t, flat)", [0, 2, 1]),
        ("u = Reshape(t, deep)", [0, 2, 3, 4, 1]),
        ("u = Gather<axis = 2>(t, zero)", [0, 2, 1]),
        ("u = Gather<axis = 2>(t, grid)", [0, 2, 3, 4, 1]),
        ("u = ArgMin<axis = 3, keepdims = 0>(t)", [0, 2, 1]),
    ],
)
def test_a_pair_cancels_across_a_change_of_rank(body, perm):
    run = assert_rewrites(optimize_transposes, graph(f"{body} y = Transpose<perm = {perm}>(u)"))
    assert "Transpose" not in op_types(run)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (f"u = Softmax<axis = 2>(t)  y = {OUT}(u)", 11),
        (f"u = Hardmax<axis = 1>(t)  y = {OUT}(u)", 11),
        (f'u = Resize<mode = "cubic">(t, "", zoom)  y = {OUT}(u)', 18),
        ("u = Reshape(t, mixed)  y = Transpose<perm = [0, 2, 1]>(u)", 18),
        (f"u = com.example.Relu(t)  y = {OUT}(u)", 18),
        ("y = Relu(t)", 18),
        ("y = Tile(t, repeats)", 18),
    ],
)
def test_left_alone(body, opset):
    assert_unchanged(transposes.push_transposes, graph(body, opset))


def test_old_softmax_follows_where_its_rows_stay():
    run = assert_rewrites(optimize_transposes, graph(f"u = Softmax<axis = 1>(t) y = {OUT}(u)", 11))
    assert op_types(run) == ["Softmax"]


def test_shape_follows():
    model = graph(f"s = Shape<start = 1>(t)  u = Relu(t)  y = {OUT}(u)", outputs="y, s")
    assert sorted(op_types(assert_rewrites(optimize_transposes, model))) == [
        "Gather",
        "Relu",
        "Shape",
    ]


def test_a_transpose_moves_to_the_smaller_tensor():
    after = assert_rewrites(optimize_transposes, graph("y = Slice(t, one, last, two)"))
    assert op_types(after) == ["Slice", "Transpose"]
    model = parse(f"(float[n,3,4,5] x) => (y) {{ u = Tile(x, r)  y = {IN}(u) }}", r=[1, 2, 1, 3])
    assert op_types(assert_rewrites(optimize_transposes, model)) == ["Transpose", "Tile"]


def test_only_the_part_that_pays_moves():
    body = f"a = Relu(t)  y = {OUT}(a)  b = Add(a, p)  z = Mul(b, q)"
    model = graph(body, inputs=", float[n,5,3,4] p, float[n,5,3,4] q", outputs="y, z")
    run = assert_rewrites(optimize_transposes, model)
    assert op_types(run) == ["Relu", "Transpose", "Add", "Mul"]


def test_ranks_are_enough():
    body = f"c = com.example.F(x)  t = {IN}(c)  u = Tanh(t)  y = {OUT}(u)"
    text = f"(float[?,?,?,?] x) => (y) {{ {body} }}"
    assert op_types(optimize_transposes.run(parse(text))) == ["F", "Tanh"]


def test_a_large_shared_constant_is_not_copied():
    body = f"t = {IN}(x)  u = Add(t, w)  y = {OUT}(u)  z = MatMul(x, w)"
    text = f"(float[n,8,8,8] x) => (y, z) {{ {body} }}"
    model = parse(text, w=normal(1, 8, 8, 8))
    assert assert_rewrites(optimize_transposes, model).model.weight_bytes == model.weight_bytes


def test_skip_if_keeps_a_node_in_its_layout():
    manager = passlab.Manager("mine", [optimize_transposes])
    manager.config.skip_if(lambda node: node.op_type == "Relu")
    assert not manager.run(graph(f"u = Relu(t)  y = {OUT}(u)")).log


def test_the_table_takes_new_rows(monkeypatch):
    monkeypatch.setitem(HANDLERS, ("com.example", "Flip"), None)

    @handler("Flip", domain="com.example")
    def flip(site):
        return Layout(lambda perm, _: {"axis": perm[site["axis"]]})

    run = optimize_transposes.run(graph(f"u = com.example.Flip<axis = 1>(t)  y = {OUT}(u)"))
    (node,) = run.model.ir.graph
    assert node.attributes["axis"].value == 3


@pytest.mark.parametrize(
    ("item", "inputs", "before", "after"),
    [
        (
            "transpose_to_reshape",
            "float[n,1,1,5] x",
            f"y = {IN}(x)",
            "s = Constant<value_ints = [0, 5, 1, 1]>()  y = Reshape(x, s)",
        ),
        (
            "fold_transpose_into_gemm",
            "float[3,n] x, float[4,3] w",
            "a = Transpose(x)  b = Transpose(w)  y = MatMul(a, b)",
            "y = Gemm<transA = 1, transB = 1>(x, w)",
        ),
        (
            "fold_transpose_into_gemm",
            "float[n,3] x, float[3,4] w, float[4] c",
            "b = Transpose(w)  y = Gemm<transB = 1, beta = 2.0>(x, b, c)",
            "y = Gemm<beta = 2.0>(x, w, c)",
        ),
        (
            "fold_transpose_after_gemm",
            "float[n,3] x, float[4,3] w",
            "p = Gemm<transB = 1>(x, w)  y = Transpose(p)",
            "y = Gemm<transB = 1>(w, x)",
        ),
        (
            "merge_reshape_into_transpose",
            "float[2,3,1] x",
            "s = Constant<value_ints = [1, 3, 2]>()"
            "  t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, s)",
            "y = Transpose<perm = [2, 1, 0]>(x)",
        ),
    ],
)
def test_rules(item, inputs, before, after):
    assert_rewrites(item, f"({inputs}) => (y) {{ {before} }}", f"({inputs}) => (y) {{ {after} }}")


@pytest.mark.parametrize(
    ("item", "text"),
    [
        ("transpose_to_reshape", f"(float[n,1,2,5] x) => (y) {{ y = {IN}(x) }}"),
        ("fold_transpose_into_gemm", "(int64[3,3] x) => (y) { t = Transpose(x) y = MatMul(t, x) }"),
        (
            "fold_transpose_after_gemm",
            "(float[3,3,3] x) => (y) { p = MatMul(x, x) y = Transpose(p) }",
        ),
    ],
)
def test_near_misses(item, text):
    assert_unchanged(item, text)


def test_an_old_gemm_gets_its_bias():
    model = parse(
        "(float[2,4] x) => (y) { t = Transpose(x)  p = MatMul(x, t)  y = Transpose(p) }", 9
    )
    assert op_types(assert_rewrites(optimize_transposes, model)) == ["Gemm"]


def test_a_constant_is_stored_transposed_unless_it_is_shared():
    text = "(float[n,20] x) => (y) {{ t = Transpose(w)  a = MatMul(x, t)  y = MatMul(a, {}) }}"
    run = assert_rewrites("fold_transpose", parse(text.format("t"), w=normal(20, 20)))
    assert op_types(run) == ["MatMul", "MatMul"]
    assert_unchanged("fold_transpose", parse(text.format("w"), w=normal(20, 20)))


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_is_the_cheapest(seed):
    random, items = Random(seed), range(7)
    charges = [
        (
            random.sample([*items, NEW], random.randint(1, 2)),
            random.sample([*items, OLD], random.randint(1, 2)),
            random.randint(1, 9),
        )
        for _ in range(25)
    ]
    network = Network()
    for charge in charges:
        network.charge(*charge)

    def total(chosen):
        return sum(cost for new, old, cost in charges if chosen & set(new) and set(old) - chosen)

    choices = ({NEW, *some} for n in range(8) for some in itertools.combinations(items, n))
    assert total(network.solve()) == min(map(total, choices))


def test_the_interface_moves_to_channels_last_and_back():
    model = parse("(float[n,3,6,8] x) => (y) { a = Relu(x)  y = Conv(a, w) }", w=normal(4, 3, 3, 3))
    last, x = passlab.passes.to_channels_last.run(model), normal(2, 3, 6, 8)
    onnx.checker.check_model(last.to_onnx(), full_check=True)
    assert str(last.model.inputs) == "{'x': float32[n, 6, 8, 3]}"
    want = {"y": oracle(model, {"x": x})["y"].transpose(0, 2, 3, 1)}
    assert_close(oracle(last, {"x": x.transpose(0, 2, 3, 1).copy()}), want)
    back = passlab.passes.to_channels_first.run(last)
    passlab.testing.assert_same_graph(back, model)


def test_only_the_named_tensors_move():
    model = parse("(float[n,3,8] x, float[n,2] v) => (y) { y = Relu(x) }")
    run = ConvertLayout("channels_last", ["y"]).run(model)
    assert (op_counts(run)["Transpose"], str(run.model.outputs["y"])) == (1, "float32[n, 8, 3]")
    with pytest.raises(passlab.PasslabError, match="rank of 3"):
        ConvertLayout("channels_last", ["v"]).run(model)
    with pytest.raises(passlab.PasslabError, match="no input or output 'q'"):
        ConvertLayout("channels_last", ["q"]).run(model)
