"""Which modules are open, and the diagram that results."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator

import onnx_ir as ir
from markupsafe import Markup

from passlab.rewrite.records import counted
from passlab.views.graphs import svg
from passlab.views.graphs.diagram import Box, Diagram, Frame
from passlab.views.graphs.hierarchy import Group, Hierarchy, PathOf, key_of, nodes_of
from passlab.views.graphs.layout import QUICK_SIZE, LayoutError
from passlab.views.graphs.survey import TIMES, Survey, style_of, tensor_key, type_text
from passlab.views.markup import plural, size

OPEN_BOXES = 48  # Modules open by themselves while they show no more than this.
_OVERVIEW_SHARE = 0.35
MAX_BOXES = 160  # Beyond this, a picture shows the neighbourhood of its focus.
_MAX_ARROW_RANKS = 14
_LINE = 44  # Characters.

Item = Group | ir.Node
Unit = Group | ir.Node | tuple[str, ir.Value]  # An "input" or "output" of the graph is a pair.
Links = dict[tuple[Unit, Unit], None]
# Changes the box that stands for some nodes, to highlight them.
Marker = Callable[[Box, list[ir.Node]], None]


class Outline:
    def __init__(
        self,
        survey: Survey,
        *,
        plumbing: bool = False,
        budget: int = OPEN_BOXES,
        path_of: PathOf | None = None,
    ) -> None:
        self.survey, self.plumbing, self._budget = survey, plumbing, budget
        nodes = [node for node in survey.nodes if plumbing or not survey.is_plumbing(node)]
        self.hierarchy = Hierarchy(survey, nodes, path_of or survey.path)
        self.opened: set[Group] = set()
        self.shown: set[Unit] = set()  # What the latest picture has a box for.
        self.is_partial = False
        self.reset()

    def reset(self) -> None:
        """Shows all of a small graph, and the architecture of a large one."""
        root = self.hierarchy.root
        self.opened.clear()
        self.focus: Item | None = None
        if len(root.nodes) <= self._budget:
            self.opened.update(group for group in root.groups() if not group.repeats)
        else:
            self._open(root, round(self._budget * _OVERVIEW_SHARE))

    def _open(self, group: Group, budget: int) -> None:
        """Opens a group, and then the largest module in sight for as long as that fits."""
        count = 1
        closed = [group]
        while closed:
            largest = max(closed, key=lambda each: len(each.nodes))
            count += len(largest.children) - 1
            if count > budget and largest is not group:
                return
            self.opened.add(largest)
            closed.remove(largest)
            inner = largest.children if largest.repeats < 2 else ()
            closed += [each for each in inner if isinstance(each, Group) and not each.is_aside]

    def toggle(self, group: Group) -> None:
        if group in self.opened:
            self.opened.difference_update(group.groups())
        else:
            self._open(group, self._budget)
        self.focus = group

    def reveal(self, item: Item) -> None:
        for group in reversed(list(self.hierarchy.ancestors(item))):
            if group not in self.opened:
                self._open(group, self._budget)
        if item not in self.shown and item not in self.opened:
            self.focus = item

    def draw(self, description: str, mark: Marker | None = None) -> Markup:
        """If Graphviz takes too long, the picture shrinks to a neighbourhood of the focus."""
        try:
            return svg.draw(self.diagram(description, mark, max(MAX_BOXES, self._budget * 3 // 2)))
        except LayoutError:
            limit = QUICK_SIZE // 3
            while True:
                diagram = self.diagram(description, mark, limit)
                if len(diagram.boxes) + len(diagram.arrows) <= QUICK_SIZE:
                    return svg.draw(diagram)
                limit //= 2

    def diagram(self, description: str, mark: Marker | None, limit: int) -> Diagram:
        survey, items = self.survey, list(self._items(self.hierarchy.root))
        units: list[Unit] = [*(("input", value) for value in survey.inputs), *items]
        units += [("output", value) for value in survey.outputs]
        homes: dict[ir.Node | None, Item] = {n: item for item in items for n in nodes_of(item)}
        links = self._links(homes)
        self.is_partial = len(units) > limit
        if self.is_partial:
            start = homes.get(nodes_of(self.focus)[0]) if self.focus is not None else None
            near = _neighbourhood(units, links, start or units[0], limit // 2)
            units = [unit for unit in units if unit in near]
        self.shown = set(units)
        beyond = Counter(a if a in self.shown else b for a, b in links if {a, b} - self.shown)
        diagram, places = Diagram(description), {}
        for unit in units:
            box = self._box(unit)
            if beyond[unit]:
                box.badge = f"⋯ {plural(beyond[unit], 'more link')}"
            if mark is not None and not isinstance(unit, tuple):
                mark(box, nodes_of(unit))
            places[unit] = diagram.add(box)
        diagram.arrows = [(places[a], places[b]) for a, b in links if a in places and b in places]
        members = self._members(self.hierarchy.root, places)
        diagram.frames = [each for each in members if isinstance(each, Frame)]
        if len(diagram.boxes) + len(diagram.arrows) > QUICK_SIZE:
            _cut_long_arrows(diagram)
        return diagram

    def _items(self, group: Group) -> Iterator[Item]:
        for child in group.children:
            if isinstance(child, Group) and child in self.opened:
                yield from self._items(child)
            else:
                yield child

    def _links(self, homes: dict[ir.Node | None, Item]) -> Links:
        survey, inputs = self.survey, set(self.survey.inputs)
        readers: list[tuple[ir.Value, Unit]] = [
            (value, item) for node, item in homes.items() if node for value in survey.sources(node)
        ]
        readers += [(value, ("output", value)) for value in survey.outputs]
        links: Links = {}
        for value, reader in readers:
            source: Unit | None = ("input", value) if value in inputs else None
            source = source or homes.get(value.producer())
            if source is not None and source is not reader:
                links[source, reader] = None
        return links

    def _members(self, group: Group, places: dict[Unit, int]) -> list[int | Frame]:
        members: list[int | Frame] = []
        for child in group.children:
            if child in places:
                members.append(places[child])
            elif isinstance(child, Group) and (inside := self._members(child, places)):
                members.append(Frame(child.key, f"▾ {child.name[:60]}", inside))
        return members

    def _box(self, unit: Unit) -> Box:
        survey = self.survey
        if isinstance(unit, tuple):
            role, value = unit
            kind = type_text(survey.fact(value))
            return Box(tensor_key(value), str(value.name), "", kind, "tensor", role)
        if isinstance(unit, ir.Node):
            return survey.box(unit, self.hierarchy.captions.get(unit, ""))
        weights = {value for node in unit.nodes for value in survey.weights(node)}
        nbytes = sum(survey.fact(value).nbytes for value in weights)
        note = plural(len(unit.nodes), "node") + f" · {size(nbytes)}" * (nbytes >= 1000)
        detail = f"the same again, {TIMES}{unit.repeats}" if unit.repeats else _contents(unit)
        style = "module stack" if unit.repeats else "module"
        return Box(key_of(unit), f"▸ {unit.name}", note, detail, style)


def _contents(group: Group) -> str:
    """A group's operators, with those that do most work first."""
    kinds = ["product", "rows", "elementwise", ""]
    nodes = sorted(group.nodes, key=lambda node: kinds.index(style_of(node.domain, node.op_type)))
    whole = counted(node.op_type for node in nodes)
    return whole if len(whole) <= _LINE else f"{whole[:_LINE].rsplit(', ', 1)[0]}, …"


