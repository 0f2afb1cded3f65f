"""Runs plans with NumPy. Every view is the planned one, so a planner's fault shows here too."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from passlab.core.copying import copy_into
from passlab.devices.device import Arrays, Device, Executable, Stored, naming
from passlab.kernels.memory import Role, View, array_in
from passlab.kernels.steps import Step
from passlab.ops.evaluation import wrong_shape
from passlab.ops.facts import Array
from passlab.ops.namespace import NUMPY
from passlab.planner.plan import Plan

_TIMED_RUNS = 3


def _read_only(arrays: dict[ir.Value, Array]) -> dict[ir.Value, Array]:
    """So that a user's array code cannot change a weight, or a tensor that others still read."""
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def _run(step: Step, inputs: dict[ir.Value, Array], outputs: dict[ir.Value, Array]) -> None:
    for value, result in step.compute(NUMPY, inputs).items():
        if result.shape != outputs[value].shape and step.operations:
            raise wrong_shape(step.describe(), result.shape, outputs[value].shape)
        copy_into(outputs[value], result)


class CpuExecutable(Executable):
    def __init__(self, plan: Plan, device: CpuDevice) -> None:
        super().__init__(plan)
        self._device = device
        self._arena = np.empty(plan.memory.arena_bytes, np.uint8)
        self._weights: list[Stored] = []
        self._inputs, self._outputs = self._arrays(plan.inputs), self._arrays(plan.outputs)
        self._steps = [
            (s, _read_only(self._arrays(s.inputs)), self._arrays(s.outputs)) for s in plan.steps
        ]

    def _arrays(self, views: Mapping[Array, View]) -> dict[Array, Array]:
        return {key: self._array(view) for key, view in views.items()}

    def _array(self, view: View) -> Array:
        if view.buffer.role is Role.ARENA:
            return array_in(self._arena, view.buffer.offset, view)
        self._weights.append(self._device.weight(view.buffer))
        return array_in(self._weights[-1].memory, 0, view)

    def run(self, inputs: Mapping[str, Array], on_device: bool) -> Arrays:
        for name, slot in self._inputs.items():
            slot[...] = inputs[name]
        self.replay()
        return {name: slot.copy() for name, slot in self._outputs.items()}

    def replay(self) -> None:
        step = None
        with np.errstate(all="ignore"), naming(lambda: step.describe() if step else ""):
            for step, inputs, outputs in self._steps:
                _run(step, inputs, outputs)

    def step_microseconds(self) -> list[float]:
        """The best of a few whole runs: a step's inputs last only until their memory is reused."""
        with np.errstate(all="ignore"):
            runs = [
                [self._device.milliseconds(functools.partial(_run, *each)) for each in self._steps]
                for _ in range(_TIMED_RUNS)
            ]
        return [min(times) * 1e3 for times in zip(*runs, strict=True)]


class CpuDevice(Device):
    kind = "cpu"
    name = "CPU (NumPy)"

    def load(self, plan: Plan) -> Executable:
        self.check_fits(plan)
        return CpuExecutable(plan, self)

    def store(self, contents: Array) -> Array:
        return contents.reshape(-1).view(np.uint8)
