"""The ways to run a step on each kind of device, from the best to the plainest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from passlab.core.errors import DeviceError
from passlab.kernels import attention, convolution, gemm, generation
from passlab.kernels.launches import KernelLaunch
from passlab.kernels.memory import Role
from passlab.kernels.steps import Step, Unsupported
from passlab.ops import dtypes

LIBRARY, GENERATED, ARRAY_CODE, HOST = 300, 200, 100, 0


@dataclass(frozen=True)
class ArrayLaunch:
    """Runs the step's array code, on the device or else on the host. It cannot be captured."""

    step: Step
    on_host: bool


class Implementation(NamedTuple):
    """`launches` raises Unsupported: with a reason, or with none if the step is not its kind.

    The highest priority is tried first. What is above GENERATED is checked on the device.
    """

    name: str
    priority: int
    launches: Callable[[Step], Sequence[Any]]


def scratch_bytes(launches: Sequence[Any]) -> int:
    """The memory through which the kernels of one step hand results on to each other."""
    buffers = (view.buffer for launch in launches for view in getattr(launch, "arguments", ()))
    return max((b.offset + b.nbytes for b in buffers if b.role is Role.SCRATCH), default=0)


def array_code(step: Step) -> list[ArrayLaunch]:
    for operation in step.operations:
        if operation.operator is None:
            raise Unsupported(f"{operation.node.op_type} has no array code here")
    return [ArrayLaunch(step, on_host=False)]


def cupy_code(step: Step) -> list[ArrayLaunch]:
    for view in step.views:
        if view.dtype not in dtypes.ORDINARY - {dtypes.BFLOAT16}:
            raise Unsupported(f"it does not handle {view.dtype}")
    return array_code(step)


def _on_host(step: Step) -> list[ArrayLaunch]:
    return [ArrayLaunch(step, on_host=True)]


IMPLEMENTATIONS: dict[str, list[Implementation]] = {
    "cuda": [
        Implementation("cublaslt", LIBRARY, gemm.cublaslt_calls),
        Implementation("cudnn", LIBRARY, convolution.cudnn_graphs),
        Implementation("cudnn+generated", LIBRARY - 10, convolution.cudnn_then_epilogue),
        Implementation("cudnn-attention", LIBRARY, attention.cudnn_attention),
        Implementation("fused-attention", LIBRARY - 50, attention.own_attention),
        Implementation("generated", GENERATED, generation.kernels_for),
        Implementation("array", ARRAY_CODE, cupy_code),
        Implementation("host", HOST, _on_host),
    ],
    "cpu": [
        Implementation("numpy", ARRAY_CODE, array_code),
        Implementation("reference", HOST, _on_host),
    ],
}


def reuse(step: Step, twin: Step) -> bool:
    """Gives a step the kernels of one with the same signature, which spares tracing them again."""
    if not all(isinstance(launch, KernelLaunch) for launch in twin.launches):
        return False
    pairs = zip((*twin.views, twin.fault_flag), (*step.views, step.fault_flag), strict=True)
    moved = {old.place: new for old, new in pairs if old and new}
    buffers = {view.buffer for view in twin.views}
    arguments = [view for launch in twin.launches for view in launch.arguments]
    if any(view.buffer in buffers and view.place not in moved for view in arguments):
        return False
    step.launches = [
        dataclasses.replace(each, arguments=tuple(moved.get(v.place, v) for v in each.arguments))
        for each in twin.launches
    ]
    step.implementation, step.is_plain = twin.implementation, twin.is_plain
    step.passed_over = dict(twin.passed_over)
    return True


def choose(step: Step, device: str, forced: str | None = None) -> None:
    """Gives a step the best implementation that has not been passed over."""
    for name, priority, launches in sorted(IMPLEMENTATIONS[device], key=lambda i: -i.priority):
        if name in step.passed_over or forced not in (None, name):
            continue
        try:
            step.launches = list(launches(step))
        except Unsupported as unsupported:
            if reason := str(unsupported):
                step.passed_over[name] = reason
        else:
            step.implementation, step.is_plain = name, priority <= GENERATED
            return
    reasons = "; ".join(step.passed_over.values()) or "it is for other operators"
    raise DeviceError(f"{step.describe()} cannot run on {forced or device!r}: {reasons}.")
