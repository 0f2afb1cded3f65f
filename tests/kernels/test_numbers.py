"""Kernels at the edges of what their types hold."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import passlab
from passlab.ops import dtypes
from passlab.ops.namespace import NUMPY
from tests.emulator import nvrtc
from tests.ops.batches import side_by_side, single
from tests.support import normal, parse


def every_value(dtype):
    about = ml_dtypes.finfo if dtype in dtypes.MINIFLOATS else ml_dtypes.iinfo
    return np.arange(1 << about(dtype).bits, dtype=np.uint8).view(dtype)


def test_narrow_types_convert_as_ml_dtypes_does(cuda):
    cases, wanted = [], []
    for dtype in sorted(dtypes.NARROW - {dtypes.POWER_OF_TWO}, key=str):
        codes = every_value(dtype)
        x = exact = codes.astype(np.float32)
        if dtype in dtypes.MINIFLOATS:
            ordered = np.sort(exact[np.isfinite(exact)])
            ties = (ordered[1:] + ordered[:-1]) / 2
            near = [np.nextafter(ties, side) for side in np.float32([-np.inf, np.inf])]
            x = np.concatenate(
                [exact, ties, *near, ordered * 1.1, np.float32([np.inf, -1e20, 1e-30])]
            )
        cases += [single("Cast", [codes], 28, to=1)]
        cases += [single("Cast", [x], 28, to=int(dtypes.to_onnx(dtype)), saturate=0)]
        wanted += [exact, x.astype(dtype).astype(np.float32)]
    model, inputs, split = side_by_side(*zip(*cases, strict=True))
    program = passlab.compile(model, device=cuda, optimize="none")
    for results, want in zip(split(program(inputs)), wanted, strict=True):
        np.testing.assert_array_equal(results["out0"].astype(np.float32), want)
    assert set(program.steps.implementation) == {"generated"}


def test_indices_are_wide_where_a_tensor_never_in_memory_is_huge(cuda):
    model = parse(
        """(float[70001,1] a, float[70003] b) => (float[5] y) {
            table = Mul(a, b)
            flat = Reshape(table, minus)
            few = Slice(flat, start, end)
            y = Neg(few) }""",
        minus=[-1],
        start=[2**32 + 3],
        end=[2**32 + 8],
    )
    a, b = normal(70001, 1), normal(70003)
    program = passlab.compile(model, device=cuda, optimize="kernels")
    assert program.memory.arena_bytes < 1e6
    rows, columns = np.divmod(np.arange(2**32 + 3, 2**32 + 8), b.size)
    np.testing.assert_array_equal(program({"a": a, "b": b})["y"], -a[rows, 0] * b[columns])


@pytest.mark.parametrize(("rows", "index"), [(3, "unsigned int"), (2**22, "unsigned long long")])
def test_indices_are_wide_only_for_huge_tensors(rows, index):
    model = parse(
        f"""(float[{rows},1025] x) => (a, b, c) {{
            a = Softmax(x)
            b = Transpose(x)
            c = CumSum(x, one) }}""",
        one=1,
    )
    kernels = passlab.compile(model, dry_run=True).kernels
    large = [source for source in kernels.values() if "1025" in source]
    assert large and all(f"typedef {index} index_t" in source for source in large)
    nvrtc.assert_compiles_without_spills(kernels)


def test_erf_on_the_host_is_right_to_a_few_last_bits():
    x = np.concatenate([np.linspace(-9, 9, 200001), np.geomspace(1e-30, 1e38, 999)]).astype("f")
    np.testing.assert_allclose(NUMPY.erf(x), scipy.special.erf(x.astype(float)), 4e-7)
    np.testing.assert_array_equal(NUMPY.erf(np.float32([np.inf, -np.inf, np.nan])), [1, -1, np.nan])
