"""Brings convolutions into the forms that cuDNN runs best."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from passlab.ops.facts import Array
from passlab.ops.views import FAR
from passlab.planner.builder import Builder
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, const, op, optional, require, var

# Kernels load and store this many bytes of neighbouring channels at a time, where aligned.
_PACK_BYTES = 16


_CONV_TRANSPOSE = op.ConvTranspose(
    var.x,
    const.w,
    optional(const.bias),
    group=var.groups,
    pads=var.pads,
    dilations=var.dilations,
    kernel_shape=var.kernel,
    strides=var.strides,
    output_padding=var.extra,
)


def _mirrored(w: Array, groups: int) -> Array:
    """A ConvTranspose's weights as a Conv's."""
    grouped = np.flip(w, tuple(range(2, w.ndim))).reshape(groups, -1, *w.shape[1:])
    return grouped.swapaxes(1, 2).reshape(-1, len(w) // groups, *w.shape[2:])


@rule(_CONV_TRANSPOSE)
def convert_conv_transpose(
    x: Tensor,
    w: Array,
    bias: Array,
    groups: int,
    pads: Any,
    dilations: Any,
    strides: Any,
    extra: Any,
) -> Any:
    """At stride 1, a ConvTranspose is a Conv with mirrored weights and the opposite padding"""
    require(set(strides or ()) <= {1} and not any(extra or ()), "its stride is not 1")
    dilations = dilations or (1,) * (w.ndim - 2)
    reach = [(taps - 1) * step for taps, step in zip(w.shape[2:], dilations, strict=True)]
    opposite = np.subtract(reach * 2, pads or 0)
    require(opposite.min() >= 0, "it crops more than a window")
    return op.Conv(x, _mirrored(w, groups), bias, group=groups, pads=opposite, dilations=dilations)


@rule(_CONV_TRANSPOSE)
def split_conv_transpose(
    x: Tensor,
    w: Array,
    bias: Array,
    groups: int,
    pads: Any,
    dilations: Any,
    strides: Any,
    extra: Any,
) -> Any:
    """At a larger stride, it is a Conv with channels for each phase, which are then interleaved"""
    require(
        set(dilations or ()) <= {1} and max(strides or (1,)) > 1, "it is dilated, or not strided"
    )
    rank, channels = w.ndim - 2, w.shape[1] * groups
    before, after = np.reshape(pads or (0,) * 2 * rank, (2, rank))
    reach = np.add(w.shape[2:], extra or 0)
    taps = -(-reach // strides)
    wide = np.pad(w, [(0, 0), (0, 0), *((0, n) for n in taps * strides - w.shape[2:])])
    by_phase = wide.reshape(*w.shape[:2], *np.ravel([taps, strides], order="F"))
    by_phase = by_phase.transpose(0, 1, *range(3, by_phase.ndim, 2), *range(2, by_phase.ndim, 2))
    phases = math.prod(strides)
    weights = _mirrored(by_phase.reshape(len(w), -1, *taps), groups)
    bias = None if bias is None else np.repeat(bias, phases)
    y = op.Conv(x, weights, bias, group=groups, pads=[*(taps - 1)] * 2)
    last = op.Transpose(y, perm=[0, *range(2, rank + 2), 1])
    apart = op.Reshape(last, [0] * (rank + 1) + [channels, *strides])
    pairs = [axis for i in range(rank) for axis in (1 + i, rank + 2 + i)]
    woven = op.Transpose(apart, perm=[0, rank + 1, *pairs])
    whole = op.Reshape(woven, op.Shape(y) * [1, 1, *strides] / ([1, phases] + [1] * rank))
    ends = [-int(n) or FAR for n in taps * strides - reach + after]
    return op.Slice(whole, starts=before, ends=ends, axes=range(2, rank + 2))


@rule(op.Conv(var.x, const.w, optional(var.bias), group=1, **var.settings))
def pad_channels(
    x: Tensor, w: Array, bias: Tensor | None, settings: dict[str, Any], graph: Builder
) -> Any:
    """Adds channels of zeros to an input such as an RGB image, so that tensor cores can take it"""
    missing = -w.shape[1] % graph.target.tensor_core_multiple(x.dtype)
    require(missing, "it gains nothing")
    require(x.op_type != "Conv", "padding would take a kernel of its own")
    widths = [(0, missing if axis == 1 else 0) for axis in range(w.ndim)]
    padded = op.Pad(x, pads=np.ravel(widths, order="F"))
    return op.Conv(padded, np.pad(w, widths), bias, **settings)


@rule(
    op.Conv(op.Concat(*var.parts, axis=1).named("y"), const.w, optional(var.bias), **var.settings)
)
def align_concat(
    parts: list[Tensor],
    y: Tensor,
    w: Array,
    bias: Tensor | None,
    settings: dict[str, Any],
    graph: Builder,
) -> Any:
    """Moves parts of an odd channel count to the end of a Concat, and their weights with them"""
    sizes, multiple = (
        [part.shape[1] for part in parts],
        _PACK_BYTES // graph.target.stored(y.dtype).itemsize,
    )
    require(sum(sizes) == w.shape[1], "the channels are in groups, or not fixed")
    require(len(y.ir.consumers()) == 1 and not y.ir.is_graph_output(), "the Concat is shared")
    order = sorted(range(len(parts)), key=lambda i: sizes[i] % multiple != 0)
    require(order != sorted(order), "the parts are aligned already")
    starts = list(itertools.accumulate(sizes, initial=0))
    channels = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in order])
    joined = op.Concat(*(parts[i] for i in order), axis=1)
    return op.Conv(joined, w[:, channels], bias, **settings)


def prepare_convolutions() -> RuleSet:
    return RuleSet(
        "prepare_convolutions",
        [convert_conv_transpose, split_conv_transpose, align_concat, pad_channels],
    )
