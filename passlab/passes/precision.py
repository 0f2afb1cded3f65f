"""Computing in a narrower type, behind an unchanged interface. These are disabled by default."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core.errors import InputError
from passlab.graph.structure import describe, is_op
from passlab.ops import Kind, dtypes, lookup
from passlab.ops.base import signature
from passlab.ops.evaluation import RANDOM, subgraphs
from passlab.ops.facts import Array
from passlab.passes.batching import Batch, batch, is_in_graph
from passlab.passes.settings import attributes
from passlab.rewrite.passes import Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Call, op

_WIDE: dict[dtypes.DType, dtypes.DType] = {
    dtypes.INT32: dtypes.INT64,
    dtypes.FLOAT16: dtypes.FLOAT32,
    dtypes.BFLOAT16: dtypes.FLOAT32,
}
_TOLERANCES = {dtypes.FLOAT16: 1e-2, dtypes.BFLOAT16: 1e-1}
# The type of an operand decides more for these than the schema says.
_NEVER = RANDOM | {"BitCast", "CastLike", "EyeLike", "QuantizeLinear", "DequantizeLinear"}
# In 16 bits these overflow, or stop counting.
_NEED_RANGE = frozenset(
    {"Pow", "Range", "CumSum", "CumProd", "ReduceSum", "ReduceMean", "ReduceProd"}
    | {"ReduceL1", "ReduceL2", "ReduceSumSquare"}
)
# These read a narrow operand only if there is one already.
_INDIFFERENT = ("Cast", "Shape", "Size")


class ConvertPrecision(Pass):
    """Computes in int32 in place of int64, or in float16 or bfloat16 in place of float32.

    Inputs and outputs keep their types. Operators named in `keep` stay wide. A constant that does
    not fit is an error.
    """

    enabled_by_default = False
    uses_editor_only = True

    def __init__(self, to: Any, keep: Iterable[str] = ()) -> None:
        found = [dtype for dtype in _WIDE if str(dtype) == getattr(to, "__name__", str(to))]
        if not found:
            raise InputError(f"Cannot convert to {to!r}. Choose from: int32, float16, bfloat16.")
        self.narrow, self.keep = found[0], frozenset([keep] if isinstance(keep, str) else keep)
        self.to = str(self.narrow)
        self.tolerance = _TOLERANCES.get(self.narrow, self.tolerance)
        self._take_name(f"to_{self.narrow}")
        self.__doc__ = f"Computes in {self.to} in place of {_WIDE[self.narrow]}."

    def apply(self, graph: Rewriter) -> None:
        plan = _Plan(graph, self.narrow, self.keep)
        if plan.changes:
            with batch(graph) as edits:
                plan.carry_out(edits)


class _Plan:
    """For each node that changes, the positions of its inputs and outputs that become narrow."""

    def __init__(self, graph: Rewriter, narrow: dtypes.DType, keep: frozenset[str]) -> None:
        self._graph, self._facts = graph, graph.facts
        self._narrow, self._wide, self._keep = narrow, _WIDE[narrow], keep
        self._is_float = narrow in dtypes.FLOATS
        self._narrowed: set[ir.Value | None] = set()
        self._guarded: set[ir.Value | None] = set()  # Wide on purpose, as is what follows from it.
        self.changes: dict[ir.Node, tuple[list[int], list[int]]] = {}
        for node in graph.find():
            inputs, outputs = self._positions(node)
            if (inputs or outputs) and graph.allows(node):
                self.changes[node] = inputs, outputs
                self._narrowed.update(node.outputs[position] for position in outputs)
            if is_op(node, "Shape", "Size") or self._needs_range(node) or self._follows(node):
                self._guarded.update(set(node.outputs) - self._narrowed)

    def _is_wide(self, value: ir.Value | None) -> bool:
        return value is not None and self._facts[value].dtype == self._wide

    def _varying(self, values: Sequence[ir.Value | None]) -> list[ir.Value | None]:
        return [v for v in values if self._is_wide(v) and self._graph.constant(v) is None]

    def _needs_range(self, node: ir.Node) -> bool:
        if node.op_type in self._keep:
            return True
        squares = is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
        constants = (self._graph.constant(value) for value in node.inputs if self._is_wide(value))
        return self._is_float and (
            squares or node.op_type in _NEED_RANGE or any(map(self._vanishes, constants))
        )

    def _vanishes(self, array: Array) -> bool:
        """Whether a constant, such as an epsilon, would become zero."""
        if array is None or array.size != 1:
            return False
        return bool(0 < abs(array.item()) < 1 and not array.astype(self._narrow).item())

    def _follows(self, node: ir.Node) -> bool:
        """Whether a node is part of the arithmetic on shapes, or on a sum that needs the range."""
        varying, described = self._varying(node.inputs), lookup(node.domain, node.op_type)
        is_simple = not self._is_float or (described and described.kind is Kind.ELEMENTWISE)
        return bool(varying and is_simple and self._guarded.issuperset(varying))

    def _positions(self, node: ir.Node) -> tuple[list[int], list[int]]:
        found = signature(node.domain, node.op_type, self._facts.version(node))
        facts = [self._facts[value] for value in (*node.inputs, *node.outputs) if value]
        if found is None or found.schema is None or node.domain or node.op_type in _NEVER:
            return [], []
        if subgraphs(node) or any(fact.container is not None for fact in facts):
            return [], []
        if self._needs_range(node) or self._follows(node):
            return [], []
        inputs = [
            position
            for position, value in enumerate(node.inputs)
            if self._is_wide(value)
            and self._narrow in found.allowed_types.get(found.type_variable(position) or "", ())
            and (node.op_type not in _INDIFFERENT or value in self._narrowed)
        ]
        variables = {found.type_variable(position) for position in inputs}
        if any(self._facts[value].dtype is None for value in node.inputs if value):
            return [], []
        outputs = [
            position
            for position, value in enumerate(node.outputs)
            if found.result(position)[0] in variables
            or (
                is_op(node, "Cast", "ConstantOfShape")
                and self._is_wide(value)
                and self._narrow in found.result(position)[1]
            )
        ]
        if is_op(node, "Cast") and not inputs and self._is_bridge(node):
            return [], []
        self._check_constants(node, inputs, outputs)
        return inputs, outputs

    def _is_bridge(self, node: ir.Node) -> bool:
        """Whether a Cast widens what is narrow already, so that its readers can do without it."""
        source = node.inputs[0]
        return (
            is_op(node, "Cast") and source is not None and self._facts[source].dtype == self._narrow
        )

    def _check_constants(self, node: ir.Node, inputs: list[int], outputs: list[int]) -> None:
        values = [*(node.inputs[i] for i in inputs), *(node.outputs[i] for i in outputs)]
        arrays = [self._graph.constant(value) for value in values]
        if is_op(node, "Slice"):  # Its bounds are clamped anyway.
            arrays = arrays[: 0 in inputs]
        if is_op(node, "ConstantOfShape") and outputs:
            arrays.append(attributes(node).get("value"))
        for array in arrays:
            if array is not None and (number := self._misfit(array)) is not None:
                raise InputError(
                    f"{describe(node)} has the constant {number:g}, which does not fit into "
                    f"{self._narrow}. ConvertPrecision(..., keep=[{node.op_type!r}]) leaves it."
                )

    def _limits(self) -> tuple[Any, Any]:
        if self._is_float:
            return -dtypes.largest_finite(self._narrow), dtypes.largest_finite(self._narrow)
        return dtypes.limits(self._narrow)

    def _misfit(self, array: Array) -> Any:
        low, high = self._limits()
        if not array.size or (array.min() >= low and array.max() <= high):
            return None
        outside = array[(array < low) | (array > high)]
        if self._is_float:
            # The largest float stands for "masked" in any type. Fused masks lie a step below it.
            masked = dtypes.largest_finite(self._wide) * (1 - dtypes.epsilon(self._wide))
            outside = outside[np.abs(outside) < masked]
        return outside.flat[0].item() if outside.size else None

    def _converted(self, array: Array) -> Array:
        clamped = np.clip(array, *self._limits())
        if self._is_float:
            clamped = np.where(np.isinf(array), array, clamped)
        return np.asarray(clamped).astype(self._narrow)

    def carry_out(self, edits: Batch) -> None:
        """Each node is rebuilt between Casts, and the next one reads from before the last Cast."""
        forms: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        for node, (inputs, outputs) in self.changes.items():
            operands = list(node.inputs)
            for position in inputs:
                value = operands[position]
                assert value is not None
                if not is_in_graph(forms.get((value, node.graph))):
                    forms[value, node.graph] = edits.derive(self._form(value), value, node.graph)
                operands[position] = forms[value, node.graph]
            settings = attributes(node)
            if is_op(node, "Cast") and outputs:
                settings["to"] = self._narrow
            if is_op(node, "ConstantOfShape"):
                settings["value"] = self._converted(settings.get("value", np.zeros(1)))
            results = Call("", node.op_type, tuple(operands), settings).outputs(len(node.outputs))
            widened = (
                op.Cast(y, to=self._wide) if i in outputs else y for i, y in enumerate(results)
            )
            edits.replace(node, list(widened))

    def _form(self, value: ir.Value) -> Any:
        array, producer = self._graph.constant(value), value.producer()
        if producer is not None and producer.inputs and self._is_bridge(producer):
            return producer.inputs[0]
        return op.Cast(value, to=self._narrow) if array is None else self._converted(array)


to_int32 = ConvertPrecision("int32")
to_float16 = ConvertPrecision("float16")
to_bfloat16 = ConvertPrecision("bfloat16")
