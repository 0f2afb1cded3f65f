import random

import numpy as np
import pytest

import passlab
from passlab import PasslabError, const, op, optional, require, rule, var
from passlab.checks.choices import Choices
from passlab.checks.instances import instantiate
from passlab.graph.shapes import Facts
from passlab.rewrite.matching import Matcher
from passlab.rewrite.terms import Declined

pytest.importorskip("onnxruntime")

BUILT_IN = [item for item in passlab.passes.catalog().values() if isinstance(item, passlab.Rule)]
X, Y, C = var.x, var.y, const.c
TRANSPOSES = op.Transpose(op.Transpose(X, perm=var.p), perm=var.q)
CONV = op.Conv(X, const.w, optional(const.b), **var.settings)


def when(condition, result):
    require(condition)
    return result


def scale_filters(x, w, b, c, settings, bias_too=True):
    require(c.ndim == w.ndim - 1 and c.size == c.shape[0] == w.shape[0])
    bias = b * c.ravel() if b is not None and bias_too else b
    return op.Conv(x, w * c[..., None], bias, **settings)


RIGHT = {
    "transposes": (TRANSPOSES, lambda x, p, q: op.Transpose(x, perm=[p[i] for i in q])),
    "inverse": (TRANSPOSES, lambda x, p, q: when(list(q) == list(np.argsort(p)), x)),
    "relus": (op.Relu(op.Relu(X)), lambda x: op.Relu(x)),
    "factors": (X * const.a * const.b, lambda x, a, b: x * (a * b)),
    "distribute": (X * Y + X * var.z, lambda x, y, z: x * (y + z)),
    "exponentials": (op.Exp(X) * op.Exp(Y), lambda x, y: op.Exp(x + y)),
    "cube": (X**C.scalar, lambda x, c: when(c == 3, x * x * x)),
    "gemm": (
        X @ Y + C,
        lambda x, y, c: when(x.rank == y.rank == 2 > c.ndim and c.size == 1, op.Gemm(x, y, c)),
    ),
    "filters": (CONV * C, scale_filters),
    "shift": (op.Softmax(X + C.scalar, axis=var.a), lambda x, a: op.Softmax(x, axis=a)),
    "where": (op.Where(~var.m, X, Y), lambda m, x, y: op.Where(m, y, x)),
    "gather": (op.Gather(-X, var.i, axis=var.a), lambda x, i, a: -op.Gather(x, i, axis=a)),
    "pool": (op.MaxPool(op.Relu(X), **var.s), lambda x, s: op.Relu(op.MaxPool(x, **s))),
    "log softmax": (op.Log(op.Softmax(X, axis=var.a)), lambda x, a: op.LogSoftmax(x, axis=a)),
}
WRONG = {
    "order": (TRANSPOSES, lambda x, p, q: op.Transpose(x, perm=[q[i] for i in p])),
    "broadcast": (X * C, lambda x, c: when((c == 1).all(), x)),
    "first element": (X + C, lambda x, c: when(c.flat[0] == 0 and c.shape == x.shape, x)),
    "nearly zero": (X + C.scalar, lambda x, c: when(abs(c) < 1e-6, x)),
    "sign": (op.Sqrt(X * X), lambda x: x),
    "negative factor": (op.Relu(X * C.scalar), lambda x, c: op.Relu(x) * c),
    "integers": (X / C.scalar * C.scalar, lambda x, c: when(c != 0, x)),
    "casts": (op.Cast(op.Cast(X, to=var.a), to=var.b), lambda x, b: op.Cast(x, to=b)),
    "axis": (op.Softmax(X + C.scalar, axis=var.a), lambda x: op.Softmax(x)),
    "rank": (X @ Y + C, lambda x, y, c: op.Gemm(x, y, c)),
    "bias": (CONV * C, lambda x, w, b, c, settings: scale_filters(x, w, b, c, settings, False)),
    "tie": (~(X > Y), lambda x, y: x < y),
    "copied size": (op.Reshape(op.Reshape(X, const.a), const.b), lambda x, b: op.Reshape(x, b)),
    "average": (op.AveragePool(op.Relu(X), **var.s), lambda x, s: op.Relu(op.AveragePool(x, **s))),
    "commute": (X @ Y, lambda x, y: when(x.shape == y.shape, y @ x)),
    "crash": (op.Clip(X, const.low, optional(const.high)), lambda x, high: when(high > 9, x)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_fires_and_holds(name):
    pattern, function = RIGHT[name]
    report = rule(pattern)(function).check(cases=30)
    assert report and report.held == 30, report


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_gets_a_counterexample(name):
    pattern, function = WRONG[name]
    report = rule(pattern)(function).check()
    assert not report and report.counterexample is not None, report
    if report.result is not None:
        assert not passlab.verify(report.counterexample, report.result, report.inputs)


def test_the_counterexample_is_shrunk_and_shown():
    report = rule(op.Sqrt(X * X))(lambda x: x).check()
    assert report.counterexample.node_count == 2 and report.inputs["x"].size == 1
    assert "Sqrt" in repr(report) and "with x = " in repr(report)


def test_never_firing_is_no_pass_and_examples_help():
    picky = rule(op.Abs(op.Abs(X)))(
        lambda x: op.Abs(x) if x.shape == (7, 11) else require(0, "size")
    )
    report = picky.check(cases=3)
    assert not report and report.held == 0 and "Most often, size" in repr(report)
    assert picky.check(cases=3, examples=[{"x": (7, 11)}]).held == 3
    assert picky.check(cases=3, examples=["(float[7,11] x) => (y) { a = Abs(x) y = Abs(a) }"])
    with pytest.raises(PasslabError, match="no capture 'z'"):
        picky.check(examples=[{"z": (7,)}])


@pytest.mark.parametrize("item", BUILT_IN, ids=lambda item: item.name)
def test_every_built_in_rule_fires_and_holds(item):
    report = item.check(cases=12)
    assert report, report


def test_a_screen_lets_through_all_that_the_matcher_accepts():
    rng, matched = random.Random(0), 0
    for item in BUILT_IN * 8:
        try:
            model = instantiate(item.patterns, Choices({}, rng), {}, ()).model.ir
        except Declined:
            continue
        facts = Facts(model)
        for node in model.graph:
            if any(True for _ in Matcher(facts).root(item.patterns[0], node)):
                matched += 1
                assert any(fits(node, facts) for fits in item.screens(node.op_type)), item.name
    assert matched > len(BUILT_IN)
