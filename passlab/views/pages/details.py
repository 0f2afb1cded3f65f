"""What the side panel says about a node, a module or an input."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir
from markupsafe import Markup

from passlab.graph import provenance
from passlab.ops import dtypes
from passlab.views.graphs.hierarchy import Group
from passlab.views.graphs.survey import Survey, attribute_text, node_key, value_text
from passlab.views.markup import button, join, muted, plural, shortened, size, tag
from passlab.views.pages.page import facts_list, section

_MAX_LISTED = 12
_BLOCK = 1 << 18


def _listed(items: list[Any]) -> Markup:
    more = len(items) - _MAX_LISTED
    shown = [*items[:_MAX_LISTED], *([muted(f"and {more:,} more")] if more > 0 else [])]
    return join(tag("div", item, class_="pl-item") for item in shown)


def _name(text: object) -> Markup:
    parts = re.split("(?<=/)", shortened(text, 200))
    return tag("code", Markup("<wbr>").join(parts))


def _link(node: ir.Node) -> Markup:
    return button("select", node_key(node), node.op_type, class_="pl-link", title=node.name)


def weight_statistics(array: Any) -> str:
    """Exact, and in blocks, so that a large weight is not copied whole."""
    count, total, squares, zeros, low, high = 0, 0.0, 0.0, 0, math.inf, -math.inf
    flat, shift = array.ravel("K"), None
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64)
        if (block := block[np.isfinite(block)]).size:
            shift = block.mean() if shift is None else shift  # Keeps the variance's digits.
            low, high = min(low, block.min()), max(high, block.max())
            count, zeros = count + block.size, zeros + int((block == 0).sum())
            block -= shift
            total, squares = total + block.sum(), squares + block @ block
    parts = [f"{flat.size - count:,} not finite"] if count < flat.size else []
    if shift is not None:
        deviation = math.sqrt(max(squares / count - (total / count) ** 2, 0))
        parts += [f"{low:.3g} to {high:.3g}", f"mean {shift + total / count:.3g}"]
        parts += [f"std {deviation:.3g}", f"{zeros / flat.size:.0%} zeros"]
    return ", ".join([size(array.nbytes), *parts])


def _contents(survey: Survey, value: ir.Value) -> str:
    fact = survey.fact(value)
    array = fact.constant if fact.constant is not None else fact.symbols
    producer = value.producer()
    if array is None and producer is not None and producer in survey.constants:
        # Such as a weight behind a Transpose, which the picture leaves out.
        weight = max(survey.weights(producer), key=lambda v: survey.fact(v).nbytes, default=None)
        about = weight is not None and weight is not value and _contents(survey, weight)
        return f"as stored: {about}" if about else ""
    if array is None:
        return ""
    if array.size <= 8:
        return f"= {shortened(value_text(array.tolist()), 200).replace('None', '?')}"
    is_real = array.dtype.kind in "biu" or array.dtype in dtypes.FLOATS
    return weight_statistics(array) if is_real else ""


def _tensor(survey: Survey, value: ir.Value, word: str, nodes: list[ir.Node]) -> Markup:
    links = [join(" ", _link(node)) for node in nodes[:_MAX_LISTED]]
    contents = _contents(survey, value)
    lines = (
        _name(value.name),
        repr(survey.fact(value)),
        contents and muted(contents),
        links and join(muted(word), links, " …" if len(nodes) > _MAX_LISTED else ""),
    )
    return join(tag("div", line) for line in lines if line)


def _source(survey: Survey, value: ir.Value) -> Markup:
    producer = value.producer()
    known = producer is not None and survey.by_name.get(str(producer.name)) is producer
    return _tensor(survey, value, "from", [producer] if producer and known else [])


def _result(survey: Survey, value: ir.Value) -> Markup:
    readers = [node for node in value.consumers() if survey.by_name.get(str(node.name)) is node]
    return _tensor(survey, value, "to", readers)


def node_details(survey: Survey, node: ir.Node) -> Markup:
    sources, passes = provenance.history(node)
    attributes = [(k, shortened(attribute_text(v), 200)) for k, v in node.attributes.items()]
    results = [_result(survey, value) for value in node.outputs if value.name]
    return join(
        tag("h3", f"{node.domain}.{node.op_type}".lstrip(".")),
        _name(node.name),
        node.doc_string and tag("p", shortened(node.doc_string, 400)),
        section("Module", " / ".join(survey.path(node))),
        section("Attributes", attributes and facts_list(attributes)),
        section("Inputs", _listed([_source(survey, value) for value in node.inputs if value])),
        section("Outputs", _listed(results)),
        section("Made by", ", ".join(passes)),
        section("Made from", passes and _listed(list(map(_name, sources)))),
    )


def group_details(group: Group, is_open: bool) -> Markup:
    counts = Counter(node.op_type for node in group.nodes).most_common()
    repeats = f"The same operators and sizes as just before, {plural(group.repeats, 'more time')}."
    return join(
        tag("h3", group.name),
        tag("p", repeats) if group.repeats else None,
        button("toggle", group.key, "Close" if is_open else "Open", class_="pl-action"),
        section(plural(len(group.nodes), "node"), facts_list((k, f"{n:,}") for k, n in counts)),
    )


def tensor_details(survey: Survey, value: ir.Value) -> Markup:
    if value in survey.inputs:
        return join(tag("h3", "Input"), _result(survey, value))
    return join(tag("h3", "Output"), _source(survey, value))
