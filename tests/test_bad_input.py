"""The commands on files that are broken, or small and asking for boundless work.

They run under a cap on memory and processor time, so a missing guard fails and harms nothing.
"""

import json
import re

import onnx
import pytest
from onnx import helper

from tests.graph.test_loading import BAD_FILES
from tests.processes import linux_only, output_of, start

pytestmark = linux_only

HUGE = 10**12
COMMANDS = ["optimize {} -o out.onnx", "inspect {} -o out.svg", "verify {0} {0}"]
COMMANDS += ["compare {} --device cpu --seconds 0"]
UNDER_CAPS = """
    import contextlib, io, json, resource, sys, traceback
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    from passlab.cli import main
    outcomes = {}
    for command in sys.argv[1:]:
        with contextlib.redirect_stdout(io.StringIO()):
            with contextlib.redirect_stderr(io.StringIO()) as message:
                try:
                    main(command.split())
                except Exception:
                    traceback.print_exc()
        outcomes[command] = message.getvalue()
    print(json.dumps(outcomes))
"""


def text(graph, opset=18):
    return f'<ir_version: 10, opset_import: ["": {opset}, "f": 1]> g {graph}'


def binary(graph, *tensors, opset=18):
    model = onnx.parser.parse_model(text(graph, opset))
    model.graph.initializer.extend(tensors)
    return model.SerializeToString()


def calling(last, bodies):
    header = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    functions = (f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return binary(f"(float[1] x) => (y) {{ y = f.F{last}(x) }} {' '.join(functions)}")


def nested(depth):
    body = "r0 = Neg(x)"
    for i in range(depth):
        branches = f"then_branch = t () => (float[1] r{i}) {{ {body} }}, else_branch = "
        branches += f"e () => (float[1] e{i}) {{ e{i} = Abs(x) }}"
        body = f"r{i + 1} = If<{branches}>(c)"
    return text(f"(float[1] x, bool c) => (float[1] r{depth}) {{ {body} }}").encode()


def repeated(operator):
    return " ".join(f"c{i + 1} = {operator}(c{i}, c{i})" for i in range(60))


def sparse_constant():
    values, places = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("i", 7, [1], [0])
    sparse = helper.make_sparse_tensor(values, places, [HUGE])
    model = onnx.parser.parse_model(text("() => (y) { y = Neg(w) }"))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    return model.SerializeToString()


def external(location):
    entry = onnx.StringStringEntryProto(key="location", value=location)
    tensor = onnx.TensorProto(name="w", data_type=1, dims=[HUGE], external_data=[entry])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    return binary("() => (y) { y = Neg(w) }", tensor)


STRINGS = onnx.TensorProto(name="w", data_type=8, dims=[HUGE], string_data=[b"a"])
DOUBLING = ["y = Sin(x)", *(f"t = f.F{i}(x) y = f.F{i}(t)" for i in range(40))]
# No command takes these, and each says why.
REFUSED = {f"{name.replace(' ', '_')}.onnx": case for name, case in BAD_FILES.items()} | {
    "missing_data.onnx": (external("absent.bin"), "'absent.bin' is missing"),
    "short_data.onnx": (external("short.bin"), "needs 4,000,000,000,000 bytes but has 5"),
    "data_outside.onnx": (external("../short.bin"), "outside the model's folder"),
    "strings.onnx": (binary("() => (y) { y = Size(w) }", STRINGS), "'w' do not fit"),
    "sparse.onnx": (sparse_constant(), "would take 4,000,000,000,000 bytes"),
    "too_deep.onnxtxt": (nested(31), "nest more than 30 deep"),
    "far_too_deep.onnxtxt": (nested(2000), "recursion depth"),
    "recursive.onnx": (calling(0, ["y = f.F0(x)"]), "'F0' calls itself"),
    "doubling_calls.onnx": (calling(40, DOUBLING), "more than 1,000,000 nodes"),
    "dangling_in_function.onnx": (calling(0, ["y = Add(x, ghost)"]), "'ghost', which nothing"),
    "operand_missing.onnx": (binary("(float[1] x) => (y) { y = Add(x) }"), "needs 2 inputs"),
    "branch_missing.onnx": (binary("(bool c) => (y) { y = If(c) }"), "lacks the attribute"),
    "future.onnx": (binary("(float[1] x) => (y) { y = Neg(x) }", opset=99), "Upgrade onnx"),
}
ONE = "(float[1] x) => (y)"
# These are optimized and drawn. What would run them refuses, with this cause.
BOUNDLESS = {
    "filled.onnx": (f"{ONE} <int64[1] s = {{{HUGE}}}> {{ c = ConstantOfShape(s) y = Add(x, c) }}"),
    "tiled.onnx": (
        f"{ONE} <float[1] a = {{1}}, int64[1] n = {{{HUGE}}}> {{ t = Tile(a, n) y = Add(x, t) }}"
    ),
    "doubled.onnx": f"(float[1] c0) => (y) {{ {repeated('Concat<axis=0>')} y = Neg(c60) }}",
    "input.onnx": f"(float[{HUGE}] x) => (y) {{ y = Relu(x) }}",
    "sequence.onnx": (
        f"(float[{HUGE}] x) => (y) <int64 i = {{0}}> "
        "{ s = SplitToSequence(x) y = SequenceAt(s, i) }"
    ),
}
# Nothing may choke on these, though a runtime may turn them down.
AWKWARD = {
    "deepest.onnxtxt": nested(30),
    "squared_sizes.onnx": binary(
        "(float[a,3,b] x) => (y) <int64 one = {1}> { s = Shape(x) c0 = Add(s, one) "
        f"{repeated('Mul')} y = Neg(c60) }}"
    ),
    "padded.onnx": binary(
        f"{ONE} <float[1,1,1] a = {{1}}> "
        f"{{ c = Conv<pads=[0,{HUGE}], strides=[{HUGE}]>(a, a) y = Add(x, c) }}"
    ),
}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    """For each file, what each command printed as an error."""
    folder = tmp_path_factory.mktemp("bad")
    files = {name: contents for name, (contents, _) in REFUSED.items()} | AWKWARD
    files |= {name: binary(graph) for name, graph in BOUNDLESS.items()}
    for name, contents in {**files, "short.bin": b"short"}.items():
        (folder / name).write_bytes(contents)
    commands = [command.format(name) for name in files for command in COMMANDS]
    printed = json.loads(output_of(start(UNDER_CAPS, folder, *commands)))
    return {name: [printed[command.format(name)] for command in COMMANDS] for name in files}


def test_broken_files_are_refused_with_their_cause(messages):
    for name, (_, cause) in REFUSED.items():
        for message in messages[name]:
            assert re.fullmatch(rf"passlab: Cannot load {name}: .*{cause}.*\n", message)


def test_boundless_tensors_are_never_made(messages):
    for name in BOUNDLESS:
        optimize, inspect, *running = messages[name]
        assert optimize == inspect == "", name
        for message in running:
            assert re.fullmatch(r"passlab: .*(machine's memory|MB free|stop at 1 GiB).*\n", message)


def test_awkward_files_are_optimized_and_drawn(messages):
    for name in AWKWARD:
        optimize, inspect, *running = messages[name]
        assert optimize == inspect == "", name
        assert "Traceback" not in "".join(running), name
    assert not any(messages["deepest.onnxtxt"])
