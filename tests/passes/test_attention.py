import numpy as np
import pytest

import passlab
from tests.passes.cases import assert_becomes, optimized
from tests.support import assert_runs, inputs_for, normal, op_counts, parse

LOWEST = np.finfo(np.float32).min
NUMBERS = {"zero": 0, "scale": 0.3, "lowest": LOWEST, "minus_inf": -np.inf, "low": -1e9, "soft": -9}
CONSTANTS = {name: np.float32(x) for name, x in NUMBERS.items()}
CONSTANTS |= {"s0": np.array(0), "s1": np.array(1), "s2": np.array(2), "last": np.array([-1])}
CONSTANTS |= {"halves": np.array([2, 2])}
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, t) s = Mul(p, scale) "
POSITIONS = "h = Shape(q) n = Gather(h, s2) key = Range(s0, n, s1) query = Unsqueeze(key, last) "


def attention(masking, guard="u = Identity(w)", keys="b,2,n,4"):
    inputs = f"float[b,2,n,4] q, float[{keys}] k, float[{keys}] v, bool[b,1,1,n] keep"
    body = f"{SCORES} {masking} w = Softmax(m) {guard} y = MatMul(u, v)"
    return parse(f"({inputs}) => (y) {{ {body} }}", 23, **CONSTANTS)


def inputs(batch=2, heads=2):
    """One row of the batch is padded, and the other has no key at all."""
    keep = np.array([[1, 1, 0], [0, 0, 0]], bool).reshape(2, 1, 1, 3)
    k, v = (normal(batch, heads, 3, 4, seed=seed) for seed in (1, 2))
    return {"q": normal(2, 2, 3, 4), "k": k, "v": v, "keep": keep}


def fused(run):
    assert "Softmax" not in op_counts(run)
    (node,) = (node for node in run.model.ir.graph if node.op_type == "Attention")
    return node


@pytest.mark.parametrize(
    "masking",
    [
        "a = Where(keep, zero, lowest) m = Add(s, a)",
        "c = Not(keep) f = Cast<to=1>(c) a = Mul(f, lowest) m = Add(a, s)",
        "m = Where(keep, s, lowest)",
        "m = Where(keep, s, low)",
        "a = Where(keep, zero, soft) m = Add(s, a)",
    ],
)
def test_a_row_without_keys_keeps_its_even_weights(masking):
    assert len(fused(optimized(attention(masking), inputs())).inputs) == 4


def test_pytorchs_guard_for_empty_rows_goes():
    masking = "a = Where(keep, zero, minus_inf) m = Add(s, a)"
    run = optimized(attention(masking, "e = IsNaN(w) u = Where(e, zero, w)"), inputs())
    assert fused(run).outputs[0].name == "y"


@pytest.mark.parametrize(
    ("masking", "is_causal"),
    [
        ("c = LessOrEqual(key, query) m = Where(c, s, lowest)", True),
        ("c = Less(query, key) a = Where(c, minus_inf, zero) m = Add(s, a)", True),
        ("c = Less(key, query) m = Where(c, s, lowest)", False),
        ("c = GreaterOrEqual(key, query) m = Where(c, s, lowest)", False),
        ("c = LessOrEqual(key, query) a = Where(c, zero, soft) m = Add(s, a)", False),
        ("c = LessOrEqual(key, query) d = And(c, keep) m = Where(d, s, lowest)", False),
    ],
)
def test_only_the_lower_triangle_is_causal(masking, is_causal):
    node = fused(optimized(attention(POSITIONS + masking), inputs()))
    assert node.attributes.get_int("is_causal", 0) == is_causal
    assert len(node.inputs) == (3 if is_causal else 4)


def test_one_head_of_keys_serves_all_queries():
    assert_becomes(attention("m = Identity(s)", keys="b,1,n,4"), "Attention", inputs(heads=1))


