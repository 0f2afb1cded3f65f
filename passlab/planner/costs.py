"""What nodes and plans cost, worked out from their shapes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from passlab.core import dims
from passlab.core.collector import collector_paused
from passlab.core.frames import DataFrame, frame
from passlab.graph import provenance
from passlab.graph.interface import Shapes
from passlab.graph.model import ModelLike, load
from passlab.graph.shapes import Facts
from passlab.graph.structure import all_nodes, is_op
from passlab.ops import Fact, dtypes
from passlab.ops.base import Kind, bind
from passlab.passes.pipelines import SetInterface
from passlab.planner.floors import PEAKS
from passlab.planner.plan import Plan


def estimated_ms(plan: Plan) -> float:
    """Each step pays for its launches and its floor: enough to rank plans, not to predict times."""
    peaks, precision = PEAKS[plan.target.device], plan.target.precision
    steps = (len(s.launches) * peaks.launch_us + peaks.floor_us(s, precision) for s in plan.steps)
    return (sum(steps) + len(plan.eager) * PEAKS["cpu"].launch_us) / 1e3


@collector_paused()
def cost(model: ModelLike, *, shapes: Shapes | None = None) -> DataFrame:
    """A row for each node, with its `flops`, the `bytes` it reads and writes, and `parameters`.

    Where dimensions are dynamic, entries are expressions such as `8192*batch*length`, and columns
    still add up. `shapes` makes them numbers. What cannot be known is missing. A weight counts
    among the parameters of its first reader, and the body of a loop or branch counts once.
    """
    source = SetInterface(shapes, None).run(model).model if shapes else load(model)
    facts, counted = Facts(source.ir), set[ir.Value]()
    rows = []
    for node in all_nodes(source.ir.graph):
        weights = {v for v in node.inputs if v is not None and _is_weight(v, facts[v])} - counted
        counted |= weights
        parameters = sum(facts[value].constant.size for value in weights)
        module = "/".join(provenance.module_path(node))
        rows.append((node.name, node.op_type, module, *_work(node, facts), parameters))
    return frame(rows, ["name", "op_type", "module", "flops", "bytes", "parameters"])


def _is_weight(value: ir.Value, fact: Fact) -> bool:
    """Shapes, axes and literal scalars are constants too, but nobody counts them as parameters."""
    is_stored = value.is_initializer() or is_op(value.producer(), "Constant")
    return is_stored and fact.constant is not None and fact.rank > 0 and fact.dtype != dtypes.INT64


def _work(node: ir.Node, facts: Facts) -> tuple[dims.MaybeDim, dims.MaybeDim]:
    inputs, outputs = facts.of_inputs(node), [facts[v] for v in node.outputs if v.name]
    if is_op(node, "Constant", "Shape", "Size"):
        return 0, 0
    operator = None if node in facts.errors else bind(node, facts.version(node), inputs)
    if operator is None:
        return None, _bytes([*inputs, *outputs])
    if operator.kind is Kind.RESHAPE:
        return 0, 0
    operands = [inputs[position] for position in operator.operands]
    if operator.kind in (Kind.VIEW, Kind.MOVE):  # They read only what they write.
        return 0, _bytes(outputs * 2)
    moved, flops = _bytes([*operands, *outputs]), None
    if all(fact is None or fact.shape is not None for fact in (*operands, *outputs)):
        shapes = [fact and fact.shape for fact in operands]
        flops = operator.flops(shapes, [fact.shape for fact in outputs])
    return flops if dims.is_named(flops) else None, moved


def _bytes(tensors: Iterable[Fact | None]) -> dims.MaybeDim:
    total: Any = 0
    for fact in filter(None, tensors):
        if fact.dtype is None or fact.shape is None or None in fact.shape:
            return None
        total += dims.product((fact.dtype.itemsize, *fact.shape))
    return total if dims.is_named(total) else None
