"""A manager's passes, with a checkbox for each that is bound to its config."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from passlab.core.errors import PasslabError
from passlab.graph.model import Model
from passlab.rewrite.config import name_of
from passlab.rewrite.manager import Manager, walk
from passlab.rewrite.passes import Pass
from passlab.rewrite.run import Run
from passlab.views.markup import button, duration, join, muted, table, tag
from passlab.views.pages.changes import signed
from passlab.views.pages.page import Page, Panes, checked, open_page, sheet

_MAX_ROWS = 400


class ManagerPage(Page):
    """The selection is the names of the passes that would run. With a model, `run` is the
    result of the latest choice."""

    def __init__(self, manager: Manager, model: Model | None = None) -> None:
        self._manager, self._model = manager, model
        self.title = manager.name if model is None else f"{manager.name} on {model.name}"
        self.run: Run | None = None
        self._first_count: int | None = None
        self._rerun()

    @property
    def selection(self) -> Any:
        return list(dict.fromkeys(item.name for item, _, on in walk(self._manager) if on))

    def select(self, selection: Any) -> None:
        """The groups around a selected pass are enabled with it."""
        items = [selection] if isinstance(selection, str | Pass) else selection or ()
        known = {item.name for item, _, _ in walk(self._manager)}
        wanted = {checked("pass", name_of(item), known) for item in items}
        for item, _, _ in walk(self._manager):
            if any(inner.name in wanted for inner, _, _ in walk(item)):
                wanted.add(item.name)
        self._manager.config.enable(*wanted)
        self._manager.config.disable(*known - wanted)
        self._rerun()

    def on_enable(self, name: str) -> None:
        self._manager.config.enable(name)
        self._rerun()

    def on_disable(self, name: str) -> None:
        self._manager.config.disable(name)
        self._rerun()

    def on_rerun(self, _: str) -> None:
        self._rerun()

    def catch_up(self) -> bool:
        """A run may be long, so after a change from Python it waits to be asked for."""
        if self._states == list(walk(self._manager)):
            return False
        self._forget_run("The passes have changed since the last run.")
        return True

    def _forget_run(self, reason: str) -> None:
        self._states = list(walk(self._manager))
        states = [on for item, _, on in self._states if not item.is_group]
        self.subtitle = f"{sum(states)} of {len(states)} passes on"
        self.run, self._failure = None, reason

    def _rerun(self) -> None:
        self._forget_run("The run was interrupted.")
        if self._model is None:
            return
        try:
            self.run = self._manager.run(self._model)
        except PasslabError as error:
            self._failure = str(error)
            return
        whole = self.run.spans[0]
        self.subtitle += f" · {whole.nodes_before:,} → {whole.nodes_after:,} nodes"
        if self._first_count is None:
            self._first_count = whole.nodes_after
        elif change := whole.nodes_after - self._first_count:
            self.subtitle += f" ({signed(change)} against the first run)"
        self.subtitle += f" · {duration(whole.seconds)}"

    def _rows(self) -> Iterator[tuple[Pass, int, bool, bool, str]]:
        """Each pass with its depth, whether it is on, whether its group is, and its effect."""
        changes: Counter[tuple[str, ...]] = Counter()
        for span in self.run.spans if self.run else ():
            if span.changed:
                changes[span.path[1:]] += span.nodes_after - span.nodes_before
        around: list[tuple[str, bool]] = []
        for item, depth, on in walk(self._manager):
            around[depth - 1 :] = [(item.name, on)]
            path = tuple(name for name, _ in around)
            effect = signed(changes[path]) if path in changes else ""
            yield item, depth, on, all(each for _, each in around[:-1]), effect

    def picture(self) -> Markup | None:
        return self.run.plot("operators").svg() if self.run else None

    def summary(self, picture: Markup | None) -> Markup:
        def row(item: Pass, depth: int, on: bool, _: bool, effect: str) -> list[Any]:
            indent = "\N{EM SPACE}" * 2 * (depth - 1)
            name = tag("b", item.name) if item.is_group else item.name
            label = tag("span", indent, "☑ " if on else "☐ ", name, class_="pl-nowrap")
            return [label, *([effect] if self.run else []), _about(item)]

        header = ["pass", *(["nodes"] if self.run else []), ""]
        listed = table(header, (row(*each) for each in self._rows()), _MAX_ROWS)
        return join(tag("div", listed, class_="pl-picture"), picture)

    def panes(self) -> Panes:
        def row(at: int, item: Pass, depth: int, on: bool, group_on: bool, effect: str) -> Markup:
            box = {"type": "checkbox", "data_id": at, "checked": on, "disabled": not group_on}
            return tag(
                "label",
                tag("input", data_with=item.name, aria_label=item.name, **box),
                tag("b" if item.is_group else "span", item.name),
                muted(_about(item) if self._model is None else ""),
                tag("span", effect),
                class_="pl-check",
                style=f"padding-left:{16 * depth - 8}px",
                title=_about(item) or None,
            )

        tree = join(row(at, *each) for at, each in enumerate(self._rows()))
        if self._model is None:
            return {"bar": self.bar(), "main": sheet(tree)}
        again = button("rerun", "", "Run again", class_="pl-action")
        effect = self.picture() or join(tag("p", self._failure, role="alert"), again)
        return {"bar": self.bar(), "left": tree, "main": sheet(effect)}


def _about(item: Pass) -> str:
    if item.is_group:
        return "repeats until nothing changes" if getattr(item, "repeat", False) else ""
    return item.summary


@open_page.register(Pass)
def _manager_page(item: Pass, model: Model | None = None) -> Page:
    return ManagerPage(item if isinstance(item, Manager) else Manager(item.name, [item]), model)
