"""Rules: a pattern, and a function that returns what replaces it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passlab.core import hooks
from passlab.core.errors import PasslabError
from passlab.core.frames import DataFrame
from passlab.graph.model import ModelLike
from passlab.rewrite.config import name_of
from passlab.rewrite.drafting import Draft
from passlab.rewrite.matching import Matcher
from passlab.rewrite.passes import Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.screening import NodeScreen, screen
from passlab.rewrite.terms import Capture, Declined, Tensor, Term, parts, root_calls, root_types

# Beside its captures, a rule may ask for the match's root node and for the graph.
_EXTRAS = ("node", "graph")
# Outranks any miss of the pattern itself: the whole of it matched.
_DECLINED_WEIGHT = 1000


class Proposal(NamedTuple):
    """A match that the rule and the driver have accepted, and that is not yet in the graph."""

    pairs: list[tuple[ir.Value, ir.Value]]
    draft: Draft
    before: ir.Node


class Rule(Pass, hooks.Displayable):
    uses_editor_only = True

    def __init__(
        self,
        patterns: Sequence[Any],
        function: Callable[..., Any],
        enabled: bool = True,
        tolerance: float = 0.0,
        examples: Sequence[Any] = (),
        needs_opset: int = 0,
    ) -> None:
        self.needs_opset = needs_opset
        self.patterns, self.function = tuple(patterns), function
        self.enabled_by_default, self.tolerance, self.examples = enabled, tolerance, examples
        self.__doc__ = function.__doc__
        self._take_name(name_of(function))
        everything = [part for pattern in patterns for part in parts(pattern)]
        self.capture_names = list(
            dict.fromkeys(part.name for part in everything if isinstance(part, Capture))
        )
        self.root_types = root_types(patterns[0])
        self._screens: dict[str, list[NodeScreen]] = {}
        self._parameters = self._check_parameters()

    @functools.cached_property
    def depth(self) -> int:
        """How many nodes deep the pattern reaches."""
        return _depth(self.patterns)

    def _check_parameters(self) -> list[str]:
        names: list[str] = []
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                return list(dict.fromkeys(names + self.capture_names))
            if name in self.capture_names or name in _EXTRAS:
                names.append(name)
            elif parameter.default is parameter.empty:
                raise PasslabError(
                    f"Rule {self.name!r} takes {name!r}, but its pattern captures only "
                    f"{', '.join(self.capture_names) or 'nothing'}."
                )
        return names

    def screens(self, op_type: str) -> list[NodeScreen]:
        """Quick tests, of which a node of this operator must pass one if it is to match."""
        if op_type not in self._screens:
            calls = root_calls(self.patterns[0])
            fitting = [screen(c) for c in calls if c is not None and c.op_type == op_type]
            self._screens[op_type] = [lambda *_: True] if None in calls else fitting
        return self._screens[op_type]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_screens": {}}

    def propose(
        self,
        node: ir.Node,
        graph: Rewriter,
        matcher: Matcher,
        admit: Callable[[Matcher], bool] = lambda _: True,
    ) -> Proposal | None:
        """The first way to rewrite at `node`. `matcher` is left holding that match."""
        for olds in self._matches(node, matcher):
            if not admit(matcher):
                continue
            given = {"node": node, "graph": graph, **dict.fromkeys(self.capture_names)}
            given.update(matcher.captures)
            try:
                replacement = self.function(**{name: given[name] for name in self._parameters})
                if replacement is None:
                    raise Declined("the rule returned None")
                constants = [v for name, v in matcher.constants.items() if name in matcher.captures]
                return Proposal(*graph.prepare(olds, replacement, matcher.nodes, constants))
            except Declined as declined:
                matcher.fail(node, declined.__str__, _DECLINED_WEIGHT)
        return None

    def _matches(self, node: ir.Node, matcher: Matcher) -> Iterator[list[ir.Value]]:
        first, *others = self.patterns
        for value in matcher.root(first, node):
            if others:
                yield from self._with_siblings(others, [value], matcher)
            else:
                yield list(node.outputs) if value is node.outputs[0] else [value]

    def _with_siblings(
        self, patterns: Sequence[Any], found: list[ir.Value], matcher: Matcher
    ) -> Iterator[list[ir.Value]]:
        """Finds the other roots of a pattern among the readers of what has been captured."""
        if not patterns:
            yield found
            return
        values = [item.ir for item in matcher.captures.values() if isinstance(item, Tensor)]
        for _ in range(self.depth):
            readers = dict.fromkeys(node for value in values for node in value.consumers())
            for node in readers:
                for value in matcher.root(patterns[0], node):
                    if value not in found and value.graph is found[0].graph:
                        yield from self._with_siblings(patterns[1:], [*found, value], matcher)
            values = [value for node in readers for value in node.outputs]

    def apply(self, graph: Rewriter) -> None:
        from passlab.rewrite.driver import drive

        drive(graph, [(self, graph.execution.span)])

    def matches(self, model: ModelLike) -> DataFrame:
        """A row for each place where this rule would fire."""
        from passlab.rewrite.explaining import matches

        return matches(self, model)

    def why_not(self, model: ModelLike) -> DataFrame:
        """A row for each place where this rule nearly fires, nearest first, with the reason."""
        from passlab.rewrite.explaining import misses

        return misses(self, model)

    def check(self, **options: Any) -> Any:
        """Tries this rule on graphs built from its own pattern. Truthy if it fired and held.

        The options are `cases` (200), `seed`, `examples` (as for `rule`) and `tolerance`.
        """
        return hooks.call("check_rule", self, **options)

    def __repr__(self) -> str:
        return f"Rule {self.name!r}: {', '.join(map(repr, self.patterns))}\n{self.summary}".strip()


def _depth(patterns: Sequence[Any]) -> int:
    depth = 0
    while calls := {
        call for pattern in patterns for call in root_calls(pattern) if call is not None
    }:
        depth, patterns = depth + 1, [each for call in calls for each in call.inputs]
    return depth


def rule(
    *patterns: Any,
    enabled: bool = True,
    tolerance: float = 0.0,
    examples: Sequence[Any] = (),
    needs_opset: int = 0,
) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a rule of a function that takes the pattern's captures and returns the replacement.

    Several patterns must match together, sharing their captures, and get a result each. With
    `enabled=False` the rule runs only where a config enables it. A lossy rule states the relative
    error that it may cause as its `tolerance`. `examples` help `check` where chance does not lead
    to a match: each is a model, a graph in ONNX's text format, or a dict that gives some of the
    captures a shape (as a tuple) or a value. The driver declines a result that is too new for the
    model in any case, and `needs_opset` spares it the matching.
    """
    if not patterns or not all(isinstance(pattern, Term) for pattern in patterns):
        raise PasslabError("@rule needs a pattern, as in @rule(op.Relu(op.Relu(var.x))).")
    return lambda function: Rule(patterns, function, enabled, tolerance, examples, needs_opset)
