"""The CUDA device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from passlab.devices.cuda.binding import Toolbox
from passlab.devices.cuda.driver import Allocation, Driver
from passlab.devices.cuda.executable import CudaExecutable
from passlab.devices.cuda.memory import upload
from passlab.devices.device import Device, Executable
from passlab.ops.facts import Array
from passlab.planner.plan import Plan

# Whether a new shape runs at once in array code while its kernels compile.
COMPILE_IN_BACKGROUND = True


class CudaDevice(Device):
    kind = "cuda"
    copies_weights = True

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver, self.name, self.xp = driver, driver.name, driver.xp
        self._tools = Toolbox(driver)
        self._distrusted: dict[str, str] = {}
        self._seen: set[tuple[str | None, ...]] = set()

    def load(self, plan: Plan) -> Executable:
        """A graph's first plan is checked and tuned. Those for other shapes are made at once."""
        self.check_fits(plan)
        graph = (*plan.inputs, *plan.outputs)
        is_first = graph not in self._seen
        with self.driver.active():
            executable = CudaExecutable(plan, self._tools, self.weight, self._distrusted)
            if is_first or not COMPILE_IN_BACKGROUND:
                executable.build(examine=is_first)
            else:
                executable.build_in_background()
        self._seen.add(graph)
        return executable

    def free_bytes(self) -> int:
        return self.driver.free_bytes()

    def store(self, contents: Array) -> Allocation:
        allocation = self.driver.allocate(contents.nbytes)
        upload(self.driver, allocation.ptr, contents)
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
