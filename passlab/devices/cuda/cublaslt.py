"""Matrix products through cuBLASLt's C interface. Unlike CuPy's own, they can be captured.

cuBLASLt is column-major, and a row-major matrix is the column-major form of its transpose. So
`out = a @ b` is passed as `out' = b' @ a'`: our b is its A, and our a is its B.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from passlab.core.errors import DeviceError
from passlab.devices.cuda.driver import Action
from passlab.kernels.gemm import GemmLaunch, Matrices
from passlab.kernels.memory import ALIGNMENT, View
from passlab.kernels.steps import Unsupported
from passlab.ops import dtypes

# The values of the enumerations in library_types.h, cublas_api.h and cublasLt.h.
DATA_TYPES = {
    dtypes.FLOAT32: 0,
    dtypes.FLOAT16: 2,
    np.dtype(np.int8): 3,
    dtypes.INT32: 10,
    dtypes.BFLOAT16: 14,
}
COMPUTE_32F, COMPUTE_32I, COMPUTE_32F_FAST_TF32 = 68, 72, 77
DESC_TRANSA, DESC_TRANSB, DESC_EPILOGUE, DESC_BIAS_POINTER = 3, 4, 7, 8
LAYOUT_BATCH_COUNT, LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, PREF_MIN_ALIGNMENT_A_BYTES = 1, 3, 5
REDUCTION_SCHEME_COMPUTE_TYPE = 2
EPILOGUE_DEFAULT, EPILOGUE_RELU, EPILOGUE_BIAS, EPILOGUE_GELU = 1, 2, 4, 32

_ACTIVATIONS = {"": 0, "relu": EPILOGUE_RELU, "gelu_tanh": EPILOGUE_GELU}
_WORKSPACE_BYTES = 32 << 20
_ALGORITHMS = 8


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspace_size", c_size_t),
        ("state", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


class CublasLt:
    """Every argument is given as a ctypes object, so none is narrowed to a C int."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._handle = self._create(self, "")
        self.version = f"cuBLASLt {library.cublasLtGetVersion()}"

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"cublasLt{function}")(*arguments):
            raise Unsupported(f"cublasLt{function} returned status {status}")

    def _create(self, owner: object, kind: str, *arguments: Any) -> c_void_p:
        """Makes one of the library's objects, which lives as long as `owner`."""
        handle = c_void_p()
        self._call(f"{kind}Create", byref(handle), *arguments)
        destroy = getattr(self._library, f"cublasLt{kind}Destroy")
        weakref.finalize(owner, destroy, handle).atexit = False
        return handle

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        self._call(f"{kind}SetAttribute", handle, c_int(attribute), byref(value), size)

    def _layout(self, owner: object, matrices: Matrices, batch: int) -> c_void_p:
        sizes = (matrices.rows, matrices.columns)[:: 1 if matrices.transposed else -1]
        dtype, leading = c_int(DATA_TYPES[matrices.view.dtype]), c_int64(matrices.leading)
        layout = self._create(owner, "MatrixLayout", dtype, *map(c_uint64, sizes), leading)
        if batch > 1:
            stride = c_int64(matrices.batch_stride)
            self._set("MatrixLayout", layout, LAYOUT_BATCH_COUNT, c_int32(batch))
            self._set("MatrixLayout", layout, LAYOUT_STRIDED_BATCH_OFFSET, stride)
        return layout

    def _description(self, owner: object, gemm: GemmLaunch, bias: int, tf32: bool) -> c_void_p:
        compute, scale = COMPUTE_32F, DATA_TYPES[dtypes.FLOAT32]
        if gemm.out.view.dtype == dtypes.INT32:
            compute, scale = COMPUTE_32I, DATA_TYPES[dtypes.INT32]
        elif tf32 and gemm.a.view.dtype == dtypes.FLOAT32:
            compute = COMPUTE_32F_FAST_TF32
        description = self._create(owner, "MatmulDesc", c_int(compute), c_int(scale))
        epilogue = (EPILOGUE_BIAS if bias else 0) | _ACTIVATIONS[gemm.activation]
        self._set("MatmulDesc", description, DESC_TRANSA, c_int32(gemm.b.transposed))
        self._set("MatmulDesc", description, DESC_TRANSB, c_int32(gemm.a.transposed))
        self._set("MatmulDesc", description, DESC_EPILOGUE, c_uint32(epilogue or EPILOGUE_DEFAULT))
        if bias:
            self._set("MatmulDesc", description, DESC_BIAS_POINTER, c_void_p(bias))
        return description

    def _preference(self, owner: object, alignments: list[int]) -> c_void_p:
        kind = "MatmulPreference"
        preference = self._create(owner, kind)
        self._set(kind, preference, PREF_MAX_WORKSPACE_BYTES, c_uint64(_WORKSPACE_BYTES))
        # Partial sums of a split product are added in float32, never in a 16-bit result type.
        schemes = c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE)
        self._set(kind, preference, PREF_REDUCTION_SCHEME_MASK, schemes)
        for position, alignment in enumerate(alignments):
            self._set(kind, preference, PREF_MIN_ALIGNMENT_A_BYTES + position, c_uint32(alignment))
        return preference

    def candidates(
        self,
        gemm: GemmLaunch,
        pointer: Callable[[View], int],
        workspace: Callable[[int], int],
        tf32: bool,
        stream: int,
    ) -> list[Callable[[], Action]]:
        """One for each algorithm that the library suggests, its favourite first."""

        def enqueue(algorithm: HeuristicResult, scratch: c_void_p) -> None:
            rest = byref(algorithm), scratch, c_size_t(algorithm.workspace_size), c_void_p(stream)
            if status := self._library.cublasLtMatmul(self._handle, *arguments, *rest):
                raise DeviceError(f"cublasLtMatmul returned status {status}.")

        def build(algorithm: HeuristicResult) -> Action:
            scratch = c_void_p(workspace(algorithm.workspace_size))
            return functools.partial(enqueue, algorithm, scratch)

        operands = gemm.b, gemm.a, gemm.residual, gemm.out
        a, b, c, d = pointers = [pointer(each.view) for each in operands]
        layouts = [self._layout(enqueue, each, gemm.batch) for each in operands]
        description = self._description(enqueue, gemm, pointer(gemm.bias) if gemm.bias else 0, tf32)
        is_integer = gemm.out.view.dtype == dtypes.INT32
        alpha, beta = (
            c_int32(int(x)) if is_integer else c_float(x) for x in (gemm.alpha, gemm.beta)
        )
        arguments = (
            *(description, byref(alpha), c_void_p(a), layouts[0], c_void_p(b), layouts[1]),
            *(byref(beta), c_void_p(c), layouts[2], c_void_p(d), layouts[3]),
        )
        alignments = [
            math.gcd(ALIGNMENT, start, each.batch_stride * each.view.dtype.itemsize)
            for start, each in zip(pointers, operands, strict=True)
        ]
        results, count = (HeuristicResult * _ALGORITHMS)(), c_int()
        query = self._handle, description, *layouts, self._preference(enqueue, alignments)
        self._call("MatmulAlgoGetHeuristic", *query, c_int(_ALGORITHMS), results, byref(count))
        if not (usable := [result for result in results[: count.value] if not result.state]):
            raise Unsupported("it has no algorithm for these shapes")
        return [functools.partial(build, result) for result in usable]
