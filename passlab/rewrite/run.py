"""The Run: an optimized model, and how it came about."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import onnx

from passlab.core import hooks
from passlab.core.errors import PasslabError, unknown_name
from passlab.core.files import PathLike, write_text
from passlab.core.frames import DataFrame, frame
from passlab.graph.model import Model
from passlab.rewrite.execution import Execution
from passlab.rewrite.observers import span_row
from passlab.rewrite.passes import Pass
from passlab.rewrite.records import Rewrite, Span


class Run(hooks.Displayable):
    """`model` is the result and `source` is the input. `log` has every rewrite, in order.

    `verdict` is the outcome of `verify=True`.
    """

    verdict: Any = None

    def __init__(
        self,
        source: Model,
        model: Model,
        manager: Pass,
        spans: list[Span],
        log: list[Rewrite],
        rerun: Callable[[int], tuple[Model, Execution]],
    ) -> None:
        self.source, self.model, self.manager = source, model, manager
        self.spans, self.log = spans, log
        self._rerun = rerun

    def totals(self) -> list[Span]:
        """A span for each pass, summed over its rounds, and counting only its own work."""
        totals: dict[Any, Span] = {}
        for span in _without_inner_work(self.spans):
            if span.is_group and not span.status.startswith(("disabled", "skipped")):
                continue
            total = totals.setdefault((span.path, span.place), span)
            if total is not span:
                _add(total, span, 1)
        count = self.spans[0].nodes_before
        for total in totals.values():
            change = total.nodes_after - total.nodes_before
            total.nodes_before, total.nodes_after = count, count + change
            count += change
        return list(totals.values())

    @property
    def stats(self) -> DataFrame:
        """A row for each pass. Where passes take turns, a row has the sum of its turns."""
        return frame(map(span_row, self.totals()), list(span_row(self.spans[0])))

    @property
    def profile(self) -> DataFrame:
        """A row for each execution of a pass or manager, in order, with its depth of nesting."""
        rows = ({**span_row(s), "depth": len(s.path) - 1, "start": s.start} for s in self.spans)
        return frame(rows, [*span_row(self.spans[0]), "depth", "start"])

    @property
    def rewrites(self) -> DataFrame:
        """A row for each rewrite."""
        rows = (
            (
                *rewrite[:4],
                rewrite.summary,
                tuple(node.name for node in rewrite.removed),
                tuple(node.name for node in rewrite.added),
            )
            for rewrite in self.log
        )
        return frame(rows, [*Rewrite._fields[:4], "summary", "removed", "added"])

    def model_after(self, step: int | str | Pass) -> Model:
        """The model as it stood after a rewrite, given by number, or after a pass's last turn.

        The passes run again up to there, on a copy of the source that shares its weights.
        """
        number = self._last_rewrite_of(getattr(step, "name", step))
        if number in (0, len(self.log)):
            return self.model if number else self.source
        model, execution = self._rerun(number)
        if execution.rewrites != self.log[:number]:
            raise PasslabError(
                "The passes did something else when they ran again. To go back in a run, "
                "they must not depend on chance or on variables that have changed since."
            )
        return model

    def _last_rewrite_of(self, step: Any) -> int:
        if not isinstance(step, str):
            if not 0 <= step <= len(self.log):
                raise PasslabError(f"This run has rewrites 1 to {len(self.log)}, and not {step}.")
            return int(step)
        turns = [span for span in self.spans if span.name == step]
        if not turns:
            raise PasslabError(unknown_name("pass", step, {span.name for span in self.spans}))
        return ([span for span in turns if span.changed] or turns[:1])[-1].last_rewrite

    def to_onnx(self) -> onnx.ModelProto:
        return self.model.to_onnx()

    def save(self, path: PathLike, *, external_data: bool | None = None) -> None:
        self.model.save(path, external_data=external_data)

    def save_rewrites(self, path: PathLike) -> None:
        """Writes the rewrites to a file, for `passlab.replay`."""
        hooks.call("save_rewrites", self, path)

    def save_trace(self, path: PathLike) -> None:
        """Writes the profile in Chrome's trace format, for Perfetto or chrome://tracing."""
        events = [
            {"name": span.name, "ph": "X", "pid": 1, "tid": 1, "args": span_row(span)}
            | {"ts": span.start * 1e6, "dur": span.seconds * 1e6}
            for span in self.spans
        ]
        write_text(path, json.dumps({"traceEvents": events}))

    def plot(self, kind: str = "nodes") -> Any:
        """A matplotlib figure: "nodes" by pass, a "flame" chart of time, or "operators"."""
        return hooks.call("plot", self, kind)

    def __repr__(self) -> str:
        whole = self.spans[0]
        return (
            f"Run {whole.name!r} on {self.source.name!r}: {whole.nodes_before:,} -> "
            f"{whole.nodes_after:,} nodes, {len(self.log):,} rewrites in {whole.seconds:.2f} s"
        )


def _add(total: Span, span: Span, sign: int) -> None:
    total.seconds += sign * span.seconds
    total.rewrites += sign * span.rewrites
    total.nodes_after += sign * (span.nodes_after - span.nodes_before)
    if sign > 0:
        total.attempts += span.attempts
        total.bytes_saved += span.bytes_saved


def _without_inner_work(spans: list[Span]) -> list[Span]:
    """A pass that calls other passes is not credited with what they did."""
    own = [dataclasses.replace(span) for span in spans]
    latest: dict[tuple[str, ...], Span] = {}
    for span, copy in zip(spans, own, strict=True):
        latest[span.path] = copy
        if parent := latest.get(span.path[:-1]):
            _add(parent, span, -1)
    return own
