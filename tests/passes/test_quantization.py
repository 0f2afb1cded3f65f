import numpy as np
import pytest

from passlab.checks.testing import assert_rewrites, assert_unchanged, parse

WEIGHTS = {
    "s": np.float32(0.1),
    "s2": np.float32(0.2),
    "z": np.uint8(7),
    "z2": np.uint8(8),
    "signed": np.int8(7),
    "each": np.float32([0.1, 0.2, 0.3]),
    "zs": np.uint8([1, 2, 3]),
    "shape": [-1],
}


def graph(body):
    return parse(f"(uint8[n,3,3] q) => (y) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize("arguments", ["s, z", "s", "each, zs"])
def test_requantization(arguments):
    body = f"x = DequantizeLinear(q, {arguments})  r = QuantizeLinear(x, {arguments})  y = Abs(r)"
    assert_rewrites("remove_requantization", graph(body), graph("y = Abs(q)"))


@pytest.mark.parametrize(
    "body",
    [
        "x = DequantizeLinear(q, s, z)  y = QuantizeLinear(x, s2, z)",
        "x = DequantizeLinear(q, s, z)  y = QuantizeLinear(x, s, z2)",
        "x = DequantizeLinear(q, s, z)  y = QuantizeLinear(x, s, signed)",
        "x = DequantizeLinear(q, each, zs)  y = QuantizeLinear<axis = 2>(x, each, zs)",
        "x = Cast<to = 1>(q)  r = QuantizeLinear(x, s2, z)  y = DequantizeLinear(r, s2, z)",
    ],
)
def test_lossy_pairs_stay(body):
    assert_unchanged("remove_requantization", graph(body))


@pytest.mark.parametrize("move", ["Reshape({}, shape)", "MaxPool<kernel_shape = [2]>({})"])
def test_integers_move(move):
    body = f"x = DequantizeLinear(q, s, z)  m = {move.format('x')}  y = QuantizeLinear(m, s, z)"
    assert_rewrites("move_quantized", graph(body), graph(f"y = {move.format('q')}"))


def test_scales_for_each_channel_do_not_move():
    body = "x = DequantizeLinear(q, each, zs)  m = Transpose<perm = [0, 2, 1]>(x)"
    assert_unchanged("move_quantized", graph(f"{body}  y = QuantizeLinear(m, each, zs)"))
