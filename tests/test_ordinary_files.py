"""Files as exporters old and new write them, taken through every feature."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import passlab
from passlab.checks.agreement import worst_error
from passlab.checks.inputs import example_inputs
from passlab.checks.oracle import Oracle, runtimes_for
from passlab.ops.schema import LATEST_OPSET
from tests.support import normal, op_types, parse

CNN = """(float[N,2,4,4] x) => (float[N,3] y) {
    c = Conv(x, w) n = BatchNormalization(c, g, b, b, g) i = Identity(n) r = Relu(i)
    p = GlobalAveragePool(r) f = Flatten(p) y = Softmax(f) }"""
WEIGHTS = {"w": normal(3, 2, 3, 3), "g": 1 + normal(3) ** 2, "b": normal(3, seed=1)}


def cnn(opset=17, ir_version=10):
    model = parse(CNN, opset, **WEIGHTS)
    model.ir_version = ir_version
    if ir_version < 4:  # Weights had to be listed among the inputs.
        listed = (helper.make_tensor_value_info(n, 1, x.shape) for n, x in WEIGHTS.items())
        model.graph.input.extend(listed)
    return model


def edited(change):
    model = cnn()
    change(model.graph)
    return model


def reverse(graph):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in reversed(graph.node)]
    graph.ClearField("node")
    graph.node.extend(nodes)


def name_alike(graph):
    for node in graph.node:
        node.name = "node"


def name_oddly(graph):
    for node in graph.node:
        node.name = f'层/<b>"é\\{node.op_type}*/\n'
        for names in (node.input, node.output):
            names[:] = [f"张量 {name}:0" for name in names]
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = f"张量 {item.name}:0"


def sparse_weight():
    values, places = numpy_helper.from_array(np.float32([5, 7]), "w"), np.int64([1, 4])
    return helper.make_sparse_tensor(values, numpy_helper.from_array(places), [2, 3])


def sparse(place):
    branch = "g () => (float[2,3] r) { r = Add(i, w) }"
    model = parse(f"""(float[2,3] x, bool c) => (float[2,3] y) {{
        i = Identity(x) y = If<then_branch={branch}, else_branch={branch}>(c) }}""")
    if place == "constant":
        constant = helper.make_node("Constant", [], ["w"], sparse_value=sparse_weight())
        model.graph.node.insert(0, constant)
    branches = [attribute.g for attribute in model.graph.node[-1].attribute]
    for graph in {"main": [model.graph], "branches": branches}.get(place, ()):
        graph.sparse_initializer.append(sparse_weight())
    return model


def dequantized(dtype):
    text = """(float[N,64] x) => (float[N,64] y) {
        d = DequantizeLinear(q, s) i = Identity(x) y = MatMul(i, d) }"""
    return parse(text, 21, q=(np.arange(4096) % 7).astype(dtype).reshape(64, 64), s=np.float32(0.5))


def with_function():
    header = '<domain: "com.example", opset_import: ["": 17]>'
    return parse(f"""(float[N,3] x) => (float[N,3] y) {{ y = com.example.Unsorted(x) }}
        {header} Unsorted (a) => (b) {{ b = Neg(i) i = Identity(t) t = Relu(a) }}""")


MODELS = {
    "IR 3, opset 7": lambda: cnn(7, 3),
    "IR 4, opset 9": lambda: cnn(9, 4),
    "the newest opset": lambda: cnn(LATEST_OPSET, onnx.IR_VERSION),
    "unsorted nodes": lambda: edited(reverse),
    "an unsorted function": with_function,
    "repeated names": lambda: edited(name_alike),
    "odd names": lambda: edited(name_oddly),
    "strings": lambda: parse(
        "(string[N] x) => (string[N] y) { i = Identity(x) y = StringConcat(i, w) }",
        20,
        w=np.array(["é"], object),
    ),
    "sequences": lambda: parse("""(seq(float[2]) s, float[2] x) => (seq(float[2]) t, float[?] y) {
        i = Identity(x) t = SequenceInsert(s, i) y = ConcatFromSequence<axis=0>(t) }"""),
    **{f"sparse in {p}": lambda p=p: sparse(p) for p in ("main", "constant", "branches")},
    "bf16": lambda: parse(
        """(float[N,32] x) => (float[N,32] y) { i = Identity(x) h = Cast<to=16>(i)
        m = MatMul(h, w) y = Cast<to=1>(m) }""",
        w=normal(32, 32, dtype=ml_dtypes.bfloat16),
    ),
    "fp8": lambda: dequantized(ml_dtypes.float8_e4m3fn),
    "4-bit": lambda: dequantized(ml_dtypes.int4),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_feature_takes_it(name, tmp_path):
    folder = tmp_path / "模型 é"
    folder.mkdir()
    onnx.save(MODELS[name](), source := folder / "源.onnx")
    run = passlab.optimize(source, verify=True)
    assert "Identity" not in op_types(run)
    run.save(result := folder / "结果.onnx", external_data=True)
    onnx.checker.check_model(result)
    assert passlab.verify(source, result)
    run.save_rewrites(folder / "saved.json")
    assert passlab.graph_hash(passlab.replay(source, folder / "saved.json")) == passlab.graph_hash(
        result
    )
    assert passlab.diff(source, result) and len(passlab.cost(source)) == run.source.node_count
    assert passlab.view(run).to_html() and passlab.view(source).to_svg()
    assert len(passlab.compile(source, dry_run=True).steps)
    assert passlab.report(source, folder / "report", device="cpu", seconds=0).frame.agrees.all()


@pytest.mark.parametrize("name", MODELS)
def test_it_runs(name, device):
    model = passlab.load(MODELS[name]())
    inputs = example_inputs(model, (2, 3, 4))
    runtime = passlab.verify(model, model).oracle
    assert runtime in runtimes_for(model)
    got = passlab.compile(model, device=device)(inputs)
    assert worst_error(got, Oracle(model, runtime)(inputs)) < (0.02 if name == "bf16" else 1e-5)


def test_opset_6_lines_operands_up_from_an_axis(device):
    text = """(float[2,3,3] x) => (float[2,3,3] y) { k = Mul<broadcast=1, axis=0>(table, w)
        a = Add<broadcast=1, axis=1>(x, k) m = Mul<broadcast=1, axis=1>(a, w) y = PRelu(m, w) }"""
    table, w, x = normal(3, 3), normal(3), normal(2, 3, 3)
    model, column = parse(text, 6, table=table, w=w), w[:, None]
    product = (x + table * column) * column
    want = np.where(product < 0, product * column, product)
    for each in (model, *(passlab.optimize(model, opset=n, verify=True) for n in (None, 17))):
        got = passlab.compile(each, device=device)({"x": x})["y"]
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_stored_string_equals_a_given_one():
    model = parse("(string[N] x) => (bool[N] y) { y = Equal(x, w) }", 19, w=np.array("é", object))
    assert list(passlab.compile(model, device="cpu")({"x": ["e", "é"]})["y"]) == [False, True]


def test_a_classifier_keeps_its_maps(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[N,2] x) => (seq(map(int64, float)) y) { i = Identity(x) p = Softmax(i)
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(p) }""")
    run = passlab.optimize(model, verify=True)
    run.save(tmp_path / "m.onnx")
    assert op_types(run) == ["Softmax", "ZipMap"] and repr(run.model.outputs["y"]) == "sequence"
    assert onnx.load(tmp_path / "m.onnx").graph.output == model.graph.output


