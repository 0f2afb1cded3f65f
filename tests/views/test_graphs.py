import numpy as np
import pytest

import passlab
from passlab import any_of, const, op, var
from passlab.views.drawing import model_svg
from passlab.views.graphs import graphviz, layout, outline
from passlab.views.graphs.patterns import pattern_diagram
from passlab.views.graphs.survey import TIMES
from passlab.views.pages.details import weight_statistics
from passlab.views.pages.model import ModelPage
from passlab.views.pages.rule import RulePage
from tests.support import normal, parse
from tests.views.samples import boxes, chain, frames, hostile, layers, titles

RESHAPING = """(float[n, 4] x) => (float[n, 8] y) {
    scale = Constant<value = float {2.5}>()
    shape = Shape<end = 1>(x)
    target = Concat<axis = 0>(shape, rest)
    flat = Reshape(x, target)
    turned = Transpose(w)
    product = MatMul(flat, turned)
    y = Div(scale, product)
}"""


def reshaping():
    return ModelPage(passlab.load(parse(RESHAPING, w=normal(8, 4), rest=np.array([4]))))


def arrows(page):
    diagram = page.outline.diagram("", None, outline.MAX_BOXES)
    return {(diagram.boxes[a].title, diagram.boxes[b].title) for a, b in diagram.arrows}


def test_constants_are_folded_into_their_readers_and_shape_arithmetic_is_hidden():
    page = reshaping()
    assert titles(page.picture()) == ["x", "Reshape", "MatMul", "Div", "y"]
    assert boxes(page.picture())["n:MatMul"] == [f"MatMul ⟨4{TIMES}8⟩", "f32[n, 8]"]
    assert boxes(page.picture())["n:Div"][0] == "Div 2.5, ·"
    assert "4 nodes for constants and shapes" in page.omissions()


def test_details_reach_the_weight_behind_a_node_that_is_left_out():
    text = "(float[n, 40] x) => (float[n, 80] y) { t = Transpose(w)  y = MatMul(x, t) }"
    page = ModelPage(passlab.load(parse(text, w=normal(80, 40))))
    assert weight_statistics(normal(80, 40)) in page.details("n:MatMul")


def test_hidden_nodes_appear_when_asked_for_or_selected():
    asked, selected = reshaping(), reshaping()
    asked.act("plumbing", "")
    selected.select("Concat")
    for page in (asked, selected):
        assert {("Shape", "Concat"), ("Concat", "Reshape"), ("Constant", "Div")} <= arrows(page)


def test_a_tensor_that_is_made_from_a_shape_is_not_shape_arithmetic():
    text = """(float[n, 99] x) => (float[n, 99] y) {
        s = Shape(x)  z = ConstantOfShape(s)  y = Add(x, z)
    }"""
    assert titles(model_svg(passlab.load(parse(text)))) == ["x", "ConstantOfShape", "Add", "y"]


def test_repeated_layers_are_shown_once_and_open_on_demand():
    page = ModelPage(layers(12))
    assert frames(page.picture()) == ["▾ layer.0"]
    assert boxes(page.picture())["s:g:/layer.1"][1] == f"the same again, {TIMES}11"
    assert ("Tanh", "▸ layer.1 … layer.11") in arrows(page)
    page.act("toggle", "s:g:/layer.1")
    assert ("▸ layer.4", "▸ layer.5") in arrows(page)
    page.act("toggle", "g:/layer.5")
    assert {("▸ layer.4", "MatMul"), ("Tanh", "▸ layer.6")} <= arrows(page)
    page.act("toggle", "s:g:/layer.1")
    assert frames(page.picture()) == ["▾ layer.0"]


def test_a_layer_that_differs_is_not_hidden_among_the_repeats():
    kinds = {n: ["Relu"] * 5 + ["Erf" if n == 9 else "Tanh"] for n in range(12)}
    page = ModelPage(chain(*((f"/l{n}/{i}", o) for n in kinds for i, o in enumerate(kinds[n]))))
    stacks = [group.name for group in page.outline.hierarchy.groups.values() if group.repeats]
    assert stacks == ["l1 … l8", "l11"]


def test_layers_made_of_several_modules_repeat_together():
    parts = [("attention", "Softmax"), ("attention", "Relu"), ("mlp", "Tanh"), ("mlp", "Neg")]
    model = chain(*((f"/{part}.{n}/{o}", o) for n in range(20) for part, o in parts))
    assert "▸ attention.1 … mlp.19" in titles(ModelPage(model).picture())


def test_a_module_that_is_called_twice_makes_no_cycle():
    modules = ["act", "act", "dense", "dense", "act", "act"]
    page = ModelPage(chain(*((f"/{name}/{i}", "Relu") for i, name in enumerate(modules))))
    assert [child.name for child in page.outline.hierarchy.root.children] == ["act", "dense", "act"]