@pytest.mark.parametrize(
    ("masking", "keys", "batch"),
    [("m = Where(keep, s, soft)", "b,2,n,4", 2), ("m = Identity(s)", "1,2,n,4", 1)],
)
def test_near_misses(masking, keys, batch):
    assert "Attention" not in op_counts(optimized(attention(masking, keys=keys), inputs(batch)))


def test_heads_that_were_folded_into_the_batch():
    body = """h = Shape(q) tail = Shape<start=2>(q) flat = Concat<axis=0>(last, tail)
        n = Shape<start=2, end=3>(q) head = Shape<end=3>(q) wide = Concat<axis=0>(head, n)
        square = Concat<axis=0>(last, n, n) a = Reshape(q, flat) b = Reshape(k, flat)
        c = Reshape(v, flat) t = Transpose<perm=[0,2,1]>(b) p = MatMul(a, t) r = Reshape(p, wide)
        m = Where(keep, r, lowest) f = Reshape(m, square) w = Softmax(f) o = MatMul(w, c)
        y = Reshape(o, h)"""
    operands = ", ".join(f"float[b,2,n,4] {name}" for name in "qkv")
    model = parse(f"({operands}, bool[b,1,1,n] keep) => (y) {{ {body} }}", 23, **CONSTANTS)
    run = optimized(model, inputs())
    assert [value.name for value in fused(run).inputs[:3]] == ["q", "k", "v"]


def test_a_batch_of_single_heads():
    body = "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) m = Add(s, a) w = Softmax(m)"
    text = f"(float[b,n,4] x, float[b,n,n] a) => (y) {{ {body} y = MatMul(w, x) }}"
    assert fused(optimized(parse(text, 23))).attributes.get_int("q_num_heads") == 1


@pytest.mark.parametrize(("second", "count"), [("a", 1), ("z", 0)])
@pytest.mark.parametrize(("x", "angles"), [("b,3,n,4", "n,2"), ("b,n,3,4", "b,n,1,2")])
def test_rotation_needs_one_angle_for_both_halves(x, angles, second, count):
    body = f"e = Concat<axis=-1>(a, {second}) c = Cos(e) s = Sin(e) l, h = Split<axis=3>(x, halves)"
    body += " m = Neg(h) r = Concat<axis=3>(m, l) p = Mul(x, c) q = Mul(s, r) y = Add(p, q)"
    text = f"(float[{x}] x, float[{angles}] a, float[{angles}] z) => (y) {{ {body} }}"
    assert op_counts(optimized(parse(text, 23, **CONSTANTS)))["RotaryEmbedding"] == count


@pytest.mark.parametrize(("name", "rotations"), [("tiny_encoder", 0), ("tiny_decoder", 4)])
def test_layers_at_opset_23_have_no_reshapes(name, rotations):
    model = passlab.datasets.load(name)
    left_padded = inputs_for(model, 2, 7)
    left_padded["attention_mask"][0, :2] = 0
    counts = op_counts(passlab.optimize(model, opset=23, verify=True, inputs=left_padded))
    assert (counts["Attention"], counts["Split"], counts["RotaryEmbedding"]) == (2, 2, rotations)
    assert not counts["Reshape"]


@pytest.mark.parametrize("name", ["tiny_encoder", "tiny_decoder"])
def test_compile_fuses_whole_layers_at_any_opset(name):
    seen = []

    @passlab.graph_pass(uses_editor_only=True)
    def look(graph):
        seen.append([(n.op_type, graph.facts.of_inputs(n)) for n in graph.nodes])

    model = passlab.datasets.load(name)
    stages = passlab.Manager("mine", [passlab.pipelines.compiler_fusion(), look])
    assert_runs(model, inputs_for(model, 2, 7), "cpu", stages=stages)
    heads = [[x.shape[1] for x in facts[:3]] for kind, facts in seen[0] if kind == "Attention"]
    assert heads == [[4, 4, 4] if name == "tiny_encoder" else [4, 2, 2]] * 2
    assert [kind for kind, _ in seen[0]].count("MatMul") == (8 if name == "tiny_encoder" else 9)
