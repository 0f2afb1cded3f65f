"""What the driver checks before it accepts a replacement, so that no rule has to."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from passlab.core import dims
from passlab.graph.editor import Editor
from passlab.graph.shapes import Facts
from passlab.graph.structure import is_op, use_count
from passlab.ops import Fact, Kind, lookup
from passlab.ops.base import signature
from passlab.ops.schema import attribute_value
from passlab.rewrite.comparing import default_attribute, same_array, same_attribute
from passlab.rewrite.drafting import Draft
from passlab.rewrite.terms import Declined

_COSTLY = (Kind.PRODUCT, Kind.ROWS, Kind.WINDOW)
# A rewrite may copy a shared constant up to this size.
SMALL_COPY_BYTES = 1024


class Invalid(Exception):
    """An edit would leave a model that ONNX does not allow."""


def check_node(node: ir.Node, facts: Facts) -> None:
    """Raises Declined if the opset has no such node, and Invalid if no opset could."""
    version = facts.version(node)
    found = signature(node.domain, node.op_type, version)
    if found is None:
        if not node.domain:
            raise Declined(f"{node.op_type} does not exist in opset {version}")
        return
    if lack := found.lack(node):
        raise Invalid(f"{node.op_type} {lack}")
    if len(node.inputs) > len(found.inputs) and not found.variadic:
        raise Declined(f"{node.op_type} takes {len(found.inputs)} inputs in opset {version}")
    types: dict[str, object] = {}
    for position, fact in enumerate(facts.of_inputs(node)):
        variable = found.type_variable(position)
        if fact is None or fact.dtype is None or variable is None:
            continue
        if types.setdefault(variable, fact.dtype) != fact.dtype:
            raise Invalid(f"{node.op_type} mixes {types[variable]} and {fact.dtype}")
        if fact.dtype not in found.allowed_types[variable]:
            raise Declined(f"{node.op_type} does not take {fact.dtype} in opset {version}")
    if node in facts.errors:
        raise Invalid(f"{node.op_type} is malformed: {facts.errors[node]}")


def check_same_type(name: str | None, old: Fact, new: Fact) -> None:
    differs = old.dtype is not None and new.dtype is not None and old.dtype != new.dtype
    if old.shape is not None and new.shape is not None and old.shape != new.shape:
        differs |= old.rank != new.rank or False in map(dims.equal, old.shape, new.shape)
    if differs:
        raise Invalid(f"{name!r} was {old} and is now {new}")


def changes_nothing(old: ir.Value, new: ir.Value, draft: Draft, editor: Editor) -> bool:
    node = old.producer()
    if node and is_op(node, "Identity") and node.inputs[0] is new:
        return not editor.can_stand_for(new, old)
    return _rebuilds(old, new, draft, editor.facts, is_result=True)


def _rebuilds(
    old: ir.Value | None, new: ir.Value | None, draft: Draft, facts: Facts, is_result: bool = False
) -> bool:
    if old is new or old is None or new is None:
        return old is new
    a, b = old.producer(), new.producer()
    if b is None or b not in draft.nodes:
        if new not in draft.constants or (is_result and not is_op(a, "Constant")):
            return False
        before, after = facts[old].constant, facts[new].constant
        return before is not None and after is not None and same_array(before, after)
    if a is None or (a.op_identifier(), old.index()) != (b.op_identifier(), new.index()):
        return False
    return (
        len(a.inputs) == len(b.inputs)
        and _same_attributes(a, b, facts)
        and all(_rebuilds(x, y, draft, facts) for x, y in zip(a.inputs, b.inputs, strict=True))
    )


def _same_attributes(a: ir.Node, b: ir.Node, facts: Facts) -> bool:
    found = signature(a.domain, a.op_type, facts.version(a))

    def effective(node: ir.Node, name: str) -> object:
        if name in node.attributes:
            return attribute_value(node.attributes[name])
        return default_attribute(name, node, found, facts)

    try:
        names = {*a.attributes, *b.attributes}
        return all(same_attribute(n, effective(a, n), effective(b, n), a, facts) for n in names)
    except LookupError:
        return False


def _is_costly(node: ir.Node) -> bool:
    described = lookup(node.domain, node.op_type)
    return described is not None and described.kind in _COSTLY


def check_no_waste(
    roots: Sequence[ir.Node],
    matched: Sequence[ir.Node],
    constants: Sequence[ir.Value],
    draft: Draft,
    facts: Facts,
) -> None:
    """Declines a replacement that would compute or store twice what other nodes still need."""
    dying = set(roots)

    def outside_reader(value: ir.Value) -> bool:
        if value.is_graph_output() or use_count(value) > 2 * (len(matched) + len(draft.nodes)):
            return True
        return any(n not in dying and n not in draft.nodes for n in value.consumers())

    kept = [node for node in dict.fromkeys(matched) if node not in dying]
    while freed := [node for node in kept if not any(map(outside_reader, node.outputs))]:
        dying.update(freed)
        kept = [node for node in kept if node not in dying]
    # What the replacement reads is reused, along with all that leads to it.
    reused = [value.producer() for node in draft.nodes for value in node.inputs if value]
    while reached := [node for node in kept if node in reused]:
        kept = [node for node in kept if node not in reached]
        reused = [value.producer() for node in reached for value in node.inputs if value]
    for node in kept:
        if len(draft.nodes) > len(dying) or (
            _is_costly(node) and any(map(_is_costly, draft.nodes))
        ):
            raise Declined(f"the result of {node.op_type} {node.name!r} is needed elsewhere too")
    added = sum(facts[value].nbytes for value in draft.constants)
    if added > SMALL_COPY_BYTES:
        shared = [value for value in constants if outside_reader(value)]
        freed_bytes = sum(facts[value].nbytes for value in constants if value not in shared)
        for value in shared:
            if min(facts[value].nbytes, added - freed_bytes) > SMALL_COPY_BYTES:
                raise Declined(f"it would copy {value.name!r}, which other nodes share")
