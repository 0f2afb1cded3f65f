"""Runs plans on a GPU. All memory is allocated first, and then the launches are captured."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from passlab.devices.cpu.device import array_in
from passlab.devices.cuda import cublaslt, cudnn
from passlab.devices.cuda.driver import Allocation, Driver
from passlab.devices.device import Arrays, Device, Executable, Stored, bad_index, naming
from passlab.kernels import registry
from passlab.kernels.convolution import ConvLaunch
from passlab.kernels.gemm import GemmLaunch
from passlab.kernels.generation import KernelLaunch
from passlab.kernels.memory import Buffer, Role, View
from passlab.kernels.registry import ArrayLaunch
from passlab.kernels.steps import Step, Unsupported
from passlab.ops.facts import Array
from passlab.ops.namespace import NUMPY
from passlab.planner.plan import Plan

Action = Callable[[], None]


class CudaDevice(Device):
    kind = "cuda"

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver, self.name = driver, driver.name
        self._kernels: dict[str, Any] = {}

    @functools.cached_property
    def cublaslt(self) -> cublaslt.CublasLt:
        library = self.driver.cublaslt()
        self._gemm_workspace = self.driver.allocate(cublaslt.WORKSPACE_BYTES)
        return cublaslt.CublasLt(library, self.driver.stream, self._gemm_workspace.ptr)

    @functools.cached_property
    def cudnn(self) -> cudnn.Cudnn:
        return cudnn.Cudnn(self.driver.cudnn(), self.driver.stream)

    def compile(self, launches: list[Any]) -> dict[str, Any]:
        """All kernels so far, with those of `launches` among them."""
        kernels = (launch for launch in launches if isinstance(launch, KernelLaunch))
        if missing := {
            each.name: each.source for each in kernels if each.name not in self._kernels
        }:
            self._kernels.update(self.driver.compile(missing))
        return self._kernels

    def load(self, plan: Plan) -> Executable:
        with self.driver.active():
            return CudaExecutable(plan, self)

    def store(self, contents: Array) -> Allocation:
        allocation = self.driver.allocate(contents.nbytes)
        self.driver.upload(allocation.ptr, contents)
        return allocation

    def is_on_device(self, array: Any) -> bool:
        return self.driver.is_on_device(array)

    def accept(self, array: Any) -> Array:
        return self.to_device(array) if self.is_on_device(array) else super().accept(array)

    def to_host(self, array: Any) -> Any:
        return array.get() if self.is_on_device(array) else array

    def to_device(self, array: Any) -> Any:
        return self.driver.as_device_array(array)

    def milliseconds(self, work: Callable[[], object]) -> float:
        with self.driver.active():
            return self.driver.milliseconds(work)


class CudaExecutable(Executable):
    def __init__(self, plan: Plan, device: CudaDevice) -> None:
        super().__init__(plan)
        self._device, self._driver = device, device.driver
        # A captured graph keeps nothing alive, so all that it uses is held here.
        self.arena = self._driver.allocate(plan.memory.arena_bytes)
        self._weights: dict[Buffer, Stored] = {}
        self._flags = np.zeros(len(plan.steps), np.int32)
        self._faults = device.store(self._flags)
        self._can_fault = False
        self._workspace_bytes = 0
        device.compile([launch for step in plan.steps for launch in step.launches])
        self._actions = [pair for step in plan.steps for pair in self._prepare(step)]
        self._workspace = self._driver.allocate(self._workspace_bytes)
        for view in plan.outputs.values():
            self._locate(view)
        self._segments: list[Action] | None = None

    def _locate(self, view: View) -> tuple[Allocation, int]:
        """The allocation that holds a view's buffer, and where in it the buffer starts."""
        buffer = view.buffer
        if buffer.role is Role.ARENA:
            return self.arena, buffer.offset
        if buffer.role is Role.FAULTS:
            self._can_fault = True
            return self._faults, 0
        if buffer not in self._weights:
            self._weights[buffer] = self._device.weight(buffer)
        return self._weights[buffer].memory, 0

    def _pointer(self, view: View) -> int:
        allocation, start = self._locate(view)
        return allocation.ptr + start + view.offset * view.dtype.itemsize

    def _array(self, view: View) -> Array:
        return self._driver.array(*self._locate(view), view)

    def _reserve(self, nbytes: int) -> Callable[[], int]:
        self._workspace_bytes = max(self._workspace_bytes, nbytes)
        return lambda: self._workspace.ptr

    def _prepare(self, step: Step) -> list[tuple[Any, Action]]:
        """Where a library turns out to refuse a step, the next implementation takes it."""
        while True:
            try:
                return [(launch, self._action(launch)) for launch in step.launches]
            except Unsupported as unsupported:
                step.passed_over[step.implementation] = str(unsupported)
                registry.choose(step, "cuda")

    def _action(self, launch: Any) -> Action:
        device, tf32 = self._device, self.plan.target.precision == "tf32"
        if isinstance(launch, GemmLaunch):
            return device.cublaslt.prepare(launch, self._pointer, tf32)
        if isinstance(launch, ConvLaunch):
            return device.cudnn.prepare(launch, self._pointer, tf32, self._reserve)
        if isinstance(launch, ArrayLaunch):
            return functools.partial(self._on_host if launch.on_host else self._in_xp, launch.step)
        kernel = device.compile([launch])[launch.name]
        pointers = [self._pointer(view) for view in launch.arguments]
        return functools.partial(self._driver.launch, kernel, launch.grid, launch.block, pointers)

    def _in_xp(self, step: Step) -> None:
        with naming(step.describe):
            inputs = {value: self._array(view) for value, view in step.inputs.items()}
            for value, result in step.compute(self._driver.xp, inputs).items():
                self._array(step.outputs[value])[...] = result

    def _on_host(self, step: Step) -> None:
        inputs = {value: self._download(view) for value, view in step.inputs.items()}
        with np.errstate(all="ignore"), naming(step.describe):
            for value, result in step.compute(NUMPY, inputs).items():
                view = step.outputs[value]
                self._upload(view, np.broadcast_to(result, view.shape))

    def _upload(self, view: View, array: Array) -> None:
        if view.size:
            contents = np.ascontiguousarray(array.transpose(view.order))
            self._driver.upload(self._pointer(view), contents)

    def _download(self, view: View) -> Array:
        if not view.size:
            return np.empty(view.shape, view.dtype)
        if view.is_dense():
            result = np.empty(view.shape, view.dtype)
            self._driver.download(self._pointer(view), result)
            return result
        allocation, start = self._locate(view)
        memory = np.empty(view.buffer.nbytes, np.uint8)
        self._driver.download(allocation.ptr + start, memory)
        return array_in(memory, 0, view)

    def _capture(self) -> list[Action]:
        """One graph for each stretch of launches between steps in array code."""
        segments: list[Action] = []
        for eager, pairs in itertools.groupby(
            self._actions, lambda p: isinstance(p[0], ArrayLaunch)
        ):
            actions = [action for _, action in pairs]
            segments += actions if eager else [self._driver.capture(_in_turn(actions))]
        return segments

    def replay(self) -> None:
        if self._segments is None:
            # The first run loads kernels and starts libraries, which a capture does not allow.
            _in_turn([action for _, action in self._actions])()
            self._segments = self._capture()
        else:
            _in_turn(self._segments)()

    def run(self, inputs: Mapping[str, Array], on_device: bool) -> Arrays:
        driver, outputs = self._driver, self.plan.outputs
        # Results come from the caller's stream's pool, since that is where they will be used.
        results = {n: driver.xp.empty(v.shape, v.dtype) for n, v in outputs.items() if on_device}
        with driver.active():
            for name, view in self.plan.inputs.items():
                if driver.is_on_device(inputs[name]):
                    self._array(view)[...] = inputs[name]
                else:
                    self._upload(view, inputs[name])
            self.replay()
            for name, view in outputs.items():
                if on_device:
                    results[name][...] = self._array(view)
                else:
                    results[name] = self._download(view)
            if self._can_fault:
                self._report_faults()
        return results

    def _report_faults(self) -> None:
        self._driver.download(self._faults.ptr, self._flags)
        if self._flags.any():
            step = self.plan.steps[int(self._flags.argmax())]
            self._driver.upload(self._faults.ptr, np.zeros_like(self._flags))
            raise bad_index(step.describe())


def _in_turn(actions: list[Action]) -> Action:
    def run() -> None:
        for action in actions:
            action()

    return run
