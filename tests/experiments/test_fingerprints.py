import pytest

import passlab
from passlab.experiments.fingerprints import graph_hash
from tests.support import normal, parse

TEXT = "(float[n, 4] x) => (float[n, 4] y) { inner = Sub(x, w) y = Elu<alpha=0.1>(inner) }"


def test_inner_names_do_not_count():
    renamed = parse(TEXT.replace("inner", "other").replace("w", "v"), v=normal(4))
    assert graph_hash(renamed) == graph_hash(parse(TEXT, w=normal(4)))


@pytest.mark.parametrize("edit", [("x, w", "w, x"), ("0.1", "0.2"), ("Sub", "Add"), ("[n", "[3")])
def test_wiring_attributes_operators_and_shapes_count(edit):
    edited = parse(TEXT.replace(*edit), w=normal(4))
    assert graph_hash(edited) != graph_hash(parse(TEXT, w=normal(4)))


def test_weights_and_opsets_count():
    models = parse(TEXT, w=normal(4)), parse(TEXT, w=-normal(4)), parse(TEXT, 18, w=normal(4))
    assert len(set(map(graph_hash, models))) == 3


@pytest.mark.parametrize("name", ["tiny_decoder", "tiny_control_flow"])
def test_saving_keeps_the_hash(name, tmp_path):
    run = passlab.optimize(passlab.datasets.load(name))
    run.save(tmp_path / "saved.onnx")
    assert graph_hash(tmp_path / "saved.onnx") == graph_hash(run) != graph_hash(run.source)
