"""Whatever the algebra of sizes claims must hold for every value of the sizes."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passlab.core import dims

STEPS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "floordiv": (dims.floor_divide, operator.floordiv),
}
TREES = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-3, 6),
    lambda inner: st.tuples(st.sampled_from(list(STEPS)), inner, inner),
    max_leaves=6,
)
SIZES = st.fixed_dictionaries({"a": st.integers(0, 9), "b": st.integers(0, 9)})


def both(tree, sizes):
    """The tree as a dimension and as a number, or two Nones."""
    if not isinstance(tree, tuple):
        return (dims.named(tree), sizes[tree]) if tree in sizes else (tree, tree)
    (left, x), (right, y) = both(tree[1], sizes), both(tree[2], sizes)
    if left is None or right is None or (tree[0] == "floordiv" and y == 0):
        return None, None
    symbolic, numeric = STEPS[tree[0]]
    return symbolic(left, right), numeric(x, y)


def value_of(dim, sizes):
    if isinstance(dim, int):
        return dim
    total = 0
    for atoms, factor in dim.terms.items():
        for atom in atoms:
            arguments = [value_of(each, sizes) for each in atom.args]
            factor *= STEPS[atom.function][1](*arguments) if arguments else sizes[atom]
        total += factor
    return total


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TREES, TREES, SIZES)
def test_expressions_and_comparisons_are_sound(first, second, sizes):
    (a, x), (b, y) = both(first, sizes), both(second, sizes)
    if dims.is_named(a) and dims.is_named(b):
        assert value_of(a, sizes) == x
        assert dims.less(a, b) in (None, x < y)
        assert dims.equal(a, b) in (None, x == y)
        assert x >= 0 or not dims.nonnegative(a)


def test_unnamed_sizes_are_never_equal():
    assert dims.equal(dims.fresh(), dims.fresh()) is None
    assert dims.named("a+b") != dims.named("a") + dims.named("b")


def test_broadcasting():
    n = dims.named("n")
    assert dims.broadcast_shapes((n, 1), (4,)) == (n, 4)
    assert dims.broadcast(n, dims.minimum(n, 512)) == n
    with pytest.raises(ValueError, match="do not broadcast"):
        dims.broadcast(2, 3)
