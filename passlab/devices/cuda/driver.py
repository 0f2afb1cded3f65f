"""The seam between the CUDA device and the GPU. This is the only code that touches CuPy.

The tests put an emulator in its place, so it stays narrow: memory, copies, launches, capture,
timing, and the handles of the two libraries.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from passlab.core.collector import collector_paused
from passlab.core.errors import DeviceError
from passlab.kernels.memory import View
from passlab.kernels.steps import Unsupported
from passlab.ops.facts import Array
from passlab.ops.namespace import Namespace
from passlab.planner.scheduling import MAX_STREAMS

Action = Callable[[], None]

_DLPACK_CUDA = 2
_WITHOUT_GPU = 'Use device="cpu", or dry_run=True to see the CUDA plan without running it.'


class Allocation(Protocol):
    """Device memory, which is freed when this object is."""

    ptr: int


class Driver(Protocol):
    """Work goes to stream 0, in order, unless another is named. No copy waits for its end."""

    name: str
    versions: str  # All that a tuned choice depends on, beside the GPU's name.
    streams: Sequence[int]
    xp: Any

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Brackets all use. It starts after the caller's own work, and ends when ours is done."""

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Cheaper than `active`, and enough for copies, replays and `synchronize`."""

    def free_bytes(self) -> int: ...

    def allocate(self, nbytes: int) -> Allocation: ...

    def pinned(self, nbytes: int) -> Array:
        """Page-locked host memory, as an array of bytes."""

    def fill(self, pointer: int, byte: int, nbytes: int) -> None: ...

    def upload(self, pointer: int, host: int, nbytes: int) -> None:
        """Unless the host's memory is pinned, it has been read when this returns."""

    def download(self, host: int, pointer: int, nbytes: int) -> None: ...

    def synchronize(self) -> None: ...

    def compile(self, sources: Mapping[str, str]) -> dict[str, Any]:
        """The kernel of each name. Any thread may call this."""

    def launch(
        self, kernel: Any, grid: int, block: int, pointers: Sequence[int], stream: int
    ) -> None: ...

    def wait(self, stream: int, other: int) -> None:
        """What is sent to `stream` from now on starts after all that `other` has so far."""

    def capture(self, work: Action) -> Action:
        """Records the launches and library calls that `work` makes. Returns what replays them."""

    def milliseconds(self, work: Callable[[], object]) -> float: ...

    def array(self, allocation: Allocation, start: int, view: View) -> Array:
        """An `xp` array over a view whose buffer begins at byte `start` of an allocation."""

    def is_on_device(self, array: Any) -> bool: ...

    def as_device_array(self, array: Any) -> Array:
        """A host array is copied, and another library's device array is wrapped."""

    def cublaslt(self) -> Any:
        """The library's C functions. Raises Unsupported if it is not installed."""

    def cudnn(self) -> Any:
        """The frontend's module. Raises Unsupported if it is not installed."""


def _library_path(name: str) -> str:
    from cuda import pathfinder

    try:
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise Unsupported(f"the {name} library is not installed") from error


@functools.cache
def load_cublaslt() -> Any:
    return ctypes.CDLL(_library_path("cublasLt"))


