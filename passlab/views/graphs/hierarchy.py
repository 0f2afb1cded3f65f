"""Nodes grouped by module, with the repeats of a layer gathered into one stack."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passlab.views.graphs.survey import Survey, node_key
from passlab.views.markup import as_key

_MAX_DEPTH = 12
_MAX_PERIOD = 12  # A layer may be several modules side by side, such as attention, norm and MLP.
_MIN_STACKED_NODES = 6
_MIN_ASIDE_NODES = 5

PathOf = Callable[[ir.Node], tuple[str, ...]]


@dataclass(eq=False)
class Group:
    """A module, or, with `repeats`, that many more copies of what comes just before it."""

    key: str
    name: str
    children: list[Group | ir.Node]
    nodes: list[ir.Node]
    repeats: int = 0
    is_aside: bool = False  # It stays shut until it is asked for.

    def groups(self) -> Iterator[Group]:
        yield self
        for child in self.children:
            if isinstance(child, Group):
                yield from child.groups()


def nodes_of(item: Group | ir.Node) -> list[ir.Node]:
    return item.nodes if isinstance(item, Group) else [item]


def key_of(item: Group | ir.Node) -> str:
    return item.key if isinstance(item, Group) else node_key(item)


class Hierarchy:
    """`captions` has the module's name for each node that is all there is to its module."""

    def __init__(self, survey: Survey, nodes: list[ir.Node], path_of: PathOf) -> None:
        self._survey = survey
        self._paths = {node: path_of(node)[:_MAX_DEPTH] for node in nodes}
        self.captions: dict[ir.Node, str] = {}
        self.root = self._group("g:", "", nodes, 0)
        self.groups = {group.key: group for group in self.root.groups()}
        self._parents = {child: g for g in self.groups.values() for child in g.children}

    def __contains__(self, node: object) -> bool:
        return node in self._paths

    def ancestors(self, item: Group | ir.Node) -> Iterator[Group]:
        while item in self._parents:
            item = self._parents[item]
            yield item

    def _group(self, key: str, name: str, nodes: list[ir.Node], depth: int) -> Group:
        children: list[Group | ir.Node] = []
        for (module, visit), members in self._visits(nodes, depth).items():
            if module is None or len(members) == 1:
                self.captions[members[0]] = ".".join(self._paths[members[0]][depth:])
                children.append(members[0])
            else:
                inner_key = f"{key}/{as_key(module)}" + f"#{visit}" * bool(visit)
                children.append(self._group(inner_key, module, members, depth + 1))
        if len(children) == 1 and isinstance(only := children[0], Group):
            return Group(key, f"{name}.{only.name}".lstrip("."), only.children, nodes)
        return Group(key, name, self._stacked(self._gathered(key, children)), nodes)

    def _gathered(self, key: str, children: list[Group | ir.Node]) -> list[Group | ir.Node]:
        """Makes an aside of each stretch of loose nodes between much larger modules, such as those
        that build a mask. The nodes of a stretch all come after the same modules."""
        after: dict[ir.Node | None, int] = {}  # A bit for each module that has run by then.
        stretches: dict[int, list[ir.Node]] = {}
        for position, child in enumerate(children):
            nodes, bits = nodes_of(child), 0
            for value in (value for node in nodes for value in self._survey.sources(node)):
                bits |= after.get(value.producer(), 0)
            if isinstance(child, Group) or self.captions[child]:
                bits |= 1 << position
            else:
                stretches.setdefault(bits, []).append(child)
            after.update(dict.fromkeys(nodes, bits))
        in_modules = len(after) - sum(map(len, stretches.values()))
        asides: dict[Group | ir.Node, Group] = {}
        for number, nodes in enumerate(stretches.values()):
            if _MIN_ASIDE_NODES <= len(nodes) <= in_modules / 2:
                name = f"{nodes[0].op_type} … {nodes[-1].op_type}"
                aside = Group(f"a{number}:{key}", name, [*nodes], nodes, is_aside=True)
                asides.update(dict.fromkeys(nodes, aside))
        return list(dict.fromkeys(asides.get(child, child) for child in reversed(children)))[::-1]

    def _visits(
        self, nodes: list[ir.Node], depth: int
    ) -> dict[tuple[str | None, int], list[ir.Node]]:
        """The nodes of each module, in the order in which the modules finish. Data that leaves a
        module and comes back starts a new visit, since one box for both would make a cycle."""
        visits: dict[tuple[str | None, int], list[ir.Node]] = {}
        current: dict[str, tuple[int, int]] = {}  # A module's latest visit, and the bit for it.
        bits: dict[ir.Node, int] = {}
        left: dict[ir.Node, int] = {}  # The bits of the visits that data has left on its way here.
        next_bit = 1
        for position, node in enumerate(nodes):
            before = [p for v in self._survey.sources(node) if (p := v.producer()) in bits and p]
            module = next(iter(self._paths[node][depth:]), None)
            visit, bit = position, 0
            if module is not None:
                visit, bit = current.get(module, (-1, 0))
                if not bit or any(left[each] & bit for each in before):
                    visit, bit = current[module] = visit + 1, next_bit
                    next_bit <<= 1
            bits[node], left[node] = bit, 0
            for each in before:
                left[node] |= left[each] | (bits[each] & ~bit)
            visits[module, visit] = members = visits.pop((module, visit), [])
            members.append(node)
        return visits

    def _signature(self, item: Group | ir.Node) -> Hashable:
        """Equal for layers of one kind with the same operators and the same sizes of weights."""
        if not isinstance(item, Group):
            return item.op_type
        survey = self._survey
        weights = (survey.fact(value) for node in item.nodes for value in survey.weights(node))
        shapes = sorted(fact.shape for fact in weights if fact.rank > 1)
        operators = sorted(node.op_type for node in item.nodes)
        return re.sub(r"\d+", "", item.name), tuple(operators), tuple(shapes)

    def _stacked(self, children: list[Group | ir.Node]) -> list[Group | ir.Node]:
        if sum(isinstance(child, Group) for child in children) < 2:
            return children
        signatures = list(map(self._signature, children))
        result: list[Group | ir.Node] = []
        at = 0
        while at < len(children):
            period, repeats = _longest_run(signatures, at)
            rest = children[at + period : at + period * (repeats + 1)]
            nodes = [node for child in rest for node in nodes_of(child)]
            names = [child.name for child in rest if isinstance(child, Group)]
            if not names or len(nodes) < _MIN_STACKED_NODES:
                result.append(children[at])
                at += 1
                continue
            inside = rest[0].children if len(rest) == 1 and isinstance(rest[0], Group) else rest
            name = " … ".join(dict.fromkeys((names[0], names[-1])))
            stack = Group(f"s:{key_of(rest[0])}", name, inside, nodes, repeats, is_aside=True)
            result += [*children[at : at + period], stack]
            at += period + len(rest)
        return result


def _longest_run(items: Sequence[Hashable], start: int) -> tuple[int, int]:
    """The length of the stretch at `start` whose repeats reach furthest, and how many follow."""

    def repeats(period: int) -> int:
        first, count = items[start : start + period], 0
        if all(isinstance(item, str) for item in first):  # Plain nodes alone are no layer.
            return 0
        while items[start + period * (count + 1) : start + period * (count + 2)] == first:
            count += 1
        return count

    runs = [(period, repeats(period)) for period in range(1, _MAX_PERIOD + 1)]
    return max(runs, key=lambda run: run[0] * run[1])
