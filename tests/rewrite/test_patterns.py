import math

import numpy as np
import pytest

import passlab
from passlab import any_of, const, op, optional, require, rule, var
from passlab.checks.testing import assert_rewrites, assert_unchanged, parse
from passlab.core.errors import PassError
from tests.rewrite.examples import cancel_negs, chain, merge_relus
from tests.support import normal, op_types


def graph(body, opset=20, inputs="float[2,4] x, float[2,4] z", outputs="y", **weights):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)


def count(pattern, model):
    return len(rule(pattern)(lambda node: op.Identity(op.Sin(node.outputs[0]))).matches(model))


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, two) b = Mul(a, s) y = Identity(b)",
        "a = Mul(s, x) y = Mul(two, a)",
        "a = Mul(two, s) y = Mul(x, a)",
    ],
)
def test_products_match_in_any_order_and_grouping(body):
    assert count(2 * var.x * op.Sigmoid(var.x), graph(f"s = Sigmoid(x) {body}", two=2.0)) == 1


def test_differences_do_not_commute():
    assert count(op.Exp(var.x) - var.z, graph("a = Exp(x) y = Sub(z, a)")) == 0


def test_one_name_stands_for_one_tensor():
    assert count(var.x * var.x, graph("a = Mul(x, z) y = Mul(a, a)")) == 1


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        (op.Abs(any_of(op.Neg(var.x), op.Abs(var.x))), "a = Neg(x) b = Abs(a) y = Abs(b)", 2),
        (op.Exp(optional(op.Neg(op.Sin(var.x)))), "a = Sin(x) b = Exp(a) y = Exp(b)", 1),
        (op.Clip(var.x, var.low, optional(var.high)), "a = Clip(x, c) y = Clip(a, c, c)", 2),
        (op.Clip(var.x, var.low), "a = Clip(x, c) y = Clip(a, c, c)", 1),
        (op.Clip(var.x, None, var.high), "a = Clip(x, , c) y = Clip(a, c, c)", 1),
        (op.Sum(op.Neg(var.x), *var.others), "a = Neg(x) y = Sum(z, z, a)", 1),
        (op.Sum(var.a, var.b), "y = Sum(z, z, x)", 0),
        (op.Relu(var.x.where(rank=2, dtype=np.float32)), "a = Relu(c) y = Relu(x)", 1),
        (op.Relu(var.x.where(dtype=np.float16)), "y = Relu(x)", 0),
        (var.x * const.k.where(lambda k: k > 1), "a = Mul(x, c) y = Mul(a, z)", 1),
        (var.x * const.k.where(lambda k: k > 9), "y = Mul(x, c)", 0),
        (op.Softmax(var.x), "a = Softmax<axis=0>(x) b = Softmax<axis=1>(a) y = Softmax(b)", 2),
        (op.Softmax(var.x, **var.any), "a = Softmax<axis=0>(x) y = Softmax(a)", 2),
        (op.Transpose(var.x, perm=[1, 0]), "y = Transpose(x)", 1),
        (op.Relu(var.x), "y = com.example.Relu(x)", 0),
        (op["com.example"].Relu(var.x), "y = com.example.Relu(x)", 1),
    ],
)
def test_what_a_pattern_matches(pattern, body, expected):
    assert count(pattern, graph(body, c=3.0)) == expected


@pytest.mark.parametrize(
    ("number", "fits"),
    [
        (np.float32(math.sqrt(2)), True),
        (np.float16(math.sqrt(2)), True),
        (np.float32(1.4142), False),
        (np.float16(1.42), False),
        (np.full((1, 1), math.sqrt(2), np.float32), True),
        (np.full((1, 1, 1), math.sqrt(2), np.float32), False),
    ],
)
def test_literals_match_within_the_precision_of_their_type(number, fits):
    kind = "float16" if number.dtype == np.float16 else "float"
    model = graph("y = Div(x, c)", inputs=f"{kind}[2,4] x", c=number)
    assert count(var.x / math.sqrt(2), model) == fits


def test_an_initializer_that_can_be_overridden_is_no_constant():
    assert count(var.x * const.c, graph("y = Mul(x, c)", inputs="float[2] x, float c", c=1.0)) == 0


