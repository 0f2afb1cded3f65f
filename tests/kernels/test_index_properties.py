import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from passlab.kernels.index import Index, address, unflatten
from passlab.kernels.memory import dense_strides

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 7]), min_size=1, max_size=3)


def variables(shape):
    """The indices of a tensor, and all their values."""
    grids = np.indices(shape, dtype=np.uint32)
    indices = [Index.variable(f"i{axis}", size, 0) for axis, size in enumerate(shape)]
    return indices, {f"i{axis}": grid for axis, grid in enumerate(grids)}


def assert_means(index, values, wanted):
    """Evaluates the text as a kernel does: unsigned, so that a negative dividend shows."""
    found = eval(index.text.replace("/", "//"), dict(values))
    np.testing.assert_array_equal(found, wanted, index.text)
    assert index.low <= wanted.min() and wanted.max() <= index.high


@settings(max_examples=400)
@given(shapes, st.data())
def test_arithmetic_keeps_its_value_and_bounds(shape, data):
    indices, values = variables(shape)
    known = list(zip(indices, (grid.astype(np.int64) for grid in values.values()), strict=True))
    for _ in range(data.draw(st.integers(1, 8))):
        (a, x), (b, y) = (data.draw(st.sampled_from(known[::-1])) for _ in range(2))
        n = data.draw(st.integers(1, 12))
        steps = [(a * n + b, x * n + y), (a // n, x // n), (a % n, x % n), (a + n, x + n)]
        known.append(data.draw(st.sampled_from([*steps, (a * -1 + a.high, a.high - x)])))
        assert_means(known[-1][0], values, known[-1][1])


@given(shapes, st.data())
def test_addresses_survive_reshapes_and_transposes(factors, data):
    indices, values = variables(factors)
    wanted = np.ravel_multi_index(tuple(values.values()), factors)
    flat = address(indices, dense_strides(factors, range(len(factors))))
    for _ in range(3):
        shape = data.draw(st.permutations(factors))
        strides = dense_strides(shape, data.draw(st.permutations(range(len(shape)))))
        flat = address(unflatten(flat, shape), strides)
        wanted = sum(map(np.multiply, np.unravel_index(wanted, shape), strides))
        assert_means(flat, values, wanted)


def test_unflattening_and_flattening_cancel():
    for shape in itertools.product((1, 3, 8), repeat=3):
        row = Index.variable("row", math.prod(shape), 0)
        assert address(unflatten(row, shape), dense_strides(shape, range(3))).text == row.text
