"""Where a rule fires, and where it nearly does, without changing the model."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from passlab.core.collector import collector_paused
from passlab.core.frames import DataFrame, frame
from passlab.graph.model import ModelLike, load
from passlab.rewrite.comparing import shown
from passlab.rewrite.execution import Execution
from passlab.rewrite.matching import Matcher, Miss
from passlab.rewrite.records import counted
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import Proposal, Rule
from passlab.rewrite.terms import Tensor, root_types
from passlab.rewrite.vetting import Invalid


def _attempts(rule: Rule, model: ModelLike) -> Iterator[tuple[ir.Node, Matcher, Proposal | None]]:
    execution = Execution()
    graph = Rewriter(load(model).ir.clone(), execution)
    execution.span = execution.open_span(rule, graph)
    roots = root_types(rule.patterns[0])
    with execution.blaming(graph):
        for node in graph.find():
            if None in roots or node.op_type in roots:
                matcher, proposal = Matcher(graph.facts, explain=True), None
                try:
                    proposal = rule.propose(node, graph, matcher)
                except Invalid as invalid:
                    matcher.fail(node, f"the result is invalid: {invalid}".__str__, 2000)
                yield node, matcher, proposal
                if proposal is not None:
                    proposal.draft.discard()


def _described(item: object) -> object:
    if isinstance(item, list):
        return list(map(_described, item))
    return item.name if isinstance(item, Tensor) else shown(item)


@collector_paused()
def matches(rule: Rule, model: ModelLike) -> DataFrame:
    rows = (
        (
            node.name,
            node.op_type,
            tuple(dict.fromkeys(each.name for each in matcher.nodes)),
            {name: _described(item) for name, item in matcher.captures.items()},
            counted(each.op_type for each in proposal.draft.nodes) or "no new nodes",
        )
        for node, matcher, proposal in _attempts(rule, model)
        if proposal is not None
    )
    return frame(rows, ["node", "op_type", "nodes", "captures", "becomes"])


@collector_paused()
def nearest_misses(rule: Rule, model: ModelLike) -> list[tuple[Miss, ir.Node]]:
    found = [
        (matcher.miss, node)
        for node, matcher, proposal in _attempts(rule, model)
        if proposal is None and matcher.miss is not None
    ]
    return sorted(found, key=lambda pair: -pair[0].matched)


def misses(rule: Rule, model: ModelLike) -> DataFrame:
    found = nearest_misses(rule, model)
    rows = ((miss.node.name, miss.node.op_type, miss.reason, root.name) for miss, root in found)
    return frame(rows, ["node", "op_type", "reason", "root"])