def test_a_node_without_outputs_is_dead_code():
    model = parse("(float[2] x) => (float[2] y) { y = com.example.Odd(x) }")
    model.graph.node.append(helper.make_node("Print", ["x"], [], domain="com.example"))
    assert not passlab.load(model).to_onnx().graph.node[1].output
    assert op_types(passlab.optimize(model)) == ["Odd"]


def test_a_list_of_tensors_in_an_attribute_survives(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = com.example.Odd(x) }")
    tables = [numpy_helper.from_array(normal(600, seed=seed)) for seed in range(2)]
    model.graph.node[0].attribute.append(helper.make_attribute("tables", tables))
    passlab.optimize(model.SerializeToString()).save(tmp_path / "m.onnx")
    assert list(onnx.load(tmp_path / "m.onnx").graph.node[0].attribute[0].tensors) == tables


def test_made_up_inputs_that_cannot_fit_are_called_so():
    model = parse("(float[N,T] x) => (float[N,7] y) { y = Reshape(x, s) }", s=[0, 7])
    with pytest.raises(passlab.PasslabError, match=r"made up: x \[1, 64\]. Give `shapes`"):
        passlab.compare({"a": model}, device="cpu", seconds=0)


def test_a_model_of_sound_gets_inputs_that_are_long_enough():
    text = "(float[N,1,T] x) => (float[N,1,?] y) { y = Conv<strides=[160]>(x, w) }"
    model = parse(text, w=normal(1, 1, 400))
    assert len(passlab.compile(model, dry_run=True).steps)
    assert passlab.compare({"a": model}, device="cpu", seconds=0).shapes["x"][2] >= 400
