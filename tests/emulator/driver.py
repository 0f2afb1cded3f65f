"""The CUDA device's seam, on the host. It refuses what a GPU would refuse."""

import contextlib
import ctypes
import time
import weakref

import numpy as np

from passlab.kernels.memory import array_in
from passlab.ops.namespace import NUMPY
from tests.emulator.compiler import KernelFault, compile_kernels
from tests.emulator.cublaslt import CublasLt
from tests.emulator.cudnn import Cudnn

GUARD_BYTES = 4096
POISON = 0xFF  # A NaN in every float type, so reading what was never written shows.


class Allocation:
    def __init__(self, nbytes):
        self._raw = np.full(nbytes + 2 * GUARD_BYTES + 256, POISON, np.uint8)
        self._start = GUARD_BYTES + -(self._raw.ctypes.data + GUARD_BYTES) % 256
        self.bytes = self._raw[self._start : self._start + nbytes]
        self.ptr = self._raw.ctypes.data + self._start

    def guards_hold(self):
        before, after = self._raw[: self._start], self._raw[self._start + self.bytes.size :]
        return (before == POISON).all() and (after == POISON).all()


class DeviceArray(np.ndarray):
    """Stands for a CuPy array."""

    def get(self):
        return np.array(self)


class ArrayModule:
    def __getattr__(self, name):
        return getattr(NUMPY, name)

    def empty(self, shape, dtype):
        return np.empty(shape, dtype).view(DeviceArray)


class Emulator:
    """Direct launches run their threads forwards. Replayed graphs run them backwards. The work
    of other streams is held back for as long as the waits allow."""

    name = "emulated GPU"
    versions = "emulator 1"
    streams = (0x57, 0x58, 0x59, 0x5A)
    xp = ArrayModule()

    def __init__(self):
        self.sources = {}
        self.launches = self.replays = 0
        self.capacity = 1 << 34
        self._allocations = weakref.WeakSet()
        self._captured = None
        self._forked = {}
        self._reverse = False
        self._depth = 0
        self.libraries = {"cublaslt": CublasLt(self), "cudnn": Cudnn(self)}

    @contextlib.contextmanager
    def active(self):
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not all(allocation.guards_hold() for allocation in self._allocations):
            raise KernelFault("something wrote outside an allocation")

    selected = active

    def _outside_capture(self, what):
        assert self._depth, f"{what} outside active()"
        assert self._captured is None, f"{what} during a capture"

    def free_bytes(self):
        return self.capacity - sum(allocation.bytes.size for allocation in self._allocations)

    def memory(self, pointer, nbytes):
        """The bytes at an address, which must all be in one live allocation."""
        for allocation in self._allocations:
            start = pointer - allocation.ptr
            if start >= 0 and start + nbytes <= allocation.bytes.size:
                return allocation.bytes[start : start + nbytes]
        raise KernelFault(f"{nbytes} bytes at {pointer:#x} are not in any allocation")

    def strided(self, pointer, dtype, shape, strides):
        size = np.dtype(dtype).itemsize
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        memory = self.memory(pointer, span * size)
        return np.ndarray(shape, dtype, memory, 0, [stride * size for stride in strides])

    def allocate(self, nbytes):
        self._outside_capture("an allocation")
        allocation = Allocation(nbytes)
        self._allocations.add(allocation)
        return allocation

    def pinned(self, nbytes):
        return np.full(nbytes, POISON, np.uint8)

    def fill(self, pointer, byte, nbytes):
        self._outside_capture("a fill")
        self.memory(pointer, nbytes)[:] = byte

    def upload(self, pointer, host, nbytes):
        self._outside_capture("an upload")
        ctypes.memmove(self.memory(pointer, nbytes).ctypes.data if nbytes else 0, host, nbytes)

    def download(self, host, pointer, nbytes):
        self._outside_capture("a download")
        ctypes.memmove(host, self.memory(pointer, nbytes).ctypes.data, nbytes)

    def synchronize(self):
        self._outside_capture("a synchronization")

    def compile(self, sources):
        self.sources.update(sources)
        return compile_kernels(sources)

    def enqueue(self, stream, work):
        assert self._depth, "a launch outside active()"
        if stream != self.streams[0]:
            assert stream in self._forked, "work on a stream that does not wait for stream 0"
            self._forked[stream].append(work)
        elif self._captured is None:
            self.launches += 1
            work()
        else:
            self._captured.append(work)

    def wait(self, stream, other):
        if stream:
            self._forked[self.streams[stream]] = []
        else:
            for work in self._forked.pop(self.streams[other]):
                self.enqueue(self.streams[0], work)

    def launch(self, kernel, grid, block, pointers, stream):
        def run():
            for pointer in pointers:
                self.memory(pointer, 0)
            kernel(grid, block, pointers, self._reverse)

        self.enqueue(self.streams[stream], run)

    def capture(self, work):
        self._outside_capture("a capture")
        self._captured = captured = []
        try:
            work()
        finally:
            self._captured = None
        assert not self._forked, "a stream was not joined before the capture ended"

        def replay():
            self.replays += 1
            self._reverse = True
            try:
                for each in captured:
                    each()
            finally:
                self._reverse = False

        return replay

    def milliseconds(self, work):
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e3

    def array(self, allocation, start, view):
        self._outside_capture("array code")
        return array_in(allocation.bytes, start, view).view(DeviceArray)

    def is_on_device(self, array):
        return isinstance(array, DeviceArray)

    def as_device_array(self, array):
        return array if self.is_on_device(array) else np.array(array).view(DeviceArray)

    def cublaslt(self):
        return self.libraries["cublaslt"]

    def cudnn(self):
        return self.libraries["cudnn"]
