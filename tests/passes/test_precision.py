import numpy as np
import onnx
import pytest

import passlab
from passlab.checks.testing import assert_rewrites, assert_same_graph, assert_unchanged, parse
from passlab.passes.precision import ConvertPrecision, to_bfloat16, to_float16, to_int32
from tests.support import assert_close, inputs_for, normal, op_types, oracle


def test_integers_narrow_behind_the_interface():
    model = parse("(int64[n] x) => (y) { a = Mul(x, c)  y = Abs(a) }", c=[3])
    body = "i = Cast<to = 6>(x)  a = Mul(i, c)  b = Abs(a)  y = Cast<to = 7>(b)"
    assert_rewrites(to_int32, model, parse(f"(int64[n] x) => (y) {{ {body} }}", c=np.int32([3])))


def test_shape_arithmetic_stays_wide():
    body = "s = Shape(x)  d = Mul(s, c)  y = Expand(x, d)"
    assert_unchanged(to_int32, parse(f"(float[n,1] x) => (y) {{ {body} }}", c=[1, 2]))


def test_the_end_of_a_slice_is_clamped():
    model = parse("(float[n] x) => (y) { y = Slice(x, a, b) }", a=[1], b=[2**63 - 1])
    assert assert_rewrites(to_int32, model).model.weight_bytes == 8


@pytest.mark.parametrize(
    ("item", "kind", "number"), [(to_int32, "int64", 2**31), (to_float16, "float", -1e9)]
)
def test_what_does_not_fit_is_refused(item, kind, number):
    model = parse(f"({kind}[n] x) => (y) {{ y = Add(x, c) }}", c=[1, number])
    with pytest.raises(passlab.PasslabError, match=f"does not fit into {item.narrow}"):
        item.run(model)
    assert_unchanged(ConvertPrecision(item.narrow, keep=["Add"]), model)


def test_a_mask_saturates():
    text = "(float[n] x) => (y) {{ {} }}"
    model = parse(text.format("y = Max(x, c)"), c=[np.finfo(np.float32).min, -np.inf])
    body = "h = Cast<to = 10>(x)  m = Max(h, c)  y = Cast<to = 1>(m)"
    assert_same_graph(
        to_float16.run(model), parse(text.format(body), c=np.float16([-65504, -np.inf]))
    )


@pytest.mark.parametrize("item", [to_float16, to_bfloat16])
def test_the_mask_of_a_fused_attention_saturates_too(item):
    lowest = np.finfo(np.float32).min
    body = """m = Where(seen, zero, lowest)  t = Transpose<perm = [0, 1, 3, 2]>(x)
        s = MatMul(x, t)  a = Add(s, m)  p = Softmax<axis = -1>(a)  y = MatMul(p, x)"""
    text = f"(float[1,2,4,8] x, bool[1,1,4,4] seen) => (y) {{ {body} }}"
    fused = passlab.optimize(parse(text, 23, zero=np.float32(0), lowest=lowest))
    assert op_types(fused) == ["Where", "Attention"]
    mask = next(node for node in item.run(fused).model.ir.graph if node.op_type == "Where")
    assert -np.inf < mask.inputs[2].const_value.numpy().astype(np.float32) <= -65504


def test_a_huge_constant_is_not_taken_for_a_mask():
    model = parse("(float[n] x) => (y) { y = Max(x, c) }", c=np.float32([-3e38]))
    with pytest.raises(passlab.PasslabError, match="does not fit"):
        to_float16.run(model)


def test_a_spelled_out_norm_keeps_its_range():
    body = "s = Mul(x, x)  m = ReduceMean(s)  e = Add(m, tiny)  r = Sqrt(e)  y = Div(x, r)"
    model, inputs = parse(f"(float[8] x) => (y) {{ {body} }}", tiny=1e-12), {"x": normal(8) * 1e3}
    assert_close(oracle(to_float16.run(model), inputs), oracle(model, inputs), 1e-2)


@pytest.mark.parametrize("name", ["tiny_cnn", "tiny_encoder", "tiny_decoder"])
@pytest.mark.parametrize("item", [to_int32, to_float16, to_bfloat16], ids=lambda item: item.name)
def test_models(name, item):
    model = passlab.optimize(passlab.datasets.load(name), opset=22).model
    run, inputs = item.run(model), inputs_for(model, 2, 6)
    onnx.checker.check_model(run.to_onnx(), full_check=True)
    assert str((run.model.inputs, run.model.outputs)) == str((model.inputs, model.outputs))
    assert item is to_int32 or run.model.weight_bytes < 0.6 * model.weight_bytes
    got = passlab.compile(run, device="cpu", optimize="none")(inputs)
    assert_close(got, oracle(model, inputs), max(item.tolerance, 1e-4))
    assert_unchanged(item, run.model)


def test_a_dead_reader_does_not_take_the_narrow_form_along():
    model = parse("(int64[n] x) => (y) { dead = Add(x, c)  y = Mul(x, c) }", c=[3])
    onnx.checker.check_model(assert_rewrites(to_int32, model).to_onnx(), full_check=True)


def test_an_unknown_type_is_refused():
    with pytest.raises(passlab.PasslabError, match="Choose from"):
        ConvertPrecision("float8")
