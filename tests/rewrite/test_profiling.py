import json
import sys

import numpy as np
import pytest

import passlab
from passlab import Manager, PasslabError, RuleSet, op, var
from passlab.rewrite import observers
from tests.rewrite.examples import both, cancel_negs, merge_relus, sub_to_add
from tests.support import op_types


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inner = Manager("inner", [RuleSet("set", [merge_relus, sub_to_add])])
    return Manager("outer", [cancel_negs, inner])


def test_stats_have_a_row_for_each_pass_and_rule(manager):
    stats = manager.run(both()).stats
    columns = "pass_name manager changed attempts rewrites nodes_before nodes_after"
    assert stats[columns.split()].values.tolist() == [
        ["cancel_negs", "outer", True, 2, 1, 5, 3],
        ["merge_relus", "outer/inner/set", True, 3, 1, 3, 2],
        ["sub_to_add", "outer/inner/set", False, 0, 0, 2, 2],
    ]
    assert (stats.seconds[:2] > 0).all()


def test_a_pass_is_not_credited_with_the_passes_it_calls():
    def caller(graph):
        graph.run(cancel_negs)
        graph.bypass(next(graph.find("Exp")))

    stats = Manager("m", [caller]).run(both()).stats
    assert stats[["pass_name", "rewrites"]].values.tolist() == [["caller", 1], ["cancel_negs", 1]]


def test_rewrites_are_numbered_and_summarized(manager):
    rewrites = manager.run(both()).rewrites
    assert list(rewrites.number) == [1, 2]
    assert list(rewrites.summary) == ["removed 2 Neg", "2 Relu became Relu"]


def test_the_trace_nests_like_the_managers(manager, tmp_path):
    run = manager.run(both())
    assert list(run.profile.depth) == [0, 1, 1, 2, 3, 3]
    run.save_trace("trace.json")
    events = {
        e["name"]: e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    for outer, inner in [("outer", "inner"), ("inner", "set"), ("set", "merge_relus")]:
        a, b = events[outer], events[inner]
        assert a["ts"] <= b["ts"] and b["ts"] + b["dur"] <= a["ts"] + a["dur"]


def test_a_users_observer_hears_of_passes_and_rewrites():
    heard = []

    class Listener(passlab.Observer):
        def before_pass(self, span, graph):
            heard.append(f"<{span.name}")

        def after_rewrite(self, rewrite, graph):
            heard.append(graph.node_count)

        def after_pass(self, span, graph):
            heard.append(f"{span.name}>")

    Manager("m", [cancel_negs]).run(both(), observers=[Listener()], verify=True)
    assert heard == ["<m", "<cancel_negs", 3, "cancel_negs>", "m>"]


@pytest.mark.parametrize("value", ["1", "true", "ON", "True"])
def test_the_environment_prints_a_tree(manager, monkeypatch, capsys, value):
    monkeypatch.setenv("PASSLAB_PROFILE", value)
    manager.run(both())
    lines = capsys.readouterr().out.splitlines()
    assert [len(line) - len(line.lstrip()) for line in lines] == [0, 2, 2, 4, 6, 6]
    manager.run(both(), profile=False)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("value", ["0", "false", "OFF", ""])
def test_switches_that_are_off_do_nothing(manager, monkeypatch, capsys, tmp_path, value):
    for name in ("PROFILE", "DUMP_SVG", "DUMP_ONNX"):
        monkeypatch.setenv(f"PASSLAB_{name}", value)
    manager.run(both())
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())


def test_a_profile_is_appended_to_a_file(manager, monkeypatch, tmp_path):
    monkeypatch.setenv("PASSLAB_PROFILE", "Profile.jsonl")
    manager.run(both())
    manager.run(both(), profile=tmp_path / "Profile.jsonl")
    records = list(map(json.loads, (tmp_path / "Profile.jsonl").read_text().splitlines()))
    assert len(records) == 12 and records[1]["pass_name"] == "cancel_negs"
    with pytest.raises(PasslabError, match="Cannot write the profile"):
        manager.run(both(), profile=tmp_path / "missing" / "profile")


def dumped(folder):
    return sorted(f"{path.parent.name}/{path.name}" for path in folder.rglob("*.*"))


def test_dumps_are_numbered_and_each_run_has_a_folder(manager, monkeypatch, tmp_path):
    monkeypatch.setenv("PASSLAB_DUMP_ONNX", "On")
    manager.run(both())
    manager.run(both(), dump_onnx="nothing, relus")
    assert dumped(tmp_path) == [
        "001-outer/001-cancel_negs.onnx",
        "001-outer/002-set.onnx",
        "001-outer/003-inner.onnx",
        "002-outer/002-set.onnx",
    ]
    assert op_types(next(tmp_path.rglob("001-cancel_negs.onnx"))) == ["Relu", "Relu", "Exp"]


def test_pictures_are_dumped_under_safe_names(tmp_path, monkeypatch):
    pytest.importorskip("pygraphviz")
    monkeypatch.setenv("PASSLAB_DUMP_DIR", str(tmp_path))
    monkeypatch.setenv("PASSLAB_DUMP_SVG", "up")
    Manager("../m", [Manager("../up", [cancel_negs])]).run(both())
    assert dumped(tmp_path) == ["001-_m/002-_up.svg"]
    assert "Relu" in next(tmp_path.rglob("*.svg")).read_text()


def test_any_step_of_a_run_can_be_had_and_shares_the_weights():
    run = passlab.optimize(passlab.datasets.load("tiny_encoder"))
    nodes, weights = run.source.node_count, run.source.ir.graph.initializers
    largest = max(weights.values(), key=lambda value: value.const_value.size).const_value.numpy()
    for rewrite in run.log[:12]:
        nodes += len(rewrite.added) - len(rewrite.removed)
        model = run.model_after(rewrite.number)
        assert model.node_count == nodes
    stored = (value.const_value.numpy() for value in model.ir.graph.initializers.values())
    assert any(np.shares_memory(largest, array) for array in stored)


def test_a_run_is_safe_from_later_changes_to_its_manager(manager):
    run = manager.run(both())
    manager.config.disable(cancel_negs)
    assert op_types(run.model_after(cancel_negs)) == ["Relu", "Relu", "Exp"]
    assert run.model_after(0) is run.source and run.model_after("inner") is run.model
    with pytest.raises(PasslabError, match="Did you mean 'merge_relus'"):
        run.model_after("merge_relu")
    with pytest.raises(PasslabError, match="rewrites 1 to 2"):
        run.model_after(3)


def test_a_run_that_cannot_be_repeated_says_so():
    results = iter([op.Abs, op.Sin])
    fickle = passlab.rule(op.Exp(var.x))(lambda x: next(results)(x))
    run = Manager("m", [fickle, cancel_negs]).run(both())
    with pytest.raises(PasslabError, match="did something else"):
        run.model_after(1)


def test_a_long_run_shows_its_progress_to_a_person_only(manager, monkeypatch, capsys):
    monkeypatch.setattr(observers, "_PATIENCE_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    manager.run(both())
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    manager.run(both())
    assert "[00:0" in capsys.readouterr().err
