"""Capture, the safety net, tuning and background builds, and that the emulator notices faults."""

import threading

import numpy as np
import pytest

import passlab
from passlab import PasslabError
from passlab.devices.cuda import binding, tuning
from passlab.devices.cuda import device as cuda_device
from passlab.kernels import gemm
from passlab.kernels.steps import Unsupported
from passlab.planner import arena
from tests.emulator.compiler import KernelFault, compile_kernels
from tests.emulator.driver import POISON
from tests.support import assert_close, assert_runs, inputs_for, noise, normal, oracle, parse

DENSE = parse(
    "(float[N,24] x) => (float[N,16] y) { a = Gemm(x, w, b) y = Softmax(a) }",
    w=normal(24, 16) / 4,
    b=normal(16),
)
X = {"x": normal(5, 24)}
CONV = parse(
    """(float[1,4,6,6] x, float[1,8,4,4] r) => (float[] y) {
        c = Conv(x, k, b) s = Add(c, r) y = Relu(s) }""",
    k=normal(8, 4, 3, 3),
    b=normal(8),
)


def checked(model, inputs, **options):
    program = passlab.compile(model, device="cuda", **options)
    for _ in range(2):
        assert_close(program(inputs), oracle(model, inputs))
    return program


def test_a_later_run_is_one_graph_and_allocates_nothing(emulator, monkeypatch):
    model = passlab.datasets.load("tiny_decoder")
    program = checked(model, inputs_for(model, 2, 7))
    before = emulator.launches, emulator.replays + 1
    monkeypatch.setattr(emulator, "allocate", None)
    inputs = inputs_for(model, 2, 7) | {"input_ids": np.full((2, 7), 9)}
    assert_close(program(inputs), oracle(model, inputs))
    assert (emulator.launches, emulator.replays) == before
    assert "emulated GPU" in repr(passlab.compile(model))


def test_no_kernel_writes_beside_its_own_tensor(emulator):
    @passlab.Stage
    def leave_gaps(plan, graph):
        end = 0
        for buffer in arena.lifetimes(plan):
            buffer.offset, end = end, end + buffer.nbytes + 512 - buffer.nbytes % 256
        plan.placed = True

    model = passlab.datasets.load("tiny_decoder")
    program = checked(model, inputs_for(model, 2, 7), stages=passlab.stages().add(leave_gaps))
    memory = program._only_executable().memory.arena.bytes.copy()
    for buffer in arena.lifetimes(program.plans[0]):
        memory[buffer.offset : buffer.offset + buffer.nbytes] = POISON
    assert (memory == POISON).all()


def test_weights_go_to_the_device_once_for_all_shapes(emulator, monkeypatch):
    program = checked(DENSE, X)
    monkeypatch.setattr(cuda_device.CudaDevice, "store", None)
    assert_close(program({"x": X["x"][:2]}), oracle(DENSE, {"x": X["x"][:2]}))


@pytest.mark.parametrize("how", ["generated", "array", "host"])
def test_forcing_an_implementation(how, cuda):
    program = assert_runs(DENSE, X, cuda, force={"Gemm": how})
    assert list(program.steps.implementation) == [how, "generated"]


def test_a_program_that_will_not_fit_is_refused_before_allocating(emulator, monkeypatch):
    emulator.capacity = 3_000_000
    monkeypatch.setattr(emulator, "allocate", None)
    with pytest.raises(PasslabError, match=r"needs 22 MB .* has 3 MB free"):
        passlab.compile(DENSE, device="cuda")({"x": np.zeros((100_000, 24), "f")})


def test_a_wrong_leading_dimension_is_caught_and_the_plain_kernel_runs(emulator, monkeypatch):
    describe = gemm._matrices

    def wrong(view, batch):
        matrices = describe(view, batch)
        return matrices._replace(leading=25) if view.shape == (5, 24) else matrices

    monkeypatch.setattr(gemm, "_matrices", wrong)
    step = checked(DENSE, X).steps.iloc[0]
    assert step.implementation == "generated" and "not cublaslt: its result differs" in step.note


def test_a_library_that_was_wrong_is_not_trusted_at_other_shapes(emulator):
    emulator.cublaslt().algorithms = [1.01]
    program, other = checked(DENSE, X), {"x": normal(9, 24)}
    assert_close(program(other), oracle(DENSE, other))
    assert program.steps.implementation[0] == "generated"


