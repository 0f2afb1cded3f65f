import contextlib
import math

import numpy as np
import pytest

import passlab
from passlab import Fact, PasslabError, verify
from passlab.checks import oracle
from passlab.checks.agreement import relative_error
from passlab.checks.inputs import example_inputs
from passlab.checks.testing import parse
from passlab.core.errors import DeviceError, InputError
from tests.support import normal


@pytest.fixture(params=["onnxruntime", "onnx.reference"])
def runtime(request, monkeypatch):
    if request.param == "onnxruntime":
        pytest.importorskip("onnxruntime")
    else:
        monkeypatch.setattr(oracle, "has_onnxruntime", lambda: False)


def graph(body, inputs="float[n,m] x", outputs="y", **weights):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", **weights)


def test_equal_functions_agree(runtime):
    verdict = verify(graph("y = Add(x, x)"), graph("y = Mul(x, two)", two=2.0))
    assert verdict and verdict.error == 0 and verdict.cases == 4


def test_the_first_tensor_that_diverges_is_reported(runtime):
    def model(middle, aside):
        body = f"u = {aside}(x) k = Shape(u) a = Exp(x) [mid] b = {middle}(a) y = Reshape(b, k)"
        return graph(body, outputs="float[n,m] y")

    verdict = verify(model("Sin", "Abs"), model("Cos", "Neg"))
    assert not verdict
    assert (verdict.output, verdict.tensor, verdict.node) == ("y", "b", "mid")
    assert "Cos node 'mid'" in repr(verdict)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        pytest.param("y = Identity(x)", "y = Reshape(x, first)", id="one size baked in"),
        pytest.param("y = ReduceMean(x, zero)", "y = Identity(x)", id="right for a batch of 1"),
        pytest.param("y = Squeeze(x)", "y = Identity(x)", id="wrong for a batch of 1"),
        pytest.param("y = Identity(x)", "y = Cast<to=11>(x)", id="another type"),
        pytest.param("h = Cast<to=10>(x) y = Cast<to=1>(h)", "y = Identity(x)", id="rounding"),
        pytest.param("y = Sqrt(x)", "a = Abs(x) y = Sqrt(a)", id="NaN"),
    ],
)
def test_differences_that_one_input_would_hide(runtime, a, b):
    a, b = (graph(each, outputs="y", first=[2, 13], zero=[0]) for each in (a, b))
    assert not verify(a, b)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_tolerance_follows_the_scale(scale):
    def scaled(factor):
        return graph("y = Mul(x, c)", c=scale * factor)

    assert verify(scaled(1), scaled(1 + 1e-6)) and not verify(scaled(1), scaled(1.001))
    assert verify(scaled(1), scaled(1.001), tolerance=0.01)
    with pytest.raises(PasslabError, match="0 or more"):
        verify(scaled(1), scaled(2), tolerance=math.nan)


def test_the_tolerance_follows_the_type():
    a, b, c = (graph("y = Mul(x, c)", "float16[n] x", c=np.float16(k)) for k in (1, 1.002, 1.1))
    assert verify(a, b) and not verify(a, c)


def test_masked_scores_do_not_drown_the_others():
    want = np.array([0.5, 1.0, -3e38], np.float32)
    assert relative_error(want * np.float32([1, 1.1, 1]), want) > 0.05
    assert relative_error(np.array([1, 2]), np.array([1, 3])) == math.inf


def test_made_up_inputs_are_valid_padded_and_seeded():
    model = passlab.datasets.load("tiny_encoder")
    inputs, again = (example_inputs(model, (3, 9, 32)) for _ in range(2))
    assert inputs["input_ids"].shape == (3, 9) and 100 < inputs["input_ids"].max() < 256
    assert inputs["attention_mask"][:, 0].all() and not inputs["attention_mask"][:, -1].any()
    np.testing.assert_equal(inputs, again)


def test_a_mask_covers_the_cache_too():
    inputs = "int64[b,new] input_ids, int64[b,all] attention_mask, float[b,2,old,4] past_key"
    made = example_inputs(graph("y = Identity(past_key)", inputs), (1, 5, 7))
    assert made["attention_mask"].shape == (1, 12)


def branching(condition, inputs, then, otherwise):
    branches = f"""then_branch = t () => (float[n] p) {{ p = {then}(x) }},
        else_branch = e () => (float[n] q) {{ q = {otherwise}(x) }}"""
    return graph(f"{condition} y = If(c) <{branches}>", inputs, "float[n] y", big=50.0, far=1e9)


