import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import passlab
from passlab import op, var
from passlab.checks.testing import assert_same_graph, assert_same_numbers, parse
from passlab.graph.shapes import Facts
from passlab.passes.saved_facts import SavedFacts, describe_facts
from tests.passes.random_graphs import random_model
from tests.support import normal, op_types

MODELS = ["tiny_cnn", "tiny_encoder", "tiny_decoder"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rewrites.json"


def retrained(model):
    proto, random = model.to_onnx(), np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > 4:
            changed = array * random.uniform(0.9, 1.1, array.shape) + random.uniform(0, 0.01)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed.astype(np.float32), tensor.name))
    return passlab.load(proto)


@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, opset, path):
    model = passlab.datasets.load(name)
    run = passlab.optimize(model, opset=opset)
    run.save_rewrites(path)
    again = passlab.replay(model, path)
    assert again.skipped.empty
    assert_same_graph(again, run)
    assert again.stats.rewrites.sum() == len(again.log)
    other = retrained(model)
    replayed = passlab.replay(other, path)
    assert_same_numbers(other, replayed)
    assert replayed.model.node_count <= 1.1 * passlab.optimize(other, opset=opset).model.node_count


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed, path):
    model, _ = random_model(seed)
    run = passlab.optimize(model)
    run.save_rewrites(path)
    again = passlab.replay(model, path)
    assert again.skipped.values.tolist() == []
    assert_same_graph(again, run)


SCALED = "(float[n,4] x) => (y) { a = Mul(x, w)  b = Identity(a)  y = Relu(b) }"


def test_a_condition_that_no_longer_holds_is_reported(path):
    passlab.optimize(parse(SCALED, w=np.ones(4, np.float32))).save_rewrites(path)
    run = passlab.replay(parse(SCALED, w=normal(4)), path, verify=True)
    assert op_types(run) == ["Mul", "Relu"]
    assert run.skipped.pass_name.tolist() == ["remove_neutral_operand"]
    assert repr(run).endswith("1 skipped")


def test_a_node_that_is_gone_is_reported(path):
    passlab.optimize(parse(SCALED, w=normal(4))).save_rewrites(path)
    run = passlab.replay(parse("(float[3] x) => (y) { y = Tanh(x) }"), path)
    assert (op_types(run), run.skipped.reason.tolist()) == (
        ["Tanh"],
        ["its node is not in the graph"],
    )


def test_nothing_is_searched_for(path):
    manager = passlab.pipelines.default()
    manager.config.disable("remove_neutral_operand")
    model = parse(SCALED, w=np.ones(4, np.float32))
    manager.run(model).save_rewrites(path)
    assert op_types(passlab.replay(model, path)) == ["Mul", "Relu"]


def test_options_are_saved(path):
    model = parse(SCALED, w=normal(4))
    run = passlab.optimize(model, shapes={"x": (np.int64(2), 4)}, outputs=["b"], opset=13)
    run.save_rewrites(path)
    assert_same_graph(passlab.replay(model, path), run)


def test_passes_of_your_own_must_be_given(path):
    @passlab.rule(op.Relu(var.x))
    def spell_out_relu(x):
        return op.Max(x, 0)

    model = parse(SCALED, w=normal(4))
    spell_out_relu.run(model).save_rewrites(path)
    with pytest.raises(passlab.PasslabError, match="need the pass 'spell_out_relu'"):
        passlab.replay(model, path)
    assert "Max" in op_types(passlab.replay(model, path, passes=[spell_out_relu]))


@pytest.mark.parametrize("name", MODELS)
def test_shapes_come_from_the_file(name):
    model = passlab.datasets.load(name)
    saved, other = json.loads(json.dumps(describe_facts(model.ir))), retrained(model).ir
    facts, inferred = SavedFacts(other, saved), Facts(other)
    assert facts.restored == model.node_count
    assert all(repr(facts[value]) == repr(fact) for value, fact in inferred.items())


@pytest.mark.parametrize(("shape", "target"), [("6,4", [4, 6]), ("4,4", [-1, 4])])
def test_saved_shapes_are_not_trusted_for_another_graph(shape, target, path):
    text = "(float[{}] x) => (y) {{ a = Reshape(x, s)  b = Shape(a)  y = ConstantOfShape(b) }}"
    passlab.optimize(parse(text.format("6,4"), s=[-1, 4])).save_rewrites(path)
    other = parse(text.format(shape), s=target)
    assert_same_numbers(other, passlab.replay(other, path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "not a sound file"),
        ({"rewrites": [[9, 0, "", [], []]]}, "not a sound file"),
        ({"facts": None}, "not a sound file"),
        ({"passes": [{"name": "x", "module": "os"}]}, "need the pass 'x'"),
        ({"passes": [{"name": "x", "module": "replaying", "class": "Manager"}]}, "need the pass"),
    ],
)
def test_bad_files_are_refused(change, message, path):
    model = parse(SCALED, w=normal(4))
    passlab.optimize(model).save_rewrites(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(passlab.PasslabError, match=message):
        passlab.replay(model, path)


def test_the_minimal_pipeline_imports_little(path, tmp_path):
    body = "i = Identity(x)  t = Transpose(i)  r = Relu(t)  y = Transpose(r)"
    model = parse(f"(float[n,4] x) => (y) {{ {body} }}")
    model.save(tmp_path / "model.onnx")
    passlab.passes.remove_identity.run(model).save_rewrites(path)
    script = """import sys, passlab
print(passlab.replay(sys.argv[1], sys.argv[2], transposes=True).model.node_count, *sys.modules)"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx", path]
    count, *modules = subprocess.check_output(command, text=True).split()
    assert count == "1"
    unwanted = ["pandas", "onnxruntime", "passlab.devices", "passlab.checks", "passlab.planner"]
    unwanted += ["passlab.passes.pipelines", "passlab.passes.constants", "passlab.passes.affine"]
    assert not set(unwanted) & set(modules)