def test_variadic_inputs_arrive_as_a_list():
    @rule(op.Concat(op.Concat(*var.inner, axis=var.axis), *var.outer, axis=var.axis))
    def flatten_concats(inner, outer, axis):
        return op.Concat(*inner, *outer, axis=axis)

    model = graph("a = Concat<axis=0>(x, z) y = Concat<axis=0>(a, x, x)")
    assert_rewrites(flatten_concats, model, graph("y = Concat<axis=0>(x, z, x, x)"))


@pytest.mark.parametrize(
    ("opset", "body"), [(11, "y = ReduceSum<axes=[1]>(a)"), (18, "y = ReduceSum(a, axes)")]
)
def test_a_parameter_may_be_an_attribute_or_an_input(opset, body):
    @rule(op.ReduceSum(-var.x, axes=var.axes))
    def negate_last(x, axes):
        return -op.ReduceSum(x, axes=axes)

    run = assert_rewrites(negate_last, graph(f"a = Neg(x) {body}", opset, axes=[1]))
    assert op_types(run) == ["ReduceSum", "Neg"]


def test_a_node_with_several_outputs():
    halves = op.Split(var.x, axis=var.axis, **var.settings)

    @rule(op.Concat(halves[0], halves[1], axis=var.axis))
    def cancel_split(x):
        return x

    split = "a, b = Split<axis=1, num_outputs=2>(x)"
    run = assert_rewrites(cancel_split, graph(f"{split} c = Concat<axis=1>(a, b) y = Exp(c)"))
    assert op_types(run) == ["Exp"]
    assert_unchanged(cancel_split, graph(f"{split} y = Concat<axis=1>(b, a)"))


@rule(var.x @ var.v, var.x @ var.w)
def merge_products(x, v, w):
    both = op.Split(x @ op.Concat(v, w, axis=1), axis=-1, num_outputs=2)
    return both[0], both[1]


def test_several_roots_whose_operands_come_late():
    body = "a = MatMul(x, v) e = Exp(a) w = Neg(v) b = MatMul(x, w) y = Add(e, b)"
    run = assert_rewrites(merge_products, graph(body, v=normal(4, 3)))
    assert op_types(run) == ["Neg", "Concat", "MatMul", "Split", "Exp", "Add"]


def test_several_roots_that_depend_on_each_other_are_declined():
    model = graph("a = MatMul(x, x) w = Exp(a) y = MatMul(x, w)", inputs="float[4,4] x")
    assert "cycle" in " ".join(merge_products.why_not(model).reason)
    assert_unchanged(merge_products, model)


def test_a_result_may_read_the_value_that_it_replaces():
    @rule(op.Exp(op.Neg(var.x)).named("y"))
    def append_abs(y):
        return op.Abs(y)

    run = assert_rewrites(append_abs, chain("Neg", "Exp", "Sin"))
    assert op_types(run) == ["Neg", "Exp", "Abs", "Sin"]


@pytest.mark.parametrize(
    "body",
    [
        """y = If(c) <
            then_branch = t () => (float[2,4] p) { a = Neg(x) p = Neg(a) },
            else_branch = e () => (float[2,4] q) { b = Neg(z) d = Neg(b) q = Exp(d) }>""",
        """y = Loop(n, c, x) <body = b (int64 i, bool go, float[2,4] s) => (bool on, float[2,4] o) {
            on = Identity(go) a = Neg(s) d = Neg(a) o = Add(d, z) }>""",
        """y = Scan(x) <num_scan_inputs = 1, body = b (float[4] r) => (float[4] o) {
            a = Neg(r) o = Neg(a) }>""",
    ],
)
def test_rules_work_inside_bodies(body):
    inputs = "float[2,4] x, float[2,4] z, bool c"
    run = assert_rewrites(cancel_negs, graph(body, 20, inputs, "float[2,4] y", n=2))
    assert "Neg" not in op_types(run)


def test_a_pattern_does_not_reach_out_of_a_subgraph():
    branches = (
        f"{b}_branch = g () => (float[2,4] {b}) {{ {b} = Neg(a) }}" for b in ("then", "else")
    )
    model = graph(f"a = Neg(x) y = If(c) <{', '.join(branches)}>", inputs="float[2,4] x, bool c")
    assert "outside this subgraph" in cancel_negs.why_not(model).reason[0]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [("y", "y = Identity(x)"), ("y, a", "a = Neg(x) y = Identity(x)"), ("y, y", "y = Identity(x)")],
)
def test_outputs_keep_their_names(outputs, expected):
    model = graph("a = Neg(x) y = Neg(a)", outputs=outputs)
    assert_rewrites(cancel_negs, model, graph(expected, outputs=outputs))


