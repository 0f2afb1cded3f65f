"""Keeps rewrites that round differently away from whatever feeds a quantizer.

A change in the last bit can move a number into the next bucket, and the error then grows from
layer to layer.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from passlab.ops import dtypes
from passlab.ops.evaluation import QUANTIZERS, subgraphs
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import require

# Runtimes have their fused operators for these types, and compute them in 32 bits.
FUSABLE = dtypes.HALVES | {dtypes.FLOAT32}

_searched: weakref.WeakKeyDictionary[Rewriter, tuple[int, bool]] = weakref.WeakKeyDictionary()


def _has_quantizers(graph: Rewriter) -> bool:
    """Looks once in each pass."""
    passes = len(graph.execution.spans)
    if graph not in _searched or _searched[graph][0] != passes:
        _searched[graph] = passes, any(node.op_type in QUANTIZERS for node in graph.nodes)
    return _searched[graph][1]


def feeds_quantizer(node: ir.Node, graph: Rewriter) -> bool:
    """Whether a quantizer may depend on the numbers that this node computes."""
    if not _has_quantizers(graph):
        return False
    pending, seen = [node], {node}
    while pending:
        for value in pending.pop().outputs:
            if value.is_graph_output() and value.graph is not graph.ir.graph:
                return True
            for reader in value.consumers():
                if reader.op_type in QUANTIZERS or subgraphs(reader):
                    return True
                if reader not in seen and reader.op_type not in ("Shape", "Size"):
                    seen.add(reader)
                    pending.append(reader)
    return False


def rounds_differently(function: Callable[..., Any]) -> Callable[..., Any]:
    """Goes under `@rule`, on a rule whose result is equal only up to rounding."""
    own = inspect.signature(function).parameters
    added = [name for name in ("node", "graph") if name not in own]

    @functools.wraps(function)
    def guarded(**given: Any) -> Any:
        require(not feeds_quantizer(given["node"], given["graph"]), "it feeds a quantizer")
        return function(**{name: item for name, item in given.items() if name not in added})

    first = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in added]
    vars(guarded)["__signature__"] = inspect.Signature([*first, *own.values()])
    return guarded