def test_subgraphs_open_with_the_values_that_they_capture():
    text = """(bool c, float[4] x) => (float[4] y) {
        h = Relu(x)
        y = If(c) <
            then_branch = yes () => (float[4] a) { t = Tanh(h)  a = Neg(t) },
            else_branch = no () => (float[4] b) { s = Sigmoid(h)  b = Abs(s) }
        >
    }"""
    page = ModelPage(passlab.load(parse(text)))
    assert frames(page.picture()) == ["▾ If", "▾ then_branch", "▾ else_branch"]
    assert {("Relu", "Tanh"), ("Neg", "If"), ("Abs", "If"), ("c", "If")} <= arrows(page)
    page.act("toggle", "g:/If")
    assert arrows(page) == {("x", "Relu"), ("Relu", "▸ If"), ("c", "▸ If"), ("▸ If", "y")}


def test_a_large_flat_graph_shows_the_neighbourhood_of_the_selection():
    page = ModelPage(chain(*((f"n{i}", "Relu") for i in range(3000))))
    assert "n:n0" in boxes(page.picture()) and "part of a large graph" in page.omissions()
    page.select("n2000")
    shown = boxes(page.picture())
    assert {"n:n1980", "n:n2000", "n:n2020"} <= shown.keys() and len(shown) <= outline.MAX_BOXES
    assert sum(lines[-1] == "⋯ 1 more link" for lines in shown.values()) == 2


def test_a_slow_layout_is_stopped_and_replaced_by_a_smaller_view(monkeypatch, tmp_path):
    model = chain(*((f"n{i}", "Relu") for i in range(150)))
    assert len(titles(ModelPage(model).picture())) == 152
    (tmp_path / "endless.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(graphviz, "__file__", str(tmp_path / "endless.py"))
    monkeypatch.setattr(layout, "TIME_LIMIT_SECONDS", 0.2)
    layout._placed.cache_clear()
    page = ModelPage(model)
    assert 10 < len(titles(page.picture())) < 152 and "part of a large graph" in page.omissions()


def test_no_text_from_a_model_reaches_graphviz(monkeypatch):
    given, lay_out = [], graphviz.lay_out
    monkeypatch.setattr(graphviz, "lay_out", lambda dot: given.append(dot) or lay_out(dot))
    layout._placed.cache_clear()
    assert any("</title>" in title for title in titles(model_svg(hostile())))
    assert given and not any(word in dot for dot in given for word in ("title", "Relu", "\\"))


def test_boxes_do_not_overlap_and_arrows_point_down(encoder):
    page = ModelPage(encoder, budget=300)
    diagram = page.outline.diagram("", None, 300)
    placed = layout.place(diagram)
    centres, sizes = np.array(placed.centres), np.array([box.size for box in diagram.boxes])
    touching = (np.abs(centres[:, None] - centres) < (sizes[:, None] + sizes) / 2).all(axis=2)
    assert touching.sum() == len(diagram.boxes) > 50
    assert all(centres[source, 1] < centres[target, 1] for source, target in diagram.arrows)
    assert len(placed.arrows) == len(diagram.arrows)


def test_a_pattern_shows_each_capture_once():
    x = var.x.where(rank=2)
    diagram = pattern_diagram([op.Softmax(any_of(x / 2, x * const.c.scalar), axis=-1).named("y")])
    assert [(box.title, box.note, box.detail, box.badge) for box in diagram.boxes] == [
        ("x", "", "rank 2", ""),
        ("Div", "2", "", ""),
        ("c", "scalar", "", ""),
        ("Mul", "", "", ""),
        ("any of", "", "", ""),
        ("Softmax", "", "axis=-1", "as y"),
    ]
    assert set(diagram.arrows) == {(0, 1), (0, 3), (2, 3), (1, 4), (3, 4), (4, 5)}


def test_a_pattern_with_many_forms_starts_with_the_first():
    forms = any_of(*(op.Relu(op.Neg(var.x) + n) for n in range(4)))
    page = RulePage(passlab.rule(op.Tanh(forms))(lambda x: x))
    assert titles(page.picture()) == ["x", "Neg", "Add", "Relu", "Tanh"]
    assert boxes(page.picture())[3] == ["Relu", "or another form"]
    assert "All forms" in page.still()[0]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_weight_statistics_are_those_of_the_whole_array(offset):
    array = normal(700, 1000, dtype=np.float64) + offset
    array[-1, :7] = np.nan
    finite = array[np.isfinite(array)]
    assert weight_statistics(array) == (
        f"5.6 MB, 7 not finite, {finite.min():.3g} to {finite.max():.3g}, "
        f"mean {finite.mean():.3g}, std {finite.std():.3g}, 0% zeros"
    )
