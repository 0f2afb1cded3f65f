"""The least time that a step could take, from its bytes and FLOPs. It is an estimate."""

from __future__ import annotations

from typing import NamedTuple

from passlab.kernels.steps import Step
from passlab.ops import Kind


class Peaks(NamedTuple):
    """What a device can do in a microsecond. Only matrix products run on tensor cores."""

    name: str
    launch_us: float
    bytes_per_us: float
    plain_flops_per_us: float
    tensor_flops_per_us: dict[str, float]

    def matrix_flops_per_us(self, precision: str) -> float:
        return self.tensor_flops_per_us.get(precision, self.plain_flops_per_us)

    def floor_us(self, step: Step, precision: str) -> float:
        operators = [operation.operator for operation in step.operations if operation.operator]
        is_matrix = any(o.kind is Kind.PRODUCT or o.name == "Attention" for o in operators)
        rate = self.matrix_flops_per_us(precision) if is_matrix else self.plain_flops_per_us
        return max(step.nbytes / self.bytes_per_us, step.flops / rate)


# The GPU's figures are NVIDIA's nominal ones, without sparsity. The CPU's are orders of magnitude.
PEAKS = {
    "cuda": Peaks("an H100 SXM", 2, 3.35e6, 67e6, {"tf32": 495e6, "fp16": 989e6, "bf16": 989e6}),
    "cpu": Peaks("a laptop's CPU", 10, 2e4, 2e5, {}),
}
