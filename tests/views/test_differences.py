from collections import Counter

import numpy as np
import pytest

import passlab
from tests.support import normal, op_counts, parse
from tests.views.samples import cancel_negations, chain, layers, merge_relus

BUNDLED = ["tiny_cnn", "tiny_encoder", "tiny_decoder"]


def renamed(model):
    """The same graph as another tool might write it: only the interface keeps its names."""
    proto, names = model.to_onnx(), {}
    graph = proto.graph
    kept = {"", *(value.name for value in (*graph.input, *graph.output))}

    def new(name):
        return name if name in kept else names.setdefault(name, f"v{len(names)}")

    for tensor in graph.initializer:
        tensor.name = new(tensor.name)
    for node in graph.node:
        node.name = ""
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
    del graph.value_info[:]
    return proto


def summaries(before, after):
    return Counter(passlab.diff(before, after).frame.summary)


def model(body, **weights):
    return parse(f"(float[4] x, float[4] z) => (float[4] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("name", BUNDLED)
def test_names_are_no_difference(name):
    source = passlab.datasets.load(name)
    for twin in (source, renamed(source)):
        diff = passlab.diff(source, twin)
        assert not diff and "no difference" in repr(diff)


@pytest.mark.parametrize("name", BUNDLED)
@pytest.mark.parametrize("rewritten", [lambda model: model, renamed])
def test_the_changes_account_for_every_operator(name, rewritten):
    run = passlab.optimize(passlab.datasets.load(name))
    counts = op_counts(run.source)
    for change in passlab.diff(run.source, rewritten(run.model)).log:
        counts.subtract(node.op_type for node in change.removed)
        counts.update(node.op_type for node in change.added)
    expected = op_counts(run.model)
    del counts["Constant"], expected["Constant"]
    assert counts == expected


@pytest.mark.parametrize("rewritten", [lambda model: model, renamed])
def test_changes_are_grouped_by_kind(rewritten):
    after = rewritten(cancel_negations.run(layers(5)).model)
    assert summaries(layers(5), after) == {"removed 2 Neg": 5}
    assert "removed 2 Neg, 5 times" in repr(passlab.diff(layers(5), after))


def test_a_replacement_is_one_change():
    before = chain(("a", "MatMul"), ("b", "Erf"), ("c", "Abs"), ("d", "Neg"))
    after = chain(("a", "MatMul"), ("e", "Tanh"), ("d", "Neg"))
    assert summaries(before, after) == {"Erf, Abs became Tanh": 1}


def test_a_run_stands_for_its_result():
    assert len(passlab.diff(layers(3), merge_relus.run(layers(3))).frame) == 3


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("y = Sub(x, z)", "y = Sub(z, x)", {"Sub became Sub": 1}),
        ("y = Elu<alpha = 0.5>(x)", "y = Elu<alpha = 2.0>(x)", {"Elu became Elu": 1}),
        ("y = Elu<alpha = 1.0>(x)", "y = Elu(x)", {}),
        ("y = Relu(x)", "t = Relu(x)  y = Neg(t)", {"added Neg": 1}),
        ("c = Constant<value = float {2}>()  y = Mul(x, c)", "y = Mul(x, two)", {}),
    ],
)
def test_small_edits(before, after, expected):
    two = np.float32(2)
    assert summaries(model(before, two=two), model(after, two=two)) == expected


def test_one_changed_element_of_a_large_weight_is_a_difference():
    text = "(float[1, 300] x) => (float[1, 300] y) { y = MatMul(x, w) }"
    weight = normal(300, 300)
    changed = weight.copy()
    changed[170, 3] += 1e-3
    assert summaries(parse(text, w=weight), parse(text, w=changed)) == {"MatMul became MatMul": 1}


def test_swapped_outputs_are_a_difference():
    text = "(float[4] x) => (float[4] a, float[4] b) {{ {} = Relu(x)  {} = Tanh(x) }}"
    assert passlab.diff(parse(text.format("a", "b")), parse(text.format("b", "a")))


def test_the_interface_and_the_opset_are_compared():
    before = parse("(float[n] x) => (float[n] y) { y = Relu(x) }", opset=17)
    after = parse("(float[4] x) => (float[n] y) { y = Relu(x) }", opset=18)
    notes = ["opset 17 became 18", "input x: float32[n] became float32[4]"]
    assert passlab.diff(before, after).notes == notes
