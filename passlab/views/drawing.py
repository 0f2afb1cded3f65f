"""A model as an SVG file."""

from __future__ import annotations

from passlab.graph.model import Model
from passlab.views.graphs.outline import Outline
from passlab.views.graphs.survey import Survey
from passlab.views.graphs.svg import standalone

# A file is not confined to a notebook's cell, and cannot be opened further.
_OPEN_BOXES = 300


def model_svg(model: Model) -> str:
    return standalone(Outline(Survey.of(model), budget=_OPEN_BOXES).draw(model.name))
