import numpy as np
import pytest

import passlab
from benchmarks.planted import FAULTS, planted
from passlab import Manager, VerificationError, const, op, rule, var
from passlab.checks.testing import parse
from passlab.passes.pipelines import SetInterface
from tests.rewrite.examples import both, cancel_negs, chain, merge_relus
from tests.support import op_types


def accusation(passes, model, **options):
    with pytest.raises(VerificationError) as caught:
        Manager("mine", passes).run(model, verify=True, **options)
    return caught.value


@rule(op.Sin(var.x))
def sin_to_cos(x):
    return op.Cos(x)


@pytest.mark.parametrize("name", ["tiny_cnn", "tiny_encoder", "tiny_decoder"])
def test_the_default_pipeline_raises_no_alarm(name):
    assert passlab.optimize(passlab.datasets.load(name), verify=True).verdict.error < 1e-5


@pytest.mark.parametrize(
    "fault", [fault for fault in FAULTS if fault.small_model], ids=lambda fault: fault.rule.name
)
def test_a_planted_rule_is_blamed_and_the_small_model_shows_it(fault, tmp_path):
    error = accusation(planted(fault.rule).passes, passlab.datasets.load(fault.small_model))
    assert error.pass_name == error.rewrite.pass_name == fault.rule.name
    assert error.model.node_count <= 12
    error.model.save(tmp_path / "minimal.onnx")
    again = fault.rule.run(tmp_path / "minimal.onnx")
    assert not passlab.verify(error.model, again, error.inputs)


def test_the_one_wrong_rewrite_among_right_ones_is_found():
    @rule(var.x**const.c)
    def square(x):
        return x * x

    powers = " ".join(f"[p{i}] t{i} = Pow(x, {'three' if i == 5 else 'two'})" for i in range(9))
    total = f"y = Sum({', '.join(f't{i}' for i in range(9))})"
    error = accusation(
        [square], parse(f"(float[n] x) => (y) {{ {powers} {total} }}", two=2.0, three=3.0)
    )
    assert (error.rewrite.number, error.rewrite.node, error.verdict.tensor) == (6, "p5", "t5")
    assert op_types(error.model) == ["Pow"]


def test_a_sound_pass_is_not_blamed_for_the_state_between_its_edits():
    def negate_twice(graph):
        for _ in range(8):
            last = graph.nodes[-1]
            graph.insert_between(last.inputs[0], last, op.Neg(last.inputs[0]))

    error = accusation([negate_twice, sin_to_cos, cancel_negs], chain("Sin", "Exp"))
    assert error.pass_name == "sin_to_cos"


def test_a_direct_edit_and_a_called_pass_are_blamed():
    def tamper(graph):
        graph.nodes[-1].op_type = "Sin"

    error = accusation([cancel_negs, tamper, merge_relus], both())
    assert error.pass_name == "tamper" and op_types(error.model) == ["Exp"]
    assert accusation([lambda g: g.run(sin_to_cos)], chain("Sin")).pass_name == "sin_to_cos"


def test_a_changed_weight_is_blamed():
    def scale_weights(graph):
        for value in graph.ir.graph.initializers.values():
            value.const_value = passlab.graph.weights.tensor_of(value.const_value.numpy() * 2)

    model = parse("(float[2] x) => (y) { a = Exp(x) b = Mul(a, w) y = Sin(b) }", w=[1.0, 2.0])
    error = accusation([scale_weights], model)
    assert error.pass_name == "scale_weights" and op_types(error.model) == ["Mul"]


def test_blame_steps_over_pinned_shapes_and_trimmed_outputs():
    model = chain("Sin", "Neg", "Neg", "Exp")
    error = accusation([SetInterface({"x": (7, 4)}, ["t3"]), cancel_negs, sin_to_cos], model)
    assert error.pass_name == "sin_to_cos" and error.inputs["x"].shape == (7, 4)


def test_a_fault_inside_a_branch_comes_with_its_if():
    model = parse("""(float[n] x, bool c) => (float[n] y) { a = Exp(x) b = If(c) <
        then_branch = t () => (float[n] p) { p = Abs(a) },
        else_branch = e () => (float[n] q) { q = Sin(a) }> y = Neg(b) }""")
    error = accusation([sin_to_cos], model)
    assert sorted(op_types(error.model)) == ["Abs", "If", "Sin"] and not error.inputs["c"]


def test_a_fault_after_a_random_draw_is_blamed():
    error = accusation([cancel_negs, sin_to_cos], chain("Neg", "Neg", "RandomNormalLike", "Sin"))
    assert error.pass_name == "sin_to_cos" and op_types(error.model) == ["Sin"]


def test_a_result_that_does_not_load_is_blamed():
    @rule(op.Exp(var.x))
    def invent_operator(x):
        return op["com.nobody"].Exp(x)

    error = accusation([cancel_negs, invent_operator, merge_relus], both())
    assert error.pass_name == "invent_operator" and "does not run" in str(error)
    assert op_types(error.model) == ["Exp"]


def test_a_pass_that_acts_differently_each_time_is_still_blamed():
    left = [1]

    @rule(op.Sin(var.x))
    def only_once(x):
        return op.Cos(x) if left and left.pop() else None

    model = chain("Neg", "Neg", "Sin", "Exp", "Relu", "Relu")
    assert accusation([cancel_negs, only_once, merge_relus], model).pass_name == "only_once"


def test_a_lossy_pass_may_lose_what_it_declares():
    def lossy(tolerance):
        return rule(op.Gelu(var.x), tolerance=tolerance)(lambda x: op.Gelu(x, approximate="tanh"))

    assert lossy(1e-2).run(chain("Gelu"), verify=True).verdict
    assert lossy(0).run(chain("Gelu"), verify=True, tolerance=1e-2).verdict
    assert accusation([lossy(0)], chain("Gelu"))


def test_the_users_inputs_decide():
    absolute = rule(op.Relu(var.x))(lambda x: op.Abs(x))
    assert absolute.run(chain("Relu"), verify=True, inputs={"x": np.ones((1, 4))}).verdict
    assert accusation([absolute], chain("Relu"), inputs={"x": -np.ones((1, 4))})


@rule(op.Exp(var.x))
def transpose_instead(x):
    return op.Transpose(x)


def test_a_result_that_fails_validation_comes_with_a_small_model_too():
    error = accusation(
        [cancel_negs, transpose_instead], chain("Neg", "Neg", "Exp", "Abs", shape="2,4")
    )
    assert error.pass_name == "transpose_instead" and op_types(error.model) == ["Exp"]
    with pytest.raises(VerificationError, match="invalid model"):
        transpose_instead.run(error.model)


def test_an_earlier_fault_is_blamed_before_a_failed_validation():
    model = chain("Sin", "Exp", shape="2,4")
    assert accusation([sin_to_cos, transpose_instead], model).pass_name == "sin_to_cos"


def test_passes_of_one_name_are_told_apart():
    right, wrong = rule(-var.x)(lambda x: x * -1), rule(op.Sin(var.x))(lambda x: op.Cos(x))
    assert op_types(accusation([right, wrong], chain("Neg", "Sin", "Exp")).model) == ["Sin"]
