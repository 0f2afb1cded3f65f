"""How types, numbers and NumPy's functions are written in CUDA C."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from passlab.kernels.steps import Unsupported
from passlab.ops import dtypes
from passlab.ops.dtypes import DType

_TYPES = {
    dtypes.BOOL: "bool",
    dtypes.FLOAT16: "__half",
    dtypes.BFLOAT16: "__nv_bfloat16",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
    **{np.dtype(f"i{n}"): name for n, name in ((1, "signed char"), (2, "short"), (4, "int"))},
    **{
        np.dtype(f"u{n}"): f"unsigned {name}" for n, name in ((1, "char"), (2, "short"), (4, "int"))
    },
    np.dtype("i8"): "long long",
    np.dtype("u8"): "unsigned long long",
    **dict.fromkeys(dtypes.NARROW - {dtypes.POWER_OF_TWO}, "unsigned char"),
}
# 16-bit floats are converted as they are loaded and stored, and computed with as float.
TO_FLOAT = {dtypes.FLOAT16: "__half2float", dtypes.BFLOAT16: "__bfloat162float"}
FROM_FLOAT = {dtypes.FLOAT16: "__float2half_rn", dtypes.BFLOAT16: "__float2bfloat16_rn"}
# The types that are stored in one form and computed with in another.
ENCODED = dtypes.HALVES | dtypes.NARROW

# NumPy's functions whose operands and result are floats.
FLOAT_FUNCTIONS = {
    "divide": "{0} / {1}",
    **{
        name: f"{name.replace('arc', 'a')}({{0}})"
        for name in (
            *("exp", "expm1", "log", "log1p", "sqrt", "erf", "floor", "ceil", "rint"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
            *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
        )
    },
}
# Those that keep their operands' type. Two spellings are for floats and for integers.
FUNCTIONS: dict[str, str | tuple[str, str]] = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "abs": ("fabs({0})", "{0} > 0 ? {0} : -{0}"),
    "sign": ("{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)", "({0} > 0) - ({0} != 0 && !({0} > 0))"),
    "maximum": ("{0} > {1} || {0} != {0} ? {0} : {1}", "{0} > {1} ? {0} : {1}"),
    "minimum": ("{0} < {1} || {0} != {0} ? {0} : {1}", "{0} < {1} ? {0} : {1}"),
    "power": ("pow({0}, {1})", "integer_power({0}, {1})"),
    "fmod": ("fmod({0}, {1})", "{1} ? {0} % {1} : 0"),
    "truncate_divide": ("trunc({0} / {1})", "{1} ? {0} / {1} : 0"),
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "left_shift": "{1} < 8 * sizeof({0}) ? {0} << {1} : 0",
    "right_shift": "{1} < 8 * sizeof({0}) ? {0} >> {1} : -({0} != 0 && !({0} > 0))",
}
PREDICATES = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_not": "!{0}",
    "isnan": "{0} != {0}",
    "isinf": "isinf({0} + 0.0f)",
}

# Each piece goes into the kernels that mention it, so that every kernel compiles alone.
PRELUDE = {
    "__half": "#include <cuda_fp16.h>",
    "__nv_bfloat16": "#include <cuda_bf16.h>",
    "bfloat162float": "#include <cuda_bf16.h>",
    "Pack<": """
