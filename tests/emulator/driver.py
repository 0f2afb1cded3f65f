"""The CUDA device's seam, on the host. It refuses what a GPU would refuse."""

import contextlib
import time
import weakref

import numpy as np

from passlab.devices.cpu.device import array_in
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
    """Direct launches run their threads forwards, and replayed graphs run them backwards."""

    name = "emulated GPU"
    stream = 0x57
    xp = ArrayModule()

    def __init__(self):
        self.sources = {}
        self.launches = self.replays = 0
        self._allocations = weakref.WeakSet()
        self._captured = None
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

    def _outside_capture(self, what):
        assert self._depth, f"{what} outside active()"
        assert self._captured is None, f"{what} during a capture"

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

    def upload(self, pointer, array):
        self._outside_capture("an upload")
        assert array.flags.c_contiguous
        self.memory(pointer, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def download(self, pointer, array):
        self._outside_capture("a download")
        assert array.flags.c_contiguous
        array.reshape(-1).view(np.uint8)[:] = self.memory(pointer, array.nbytes)

    def compile(self, sources):
        self._outside_capture("compiling")
        self.sources.update(sources)
        return compile_kernels(sources)

    def enqueue(self, stream, work):
        assert stream == self.stream, "work was sent to another stream"
        assert self._depth, "a launch outside active()"
        if self._captured is None:
            self.launches += 1
            work()
        else:
            self._captured.append(work)

    def launch(self, kernel, grid, block, pointers):
        def run():
            for pointer in pointers:
                self.memory(pointer, 0)
            kernel(grid, block, pointers, self._reverse)

        self.enqueue(self.stream, run)

    def capture(self, work):
        self._outside_capture("a capture")
        self._captured = captured = []
        try:
            work()
        finally:
            self._captured = None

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
