import traceback

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

import passlab
from passlab import Manager, PassConfig, PasslabError, RuleSet, VerificationError, op, var
from passlab.checks.testing import parse
from passlab.core.errors import PassError
from tests.rewrite.examples import add_to_sub, both, cancel_negs, chain, merge_relus, sub_to_add
from tests.support import op_types


def fired(manager, model=None):
    return [rewrite.pass_name for rewrite in manager.run(model or both()).log]


class DropOperator(passlab.Pass):
    """Bypasses one operator."""

    def __init__(self, op_type="Exp"):
        self.op_type = op_type

    def apply(self, graph):
        for node in graph.find(self.op_type):
            graph.bypass(node)


@passlab.graph_pass
def calls_others(graph):
    graph.run(cancel_negs)
    graph.run(Manager("inner", [merge_relus]))


def test_a_manager_takes_every_kind_of_pass():
    def drop_relu(graph):
        graph.bypass(next(graph.find("Relu")))

    model = chain("Neg", "Neg", "Relu", "Exp", "Identity", "Abs", "Sin")
    passes = [cancel_negs, drop_relu, DropOperator, DropOperator("Abs"), "remove_identity"]
    run = Manager("mine", passes).run(model)
    assert op_types(run) == ["Sin"]
    assert list(run.stats.pass_name) == [
        "cancel_negs", "drop_relu", "drop_operator", "drop_operator", "remove_identity",
    ]  # fmt: skip
    assert model.node_count == 7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Manager([cancel_negs]), "name first"),
        (lambda: RuleSet([cancel_negs], []), "name first"),
        (lambda: Manager("m", [3]), "int is not a pass"),
        (lambda: Manager("m", ["fold_constant"]), "Did you mean 'fold_constants'"),
        (lambda: Manager("m", max_rounds=0), "at least one round"),
        (lambda: RuleSet("s", [calls_others]), "not a rule"),
        (lambda: (m := Manager("m")).add(Manager("outer", [m])), "cannot contain itself"),
        (lambda: PassConfig().disable("cancel_neg"), "Did you mean 'cancel_negs'"),
        (lambda: PassConfig().disable(["cancel_negs"]), "one by one"),
        (lambda: PassConfig().skip_if("cancel_negs"), "function of a node"),
        (lambda: passlab.rule(op.Relu(var.x))(lambda y: y), "captures only x"),
        (lambda: op.Rellu, "Did you mean 'Relu'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(PasslabError, match=message):
        make()


def test_in_a_rule_set_the_first_success_wins():
    @passlab.rule(op.Relu(var.x))
    def declines(x):
        passlab.require(False)

    first = passlab.rule(op.Relu(var.x))(lambda x: op.Abs(x))
    second = passlab.rule(op.Relu(var.x))(lambda x: op.Exp(x))
    assert op_types(RuleSet("s", [declines, first, second]).run(chain("Relu"))) == ["Abs"]


def test_a_rule_set_revisits_new_nodes_and_their_readers():
    model = parse("(float[4] x, float[4] z) => (y) { a = Neg(z) y = Sub(x, a) }")
    assert op_types(RuleSet("s", [cancel_negs, sub_to_add]).run(model)) == ["Add"]
    nested = chain("Relu", "Neg", "Neg", "Relu", "Neg", "Neg", "Relu")
    assert op_types(RuleSet("s", [merge_relus, cancel_negs]).run(nested)) == ["Relu"]


def test_an_untyped_root_does_not_send_other_rules_to_more_nodes():
    @passlab.rule(var.x)
    def looks_at_all(x):
        return None

    stats = RuleSet("s", [looks_at_all, cancel_negs]).run(chain("Exp", "Neg", "Sin", "Cos")).stats
    assert dict(zip(stats.pass_name, stats.attempts, strict=True)) == {
        "looks_at_all": 4,
        "cancel_negs": 1,
    }


def test_repeat_reaches_a_fixed_point_and_says_why_it_stopped():
    model = chain("Relu", "Neg", "Neg", "Relu")
    assert op_types(Manager("once", [merge_relus, cancel_negs]).run(model)) == ["Relu", "Relu"]
    run = Manager("again", [merge_relus, cancel_negs], repeat=True).run(model)
    assert op_types(run) == ["Relu"]
    assert run.profile.status[0] == "nothing changed in round 3"
    assert list(run.stats.rewrites) == [1, 1]


@pytest.mark.parametrize(
    "loop",
    [RuleSet("s", [sub_to_add, add_to_sub]), Manager("m", [sub_to_add, add_to_sub], repeat=True)],
)
def test_rules_that_undo_each_other_are_named(loop):
    with pytest.raises(PassError, match="undo each other") as caught:
        loop.run(parse("(float[4] x, float[4] z) => (y) { y = Sub(x, z) }"))
    assert "'sub_to_add'" in str(caught.value) and "'add_to_sub'" in str(caught.value)


def test_an_endless_pair_is_stopped_early_in_a_large_graph():
    class Counter(passlab.Observer):
        count = 0

        def after_rewrite(self, rewrite, graph):
            self.count += 1

    nodes = " ".join(f"t{i + 1} = Sub(t{i}, t0)" for i in range(500))
    with pytest.raises(PassError, match="undo each other"):
        model, counter = parse(f"(float[4] t0) => (t500) {{ {nodes} }}"), Counter()
        RuleSet("s", [sub_to_add, add_to_sub]).run(model, observers=[counter])
    assert counter.count < 1100


def test_a_rule_does_not_feed_on_its_own_result():
    doubled = passlab.rule(op.Relu(var.x))(lambda x: 2 * op.Relu(x))
    swapped = passlab.rule(var.a + var.b)(lambda a, b: b + a)
    assert op_types(doubled.run(chain("Relu"))) == ["Relu", "Mul"]
    assert len(swapped.run(parse("(float[4] x, float[4] z) => (y) { y = Add(x, z) }")).log) == 1


@pytest.mark.parametrize("name", ["merge_relus", merge_relus])
@pytest.mark.parametrize(
    "inside",
    [
        Manager("a", [Manager("b", [RuleSet("c", [cancel_negs, merge_relus])])]),
        Manager("a", [calls_others]),
    ],
)
def test_the_config_reaches_any_depth(inside, name):
    manager = Manager("outer", [inside])
    manager.config.disable(name)
    assert fired(manager) == ["cancel_negs"]
    assert manager.config.is_disabled(name) and not manager.config.is_disabled(cancel_negs)
    assert fired(inside) == ["cancel_negs", "merge_relus"]
    manager.config.enable(name)
    assert fired(manager) == ["cancel_negs", "merge_relus"]


def test_disabling_a_group_disables_its_members_and_the_stats_say_so():
    manager = Manager("outer", [Manager("inner", [cancel_negs]), merge_relus])
    manager.config.disable("inner")
    assert manager.config.is_disabled("cancel_negs")
    assert manager.run(both()).stats.status[0] == "disabled"


def test_an_explicit_enable_beats_disabled_by_default():
    @passlab.rule(op.Exp(var.x), enabled=False)
    def shy(x):
        return x

    inner = Manager("inner", [shy]).add(cancel_negs, enabled=False)
    assert fired(inner) == [] and inner.config.is_disabled(cancel_negs)
    config = PassConfig()
    config.enable("shy", "cancel_negs")
    assert fired(Manager("outer", [inner], config=config)) == ["shy", "cancel_negs"]
    assert len(shy.run(both()).log) == 1


def test_the_outermost_explicit_setting_wins():
    inner = Manager("inner", [cancel_negs, merge_relus])
    inner.config.disable(cancel_negs)
    inner.config.enable(merge_relus)
    outer = Manager("outer", [inner])
    assert fired(outer) == ["merge_relus"]
    outer.config.enable(cancel_negs)
    outer.config.disable(merge_relus)
    assert fired(outer) == ["cancel_negs"]


def test_a_nested_config_ends_with_its_manager():
    inner = Manager("inner", [cancel_negs])
    inner.config.disable(cancel_negs)
    assert fired(Manager("outer", [inner, cancel_negs])) == ["cancel_negs"]


def test_a_given_config_is_copied():
    config = PassConfig()
    config.disable(cancel_negs)
    first, second = (Manager("m", [cancel_negs, merge_relus], config=config) for _ in "ab")
    first.config.disable(merge_relus)
    config.enable(cancel_negs)
    assert (fired(first), fired(second)) == ([], ["merge_relus"])


def test_skip_if_gets_the_root_and_an_own_predicate_replaces_the_global_one():
    seen = []
    manager = Manager("m", [RuleSet("s", [cancel_negs, merge_relus]), DropOperator()])
    manager.config.skip_if(lambda node: seen.append(node.name) or True)
    assert fired(manager) == [] and seen == ["n1", "n3", "n4"]
    manager.config.skip_if(lambda node: False, merge_relus, "drop_operator")
    assert fired(manager) == ["merge_relus", "drop_operator"]


def test_a_vetoed_edit_in_a_block_is_no_rewrite():
    def in_a_block(graph):
        for node in graph.find("Exp"):
            with graph.rewrite(node):
                graph.bypass(node)

    manager = Manager("m", [in_a_block], repeat=True)
    manager.config.skip_if(lambda node: True)
    assert fired(manager) == []


def test_a_pass_that_needs_static_shapes_is_skipped_on_a_dynamic_model():
    needy = passlab.graph_pass(needs_static_shapes=True)(lambda graph: graph.run(cancel_negs))
    group = Manager("group", [cancel_negs])
    group.needs_static_shapes = True
    for item in (needy, group):
        stats = Manager("m", [item]).run(both()).stats
        assert list(stats.status) == ["skipped: it needs static shapes"]
        assert fired(Manager("m", [item]), chain("Neg", "Neg", "Exp", shape="2,4"))


def widen(graph):
    node = next(graph.find("Exp"))
    graph.insert_between(node.inputs[0], node, op.Cast(node.inputs[0], to=np.float64))


def dangle(graph):
    graph.ir.graph.remove(graph.nodes[0])


def use_a_later_operator(graph):
    graph.nodes[0].op_type = "Swish"


def close_a_cycle(graph):
    graph.nodes[0].replace_input_with(0, graph.nodes[1].outputs[0])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (widen, "was float32.*is now float64"),
        (dangle, "nothing produces"),
        (use_a_later_operator, "Swish does not exist in opset 20"),
        (close_a_cycle, "cycle"),
        (passlab.rule(op.Exp(var.x))(lambda x: op.Transpose(x)), None),
    ],
)
def test_validation_names_the_pass_that_broke_the_model(item, message):
    model = chain("Neg", "Exp", shape="2,4")
    with pytest.raises(VerificationError, match=message) as caught:
        Manager("m", [cancel_negs, item]).run(model)
    assert caught.value.pass_name == getattr(item, "__name__", "<lambda>")


