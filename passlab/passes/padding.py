"""Removing Pads: those that do nothing, chains of them, and those that a window can do itself."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.graph.structure import is_op, use_count
from passlab.ops import dtypes
from passlab.ops.base import axes_of
from passlab.ops.views import FAR
from passlab.passes.settings import Site, setting
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, op, require, var

_NEVER_NEGATIVE = ("Relu", "Abs", "Sigmoid", "HardSigmoid", "Exp", "Softplus", "Softmax")


class Padding(NamedTuple):
    """What a Pad does, for every axis of its input."""

    before: list[int]
    after: list[int]
    mode: str
    fill: Any

    @classmethod
    def of(cls, node: ir.Node, graph: Rewriter) -> Padding:
        """Declines unless the amounts and the fill are constants."""
        pads, axes = setting(node, "pads", graph), setting(node, "axes", graph)
        require(pads is not None, "it has no amounts")
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        if axes is not None:
            assert node.inputs[0] is not None
            rank = graph.tensor(node.inputs[0]).rank
            at = {axis: i for i, axis in enumerate(axes_of(axes, rank))}
            before = [before[at[axis]] if axis in at else 0 for axis in range(rank)]
            after = [after[at[axis]] if axis in at else 0 for axis in range(rank)]
        fill = setting(node, "constant_value", graph) or setting(node, "value", graph) or 0
        return cls(before, after, setting(node, "mode", graph), np.ravel(fill).tolist()[0])

    @property
    def pads(self) -> list[int]:
        return [*self.before, *self.after]

    def fills_with(self, number: float) -> bool:
        return bool(self.mode == "constant" and self.fill == number)

    def spatial(self) -> list[int]:
        """The amounts as a Conv or a pool states them."""
        require(not any(self.before[:2] + self.after[:2]), "it pads the batch or the channels")
        require(min(self.pads) >= 0, "it crops")
        return [*self.before[2:], *self.after[2:]]

    def around(self, x: Any, graph: Rewriter) -> Any:
        fill = {"constant_value" if graph.opset >= 11 else "value": self.fill} if self.fill else {}
        return op.Pad(x, pads=self.pads, mode=self.mode, **fill)


def _pad(x: Term, name: str) -> Term:
    others, settings = getattr(var, f"{name}_inputs"), getattr(var, f"{name}_settings")
    padded: Term = op.Pad(x, *others, **settings).named(name)
    return padded


def _padding(padded: Tensor, graph: Rewriter) -> Padding:
    node = padded.ir.producer()
    assert node is not None
    return Padding.of(node, graph)


_PADDED = _pad(var.x, "padded")


@rule(_PADDED)
def remove_pad(x: Tensor, node: ir.Node, graph: Rewriter) -> Any:
    """Pad(x) = x, where all amounts are zero"""
    require(not any(setting(node, "pads", graph) or [1]), "it pads")
    return x


@rule(_pad(_PADDED, "outer"))
def merge_pads(x: Tensor, padded: Tensor, outer: Tensor, graph: Rewriter) -> Any:
    """Two Pads with the same filling are one"""
    first, second = _padding(padded, graph), _padding(outer, graph)
    require(first.mode == second.mode and first.fill == second.fill, "they fill differently")
    require(min(first.pads + second.pads, default=0) >= 0, "one of them crops")
    if first.mode not in ("constant", "edge"):
        sides = zip(first.before, first.after, second.before, second.after, strict=True)
        require(not any(a + b and c + d for a, b, c, d in sides), "it would mirror a mirror")
    before, after = np.add(first[:2], second[:2]).tolist()
    return first._replace(before=before, after=after).around(x, graph)


def _with_pads(settings: dict[str, Any], padding: Padding) -> dict[str, Any]:
    """The settings of a window that also does this padding."""
    require(settings.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"), "it pads automatically")
    pads = np.add(padding.spatial(), settings.get("pads") or 0).tolist()
    return {**settings, "auto_pad": None, "pads": pads}


@rule(op.Conv(_PADDED, *var.weights, **var.settings))
def fold_pad_into_conv(
    x: Tensor, padded: Tensor, weights: list[Tensor], settings: dict[str, Any], graph: Rewriter
) -> Any:
    """Conv(Pad(x)) = Conv(x) with more padding, where the Pad fills with zeros"""
    padding = _padding(padded, graph)
    require(padding.fills_with(0), "it does not pad with zeros")
    return op.Conv(x, *weights, **_with_pads(settings, padding))


@rule(any_of(op.MaxPool(_PADDED, **var.settings), op.AveragePool(_PADDED, **var.settings)))
def fold_pad_into_pool(
    x: Tensor, padded: Tensor, settings: dict[str, Any], node: ir.Node, graph: Rewriter
) -> Any:
    """Pool(Pad(x)) = Pool(x) with more padding, where the pool would pad with the same effect"""
    padding = _padding(padded, graph)
    require(not any(map(use_count, node.outputs[1:])), "the indices would change")
    require(not settings.get("ceil_mode"), "its last window depends on what is padding")
    require(set(settings.get("dilations") or ()) <= {1}, "a window may see only padding")
    merged = _with_pads(settings, padding)
    sides = zip(merged["pads"], settings["kernel_shape"] * 2, strict=True)
    require(all(pad < size for pad, size in sides), "a window would see only padding")
    if node.op_type == "MaxPool":
        lowest = -math.inf if x.dtype in dtypes.FLOATS else dtypes.limits(x.dtype)[0]
        harmless = padding.fills_with(0) and is_op(x.ir.producer(), *_NEVER_NEGATIVE)
        require(harmless or padding.fills_with(lowest), "the padding may be the maximum")
        return [op.MaxPool(x, **merged)]
    require(padding.fills_with(0), "it does not pad with zeros")
    counted = settings.get("count_include_pad") or not any(settings.get("pads") or ())
    require(counted, "its own padding does not count towards the mean")
    return op.AveragePool(x, **{**merged, "count_include_pad": 1})


@rule(
    op.Slice(op.Conv(*var.inputs, **var.settings).named("full"), *var.bounds, **var.options),
    examples=[
        """(float[1,2,5] x, float[3,2,3] w) => (y) <int64[1] a = {0}, int64[1] b = {-1},
        int64[1] c = {2}> { full = Conv<pads = [2, 2]>(x, w)  y = Slice(full, a, b, c) }"""
    ],
)
def fold_crop_into_conv(
    inputs: list[Tensor], settings: dict[str, Any], full: Tensor, node: ir.Node, graph: Rewriter
) -> Any:
    """Slice(Conv(x)) = Conv(x) with less padding, where it cuts off only what padding added"""
    pads, site, spatial = list(settings.get("pads") or ()), Site(node, graph), full.rank - 2
    require(pads and set(site["steps"] or ()) <= {1}, "it has no padding, or the Slice has steps")
    strides, starts = settings.get("strides") or [1] * spatial, site["starts"]
    axes = axes_of(site["axes"] or range(len(starts)), full.rank)
    for axis, start, end in zip(axes, starts, site["ends"], strict=True):
        size = full.shape[axis]
        if isinstance(size, int):
            kept = range(size)[start:end]
            require(kept, "nothing is left")
            start, cut = kept.start, size - kept.stop
        else:
            require(start >= 0 and not 0 <= end < FAR, "what is cut depends on the size")
            cut = max(-end, 0)
        if start or cut:
            require(axis >= 2, "it cuts the batch or the channels")
            pads[axis - 2] -= start * strides[axis - 2]
            pads[axis - 2 + spatial] -= cut * strides[axis - 2]
    require(min(pads) >= 0, "it cuts off more than the padding")
    return op.Conv(*inputs, **{**settings, "pads": pads})