@functools.cache
def load_cudnn() -> Any:
    _library_path("cudart")  # The frontend opens it by bare name, which finds no wheel.
    try:
        return importlib.import_module("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        raise Unsupported(f"the cuDNN frontend does not load: {error}") from error


class _CupyNamespace(Namespace):
    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return x.take(*self.checked(x.swapaxes(0, axis), [indices]), axis)


class CupyDriver:
    def __init__(self) -> None:
        try:
            cupy = self._cupy = importlib.import_module("cupy")
        except ImportError as error:
            raise DeviceError(
                "The CUDA device needs CuPy, which is not installed. Install the extra for your "
                'driver: pip install ".[cuda13]" or ".[cuda12]" in a passlab checkout. '
                + _WITHOUT_GPU
            ) from error
        if not cupy.cuda.is_available():
            raise DeviceError(
                "CuPy finds no CUDA GPU. It needs an NVIDIA GPU, and a driver at least as new as "
                "the installed extra (cuda13 or cuda12); `nvidia-smi` shows both. " + _WITHOUT_GPU
            )
        runtime = self._runtime = cupy.cuda.runtime
        self._number = runtime.getDevice()
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(MAX_STREAMS)]
        self.streams: Sequence[int] = [int(stream.ptr) for stream in self._streams]
        self.name = runtime.getDeviceProperties(self._number)["name"].decode()
        self.versions = f"driver {runtime.driverGetVersion()}, CuPy {cupy.__version__}"
        self.xp = _CupyNamespace(cupy, "cupyx.scipy.special")

    def selected(self) -> Any:
        return self._cupy.cuda.Device(self._number)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.selected():
            self._streams[0].wait_event(self._cupy.cuda.get_current_stream().record())
            with self._streams[0]:
                try:
                    yield
                finally:
                    self.synchronize()

    def free_bytes(self) -> int:
        with self.selected():
            pooled = self._cupy.get_default_memory_pool().free_bytes()
            return int(self._runtime.memGetInfo()[0] + pooled)

    def allocate(self, nbytes: int) -> Any:
        try:
            return self._cupy.cuda.alloc(max(nbytes, 1))
        except self._cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError(f"{self.name} is out of memory: {error}") from error

    def pinned(self, nbytes: int) -> Array:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8, nbytes)

    def fill(self, pointer: int, byte: int, nbytes: int) -> None:
        self._runtime.memsetAsync(pointer, byte, nbytes, self.streams[0])

    def upload(self, pointer: int, host: int, nbytes: int) -> None:
        kind = self._runtime.memcpyHostToDevice
        self._runtime.memcpyAsync(pointer, host, nbytes, kind, self.streams[0])

    def download(self, host: int, pointer: int, nbytes: int) -> None:
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(host, pointer, nbytes, kind, self.streams[0])

    def synchronize(self) -> None:
        self._streams[0].synchronize()

    def compile(self, sources: Mapping[str, str]) -> dict[str, Any]:
        def compiled(name: str) -> Any:
            kernel = self._cupy.RawKernel(sources[name], name)
            with self.selected():  # Each thread has a current device.
                try:
                    kernel.compile()
                except self._cupy.cuda.compiler.CompileException as error:
                    raise DeviceError(f"Kernel {name} does not compile: {error}") from error
            return kernel

        # CuPy releases the GIL while NVRTC works, and keeps the results on disk.
        with ThreadPoolExecutor() as pool:
            return dict(zip(sources, pool.map(compiled, sources), strict=True))

    def launch(
        self, kernel: Any, grid: int, block: int, pointers: Sequence[int], stream: int
    ) -> None:
        with self._streams[stream]:
            kernel((grid,), (block,), tuple(map(np.uint64, pointers)))

    def wait(self, stream: int, other: int) -> None:
        self._streams[stream].wait_event(self._streams[other].record())

    def capture(self, work: Action) -> Action:
        stream = self._streams[0]
        # Collecting an old program destroys its handles, which synchronizes and ruins a capture.
        with collector_paused():
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return functools.partial(graph.launch, stream)

    def milliseconds(self, work: Callable[[], object]) -> float:
        start, end = self._cupy.cuda.Event(), self._cupy.cuda.Event()
        start.record(self._streams[0])
        work()
        end.record(self._streams[0])
        end.synchronize()
        return float(self._cupy.cuda.get_elapsed_time(start, end))

    def array(self, allocation: Any, start: int, view: View) -> Array:
        size = view.dtype.itemsize
        strides = tuple(stride * size for stride in view.strides)
        pointer = allocation + (start + view.offset * size)
        return self._cupy.ndarray(view.shape, view.dtype, pointer, strides)

    def is_on_device(self, array: Any) -> bool:
        return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA

    def as_device_array(self, array: Any) -> Array:
        if isinstance(array, self._cupy.ndarray) or not self.is_on_device(array):
            return self._cupy.asarray(array)
        return self._cupy.from_dlpack(array)

    def cublaslt(self) -> Any:
        return load_cublaslt()

    def cudnn(self) -> Any:
        return load_cudnn()


def open_driver() -> Driver:
    return CupyDriver()
