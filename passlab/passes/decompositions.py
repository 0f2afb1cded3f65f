"""Spelling out operators that a back end lacks. All of these are disabled by default."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.graph.structure import use_count
from passlab.ops import dtypes
from passlab.ops.base import axis_of
from passlab.passes.blocks import TO_DEPTH, TO_SPACE
from passlab.passes.padding import Padding
from passlab.passes.sizes import divided, shape_of, size_of
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import Rule
from passlab.rewrite.terms import Tensor, Term, any_of, op, optional, require, var


class Decomposition(Rule):
    """A rule whose operator, once it has fired, no fusion of the same run brings back."""

    def propose(self, node: ir.Node, graph: Rewriter, *arguments: Any, **options: Any) -> Any:
        proposal = super().propose(node, graph, *arguments, **options)
        if proposal is not None:
            graph.unwanted.add(node.op_type)
        return proposal


def decomposition(pattern: Term, *examples: str) -> Callable[[Callable[..., Any]], Rule]:
    return functools.partial(Decomposition, [pattern], enabled=False, examples=examples)


@decomposition(op.Gelu(var.x, approximate=var.approximate))
def decompose_gelu(x: Tensor, approximate: str) -> Any:
    """Gelu(x) = x / 2 * (1 + erf(x / sqrt(2))), or its approximation by tanh"""
    if approximate == "tanh":
        return x * 0.5 * (op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (op.Erf(x * math.sqrt(0.5)) + 1)


@decomposition(op.HardSwish(var.x))
def decompose_hard_swish(x: Tensor) -> Any:
    """HardSwish(x) = x * HardSigmoid(x)"""
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@decomposition(op.Softplus(var.x))
def decompose_softplus(x: Tensor) -> Any:
    """Softplus(x) = max(x, 0) + log(1 + exp(-|x|)), which cannot overflow"""
    return op.Relu(x) + op.Log(op.Exp(-op.Abs(x)) + 1)


@decomposition(op.ReduceL1(var.x, *var.axes, **var.settings))
def decompose_reduce_l1(x: Tensor, axes: list[Tensor], settings: dict[str, Any]) -> Any:
    """ReduceL1(x) = ReduceSum(|x|)"""
    return op.ReduceSum(op.Abs(x), *axes, **settings)


@decomposition(op.ReduceL2(var.x.where(dtype=dtypes.FLOATS), *var.axes, **var.settings))
def decompose_reduce_l2(x: Tensor, axes: list[Tensor], settings: dict[str, Any]) -> Any:
    """ReduceL2(x) = sqrt(ReduceSum(x * x))"""
    wide = _widened(x)
    return _like(op.Sqrt(op.ReduceSum(wide * wide, *axes, **settings)), x)


def _widened(x: Tensor) -> Term:
    """Squares of 16-bit floats overflow."""
    return op.Cast(x, to=dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x


def _like(wide: Term, x: Tensor) -> Term:
    return op.Cast(wide, to=x.dtype) if x.dtype in dtypes.HALVES else wide


def _over_root_mean_square(x: Term, axes: list[int], epsilon: float) -> Any:
    return x / op.Sqrt(op.ReduceMean(x * x, axes=axes) + epsilon)


def _trailing_axes(x: Tensor, axis: int, graph: Rewriter) -> list[int]:
    if axis < 0 and graph.opset >= 11:
        return list(range(axis, 0))
    return list(range(axis_of(axis, x.rank), x.rank))


@decomposition(
    op.LayerNormalization(var.x, var.scale, optional(var.bias), axis=var.axis, epsilon=var.epsilon)
)
def decompose_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float, graph: Rewriter
) -> Any:
    """LayerNormalization(x) = (x - mean) / sqrt(variance + epsilon) * scale + bias"""
    axes, wide = _trailing_axes(x, axis, graph), _widened(x)
    y = _like(_over_root_mean_square(wide - op.ReduceMean(wide, axes=axes), axes, epsilon), x)
    return y * scale if bias is None else y * scale + bias


@decomposition(op.RMSNormalization(var.x, var.scale, axis=var.axis, epsilon=var.epsilon))
def decompose_rms_norm(x: Tensor, scale: Tensor, axis: int, epsilon: float, graph: Rewriter) -> Any:
    """RMSNormalization(x) = x / sqrt(mean(x * x) + epsilon) * scale"""
    require(x.dtype == scale.dtype, "the scale has a type of its own")
    axes = _trailing_axes(x, axis, graph)
    return _like(_over_root_mean_square(_widened(x), axes, epsilon), x) * scale


@decomposition(op.Trilu(var.x, optional(var.k), upper=var.upper))
def decompose_trilu(x: Tensor, k: Tensor | None, upper: int) -> Any:
    """Trilu(x, k) = Where(column - row >= k, x, 0), or <= for the lower triangle"""

    def positions(axis: int) -> Any:
        return op.Range(0, op.Gather(op.Shape(x), np.int64(x.rank + axis)), 1)

    diagonal = positions(-1) - op.Unsqueeze(positions(-2), axes=[1])
    outside = op.Less if upper else op.Greater
    dropped = outside(diagonal, 0 if k is None else k)
    return ~dropped & x if x.dtype == dtypes.BOOL else op.Where(dropped, np.zeros((), x.dtype), x)


@decomposition(op.DepthToSpace(var.x.where(rank=4), blocksize=var.block, **var.settings))
def decompose_depth_to_space(x: Tensor, block: int, settings: dict[str, Any]) -> Any:
    """DepthToSpace(x) = Reshape(Transpose(Reshape(x)))"""
    depth, height, width = divided(size_of(x, 1), block * block), size_of(x, 2), size_of(x, 3)
    mode = settings.get("mode", "DCR")
    split, perm = (depth, block, block) if mode == "CRD" else (block, block, depth), TO_SPACE[mode]
    moved = op.Transpose(op.Reshape(x, shape_of(0, *split, height, width)), perm=perm)
    return op.Reshape(moved, shape_of(0, depth, height * block, width * block))


@decomposition(op.SpaceToDepth(var.x.where(rank=4), blocksize=var.block, **var.settings))
def decompose_space_to_depth(x: Tensor, block: int, settings: dict[str, Any]) -> Any:
    """SpaceToDepth(x) = Reshape(Transpose(Reshape(x)))"""
    height, width = divided(size_of(x, 2), block), divided(size_of(x, 3), block)
    perm = TO_DEPTH[settings.get("mode", "DCR")]
    moved = op.Transpose(op.Reshape(x, shape_of(0, 0, height, block, width, block)), perm=perm)
    return op.Reshape(moved, shape_of(0, size_of(x, 1) * block**2, height, width))


@decomposition(
    any_of(
        *(
            recurrent(*var.inputs, direction="bidirectional", **var.settings)
            for recurrent in (op.LSTM, op.GRU, op.RNN)
        )
    ),
    """(float[t,n,3] x, float[2,6,3] w, float[2,6,2] r) => (y, h)
    { y, h = GRU<direction = "bidirectional", hidden_size = 2>(x, w, r) }""",
)
def decompose_bidirectional(inputs: list[Any], settings: dict[str, Any], node: ir.Node) -> Any:
    """A bidirectional LSTM, GRU or RNN is a forward one beside a reverse one"""
    require(not {"activation_alpha", "activation_beta"} & set(settings), "activations have options")
    state_axis = settings.get("layout", 0)
    # The axis of directions in W, R, B, the initial states and the peepholes.
    axes = {1: 0, 2: 0, 3: 0, 5: state_axis, 6: state_axis, 7: 0}

    def one_way(index: int, direction: str) -> Any:
        halves = [
            op.Slice(x, starts=[index], ends=[index + 1], axes=[axes[position]])
            if x is not None and position in axes
            else x
            for position, x in enumerate(inputs)
        ]
        own = {**settings, "direction": direction}
        if names := own.get("activations"):
            own["activations"] = names[index * len(names) // 2 :][: len(names) // 2]
        return getattr(op, node.op_type)(*halves, **own)

    forward, reverse = one_way(0, "forward"), one_way(1, "reverse")
    return [
        op.Concat(forward[i], reverse[i], axis=state_axis + (i == 0)) if use_count(value) else None
        for i, value in enumerate(node.outputs)
    ]


@decomposition(op.Pad(var.x.where(dtype=dtypes.FLOATS), *var.others, **var.settings))
def decompose_pad(x: Tensor, node: ir.Node, graph: Rewriter) -> Any:
    """Padding the spatial axes with zeros is a grouped convolution with a kernel of one"""
    padding = Padding.of(node, graph)
    require(padding.fills_with(0), "it does not pad with zeros")
    require(x.rank > 2 and isinstance(x.shape[1], int), "the number of channels is not fixed")
    ones = np.ones((x.shape[1], *[1] * (x.rank - 1)))
    return op.Conv(x, ones, group=x.shape[1], pads=padding.spatial())


@decomposition(op.MatMul(var.x.where(dtype=dtypes.FLOATS), var.w.where(rank=2)))
def decompose_matmul(x: Tensor, w: Tensor, graph: Rewriter) -> Any:
    """A MatMul of rank 3 or more by a matrix is a Gemm between two Reshapes"""
    require(x.rank >= 3, "it multiplies two matrices already")
    product = op.Gemm(op.Flatten(x, axis=x.rank - 1), w, None if graph.opset >= 11 else 0)
    leading = (size_of(x, axis) for axis in range(x.rank - 1))
    return op.Reshape(product, shape_of(*leading, size_of(w, 1)))
