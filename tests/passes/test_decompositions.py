import numpy as np
import onnx
import pytest

import passlab
from passlab.checks.testing import assert_rewrites, assert_unchanged, parse
from tests.support import normal, op_types


def graph(call, shape="n,8,h,6", opset=23, outputs="y"):
    weights = {"g": normal(6), "w": normal(6, 3), "axes": [1, -1], "pads": [0, 0, 1, 2, 0, 0, 0, 1]}
    return parse(f"(float[{shape}] x) => ({outputs}) {{ {outputs} = {call} }}", opset, **weights)


CASES = [
    ("gelu", graph("Gelu(x)")),
    ("gelu", graph('Gelu<approximate = "tanh">(x)')),
    ("hard_swish", graph("HardSwish(x)")),
    ("softplus", graph("Softplus(x)")),
    ("reduce_l1", graph("ReduceL1<keepdims = 0>(x, axes)")),
    ("reduce_l1", graph("ReduceL1<axes = [1]>(x)", opset=13)),
    ("reduce_l2", graph("ReduceL2(x)")),
    ("reduce_l2", graph("ReduceL2<axes = [-1]>(x)", opset=11)),
    ("layer_norm", graph("LayerNormalization<epsilon = 0.1>(x, g, g)")),
    ("rms_norm", graph("RMSNormalization(x, g)")),
    ("trilu", graph("Trilu<upper = 0>(x)")),
    ("depth_to_space", graph("DepthToSpace<blocksize = 2>(x)")),
    ("depth_to_space", graph('DepthToSpace<blocksize = 2, mode = "CRD">(x)', "n,8,3,6")),
    ("space_to_depth", graph("SpaceToDepth<blocksize = 2>(x)", "n,c,4,6")),
    ("pad", graph("Pad(x, pads)")),
    ("matmul", graph("MatMul(x, w)")),
    ("einsum", graph('Einsum<equation = "...ik,...jk->...ji">(x, x)')),
    ("einsum", graph('Einsum<equation = "abck,kj->jba">(x, w)', "2,8,h,6")),
    ("einsum", graph('Einsum<equation = "a...k->k...">(x)')),
]


@pytest.mark.parametrize(("name", "model"), CASES)
def test_the_operator_goes_and_no_fusion_brings_it_back(name, model):
    (operator,) = op_types(model)
    assert operator not in op_types(assert_rewrites(f"decompose_{name}", model))
    manager = passlab.pipelines.default()
    assert operator in op_types(manager.run(model))
    manager.config.enable(f"decompose_{name}")
    run = manager.run(model, verify=True)
    assert operator not in op_types(run)
    onnx.checker.check_model(run.to_onnx(), full_check=True)


@pytest.mark.parametrize(
    ("kind", "gates", "outputs"), [("LSTM", 4, "y, h, c"), ("GRU", 3, "y, h"), ("RNN", 1, "y")]
)
def test_bidirectional(kind, gates, outputs):
    call = f'{kind}<direction = "bidirectional", hidden_size = 2>(x, w, r, b, "", start)'
    model = parse(
        f"(float[t,n,3] x, float[2,n,2] start) => ({outputs}) {{ {outputs} = {call} }}",
        w=normal(2, 2 * gates, 3),
        r=normal(2, 2 * gates, 2),
        b=normal(2, 4 * gates),
    )
    nodes = assert_rewrites("decompose_bidirectional", model).model.ir.graph
    directions = [node.attributes["direction"].value for node in nodes if node.op_type == kind]
    assert directions == ["forward", "reverse"]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("pad", graph('Pad<mode = "edge">(x, pads)')),
        ("pad", graph("Pad(x, pads)", "n,c,4,4")),
        ("matmul", graph("MatMul(x, w)", "n,6")),
    ],
)
def test_near_misses(name, model):
    assert_unchanged(f"decompose_{name}", model)


def test_softplus_does_not_overflow():
    model = graph("Softplus(x)", "3")
    assert_rewrites("decompose_softplus", model, inputs={"x": normal(3) * 1000})


@pytest.mark.parametrize("seed", range(4))
def test_random_einsums(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        sizes = dict(zip("abcde", rng.integers(1, 5, 5).tolist(), strict=True))
        terms = ["".join(rng.permutation(list(sizes))[: rng.integers(5)]) for _ in range(2)]
        letters = sorted(set("".join(terms)))
        wanted = "".join(rng.permutation(letters)[: rng.integers(len(letters) + 1)])
        equation = f"...{terms[0]},...{terms[1]}" + f"->...{wanted}" * (rng.random() < 0.8)
        elided = [(3, 1)[rng.integers(3) :], (2,)[rng.integers(2) :]]
        x, w = (normal(*e, *map(sizes.get, t)) for e, t in zip(elided, terms, strict=True))
        call = f'y = Einsum<equation = "{equation}">(x, w)'
        model = parse(f"(float{list(x.shape) or ''} x) => (y) {{ {call} }}", w=w)
        program = passlab.compile(model, device="cpu")
        np.testing.assert_allclose(program({"x": x})["y"], np.einsum(equation, x, w), 1e-4, 1e-4)
        assert "Einsum" not in " ".join(program.steps.operators), equation


@pytest.mark.parametrize(
    ("equation", "shape"),
    [("kk,kj->j", "6,6"), ("ik,kj->ij", "2,k"), ("ik,kj->ij", "2,1"), ("abk,kj->abj", "a,b,6")],
    ids=["a diagonal", "maybe a broadcast", "a broadcast", "dynamic rows to merge"],
)
def test_einsums_that_stay(equation, shape):
    assert_unchanged("decompose_einsum", graph(f'Einsum<equation = "{equation}">(x, w)', shape))
