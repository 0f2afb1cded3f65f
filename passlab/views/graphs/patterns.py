"""A rule's pattern as a diagram."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from passlab.rewrite.terms import OTHER_ATTRIBUTES, AnyOf, Call, Capture, Named, Output, Rest, Term
from passlab.views.graphs.diagram import Box, Diagram
from passlab.views.graphs.survey import operands_text, style_of, value_text


def pattern_diagram(patterns: Sequence[Any], all_forms: bool = True) -> Diagram:
    """Without `all_forms`, each `any_of` is its first choice, with a note of the others."""
    diagram = Diagram(f"The pattern {', '.join(map(repr, patterns))}"[:300], ordered=True)
    places: dict[Any, int] = {}

    def place(term: Any) -> int:
        key = term.name if isinstance(term, Capture) else id(term)
        if key not in places:
            if isinstance(term, Output):
                places[key] = place(term.call)
            elif isinstance(term, Named):
                places[key] = place(term.pattern)
                diagram.boxes[places[key]].badge = f"as {term.capture.name}"
            elif isinstance(term, AnyOf) and not all_forms and isinstance(term.choices[0], Term):
                places[key] = place(term.choices[0])
                first = diagram.boxes[places[key]]
                first.badge = first.badge or "or another form"
            else:
                box, operands = _box(term)
                sources = dict.fromkeys(map(place, operands))
                places[key] = diagram.add(box)
                diagram.arrows += [(source, places[key]) for source in sources]
        return places[key]

    for pattern in patterns:
        place(pattern)
    return diagram


def _box(term: Any) -> tuple[Box, Sequence[Any]]:
    """The box for a term, and the terms that have arrows to it."""
    if isinstance(term, Call):
        operands = [each for each in term.inputs if isinstance(each, Term | Rest)]
        texts = [None if isinstance(e, Term | Rest) else _literal(e) for e in term.inputs]
        settings = (
            f"**{value}" if name == OTHER_ATTRIBUTES else f"{name}={value_text(value)}"
            for name, value in term.attributes.items()
        )
        style = style_of(term.domain, term.op_type)
        return Box(
            "", term.op_type, operands_text(term.op_type, texts), ", ".join(settings), style
        ), operands
    if isinstance(term, AnyOf):
        operands = [each for each in term.choices if isinstance(each, Term)]
        literals = (_literal(each) for each in term.choices if not isinstance(each, Term))
        return Box("", "any of", " ".join(f"or {e}" for e in literals), style="faint"), operands
    if isinstance(term, Capture):
        kind = "scalar" if term.is_scalar else "constant" if term.constant else ""
        conditions = [
            " | ".join(sorted(map(str, term.dtypes))),
            f"rank {' | '.join(map(str, term.ranks))}" if term.ranks else "",
            "tested" if term.test else "",
        ]
        return Box("", term.name, kind, ", ".join(filter(None, conditions)), "tensor"), ()
    return Box("", repr(term), style="tensor"), ()


def _literal(value: Any) -> str:
    return "absent" if value is None else value_text(value)
