import base64
import gzip
import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import passlab
from passlab import op, var
from passlab.views.display import mime_bundle
from tests.support import normal, parse
from tests.views import samples
from tests.views.samples import (
    HOSTILE,
    boxes,
    cancel_negations,
    chain,
    frames,
    layers,
    merge_relus,
    tanh_is_sigmoid,
    texts,
    titles,
)


class Client:
    """Stands where the browser does: it sends a view's requests, and keeps the panes."""

    def __init__(self, view):
        self.view, self.panes = view, {}
        view.send = self._receive
        self.ask("open")

    def _receive(self, message):
        self.panes.update(json.loads(json.dumps(message["panes"])))
        self.problem = message["problem"]

    def ask(self, action, argument=""):
        self.view._handle_custom_msg({"action": action, "argument": argument}, [])

    def text(self, pane):
        return " ".join(re.sub("<[^>]+>", " ", self.panes[pane].replace("<wbr>", "")).split())


def manager():
    return passlab.Manager("mine", [merge_relus, passlab.Manager("signs", [cancel_negations])])


def exported(view):
    packed = re.search(r'id="answers">([^<]+)<', view.to_html())[1]
    data = json.loads(gzip.decompress(base64.b64decode(packed)))
    answers = data["answers"].items()
    return {ask: {name: data["pool"][at] for name, at in panes.items()} for ask, panes in answers}


SUBJECTS = {
    "model": (lambda: layers(2), "MatMul"),
    "run": (lambda: manager().run(layers(3)), "2 Relu became Relu, 3 times"),
    "idle run": (lambda: merge_relus.run(chain(("a", "Tanh"))), "1 pass changed nothing"),
    "rule": (lambda: merge_relus, "Relu(Relu(x)) = Relu(x)"),
    "manager": (manager, "2 of 2 passes on"),
    "empty manager": (lambda: passlab.Manager("none"), "0 of 0 passes on"),
    "program": (lambda: passlab.compile(layers(2), dry_run=True), "estimated µs"),
    "diff": (lambda: passlab.diff(layers(2), cancel_negations.run(layers(2))), "removed 2 Neg"),
    "comparison": (lambda: passlab.compare({"first": layers(1)}, seconds=0), "first"),
    "no nodes": (lambda: passlab.load(parse("(float[4] x) => (float[4] x) {}")), "0 nodes"),
}


@pytest.mark.parametrize(("make", "expected"), SUBJECTS.values(), ids=SUBJECTS)
def test_every_object_has_a_still_form_and_an_exported_one(make, expected):
    subject = make()
    bundle = subject._repr_mimebundle_()
    assert bundle["text/plain"] == repr(subject)
    assert "<script" not in bundle["text/html"] and len(bundle["text/html"]) < 100_000
    assert expected in bundle["text/html"] + bundle.get("image/svg+xml", "")
    assert exported(passlab.view(subject))["open:"]["main"] is not None


