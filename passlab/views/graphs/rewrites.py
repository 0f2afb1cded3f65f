"""A rewrite as two diagrams, drawn from its record so that no pass has to run again."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from passlab.graph.editor import NodeRecord
from passlab.graph.model import Model
from passlab.rewrite.records import Rewrite
from passlab.views.graphs.diagram import Box, Diagram, Frame
from passlab.views.graphs.survey import Survey, constant_text, operands_text, type_text
from passlab.views.markup import plural

_MAX_NODES = 28
_CROWDED_NODES = 14  # With more, those that compute constants and shapes are left out.
_MAX_TENSORS = 8  # For each of the inputs and the outputs.


class Side:
    """A model in which to look up the shapes, constants and attributes that records lack."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @functools.cached_property
    def survey(self) -> Survey:
        return Survey.of(self.model)

    @functools.cached_property
    def values(self) -> dict[str, ir.Value]:
        nodes = self.survey.nodes
        return {str(v.name): v for node in nodes for v in (*node.inputs, *node.outputs) if v}


def _namesakes(record: NodeRecord, sides: Sequence[Side]) -> Iterator[tuple[Survey, ir.Node]]:
    for side in sides:
        node = side.survey.by_name.get(record.name)
        if node is not None and node.op_type == record.op_type:
            yield side.survey, node


def is_plumbing(record: NodeRecord, sides: Sequence[Side]) -> bool:
    return any(survey.is_plumbing(node) for survey, node in _namesakes(record, sides))


def rewrite_diagram(
    rewrite: Rewrite, sides: Sequence[Side], computed: Container[str] | None = None
) -> Diagram:
    """Before and after, side by side. `sides` are the models before and after, where known.

    `computed` has the outputs of all nodes that passes added. A tensor that is neither among them
    nor in either model was a constant that came and went.
    """
    diagram = Diagram(rewrite.summary)
    read = {name for node in rewrite.removed for name in node.inputs}
    results = [name for node in rewrite.removed for name in node.outputs if name not in read]
    halves = (
        ("Before", "removed", rewrite.removed[::-1], sides),
        ("After", "added", rewrite.added, sides[::-1]),
    )
    for title, change, records, order in halves:
        first = len(diagram.boxes)
        _Half(diagram, order, change, computed).draw(records, results)
        members: list[int | Frame] = list(range(first, len(diagram.boxes)))
        diagram.frames.append(Frame("", f"{title}: {len(records):,} {change}", members))
    return diagram


class _Half:
    def __init__(
        self, diagram: Diagram, sides: Sequence[Side], change: str, computed: Container[str] | None
    ) -> None:
        self._computed = computed
        self._diagram, self._sides, self._change = diagram, sides, change
        self._places: dict[str, int] = {}

    def draw(self, records: Sequence[NodeRecord], results: Sequence[str]) -> None:
        diagram = self._diagram
        if not records:
            return self._draw_nothing(results)
        records = [record for record in records if record.op_type != "Constant"] or records
        shown = records
        if len(records) > _CROWDED_NODES:
            shown = [each for each in records if not is_plumbing(each, self._sides)] or records
        shown = shown[-_MAX_NODES:]
        left_out = {name for each in {*records} - {*shown} for name in each.outputs}
        made = {name for record in shown for name in record.outputs}
        read = dict.fromkeys(name for record in shown for name in record.inputs)
        inputs = [name for name in read if name not in made and self._constant(name) is None]
        for name in [name for name in inputs if name not in left_out][:_MAX_TENSORS]:
            self._places[name] = diagram.add(self._tensor(name))
        places = [diagram.add(self._box(record, made)) for record in shown]
        for record, place in zip(shown, places, strict=True):
            self._places.update(dict.fromkeys(record.outputs, place))
        for record, place in zip(shown, places, strict=True):
            sources = dict.fromkeys(self._places[n] for n in record.inputs if n in self._places)
            diagram.arrows += [(each, place) for each in sources if each != place]
        outputs = [name for record in shown for name in record.outputs if name not in read]
        for name in list(filter(None, outputs))[:_MAX_TENSORS]:
            diagram.arrows.append((self._places[name], diagram.add(self._tensor(name))))
        if more := len(records) - len(shown):
            diagram.add(Box("", f"and {plural(more, 'more node')}", style="faint"))

    def _draw_nothing(self, results: Sequence[str]) -> None:
        removes = self._change == "added" and results
        detail = "readers use a constant or an existing tensor" if removes else ""
        self._diagram.add(Box("", "no nodes", detail=detail, style="faint"))

    def _find(self, name: str) -> tuple[Survey, ir.Value] | None:
        return next(((s.survey, s.values[name]) for s in self._sides if name in s.values), None)

    def _constant(self, name: str) -> str | None:
        found = self._find(name)
        if found is None:
            return None if self._computed is None or name in self._computed else "const"
        survey, value = found
        return constant_text(survey.fact(value)) if survey.is_constant(value) else None

    def _type(self, name: str) -> str:
        found = self._find(name)
        return type_text(found[0].fact(found[1])) if found else ""

    def _tensor(self, name: str) -> Box:
        tail = name[-32:]
        short = name if tail == name else f"…{tail[max(tail.find('/'), 0) :]}"
        return Box("", short, "", self._type(name), "tensor faint", name)

    def _box(self, record: NodeRecord, made: set[str]) -> Box:
        constants = [None if name in made else self._constant(name) for name in record.inputs]
        note = operands_text(record.op_type, constants)
        for survey, node in _namesakes(record, self._sides):
            note = (survey.note(node) or note) if not note or "const" in constants else note
        sign = "+" if self._change == "added" else "\N{MINUS SIGN}"
        kind = self._type(record.outputs[0]) if record.outputs else ""
        return Box("", f"{sign} {record.op_type}", note, kind, self._change, record.name)