@pytest.mark.parametrize(
    ("condition", "inputs"),
    [
        ("", "float[n] x, bool c"),
        ("s = ReduceSum<keepdims=0>(x) c = Greater(s, big)", "float[n] x"),
    ],
)
def test_both_branches_are_tried(runtime, condition, inputs):
    model = branching(condition, inputs, "Sin", "Cos")
    assert not verify(model, model).notes
    assert not verify(model, branching(condition, inputs, "Abs", "Cos"))
    assert not verify(model, branching(condition, inputs, "Sin", "Abs"))


def test_a_branch_that_no_input_takes_is_pointed_out():
    model = branching(
        "s = ReduceSum<keepdims=0>(x) c = Greater(s, far)", "float[n] x", "Sin", "Cos"
    )
    assert "No input took the then branch" in repr(verify(model, model))


def test_random_numbers_are_drawn_alike(runtime):
    two = graph("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)")
    swapped = graph(
        "d = RandomUniformLike(x) b = RandomNormalLike(x) a = RandomNormalLike(x) y = Sub(a, b)"
    )
    renamed = graph("p = RandomNormalLike(x) q = RandomNormalLike(x) y = Sub(p, q)")
    assert verify(two, swapped) and verify(two, renamed)
    assert not verify(two, graph("a = RandomNormalLike(x) y = Sub(a, a)"))
    dropout = graph("y = Dropout(x, half, on)", half=0.5, on=True)
    assert verify(dropout, dropout) and not verify(dropout, graph("y = Identity(x)"))


def test_an_initializer_that_can_be_overridden_is(runtime):
    inputs = "float[4] x, float w"
    assert not verify(
        graph("y = Mul(x, w)", inputs, w=1.0), graph("y = Identity(x)", inputs, w=1.0)
    )


def test_rounding_before_a_quantizer_is_no_fault_but_a_wrong_factor_is():
    def model(scaling, **weights):
        body = f"{scaling} q = QuantizeLinear(s, step) y = DequantizeLinear(q, step)"
        return graph(body, "float[n] x", step=1.0, **weights)

    a, inputs = model("s = Div(x, c)", c=82.0), {"x": 41 * np.arange(1, 100, 2)}
    verdict = verify(a, model("s = Mul(x, c)", c=1 / 82), inputs)
    assert verdict and verdict.error > 1e-3 and "Quantizers" in repr(verdict)
    assert not verify(a, model("s = Mul(x, c)", c=1 / 81), inputs)


def test_a_model_that_turns_rounding_into_noise_is_compared_tensor_by_tensor():
    def model(scaling, c, last="Relu"):
        body = f"s = {scaling}(x, c) phase = Abs(s) wave = Sin(phase) y = {last}(wave)"
        return graph(body, "float[n] x", c=c)

    a, inputs = model("Div", 3e-7), {"x": normal(200)}
    verdict = verify(a, model("Mul", 1 / 3e-7), inputs)
    assert verdict and verdict.error > 0.05 and "each tensor" in repr(verdict)
    assert not verify(a, model("Mul", 1 / 3e-7, "Abs"), inputs)
    variants = {"a": a, "b": model("Mul", 1 / 3e-7), "wrong": model("Mul", 1 / 3e-7, "Abs")}
    table = passlab.compare(variants, inputs=inputs, device="cpu", seconds=0).frame
    assert list(table.agrees) == [True, True, False]


def test_cancellation_in_a_model_of_token_ids_is_no_fault():
    def model(first, second, offset=3000.0):
        body = f"e = Gather(table, x) t = Add(e, {first}) u = Add(t, {second}) y = Sub(u, offset)"
        return graph(body, "int64[9,9] x", table=normal(50), a=3000.3, b=0.4567, offset=offset)

    verdict = verify(model("a", "b"), model("b", "a"), tolerance=1e-5)
    assert verdict and verdict.error > 1e-5
    assert not verify(model("a", "b"), model("b", "a", 3000.03), tolerance=1e-5)


def test_a_sampling_rate_and_a_recurrent_state_are_made_up_sensibly():
    inputs = "float[b,t] x, float[2,b,4] state, int64 rate"
    model = graph("y = Equal(rate, usual)", inputs, usual=16000)
    made = [example_inputs(model, (1, 99, 32), seed) for seed in range(2)]
    assert [each["rate"] == 16000 for each in made] == [True, False]
    assert made[0]["x"].shape == (1, 99) and made[0]["state"].shape == (2, 1, 4)


