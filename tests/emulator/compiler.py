"""Builds CUDA sources for the host, and runs them on the scheduler."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

from passlab.core.files import replacing

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".emulator_cache"
COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{HERE}"]
SHARED_SECTION = """
__shared__ char spare[8];
extern "C" __attribute__((visibility("hidden"))) char __start_cuda_shared[], __stop_cuda_shared[];
extern "C" { char* shared_bounds[] = {__start_cuda_shared, __stop_cuda_shared, spare}; }
"""


class KernelFault(AssertionError):
    """A kernel did what a GPU would not allow."""


def _built(source, *flags):
    key = hashlib.sha256(repr((source, flags, FLAGS, (HERE / "cuda.h").read_text())).encode())
    path = CACHE / f"{key.hexdigest()[:24]}.so"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with replacing(path) as scratch:
            objects = [COMPILER, *FLAGS, *flags, "-x", "c++", "-", "-o", str(scratch)]
            done = subprocess.run(objects, input=source, text=True, capture_output=True)
            assert done.returncode == 0, f"{done.stderr[:3000]}\n{source[:6000]}"
    return str(path)


@functools.cache
def _scheduler():
    # PyDLL keeps the GIL, since the scheduler's state is global.
    library = ctypes.PyDLL(_built((HERE / "scheduler.cpp").read_text()), ctypes.RTLD_GLOBAL)
    launch = library.emulator_launch
    launch.restype = ctypes.c_char_p
    pointer, number, flag = ctypes.c_void_p, ctypes.c_uint, ctypes.c_bool
    launch.argtypes = [pointer, pointer, number, number, flag, flag, pointer, ctypes.c_ulong]
    return launch


class Kernel:
    def __init__(self, library, name, source):
        self.name, self.arity = name, _arity(name, source)
        self.cooperative = "__syncthreads" in source or "__shfl" in source
        self._entry = getattr(library, f"launch_{name}")
        self._shared = (ctypes.c_size_t * 2).in_dll(library, "shared_bounds")

    def __call__(self, grid, block, pointers, reverse):
        assert len(pointers) == self.arity, f"{self.name} takes {self.arity} arguments"
        assert 0 < grid < 2**31 and 0 < block <= 1024
        assert block % 32 == 0 or not self.cooperative
        arguments = (ctypes.c_void_p * len(pointers))(*pointers)
        start, stop = self._shared
        shape = grid, block, self.cooperative, reverse
        if problem := _scheduler()(self._entry, arguments, *shape, start, stop - start):
            raise KernelFault(f"{self.name}: {problem.decode()}")


def _arity(name, source):
    return re.search(rf"\b{name}\s*\(([^)]*)\)", source)[1].count(",") + 1


def compile_kernels(sources):
    """Builds all the kernels at once, which is much faster than one by one."""
    unit = ['#include "cuda.h"', SHARED_SECTION]
    for name, source in sources.items():
        arguments = ", ".join(f"a[{i}]" for i in range(_arity(name, source)))
        unit += [
            f"namespace of_{name} {{",
            re.sub(r"#include <cuda_(fp16|bf16)\.h>", "", source),  # cuda.h has their contents.
            f'extern "C" void launch_{name}(Argument* a) {{ {name}({arguments}); }} }}',
        ]
    _scheduler()
    library = ctypes.CDLL(_built("\n".join(unit), "-fsanitize=alignment"))
    return {name: Kernel(library, name, source) for name, source in sources.items()}
