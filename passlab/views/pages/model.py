"""The explorer of one model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from markupsafe import Markup

from passlab.core.errors import PasslabError
from passlab.graph.model import Model
from passlab.views.graphs.diagram import Box
from passlab.views.graphs.hierarchy import Group, key_of, nodes_of
from passlab.views.graphs.outline import OPEN_BOXES, Outline
from passlab.views.graphs.survey import Survey, node_key, tensor_key
from passlab.views.markup import button, join, muted, plural, size, tag
from passlab.views.pages import details
from passlab.views.pages.page import Page, Panes, Request, checked, open_page

_MAX_EXPORTED_PICTURES = 120
_HINT = "Click a box for details. Double-click a module to open or close it."


@open_page.register(Model)
class ModelPage(Page):
    def __init__(
        self, model: Model, survey: Survey | None = None, budget: int = OPEN_BOXES
    ) -> None:
        self.survey, self._budget = survey or Survey.of(model), budget
        self.title = model.name
        self.subtitle = f"{plural(model.node_count, 'node')} · opset {model.opset}"
        self.subtitle += f" · {size(model.weight_bytes)} of weights"
        self._nodes = {node_key(node): node for node in self.survey.nodes}
        self._tensors = {tensor_key(v): v for v in (*self.survey.outputs, *self.survey.inputs)}
        self._index = [[key, node.op_type] for key, node in self._nodes.items()]
        self.keys: list[str] = []
        self._start_over(plumbing=False)

    def _start_over(self, plumbing: bool) -> None:
        self.outline = Outline(
            self.survey, plumbing=plumbing, budget=self._budget, path_of=self.path
        )
        self._drawn: tuple[Any, Markup] | None = None

    def path(self, node: ir.Node) -> tuple[str, ...]:
        return self.survey.path(node)

    def mark(self, box: Box, nodes: list[ir.Node]) -> None:
        """Lets a subclass highlight the box that stands for these nodes."""

    def redraw(self) -> None:
        self._drawn = None

    @property
    def selection(self) -> Any:
        """The names of the selected nodes. A selected module stands for its nodes."""
        return [node.name for key in self.keys for node in self.nodes_at(key)]

    def select(self, selection: Any) -> None:
        names = (
            [selection] if isinstance(selection, str) else () if selection is None else selection
        )
        if not hasattr(names, "__iter__"):
            raise PasslabError("The selection of a graph is a node's name, or a list of them.")
        by_name = self.survey.by_name
        self.show([by_name[checked("node", str(name), by_name)] for name in names])

    def nodes_at(self, key: str) -> list[ir.Node]:
        """The nodes that a box or frame stands for."""
        item = self._nodes.get(key) or self.outline.hierarchy.groups.get(key)
        return [] if item is None else nodes_of(item)

    def show(self, nodes: list[ir.Node]) -> None:
        """Selects nodes, and opens what hides them. The first gets the focus."""
        if any(node not in self.outline.hierarchy for node in nodes):
            self._start_over(plumbing=True)
        for node in reversed(nodes):
            self.outline.reveal(node)
        self.keys = list(map(node_key, nodes))

    def on_select(self, key: str) -> None:
        if key in self._nodes:
            self.show([self._nodes[key]])
        else:
            self.keys = [key] if key else []

    def on_toggle(self, key: str) -> None:
        self.on_select(key)
        if (group := self.outline.hierarchy.groups.get(key)) is not None:
            self.outline.toggle(group)
        elif key in self._nodes and self.outline.is_partial:
            self.outline.focus = self._nodes[key]

    def on_plumbing(self, _: str) -> None:
        self._start_over(not self.outline.plumbing)
        nodes = (self._nodes.get(key) for key in self.keys)
        self.show([node for node in nodes if node and node in self.outline.hierarchy])

    def on_overview(self, _: str) -> None:
        self.outline.reset()
        self.keys = []

    def picture(self) -> Markup:
        outline = self.outline
        state = frozenset(outline.opened), outline.focus
        if self._drawn is None or self._drawn[0] != state:
            self._drawn = state, outline.draw(f"The graph of {self.title}", self.mark)
        return self._drawn[1]

    def omissions(self) -> str:
        survey, notes = self.survey, []
        if self.outline.is_partial:
            notes.append("This is a part of a large graph.")
        if not self.outline.plumbing and (count := len(survey.constants | survey.arithmetic)):
            notes.append(f"Not drawn: {plural(count, 'node')} for constants and shapes.")
        return " ".join(notes)

    def summary(self, picture: Markup | None) -> Markup:
        return join(picture, tag("div", muted(self.omissions())))

    def details(self, key: str) -> Markup:
        if key in self._nodes:
            return details.node_details(self.survey, self._nodes[key])
        if key in self._tensors:
            return details.tensor_details(self.survey, self._tensors[key])
        group = self.outline.hierarchy.groups.get(key)
        return details.group_details(group, group in self.outline.opened) if group else Markup()

    def tools(self) -> Markup:
        pressed = str(self.outline.plumbing).lower()
        return join(
            tag("input", type="search", placeholder="Find a node", aria_label="Find a node"),
            button("overview", "", "Overview", class_="pl-action"),
            button(
                "plumbing", "", "Constants and shapes", class_="pl-action", aria_pressed=pressed
            ),
        )

    def panes(self) -> Panes:
        picture = self.picture()
        hint = "Double-click a box to move there." if self.outline.is_partial else _HINT
        return {
            "bar": self.bar(self.tools()),
            "main": picture,
            "right": self.details(self.keys[0]) if self.keys else "",
            "foot": muted(hint, " ", self.omissions()),
            "selected": self.keys,
            "index": self._index,
        }

    def answers(self) -> Iterator[tuple[Request, Panes]]:
        """The overview, and then as few pictures as it takes to show every node once."""
        request, overview = self.answer("overview", "")
        yield request, overview
        yield ("select", ""), {"right": "", "selected": []}
        pictures: dict[str, Panes] = {}
        count, hierarchy = 0, self.outline.hierarchy
        for node in (None, *hierarchy.root.nodes):
            if node is None or (node_key(node) not in pictures and count < _MAX_EXPORTED_PICTURES):
                self.outline.reset()
                if node is not None:
                    self.outline.reveal(node)
                    self.outline.focus = node
                count, panes = count + 1, self.panes()
                for unit in self.outline.shown:
                    if isinstance(unit, ir.Node):
                        pictures.setdefault(node_key(unit), panes)
        self.outline.reset()
        for key in (*self._nodes, *self._tensors, *hierarchy.groups):
            place = {"main": pictures[key]["main"]} if key in pictures else {}
            yield ("select", key), {**place, "right": self.details(key), "selected": [key]}
        for key, group in hierarchy.groups.items():
            yield ("toggle", key), self._exported_toggle(group, pictures) or overview

    def _exported_toggle(self, group: Group, pictures: dict[str, Panes]) -> Panes | None:
        if group in self.outline.opened:
            return None
        found = next(filter(None, (pictures.get(key_of(node)) for node in group.nodes)), None)
        return found and {**found, "selected": [group.key]}
