import numpy as np
import pytest

from passlab.checks.testing import assert_rewrites, assert_unchanged, parse
from tests.support import normal, op_types

WEIGHTS = {
    "w": normal(4, 2, 3, 3),
    "none": [0] * 8,
    "top": [0, 0, 1, 0, 0, 0, 0, 0],
    "side": [0, 0, 0, 1, 0, 0, 0, 1],
    "crop": [0, 0, -1, 0, 0, 0, 0, 0],
    "batch": [1, 0, 0, 0, 0, 0, 0, 0],
    "pair": [1, 2],
    "one": [1],
    "end": [-1],
    "half": np.float32(0.5),
    "lowest": np.float32(-np.inf),
}
WINDOW = "kernel_shape = [3, 3]"
REFLECT = 'Pad<mode = "reflect">'


def graph(body):
    return parse(f"(float[n,2,7,8] x) => (y) {{ {body} }}", 18, **WEIGHTS)


@pytest.mark.parametrize(
    ("item", "before", "after"),
    [
        ("remove_pad", "p = Pad(x, none, half)  y = Relu(p)", "y = Relu(x)"),
        (
            "merge_pads",
            "p = Pad(x, top, half)  y = Pad(p, pair, half, end)",
            "s = Constant<value_ints = [0, 0, 1, 1, 0, 0, 0, 2]>()  y = Pad(x, s, half)",
        ),
        (
            "merge_pads",
            f"p = {REFLECT}(x, top)  y = {REFLECT}(p, side)",
            f"s = Constant<value_ints = [0, 0, 1, 1, 0, 0, 0, 1]>()  y = {REFLECT}(x, s)",
        ),
        (
            "fold_pad_into_conv",
            "p = Pad(x, top)  y = Conv<pads = [1, 1, 0, 0]>(p, w)",
            "y = Conv<pads = [2, 1, 0, 0]>(x, w)",
        ),
        (
            "fold_pad_into_pool",
            f"p = Pad(x, side)  y = AveragePool<{WINDOW}>(p)",
            f"y = AveragePool<{WINDOW}, pads = [0, 1, 0, 1], count_include_pad = 1>(x)",
        ),
        (
            "fold_pad_into_pool",
            f"p = Pad(x, top, lowest)  y = MaxPool<{WINDOW}>(p)",
            f"y = MaxPool<{WINDOW}, pads = [1, 0, 0, 0]>(x)",
        ),
        (
            "fold_pad_into_pool",
            f"r = Relu(x)  p = Pad(r, top)  y = MaxPool<{WINDOW}>(p)",
            f"r = Relu(x)  y = MaxPool<{WINDOW}, pads = [1, 0, 0, 0]>(r)",
        ),
        (
            "fold_crop_into_conv",
            "c = Conv<pads = [0, 2, 0, 3], strides = [1, 2]>(x, w)  y = Slice(c, one, end, end)",
            "y = Conv<pads = [0, 0, 0, 1], strides = [1, 2]>(x, w)",
        ),
    ],
)
def test_rewrites(item, before, after):
    assert_rewrites(item, graph(before), graph(after))


@pytest.mark.parametrize(
    ("item", "body"),
    [
        ("remove_pad", "y = Pad(x, top)"),
        ("merge_pads", "p = Pad(x, top, half)  y = Pad(p, side)"),
        ("merge_pads", "p = Pad(x, crop)  y = Pad(p, top)"),
        ("merge_pads", f"p = {REFLECT}(x, top)  y = {REFLECT}(p, top)"),
        ("fold_pad_into_conv", "p = Pad(x, top, half)  y = Conv(p, w)"),
        ("fold_pad_into_conv", f"p = {REFLECT}(x, top)  y = Conv(p, w)"),
        ("fold_pad_into_conv", "p = Pad(x, batch)  y = Conv(p, w)"),
        ("fold_pad_into_conv", "p = Pad(x, crop)  y = Conv(p, w)"),
        ("fold_pad_into_conv", 'p = Pad(x, top)  y = Conv<auto_pad = "SAME_UPPER">(p, w)'),
        ("fold_pad_into_pool", f"p = Pad(x, top)  y = MaxPool<{WINDOW}>(p)"),
        (
            "fold_pad_into_pool",
            f"p = Pad(x, top)  y = AveragePool<{WINDOW}, pads = [1, 1, 1, 1]>(p)",
        ),
        ("fold_pad_into_pool", "p = Pad(x, top)  y = AveragePool<kernel_shape = [1, 1]>(p)"),
        ("fold_crop_into_conv", "c = Conv<pads = [1, 0, 1, 0]>(x, w)  y = Slice(c, one, end, end)"),
    ],
)
def test_near_misses(item, body):
    assert_unchanged(item, graph(body))


def test_pads_as_attributes():
    body = (
        "p = Pad<pads = [0, 1, 0, 0], value = 2.0>(x)  y = Pad<pads = [1, 0, 0, 1], value = 2.0>(p)"
    )
    run = assert_rewrites("merge_pads", parse(f"(float[n,3] x) => (y) {{ {body} }}", 9))
    assert op_types(run) == ["Pad"]
