"""Einsum as the matrix product that back ends are fast at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.ops import dtypes
from passlab.passes.decompositions import decomposition
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Tensor, op, require, var

Labels = Sequence[str]


def _in_order(x: Any, labels: Labels, wanted: Labels) -> Any:
    """Sums over the axes that are not wanted, and orders the others."""
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        x = op.ReduceSum(x, axes=summed, keepdims=0)
    kept = [label for label in labels if label in wanted]
    return x if kept == wanted else op.Transpose(x, perm=list(map(kept.index, wanted)))


def _fixed(x: Tensor, labels: Labels, chosen: Labels) -> list[int]:
    sizes = [x.shape[labels.index(label)] for label in chosen]
    require(all(isinstance(n, int) and n for n in sizes), "it merges axes of no fixed size")
    return sizes


def _matrices(x: Tensor, labels: Labels, batch: Labels, rows: Labels, columns: Labels) -> Any:
    ordered = _in_order(x, labels, [*batch, *rows, *columns])
    if len(rows) == len(columns) == 1:
        return ordered
    sizes = [math.prod(_fixed(x, labels, group)) for group in (rows, columns)]
    return op.Reshape(ordered, [0] * len(batch) + sizes)


@decomposition(
    op.Einsum(var.a.where(dtype=dtypes.FLOATS), *var.others, **var.settings),
    """(float[n,3,4] x, float[n,5,4] w) => (y) { y = Einsum<equation = "bik,bjk->bji">(x, w) }""",
)
def decompose_einsum(a: Tensor, others: list[Tensor], node: ir.Node, graph: Rewriter) -> Any:
    """An Einsum of one or two operands is a MatMul between Transposes and Reshapes"""
    require(len(others) < 2, "it has more than two operands")
    how: Any = graph.operator(node)
    require(how and node not in graph.facts.errors, "its equation does not fit its operands")
    terms, wanted = how.labels(*(x.rank for x in (a, *others)))
    require(all(len(set(t)) == len(t) for t in (*terms, wanted)), "it takes a diagonal")
    if not others:
        return _in_order(a, terms[0], wanted)
    (b,), (left, right) = others, terms
    batch = [label for label in wanted if label in left and label in right]
    rows, columns = ([x for x in wanted if x in term and x not in batch] for term in terms)
    inner = [label for label in left if label in right and label not in wanted]
    pairs = ((a.shape[left.index(label)], b.shape[right.index(label)]) for label in inner)
    require(all(m == n for m, n in pairs), "an axis that it sums over may be broadcast")
    y = op.MatMul(
        _matrices(a, left, batch, rows, inner), _matrices(b, right, batch, inner, columns)
    )
    if not len(rows) == len(columns) == 1:
        sizes = [*_fixed(a, left, rows), *_fixed(b, right, columns)]
        y = op.Reshape(y, np.array([0] * len(batch) + sizes, np.int64))
    return _in_order(y, [*batch, *rows, *columns], wanted)
