"""Matrix products through cuBLASLt's C interface. Unlike CuPy's own, they can be captured.

cuBLASLt is column-major, and a row-major matrix is the column-major form of its transpose. So
`out = a @ b` is passed as `out' = b' @ a'`: our b is its A, and our a is its B.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from passlab.core.errors import DeviceError
from passlab.kernels.gemm import GemmLaunch, Matrices
from passlab.kernels.memory import ALIGNMENT, View
from passlab.kernels.steps import Unsupported
from passlab.ops import dtypes

# The values of the enumerations in library_types.h, cublas_api.h and cublasLt.h.
DATA_TYPES = {dtypes.FLOAT32: 0, dtypes.FLOAT16: 2, dtypes.BFLOAT16: 14}
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
DESC_TRANSA, DESC_TRANSB, DESC_EPILOGUE, DESC_BIAS_POINTER = 3, 4, 7, 8
LAYOUT_BATCH_COUNT, LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, PREF_MIN_ALIGNMENT_A_BYTES = 1, 3, 5
REDUCTION_SCHEME_COMPUTE_TYPE = 2
EPILOGUE_DEFAULT, EPILOGUE_RELU, EPILOGUE_BIAS = 1, 2, 4

WORKSPACE_BYTES = 32 << 20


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

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        self._library, self._stream, self._workspace = library, stream, workspace
        self._handle = self._create(self, "")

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
        compute = COMPUTE_32F_FAST_TF32 if tf32 else COMPUTE_32F
        scale = DATA_TYPES[dtypes.FLOAT32]
        description = self._create(owner, "MatmulDesc", c_int(compute), c_int(scale))
        epilogue = (EPILOGUE_BIAS if bias else 0) | (EPILOGUE_RELU if gemm.activation else 0)
        self._set("MatmulDesc", description, DESC_TRANSA, c_int32(gemm.b.transposed))
        self._set("MatmulDesc", description, DESC_TRANSB, c_int32(gemm.a.transposed))
        self._set("MatmulDesc", description, DESC_EPILOGUE, c_uint32(epilogue or EPILOGUE_DEFAULT))
        if bias:
            self._set("MatmulDesc", description, DESC_BIAS_POINTER, c_void_p(bias))
        return description

    def _preference(self, owner: object, alignments: list[int]) -> c_void_p:
        kind = "MatmulPreference"
        preference = self._create(owner, kind)
        self._set(kind, preference, PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
        # Partial sums of a split product are added in float32, never in a 16-bit result type.
        schemes = c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE)
        self._set(kind, preference, PREF_REDUCTION_SCHEME_MASK, schemes)
        for position, alignment in enumerate(alignments):
            self._set(kind, preference, PREF_MIN_ALIGNMENT_A_BYTES + position, c_uint32(alignment))
        return preference

    def prepare(
        self, gemm: GemmLaunch, pointer: Callable[[View], int], tf32: bool
    ) -> Callable[[], None]:
        """Returns what enqueues the product. Raises Unsupported if there is no algorithm."""

        def enqueue() -> None:
            if status := self._library.cublasLtMatmul(*arguments):
                raise DeviceError(f"cublasLtMatmul returned status {status}.")

        operands = gemm.b, gemm.a, gemm.out._replace(view=gemm.residual or gemm.out.view), gemm.out
        a, b, c, d = pointers = [pointer(each.view) for each in operands]
        layouts = [self._layout(enqueue, each, gemm.batch) for each in operands]
        bias = pointer(gemm.bias) if gemm.bias else 0
        tf32 = tf32 and gemm.out.view.dtype == dtypes.FLOAT32
        description = self._description(enqueue, gemm, bias, tf32)
        alignments = [
            math.gcd(ALIGNMENT, start, each.batch_stride * each.view.dtype.itemsize)
            for start, each in zip(pointers, operands, strict=True)
        ]
        best, found = HeuristicResult(), c_int()
        query = self._handle, description, *layouts, self._preference(enqueue, alignments)
        self._call("MatmulAlgoGetHeuristic", *query, c_int(1), byref(best), byref(found))
        if not found.value:
            raise Unsupported("it has no algorithm for these shapes")
        alpha, beta = c_float(gemm.alpha), c_float(gemm.beta if gemm.residual else 0)
        arguments = (
            *(self._handle, description, byref(alpha)),
            *(c_void_p(a), layouts[0], c_void_p(b), layouts[1], byref(beta)),
            *(c_void_p(c), layouts[2], c_void_p(d), layouts[3], byref(best)),
            *(c_void_p(self._workspace), c_size_t(WORKSPACE_BYTES), c_void_p(self._stream)),
        )
        return enqueue
