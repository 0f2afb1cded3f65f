"""The stages of `compile`, in order."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from passlab.core.collector import collector_paused
from passlab.core.errors import PasslabError, unknown_name
from passlab.graph.provenance import history
from passlab.graph.structure import use_count
from passlab.kernels import registry
from passlab.kernels.steps import Step
from passlab.ops import Fact
from passlab.passes import constants, pipelines
from passlab.planner.arena import measure_memory, reuse_memory
from passlab.planner.builder import Builder, Stage
from passlab.planner.convolutions import prepare_convolutions
from passlab.planner.epilogues import fuse_epilogues, pad_columns
from passlab.planner.fusion import fuse_kernels
from passlab.planner.layouts import choose_layouts, concatenate_in_place, make_views
from passlab.planner.lowering import build_steps
from passlab.planner.plan import Plan, Segment, Target
from passlab.planner.precision import clamp_scores
from passlab.planner.quantization import fuse_quantization
from passlab.planner.scheduling import assign_streams, order_steps
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.execution import Execution
from passlab.rewrite.manager import Manager
from passlab.rewrite.observers import standard_observers
from passlab.rewrite.passes import Pass, graph_pass
from passlab.rewrite.rewriter import Rewriter

# A constant may grow to this size, or to a few times its source's, to save computing it each run.
_PRECOMPUTED_BYTES = 1 << 24
# The operators of the source model that each private one stands for.
_STANDS_FOR = {"Linear": ("MatMul", "Gemm"), "FusedConv": ("Conv",)}


@graph_pass(uses_editor_only=True)
def evaluate_shapes(graph: Rewriter) -> None:
    """Works out shape arithmetic on the host."""
    constants.fold_known_values(graph)


@graph_pass(uses_editor_only=True)
def precompute_constants(graph: Rewriter) -> None:
    """Computes once whatever depends only on weights and shapes, such as masks and tables."""

    def is_worthwhile(node: ir.Node, size: int) -> bool:
        given = sum(graph.facts[value].nbytes for value in node.inputs if value is not None)
        return size <= max(_PRECOMPUTED_BYTES, 4 * given)

    constants.fold_where(graph, is_worthwhile)


@graph_pass(uses_editor_only=True)
def drop_unused_outputs(graph: Rewriter) -> None:
    """Drops optional outputs that nothing reads, such as a MaxPool's indices."""
    for node in graph.find("Attention", "Dropout", "LayerNormalization", "MaxPool"):
        unused = node.outputs[1:]
        if unused and not any(map(use_count, unused)) and graph.allows(node):
            with graph.rewrite(node):
                node.resize_outputs(1)


def _forced(step: Step, force: Mapping[str, str]) -> str | None:
    nodes = [operation.node for operation in step.operations]
    names = [name for node in nodes for name in (str(node.name), *history(node)[0])]
    names += [name for node in nodes for name in (node.op_type, *_STANDS_FOR.get(node.op_type, ()))]
    return next((force[name] for name in names if name in force), None)


@Stage
def choose_implementations(plan: Plan, graph: Builder) -> None:
    """Picks a library call, a generated kernel or array code for each step."""
    target = plan.target
    first: dict[object, Step] = {}
    for step in plan.steps:
        if not step.implementation:
            forced = _forced(step, target.force) if target.force else None
            twin = (
                step
                if target.device == "cpu"
                else first.setdefault((step.signature(), forced), step)
            )
            if twin is step or not registry.reuse(step, twin):
                registry.choose(step, target.device, forced)


def stages() -> Manager:
    """The default stages. Change the manager as you like, and pass it to `compile(stages=...)`."""
    lower_einsum = Manager("lower_einsum", ["decompose_einsum"])
    lower_einsum.config.enable("decompose_einsum")
    on_the_graph = [
        drop_unused_outputs,
        lower_einsum,
        fuse_quantization(),
        pipelines.compiler_fusion(),
        RuleSet("absorb_padding", ["fold_pad_into_conv", "fold_pad_into_pool"]),
        prepare_convolutions(),
        fuse_epilogues(),
        clamp_scores,
        precompute_constants,
        pad_columns,
    ]
    on_the_plan = [concatenate_in_place, fuse_kernels, make_views, choose_layouts, build_steps]
    manager = Manager("stages", [*on_the_graph, *on_the_plan, order_steps])
    return manager.add(assign_streams, enabled=False).add(reuse_memory)


def stage_names(chosen: Pass) -> list[str]:
    return [stage.name for stage, _ in chosen.members()] or [chosen.name]


def up_to(chosen: Pass, last: str) -> Pass:
    """The stages without those that come after the one named."""
    names = stage_names(chosen)
    if last not in names:
        raise PasslabError(unknown_name("stage", last, names))
    if not isinstance(chosen, Manager):
        return chosen
    shorter = Manager(chosen.name, config=chosen.config)
    for stage, enabled in itertools.islice(chosen.members(), names.index(last) + 1):
        shorter.add(stage, enabled)
    return shorter


def plain_stages() -> Manager:
    """A kernel for each node, as it is written."""
    return Manager("stages", [build_steps, reuse_memory])


def _build(
    model: ir.Model, chosen: Pass, target: Target, inputs: Mapping[str, Fact] | None
) -> Builder:
    """Runs the chosen stages between those that no program can do without."""
    first = [pipelines.preparation()] if inputs is None else []
    last = [build_steps, choose_implementations, measure_memory]
    manager = Manager("compile", [*first, evaluate_shapes, chosen, *last])
    with collector_paused():
        builder = Builder(model.clone(), Execution(standard_observers()), target, inputs)
        builder.execution.run(manager, builder)
    return builder


def prepare(model: ir.Model, chosen: Pass, target: Target) -> Segment:
    """Does the work that all shapes share."""
    builder = _build(model, chosen, target, None)
    return Segment(builder.ir, facts=builder.facts)


def make_plan(segment: Segment, chosen: Pass, target: Target, inputs: Mapping[str, Fact]) -> Plan:
    builder = _build(segment.model, chosen, target, inputs)
    builder.plan.graph, builder.plan.spans = builder.ir, builder.execution.spans
    return builder.plan
