"""Inner programs, and graphs whose shapes depend on their data."""

import numpy as np
import onnx
import pytest

import passlab
from passlab.core.errors import InputError
from passlab.devices import specializing
from tests.support import assert_close, assert_runs, normal, oracle, parse

RECURRENCE = """(float[t,4] xs, float[1,4] start, int64 count) => (float[1,4] last, all) {
    last, all = Loop(count, , start) <body = step (int64 i, bool go, float[1,4] h)
            => (bool more, float[1,4] next, float[1,4] seen) {
        from = Unsqueeze(i, zero)
        to = Add(from, one)
        x = Slice(xs, from, to, zero)
        mixed = MatMul(h, w)
        sum = Add(mixed, x)
        next = Tanh(sum)
        seen = Neg(next)
        more = Identity(go)
    }> }"""
CONSTANTS = {"zero": [0], "one": [1], "w": normal(4, 4)}


@pytest.fixture
def planned(monkeypatch):
    """The number of nodes in each graph that is planned."""
    sizes, make_plan = [], specializing.make_plan

    def counting(segment, *arguments):
        sizes.append(len(segment.model.graph))
        return make_plan(segment, *arguments)

    monkeypatch.setattr(specializing, "make_plan", counting)
    return sizes


@pytest.mark.parametrize("count", [0, 1, 20])
def test_a_loop_plans_its_body_once(count, device, planned):
    inputs = {"xs": normal(20, 4), "start": normal(1, 4), "count": np.array(count)}
    program = assert_runs(parse(RECURRENCE, **CONSTANTS), inputs, device)
    planned.clear()  # The oracle may have made plans too.
    passlab.compile(parse(RECURRENCE, **CONSTANTS), device=device)(inputs)
    assert 0 < len(planned) <= 3
    assert not count or program.steps.operators.str.contains("Tanh").any()


def test_a_loop_ends_on_its_condition_and_its_state_may_grow(device):
    model = parse(
        """(float[n] x, bool go) => (float[m] y) {
        y = Loop(, go, x) <body = grow (int64 i, bool on, float[k] v) => (bool more, float[j] u) {
            u = Concat<axis=0>(v, v)
            total = ReduceL1<keepdims=0>(u)
            more = Less(total, limit)
        }> }""",
        limit=np.float32(20),
    )
    program = passlab.compile(model, device=device)
    assert program({"x": np.ones(3, "f"), "go": np.array(True)})["y"].tolist() == [1] * 24
    assert program({"x": np.ones(3, "f"), "go": np.array(False)})["y"].tolist() == [1] * 3


def test_a_loop_through_many_shapes_keeps_few_plans():
    model = parse(
        """(float[1] x, int64 count) => (float[m] y) {
        y = Loop(count, , x) <body = grow (int64 i, bool on, float[k] v) => (bool go, float[j] u) {
            u = Concat<axis=0>(v, x)
            go = Identity(on)
        }> }"""
    )
    program = passlab.compile(model, device="cpu")
    assert program({"x": normal(1), "count": np.array(30)})["y"].size == 31
    assert len(program.plans) <= 1 + specializing.MAX_PLANS


def test_only_the_branch_that_is_taken_has_to_fit(device):
    model = parse(
        """(float[n] x, bool flag) => (y) {
        y = If(flag) <then_branch = a () => (float[2,2] square) { square = Reshape(x, shape) },
                      else_branch = b () => (float[n] less) { less = Neg(x) }> }""",
        shape=[2, 2],
    )
    program, x = passlab.compile(model, device=device), normal(3)
    np.testing.assert_array_equal(program({"x": x, "flag": np.array(False)})["y"], -x)
    assert program({"x": normal(4), "flag": np.array(True)})["y"].shape == (2, 2)
    with pytest.raises(InputError, match="cannot reshape"):
        program({"x": x, "flag": np.array(True)})


