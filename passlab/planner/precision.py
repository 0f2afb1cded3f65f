"""Keeps attention scores usable when they are stored in 16 bits."""

from __future__ import annotations

from passlab.graph.structure import is_op
from passlab.ops import dtypes
from passlab.planner.builder import Builder
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import op

_BETWEEN = ("Add", "Sub", "Mul", "Div", "Where", "Reshape", "Transpose")
_MAX_DISTANCE = 6


@graph_pass(uses_editor_only=True)
def clamp_scores(graph: Rewriter) -> None:
    """A product may overflow fp16, and a Softmax would turn that infinity into a row of NaNs.

    The Clip that this adds becomes part of the Softmax's kernel.
    """
    if not isinstance(graph, Builder) or graph.target.precision != "fp16":
        return
    largest = dtypes.largest_finite(dtypes.FLOAT16)
    for softmax in graph.find("Softmax", "LogSoftmax"):
        readers = [softmax] if softmax.graph is graph.ir.graph else []
        for _ in range(_MAX_DISTANCE):
            edges = [(value, node) for node in readers for value in set(node.inputs) if value]
            for value, reader in edges:
                source = graph.tensor(value)
                is_product = source.op_type in ("Linear", "MatMul", "Gemm", "FusedConv", "Conv")
                if is_product and source.fact.dtype == dtypes.FLOAT32:
                    graph.insert_between(value, reader, op.Clip(source, -largest, largest))
            sources = dict.fromkeys(value.producer() for value, _ in edges)
            readers = [node for node in sources if node and is_op(node, *_BETWEEN)]