def test_the_users_inputs_are_used_and_checked():
    a, b = graph("y = Relu(x)"), graph("y = Abs(x)")
    assert verify(a, b, {"x": [[1, 2]]}) and not verify(a, b, [{"x": [[1]]}, {"x": [[-1]]}])
    for inputs, message in [
        ({"xx": 1}, "Did you mean 'x'"),
        ({}, "'x' is missing"),
        ({"x": [1]}, r"has shape \[1\]"),
        (normal(2, 2), "dict of arrays"),
    ]:
        with pytest.raises(PasslabError, match=message):
            verify(a, b, inputs)


def test_a_model_that_takes_no_made_up_input_asks_for_some():
    model = graph("y = Reshape(x, shape)", shape=[17, 19])
    with pytest.raises(PasslabError, match="Pass `inputs`"):
        verify(model, model)


@pytest.mark.parametrize(
    "scores",
    ["t = Transpose<perm=[0,1,3,2]>(q) y = MatMul(q, t)", "y = Attention(q, q, q)"],
)
@pytest.mark.parametrize("lengths", [[13], []], ids=["takes one length", "takes none"])
def test_no_made_up_input_is_so_long_that_attention_fills_the_memory(scores, lengths, monkeypatch):
    tried = []

    def run(self, inputs):
        tried.append(inputs["x"].shape[1])
        if tried[-1] not in lengths:
            raise DeviceError("Non-zero status code")
        return {"y": normal(1)}

    monkeypatch.setattr(oracle.Oracle, "__call__", run)
    body = f"h = Reshape(x, heads) q = Transpose<perm=[0,2,1,3]>(h) {scores}"
    model = parse(f"(float[b,n,256] x) => (y) {{ {body} }}", opset=23, heads=[0, 0, 32, 8])
    with contextlib.suppress(InputError):
        verify(model, model)
    assert max(tried) == (32 if lengths else 4096)


def test_larger_inputs_are_tried_on_attention_over_keys_of_unknown_rank():
    body = "k = Reshape(q, shape) y = Attention(q, k, k)"
    model = parse(f"(float[b,2,n,8] q, int64[r] shape) => (y) {{ {body} }}", opset=23)
    with pytest.raises(PasslabError, match="Pass `inputs`"):
        verify(model, model)


def test_lost_outputs_and_stray_operators_are_faults():
    model = graph("a = Relu(x) y = Neg(a)", outputs="y, a")
    assert "lacks the output 'a'" in verify(model, graph("a = Relu(x) y = Neg(a)")).reason
    text = "(float[2,4] x) => (float[2,4] y) {{ y = {} }}"
    stray = parse(text.format("LayerNormalization(x, s)"), 11, s=normal(4))
    assert "opset 11 lacks" in verify(parse(text.format("Relu(x)"), 11), stray).reason


def test_sequences_are_made_up_and_compared():
    def model(operator):
        body = f"a = SequenceAt(s, zero) b = {operator}(a) y = SequenceInsert(s, b)"
        return graph(body, "seq(float[3]) s", "seq(float[3]) y", zero=0)

    assert verify(model("Neg"), model("Neg")) and not verify(model("Neg"), model("Abs"))


def test_a_registered_operator_runs_as_it_was_described():
    class Thrice(passlab.Operator):
        domain, inputs = "com.checks", ("x",)

        def infer(self, x):
            return Fact(x.dtype, x.shape)

        def array(self, xp, x):
            return x * 3

    custom = graph("y = com.checks.Thrice(x)")
    assert verify(graph("y = Mul(x, c)", c=3.0), custom)
    assert not verify(graph("y = Mul(x, c)", c=2.0), custom)


def test_a_run_may_pin_shapes_and_trim_outputs():
    model = graph("a = Relu(x) b = Identity(a) y = Add(b, z)", "float[n,4] x, float[n,4] z")
    run = passlab.optimize(model, shapes={"x": (5, 4)}, outputs=["b"], verify=True)
    assert run.verdict and verify(model, run)
    assert verify(model, run, {"x": normal(5, 4), "z": normal(5, 4)})


def test_a_name_whose_contents_a_sound_pass_has_changed_is_not_accused():
    a = graph("p = Exp(x) q = Neg(p) r = Mul(q, c) s = Sin(r) y = Abs(s)", c=3.0)
    b = graph("e = Exp(x) p = Mul(e, c) q = Neg(p) s = Cos(q) y = Abs(s)", c=3.0)
    assert verify(a, b).tensor == "s"