def _neighbourhood(units: list[Unit], links: Links, start: Unit, count: int) -> set[Unit]:
    """The units nearest to `start`. One that feeds many, like a mask, is not a shortcut to them."""
    neighbours: dict[Unit, list[Unit]] = defaultdict(list)
    order = {unit: position for position, unit in enumerate(units)}
    for a, b in links:
        neighbours[a].append(b)
        neighbours[b].append(a)
    nearest_first = sorted(units, key=lambda unit: abs(order[unit] - order[start]))
    reach, near = set(nearest_first[: 4 * count]), {start}
    pending = deque([start])
    while len(near) < max(count, 1):
        if not pending:
            pending.append(next(unit for unit in nearest_first if unit not in near))
            near.add(pending[0])
        for other in neighbours[pending.popleft()]:
            if other in reach and other not in near and len(near) < count:
                near.add(other)
                pending.append(other)
    return near


def _cut_long_arrows(diagram: Diagram) -> None:
    """Long arrows are what makes Graphviz slow. Each becomes a stub that names its source."""
    ranks = [0] * len(diagram.boxes)
    for source, target in sorted(diagram.arrows):
        ranks[target] = max(ranks[target], ranks[source] + 1)
    for position, (source, target) in enumerate(diagram.arrows):
        if ranks[target] - ranks[source] > _MAX_ARROW_RANKS:
            far = diagram.boxes[source]
            stub = Box(far.key, f"from {far.title.lstrip('▸ ')}", style="faint tensor", tip=far.tip)
            diagram.arrows[position] = diagram.add(stub), target
            far.badge = far.badge or "⋯ also read far below"
