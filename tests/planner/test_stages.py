"""Stages as passes: leaving them out, adding one's own, and looking between them."""

import json

import pytest

import passlab
from tests.planner.checker import check_plan
from tests.support import assert_no_fallback, assert_runs, inputs_for, parse

SMALL = parse(
    "(float[4,4] x) => (float[4,4] y) { a = Relu(x) b = Exp(x) c = Add(a, b) y = Sigmoid(c) }"
)


@pytest.mark.parametrize("stage", [stage.name for stage in passlab.stages().passes])
@pytest.mark.parametrize("name", ["tiny_cnn", "tiny_decoder"])
def test_any_stage_can_be_left_out(stage, name):
    model, stages = passlab.datasets.load(name), passlab.stages()
    stages.config.disable(stage)
    assert_runs(model, inputs_for(model, 2, 5), "cpu", stages=stages)


def test_the_checker_finds_an_overlap():
    (plan,) = passlab.compile(SMALL, dry_run=True, optimize="none").plans
    check_plan(plan)
    first, second = (next(iter(step.outputs.values())).buffer for step in plan.steps[:2])
    second.offset = first.offset
    with pytest.raises(AssertionError, match="overwritten"):
        check_plan(plan)


def test_a_stage_of_ones_own():
    seen = []

    @passlab.Stage
    def count_steps(plan, graph):
        seen.append(len(plan.steps))

    passlab.compile(SMALL, dry_run=True, stages=passlab.stages().add(count_steps))
    assert seen == [1]


def test_a_rule_after_planning_has_begun_is_refused():
    @passlab.rule(passlab.op.Sigmoid(passlab.var.x))
    def use_tanh(x, graph):
        passlab.require(graph.is_specialized)
        return passlab.op.Tanh(x / 2) / 2 + 0.5

    with pytest.raises(passlab.PasslabError, match="'use_tanh' changed the graph after planning"):
        passlab.compile(SMALL, stages=passlab.stages().add(use_tanh))


def test_the_table_after_each_stage_and_the_dump(tmp_path):
    model = passlab.datasets.load("tiny_encoder")
    program = passlab.compile(model, dry_run=True)
    first, last = (len(program.steps_after(program.stages[i])) for i in (0, -1))
    assert first > last == len(program.steps)
    stopped = passlab.compile(model, dry_run=True, stop_after="fuse_epilogues")
    assert stopped.steps.equals(program.steps_after("fuse_epilogues"))
    with pytest.raises(passlab.PasslabError, match="Did you mean 'fuse_kernels'"):
        program.steps_after("fuse_kernel")
    stopped.dump(tmp_path)
    folder = sorted(tmp_path.iterdir())[-1]
    assert folder.name.endswith("fuse_epilogues") and "Linear" in (folder / "graph.txt").read_text()
    assert len(json.loads((folder / "steps.json").read_text())["steps"]) == len(stopped.steps)
    assert json.loads((folder / "optimized_out.json").read_text())["optimized_out"]


BUDGETS = {"tiny_encoder": 8 * 2 + 14, "tiny_decoder": 10 * 2 + 14}
REAL_BUDGETS = {
    **dict.fromkeys(["bert_ts", "bert_dyn", "vit_ts", "vit_dyn"], 8 * 12 + 14),
    **dict.fromkeys(["minilm", "distilgpt2_ts", "distilgpt2_dyn"], 8 * 6 + 14),
    **dict.fromkeys(["resnet50_ts", "resnet50_dyn"], 60),
    "smollm2_ts": 10 * 30 + 14,
}


@pytest.mark.parametrize(
    "name", [*BUDGETS, *(pytest.param(n, marks=pytest.mark.real_models) for n in REAL_BUDGETS)]
)
def test_launch_budgets_in_fp16(name):
    model = passlab.datasets.load(name)
    for batch in (1, 32):
        shapes = {name: x.shape for name, x in inputs_for(model, batch, 128).items()}
        program = passlab.compile(model, dry_run=True, precision="fp16", shapes=shapes)
        assert len(program.steps) <= (BUDGETS | REAL_BUDGETS)[name]
        moves = {"Copy", "Transpose", "Reshape", "Slice", "Split", "Expand", "Concat"}
        assert not any(moves >= set(ops.split(" + ")) for ops in program.steps.operators[1:-1])
        assert_no_fallback(program)
        check_plan(program.plans[0])
        assert program.memory.arena_bytes <= 1.1 * program.memory.lower_bound_bytes
