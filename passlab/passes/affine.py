"""Folding scales and shifts into the weights of a convolution, product or BatchNormalization."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.graph.structure import is_op
from passlab.ops import dtypes
from passlab.ops.base import along
from passlab.ops.facts import Array
from passlab.passes.algebra import factor_of, scaled, shift_of, shifted
from passlab.passes.reshapes import reshaping, with_shape
from passlab.passes.rounding import feeds_quantizer, rounds_differently
from passlab.passes.sources import RESHAPES, filling, only_reader, own_constant
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Declined, Tensor, Term, any_of, const, op, optional, require, var

_CONV_EXAMPLE = """(float[1,2,3] x) => (y)
    <float[2,2,1] w = {1, -2, 3, 0.5}, float[2,1] c = {0.3, -2}, float[2] v = {0.3, 2}>"""
_W = const.w.where(dtype=dtypes.FLOATS)
_BIAS = optional(const.b)
_LAYER = any_of(
    op.Conv(var.x, _W, _BIAS, **var.settings),
    op.ConvTranspose(var.x, _W, _BIAS, **var.settings),
    op.Gemm(var.x, _W, _BIAS, **var.settings),
    op.MatMul(var.x, _W.where(rank=2)),
    op.BatchNormalization(var.x, _W, const.b, var.center, var.spread, **var.settings),
).named("y")


def _times(weights: Array, factor: Array) -> Array:
    wide = dtypes.widened(weights.dtype)
    try:  # The processor's flags spare a second pass over the weights.
        with np.errstate(all="ignore", over="raise", invalid="raise"):
            require(np.isfinite(factor).all(), "the factor is not finite")
            result = (weights * factor.astype(wide)).astype(weights.dtype, copy=False)
    except FloatingPointError:
        raise Declined("the folded weights overflow") from None
    if weights.dtype == dtypes.FLOAT16:
        lost = np.abs(result - weights * factor).sum()
        require(lost <= 1e-3 * np.abs(weights * factor).sum(), "the folded weights underflow")
    return result


def _scaled_outputs(op_type: str, w: Array, factor: Array, settings: dict[str, Any]) -> Array:
    if op_type == "ConvTranspose":  # Its weights are [inputs, outputs of one group, ...].
        groups = settings.get("group", 1)
        grouped = w.reshape(groups, -1, *w.shape[1:])
        spread = np.broadcast_to(factor, groups * w.shape[1]).reshape(groups, 1, -1)
        return _times(grouped, spread.reshape(*spread.shape, *[1] * (w.ndim - 2))).reshape(w.shape)
    by_column = op_type in ("MatMul", "Gemm") and not settings.get("transB")
    return _times(w, factor.reshape(along(int(by_column), w.ndim)))


def _channel_axis(y: Tensor) -> int:
    return y.rank - 1 if y.op_type == "MatMul" else 1


def per_channel(array: Array, shape: dims.Shape, axis: int) -> Array:
    """A constant that varies along one axis of `shape` at most, as a vector."""
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    fits = len(sizes) == len(shape) and sizes[axis] == array.size and array.size in (1, shape[axis])
    require(fits, "the constant is not one number for each channel")
    return array.reshape(-1).astype(np.float64)


def _rebuilt(found: dict[str, Any], factor: Array = None, shift: Array = None) -> Term:
    """The matched layer, with its result times `factor` plus `shift` in each channel."""
    x, y, w, bias = (found[name] for name in "xywb")
    op_type, settings = y.op_type, dict(found["settings"] or {})
    node = y.ir.producer()
    require(len(node.outputs) == 1 and not settings.get("training_mode"), "it is in training mode")
    require(only_reader(y.ir), "its result is needed elsewhere too")
    if bias is not None:
        bias = bias.astype(np.float64) * settings.pop("beta", 1)
    if factor is not None:
        w = _scaled_outputs(op_type, w, factor, settings)
        bias = None if bias is None else bias * factor
    if shift is not None:
        require(op_type != "MatMul" or y.rank == x.rank == 2, "MatMul has no bias")
        require(isinstance(y.shape[1], int), "the number of channels is not known")
        op_type = "Gemm" if op_type == "MatMul" else op_type
        settings.pop("beta", None)
        bias = (np.zeros(y.shape[1]) if bias is None else bias) + shift
    if bias is not None:
        require(np.abs(bias).max(initial=0) < dtypes.largest_finite(w.dtype), "the bias overflows")
    statistics = (found["center"], found["spread"]) if found["center"] else ()
    bias = None if bias is None else bias.astype(w.dtype)
    result: Term = getattr(op, op_type)(x, w, bias, *statistics, **settings)
    return result


@rule(
    op.BatchNormalization(
        _LAYER,
        const.scale,
        const.shift,
        const.mean,
        const.variance,
        epsilon=var.epsilon,
        momentum=var.momentum,
    ),
    examples=[_CONV_EXAMPLE + "{ t = Conv(x, w) y = BatchNormalization(t, v, v, v, v) }"],
)
@rounds_differently
def fold_batchnorm(node: ir.Node, **found: Any) -> Any:
    """BatchNormalization(Conv(x, w, b)) = Conv(x, w', b'), and likewise ConvTranspose and Gemm"""
    require(len(node.outputs) == 1, "it is in training mode")
    require(_channel_axis(found["y"]) == 1, "the channels are on another axis")
    scale, shift, mean, variance = (
        found[name].astype(np.float64) for name in ("scale", "shift", "mean", "variance")
    )
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + found["epsilon"])
        return _rebuilt(found, factor, shift - mean * factor)


# TensorFlow writes a convolution over one axis as one over two, and a Squeeze.
_RESHAPED = any_of(_LAYER, reshaping(_LAYER, "reshaped"))


def _folded(found: dict[str, Any], role: str, array: Array) -> Term:
    y, last = found["y"], found["reshaped"] or found["y"]
    if last != y:
        same_channels = _channel_axis(y) == 1 and last.shape[:2] == y.shape[:2]
        require(same_channels and only_reader(last.ir), "the channels are reshaped")
    layer = _rebuilt(found, **{role: per_channel(array, last.shape, _channel_axis(y))})
    return with_shape(layer, y.shape, last.shape)


@rule(
    any_of(scaled(_RESHAPED, "c"), -_RESHAPED),
    examples=[_CONV_EXAMPLE + "{ t = Conv(x, w) y = Mul(t, c) }"],
)
@rounds_differently
def fold_output_scale(node: ir.Node, **found: Any) -> Any:
    """Conv(x, w, b) * c = Conv(x, w * c, b * c), and likewise for every layer with weights"""
    return _folded(found, "factor", np.array(-1) if is_op(node, "Neg") else factor_of(found, "c"))


@rule(shifted(_RESHAPED, "c"), examples=[_CONV_EXAMPLE + "{ t = Conv(x, w) y = Add(t, c) }"])
@rounds_differently
def fold_output_shift(**found: Any) -> Any:
    """Conv(x, w, b) + c = Conv(x, w, b + c), and likewise for every layer with a bias"""
    require(found["y"].op_type != "MatMul" or found["y"].rank == 2, "MatMul has no bias")
    return _folded(found, "shift", shift_of(found, "c"))


def _by_input_channel(array: Array, before: Tensor, w: Array, groups: int) -> Array:
    """A constant for each input channel, laid out as a convolution's weights are."""
    require(only_reader(before.ir), "its input is needed elsewhere too")
    vector = np.broadcast_to(per_channel(array, before.shape, 1), groups * w.shape[1])
    rows = np.repeat(vector.reshape(groups, -1), len(w) // groups, axis=0)
    return rows.reshape(*rows.shape, *[1] * (w.ndim - 2))


@rule(
    op.Conv(scaled(var.x, "c").named("before"), _W, optional(var.b), **var.settings),
    examples=[_CONV_EXAMPLE + "{ t = Mul(x, c) y = Conv(t, w) }"],
)
@rounds_differently
def fold_input_scale(
    x: Tensor, before: Tensor, w: Array, b: Tensor | None, settings: dict[str, Any], **found: Any
) -> Any:
    """Conv(x * c, w) = Conv(x, w * c)"""
    require(x.shape == before.shape, "the constant enlarges the input")
    factor = _by_input_channel(factor_of(found, "c"), before, w, settings.get("group", 1))
    ends_gelu = x.op_type == "Mul" and (factor == 0.5).all()
    require(not ends_gelu and x.op_type != "Div", "runtimes may recognize a GELU or a norm here")
    return op.Conv(x, _times(w, factor), b, **settings)


@rule(
    op.Conv(shifted(var.x, "c").named("before"), _W, _BIAS, **var.settings),
    examples=[_CONV_EXAMPLE + "{ t = Add(x, c) y = Conv(t, w) }"],
)
@rounds_differently
def fold_input_shift(
    x: Tensor, before: Tensor, w: Array, b: Array, settings: dict[str, Any], **found: Any
) -> Any:
    """Conv(x + c, w, b) = Conv(x, w, b + sum(w * c)), where nothing is padded"""
    require(x.shape == before.shape and w.dtype not in dtypes.HALVES, "it would lose digits")
    padded = any(settings.get("pads", ())) or "SAME" in settings.get("auto_pad", "")
    require(not padded, "the padding is not shifted")
    shift = _by_input_channel(shift_of(found, "c"), before, w, settings.get("group", 1))
    require(np.abs(shift).max(initial=0) <= 16, "a large shift would cancel digits")
    bias = (w * shift).reshape(len(w), -1).sum(axis=1)
    return op.Conv(x, w, bias if b is None else bias + b, **settings)


@rule(
    any_of(*(f(var.x, var.w, var.b, **var.settings) for f in (op.Conv, op.ConvTranspose))).named(
        "y"
    ),
    examples=[_CONV_EXAMPLE + "{ b = Sub(v, v) y = Conv(x, w, b) }"],
)
def remove_zero_bias(
    x: Tensor, w: Tensor, b: Tensor, y: Tensor, settings: dict[str, Any], graph: Rewriter
) -> Any:
    """Conv(x, w, 0) = Conv(x, w)"""
    require(filling(b, graph) == 0, "the bias is not zero")
    return getattr(op, y.op_type)(x, w, **settings)


@rule(
    var.a.where(rank=2, dtype=dtypes.FLOATS) @ var.b.where(rank=2) + var.c,
    examples=[{"a": (2, 3), "b": (3, 4), "c": (4,)}],
)
@rounds_differently
def fuse_gemm(a: Tensor, b: Tensor, c: Tensor) -> Any:
    """MatMul(a, b) + c = Gemm(a, b, c), for matrices"""
    shape = (a.shape[0], b.shape[1])
    fits = c.rank <= 2 and all(
        n in (1, m) for n, m in zip(c.shape[::-1], shape[::-1], strict=False)
    )
    require(fits, "the addend may enlarge the result")
    return op.Gemm(a, b, c)


def _constants_behind(value: ir.Value, graph: Rewriter) -> list[tuple[ir.Node, int]]:
    """The weights and biases that scale a value if they are all scaled, and nothing else."""
    slots: list[tuple[ir.Node, int]] = []
    while only_reader(value) and (node := value.producer()):
        own = [i for i, x in enumerate(node.inputs) if own_constant(x, graph) is not None]
        if is_op(node, "MatMul", "Gemm", "Conv") and own == list(range(1, len(node.inputs))):
            return slots + [(node, position) for position in own]
        if is_op(node, "Add") and len(own) == 1:
            slots.append((node, own[0]))
            source = node.inputs[1 - own[0]]
        else:
            source = node.inputs[0] if is_op(node, "Transpose", "MatMul", *RESHAPES) else None
        if source is None:
            break
        value = source
    return []


@graph_pass(uses_editor_only=True)
def fold_distant_scale(graph: Rewriter) -> None:
    """Moves a constant factor back through Reshapes, Transposes and products, into the weights.

    The scale of attention scores, for one, ends up in the projection of the queries.
    """
    for node in graph.find("Mul", "Div"):
        for side in (1, 0) if node.op_type == "Mul" else (1,):
            number, x = graph.constant(node.inputs[side]), node.inputs[1 - side]
            if x is None or number is None or number.size != 1 or number.dtype != dtypes.FLOAT32:
                continue
            keeps_shape = number.ndim <= len(graph.facts[x].shape or ())
            if keeps_shape and 1e-6 < abs(number.item()) < 1e6 and _fold_back(node, side, x, graph):
                break


def _fold_back(node: ir.Node, side: int, x: ir.Value, graph: Rewriter) -> bool:
    slots = _constants_behind(x, graph)
    if not slots or feeds_quantizer(node, graph) or not graph.can_stand_for(x, node.outputs[0]):
        return False
    if not all(graph.allows(each) for each, _ in (*slots, (node, side))):
        return False
    number = graph.constant(node.inputs[side]).item()
    factor = np.array(number if node.op_type == "Mul" else 1 / number)
    try:
        arrays = [_times(graph.constant(each.inputs[at]), factor) for each, at in slots]
    except Declined:
        return False
    with graph.rewrite(node):
        for (each, at), array in zip(slots, arrays, strict=True):
            name = f"{each.op_type}_scaled"
            graph.set_input(each, at, graph.add_constant(np.asarray(array), name))
        graph.replace_value(node.outputs[0], x)
        graph.prune(node.outputs)
    return True
