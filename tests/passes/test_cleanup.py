import numpy as np
import onnx
import pytest

import passlab
from passlab.passes.constants import DeduplicateConstants
from tests.passes.cases import assert_becomes, optimized
from tests.support import normal, op_counts, op_types, parse

INTEGERS = {f"i{n}".replace("-", "m"): np.array([n]) for n in (-1, 0, 1, 2, 3, 4, 6)}
SCALARS = {f"s{n}": np.array(n) for n in (0, 1)}
FLOATS = {"zero": 0, "one": 1, "two": 2, "six": 6, "huge": 1e9, "minus_inf": -np.inf}
CONSTANTS = INTEGERS | SCALARS | {name: np.float32(x) for name, x in FLOATS.items()}
CONSTANTS |= {"end": np.array([2**31 - 1])}
CONSTANTS |= {"far": np.array([10**9]), "halves": np.array([3, 3]), "flat": np.array([0, -1])}
SIZES = "s = Shape(x) b = Gather(s, i0) n = Gather(s, i1) "


def ending_in_erf(body):
    """`t` is the result of the body. A last node spares the output an Identity."""
    return parse(f"(float[b,n,6] x) => (y) {{ {body} y = Erf(t) }}", **CONSTANTS)


CASES = {
    "lossless casts": ("a = Cast<to=11>(x) t = Cast<to=1>(a)", ""),
    "lossy casts": ("a = Cast<to=6>(x) t = Cast<to=1>(a)", None),
    "negations": ("a = Neg(x) t = Neg(a)", ""),
    "repeated relu": ("a = Relu(x) t = Relu(a)", "Relu"),
    "added negation": ("a = Sin(x) c = Neg(a) t = Add(c, x)", "Sin Sub"),
    "negated condition": ("c = Less(x, one) d = Not(c) t = Where(d, x, two)", "Less Where"),
    "max with -inf": ("t = Max(minus_inf, x)", ""),
    "bounds": ("a = Relu(x) t = Min(a, one)", "Clip"),
    "bounds that do not overlap": ("a = Max(x, two) t = Min(a, one)", None),
    "shifts": ("a = Add(x, one) t = Sub(a, six)", "Add"),
    "shifts that round": ("a = Add(x, huge) t = Sub(a, huge)", None),
    "scales": ("a = Mul(x, two) t = Div(a, six)", "Mul"),
    "affine chain": ("a = Mul(x, two) c = Add(a, one) d = Div(c, six) t = Sub(d, one)", "Mul Add"),
    "reciprocal": ("a = Exp(x) r = Reciprocal(a) t = Mul(x, r)", "Exp Div"),
    "unsqueezes": ("a = Unsqueeze(x, i0) t = Unsqueeze(a, i2)", "Unsqueeze"),
    "squeezed again": ("a = Unsqueeze(x, i1) t = Squeeze(a, i1)", ""),
    "slice to the end": ("t = Slice(x, i0, end, i0)", ""),
    "slice to a distant bound": ("t = Slice(x, i0, far, i0)", None),
    "slices of two axes": ("a = Slice(x, i0, i1, i0) t = Slice(a, i1, i3, i2)", "Slice"),
    "slices of one axis": ("a = Slice(x, i1, i6, i2, i2) t = Slice(a, i1, i3, i2)", "Slice"),
    "slices of a dynamic axis": ("a = Slice(x, i0, i4, i1) t = Slice(a, im1, i6, i1)", None),
    "one position": ("a = Slice(x, i2, i3, i2) t = Squeeze(a, i2)", "Gather"),
    "sibling slices": (
        "a = Slice(x, i3, i6, i2) c = Slice(x, i0, i3, i2) t = Sub(a, c)",
        "Split Sub",
    ),
    "overlapping slices": ("a = Slice(x, i2, i6, i2) c = Slice(x, i0, i4, i2) t = Sub(a, c)", None),
    "split and joined": ("a, c = Split<axis=2>(x, halves) t = Concat<axis=-1>(a, c)", ""),
    "split and swapped": ("a, c = Split<axis=2>(x, halves) t = Concat<axis=-1>(c, a)", None),
    "nested concats": ("a = Concat<axis=1>(x, x) t = Concat<axis=-2>(a, x)", "Concat"),
    "concats of two axes": ("a = Concat<axis=1>(x, x) t = Concat<axis=2>(a, a)", None),
    "part of a concat": ("a = Sin(x) c = Concat<axis=2>(x, a) t = Slice(c, i6, far, i2)", "Sin"),
    "sequence": (
        "q = SplitToSequence<axis=2>(x, halves) a = SequenceAt(q, s1) c = SequenceAt(q, s0)"
        " t = Sub(a, c)",
        "Split Sub",
    ),
    "kept axes": ("a = ReduceSum<keepdims=0>(x, i2) t = Unsqueeze(a, i2)", "ReduceSum"),
    "mean": ("a = ReduceSum(x, i2) t = Div(a, six)", "ReduceMean"),
    "not a mean": ("a = ReduceSum(x, i2) t = Div(a, two)", None),
    "length": ("a = Mul(x, x) c = ReduceSum(a, i1) t = Sqrt(c)", "ReduceL2"),
    "needless expand": (
        "s = Shape(x) a = ReduceSum(x, i2) e = Expand(a, s) t = Sub(e, x)",
        "ReduceSum Sub",
    ),
    "needed expand": (
        "s = Shape(x) a = ReduceSum(x, i2) e = Expand(a, s) t = Sub(e, a)",
        "ReduceSum Expand Sub",
    ),
    "added zeros": ("s = Shape(x) z = ConstantOfShape(s) t = Add(x, z)", ""),
    "computed reshape": (SIZES + "c = Concat<axis=0>(b, n, i2, i3) t = Reshape(x, c)", "Reshape"),
    "swapped sizes": (
        SIZES + "c = Concat<axis=0>(n, b, i6) t = Reshape(x, c)",
        "Shape Gather Reshape",
    ),
    "known branch": (
        SIZES + "w = Gather(s, i2) c = Equal(w, i6)"
        " t = If(c) <then_branch = p () => (u) { u = Sin(x) }, else_branch = q () => (v) "
        "{ v = Cos(x) }>",
        "Sin",
    ),
    "cast after a loop": (
        'r = Loop(s1, "", x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w) '
        "{ on = Not(go) w = Sin(v) }> t = Cast<to=1>(r)",
        "Loop Not Sin",
    ),
    "unused statistics": (
        "g = Concat<axis=0>(i1, i2, i3, i4, i6, i1) w = Cast<to=1>(g) "
        "t, m = LayerNormalization(x, w)",
        "LayerNormalization",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_cleanup(name):
    body, expected = CASES[name]
    assert_becomes(ending_in_erf(body), None if expected is None else f"{expected} Erf")


def test_pads_computed_as_pytorch_does_become_one_concat():
    body = SIZES + (
        "a = Concat<axis=0>(i0, n, i0, i0, i0, i0) pairs = Concat<axis=0>(im1, i2) "
        "r = Reshape(a, pairs) u = Transpose(r) p = Reshape(u, im1) t = Pad(x, p)"
    )
    assert_becomes(ending_in_erf(body), "Shape Concat Pad Erf")


@pytest.mark.parametrize("shape", [(0, 3, 6), (2, 0, 6)])
@pytest.mark.parametrize("sizes", ["b, i2, n, i3", "p, i2, i3"])
def test_a_reshape_still_takes_empty_tensors(sizes, shape):
    body = SIZES + f"p = Mul(b, n) c = Concat<axis=0>({sizes}) t = Reshape<allowzero=1>(x, c)"
    optimized(ending_in_erf(body), {"x": np.zeros(shape, np.float32)})


def test_unread_outputs_go():
    text = "(float[1,2,8] x) => (y) { y, i = MaxPool<kernel_shape=[2]>(x) }"
    assert [len(node.outputs) for node in optimized(parse(text)).model.ir.graph] == [1]


def test_a_stale_annotation_is_corrected():
    text = "(float[b,4] x) => (float[b,4] y) <float[1,4] h> { h = Relu(x) y = Sin(h) }"
    (info,) = optimized(parse(text)).to_onnx().graph.value_info
    assert [d.dim_param or d.dim_value for d in info.type.tensor_type.shape.dim] == ["b", 4]


def test_equal_weights_are_stored_once_and_counted():
    w = normal(40, 40)
    almost = w.copy()
    almost[20, 21] += 1
    body = "p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c)"
    run = optimized(parse(f"(float[n,40] x) => (y) {{ {body} }}", a=w, b=almost, c=w.copy()))
    assert len(run.model.ir.graph.initializers) == 2
    assert sum(span.bytes_saved for span in run.spans if not span.is_group) == w.nbytes


@pytest.mark.parametrize(("max_bytes", "stored"), [(None, 1), (100, 3)])
def test_constants_are_shared_across_branches(max_bytes, stored):
    numbers = ", ".join(map(str, range(70)))
    branch = f"() => (u) {{ k = Constant<value = float[70] {{{numbers}}}>() u = Add(a, k) }}"
    body = f"a = Mul(x, w) y = If(c) <then_branch = p {branch}, else_branch = q {branch}>"
    source = parse(f"(float[70] x, bool c) => (y) {{ {body} }}", w=np.arange(70, dtype=np.float32))
    run = DeduplicateConstants(max_bytes).run(source, verify=True)
    assert len(run.model.ir.graph.initializers) + op_counts(run)["Constant"] == stored


@pytest.mark.parametrize(("needless", "left"), [(0, ["Tile", "Add"]), (400, ["Add"])])
def test_folding_may_fill_the_room_that_removed_nodes_leave(needless, left):
    body = " ".join(f"v{i + 1} = Identity(v{i})" for i in range(needless))
    text = f"(float[300] v0) => (y) {{ {body} t = Tile(c, times) y = Add(v{needless}, t) }}"
    source = parse(text, c=normal(3), times=np.array([100]))
    run = optimized(source)
    assert op_types(run) == left
    assert run.to_onnx().ByteSize() <= source.ByteSize() + 100


def test_shared_weights_stay_tied():
    text = "(int64[n] i) => (y) { e = Gather(w, i) t = Transpose(w) h = Tanh(e) y = MatMul(h, t) }"
    assert len(optimized(parse(text, w=normal(50, 20))).model.ir.graph.initializers) == 1


LOW_RANK = "p = MatMul(b, a) q = Mul(p, two) v = Add(w, q)"


def with_computed_weight(body):
    weights = {"w": normal(64, 64), "a": normal(2, 64), "b": normal(64, 2), "two": np.float32(2)}
    return parse(f"(float[n,64] x) => (y) {{ {body} y = MatMul(x, v) }}", **weights)


@pytest.mark.parametrize(
    "body",
    [LOW_RANK, "m = ReduceMean<axes=[0]>(w) c = Sub(w, m) s = Mul(c, w) v = Div(s, m)"],
    ids=["a low-rank update", "a weight that is read twice"],
)
def test_constants_fold_together_where_no_single_step_pays(body, tmp_path):
    source = with_computed_weight(body)
    run = optimized(source)
    assert op_types(run) == ["MatMul"]
    run.save_rewrites(tmp_path / "rewrites.json")
    assert op_types(passlab.replay(source, tmp_path / "rewrites.json")) == ["MatMul"]


@pytest.mark.parametrize(
    "body",
    ["p = MatMul(b, a) v = Tanh(p)", LOW_RANK],
    ids=["nothing as large is freed", "a caller may override the weight"],
)
def test_constants_do_not_fold_together_into_a_larger_file(body):
    source = with_computed_weight(body)
    source.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [64, 64]))
    assert passlab.optimize(source).model.weight_bytes <= passlab.load(source).weight_bytes


