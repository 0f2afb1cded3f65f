"""The facts about every value of a model, kept current while it is edited.

Only the annotations of the model's inputs are trusted. Those of other values are often left over
from another batch size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.adapting import restored
from passlab.graph.structure import all_nodes, is_op
from passlab.ops import Fact, dtypes
from passlab.ops.evaluation import subgraphs
from passlab.ops.inference import ShapeError, infer

# Exporters give these names to dimensions that have nothing to do with each other.
_NO_NAMES = frozenset({None, "", "?", "-1", "None", "none", "unk", "unknown", "dynamic"})


def declared(value: ir.Value) -> Fact:
    """What a value's annotation says."""
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return Fact(container=restored(ir.serde.serialize_value(value).type))
    dtype = dtypes.from_onnx(value.dtype) if value.dtype else None
    return Fact(dtype, None if value.shape is None else tuple(map(_declared_size, value.shape)))


def _declared_size(size: int | ir.SymbolicDim) -> dims.MaybeDim:
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if size.value in _NO_NAMES else dims.named(str(size.value))


def annotate(value: ir.Value, fact: Fact) -> None:
    """Writes a fact into a value's annotation."""
    if fact.dtype is not None:
        value.type = ir.TensorType(dtypes.to_onnx(fact.dtype))
    if fact.shape is not None:
        value.shape = ir.Shape(map(_annotated_size, fact.shape))


def contradicts(value: ir.Value, fact: Fact) -> bool:
    """Whether an annotation has another rank, or fixes a size that is different or can vary."""
    if value.shape is None or fact.shape is None:
        return False
    return len(value.shape) != fact.rank or any(
        isinstance(stated, int) and stated != size and dims.is_named(size)
        for stated, size in zip(value.shape, fact.shape, strict=True)
    )


def _annotated_size(size: dims.MaybeDim) -> int | str | None:
    if isinstance(size, int):
        return size
    return repr(size).strip("'") if dims.is_named(size) else None


def _same(a: Fact, b: Fact) -> bool:
    return (
        a.shape == b.shape
        and a.dtype == b.dtype
        and (a.constant is None) == (b.constant is None)
        and (a.symbols is b.symbols or np.array_equal(a.symbols, b.symbols))
    )


class Facts(dict[ir.Value, Fact]):
    """Maps each value to its Fact. `errors` has the nodes whose inputs do not fit together."""

    def __init__(self, model: ir.Model, inputs: Mapping[str, Fact] | None = None) -> None:
        self._opsets = model.opset_imports
        self._stale: set[ir.Node] = set()
        self._origins: dict[dims.Dim, ir.Value] = {}  # Where each unknown size first appeared.
        self.errors: dict[ir.Node, str] = {}
        for value in model.graph.inputs:
            self._set(value, (inputs or {}).get(value.name or "") or declared(value))
        for node in all_nodes(model.graph):
            self.infer(node)

    def __missing__(self, value: ir.Value) -> Fact:
        if value.is_graph_input():  # Of a loop's body, where shapes may differ between rounds.
            found = declared(value)
            fact = Fact(found.dtype, container=found.container)
        elif value.const_value is not None:
            fact = Fact.of(value.const_value.numpy())
        else:
            fact = Fact()
        self[value] = fact
        return fact

    def version(self, node: ir.Node) -> int:
        return node.version or self._opsets.get(node.domain, 1)

    def of_inputs(self, node: ir.Node) -> list[Fact | None]:
        return [None if value is None else self[value] for value in node.inputs]

    def infer(self, node: ir.Node) -> bool:
        """Works out the facts of a node's outputs. Returns whether any of them changed."""
        self.errors.pop(node, None)
        try:
            if is_op(node, "If"):
                found = self._either_branch(node)
            elif is_op(node, "Loop", "Scan"):
                found = self._after_rounds(node)
            else:
                found = infer(node, self.version(node), self.of_inputs(node))
        except ShapeError as error:
            self.errors[node] = str(error)
            found = []
        changed = False
        for position, value in enumerate(node.outputs):
            fact = found[position] if position < len(found) else Fact()
            if fact.dtype is None and fact.container is None:
                stated = declared(value)
                fact = Fact(stated.dtype, fact.shape, container=stated.container)
            changed |= self._set(value, fact)
        return changed

    def _set(self, value: ir.Value, fact: Fact) -> bool:
        old = self.get(value)
        if fact.shape is not None and None in fact.shape:
            known = old.shape if old and old.shape and old.rank == fact.rank else None
            sizes = (
                size if size is not None else known[axis] if known else self._fresh_size(value)
                for axis, size in enumerate(fact.shape)
            )
            fact.shape = tuple(sizes)
        self[value] = fact
        return old is None or not _same(old, fact)

    def _fresh_size(self, value: ir.Value) -> dims.Sym:
        size = dims.fresh()
        self._origins[size] = value
        return size

    def _after_rounds(self, node: ir.Node) -> list[Fact]:
        """Only the element types: shapes may differ from one round to the next."""
        results = [self[value] for body in subgraphs(node) for value in body.outputs]
        return [Fact(fact.dtype) for fact in results[-len(node.outputs) :]]

    def _either_branch(self, node: ir.Node) -> list[Fact]:
        def either(a: Fact, b: Fact) -> Fact:
            shape: Any = None
            if a.shape is not None and b.shape is not None and a.rank == b.rank:
                shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
            return Fact(a.dtype or b.dtype, shape, container=a.container)

        branches = [[self[value] for value in graph.outputs] for graph in subgraphs(node)]
        return list(map(either, *branches)) if len(branches) == 2 else []

    def note_replacement(self, old: ir.Value, new: ir.Value) -> None:
        """Called before the readers of `old` are pointed at `new`, which equals it."""
        before, after = self[old], self[new]
        if _same(before, after):
            return
        self._stale.update(old.consumers())

    def adopt(self, new: ir.Value, old: ir.Value) -> None:
        """Lets a fresh value keep what was known about the one that it replaces."""
        before, after = self[old], self[new]
        if before.shape is None or after.constant is not None:
            return
        if after.shape is None:
            after.shape = before.shape
        elif after.rank == before.rank:
            pairs = zip(after.shape, before.shape, strict=True)
            after.shape = tuple(
                m
                if not dims.is_named(n) and (dims.is_named(m) or self._origins.get(n) is new)
                else n
                for n, m in pairs
            )

    def forget(self, node: ir.Node) -> None:
        self.errors.pop(node, None)
        for value in node.outputs:
            self.pop(value, None)

    def refresh(self, nodes: Iterable[ir.Node]) -> None:
        """Carries what edits have revealed to the nodes after them. `nodes` are in order."""
        if not self._stale:
            return
        for node in nodes:
            if (node in self._stale or node.op_type == "If") and self.infer(node):
                for value in node.outputs:
                    self._stale.update(value.consumers())
        self._stale.clear()
