"""Doing once, on a whole tensor, what several nodes do side by side."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.structure import is_op
from passlab.ops.base import along
from passlab.passes.rounding import feeds_quantizer
from passlab.passes.settings import attributes
from passlab.passes.shape_arithmetic import constant_target
from passlab.passes.sources import Segment, made_by, only_reader, operand, own_constant, segment_of
from passlab.rewrite.passes import Pass, graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Declined, Tensor, Term, op, require

_MOST_PARTS = 4096  # Of a sequence that becomes a Split.


def split(x: Term, axis: int, sizes: Sequence[int]) -> list[Any]:
    return op.Split(x, split=list(sizes), axis=axis).outputs(len(sizes))


def _columns(node: ir.Node, graph: Rewriter) -> tuple[Hashable, dict[int, Any]] | None:
    """What a product must share with its siblings, and its inputs that have an entry per column."""
    weights = own_constant(node.inputs[1], graph)
    if weights is None or weights.ndim != 2 or graph.constant(node.inputs[0]) is not None:
        return None
    settings = attributes(node)
    own = {1: weights.T if settings.get("transB") else weights}
    shared: list[Any] = [node.graph, node.op_type, *sorted(settings.items()), weights.dtype]
    for position, value in enumerate(node.inputs):
        # Zero points are mostly all alike, so their copies end up stored once.
        array = graph.constant(value) if position == 3 else own_constant(value, graph)
        is_per_column = position == {"Gemm": 2, "MatMulInteger": 3}.get(node.op_type)
        if is_per_column and array is not None and array.shape == own[1].shape[1:]:
            own[position] = array
        elif is_per_column and value is not None and graph.facts[value].shape != ():
            return None
        elif position != 1:
            shared.append((position, value))
    return (*shared, *own), own


class MergeSiblingMatmuls(Pass):
    """Makes one product and a Split of products that share their input, such as Q, K and V.

    A Split is a copy in most runtimes, so a bare pair, such as gate and up, is merged only with
    `pairs=True`.
    """

    uses_editor_only = True

    def __init__(self, pairs: bool = False) -> None:
        self.pairs = pairs

    def apply(self, graph: Rewriter) -> None:
        families: dict[Hashable, dict[ir.Node, dict[int, Any]]] = defaultdict(dict)
        for node in graph.find("MatMul", "Gemm", "MatMulInteger"):
            if (found := _columns(node, graph)) and graph.allows(node):
                families[found[0]][node] = found[1]
        for family in families.values():
            if len(family) > 1 and self._is_worthwhile(list(family), graph):
                _merge(family, graph)

    def _is_worthwhile(self, nodes: list[ir.Node], graph: Rewriter) -> bool:
        if nodes[0].op_type != "MatMulInteger" and any(feeds_quantizer(n, graph) for n in nodes):
            return False
        if self.pairs or len(nodes) > 2:
            return True
        return _hoisted([node.outputs[0] for node in nodes], -1, graph) is not None


def _merge(family: dict[ir.Node, dict[int, Any]], graph: Rewriter) -> None:
    first, parts = next(iter(family)), list(family.values())
    inputs: list[Any] = list(first.inputs)
    for position in parts[0]:
        inputs[position] = np.concatenate([part[position] for part in parts], axis=-1)
    settings = attributes(first)
    inputs[1] = inputs[1].T if settings.get("transB") else inputs[1]
    product = getattr(op, first.op_type)(*inputs, **settings)
    graph.fuse(list(family), split(product, -1, [part[1].shape[1] for part in parts]))


merge_sibling_matmuls = MergeSiblingMatmuls()

# Each takes the nodes that read the parts, the parts, and the axis. It returns what those nodes
# do as a function of the whole, with the axis along which the results then lie.
Hoisted = tuple[Callable[[Term], Term], int]


def _joined_operand(others: list[Tensor], parts: list[Tensor], axis: int, graph: Rewriter) -> Any:
    """One operand for the whole, given the operand for each part."""
    trailing = parts[0].rank - axis
    if len(set(others)) == 1 and others[0].shape[-trailing:][:1] in ((), (1,)):
        require(others[0].constant is not None, "it may be computed from one of the parts")
        return others[0]
    arrays = [own_constant(other.ir, graph) for other in others]
    if all(array is not None for array in arrays):
        for array, part in zip(arrays, parts, strict=True):
            size = part.shape[axis]
            require(array.size == size and array.shape[-trailing:] == (size, *[1] * (trailing - 1)))
        return np.concatenate([array.ravel() for array in arrays]).reshape(along(0, trailing))
    # Dynamic quantization scales each product by the input's scale times a constant.
    scalings = [node for x in others if (node := made_by(x, "Mul")) and only_reader(x.ir)]
    require(len(scalings) == len(others) and len({node.inputs[0] for node in scalings}) == 1)
    common, factors = operand(scalings[0], 0, graph), [operand(n, 1, graph) for n in scalings]
    require(common.shape == () and made_by(common, "DynamicQuantizeLinear"))
    return common * _joined_operand(factors, parts, axis, graph)


def _hoist_arithmetic(
    nodes: list[ir.Node], parts: list[Tensor], axis: int, graph: Rewriter
) -> Hoisted:
    sides = [node.inputs.index(part.ir) for node, part in zip(nodes, parts, strict=True)]
    require(nodes[0].op_type in ("Add", "Mul") or not any(sides))
    require(
        all(graph.facts[n.outputs[0]].shape == x.shape for n, x in zip(nodes, parts, strict=True))
    )
    others = [operand(node, 1 - side, graph) for node, side in zip(nodes, sides, strict=True)]
    joined = _joined_operand(others, parts, axis, graph)
    return lambda whole: getattr(op, nodes[0].op_type)(whole, joined), axis


def _hoist_unary(nodes: list[ir.Node], parts: list[Tensor], axis: int, graph: Rewriter) -> Hoisted:
    settings = attributes(nodes[0])
    require(all(attributes(node) == settings for node in nodes))
    if nodes[0].op_type == "Transpose":
        require("perm" in settings)
        axis = settings["perm"].index(axis)
    return lambda whole: getattr(op, nodes[0].op_type)(whole, **settings), axis


def _hoist_reshape(
    nodes: list[ir.Node], parts: list[Tensor], axis: int, graph: Rewriter
) -> Hoisted:
    """Each part may be cut into heads, or be reshaped in any other way behind the axis."""
    require(all(node.inputs[0] is part.ir for node, part in zip(nodes, parts, strict=True)))
    before, shapes = parts[0].shape, [graph.tensor(node.outputs[0]).shape for node in nodes]
    require(all(shape[:axis] == before[:axis] and len(shape) > axis for shape in shapes))
    require(len({shape[axis + 1 :] for shape in shapes}) == 1)
    require(dims.is_static(size for shape in shapes for size in shape[axis:]))
    after = (*before[:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    target = constant_target(before, after)
    return lambda whole: op.Reshape(whole, target), axis


_HOISTS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _hoist_arithmetic),
    **dict.fromkeys(("Transpose", "Cast", "Relu"), _hoist_unary),
    "Reshape": _hoist_reshape,
}


def _hoisted(
    values: Sequence[ir.Value], axis: int, graph: Rewriter
) -> tuple[list[ir.Node], Hoisted] | None:
    """The readers of adjacent parts, and their work on the whole, if they all do the same."""
    nodes = [node for value in values if is_op(node := only_reader(value), *_HOISTS) and node]
    if len(set(nodes)) < len(values) or len({node.op_type for node in nodes}) > 1:
        return None
    parts = list(map(graph.tensor, values))
    try:
        return nodes, _HOISTS[nodes[0].op_type](nodes, parts, axis % parts[0].rank, graph)
    except Declined:
        return None


@graph_pass(uses_editor_only=True)
def hoist_above_split(graph: Rewriter) -> None:
    """Does once, before a Split, what is done to each part: a bias, Reshape or Transpose."""
    pending = list(graph.find("Split"))[::-1]
    while pending:
        node = pending.pop()
        found = _hoisted(node.outputs, node.attributes.get_int("axis", 0), graph)
        if found is None or len(node.outputs) < 2 or not all(map(graph.allows, found[0])):
            continue
        readers, (work, axis) = found
        sizes = [graph.tensor(reader.outputs[0]).fact.shape for reader in readers]
        if all(shape and isinstance(shape[axis], int) for shape in sizes):
            parts = split(work(operand(node, 0, graph)), axis, [shape[axis] for shape in sizes])
            if graph.fuse(readers, parts):
                pending += [each for each in graph.added if each.op_type == "Split"]


@graph_pass(uses_editor_only=True)
def merge_sibling_slices(graph: Rewriter) -> None:
    """Makes one Split of Slices that between them take each part of an axis once."""
    families: dict[Hashable, list[tuple[Segment, ir.Node]]] = defaultdict(list)
    for node in graph.find("Slice"):
        found = segment_of(graph.tensor(node.outputs[0]), graph)
        if found and found.source.fact.symbols is None and graph.allows(node):
            families[node.graph, found.source, found.axis].append((found, node))
    for family in families.values():
        family.sort(key=lambda pair: pair[0].start)
        parts, nodes = zip(*family, strict=True)
        # An earlier merge may have replaced the source.
        source, axis = operand(nodes[0], 0, graph), parts[0].axis
        adjacent = all(a.stop == b.start for a, b in itertools.pairwise(parts))
        whole = (parts[0].start, parts[-1].stop) == (0, source.shape[axis])
        if len(parts) > 1 and adjacent and whole:
            graph.fuse(nodes, split(source, axis, [part.stop - part.start for part in parts]))


@graph_pass(uses_editor_only=True)
def unpack_sequences(graph: Rewriter) -> None:
    """Makes a Split of a SplitToSequence whose parts are only picked by constant positions."""
    for node in graph.find("SplitToSequence"):
        try:
            _unpack(node, graph)
        except Declined:
            continue


def _unpack(node: ir.Node, graph: Rewriter) -> None:
    x, sequence = operand(node, 0, graph), node.outputs[0]
    axis = node.attributes.get_int("axis", 0) % x.rank
    given = len(node.inputs) > 1 and node.inputs[1] is not None
    sizes = graph.constant(node.inputs[1]) if given else np.array(1)
    require(sizes is not None and not sequence.is_graph_output())
    if sizes.ndim == 0:
        require(isinstance(x.shape[axis], int) and sizes > 0)
        require(x.shape[axis] <= _MOST_PARTS * int(sizes))
        sizes = np.diff([*range(0, x.shape[axis], int(sizes)), x.shape[axis]])
    parts = split(x, axis, sizes.tolist())
    if not given and not node.attributes.get_int("keepdims", 1):
        parts = [op.Squeeze(part, axes=[axis]) for part in parts]
    readers, picked = list(sequence.consumers()), []
    for reader in readers:
        require(is_op(reader, "SequenceAt") and reader.graph is node.graph)
        position = graph.constant(reader.inputs[1])
        require(position is not None and -len(parts) <= position.item() < len(parts))
        picked.append(parts[position.item()])
    if readers:
        graph.fuse(readers, picked)