def test_the_first_picture_of_a_model_imports_no_plotting_or_widget_package():
    code = """import sys, passlab
passlab.datasets.load("tiny_cnn")._repr_mimebundle_()
print(sorted({"matplotlib", "anywidget", "pandas"} & sys.modules.keys()))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_script_that_makes_a_view_exits_quietly():
    code = "import passlab; kept = passlab.view(passlab.datasets.load('tiny_cnn'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.attributes = set()
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.attributes.update(name for name, _ in attributes)


def test_text_from_a_model_stays_text_everywhere():
    model = samples.hostile()

    @passlab.rule(op.Tanh(var.x))
    def declines(x):
        passlab.require(False, HOSTILE)

    declines.__doc__ = HOSTILE
    group = passlab.Manager(HOSTILE, [merge_relus, declines])
    run, runnable = group.run(model), chain((HOSTILE, "Relu"), (f"{HOSTILE}2", "Tanh"))
    cases = [(model,), (run,), (declines,), (declines, model), (group,), (group, model)]
    cases += [(passlab.diff(model, run),), (passlab.compile(runnable, dry_run=True),)]
    cases += [(passlab.compare({HOSTILE: runnable}, seconds=0),)]
    for case in cases:
        view = passlab.view(*case)
        panes = [pane for answer in exported(view).values() for pane in answer.values()]
        pages = {view.to_html(), mime_bundle(case[0])["text/html"]}
        for html in pages | {pane for pane in panes if isinstance(pane, str)}:
            assert "onerror" not in Elements(html).attributes
        if case != (group,):
            assert texts(view.to_svg())  # It is well-formed XML.


def test_the_selection_follows_clicks_and_drives_the_view():
    client, seen = Client(passlab.view(layers())), []
    client.view.observe(lambda change: seen.append(change.new), "selection")
    client.ask("select", "n:/layer.0/MatMul_0")
    assert client.view.selection == ["/layer.0/MatMul_0"]
    assert re.search(r"w0 float32\[4, 4\] 64 B, .* mean .* std", client.text("right"))
    client.view.selection = "/layer.7/Tanh_5"
    assert client.panes["selected"] == ["n:/layer.7/Tanh_5"]
    assert "▾ layer.7" in frames(client.panes["main"])
    assert seen == [["/layer.0/MatMul_0"], ["/layer.7/Tanh_5"]]


def test_details_tell_where_a_node_came_from():
    client = Client(passlab.view(merge_relus.run(layers(1)).model))
    client.view.selection = "/layer.0/Relu"
    assert "Made by merge_relus Made from /layer.0/Relu_1 /layer.0/Relu_2" in client.text("right")


def test_a_run_steps_through_its_rewrites():
    client = Client(passlab.view(manager().run(layers(3))))
    assert re.search(r"merge_relus .3 15 left.* cancel_negations .6 9 left", client.text("left"))
    client.ask("step", "2")
    assert client.view.selection == 2 and "2 Relu became Relu 2 of 3" in client.text("top")
    minus = "\N{MINUS SIGN} Relu"
    assert titles(client.panes["main"]) == ["t6", minus, minus, "t8", "t6", "+ Relu", "t8"]
    client.view.selection = cancel_negations
    assert client.view.selection == 4 and "removed 2 Neg 3 times" in client.text("left")
    client.ask("step", "99")
    assert "rewrites 1 to 6" in client.problem and client.view.selection == 4


def test_a_rule_marks_its_matches_and_the_node_at_which_a_near_miss_fails():
    model = chain(("a", "Relu"), ("b", "Relu"), ("c", "Tanh"), ("d", "Relu"))
    client = Client(passlab.view(merge_relus, model))
    assert "1 match · 1 near miss" in client.text("bar")
    assert titles(client.panes["main"]) == ["x", "✓ Relu", "✓ Relu", "Tanh", "Relu", "y"]
    client.ask("place", "1")
    assert client.view.selection == ["d"]
    assert boxes(client.panes["main"])["n:d"][-1] == "✗ input 0 comes from Tanh, expected Relu"


def test_checkboxes_are_bound_to_the_config_and_rerun_the_model():
    group = manager()
    client = Client(passlab.view(group, layers(3)))
    assert client.view.run.model.node_count == 9
    client.ask("disable", "signs")
    assert group.config.is_disabled("signs") and client.view.selection == ["merge_relus"]
    assert "18 → 15 nodes (+6 against the first run)" in client.text("bar")
    client.view.selection = ["cancel_negations"]
    assert group.config.is_disabled(merge_relus) and client.view.run.model.node_count == 12


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError("broken")])
def test_a_view_stays_usable_after_an_interrupt_or_a_failing_pass(error):
    @passlab.graph_pass(enabled=False)
    def troublesome(graph):
        raise error

    client = Client(passlab.view(manager().add(troublesome), layers(1)))
    client.ask("enable", "troublesome")
    assert re.search("interrupted|broken", client.text("main")) and client.view.run is None
    assert "troublesome" in client.view.selection
    client.ask("disable", "troublesome")
    assert client.view.run.model.node_count == 3 and not client.problem


def test_a_failed_verification_draws_the_guilty_rewrite():
    with pytest.raises(passlab.VerificationError) as caught:
        passlab.Manager("m", [merge_relus, tanh_is_sigmoid]).run(layers(1), verify=True)
    drawn = titles(mime_bundle(caught.value)["image/svg+xml"])
    assert "\N{MINUS SIGN} Tanh" in drawn and "+ Sigmoid" in drawn and "+ Relu" not in drawn


def test_a_program_shows_each_kernel_beside_its_nodes():
    model = chain(("dense", "MatMul"), ("soft", "Softmax"), ("gate", "Erf"), ("sign", "Neg"))
    program = passlab.compile(model, dry_run=True)
    client, last = Client(passlab.view(program)), len(program.steps) - 1
    client.ask("select", "n:sign")
    assert client.view.selection == last
    client.ask("colour", "By time")
    assert "pl-heat3" in client.panes["main"] and "estimate" in client.text("top")
    client.ask("launch", str(last))
    assert "gate sign" in client.text("main") and program.steps.kernel[last] in client.text("main")


def test_a_program_that_example_shapes_do_not_fit_says_so():
    text = "(float[n] x) => (float[7, m] y) { t = Reshape(x, rows)  y = Softmax(t) }"
    program = passlab.compile(parse(text, rows=[7, -1]), device="cpu")
    assert "Call it first" in mime_bundle(program)["text/html"]
    program({"x": normal(21)})
    assert "f32[7, 3]" in mime_bundle(program)["image/svg+xml"]


def test_times_are_measured_given_inputs():
    program = passlab.compile(layers(1), device="cpu")
    client = Client(passlab.view(program, inputs={"x": normal(2, 4)}))
    client.ask("tab", "Time")
    assert "measured" in client.text("main") and "estimate" not in client.text("main")


@pytest.mark.parametrize("device", [{"device": "cpu"}, {"dry_run": True}], ids=["cpu", "dry"])
def test_every_tab_of_a_program_with_data_dependent_shapes(device):
    text = """(float[8] x) => (float[1, n] y) {
        r = Relu(x)  i = NonZero(r)  f = Cast<to = 1>(i)  y = Tanh(f)
    }"""
    program = passlab.compile(parse(text), **device)
    if "device" in device:
        program({"x": [1.0, -1.0] * 4})
    answers = exported(passlab.view(program))
    assert sum(ask.startswith("launch:") for ask in answers) == len(program.steps)
    assert "Relu" in titles(answers["tab:Graph"]["main"])


def test_an_exported_model_has_a_picture_and_details_for_every_node():
    model = layers()
    answers = exported(passlab.view(model))
    for name in model.nodes.name:
        assert f"n:{name}" in boxes(answers[f"select:n:{name}"]["main"])
        assert name in answers[f"select:n:{name}"]["right"].replace("<wbr>", "")


def test_saving(tmp_path):
    view = passlab.view(layers())
    view.selection = "/layer.3/Tanh_5"
    view.save(tmp_path / "graph.html")
    view.save(tmp_path / "graph.svg")
    assert "▾ layer.3" in frames((tmp_path / "graph.svg").read_text("utf-8"))
    for name, cause in [("graph.png", ".svg or .html"), ("missing/graph.svg", "Cannot write")]:
        with pytest.raises(passlab.PasslabError, match=cause):
            view.save(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph.html", "graph.svg"]


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: passlab.view(3), "Cannot load"),
        (lambda: passlab.view(layers(1), layers(1)), "use `diff`"),
        (lambda: passlab.view(layers(1), inputs={}), "Only a program"),
        (lambda: setattr(passlab.view(layers(1)), "selection", "/layer.0/Tanh"), "Did you mean"),
        (lambda: setattr(passlab.view(layers(1)), "selection", 3), "a node's name"),
        (lambda: setattr(passlab.view(manager()), "selection", ["nope"]), "no pass 'nope'"),
        (lambda: passlab.view(manager()).to_svg(), "no picture"),
    ],
)
def test_misuse_is_explained(misuse, cause):
    with pytest.raises(passlab.PasslabError, match=cause):
        misuse()
