"""Making a run's rewrites again, on the same graph with the same or other weights.

Nothing is searched for: each pass is taken to the nodes at which it fired. It checks its own
conditions there and computes its own constants, so other weights cannot make a replay wrong.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passlab.core.files import PathLike
from passlab.core.frames import DataFrame, frame
from passlab.graph.model import ModelLike
from passlab.passes import saved_rewrites
from passlab.passes.saved_facts import SavedFacts
from passlab.passes.saved_rewrites import Record, anchor
from passlab.rewrite import direct_edits
from passlab.rewrite.manager import Manager, walk
from passlab.rewrite.matching import Matcher
from passlab.rewrite.observers import Observer
from passlab.rewrite.passes import Pass, as_pass
from passlab.rewrite.records import Rewrite, Span
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import Rule
from passlab.rewrite.run import Run

_GONE = "its node is not in the graph"


class Skipped(NamedTuple):
    """A saved rewrite that was not made. `number` is the one that it had in the saved run."""

    number: int
    pass_name: str
    node: str
    reason: str


def save_rewrites(run: Run, path: PathLike) -> None:
    saved_rewrites.write(run, path)


class Replay(Pass):
    """Makes the rewrites in a file. `passes` has those of its passes that are not built in."""

    uses_editor_only = True
    is_group = True

    def __init__(self, path: PathLike, passes: Iterable[Any] = ()) -> None:
        given = [as_pass(item) for item in passes]
        given += [inner for item in given for inner, _, _ in walk(item)]
        self.path = path
        self._passes, self._records, self._facts = saved_rewrites.read(path, given)
        self.skipped: list[Skipped] = []  # In the latest complete run.

    def apply(self, graph: Rewriter) -> None:
        try:
            graph.facts = SavedFacts(graph.ir, self._facts)
        except saved_rewrites.DAMAGE as error:
            raise saved_rewrites.damaged(self.path, error) from None
        execution, player = graph.execution, _Player(graph, self._passes)
        observers, span = execution.observers, execution.span
        execution.observers = [*observers, player]
        try:
            numbered = enumerate(self._records, 1)
            for _, turn in itertools.groupby(numbered, lambda pair: pair[1].turn):
                player.play(list(turn))
        finally:
            execution.observers = observers
        self.skipped = sorted(player.skipped)
        span.status = f"{len(self.skipped)} of {len(self._records)} rewrites skipped"


Numbered = tuple[int, Record]


class _Player(Observer):
    """After a skipped rewrite new nodes get other names, so it tracks which node is which."""

    def __init__(self, graph: Rewriter, passes: Sequence[Pass]) -> None:
        self._graph, self._passes = graph, passes
        self._nodes = {str(node.name): node for node in graph.nodes}
        self._saved_names = {name: name for name in ("", *self._nodes)}
        self._awaited: dict[Any, deque[Numbered]] = defaultdict(deque)
        self._spans: dict[Pass, Span] = {}
        self.skipped: list[Skipped] = []

    def play(self, turn: list[Numbered]) -> None:
        self._graph.refresh_facts()
        for index, records in itertools.groupby(turn, lambda pair: pair[1].item):
            item = self._passes[index]
            with self._as(item):
                if isinstance(item, Rule):
                    for numbered in records:
                        self._play_rule(item, numbered)
                else:
                    self._play_pass(item, list(records))

    @contextlib.contextmanager
    def _as(self, item: Pass) -> Iterator[None]:
        """Credits what happens in the block to a pass."""
        graph, execution = self._graph, self._graph.execution
        if item not in self._spans:
            self._spans[item] = execution.open_span(item, graph)
        outer, span = execution.span, self._spans[item]
        start, nodes, done = execution.now(), graph.node_count, len(execution.rewrites)
        execution.span = span
        with execution.blaming(graph):
            yield
        execution.span = outer
        span.seconds += execution.now() - start
        span.nodes_after += graph.node_count - nodes
        span.rewrites += len(execution.rewrites) - done
        span.last_rewrite = len(execution.rewrites)

    def _live(self, name: str) -> ir.Node | None:
        node = self._nodes.get(name)
        return node if node is not None and node.graph is not None else None

    def _play_rule(self, rule: Rule, numbered: Numbered) -> None:
        graph, name = self._graph, numbered[1].node
        self._awaited[name].append(numbered)
        node, reason = self._live(name), _GONE
        if node is not None and not graph.allows(node):
            reason = graph.declined
        elif node is not None:
            matcher = Matcher(graph.facts, explain=True)
            if proposal := rule.propose(node, graph, matcher):
                graph.substitute(*proposal)
            reason = matcher.miss.reason if matcher.miss else "its pattern does not match"
        self._skip_awaited(reason)

    def _play_pass(self, item: Pass, records: list[Numbered]) -> None:
        graph, execution = self._graph, self._graph.execution
        wanted = {name for _, record in records for name in (record.node, *record.nearby)}
        for numbered in records:
            self._awaited[numbered[1].node].append(numbered)

        def is_wanted(node: ir.Node) -> bool:
            return self._saved_names.get(node.name or "") in wanted

        veto = execution.veto
        graph.only = is_wanted
        execution.veto = lambda node: not is_wanted(node) or bool(veto and veto(node))
        with contextlib.nullcontext() if item.uses_editor_only else direct_edits.watching(graph):
            item.apply(graph)
        graph.only, execution.veto = None, veto
        self._skip_awaited("its condition no longer holds")

    def _skip_awaited(self, reason: str) -> None:
        for name, records in self._awaited.items():
            for number, record in records:
                why = reason if self._live(name) or not name else _GONE
                self.skipped.append(Skipped(number, self._passes[record.item].name, name, why))
        self._awaited.clear()

    def after_rewrite(self, rewrite: Rewrite, graph: Rewriter) -> None:
        name = anchor(rewrite, graph)
        if awaited := self._awaited.get(self._saved_names.get(name)):
            for saved, node in zip(awaited.popleft()[1].added, graph.added, strict=False):
                self._nodes[saved], self._saved_names[str(node.name)] = node, saved


class ReplayedRun(Run):
    """The run of a replay. `skipped` has the saved rewrites that it did not make."""

    def __init__(self, run: Run, skipped: Sequence[Skipped]) -> None:
        vars(self).update(vars(run))
        self._skipped = skipped

    @property
    def skipped(self) -> DataFrame:
        return frame(self._skipped, list(Skipped._fields))

    def __repr__(self) -> str:
        return f"{super().__repr__()}, {len(self._skipped):,} skipped"


def replay(
    model: ModelLike,
    path: PathLike,
    *,
    passes: Iterable[Any] = (),
    transposes: bool = False,
    verify: bool = False,
) -> ReplayedRun:
    """Makes the rewrites that `Run.save_rewrites` wrote to `path`, and skips those that fail.

    `passes` has the passes of your own that the file names. `transposes=True` makes this the
    minimal pipeline, which runs the transpose optimizer afterwards.
    """
    step = Replay(path, passes)
    manager = Manager("replayed", [step])
    if transposes:
        from passlab.passes.transposes import optimize_transposes

        manager.add(optimize_transposes)
    return ReplayedRun(manager.run(model, verify=verify), step.skipped)
