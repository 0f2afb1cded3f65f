"""Operators on quantized tensors. Their integer arithmetic is exact."""

from __future__ import annotations

from typing import Any

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, along, axis_of
from passlab.ops.convolution import Filtering, convolve
from passlab.ops.dtypes import DType
from passlab.ops.facts import Array, Fact
from passlab.ops.products import MatMul, matmul, product_shape
from passlab.ops.reduction import largest, smallest

# The extremes of a large tensor are found in up to this many parts, side by side.
_MAX_PARTS = 256


def quantized(xp: Any, steps: Array, zero_point: Array, dtype: DType) -> Array:
    """Rounds a number of steps to the nearest even integer, shifts it and saturates."""
    steps = xp.rint(steps)
    if zero_point is not None:
        steps = steps + zero_point.astype(steps.dtype)
    low, high = dtypes.limits(dtype)
    return xp.where(steps > low, xp.minimum(steps, high), low)  # A NaN becomes the lowest.


class Scaling(Operator, abstract=True):
    kind = Kind.MOVE  # A scale lies along `axis`, and does not broadcast as other operands do.
    since = 10
    needs_ranks = False
    narrow_types = True
    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0

    def spread(self, xp: Any, parameter: Array, x: Array) -> Array:
        """A scale or zero point, ready to broadcast to `x`."""
        if parameter.size == 1:
            return parameter.reshape(())
        axis = axis_of(self.axis, x.ndim)
        if not self.block_size:
            return parameter.reshape(along(axis, x.ndim))
        before, blocks, after = x.shape[:axis], parameter.shape[axis], x.shape[axis + 1 :]
        each = parameter.reshape((*before, blocks, 1, *after))
        repeated = xp.broadcast_to(each, (*before, blocks, self.block_size, *after))
        whole = repeated.reshape((*before, blocks * self.block_size, *after))
        return whole[(slice(None),) * axis + (slice(x.shape[axis]),)]

    def result(self, dtype: DType, x: Fact, scale: Fact) -> Fact:
        if x.is_static and scale.is_static and dims.product(scale.shape) != 1:
            axis = axis_of(self.axis, x.rank)
            wanted = (x.shape[axis],)
            if self.block_size:
                blocks = dims.ceil_divide(x.shape[axis], self.block_size)
                wanted = (*x.shape[:axis], blocks, *x.shape[axis + 1 :])  # type: ignore[assignment]
            if scale.shape != wanted:
                raise ValueError(f"{x} needs scales of shape {dims.text(wanted)}, not {scale}")
        return Fact(dtypes.from_onnx(self.output_dtype) if self.output_dtype else dtype, x.shape)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((2, *results[0]))


class QuantizeLinear(Scaling):
    saturate: int = 1
    precision: int = 0

    def infer(self, x: Fact, scale: Fact, zero_point: Any = None) -> Fact:
        return self.result(dtypes.UINT8 if zero_point is None else zero_point.dtype, x, scale)

    def array(self, xp: Any, x: Array, scale: Array, zero_point: Array = None) -> Array:
        dtype = dtypes.UINT8 if zero_point is None else zero_point.dtype
        dtype = dtypes.from_onnx(self.output_dtype) if self.output_dtype else dtype
        precision = scale.dtype if scale.dtype in dtypes.FLOATS else dtypes.FLOAT32
        precision = dtypes.from_onnx(self.precision) if self.precision else precision

        def rounded(y: Array) -> Array:
            return y.astype(precision, copy=False).astype(dtypes.widened(precision), copy=False)

        steps = rounded(rounded(x) / rounded(self.spread(xp, scale, x)))
        if zero_point is not None:
            zero_point = self.spread(xp, zero_point, x)
        if dtype not in dtypes.MINIFLOATS:
            return quantized(xp, steps, zero_point, dtype)
        if zero_point is not None:
            steps = steps + zero_point.astype(steps.dtype)
        bound = dtypes.largest_finite(dtype)
        return xp.clip(steps, -bound, bound) if self.saturate else steps


class DequantizeLinear(Scaling):
    def infer(self, x: Fact, scale: Fact, zero_point: Any = None) -> Fact:
        return self.result(scale.dtype, x, scale)

    def array(self, xp: Any, x: Array, scale: Array, zero_point: Array = None) -> Array:
        steps = x.astype(dtypes.FLOAT32)
        if zero_point is not None:
            steps = steps - self.spread(xp, zero_point.astype(dtypes.FLOAT32), x)
        return steps * self.spread(xp, scale.astype(dtypes.FLOAT32), x)


