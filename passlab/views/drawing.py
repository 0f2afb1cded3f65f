"""A model as an SVG picture."""

from __future__ import annotations

import html

import pygraphviz

from passlab.graph.model import Model
from passlab.graph.shapes import Facts
from passlab.graph.structure import read_values

MAX_BOXES = 150


def _label(title: str, detail: str) -> str:
    title, detail = (
        html.escape("".join(filter(str.isprintable, text))) for text in (title, detail)
    )
    return f'<<b>{title}</b><br/><font point-size="9">{detail} </font>>'.replace("\\", "&#92;")


def model_svg(model: Model) -> str:
    """The first nodes of the data flow. Constants and shape arithmetic are left out."""
    facts, picture = Facts(model.ir), pygraphviz.AGraph(directed=True, ranksep=0.25)
    picture.node_attr.update(shape="box", style="rounded", fontname="Helvetica", fontsize="11")
    boxes = {}
    for value in model.ir.graph.inputs:
        boxes[value] = str(len(picture))
        picture.add_node(boxes[value], label=_label(str(value.name), repr(facts[value])))
    for node in model.ir.graph:
        sources = [boxes[value] for value in read_values(node) if value in boxes]
        if sources and node.op_type != "Shape" and len(picture) < MAX_BOXES:
            box = str(len(picture))
            picture.add_node(box, label=_label(node.op_type, repr(facts[node.outputs[0]])))
            picture.add_edges_from((source, box) for source in sources)
            boxes.update(dict.fromkeys(node.outputs, box))
    svg: str = picture.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :]