def test_scan_follows_its_axes_and_directions(device):
    model = parse(
        """(float[3] start, float[3,5] x) => (float[3] total, float[3,5] sums) {
        total, sums = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[-1],
            scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],
            body = add (float[3] so_far, float[3] item) => (float[3] next, float[3] seen) {
                next = Add(so_far, item)
                seen = Relu(next)
        }> }"""
    )
    assert_runs(model, {"start": normal(3), "x": normal(3, 5)}, device)


def filters(count):
    """Each filter keeps the positive elements, so that every size depends on the data."""
    steps = (
        f"""less{i} = Sub(x{i}, step)
        keep{i} = Relu(less{i})
        at{i} = NonZero(keep{i})
        flat{i} = Squeeze(at{i}, zero)
        x{i + 1} = Gather(less{i}, flat{i})"""
        for i in range(count)
    )
    text = f"(float[n] x0) => (float[m] x{count}) {{ {' '.join(steps)} }}"
    return parse(text, zero=[0], step=np.float32(1))


def test_planning_is_linear_in_the_number_of_cuts(planned):
    model, x = filters(20), np.arange(40, dtype="f")
    program = assert_runs(model, {"x0": x}, "cpu")
    assert sum(planned) == len(model.graph.node)
    planned.clear()
    program({"x0": np.concatenate([x, -x])})
    assert len(planned) == 2, "later parts meet the sizes that they have met before"


def test_tensors_stay_on_the_device_between_parts(cuda):
    program = assert_runs(filters(2), {"x0": np.arange(9, dtype="f")}, cuda)
    assert "host" not in set(program.steps.implementation)


def test_a_dry_run_plans_past_the_first_cut():
    steps = passlab.compile(filters(1), dry_run=True).steps
    assert (
        "NonZero" in set(steps.operators)
        and len(passlab.compile(filters(1), dry_run=True).plans) == 2
    )


def test_sizes_from_data_and_from_shapes_meet(device):
    model = parse(
        """(float[n,4] x, int64[1] rows) => (y, z) {
        size = Shape<start=1>(x)
        target = Concat<axis=0>(rows, minus)
        folded = Reshape(x, target)
        own = Shape<end=1>(folded)
        wider = Concat<axis=0>(size, own, one)
        filled = ConstantOfShape(wider)
        y = Add(filled, folded)
        z = Identity(w) }""",
        minus=[-1],
        **CONSTANTS,
    )
    program = passlab.compile(model, device=device, optimize="kernels")
    for rows in (2, 3, 2):
        inputs = {"x": normal(6, 4), "rows": np.int64([rows])}
        assert_close(program(inputs), oracle(model, inputs))


def test_results_in_sequences_share_no_memory_with_inputs(device):
    model = parse("(float[4,2] x) => (seq(float[2]) y) { y = SplitToSequence<keepdims=0>(x) }")
    x = normal(4, 2)
    rows = passlab.compile(model, device=device)({"x": x})["y"]
    np.testing.assert_array_equal(rows, x)
    assert not any(np.shares_memory(row, x) for row in rows)


def test_a_position_outside_a_sequence_is_an_error():
    model = parse(
        """(float[2] x, int64 at) => (float[2] y) {
        both = SequenceConstruct(x, x)
        y = SequenceAt(both, at) }"""
    )
    with pytest.raises(InputError, match="out of range in SequenceAt"):
        passlab.compile(model, device="cpu")({"x": normal(2), "at": np.array(2)})


def test_the_backend_interface():
    backend, x = passlab.backend, normal(3)
    model = parse("(float[3] x) => (float[3] y) { y = Neg(x) }")
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    np.testing.assert_array_equal(backend.prepare(model).run([x])["y"], -x)
    np.testing.assert_array_equal(backend.run_model(model, {"x": x})[0], -x)
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    np.testing.assert_array_equal(backend.run_node(node, [x, np.float32(0)])[0], np.minimum(x, 0))
    assert not backend.is_compatible(parse("(float[3] x) => (y) { y = com.example.Odd(x) }"))
    with pytest.raises(InputError, match="takes 1 inputs, but 2"):
        backend.run_model(model, [x, x])