def test_the_fastest_right_algorithm_is_kept_and_remembered(emulator, monkeypatch):
    emulator.cublaslt().algorithms = [1.0, 0.5, 1.0, 1.0]
    times = iter([30, 10, 20])
    monkeypatch.setattr(tuning, "microseconds", lambda *_: next(times))
    assert checked(DENSE, X).steps.implementation[0] == "cublaslt"
    (record,) = tuning.cache_folder("tuning").iterdir()
    assert '"verdict": 2' in record.read_text()
    emulator.cublaslt().algorithms = [0.5, 0.5, 1.0, 0.5]  # Only the remembered one is right.
    assert checked(DENSE, X).steps.implementation[0] == "cublaslt"
    record.write_text("{damaged")
    monkeypatch.setattr(tuning, "microseconds", binding.microseconds)
    assert checked(DENSE, X).steps.implementation[0] == "cublaslt"
    assert '"verdict": 2' in record.read_text()


def test_launch_shapes_are_tuned(cuda, monkeypatch):
    monkeypatch.setattr(tuning, "_TUNED_ELEMENTS", 1)
    times = iter([4, 3, 1, 2])
    monkeypatch.setattr(tuning, "microseconds", lambda *_: next(times))
    model = parse("(float[3,1024] x) => (float[3,1024] y) { y = Softmax(x) }")
    (step,) = assert_runs(model, noise(model), cuda).plans[0].steps
    assert step.launches[0].block == 1024 // 4 // 4


def test_a_missing_library_or_engine_falls_to_the_next_and_says_why(emulator, monkeypatch):
    def missing():
        raise Unsupported("the library is not installed")

    emulator.cudnn().longest_graph = 1
    steps = checked(CONV, noise(CONV)).steps.query("operators == 'FusedConv'")
    assert list(steps.implementation) == ["cudnn+generated"] * 2
    assert "not cudnn: it has no engine" in steps.note.iloc[0]
    monkeypatch.setattr(emulator, "cudnn", missing)
    steps = checked(CONV, noise(CONV)).steps.query("operators == 'FusedConv'")
    assert list(steps.implementation) == ["generated"] and "not installed" in steps.note.iloc[0]


def test_a_new_shape_runs_at_once_while_its_kernels_compile(cuda, monkeypatch):
    program, other = checked(DENSE, X), {"x": normal(300, 24)}
    driver, started, allowed = program._runner.driver, threading.Event(), threading.Event()
    compile_now = driver.compile

    def compile_later(sources):
        started.set()
        assert allowed.wait(60)
        return compile_now(sources)

    monkeypatch.setattr(cuda_device, "COMPILE_IN_BACKGROUND", True)
    monkeypatch.setattr(driver, "compile", compile_later)
    try:
        assert_close(program(other), oracle(DENSE, other))
        assert started.wait(60)
        program({"x": normal(700, 24)})
        queued = program._only_executable()._compiling
        program.close()
        assert queued and all(future.cancelled() for future in queued)
    finally:
        allowed.set()
    program(other)
    program.wait()
    for _ in range(2):
        assert_close(program(other), oracle(DENSE, other))
    assert program._only_executable()._is_one_graph


def _run_planted(body, reverse=False):
    source = f'extern "C" __global__ void planted(float* out) {{ {body} }}'
    out = np.zeros(64, np.float32)
    compile_kernels({"planted": source})["planted"](1, 64, [out.ctypes.data], reverse)
    return out


def test_the_emulator_notices_planted_faults(emulator):
    racy = """__shared__ float x; __syncthreads();
        if (threadIdx.x == 0) x = 1; out[threadIdx.x] = x;"""
    assert (_run_planted(racy) == 1).all() and np.isnan(_run_planted(racy, reverse=True)).any()
    faults = {
        "if (threadIdx.x < 32) __syncthreads();": "returns before a barrier",
        "if (threadIdx.x % 2) out[0] = __shfl_xor_sync(~0u, 1.0f, 1);": "reaches a shuffle",
        "struct alignas(16) P { float x; }; *(P*)(out + 1 + threadIdx.x % 2) = P{};": "misaligned",
    }
    for body, message in faults.items():
        with pytest.raises(KernelFault, match=message):
            _run_planted(body)
    source = 'extern "C" __global__ void overrun(float* out) { out[threadIdx.x] = 0; }'
    with pytest.raises(KernelFault, match="outside an allocation"), emulator.active():
        short = emulator.allocate(63 * 4)
        emulator.launch(emulator.compile({"overrun": source})["overrun"], 1, 64, [short.ptr], 0)
