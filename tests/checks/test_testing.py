import numpy as np
import pytest

from passlab import PasslabError, op, rule, testing, var
from tests.rewrite.examples import cancel_negs
from tests.support import normal

NEGS = "(float[n] x) => (y) { a = Neg(x) b = Neg(a) y = Exp(b) }"


def graph(body, **weights):
    return testing.parse(f"(float[2,9] x) => (y) {{ {body} }}", **weights)


def test_a_rewrite_is_held_to_its_expected_graph():
    testing.assert_rewrites(cancel_negs, NEGS, "(float[n] x) => (y) { y = Exp(x) }")
    with pytest.raises(AssertionError, match=r"(?s)-%1 = Sin\(x\).*\+%1 = Exp\(x\)"):
        testing.assert_rewrites(cancel_negs, NEGS, "(float[n] x) => (y) { y = Sin(x) }")


def test_a_rewrite_is_held_to_the_numbers_even_if_the_graph_is_as_expected():
    wrong = rule(op.Exp(var.x))(lambda x: op.Sin(x))
    with pytest.raises(AssertionError, match="disagree"):
        testing.assert_rewrites(wrong, graph("y = Exp(x)"), graph("y = Sin(x)"))


def test_a_rule_that_does_not_fire_says_why():
    with pytest.raises(AssertionError, match=r"(?s)changed nothing.*expected Neg"):
        testing.assert_rewrites(cancel_negs, graph("y = Neg(x)"))


def test_unchanged():
    testing.assert_unchanged("remove_identity", NEGS)
    with pytest.raises(AssertionError, match="removed 2 Neg"):
        testing.assert_unchanged(cancel_negs, NEGS)


def test_names_order_defaults_and_rounding_do_not_count():
    w = normal(9)
    testing.assert_same_graph(
        graph("a = Softmax<axis=-1>(x) b = Mul(x, w) c = Add(a, b) y = Div(c, k)", w=w, k=2.0),
        graph(
            "k = Constant<value_float=2.0>() q = Mul(x, v) p = Softmax(x) "
            "r = Add(p, q) y = Div(r, k)",
            v=np.nextafter(w, 9),
        ),
    )


@pytest.mark.parametrize(
    "other",
    [
        "a = Softmax<axis=0>(x) y = Sub(a, w)",
        "a = Softmax(x) y = Sub(w, a)",
        "a = Softmax(x) y = Sub(a, v)",
        "a = Softmax(x) y = Sub(a, w) dead = Exp(x)",
    ],
)
def test_attributes_wiring_constants_and_dead_nodes_count(other):
    weights = {"w": normal(9), "v": normal(9) * 1.001}
    with pytest.raises(AssertionError, match="differ"):
        testing.assert_same_graph(
            graph("a = Softmax(x) y = Sub(a, w)", **weights), graph(other, **weights)
        )


def test_bad_text_is_refused_with_its_place():
    with pytest.raises(PasslabError, match="line: 1"):
        testing.parse("(float[2] x) => (y) { y = Neg(x }")
