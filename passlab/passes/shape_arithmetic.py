"""Removing the Shape, Gather and Concat nodes with which exporters spell out dynamic shapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from passlab.core import dims
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, op, require, var


def constant_target(source: Sequence[dims.Dim], result: Sequence[dims.Dim]) -> list[int]:
    """The constant with which a Reshape gives `result`: 0 copies a size and -1 takes the rest."""
    require(0 not in result, "the result is empty")
    target = [
        size if isinstance(size, int) else 0 if size in source[axis : axis + 1] else -1
        for axis, size in enumerate(result)
    ]
    require(target.count(-1) <= 1, "more than one size is neither fixed nor copied")
    # A size that follows from the data, such as a count of detections, may well be zero.
    copied = (size for size, entry in zip(result, target, strict=True) if entry == 0)
    require(-1 not in target or all(map(dims.is_named, copied)), "-1 cannot be solved if empty")
    return target


@rule(op.Reshape(var.x, var.shape, **var.settings).named("y"))
def freeze_reshape_target(x: Tensor, shape: Tensor, y: Tensor) -> Any:
    """Gives a Reshape a constant target in place of one computed from shapes"""
    require(shape.constant is None, "the target is a constant already")
    return op.Reshape(x, constant_target(x.fact.shape or (), y.shape))


@graph_pass(uses_editor_only=True)
def share_shape_values(graph: Rewriter) -> None:
    """Computes a size, or a list of sizes, once, however many ways the model arrives at it."""
    first: dict[Hashable, ir.Value] = {}
    for node in graph.find():
        value = node.outputs[0]
        fact = graph.facts[value]
        if fact.symbols is None or len(node.outputs) > 1:
            continue
        sizes = tuple(fact.symbols.flat)
        if None not in sizes:
            key = node.graph, fact.dtype, fact.shape, sizes
            original = first.setdefault(key, value)
            if original.graph is None:
                first[key] = value
            elif original is not value:
                graph.replace(value, original)
