"""A rule: its pattern, and where it matches or nearly matches in a model."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir
from markupsafe import Markup

from passlab.graph.model import Model
from passlab.rewrite.rules import Rule
from passlab.rewrite.terms import AnyOf, parts
from passlab.views.graphs.diagram import Box
from passlab.views.graphs.outline import Outline
from passlab.views.graphs.patterns import pattern_diagram
from passlab.views.graphs.svg import draw, standalone
from passlab.views.markup import button, image, join, muted, plural, table, tag, times
from passlab.views.pages.model import ModelPage
from passlab.views.pages.page import Page, Panes, Request, open_page, section, stepper, tabs

_MAX_EXPORTED_OF_A_KIND = 12
_TABS = ("Model", "Pattern", "All forms")
_CONTEXT_BOXES = 7
_MAX_UNTANGLED_BOXES = 10


def _docstring(rule: Rule) -> Markup:
    paragraphs = inspect.cleandoc(rule.__doc__ or "").split("\n\n")
    return join(tag("p", paragraph) for paragraph in paragraphs if paragraph)


class RulePage(Page):
    is_interactive = False

    def __init__(self, rule: Rule) -> None:
        self._rule, self.title = rule, rule.name
        self.subtitle = "rule" if rule.enabled_by_default else "rule, disabled by default"
        self._whole = pattern_diagram(rule.patterns)
        has_choices = any(isinstance(part, AnyOf) for each in rule.patterns for part in parts(each))
        self._is_tangled = has_choices and len(self._whole.boxes) > _MAX_UNTANGLED_BOXES

    def picture(self) -> Markup:
        return draw(pattern_diagram(self._rule.patterns, all_forms=not self._is_tangled))

    def summary(self, picture: Markup | None) -> Markup:
        if not self._is_tangled:
            return join(_docstring(self._rule), picture)
        whole = image(standalone(draw(self._whole)), "All forms of the pattern")
        more = tag("details", tag("summary", "All forms"), whole)
        return join(_docstring(self._rule), picture, more)


class _Place(NamedTuple):
    """A match with what it becomes, or the node at which a near miss fails with the reason."""

    nodes: list[ir.Node]
    text: str
    is_match: bool


class MatchesPage(ModelPage):
    def __init__(self, rule: Rule, model: Model) -> None:
        super().__init__(model)
        self._rule, self._tab, by_name = rule, "Model", self.survey.by_name
        self._matches = [
            _Place(
                [by_name[name] for name in row.nodes or [row.node]], f"becomes {row.becomes}", True
            )
            for row in rule.matches(model).itertuples()
        ]
        self._matched = {node for place in self._matches for node in place.nodes}
        # Each node inside a match is also a place where the pattern does not start.
        self._misses = [
            _Place([by_name[row.node]], row.reason, False)
            for row in rule.why_not(model).itertuples()
            if by_name[row.root] not in self._matched
        ]
        self._places = [*self._matches, *self._misses]
        self._kinds: dict[tuple[bool, str], list[int]] = {}
        for position, place in enumerate(self._places):
            self._kinds.setdefault((place.is_match, place.text), []).append(position)
        self._roots = {place.nodes[0] for place in self._matches}
        self._position: int | None = None
        self._keys_of_place = self.keys
        self.title = f"{rule.name} on {model.name}"
        counts = plural(len(self._matches), "match"), plural(len(self._misses), "near miss")
        self.subtitle = " · ".join(counts)
        if self._places:
            self.on_place("0")

    @property
    def _chosen(self) -> _Place | None:
        return None if self._position is None else self._places[self._position]

    def mark(self, box: Box, nodes: list[ir.Node]) -> None:
        chosen, is_module = self._chosen, "module" in box.style
        if chosen and not chosen.is_match and chosen.nodes[0] in nodes:
            box.style, box.badge = f"{box.style} miss", f"✗ {chosen.text[:60]}"
        elif is_module and (count := sum(node in self._roots for node in nodes)):
            box.badge = f"✓ {plural(count, 'match')}"
        elif not is_module and nodes[0] in self._matched:
            box.style, box.title = f"{box.style} match", f"✓ {box.title}"

    def on_place(self, position: str) -> None:
        self._position, self._tab = int(position), "Model"
        self.outline.reset()
        self.show([n for n in self._places[self._position].nodes if n not in self.survey.constants])
        self._keys_of_place = self.keys
        self.redraw()

    def on_tab(self, name: str) -> None:
        self._tab = name

    def _buttons(self, is_match: bool) -> Iterator[Markup]:
        for (kind, text), positions in self._kinds.items():
            if kind == is_match:
                label = tag("span", text), muted(times(len(positions)))
                current = self._position in positions and "true"
                yield button("place", positions[0], label, class_="pl-kind", aria_current=current)

    def panes(self) -> Panes:
        chooser = tabs(_TABS, self._tab)
        left = join(
            _docstring(self._rule),
            section("Matches", self._buttons(True)),
            section("Near misses, nearest first", self._buttons(False)),
        )
        if self._tab != "Model":
            pattern = pattern_diagram(self._rule.patterns, all_forms=self._tab == "All forms")
            return {"bar": self.bar(chooser), "left": left, "main": draw(pattern)}
        panes = {**super().panes(), "bar": self.bar(self.tools(), chooser), "left": left}
        if self._position is not None:
            place = self._places[self._position]
            alike = self._kinds[place.is_match, place.text]
            panes["top"] = stepper("place", alike, self._position, place.text)
        # Until a box is clicked, the list says all that details would, and the graph gets the room.
        return {**panes, "right": ""} if self.keys is self._keys_of_place else panes

    def still_picture(self) -> Markup:
        """Only the surroundings of the chosen place, since a still cannot pan there."""
        if self._chosen is None:
            return self.picture()
        outline = Outline(self.survey, plumbing=self.outline.plumbing)
        nodes = [node for node in self._chosen.nodes if node in outline.hierarchy]
        for node in reversed(nodes):
            outline.reveal(node)
        return draw(outline.diagram(self.title, self.mark, 2 * (_CONTEXT_BOXES + len(nodes))))

    def summary(self, picture: Markup | None) -> Markup:
        rows = (
            (f"{'✓' if is_match else '✗'} {text}", len(alike), self._places[alike[0]].nodes[0].name)
            for (is_match, text), alike in self._kinds.items()
        )
        listed = table(["outcome", "times", "first at"], rows, 6) if self._places else None
        return join(_docstring(self._rule), listed, picture)

    def answers(self) -> Iterator[tuple[Request, Panes]]:
        for positions in self._kinds.values():
            yield from (self.answer("place", str(p)) for p in positions[:_MAX_EXPORTED_OF_A_KIND])
        self._position = None
        self.redraw()
        yield from (self.answer("tab", name) for name in reversed(_TABS))
        yield from super().answers()


@open_page.register(Rule)
def _rule_page(rule: Rule, model: Model | None = None) -> Page:
    return RulePage(rule) if model is None else MatchesPage(rule, model)
