"""The worklist that applies rules until none fires."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.core.errors import PassError, PasslabError
from passlab.graph.structure import use_count
from passlab.rewrite import config
from passlab.rewrite.matching import Matcher
from passlab.rewrite.passes import Pass, as_pass
from passlab.rewrite.records import Rewrite, Span
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import Rule
from passlab.rewrite.screening import NodeScreen
from passlab.rewrite.terms import Tensor

# The budget of rewrites is far more than any rules that make progress have use for.
_BUDGET_BASE, _BUDGET_PER_NODE = 500, 20
# So is this many rewrites of one tensor that do not make the graph smaller.
_BUDGET_PER_TENSOR = 1000


class _Entry(NamedTuple):
    rule: Rule
    span: Span
    veto: config.Predicate | None
    screens: Sequence[NodeScreen] = ()


class _Index(dict[str, list[_Entry]]):
    """The rules that may match each operator, in their given order."""

    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = list(entries)

    def __missing__(self, op_type: str) -> list[_Entry]:
        fitting = (e for e in self._entries if not e.rule.root_types.isdisjoint((op_type, None)))
        self[op_type] = [entry._replace(screens=entry.rule.screens(op_type)) for entry in fitting]
        return self[op_type]


def _fingerprint(matcher: Matcher) -> tuple[Any, ...]:
    """What a match was made of, but for the order of its tensors and the contents of weights."""
    tensors, settings = set(), []
    for item in matcher.captures.values():
        for each in item if isinstance(item, list) else [item]:
            each = each.constant if isinstance(each, Tensor) and each.constant is not None else each
            if isinstance(each, Tensor):
                tensors.add(each.ir)
            elif isinstance(each, np.ndarray):
                settings.append(each.tolist() if each.dtype.kind in "iu" and each.size < 9 else 0)
            else:
                settings.append(repr(each))
    return tensors, sorted(map(str, settings))


def _try(entry: _Entry, node: ir.Node, graph: Rewriter) -> bool:
    rule, span = entry.rule, entry.span
    made_from = graph.made_from.get((node, rule))

    def admit(matcher: Matcher) -> bool:
        # A rule such as Relu(x) -> 2 * Relu(x) would otherwise feed on its own result forever.
        if made_from and made_from == _fingerprint(matcher):
            return False
        return entry.veto is None or not entry.veto(node)

    matcher = Matcher(graph.facts)
    proposal = rule.propose(node, graph, matcher, admit)
    if proposal is None:
        return False
    before = graph.node_count
    graph.substitute(*proposal)
    for each in (node, *proposal.draft.nodes):  # The root stays if the replacement reads it.
        if each.graph is not None and not rule.root_types.isdisjoint((each.op_type, None)):
            graph.made_from[each, rule] = _fingerprint(matcher)
    span.rewrites += 1
    span.nodes_after += graph.node_count - before
    span.last_rewrite = len(graph.execution.rewrites)
    return True


def _offer(node: ir.Node, entries: Sequence[_Entry], graph: Rewriter) -> bool:
    """Offers a node to each rule in turn, until one fires."""
    facts, start = graph.facts, time.perf_counter()
    for entry in entries:
        span, fired = entry.span, False
        for fits in entry.screens:
            if fits(node, facts):
                graph.execution.span = span
                fired = _try(entry, node, graph)
                break
        span.attempts += 1
        end = time.perf_counter()
        span.seconds, start = span.seconds + end - start, end
        if fired:
            return True
    return False


def _affected(graph: Rewriter, inputs: Sequence[ir.Value | None]) -> Iterator[ir.Node]:
    """The nodes at which the last rewrite may have made a new match, beside those it added."""
    yield from graph.rewired
    for value in inputs:  # What was shared may now be free to fuse.
        if value is not None and use_count(value) == 1:
            yield from value.consumers()


def drive(graph: Rewriter, rules: Sequence[tuple[Rule, Span]]) -> None:
    """Visits the nodes in order. The first rule that succeeds wins, and new nodes come next."""
    execution = graph.execution
    index = _Index(
        _Entry(rule, span, config.predicate_for(execution.configs, span.path))
        for rule, span in rules
    )
    depth = max((rule.depth for rule, _ in rules), default=0)
    pending = deque(node for node in graph.nodes if index[node.op_type])
    waiting = set(pending)
    budget = len(execution.rewrites) + _BUDGET_BASE + _BUDGET_PER_NODE * graph.node_count
    progress: dict[str | None, tuple[int, int]] = {}
    outer = execution.span
    while pending:
        node = pending.popleft()
        waiting.discard(node)
        if node.graph is None:
            continue
        graph.focus, inputs = node, node.inputs
        result = node.outputs[0].name if node.outputs else None
        if not _offer(node, index[node.op_type], graph):
            continue
        fewest, stalled = progress.get(result, (graph.node_count, 0))
        stalled = 0 if graph.node_count < fewest else stalled + 1
        progress[result] = min(fewest, graph.node_count), stalled
        if len(execution.rewrites) > budget or stalled > _BUDGET_PER_TENSOR:
            raise endless(outer.name, execution.rewrites[-100:])
        pending.extendleft(new for new in reversed(graph.added) if index[new.op_type])
        waiting.update(graph.added)
        frontier = list(_affected(graph, inputs))
        for _ in range(depth - 1):
            frontier = [each for each in dict.fromkeys(frontier) if each not in waiting]
            again = [each for each in frontier if index[each.op_type]]
            pending.extend(again)
            waiting.update(again)
            frontier = [reader for each in frontier for reader in each.successors()]
    execution.span = outer
    outer.status = "no rule matches any more"


def endless(name: str, latest: Sequence[Rewrite]) -> PassError:
    """The error for a loop that has spent its budget, given its latest rewrites."""
    culprits = list(dict.fromkeys(rewrite.pass_name for rewrite in latest))
    listed = " and ".join(map(repr, culprits))
    cause = "undo each other" if len(culprits) > 1 else "keeps changing its own result"
    return PassError(f"{name!r} does not come to an end: {listed} {cause}.", culprits[0])


class RuleSet(Pass):
    """Applies many rules in one traversal. At each node the first rule that succeeds wins."""

    uses_editor_only = True
    is_group = True

    def __init__(self, name: str, rules: Iterable[Rule | RuleSet | str]) -> None:
        if not isinstance(name, str):
            raise PasslabError('A rule set takes its name first: RuleSet("mine", [rules]).')
        self._take_name(name)
        self.rules: list[Rule] = []
        for item in map(as_pass, rules):
            if not isinstance(item, Rule | RuleSet):
                raise PasslabError(f"{item.name!r} is not a rule. Put it in a Manager instead.")
            self.rules += item.rules if isinstance(item, RuleSet) else [item]

    def members(self) -> Iterator[tuple[Pass, bool]]:
        return ((rule, True) for rule in self.rules)

    def snapshot(self) -> RuleSet:
        twin = copy.copy(self)
        twin.rules = list(self.rules)
        return twin

    def apply(self, graph: Rewriter) -> None:
        execution, active = graph.execution, []
        spans = [execution.open_span(rule, graph, at) for at, rule in enumerate(self.rules)]
        for rule, span in zip(self.rules, spans, strict=True):
            if reason := execution.skip_reason(rule, graph):
                span.status = reason
            else:
                active.append((rule, span))
        start = execution.now()
        drive(graph, active)
        for span in spans:  # The rules took turns. A profile shows their totals one after another.
            span.start, start = start, start + span.seconds

    def __repr__(self) -> str:
        return f"RuleSet {self.name!r}: {', '.join(rule.name for rule in self.rules)}"
