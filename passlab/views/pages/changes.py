"""Pages that step through rewrites: those of a run, of a diff, and one that went wrong."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup

from passlab.core.errors import PasslabError, VerificationError
from passlab.graph.model import load
from passlab.rewrite.records import Rewrite, Span
from passlab.rewrite.run import Run
from passlab.views.differences import Diff, by_kind
from passlab.views.graphs.rewrites import Side, is_plumbing, rewrite_diagram
from passlab.views.graphs.svg import draw
from passlab.views.markup import button, duration, join, muted, plural, table, tag, times
from passlab.views.pages.model import ModelPage
from passlab.views.pages.page import (
    Page,
    Panes,
    Request,
    checked,
    meter,
    open_page,
    sheet,
    stepper,
    tabs,
)

_MAX_EXPORTED_OF_A_KIND = 40
_SCREENFUL = 12
_MINUS = "\N{MINUS SIGN}"


def signed(change: int) -> str:
    return f"{change:+,}".replace("-", _MINUS) if change else "0"


class ChangesPage(Page):
    """The selection is the number of a rewrite, or None if there are none."""

    TABS: tuple[str, ...] = ("Changes", "Operators", "Graph")

    def __init__(self, log: Sequence[Rewrite], sides: Sequence[Side]) -> None:
        self.log, self.sides, self.tab = log, sides, self.TABS[0]
        self._computed = {name for each in log for node in each.added for name in node.outputs}
        by_pass = defaultdict(list)
        for rewrite in log:
            by_pass[rewrite.manager, rewrite.pass_name].append(rewrite)
        self.kinds = {name: by_kind(rewrites) for name, rewrites in by_pass.items()}
        firsts = (rewrites[0] for kinds in self.kinds.values() for rewrites in kinds.values())
        best = max(firsts, key=self._interest, default=None)
        self.number = best.number if best else None
        self._sheets: dict[str, Markup] = {}

    def _interest(self, rewrite: Rewrite) -> float:
        """The best rewrite to start with makes a few nodes out of a screenful that do real work."""
        working = sum(not is_plumbing(record, self.sides) for record in rewrite.removed)
        return bool(rewrite.added) * (working if working <= _SCREENFUL else 1)

    @functools.cached_property
    def graph(self) -> ModelPage:
        return ModelPage(self.sides[1].model, self.sides[1].survey)

    @property
    def selection(self) -> Any:
        return self.number

    def select(self, selection: Any) -> None:
        if not isinstance(selection, numbers.Integral) or not 1 <= int(selection) <= len(self.log):
            raise PasslabError(f"There are rewrites 1 to {len(self.log)}, and not {selection!r}.")
        self.number, self.tab = int(selection), self.TABS[0]

    def act(self, action: str, argument: str) -> None:
        if action == "step":
            self.select(int(argument))
        elif action == "tab":
            self.tab = checked("tab", argument, self.TABS)
        else:
            self.graph.act(action, argument)

    def picture(self) -> Markup | None:
        if self.number is None:
            return None
        return draw(rewrite_diagram(self.log[self.number - 1], self.sides, self._computed))

    def caption(self) -> Markup | None:
        if self.number is None:
            return None
        rewrite = self.log[self.number - 1]
        where = muted(f" in {rewrite.pass_name}") if rewrite.pass_name else None
        return tag("div", f"Rewrite {rewrite.number:,}", where, ": ", rewrite.summary)

    def chart(self) -> Markup:
        raise NotImplementedError

    def listing(self, chosen: Rewrite | None) -> Markup:
        raise NotImplementedError

    def kind_buttons(self, chosen: Rewrite) -> Iterator[Markup]:
        for kind, rewrites in self.kinds[chosen.manager, chosen.pass_name].items():
            label = tag("span", kind), muted(times(len(rewrites)))
            current = kind == chosen.summary and "true"
            yield button("step", rewrites[0].number, label, class_="pl-kind", aria_current=current)

    def _stepper(self, chosen: Rewrite) -> Markup:
        alike = self.kinds[chosen.manager, chosen.pass_name][chosen.summary]
        arrows = stepper("step", [each.number for each in alike], chosen.number, chosen.summary)
        return join(arrows, muted(f"· rewrite {chosen.number:,} of {len(self.log):,}"))

    def panes(self) -> Panes:
        chooser = tabs(self.TABS, self.tab)
        if self.tab == "Graph":
            return {**self.graph.panes(), "bar": self.bar(self.graph.tools(), chooser)}
        if self.tab != self.TABS[0]:
            if self.tab not in self._sheets:
                self._sheets[self.tab] = sheet(self.chart())
            return {"bar": self.bar(chooser), "main": self._sheets[self.tab]}
        if self.number is None:
            nothing = sheet(muted("No node changed."))
            return {"bar": self.bar(chooser), "left": self.listing(None), "main": nothing}
        chosen = self.log[self.number - 1]
        slider = {"type": "range", "min": 1, "max": len(self.log), "aria_label": "Rewrite"}
        return {
            "bar": self.bar(chooser),
            "left": self.listing(chosen),
            "top": self._stepper(chosen),
            "main": self.picture(),
            "foot": tag("input", data_do="step", **slider),
            "position": self.number,
        }

    def answers(self) -> Iterator[tuple[Request, Panes]]:
        for name in self.TABS:
            yield self.answer("tab", name)
        for kinds in self.kinds.values():
            for rewrites in kinds.values():
                for rewrite in rewrites[:_MAX_EXPORTED_OF_A_KIND]:
                    yield self.answer("step", str(rewrite.number))
        bar = self.answer("tab", "Graph")[1]["bar"]
        for request, panes in self.graph.answers():
            yield request, {**panes, "bar": bar} if "bar" in panes else panes


@open_page.register(Diff)
class DiffPage(ChangesPage):
    def __init__(self, diff: Diff) -> None:
        super().__init__(diff.log, diff.sides)
        self._diff, self._notes = diff, diff.notes
        self.title = f"{diff.before.name} → {diff.after.name}"
        self.subtitle = f"{diff.before.node_count:,} → {diff.after.node_count:,} nodes"
        self.subtitle += f" · {plural(len(diff.log), 'change')}"

    def chart(self) -> Markup:
        return self._diff.plot().svg()

    def listing(self, chosen: Rewrite | None) -> Markup:
        notes = (tag("p", note) for note in self._notes)
        return join(notes, chosen and self.kind_buttons(chosen))

    def summary(self, picture: Markup | None) -> Markup:
        rows = [(kind, len(rewrites)) for kind, rewrites in by_kind(self.log).items()]
        listed = table(["change", "times"], rows, 15) if rows else muted("No node changed.")
        return join((tag("div", note) for note in self._notes), listed, self.caption(), picture)


@open_page.register(Run)
class RunPage(ChangesPage):
    TABS = ("Rewrites", "Time", "Operators", "Graph")

    def __init__(self, run: Run) -> None:
        super().__init__(run.log, [Side(run.source), Side(run.model)])
        self._run, whole = run, run.spans[0]
        self.title = f"{whole.name} on {run.source.name}"
        self.subtitle = f"{whole.nodes_before:,} → {whole.nodes_after:,} nodes"
        self.subtitle += f" · {plural(len(run.log), 'rewrite')} · {duration(whole.seconds)}"
        totals = run.totals()
        self._passes = _timeline(totals)
        self._idle = [span for span in totals if (span.manager, span.name) not in self.kinds]
        self._most = max([1, whole.nodes_before, *(span.nodes_after for span in self._passes)])

    def select(self, selection: Any) -> None:
        """Also takes a pass, or its name, for its first rewrite."""
        if isinstance(name := getattr(selection, "name", selection), str):
            checked("pass", name, {span.name for span in self._run.spans})
            selection = next((each.number for each in self.log if each.pass_name == name), None)
            if selection is None:
                raise PasslabError(f"Pass {name!r} made no rewrite of its own in this run.")
        super().select(selection)

    def chart(self) -> Markup:
        if self.tab != "Time":
            return self._run.plot("operators").svg()
        spans = sorted(self._run.totals(), key=lambda span: -span.seconds)
        rows = ((s.name, s.seconds * 1e3, s.attempts, s.rewrites) for s in spans)
        slowest = table(["pass", "ms", "attempts", "rewrites"], rows, 12)
        return join(self._run.plot("flame").svg(), slowest)

    def _idle_note(self) -> Markup | None:
        names = ", ".join(dict.fromkeys(span.name for span in self._idle))
        count = f"{plural(len(self._idle), 'pass')} changed nothing"
        return tag("details", tag("summary", count), names, class_="pl-muted") if names else None

    def listing(self, chosen: Rewrite | None) -> Markup:
        rows: list[Any] = []
        for span in self._passes:
            key = span.manager, span.name
            first = next(iter(self.kinds[key].values()))[0]
            is_chosen = chosen is not None and key == (chosen.manager, chosen.pass_name)
            label = (
                tag("b", span.name),
                tag("span", signed(span.nodes_after - span.nodes_before)),
                meter(span.nodes_after / self._most),
                muted(f"{span.nodes_after:,} left · {duration(span.seconds)}"),
            )
            expanded = str(is_chosen).lower()
            rows.append(
                button("step", first.number, label, class_="pl-pass", aria_expanded=expanded)
            )
            rows += self.kind_buttons(chosen) if chosen and is_chosen else ()
        return join(rows, self._idle_note())

    def summary(self, picture: Markup | None) -> Markup:
        def row(span: Span) -> tuple[Any, ...]:
            (kind, rewrites), *others = self.kinds[span.manager, span.name].items()
            more = muted(f" and {plural(len(others), 'other kind')}") if others else None
            what = join(f"{kind}, {times(len(rewrites))}", more)
            count = span.nodes_after
            change, bar = count - span.nodes_before, meter(count / self._most)
            return span.name, what, change, count, bar, round(span.seconds * 1e3, 1)

        header = ["pass", "what it did", "nodes", "left", "", "ms"]
        timeline = table(header, map(row, self._passes)) if self._passes else None
        return join(timeline, self._idle_note(), self.caption(), picture)


def _timeline(totals: list[Span]) -> list[Span]:
    """The passes that changed something. One that a manager lists twice gets one row."""
    rows: dict[tuple[str, ...], list[Span]] = defaultdict(list)
    for span in totals:
        if span.changed:
            rows[span.path].append(span)
    count, merged = totals[0].nodes_before if totals else 0, []
    for spans in rows.values():
        after = count + sum(span.nodes_after - span.nodes_before for span in spans)
        seconds = sum(span.seconds for span in spans)
        merged.append(
            dataclasses.replace(spans[0], nodes_before=count, nodes_after=after, seconds=seconds)
        )
        count = after
    return merged


@open_page.register(VerificationError)
class FailurePage(Page):
    """The rewrite that a failed verification blames."""

    is_interactive = False

    def __init__(self, error: VerificationError) -> None:
        self._error = error
        self.title = f"{error.pass_name or 'A pass'} made the model wrong"
        if error.rewrite is not None:
            self.subtitle = f"rewrite {error.rewrite.number:,}: {error.rewrite.summary}"

    def picture(self) -> Markup | None:
        error = self._error
        sides = [] if error.model is None else [Side(load(error.model))]
        return None if error.rewrite is None else draw(rewrite_diagram(error.rewrite, sides))

    def summary(self, picture: Markup | None) -> Markup:
        return join(picture, tag("p", str(self._error)))
