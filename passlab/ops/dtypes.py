"""Element types, as NumPy dtypes."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
# Those in which models compute with shapes.
SIZE_TYPES = frozenset({INT64, INT32, BOOL})
# The types that all our array code computes with.
ORDINARY = FLOATS | INTEGERS | {BOOL}
# These take a byte each in memory, and are only converted from and to.
SMALL_INTEGERS = frozenset(
    np.dtype(getattr(ml_dtypes, name)) for name in ("int4", "uint4", "int2", "uint2")
)
MINIFLOATS = frozenset(
    np.dtype(getattr(ml_dtypes, f"float{name}"))
    for name in (
        *("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu"),
        *("6_e2m3fn", "6_e3m2fn", "4_e2m1fn"),
    )
)
POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)  # The minifloat that is all exponent.
NARROW = SMALL_INTEGERS | MINIFLOATS


@functools.cache
def from_onnx(code: int) -> DType:
    return ir.DataType(code).numpy()


@functools.cache
def to_onnx(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in HALVES else dtype


def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def limits(dtype: DType) -> tuple[Any, Any]:
    """The values that no other value of this type is below and above."""
    if dtype == BOOL:
        return False, True
    if dtype in INTEGERS or dtype in SMALL_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    return -np.inf, np.inf


def neutral(function: str, dtype: DType) -> Any:
    """What a sum, product, maximum or minimum starts from."""
    lowest, highest = limits(dtype)
    return {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[function]


def largest_finite(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)