def test_constants_that_only_pay_together_stay_if_one_is_skipped():
    manager = passlab.pipelines.cleanup()
    manager.config.skip_if(lambda node: node.op_type == "Tanh")
    source = with_computed_weight("p = MatMul(b, a) q = Add(w, p) v = Tanh(q)")
    assert op_types(manager.run(source)) == op_types(source)


def test_constants_do_not_fold_through_a_huge_step():
    body = "e = Expand(w, big) t = Tanh(e) v = ReduceMax<axes=[0], keepdims=0>(t)"
    source = with_computed_weight(body)
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.array([10**7, 1, 1]), "big"))
    assert "ReduceMax" in op_types(passlab.optimize(source))


def test_pinned_shapes_reach_the_outputs():
    source = parse("(float[b,6] x) => (float[?,?] y) { y = Concat<axis=0>(x, x) }")
    run = passlab.optimize(source, shapes={"x": (3, 6)})
    assert list(run.model.ir.graph.outputs[0].shape) == [6, 6]


def test_outputs_trim_the_model():
    run = passlab.optimize(ending_in_erf("a = Sin(x) t = Cos(a)"), outputs=["a"])
    assert op_types(run) == ["Sin"]


def test_a_long_chain_meets_no_recursion_limit():
    body = " ".join(f"v{i + 1} = {'Identity' if i % 2 else 'Sin'}(v{i})" for i in range(3000))
    run = passlab.optimize(parse(f"(float[n] v0) => (v3000) {{ {body} }}"))
    assert op_counts(run) == {"Sin": 1500}
