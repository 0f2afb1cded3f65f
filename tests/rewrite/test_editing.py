import random

import onnx
import pytest

import passlab
from passlab import PasslabError, op
from passlab.checks.testing import assert_same_graph, parse
from tests.rewrite.examples import chain, merge_relus
from tests.support import op_types

DIAMOND = """(float[4] x) => (y) {
    ["/enc/a"] a = Neg(x) ["/enc/b"] b = Exp(a) ["/dec/c"] c = Sin(x) ["/dec/d"] d = Cos(c)
    ["/dec/y"] y = Add(b, d) }"""


def edited(edit, model=None):
    """The editor alone must keep the model valid: nothing sorts it afterwards."""

    @passlab.graph_pass(uses_editor_only=True)
    def edit_graph(graph):
        edit(graph, {node.outputs[0].name: node for node in graph.nodes})

    run = edit_graph.run(model or parse(DIAMOND))
    onnx.checker.check_model(run.to_onnx(), full_check=True)
    return run


def out(node):
    return node.outputs[0]


def test_insert_between_touches_one_reader():
    def edit(graph, nodes):
        x = graph.ir.graph.inputs[0]
        graph.insert_between(x, nodes["c"], op.Abs(x))

    run = edited(edit)
    body = "a = Neg(x) b = Exp(a) e = Abs(x) c = Sin(e) d = Cos(c) y = Add(b, d)"
    assert_same_graph(run, f"(float[4] x) => (y) {{ {body} }}")
    assert run.model.nodes.module[2] == "dec"


def test_a_replacement_may_read_what_comes_later():
    run = edited(lambda graph, n: graph.replace(n["a"], op.Abs(out(n["d"]))))
    assert op_types(run) == ["Sin", "Cos", "Abs", "Exp", "Add"]


def test_a_replacement_that_would_make_a_cycle_is_declined():
    def edit(graph, nodes):
        assert not graph.replace(nodes["a"], op.Abs(out(nodes["b"])))
        assert "cycle" in graph.declined

    assert not edited(edit).log


def test_bypassing_the_last_node_keeps_the_name_of_the_output():
    run = edited(lambda graph, nodes: graph.bypass(nodes["y"], 1))
    assert (op_types(run), list(run.model.outputs)) == (["Sin", "Cos"], ["y"])


@pytest.mark.parametrize(
    ("node", "before", "order"),
    [("d", "a", "Sin Cos Neg Exp Add"), ("a", "d", "Sin Neg Exp Cos Add"), ("b", "a", None)],
)
def test_move_takes_along_what_it_must(node, before, order):
    run = edited(lambda graph, nodes: graph.move(nodes[node], before=nodes[before]))
    assert " ".join(op_types(run)) == order if order else not run.log


def test_rename_keeps_provenance_and_refuses_a_taken_name():
    def edit(graph, nodes):
        graph.rename(nodes["a"], "first")
        graph.rename(out(nodes["y"]), "logits")
        with pytest.raises(PasslabError, match="'b' is taken"):
            graph.rename(out(nodes["a"]), "b")

    run = edited(edit)
    assert list(run.model.outputs) == ["logits"]
    assert list(run.model.nodes.iloc[0][["name", "sources"]]) == ["first", ("/enc/a",)]
    assert passlab.verify(run.source, run)


def test_fuse_records_its_sources_and_keeps_the_module():
    run = edited(lambda graph, n: graph.fuse([n["c"], n["d"]], op.Tan(n["c"].inputs[0])))
    fused = run.model.nodes.iloc[2]
    assert (fused.op_type, fused.module, fused.outputs) == ("Tan", "dec", ("d",))
    assert (fused.sources, fused.passes) == (("/dec/c", "/dec/d"), ("edit_graph",))
    assert run.log[0].summary == "Sin, Cos became Tan"


def test_edits_in_a_block_are_one_rewrite_and_see_each_other():
    def edit(graph, nodes):
        with graph.rewrite(nodes["b"]):
            graph.replace(nodes["b"], op.Abs(out(nodes["a"])))
            graph.replace(nodes["a"], op.Tan(nodes["a"].inputs[0]))

    run = edited(edit)
    assert len(run.log) == 1 and op_types(run)[:2] == ["Tan", "Abs"]


def test_remove_refuses_a_node_that_is_read():
    with pytest.raises(PasslabError, match="still read"):
        edited(lambda graph, nodes: graph.remove(nodes["a"]))


def test_provenance_follows_a_node_through_several_runs():
    first = merge_relus.run(chain("Relu", "Relu", "Relu"))
    second = edited(lambda graph, n: graph.replace(n["y"], op.Abs(n["y"].inputs[0])), first)
    (node,) = second.model.nodes.itertuples()
    assert (node.sources, node.passes) == (("n0", "n1", "n2"), ("merge_relus", "edit_graph"))


def test_the_module_of_a_dynamo_export_is_kept():
    model = passlab.datasets.load("tiny_decoder")
    shallow = passlab.rule(op.Softmax(passlab.var.x))(lambda x: op.Abs(op.Sigmoid(x)))
    before, after = model.nodes, shallow.run(model).model.nodes
    modules = list(before[before.op_type == "Softmax"].module)
    assert all("attn" in module for module in modules)
    assert list(after[after.op_type == "Abs"].module) == modules


@pytest.mark.parametrize("seed", range(40))
def test_random_edits_keep_the_model_valid(seed):
    rng = random.Random(seed)
    body = (f"t{i} = Add(t{rng.randrange(i)}, t{rng.randrange(i)})" for i in range(1, 16))
    model = parse(f"(float[4] t0) => (t15, t14, t9, t5) {{ {' '.join(body)} }}")

    def edit(graph, _):
        for _ in range(40):
            a, b, c = (rng.choice(graph.nodes) for _ in range(3))
            mix = op.Add(op.Neg(out(b)), out(c))
            kind = rng.randrange(5)
            if kind < 2:
                graph.replace(a, mix)
            elif kind == 2:
                graph.insert_between(a.inputs[0], a, mix)
            elif kind == 3:
                graph.move(a, before=b)
            else:
                graph.replace(a, out(b))

    run = edited(edit, model)
    assert run.log and list(run.model.outputs) == list(model.outputs)
    assert run.stats.nodes_after.iloc[-1] == run.model.node_count


def test_a_run_on_a_file_still_has_its_source(tmp_path):
    model = passlab.datasets.load("tiny_encoder")
    model.save(tmp_path / "m.onnx")
    run = passlab.optimize(tmp_path / "m.onnx")
    run.save(tmp_path / "m.onnx")
    assert run.source.to_onnx() == model.to_onnx()
    assert run.model_after(5).to_onnx() == passlab.optimize(model).model_after(5).to_onnx()