class DynamicQuantizeLinear(Operator):
    traced = True
    needs_ranks = False

    def infer(self, x: Fact) -> list[Fact]:
        return [Fact(dtypes.UINT8, x.shape), Fact(x.dtype, ()), Fact(dtypes.UINT8, ())]

    def array(self, xp: Any, x: Array) -> list[Array]:
        count = max(n for n in range(1, _MAX_PARTS + 1) if x.size % n == 0 and n * n <= x.size + 1)
        parts = x.reshape((count, x.size // count))
        low, high = (
            xp.stored(extreme(xp, xp.stored(extreme(xp, parts, (1,))), (0,))).reshape(())
            for extreme in (smallest, largest)
        )
        low, high = xp.minimum(low, 0), xp.maximum(high, 0)
        scale = xp.where(low == high, 1, (high - low) / 255)
        zero_point = quantized(xp, -low / scale, None, dtypes.UINT8)
        return [quantized(xp, x / scale, zero_point, dtypes.UINT8), scale, zero_point]

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((4, *operands[0]))


def _per_row(parameter: Array) -> Array:
    return parameter.reshape((parameter.size, 1)) if parameter.ndim == 1 else parameter


def _centered(xp: Any, x: Array, zero_point: Array) -> Array:
    if zero_point is None or xp.is_zero(zero_point):
        return x
    x = x.astype(dtypes.INT16)
    return x - (zero_point.reshape(()) if zero_point.size == 1 else zero_point).astype(x.dtype)


def _integer_product(xp: Any, a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
    left = _centered(xp, a, None if a_zero is None else _per_row(a_zero))
    return matmul(xp, left, _centered(xp, b, b_zero), xp.integer_matmul)


def _rescaled(xp: Any, y: Array, scales: tuple[Array, ...], zero_point: Array) -> Array:
    a, b, own = (s.reshape(()) if s.size == 1 else s for s in scales)
    steps = y.astype(dtypes.FLOAT32) * (a * b / own)
    return quantized(xp, steps, zero_point.reshape(()), zero_point.dtype)


class MatMulInteger(Operator):
    traced = True
    flops = MatMul.flops

    def infer(self, a: Fact, b: Fact, *zero_points: Any) -> Fact:
        return Fact(dtypes.INT32, product_shape(a.shape, b.shape))

    def array(
        self, xp: Any, a: Array, b: Array, a_zero: Array = None, b_zero: Array = None
    ) -> Array:
        return _integer_product(xp, a, b, a_zero, b_zero)


class QLinearMatMul(Operator):
    traced = True
    flops = MatMul.flops

    def infer(self, *operands: Fact) -> Fact:
        return Fact(operands[7].dtype, product_shape(operands[0].shape, operands[3].shape))

    def array(self, xp: Any, *operands: Array) -> Array:
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
        y = _integer_product(xp, a, b, a_zero, b_zero)
        return _rescaled(xp, y, (_per_row(a_scale), b_scale, scale), zero_point)


class IntegerFiltering(Filtering, abstract=True):
    kind = Kind.GENERAL
    traced = True

    def accumulated(self, xp: Any, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        w = _centered(xp, w, None if w_zero is None else w_zero.reshape(along(0, w.ndim)))
        sweeps = self.sweeps(x.shape, w.shape[2:])
        return convolve(xp, _centered(xp, x, x_zero), w, sweeps, self.group, xp.integer_matmul)


class ConvInteger(IntegerFiltering):
    def infer(self, x: Fact, w: Fact, *zero_points: Any) -> Fact:
        return Fact(dtypes.INT32, self.filtered_shape(x, w))

    def array(
        self, xp: Any, x: Array, w: Array, x_zero: Array = None, w_zero: Array = None
    ) -> Array:
        return self.accumulated(xp, x, w, x_zero, w_zero)


class QLinearConv(IntegerFiltering):
    def infer(self, *operands: Any) -> Fact:
        return Fact(operands[7].dtype, self.filtered_shape(operands[0], operands[3]))

    def array(self, xp: Any, *operands: Array) -> Array:
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = operands
        y, per_channel = self.accumulated(xp, x, w, x_zero, w_zero), along(1, x.ndim)
        if bias and bias[0] is not None:
            y = y + bias[0].reshape(per_channel)
        return _rescaled(xp, y, (x_scale, w_scale.reshape(per_channel), scale), zero_point)

    @classmethod
    def implied(cls, attribute: str, operands: Any) -> Any:
        return super().implied(attribute, [operands[0], operands[3]])

    def flops(self, operands: Any, results: Any) -> Any:
        return super().flops([operands[0], operands[3]], results)
