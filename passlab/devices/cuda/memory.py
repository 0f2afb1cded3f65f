"""A plan's memory on the GPU: the address of each view, and copies to and from the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from passlab.devices.cuda.driver import Allocation, Driver
from passlab.devices.device import Stored
from passlab.kernels.memory import Buffer, Role, View, array_in
from passlab.ops.facts import Array
from passlab.planner.plan import Plan

# Pinned memory is scarce, and above this size the driver's own staging is as fast.
_MAX_PINNED_BYTES = 1 << 24


def upload(driver: Driver, pointer: int, array: Array) -> None:
    contents = np.ascontiguousarray(array)
    driver.upload(pointer, contents.ctypes.data, contents.nbytes)


class PlanMemory:
    """A captured graph keeps nothing alive, so all that it uses is held here."""

    def __init__(self, plan: Plan, driver: Driver, weight: Callable[[Buffer], Stored]) -> None:
        self._driver, self._weight = driver, weight
        self.arena = driver.allocate(plan.memory.arena_bytes)
        self._faults = driver.allocate(plan.faults.nbytes)
        self._held: dict[Buffer, Stored] = {}
        self._workspaces: dict[int, list[tuple[int, Allocation]]] = {}

    def _locate(self, buffer: Buffer) -> tuple[Allocation, int]:
        """The allocation that holds a buffer, and where in it the buffer starts."""
        if buffer.role is Role.ARENA:
            return self.arena, buffer.offset
        if buffer.role is Role.FAULTS:
            return self._faults, 0
        if buffer not in self._held:
            self._held[buffer] = self._weight(buffer)
        return self._held[buffer].memory, 0

    def start(self, buffer: Buffer) -> int:
        allocation, offset = self._locate(buffer)
        return allocation.ptr + offset

    def pointer(self, view: View, scratch: int = 0) -> int:
        buffer = view.buffer
        start = scratch + buffer.offset if buffer.role is Role.SCRATCH else self.start(buffer)
        return start + view.offset * view.dtype.itemsize

    def array(self, view: View) -> Array:
        return self._driver.array(*self._locate(view.buffer), view)

    def workspace(self, stream: int, nbytes: int) -> int:
        """Scratch memory for a library call. The calls on one stream share it."""
        known = self._workspaces.setdefault(stream, [])
        if not known or known[-1][0] < nbytes:
            size = max(nbytes, 2 * known[-1][0] if known else 1 << 20)  # Earlier ones stay in use.
            known.append((size, self._driver.allocate(size)))
        return known[-1][1].ptr

    def _fetch(self, pointer: int, array: Array) -> Array:
        if array.size:
            self._driver.download(array.ctypes.data, pointer, array.nbytes)
            self._driver.synchronize()
        return array

    def _bytes(self, buffer: Buffer) -> Array:
        return self._fetch(self.start(buffer), np.empty(buffer.nbytes, np.uint8))

    def read(self, view: View) -> Array:
        if view.is_dense():
            return self._fetch(self.pointer(view), np.empty(view.shape, view.dtype))
        return array_in(self._bytes(view.buffer), 0, view)

    def write(self, view: View, array: Array) -> None:
        if not view.size:
            return
        if view.is_dense(view.order):
            upload(self._driver, self.pointer(view), array.transpose(view.order))
        else:
            whole = self._bytes(view.buffer)
            array_in(whole, 0, view)[...] = array
            upload(self._driver, self.start(view.buffer), whole)


class Port:
    """A dense view that crosses to or from the host on every call, through pinned memory."""

    def __init__(self, view: View, memory: PlanMemory, driver: Driver) -> None:
        self.view, self._memory, self._driver = view, memory, driver
        self._nbytes = view.size * view.dtype.itemsize
        self._pointer = memory.pointer(view)
        self._staged = None
        if 0 < self._nbytes <= _MAX_PINNED_BYTES:
            self._staged = driver.pinned(self._nbytes).view(view.dtype).reshape(view.shape)
            self._host = self._staged.ctypes.data

    def send(self, array: Array) -> None:
        if self._staged is None:
            self._memory.write(self.view, array)
        else:
            self._staged[...] = array
            self._driver.upload(self._pointer, self._host, self._nbytes)

    def request(self) -> None:
        if self._staged is not None:
            self._driver.download(self._host, self._pointer, self._nbytes)

    def receive(self) -> Array:
        """After `request` and a synchronization."""
        return self._memory.read(self.view) if self._staged is None else self._staged.copy()