def test_validation_sees_mixed_types_further_down():
    model = parse("(float[4] x) => (y) { a = Exp(x) y = Less(a, x) }")
    with pytest.raises(VerificationError, match="Less mixes"):
        Manager("m", [widen]).run(model)


def test_validation_can_be_switched_off():
    assert op_types(Manager("m", [widen]).run(chain("Exp"), validate=False)) == ["Cast", "Exp"]


def test_an_exception_names_the_pass_and_node_and_keeps_the_traceback():
    @passlab.rule(op.Exp(var.x))
    def faulty(x):
        return {}["missing"]

    model = both()
    before = model.to_onnx()
    with pytest.raises(PassError, match=r"'faulty' failed at Exp node 'n4': KeyError") as caught:
        Manager("m", [cancel_negs, RuleSet("s", [merge_relus, faulty])]).run(model)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "faulty"
    assert model.to_onnx() == before


def test_direct_edits_never_reach_the_input_model():
    def vandal(graph):
        for value in (*graph.ir.graph.inputs, *graph.ir.graph.initializers.values()):
            value.dtype, value.name = ir.DataType.DOUBLE, f"{value.name}2"
        graph.ir.graph.inputs[0].shape[0] = 9
        graph.ir.opset_imports[""] = 11
        graph.constant(graph.nodes[0].inputs[1])[0] = 5

    model = parse("(float[2] x) => (y) { y = Add(x, w) }", w=[1.0, 2.0])
    before = model.to_onnx()
    with pytest.raises(PassError, match="read-only"):
        Manager("m", [vandal]).run(model)
    assert model.to_onnx() == before


