"""cuBLASLt's C functions, computed with NumPy from the pointers and descriptors that they get.

Where the real library is installed, it builds every descriptor too, which checks sizes and values.
"""

import ctypes
import functools
import itertools

import ml_dtypes
import numpy as np

from passlab.devices.cuda.driver import load_cublaslt
from passlab.kernels.steps import Unsupported

TYPES = {0: np.float32, 2: np.float16, 3: np.int8, 10: np.int32, 14: ml_dtypes.bfloat16}
TRANSA, TRANSB, EPILOGUE, BIAS_POINTER = 3, 4, 7, 8
BATCH_COUNT, BATCH_OFFSET = 5, 6
MAX_WORKSPACE, MIN_ALIGNMENT_A = 1, 5
FP32, INT32, TF32 = 68, 72, 77


@functools.cache
def real_library():
    try:
        return load_cublaslt()
    except (Unsupported, ImportError):
        return None


def to_tf32(x):
    """Keeps 10 bits of the mantissa."""
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((bits + 0x1000) & 0xFFFFE000).view(np.float32)


class Descriptor(dict):
    def __init__(self, kind, arguments):
        self.kind, self.arguments, self.real = kind, arguments, ctypes.c_void_p()


class CublasLt:
    def __init__(self, emulator):
        self.emulator, self.objects, self.calls = emulator, {}, 0
        self.algorithms = [1.0]  # Each scales its result by its entry, so that one can be wrong.
        self._handles = itertools.count(1 << 40)  # Too wide for a C int.

    def __getattr__(self, name):
        for action in ("Create", "SetAttribute", "Destroy"):
            if name.startswith("cublasLt") and name.endswith(action):
                real = getattr(real_library(), name, None) if name != f"cublasLt{action}" else None
                kind = name.removeprefix("cublasLt").removesuffix(action)
                return functools.partial(getattr(self, f"_{action.lower()}"), kind, real)
        raise AttributeError(name)

    def _create(self, kind, real, handle, *arguments):
        handle._obj.value = next(self._handles)
        made = self.objects[handle._obj.value] = Descriptor(kind, [a.value for a in arguments])
        return real(ctypes.byref(made.real), *arguments) if real else 0

    def _setattribute(self, kind, real, handle, attribute, value, size):
        descriptor = self._get(handle, kind)
        descriptor[attribute.value] = value._obj.value
        return real(descriptor.real, attribute, value, size) if real else 0

    def _destroy(self, kind, real, handle):
        descriptor = self.objects.pop(handle.value)
        return real(descriptor.real) if real else 0

    def _get(self, handle, kind):
        descriptor = self.objects[handle.value]
        assert descriptor.kind == kind
        return descriptor

    def cublasLtMatmulAlgoGetHeuristic(self, handle, desc, a, b, c, d, pref, wanted, out, found):
        self._get(handle, ""), self._get(pref, "MatmulPreference")
        assert ctypes.sizeof(out) == 96 * wanted.value
        for number in range(len(self.algorithms)):
            # An algorithm is valid only under the preferences that it was found with.
            out[number].algo[:2], out[number].workspace_size = (pref.value, number), 4096
        found._obj.value = len(self.algorithms)
        return 0

    def cublasLtGetVersion(self):
        return 130100

    def _matrices(self, pointer, layout):
        layout = self._get(layout, "MatrixLayout")
        dtype, rows, columns, leading = layout.arguments
        assert leading >= rows, "the leading dimension is shorter than a column"
        shape = layout.get(BATCH_COUNT, 1), rows, columns
        strides = layout.get(BATCH_OFFSET, 0), 1, leading
        return self.emulator.strided(pointer.value, TYPES[dtype], shape, strides)

    def cublasLtMatmul(self, handle, desc, alpha, *rest):
        a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algo, work, size, stream = rest
        self._get(handle, "")
        desc, alpha, beta = self._get(desc, "MatmulDesc"), alpha._obj.value, beta._obj.value
        preference = self.objects[algo._obj.algo[0]]
        assert 4096 <= size.value <= preference[MAX_WORKSPACE] and work.value % 256 == 0
        alpha *= self.algorithms[algo._obj.algo[1]]
        for position, pointer in enumerate((a, b, c, d)):
            assert pointer.value % preference.get(MIN_ALIGNMENT_A + position, 256) == 0
        compute, scale_type = desc.arguments
        epilogue = desc.get(EPILOGUE, 1)
        if compute == INT32:
            assert (scale_type, epilogue, desc[TRANSA], desc[TRANSB]) == (10, 1, 1, 0)
        else:
            assert compute in (FP32, TF32) and scale_type == 0 and epilogue in (1, 2, 4, 6, 32, 36)

        def run():
            self.calls += 1
            self.emulator.memory(work.value, size.value)
            pairs = (a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout)
            left, right, addend, out = operands = [self._matrices(*pair) for pair in pairs]
            assert len({len(x) for x in operands}) == 1 and addend.shape == out.shape
            wide = np.int32 if compute == INT32 else np.float32
            assert left.dtype == right.dtype and addend.dtype == out.dtype in (left.dtype, wide)
            assert not np.shares_memory(out, left) and not np.shares_memory(out, right)
            rounded = (
                to_tf32
                if compute == TF32
                else lambda x: x.astype("f8" if compute == INT32 else "f4")
            )
            left = left.swapaxes(1, 2) if desc.get(TRANSA) else left
            right = right.swapaxes(1, 2) if desc.get(TRANSB) else right
            y = alpha * (rounded(left) @ rounded(right))
            assert y.shape == out.shape
            if beta:
                y += beta * addend.astype(np.float32)
            if epilogue & 4:
                bias = self.emulator.strided(desc[BIAS_POINTER], out.dtype, y.shape[1:2], [1])
                y += bias.astype(np.float32)[:, None]
            if epilogue & 32:
                y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
            with np.errstate(over="ignore"):
                out[...] = np.maximum(y, 0) if epilogue & 2 else y

        self.emulator.enqueue(stream.value, run)
        return 0
