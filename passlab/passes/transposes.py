"""The transpose optimizer, and the conversion of a model's interface to another layout."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core.errors import InputError, unknown_name
from passlab.graph.shapes import declared
from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.passes.batching import Batch, batch, is_in_graph
from passlab.passes.identities import merge_transposes, remove_transpose
from passlab.passes.settings import attributes
from passlab.passes.shape_arithmetic import constant_target
from passlab.passes.transpose_handlers import Perm, inverse
from passlab.passes.transpose_regions import (
    Region,
    composed,
    is_identity,
    only_moves_ones,
    perm_of,
    transposed,
)
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass, graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Call, Tensor, any_of, const, op, optional, require, var


def _in_order(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    inside = set(nodes)
    waiting = Counter(reader for node in nodes for reader in node.successors() if reader in inside)
    order = [node for node in nodes if not waiting[node]]
    for node in order:
        for reader in filter(inside.__contains__, node.successors()):
            waiting[reader] -= 1
            if not waiting[reader]:
                order.append(reader)
    return order


class _Relayout:
    """Rebuilds the chosen nodes of a region in the new layout, with Transposes at its border."""

    def __init__(self, edits: Batch, region: Region, nodes: list[ir.Node]) -> None:
        self._edits, self._graph, self._region = edits, edits.graph, region
        self._new_forms: dict[tuple[ir.Value, Perm], ir.Value] = {}
        self._bridges: list[ir.Value] = []
        readers = Counter(value for node in nodes for value in node.inputs if value is not None)
        self._stored = {value for value, n in readers.items() if region.can_store(value, n)}
        for node in _in_order(nodes):
            self._rebuild(node)
        for value in self._bridges:
            self._merge_readers(value)
        self._graph.prune(self._new_forms.values())

    def _new_form(self, value: ir.Value, perm: Perm, reader: ir.Node) -> ir.Value:
        if not is_in_graph(self._new_forms.get((value, perm))):
            new = self._edits.derive(self._reordered(value, perm), value, reader.graph)
            self._new_forms[value, perm] = new
            if new is not value and self._region.perms.get(value) == perm:
                self._share(value, perm, new)
        return self._new_forms[value, perm]

    def _reordered(self, value: ir.Value, perm: Perm) -> Any:
        region, x, order = self._region, self._graph.tensor(value), inverse(perm)
        if region.fits_as_it_is(value, perm):
            return x
        if region.perms.get(value) == perm:
            source, producer = region.source_perm(value), value.producer()
            if source is not None and producer is not None:
                return transposed(producer.inputs[0], composed(source, order))
            return transposed(x, order)
        if value in self._stored:
            array = x.constant.reshape(region.shape(value, len(perm)))
            return np.ascontiguousarray(array.transpose(order))
        missing = list(range(len(perm) - x.rank))
        return op.Transpose(op.Unsqueeze(x, axes=missing) if missing else x, perm=order)

    def _share(self, value: ir.Value, perm: Perm, new: ir.Value) -> None:
        """Drops the Transposes of `value` that give its new form a second time."""
        for reader in value.consumers():
            if reader is not new.producer() and self._region.reader_perm(reader) == inverse(perm):
                self._edits.replace(reader, [new])

    def _rebuild(self, node: ir.Node) -> None:
        layout, perm, result_perm, settings = self._region.moves[node]
        inputs = list(node.inputs)
        for position in layout.operands:
            value = inputs[position]
            assert value is not None
            inputs[position] = self._new_form(value, perm, node)
        call = Call(node.domain, node.op_type, tuple(inputs), attributes(node) | settings)
        bridged = [not is_identity(self._region.perms.get(old, ())) for old in node.outputs]
        pairs = zip(call.outputs(len(bridged)), bridged, strict=True)
        terms = [op.Transpose(new, perm=result_perm) if moves else new for new, moves in pairs]
        news = self._edits.replace(node, [layout.finish(call, perm)] if layout.finish else terms)
        for new, is_bridge in zip(news, bridged, strict=True):
            bridge = new.producer()
            if is_bridge and bridge is not None and bridge.graph is not None:
                assert bridge.inputs[0] is not None
                self._new_forms[new, result_perm] = bridge.inputs[0]
                self._bridges.append(new)

    def _merge_readers(self, value: ir.Value) -> None:
        bridge = value.producer()
        first = perm_of(bridge, self._graph) if bridge and bridge.graph is not None else None
        for reader in value.consumers():
            if bridge and first and (then := self._region.reader_perm(reader)):
                merged = transposed(bridge.inputs[0], composed(first, then))
                self._edits.replace(reader, [merged])


@graph_pass(uses_editor_only=True)
def push_transposes(graph: Rewriter) -> None:
    """Moves Transposes through other operators, to where they cancel or move fewer bytes."""
    pending = deque(graph.find("Transpose"))
    settled: set[tuple[ir.Value, Perm]] = set()
    while pending:
        node = pending.popleft()
        scope = node.graph
        perm = perm_of(node, graph) if scope is not None else None
        if scope is None or perm is None or is_identity(perm) or not graph.allows(node):
            continue
        for value, order in ((node.outputs[0], perm), (node.inputs[0], inverse(perm))):
            if value is None or (value, order) in settled or graph.constant(value) is not None:
                continue
            region = Region(graph, scope, value, order)
            if nodes := region.best():
                with batch(graph, node) as edits:
                    _Relayout(edits, region, nodes)
                pending.extendleft(new for new in graph.added if new.op_type == "Transpose")
                break
            settled.update(region.perms.items())


@rule(op.Transpose(const.x, perm=var.perm))
def fold_transpose(x: Array, perm: Perm) -> Any:
    """Stores a constant in the order in which it is read"""
    require(x.dtype.kind != "O", "it holds strings")
    return x.transpose(perm)


@rule(op.Transpose(var.x, perm=var.perm).named("y"))
def transpose_to_reshape(x: Tensor, perm: Perm, y: Tensor) -> Any:
    """A Transpose that moves only axes of size 1 is a Reshape, which copies nothing"""
    require(only_moves_ones(x.shape, perm), "it reorders elements")
    return x if x.shape == y.shape else op.Reshape(x, constant_target(x.shape, y.shape))


def _as_perm(before: Sequence[Any], after: Sequence[Any]) -> list[int]:
    """The Transpose that equals a Reshape which moves only axes of size 1."""
    same = [size for size in before if size != 1] == [size for size in after if size != 1]
    require(same and len(before) == len(after), "the Reshape does more than move axes of size 1")
    ones = (axis for axis, size in enumerate(before) if size == 1)
    others = (axis for axis, size in enumerate(before) if size != 1)
    return [next(ones if size == 1 else others) for size in after]


@rule(
    any_of(
        op.Transpose(op.Reshape(var.x, var.target, **var.settings).named("inner"), perm=var.then),
        op.Reshape(op.Transpose(var.x, perm=var.first).named("inner"), var.target, **var.settings),
    ).named("y")
)
def merge_reshape_into_transpose(
    x: Tensor, inner: Tensor, y: Tensor, first: Perm | None, then: Perm | None
) -> Any:
    """A Transpose takes over a Reshape beside it that moves only axes of size 1"""
    require(len(inner.ir.uses()) == 1 and not inner.ir.is_graph_output(), "both are needed")
    perm = composed(first or _as_perm(x.shape, inner.shape), then or _as_perm(inner.shape, y.shape))
    return transposed(x, perm)


def _matrix(name: str) -> Any:
    x = getattr(var, name).where(rank=2, dtype=dtypes.FLOATS)
    return any_of(op.Transpose(x, perm=[1, 0]).named(f"{name}_flipped"), x)


def _product(a: Any, b: Any) -> Any:
    return any_of(op.Gemm(a, b, optional(var.c), **var.settings), op.MatMul(a, b))


def _no_bias(graph: Rewriter) -> int | None:
    return None if graph.opset >= 11 else 0


@rule(_product(_matrix("a"), _matrix("b")))
def fold_transpose_into_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    a_flipped: Any,
    b_flipped: Any,
    settings: Any,
    graph: Rewriter,
) -> Any:
    """Gemm(Transpose(a), b) = Gemm(a, b, transA=1), and likewise for b and for MatMul"""
    require(a_flipped or b_flipped, "no operand is transposed")
    settings = dict(settings or {})
    for name, flipped in (("transA", a_flipped), ("transB", b_flipped)):
        settings[name] = int(bool(settings.get(name)) != bool(flipped)) or None
    return op.Gemm(a, b, c or _no_bias(graph), **settings)


_MATRIX_A, _MATRIX_B = (x.where(rank=2, dtype=dtypes.FLOATS) for x in (var.a, var.b))


@rule(op.Transpose(_product(_MATRIX_A, _MATRIX_B), perm=[1, 0]))
def fold_transpose_after_gemm(
    a: Tensor, b: Tensor, c: Tensor | None, settings: Any, graph: Rewriter
) -> Any:
    """Transpose(a @ b) = Transpose(b) @ Transpose(a), which is one Gemm"""
    require(b.constant is None, "runtimes prepare constant weights only on the right")
    require(c is None or c.constant is not None, "the bias would need a Transpose")
    settings = settings or {}
    flags = {"transA": int(not settings.get("transB")), "transB": int(not settings.get("transA"))}
    bias = np.atleast_2d(c.constant).T.copy() if c else _no_bias(graph)
    return op.Gemm(b, a, bias, **settings | flags)


def transposes() -> Manager:
    """The transpose optimizer: joins, pushes and absorbs Transposes until nothing changes."""
    local = [remove_transpose, merge_transposes, fold_transpose, merge_reshape_into_transpose]
    # Last, since a Transpose that has become something else can no longer cancel.
    final = [fold_transpose_into_gemm, fold_transpose_after_gemm, transpose_to_reshape]
    moving = Manager(
        "move_transposes", [RuleSet("join_transposes", local), push_transposes], repeat=True
    )
    manager = Manager(
        "optimize_transposes", [moving, RuleSet("absorb_transposes", final)], repeat=True
    )
    manager.__doc__ = transposes.__doc__
    return manager


optimize_transposes = transposes()


class ConvertLayout(Pass):
    """Moves the channel axis of a model's inputs and outputs, then optimizes the Transposes.

    `to` is "channels_last" or "channels_first". Without `names`, it converts those of rank 4 and 5.
    """

    enabled_by_default = False
    changes_interface = True
    uses_editor_only = True

    def __init__(self, to: str, names: Sequence[str] | None = None) -> None:
        if to not in ("channels_last", "channels_first"):
            raise InputError(unknown_name("layout", to, ["channels_last", "channels_first"]))
        self._take_name(f"to_{to}")
        self.__doc__ = f"Makes a model take and give its images {to.replace('_', '-')}."
        self.to, self.names = to, [names] if isinstance(names, str) else names

    def apply(self, graph: Rewriter) -> None:
        main = graph.ir.graph
        required = [value for value in main.inputs if value.const_value is None]
        ranks = {
            value: len(graph.facts[value].shape or declared(value).shape or ())
            for value in (*required, *main.outputs)
        }
        chosen = self._chosen(ranks)
        if not chosen:
            return
        with batch(graph) as edits:
            for value in chosen:
                last = (0, *range(2, ranks[value]), 1)
                perm = last if self.to == "channels_last" else inverse(last)
                _convert_interface(edits, value, perm)
            graph.resynchronize()
        graph.run(optimize_transposes)

    def _chosen(self, ranks: dict[ir.Value, int]) -> list[ir.Value]:
        if self.names is None:
            return [value for value, rank in ranks.items() if rank in (4, 5)]
        by_name = {str(value.name): value for value in ranks}
        for name in self.names:
            if name not in by_name:
                raise InputError(unknown_name("input or output", name, by_name))
            if ranks[by_name[name]] < 3:
                raise InputError(f"{name!r} needs a known rank of 3 or more to have a layout.")
        return [by_name[name] for name in dict.fromkeys(self.names)]


def _convert_interface(edits: Batch, value: ir.Value, perm: Perm) -> None:
    graph, shape, main = edits.graph, value.shape, edits.graph.ir.graph
    if not value.is_graph_input():
        outer = edits.derive(op.Transpose(value, perm=perm), value, main)
        main.outputs[:] = [outer if each is value else each for each in main.outputs]
        name, inner_name = str(value.name), str(outer.name)
        graph.set_name(value, inner_name)
        graph.set_name(outer, name)
        outer.type, outer.doc_string = value.type, value.doc_string
        outer.metadata_props.update(value.metadata_props)
    else:
        outer = value
        if uses := value.uses():
            inner = edits.derive(op.Transpose(value, perm=inverse(perm)), value, main)
            for reader, position in uses:
                graph.set_input(reader, position, inner)
    if shape is not None:
        outer.shape = ir.Shape([shape[axis] for axis in perm])


to_channels_last = ConvertLayout("channels_last")
to_channels_first = ConvertLayout("channels_first")