def test_redefining_a_rule_just_works():
    for result in ("Abs", "Sin"):

        @passlab.rule(op.Exp(var.x))
        def same_name(x, result=result):
            return getattr(op, result)(x)

        assert op_types(Manager("m", [same_name]).run(chain("Exp"))) == [result]


def test_an_onnx_ir_pass_is_logged_and_replayed():
    model = chain("Neg", "Identity", "Neg", "Exp")
    run = Manager("m", [common.IdentityEliminationPass(), cancel_negs]).run(model, verify=True)
    assert op_types(run) == ["Exp"]
    assert list(run.stats.changed) == [True, True]
    assert op_types(run.model_after("IdentityEliminationPass")) == ["Neg", "Neg", "Exp"]


@pytest.mark.parametrize(
    "item",
    [
        ir.passes.functionalize(common.IdentityEliminationPass()),
        lambda graph: ir.to_proto(common.IdentityEliminationPass()(graph.ir.clone()).model),
    ],
)
def test_a_pass_that_returns_a_copy_is_credited_only_with_what_it_changed(item):
    run = Manager("m", [item, item]).run(chain("Sin", "Identity", "Neg", "Exp"))
    assert [[node.op_type for node in rewrite.removed] for rewrite in run.log] == [
        ["Neg", "Identity"]
    ]
    assert list(run.model.nodes.sources) == [("n0",), ("n1", "n2"), ("n3",)]


def test_an_onnxscript_rule_set_keeps_provenance():
    pattern = pytest.importorskip("onnxscript.rewriter.pattern")
    foreign = pattern.RewriteRule(lambda o, x: o.Neg(o.Abs(x)), lambda o, x: o.Cos(o.Sin(x)))
    run = Manager("m", [pattern.RewriteRuleSet([foreign])]).run(chain("Abs", "Neg", "Abs", "Neg"))
    assert op_types(run) == ["Sin", "Cos", "Sin", "Cos"]
    assert list(run.model.nodes.sources) == [("n0", "n1")] * 2 + [("n2", "n3")] * 2


def test_a_called_pass_sees_the_direct_edits_before_it():
    def edit_and_call(graph):
        graph.nodes[0].op_type = "Neg"
        graph.run(cancel_negs)

    run = Manager("m", [edit_and_call]).run(chain("Abs", "Neg", "Exp"))
    assert [rewrite.pass_name for rewrite in run.log] == ["edit_and_call", "cancel_negs"]
    assert op_types(run.model_after(1)) == ["Neg", "Neg", "Exp"]
