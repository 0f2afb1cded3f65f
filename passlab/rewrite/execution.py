"""One run in progress: the configs in force, the log, and the observers to tell."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from passlab.core import dims
from passlab.core.errors import (
    DeviceError,
    InputError,
    ModelError,
    OutputError,
    PassError,
    VerificationError,
)
from passlab.graph.editor import NodeRecord
from passlab.graph.shapes import declared
from passlab.graph.structure import describe
from passlab.rewrite import config, direct_edits
from passlab.rewrite.config import PassConfig
from passlab.rewrite.records import Rewrite, Span
from passlab.rewrite.terms import Declined
from passlab.rewrite.vetting import Invalid

if TYPE_CHECKING:
    from passlab.rewrite.observers import Observer
    from passlab.rewrite.passes import Pass
    from passlab.rewrite.rewriter import Rewriter


class LimitReached(BaseException):
    """Ends a run at a chosen rewrite. A pass's own `except Exception` does not catch it."""


class Execution:
    def __init__(
        self, observers: Sequence[Observer] = (), validate: bool = True, limit: int | None = None
    ) -> None:
        self.observers, self.validate, self.limit = observers, validate, limit
        self.rewrites: list[Rewrite] = []
        self.spans: list[Span] = []
        self.configs: list[PassConfig] = []
        self.veto: config.Predicate | None = None
        self.watches: list[direct_edits.Watch] = []
        self.failed_at = ""  # The name of the node at which a pass made the model invalid.
        self._start = time.perf_counter()
        self.span = Span((), 0, 0, 0, 0, 0)

    def now(self) -> float:
        return time.perf_counter() - self._start

    def open_span(self, item: Pass, graph: Rewriter, position: int = 0) -> Span:
        path, nodes, done = (*self.span.path, item.name), graph.node_count, len(self.rewrites)
        span = Span(path, self.now(), nodes, nodes, done, done, item.is_group, item=item)
        span.place = (*self.span.place, position)
        self.spans.append(span)
        return span

    def skip_reason(self, item: Pass, graph: Rewriter, enabled: bool = True) -> str | None:
        if not config.is_enabled(self.configs, item.name, enabled and item.enabled_by_default):
            return "disabled"
        if item.needs_opset > graph.opset and not graph.any_opset:
            return f"skipped: it needs opset {item.needs_opset}"
        if item.needs_static_shapes:
            shapes = (graph.given_inputs.get(v.name) or declared(v) for v in graph.ir.graph.inputs)
            if not all(dims.is_static(fact.shape) for fact in shapes):
                return "skipped: it needs static shapes"
        return None

    def run(self, item: Pass, graph: Rewriter, enabled: bool = True, position: int = 0) -> bool:
        """Runs a pass, unless it is switched off. Returns whether it changed the graph."""
        span = self.open_span(item, graph, position)
        if reason := self.skip_reason(item, graph, enabled):
            span.status = reason
            return False
        graph.refresh_facts()
        graph.positions.forget()
        for observer in self.observers:
            observer.before_pass(span, graph)
        span.start = self.now()
        with self._inside(span), self.blaming(graph):
            if item.uses_editor_only:
                item.apply(graph)
            else:
                with direct_edits.watching(graph):
                    item.apply(graph)
        span.seconds = self.now() - span.start
        span.nodes_after, span.last_rewrite = graph.node_count, len(self.rewrites)
        span.rewrites = span.last_rewrite - span.first_rewrite
        for observer in self.observers:
            observer.after_pass(span, graph)
        return span.changed

    @contextlib.contextmanager
    def _inside(self, span: Span) -> Iterator[None]:
        outer = self.span, self.veto
        self.span, self.veto = span, config.predicate_for(self.configs, span.path)
        try:
            yield
        finally:
            self.span, self.veto = outer

    @contextlib.contextmanager
    def blaming(self, graph: Rewriter) -> Iterator[None]:
        """Names the running pass and its node in whatever goes wrong."""
        graph.focus = None
        try:
            yield
        except (PassError, InputError, OutputError, DeviceError):
            raise
        except Exception as error:
            name = self.span.name
            where = f" at {describe(graph.focus)}" if graph.focus is not None else ""
            if isinstance(error, Invalid | ModelError):
                self.failed_at = (graph.focus and graph.focus.name) or ""
                message = f"Pass {name!r} made an invalid model{where}: {error}."
                raise VerificationError(message, name) from None
            if isinstance(error, Declined):
                self.span.status = f"declined: {error}"
                return
            message = f"Pass {name!r} failed{where}: {type(error).__name__}: {error}"
            raise PassError(message, name) from error

    def record(
        self,
        node: str,
        removed: tuple[NodeRecord, ...],
        added: tuple[NodeRecord, ...],
        graph: Any,
    ) -> None:
        span = self.span
        rewrite = Rewrite(len(self.rewrites) + 1, span.name, span.manager, node, removed, added)
        self.rewrites.append(rewrite)
        for watch in self.watches:
            watch.note_logged_edit()
        for observer in self.observers:
            observer.after_rewrite(rewrite, graph)
        if rewrite.number == self.limit:
            raise LimitReached
