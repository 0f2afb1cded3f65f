"""The ways to run a step on each kind of device, from the best to the plainest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from passlab.core.errors import DeviceError
from passlab.kernels import convolution, gemm, generation
from passlab.kernels.steps import Step, Unsupported
from passlab.ops import dtypes


@dataclass(frozen=True)
class ArrayLaunch:
    """Runs the step's array code, on the device or else on the host. It cannot be captured."""

    step: Step
    on_host: bool


class Implementation(NamedTuple):
    """`launches` raises Unsupported: with a reason, or with none if the step is not its kind."""

    name: str
    launches: Callable[[Step], Sequence[Any]]


def _array_code(step: Step) -> list[ArrayLaunch]:
    for operation in step.operations:
        if operation.operator is None:
            raise Unsupported(f"{operation.node.op_type} has no array code here")
    return [ArrayLaunch(step, on_host=False)]


def _cupy_code(step: Step) -> list[ArrayLaunch]:
    for view in step.views:
        if view.dtype not in dtypes.ORDINARY - {dtypes.BFLOAT16}:
            raise Unsupported(f"it does not handle {view.dtype}")
    return _array_code(step)


def _on_host(step: Step) -> list[ArrayLaunch]:
    return [ArrayLaunch(step, on_host=True)]


IMPLEMENTATIONS: dict[str, list[Implementation]] = {
    "cuda": [
        Implementation("cublaslt", gemm.cublaslt_calls),
        Implementation("cudnn", convolution.cudnn_graphs),
        Implementation("cudnn+generated", convolution.cudnn_then_epilogue),
        Implementation("generated", generation.kernels_for),
        Implementation("array", _cupy_code),
        Implementation("host", _on_host),
    ],
    "cpu": [Implementation("numpy", _array_code), Implementation("reference", _on_host)],
}


def choose(step: Step, device: str, forced: str | None = None) -> None:
    """Gives a step the best implementation that has not been passed over."""
    for name, launches in IMPLEMENTATIONS[device]:
        if name in step.passed_over or forced not in (None, name):
            continue
        try:
            step.launches, step.implementation = list(launches(step)), name
            return
        except Unsupported as unsupported:
            if reason := str(unsupported):
                step.passed_over[name] = reason
    reasons = "; ".join(step.passed_over.values()) or "it is for other operators"
    raise DeviceError(f"{step.describe()} cannot run on {forced or device!r}: {reasons}.")
