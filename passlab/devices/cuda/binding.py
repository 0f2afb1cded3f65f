"""Turns a plan's launches into actions: functions that enqueue them at their real addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from passlab.devices.cuda import cublaslt, cudnn
from passlab.devices.cuda.driver import Action, Driver
from passlab.devices.cuda.memory import PlanMemory
from passlab.devices.device import naming
from passlab.kernels.gemm import GemmLaunch
from passlab.kernels.generation import KernelLaunch
from passlab.kernels.registry import ArrayLaunch, scratch_bytes
from passlab.ops.namespace import NUMPY

# Makes an action. It raises Unsupported if the library turns out to have no such algorithm.
Candidate = Callable[[], Action]


class Toolbox:
    """The compiled kernels and library handles that all of a device's plans share."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.kernels: dict[str, Any] = {}
        self._cudnn: dict[int, cudnn.Cudnn] = {}

    @functools.cached_property
    def cublaslt(self) -> cublaslt.CublasLt:
        return cublaslt.CublasLt(self.driver.cublaslt())

    def cudnn(self, stream: int) -> cudnn.Cudnn:
        if stream not in self._cudnn:
            self._cudnn[stream] = cudnn.Cudnn(self.driver.cudnn(), self.driver.streams[stream])
        return self._cudnn[stream]

    def missing(self, launches: Iterable[Any]) -> dict[str, str]:
        kernels = (launch for launch in launches if isinstance(launch, KernelLaunch))
        return {each.name: each.source for each in kernels if each.name not in self.kernels}

    def compile(self, launches: Iterable[Any]) -> None:
        if sources := self.missing(launches):
            self.kernels.update(self.driver.compile(sources))


class Binder:
    def __init__(self, tools: Toolbox, memory: PlanMemory, precision: str) -> None:
        self.tools, self.memory, self.driver = tools, memory, tools.driver
        self.precision = precision

    def candidates(self, launches: Sequence[Any], stream: int) -> list[Candidate]:
        """The ways to run a step's launches, the likeliest first. Raises Unsupported if none."""
        needed = scratch_bytes(launches)
        scratch = self.memory.workspace(stream, needed) if needed else 0
        first, *rest = (self._ways(launch, stream, scratch) for launch in launches)

        def build(way: Candidate) -> Action:
            return in_turn([way(), *(ways[0]() for ways in rest)])

        return [functools.partial(build, way) for way in first]

    def _ways(self, launch: Any, stream: int, scratch: int) -> list[Candidate]:
        if isinstance(launch, KernelLaunch):
            return [functools.partial(self._kernel, launch, stream, scratch)]
        if isinstance(launch, ArrayLaunch):
            run = self._on_host if launch.on_host else self._in_array_code
            return [lambda: functools.partial(run, launch)]
        pointer, tf32 = self.memory.pointer, self.precision == "tf32"
        workspace = functools.partial(self.memory.workspace, stream)
        if isinstance(launch, GemmLaunch):
            handle = self.driver.streams[stream]
            return self.tools.cublaslt.candidates(launch, pointer, workspace, tf32, handle)
        return self.tools.cudnn(stream).candidates(launch, pointer, workspace, tf32)

    def library_version(self, launch: Any) -> str:
        if isinstance(launch, KernelLaunch | ArrayLaunch):
            return ""
        is_gemm = isinstance(launch, GemmLaunch)
        return (self.tools.cublaslt if is_gemm else self.tools.cudnn(0)).version

    def _kernel(self, launch: KernelLaunch, stream: int, scratch: int) -> Action:
        self.tools.compile([launch])
        pointers = [self.memory.pointer(view, scratch) for view in launch.arguments]
        arguments = self.tools.kernels[launch.name], launch.grid, launch.block, pointers, stream
        return functools.partial(self.driver.launch, *arguments)

    def _in_array_code(self, launch: ArrayLaunch) -> None:
        step, array = launch.step, self.memory.array
        with naming(step.describe):
            inputs = {value: array(view) for value, view in step.inputs.items()}
            for value, result in step.compute(self.driver.xp, inputs).items():
                array(step.outputs[value])[...] = result

    def _on_host(self, launch: ArrayLaunch) -> None:
        step = launch.step
        inputs = {value: self.memory.read(view) for value, view in step.inputs.items()}
        with np.errstate(all="ignore"), naming(step.describe):
            for value, result in step.compute(NUMPY, inputs).items():
                view = step.outputs[value]
                self.memory.write(view, np.broadcast_to(result, view.shape))


def in_turn(actions: Iterable[Action]) -> Action:
    listed = list(actions)

    def run() -> None:
        for action in listed:
            action()

    return listed[0] if len(listed) == 1 else run


def microseconds(driver: Driver, action: Action, capturable: bool = True) -> float:
    """Within a graph, since Python takes longer to launch a small kernel than that takes to run."""
    once = driver.milliseconds(action)
    count = int(np.clip(1 / max(once, 1e-3), 1, 20))
    repeated = in_turn([action] * count)
    repeated = driver.capture(repeated) if capturable else repeated
    return min(driver.milliseconds(repeated) for _ in range(3)) * 1e3 / count