// Neighbouring elements that are loaded or stored at once.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T lanes[N]; };""",
    "saturated(": """
// Keeps a finite value, such as a large mask, finite in a narrower type.
__device__ inline float saturated(float x, float largest) {
  return fabs(x) > largest && !isinf(x) ? copysign(largest, x) : x;
}""",
    "Minifloat<": """
// A float of at most 8 bits. The last four parameters are codes: of the sign, of the largest
// number, and of what an infinity and a NaN turn into.
template <int MANTISSA, int BIAS, int SIGN, int LARGEST, int BEYOND, int UNDEFINED>
struct Minifloat {
  static __device__ float two_to(int power) { return __int_as_float((127 + power) << 23); }
  static __device__ float decode(int code) {
    const int size = code & (SIGN - 1), exponent = size >> MANTISSA ? size >> MANTISSA : 1;
    float x = (size - ((exponent - 1) << MANTISSA)) * two_to(exponent - BIAS - MANTISSA);
    if (size > LARGEST || (code == SIGN && BEYOND == SIGN))
      x = __int_as_float(size == BEYOND && BEYOND != UNDEFINED ? 0x7f800000 : 0x7fc00000);
    return code & SIGN ? -x : x;
  }
  static __device__ unsigned char encode(float x) {
    const int sign = __float_as_uint(x) >> 31 ? SIGN : 0;
    const int stated = (int)(__float_as_uint(x) >> 23 & 255) - 127;
    if (x != x) return UNDEFINED;
    if (stated > 32) return sign | BEYOND;
    const int power = stated > 1 - BIAS ? stated : 1 - BIAS;
    const int steps = (int)rint(fabs(x) * two_to(MANTISSA - power));
    const int size = steps + ((power + BIAS - 1) << MANTISSA);
    return size == 0 && BEYOND == SIGN ? 0 : sign | (size > LARGEST ? BEYOND : size);
  }
};""",
    "update_atomically<": """
// Replaces *address with change(*address). W is the aligned word that holds it.
template <typename W, typename T, typename F>
__device__ void update_atomically(T* address, F change) {
  const unsigned offset = (unsigned long long)address % sizeof(W);
  W* const word = (W*)((char*)address - offset);
  const W mask = (W)-1 >> 8 * (sizeof(W) - sizeof(T)) << 8 * offset;
  for (W seen = *word;;) {
    union { W bits; T value; } own = {seen >> 8 * offset};
    own.value = change(own.value);
    const W found = atomicCAS(word, seen, (seen & ~mask) | (own.bits << 8 * offset & mask));
    if (found == seen) return;
    seen = found;
  }
}""",
    "integer_power(": """
template <typename T, typename E>
__device__ T integer_power(T base, E exponent) {
  if (exponent != 0 && !(exponent > 0)) return base * base != 1 ? 0 : exponent % 2 ? base : 1;
  T result = 1;
  for (; exponent; exponent /= 2, base *= base)
    if (exponent % 2) result *= base;
  return result;
}""",
    "across_warp<": """
// Combines the values of each N neighbouring threads, and gives the result to all of them.
template <int N, typename T, typename F>
__device__ T across_warp(T value, F combine) {
  #pragma unroll
  for (int distance = N / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}""",
    "across_block<": """
// Combines one value from each of a block's N warps, and gives the result to every thread.
template <int N, typename T, typename F>
__device__ T across_block(T value, F combine, T* partial) {
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = partial[0];
  #pragma unroll
  for (int warp = 1; warp < N; ++warp) value = combine(value, partial[warp]);
  return value;
}""",
}


def stored_type(dtype: DType) -> str:
    if dtype not in _TYPES:
        raise Unsupported(f"kernels do not handle {dtype}")
    return _TYPES[dtype]


def register_type(dtype: DType) -> str:
    return stored_type(_computed_as(dtype))


def _computed_as(dtype: DType) -> DType:
    if dtype in dtypes.NARROW:
        return dtypes.INT32 if dtype in dtypes.SMALL_INTEGERS else dtypes.FLOAT32
    return dtypes.widened(dtype)


def _minifloat(dtype: DType) -> str:
    stored_type(dtype)
    about = ml_dtypes.finfo(dtype)
    codes = np.array([float(about.max), np.inf, np.nan], np.float32).astype(dtype).view(np.uint8)
    parameters = (about.nmant, 1 - about.minexp, 1 << about.bits - 1, *codes)
    return f"Minifloat<{', '.join(map(str, parameters))}>"


def decoded(text: str, dtype: DType) -> str:
    """An element as it is stored, turned into the type `register_type(dtype)`."""
    if dtype in dtypes.SMALL_INTEGERS:
        low, high = dtypes.limits(dtype)
        return f"((({text} + {-low}) & {high - low}) - {-low})"
    if dtype in dtypes.MINIFLOATS:
        return f"{_minifloat(dtype)}::decode({text})"
    return f"{TO_FLOAT[dtype]}({text})" if dtype in dtypes.HALVES else text


def encoded(text: str, dtype: DType) -> str:
    """A number, rounded to the type `stored_type(dtype)`."""
    if dtype in dtypes.SMALL_INTEGERS:
        low, high = dtypes.limits(dtype)
        return f"((int)({text}) & {high - low})"
    if dtype in dtypes.MINIFLOATS:
        return f"{_minifloat(dtype)}::encode({text})"
    return f"{FROM_FLOAT[dtype]}({text})" if dtype in dtypes.HALVES else text


def template(function: str, dtype: DType) -> str:
    found = FLOAT_FUNCTIONS.get(function) or PREDICATES.get(function) or FUNCTIONS[function]
    return found if isinstance(found, str) else found[dtype not in dtypes.FLOATS]


def literal(number: Any, dtype: DType) -> str:
    """A constant expression of the type `register_type(dtype)`."""
    if dtype in dtypes.NARROW:
        return literal(number, _computed_as(dtype))
    if dtype == dtypes.BOOL:
        return "true" if number else "false"
    if dtype in dtypes.INTEGERS:
        value = int(number)
        if dtype == dtypes.INT32 and 0 <= value < 2**31:
            return str(value)
        digits = f"{value + 1}LL - 1" if value == -(2**63) else f"{value}{'U' * (value >= 2**63)}LL"
        return f"({digits})" if dtype == dtypes.INT64 else f"(({_TYPES[dtype]})({digits}))"
    with np.errstate(over="ignore"):
        real = dtypes.widened(dtype).type(number)
    if not math.isfinite(real):
        bits = f"__int_as_float(0x{np.float32(real).view(np.uint32):08x})"
        return f"((double){bits})" if dtype == dtypes.FLOAT64 else bits
    text = str(real) + ("" if dtype == dtypes.FLOAT64 else "f")
    return f"({text})" if text.startswith("-") else text
