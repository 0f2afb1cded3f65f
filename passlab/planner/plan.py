"""The plan: all that a device needs to run a graph at one set of shapes. It is only data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from passlab.graph.shapes import Facts
from passlab.kernels.memory import Buffer, Order, Role, View
from passlab.kernels.steps import Operation, Step
from passlab.ops import dtypes
from passlab.ops.dtypes import DType
from passlab.ops.facts import Array
from passlab.rewrite.records import Span

# How float32 tensors are stored. Arithmetic and accumulation are always in float32.
PRECISIONS = {
    "fp32": dtypes.FLOAT32,
    "tf32": dtypes.FLOAT32,
    "fp16": dtypes.FLOAT16,
    "bf16": dtypes.BFLOAT16,
}


@dataclass(frozen=True)
class Target:
    device: str  # "cpu" or "cuda"
    precision: str = "fp32"
    force: Mapping[str, str] = field(default_factory=dict)
    autotune: bool = True

    def stored(self, dtype: DType) -> DType:
        return PRECISIONS[self.precision] if dtype == dtypes.FLOAT32 else dtype

    def tensor_core_multiple(self, dtype: DType) -> int:
        """Tensor cores take rows in pieces of 16 bytes. This is 1 where they are not used."""
        is_used = self.device == "cuda" and (self.precision != "fp32" or dtype in dtypes.HALVES)
        return 16 // self.stored(dtype).itemsize if is_used else 1


class Segment(NamedTuple):
    """A graph still to be planned. Its shapes depend on the contents of the inputs `by_value`."""

    model: ir.Model
    by_value: frozenset[str] = frozenset()
    facts: Facts | None = None  # If they are at hand.


class Memory(NamedTuple):
    """`lower_bound_bytes` is the most that is live at once, which no arena can go below."""

    arena_bytes: int = 0
    lower_bound_bytes: int = 0
    weight_bytes: int = 0


@dataclass(eq=False)
class Plan:
    """The steps run first. Where shapes depend on data, `eager` and then `rest` follow."""

    target: Target
    operations: list[Operation]
    results: list[ir.Value]
    constants: dict[str, Array]  # Results, and inputs of what follows, that need no step.
    eager: list[ir.Node]
    rest: Segment | None
    opsets: Mapping[str, int]

    # What the stages have decided. With none of them, each node is a step in the plain layout.
    fused_into: dict[ir.Node, ir.Node] = field(default_factory=dict)
    aliases: set[ir.Node] = field(default_factory=set)
    orders: dict[ir.Value, Order] = field(default_factory=dict)
    concatenated: set[ir.Node] = field(default_factory=set)  # Their parts are written in place.
    channels_first: set[ir.Node] = field(default_factory=set)  # Convolutions.
    placed: bool = False

    steps: list[Step] = field(default_factory=list)
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    faults: Buffer = field(default_factory=lambda: Buffer("faults", 0, Role.FAULTS))
    memory: Memory = field(default_factory=Memory)
    graph: Any = None  # The `onnx_ir.Model` as the stages left it.
    spans: list[Span] = field(default_factory=list)

    def set_order(self, phases: Sequence[Sequence[Step]]) -> None:
        """Replaces the steps. Tensors must be placed in the arena afterwards."""
        self.steps, self.placed = [step for phase in phases for step in phase], False
        for number, phase in enumerate(phases):
            for step in phase:
                step.phase, step.stream = number, 0

    def weights(self) -> dict[Hashable, Buffer]:
        buffers = (view.buffer for step in self.steps for view in step.inputs.values())
        return {buffer.key: buffer for buffer in buffers if buffer.role is Role.WEIGHT}
