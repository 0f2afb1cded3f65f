"""Removing the Shape, Gather and Concat nodes with which exporters spell out dynamic shapes."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.structure import is_op, use_count
from passlab.ops import Fact, dtypes
from passlab.passes.sources import only_reader
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Call, Tensor, Term, any_of, const, op, parts, require, var

# How many values that hold a size are remembered as places to get it from.
_CHOICES = 4


def constant_target(
    source: Sequence[dims.Dim], result: Sequence[dims.Dim], given: Sequence[Any] = ()
) -> list[int]:
    """The constant with which a Reshape gives `result`: 0 copies a size and -1 takes the rest.

    `given` is the target that the model has for it now.
    """
    require(0 not in result, "the result is empty")
    target = [
        size if isinstance(size, int) else 0 if size in source[axis : axis + 1] else -1
        for axis, size in enumerate(result)
    ]
    require(target.count(-1) <= 1, "more than one size is neither fixed nor copied")
    if -1 in target and 0 in target:
        # A copied size may be zero. Then -1 has no solution, which is no loss if it had none.
        axis = target.index(-1)
        require(-1 in given[axis : axis + 1], "-1 could not be solved for an empty tensor")
    return target


@rule(op.Reshape(var.x, var.shape, **var.settings).named("y"))
def freeze_reshape_target(x: Tensor, shape: Tensor, y: Tensor) -> Any:
    """Gives a Reshape a constant target in place of one computed from shapes"""
    require(shape.constant is None, "the target is a constant already")
    given = shape.fact.contents().tolist() if shape.fact.is_small else ()
    return op.Reshape(x, constant_target(x.fact.shape or (), y.shape, given))


class _Sizes:
    """The values of one graph that hold sizes, up to the node that is being looked at."""

    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self._whole: dict[Hashable, ir.Value] = {}
        self._holders: dict[dims.Dim, list[tuple[ir.Value, list[Any]]]] = defaultdict(list)

    def add(self, value: ir.Value, fact: Fact) -> None:
        sizes = fact.symbols.ravel().tolist()
        self._whole[fact.dtype, fact.shape, *sizes] = value
        if fact.dtype == dtypes.INT64 and fact.rank == 1:
            for size in dict.fromkeys(sizes):
                if isinstance(size, dims.Sym) and len(self._holders[size]) < _CHOICES:
                    self._holders[size].append((value, sizes))

    def equal_to(self, dtype: Any, shape: dims.Shape, sizes: Sequence[Any]) -> Tensor | None:
        value = self._whole.get((dtype, shape, *sizes))
        return self._graph.tensor(value) if value and value.graph is not None else None

    def picked(self, shape: dims.Shape, sizes: Sequence[Any]) -> Term | None:
        """These sizes by one node, from a value that has them all."""
        symbol = next(size for size in sizes if isinstance(size, dims.Sym))
        holders = self._holders[symbol]
        holders[:] = [pair for pair in holders if pair[0].graph is not None]
        for value, held in holders:
            if set(sizes) <= set(held):
                indices = np.array([held.index(size) for size in sizes]).reshape(shape)  # type: ignore[arg-type]
                return op.Gather(self._graph.tensor(value), indices)
        scalar = self.equal_to(dtypes.INT64, (), sizes) if shape == (1,) else None
        return scalar and op.Unsqueeze(scalar, axes=[0])

    def joined(self, sizes: Sequence[Any]) -> Term | None:
        pieces: list[Any] = []
        for is_number, run in itertools.groupby(sizes, lambda size: isinstance(size, int)):
            if is_number:
                pieces.append(list(run))
            else:
                pieces += [
                    self.equal_to(dtypes.INT64, (1,), [n]) or self.picked((1,), [n]) for n in run
                ]
        return None if len(pieces) < 2 or None in pieces else op.Concat(*pieces, axis=0)


def _is_cheaper(term: Term, node: ir.Node) -> bool:
    """Whether a term has fewer nodes than would go with `node`."""
    everything = list(parts(term))
    cost = sum(isinstance(part, Call) for part in everything)
    kept = {part.ir for part in everything if isinstance(part, Tensor)}
    dying, lost = [node], Counter[ir.Value]()
    for each in dying:
        for value in each.inputs:
            if value is not None and value not in kept and (source := value.producer()):
                lost[value] += 1
                if lost[value] == use_count(value) and len(source.outputs) == 1:
                    dying.append(source)
        if len(dying) > cost:
            return True
    return False


@graph_pass(uses_editor_only=True)
def share_shape_values(graph: Rewriter) -> None:
    """Computes each size once, and each list of sizes by the fewest nodes that it can find."""
    scopes: dict[Any, _Sizes] = defaultdict(lambda: _Sizes(graph))
    for node in graph.find():
        value = node.outputs[0]
        fact = graph.facts[value]
        if fact.symbols is None or len(node.outputs) > 1:
            continue
        known, sizes = scopes[node.graph], fact.symbols.ravel().tolist()
        if None in sizes or is_op(node, "Identity"):
            continue
        if original := known.equal_to(fact.dtype, fact.shape, sizes):
            graph.replace(value, original)
            continue
        if fact.dtype == dtypes.INT64 and fact.rank < 2:
            for term in (known.picked(fact.shape, sizes), known.joined(sizes)):
                if term and _is_cheaper(term, node) and graph.replace(value, term):
                    value = graph.added[-1].outputs[0]
                    break
        known.add(value, fact)


@rule(
    any_of(
        op.Gather(op.Shape(var.x).named("whole"), const.indices, **var.settings),
        op.Slice(op.Shape(var.x).named("whole"), *var.bounds),
    ).named("y"),
    examples=["(float[b,n] x) => (y) <int64[1] i = {1}> { s = Shape(x) y = Gather(s, i) }"],
    needs_opset=15,
)
def narrow_shape(x: Tensor, whole: Tensor, y: Tensor) -> Any:
    """Shape takes a range of axes by itself, from opset 15"""
    require(
        only_reader(whole.ir) and y.rank == 1 and y.fact.symbols is not None, "nothing is gained"
    )
    sizes = tuple(y.fact.symbols)
    starts = [axis for axis in range(x.rank) if x.shape[axis : axis + len(sizes)] == sizes]
    require(starts, "the axes are not adjacent")
    return op.Shape(x, start=starts[0], end=starts[0] + len(sizes))
