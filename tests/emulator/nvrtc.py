"""Compiles kernels with NVIDIA's own compilers, neither of which needs a GPU."""

import re
import subprocess

import pytest

# What CuPy adds when it compiles a RawKernel.
OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


def nvrtc_log(source, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    from cuda import pathfinder

    headers = pathfinder.find_nvidia_header_directory("cudart")
    options = [*OPTIONS, f"-arch={architecture}", "--ptxas-options=-v", f"-I{headers}"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, f"{log.decode()}\n{source}"
    return log.decode()


def together(sources):
    """One source for many kernels, each in a namespace, so that headers are read once."""
    include = re.compile(r"#include <.*>\n")
    headers = sorted({line for source in sources.values() for line in include.findall(source)})
    bodies = (
        f"namespace of_{name} {{\n{include.sub('', text)}}}\n" for name, text in sources.items()
    )
    return "".join([*headers, *bodies])


def assert_compiles_without_spills(sources):
    for architecture in ("sm_80", "sm_90"):
        log = nvrtc_log(together(sources), architecture)
        spills = re.findall(r"(\d+) bytes spill", log)
        assert len(spills) >= 2 * len(sources) and set(spills) == {"0"}, log


def assert_compiles_with_nvcc(sources, folder):
    path = folder / "kernels.cu"
    path.write_text(together(sources))
    command = ["nvcc", "-std=c++17", "-arch=sm_90", "-cubin", path, "-o", folder / "kernels.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
