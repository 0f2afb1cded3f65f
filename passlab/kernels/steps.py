"""A step: nodes that run as one, with the memory that they read and write."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.kernels.memory import ALIGNMENT, View
from passlab.ops import Fact, Operator
from passlab.ops.evaluation import evaluate
from passlab.ops.facts import Array


class Unsupported(Exception):
    """An implementation cannot run a step. The message says why."""


@dataclass(frozen=True)
class Operation:
    """A node with all its shapes known. `operator` is None where we have no array code for it."""

    node: ir.Node
    operator: Operator | None
    operands: tuple[ir.Value | None, ...]


@dataclass(eq=False)
class Step:
    """A step with no operations copies its input to another layout or type."""

    operations: list[Operation]
    inputs: dict[ir.Value, View]
    outputs: dict[ir.Value, View]
    facts: Mapping[ir.Value, Fact]
    opsets: Mapping[str, int]
    # Single constant numbers. They take no memory, and are written into a kernel's source.
    literals: dict[ir.Value, Array] = field(default_factory=dict)
    fault_flag: View | None = None
    # The steps of one phase may run at the same time, if they are on different streams.
    phase: int = 0
    stream: int = 0
    implementation: str = ""
    is_plain: bool = True  # Whether that comes straight from the operators' own description.
    launches: list[Any] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # Implementations, with reasons.

    @property
    def op_types(self) -> list[str]:
        return [operation.node.op_type for operation in self.operations] or ["Copy"]

    @property
    def views(self) -> Iterable[View]:
        return (*self.inputs.values(), *self.outputs.values())

    def sole_operator(self, kind: Any) -> Any:
        """The operator, if the step is a single one of this kind. Else it is another's to run."""
        if len(self.operations) != 1 or not isinstance(self.operations[0].operator, kind):
            raise Unsupported
        return self.operations[0].operator

    def operand_views(self, count: int) -> list[Any]:
        """The views of a sole operator's operands, with None for those that are absent."""
        views = [None if v is None else self.inputs[v] for v in self.operations[0].operands]
        return views + [None] * (count - len(views))

    @property
    def flops(self) -> int:
        total = 0
        for operation in self.operations:
            if operation.operator is not None:
                operands = [value and self.facts[value].shape for value in operation.operands]
                results = [self.facts[value].shape for value in operation.node.outputs]
                total += operation.operator.flops(operands, results) or 0
        return total

    @property
    def nbytes(self) -> int:
        """The bytes that must pass through memory. A Gather reads only what it picks."""
        written = sum(view.touched_bytes for view in self.outputs.values())
        tables = {each.operands[0] for each in self.operations if "Gather" in each.node.op_type}
        return written + sum(
            min(view.touched_bytes, written) if value in tables else view.touched_bytes
            for value, view in self.inputs.items()
        )

    def signature(self) -> str:
        """Equal for steps that differ only in their addresses, as those of repeated layers do."""
        made = (value for each in self.operations for value in each.node.outputs)
        numbers = {v: n for n, v in enumerate(dict.fromkeys((*self.inputs, *self.literals, *made)))}
        places = [view.place for view in self.views]
        parts = (
            [
                (
                    op.node.op_type,
                    op.operator and vars(op.operator),
                    [v and numbers[v] for v in op.operands],
                )
                for op in self.operations
            ],
            [(self.facts[v].dtype.num, self.facts[v].shape, v in self.outputs) for v in numbers],
            [
                (v.dtype.num, v.shape, v.strides, v.offset % ALIGNMENT, v.buffer.nbytes >> 28)
                for v in self.views
            ],
            [places.index(place) for place in places],
            [array.tobytes() for array in self.literals.values()],
        )
        with np.printoptions(floatmode="unique"):
            return repr(parts)

    def describe(self) -> str:
        names = [f"{each.node.op_type} node {each.node.name!r}" for each in self.operations]
        return ", ".join(names) or f"the copy of {next(iter(self.inputs)).name!r}"

    def compute(self, xp: Any, inputs: Mapping[ir.Value, Array]) -> dict[ir.Value, Array]:
        """Runs the operations on arrays as they are stored. Returns the outputs likewise."""
        values = {v: x.astype(self.facts[v].dtype, copy=False) for v, x in inputs.items()}
        values.update((value, xp.asarray(x)) for value, x in self.literals.items())
        for operation in self.operations:
            node = operation.node
            if operation.operator is None:
                results = evaluate(node, self.opsets, values)
            else:
                operands = [None if v is None else values[v] for v in operation.operands]
                types = [self.facts[value].dtype for value in node.outputs]
                results = operation.operator.apply(xp, operands, types)
            values.update(zip(node.outputs, results, strict=False))
        return {v: xp.narrow(values[v], view.dtype) for v, view in self.outputs.items()}