def test_an_intermediate_that_others_read_stays():
    model = graph("a = Relu(x) b = Relu(a) y = Add(a, b)")
    assert_rewrites(merge_relus, model, graph("a = Relu(x) b = Relu(x) y = Add(a, b)"))


def test_a_shared_product_is_not_computed_twice():
    @rule(var.x @ var.w + var.b)
    def fuse_gemm(x, w, b):
        return op.Gemm(x, w, b)

    model = graph("a = MatMul(x, w) y = Add(a, b)", outputs="y, a", w=normal(4, 3), b=normal(3))
    assert "needed elsewhere" in fuse_gemm.why_not(model).reason[0]


@rule(var.x * 0.5 * (1 + op.Erf(var.x / math.sqrt(2))))
def my_gelu(x):
    return op.Gelu(x)


def gelu(opset=20, root=2**0.5):
    body = "[div] d = Div(x, root) e = Erf(d) p = Add(e, one) m = Mul(x, p) [end] y = Mul(m, half)"
    return graph(f"s = Mul(z, z) {body}", opset, outputs="y, s", root=root, one=1.0, half=0.5)


def test_a_result_that_needs_a_newer_opset_is_declined():
    assert_unchanged(my_gelu, gelu(opset=17))
    assert my_gelu.why_not(gelu(opset=17)).reason[0] == "Gelu needs opset 20, and the model has 17"


def test_why_not_puts_the_nearest_miss_first():
    misses = my_gelu.why_not(gelu(root=1.5))
    assert list(misses.iloc[0]) == ["div", "Div", "divisor is 1.5, expected 1.41421", "end"]
    assert len(misses) == 3 and my_gelu.matches(gelu(root=1.5)).empty


def test_matches_describes_each_place_and_changes_nothing():
    model = gelu()
    (row,) = my_gelu.matches(model).itertuples()
    assert (row.node, len(row.nodes), row.captures, row.becomes) == ("end", 5, {"x": "x"}, "Gelu")
    assert model.node_count == 6


def test_a_declined_match_gives_the_rules_own_reason():
    picky = rule(op.Relu(var.x))(lambda x: require(x.rank == 3, f"the rank is {x.rank}"))
    assert list(picky.why_not(chain("Relu")).reason) == ["the rank is 2"]


def test_comparing_a_tensor_is_an_error_and_not_always_true():
    confused = rule(var.x * var.c)(lambda x, c: x if c > 0 else None)
    with pytest.raises(PassError, match="capture it with `const`"):
        confused.run(graph("y = Mul(x, c)", c=-1.0))


def test_numbers_in_a_result_take_the_type_of_their_neighbours():
    doubled = rule(var.x + var.x)(lambda x: 2 * x)
    for kind in ("float16", "int32", "double"):
        assert_rewrites(doubled, graph("y = Add(x, x)", inputs=f"{kind}[2] x"))
    halved = rule(var.x / 2)(lambda x: x * 0.5)
    assert_unchanged(halved, graph("y = Div(x, c)", inputs="int64[2] x", c=2))


def test_the_work_is_linear_in_long_chains_and_wide_graphs():
    rules = passlab.RuleSet("s", [cancel_negs, merge_relus])
    long = chain(*["Neg", "Neg", "Relu"] * 700)
    branches = " ".join(f"a{i} = Relu(r) b{i} = Neg(a{i}) c{i} = Neg(b{i})" for i in range(700))
    wide = graph(f"r = Relu(x) {branches}", outputs=", ".join(f"c{i}" for i in range(700)))
    for model, left in ((long, 1), (wide, 700)):
        run = rules.run(model)
        assert run.model.node_count == left
        assert run.stats.attempts.sum() < 2 * model.node_count
    assert len(rules.run(long).model.nodes.sources[0]) == 700


def test_a_number_beside_an_operand_of_unknown_type_is_declined():
    doubled = rule(var.x + var.x)(lambda x: 2 * x)
    model = graph("a = com.example.F(x) b = Add(a, a) y = Add(b, z)")
    assert_unchanged(doubled, model)
    assert "is not known" in doubled.why_not(model).reason[0]
