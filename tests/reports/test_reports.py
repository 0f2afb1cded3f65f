import csv
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import passlab
from passlab import op, require, var
from passlab.experiments.fingerprints import graph_hash
from passlab.reports.environment import anonymous
from passlab.reports.rerunning import rerun
from tests.experiments import samples
from tests.support import normal, parse

QUICK = {"device": "cpu", "seconds": 0}
RANKS = (2, 3)
SCALE = np.float32(1)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fits(x):
    return len(x.shape) in RANKS


@passlab.rule(op.Neg(op.Neg(var.x)))
def needs_its_module(x):
    require(fits(x), "another rank")
    return x * np.abs(SCALE)


class RemoveOperator(passlab.Pass):
    def __init__(self, op_type):
        self.op_type = op_type

    def apply(self, graph):
        for node in list(graph.ir.graph):
            if node.op_type == self.op_type:
                graph.bypass(node)


def is_identity(node):
    return node.op_type == "Identity"


def edit_manifest(change):
    path = Path("report/manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_a_report_holds_its_data_and_how_they_arose():
    run = samples.cancel_negations.run(samples.model())
    made = passlab.report(run, shapes={"x": (3, 8)}, seed=7, **QUICK)
    manifest = json.loads(made.manifest.read_text(), parse_constant=pytest.fail)
    with open("report/results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["nodes"]) for row in rows] == [5, 3, 3]
    assert [float(row["median_ms"]) for row in rows] == list(made.frame.median_ms)
    assert rows[1]["graph_hash"] == graph_hash(run)
    assert (manifest["version"], manifest["settings"]["seed"]) == (1, 7)
    assert manifest["models"]["test"]["shapes"] == {"x": [3, 8]}
    assert manifest["environment"]["numpy"] == np.__version__
    assert "def cancel_negations(x):" in json.dumps(manifest["pipelines"])
    page = made.path.read_text(encoding="utf-8")
    assert all(part in page for part in ("<svg", "def cancel_negations", "CPU (NumPy)"))


def test_a_report_reruns_elsewhere_with_identical_graphs(tmp_path):
    passlab.report(passlab.datasets.load("tiny_encoder"), **QUICK)
    assert len(os.listdir("report")) == 3
    shutil.move("report", "elsewhere")
    environment = {
        **os.environ,
        "PYTHONHASHSEED": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", "passlab", "report", "--rerun", "elsewhere/manifest.json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 identical, 0 different" in done.stdout


def test_a_rerun_says_what_differs():
    passlab.report(samples.model(), inputs={"x": normal(2, 8)}, **QUICK)

    def change(manifest):
        manifest["results"][1].update(graph_hash="0", speedup_low=1e-9, speedup_high=1e9)
        manifest["results"][2].update(speedup_low=1e8, speedup_high=1e9)
        manifest["environment"]["numpy"] = "1.0"

    edit_manifest(change)
    outcome = rerun("report", "again")
    assert not outcome
    assert list(outcome.frame.graph) == ["identical", "differs", "identical"]
    assert list(outcome.frame.speed[1:]) == ["within noise", "differs"]
    assert outcome.changes == {"numpy": ("1.0", np.__version__)}
    assert rerun("again")


def test_own_passes_rerun_from_their_source_and_only_when_allowed():
    manager = passlab.Manager("mine", [needs_its_module, "remove_identity"])
    manager.add(samples.drop_relu, enabled=False).add(RemoveOperator("Dropout"))
    manager.config.skip_if(is_identity, "remove_identity")
    assert passlab.report(samples.model(), pipelines=manager, **QUICK).frame.nodes[1] == 4
    with pytest.raises(passlab.PasslabError, match="--allow-code"):
        rerun("report")
    assert rerun("report", "again", allow_code=True)
    assert rerun("again", allow_code=True)


def test_a_run_with_pinned_shapes_reruns_without_code():
    passlab.report(passlab.optimize(samples.model(), shapes={"x": (2, 8)}, opset=18), **QUICK)
    assert rerun("report")


def test_a_pass_whose_source_is_not_all_there_can_be_given():
    opaque = object()

    @passlab.rule(op.Identity(var.x))
    def with_closure(x):
        return opaque and x

    passlab.report(samples.model(), pipelines={"p": with_closure}, **QUICK)
    with pytest.raises(passlab.PasslabError, match="not recorded in full"):
        rerun("report", allow_code=True)
    assert rerun("report", pipelines={"p": with_closure})


@pytest.mark.parametrize(
    "described",
    [
        {"kind": "code", "source": "open('ran', 'w')", "defines": "x"},
        {"kind": "builtin_class", "module": "pathlib", "class": "Path", "options": "{}"},
        {
            "kind": "builtin_class",
            "module": "passlab.passes.pipelines",
            "class": "Manager",
            "options": "open('ran', 'w')",
        },
    ],
)
def test_a_manifest_alone_runs_no_code(described):
    passlab.report(samples.model(), pipelines="remove_identity", **QUICK)
    edit_manifest(lambda manifest: manifest.update(pipelines={"p": {"name": "p", **described}}))
    with pytest.raises(passlab.PasslabError):
        rerun("report")
    assert not Path("ran").exists()


def test_text_from_a_model_stays_text():
    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

    name, tags = "=1+1<script>alert(1)</script>$x^$", set()
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.name = model.graph.input[0].name = model.graph.node[0].input[0] = name
    made = passlab.report(model, pipelines={f"<img src=x>{name}": "remove_identity"}, **QUICK)
    Tags().feed(made.path.read_text(encoding="utf-8"))
    assert "svg" in tags and not tags & {"script", "img", "link"}
    with open("report/results.csv", newline="") as file:
        assert {row["model"] for row in csv.DictReader(file)} == {f"'{name}"}


def test_nothing_private_gets_in(tmp_path, monkeypatch):
    home, secret = tmp_path / "home" / "someone", "a-token-from-the-environment"
    home.mkdir(parents=True)
    for name, value in {"HOME": str(home), "LOGNAME": "someone", "TOKEN": secret}.items():
        monkeypatch.setenv(name, value)
    samples.model().save(home / "m.onnx")

    @passlab.rule(op.Identity(var.x))
    def knows_too_much(x):
        return secret and x

    passlab.report(home / "m.onnx", pipelines=knows_too_much, **QUICK)
    written = "".join(file.read_text(encoding="utf-8") for file in Path("report").iterdir())
    assert not any(private in written for private in ("someone", secret, str(tmp_path)))
    with pytest.raises(passlab.PasslabError, match=r"Cannot find 'm\.onnx'"):
        rerun("report", pipelines={"knows_too_much": knows_too_much})
    assert rerun("report", models=home / "m.onnx", pipelines={"knows_too_much": knows_too_much})


def test_home_folders_become_a_tilde():
    paths = ["/home/a/x", "/Users/b/x", "C:\\Users\\c\\x", "/model/home/x"]
    assert anonymous(paths) == ["~/x", "~/x", "~\\x", "/model/home/x"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=2), "version 2"),
        (lambda manifest: manifest.pop("format"), "not the manifest"),
        (lambda manifest: manifest.pop("models"), "damaged"),
        (lambda manifest: manifest["settings"].clear(), "damaged"),
    ],
)
def test_a_bad_manifest_is_explained(change, message):
    passlab.report(samples.model(), pipelines="remove_identity", **QUICK)
    edit_manifest(change)
    with pytest.raises(passlab.PasslabError, match=message):
        rerun("report")
