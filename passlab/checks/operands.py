"""What each operator wants of its operands, for building graphs from patterns.

These are guesses that are mostly right. A graph that turns out invalid is dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from passlab.checks.sites import Shape, Site, by_names

# Operands that make sense only above zero.
POSITIVE = frozenset({"input_var", "var", "x_scale", "y_scale"})


def broadcastable(site: Site, shape: Shape, label: Any) -> Shape:
    """A shape that broadcasts with `shape`, and may enlarge it."""
    axis = site.pick((label, "axis"), range(len(shape) or 1), 1)
    along = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    flat = tuple(1 if i == axis else size for i, size in enumerate(shape))
    larger = (site.size((label, "outer")), *shape)
    options = [(), shape, shape[-1:], along[axis:], along, flat, (1,), (1,) * (len(shape) + 1)]
    return site.pick((label, "broadcast"), [*options, larger], int(not site.shapes))


def _elementwise(site: Site, position: int) -> Shape:
    if site.op_type in ("Clip", "Dropout") and position:
        return ()
    try:
        shape = np.broadcast_shapes(site.target, *site.shapes)
    except ValueError:
        shape = site.shapes[-1]
    if position == 0 and site.pick("whole", (True, True, True, False)):
        return shape
    return broadcastable(site, shape, position)


def _matmul(site: Site, position: int) -> Shape:
    target = site.with_rank(site.target, max(len(site.target), 2))
    if position == 0:
        return (*target[:-1], site.size("inner"))[site.pick("vector", (0,) * 7 + (-1,)) :]
    if position > 1:
        return ()
    inner, matrix = site.shape[-1], (site.shape[-1], target[-1])
    return site.pick("batch", (matrix, (*site.shape[:-2], *matrix), (inner,), (2, *matrix)))


def _gemm(site: Site, position: int) -> Shape:
    rows, columns = site.with_rank(site.target, 2)
    if position == 0:
        return rows, site.size("inner")
    rows, inner = site.shape[:: -1 if site.get("transA", 0) else 1]
    if position == 1:
        return (columns, inner) if site.get("transB", 0) else (inner, columns)
    return site.pick("bias", ((columns,), (), (rows, columns), (rows, 1), (1, columns)))


def _image(site: Site) -> Shape:
    lists = (site.get(name, ()) for name in ("kernel_shape", "strides", "dilations"))
    spatial = max(map(len, lists)) or len(site.get("pads", ())) // 2
    spatial = spatial or site.pick("spatial", (1, 2), 1)
    if len(site.target) == spatial + 2 and min(site.target[2:]) > 2:
        return site.target
    channels = site.size("channels") * site.get("group", 1)
    return (site.pick("batch", (1, 2)), channels, *site.each("side", spatial, (3, 4, 6), 1))


def kernel_shape(site: Site) -> list[int]:
    return site.get("kernel_shape", None) or site.each("kernel", site.spatial, (1, 2, 3))


def _convolution(site: Site, position: int) -> Shape:
    if position == 0:
        return _image(site)
    group, channels, each = site.get("group", 1), site.shape[1], site.size("filters")
    if position > 1:
        return (group * each,) if site.op_type != "ConvInteger" else ()
    if site.op_type == "ConvTranspose":
        return (channels, each, *kernel_shape(site))
    return (group * each, channels // group, *kernel_shape(site))


def _per_channel(site: Site, position: int) -> Shape:
    rank = 2 + (site.op_type != "BatchNormalization")
    return site.shape[1:2] if position else site.with_rank(site.target, max(site.rank, rank))


def _per_row(site: Site, position: int) -> Shape:
    return site.shape[site.get("axis", -1) :] if position else _not_scalar(site, 0)


def _quantized(site: Site, position: int) -> Shape:
    if position == 0:
        return site.target
    return site.pick("per axis", ((), site.shape[site.get("axis", 1) :][:1]))


def _concat(site: Site, position: int) -> Shape:
    if position == 0:
        return _not_scalar(site, 0)
    shape = list(site.shape)
    shape[site.get("axis", 0)] = site.size(position)
    return tuple(shape)


def _transpose(site: Site, position: int) -> Shape:
    perm = site.get("perm", None)
    if perm is None:
        return site.target
    target = site.with_rank(site.target, len(perm))
    return tuple(target[axis] for axis in np.argsort(perm))


def _with_ones(site: Site, position: int) -> Shape:
    shape = _not_scalar(site, 0)
    ones = {axis % len(shape) for axis in site.get("axes", ())}
    ones = ones or {site.pick("one", range(len(shape))), site.pick("two", range(len(shape)))}
    return tuple(1 if axis in ones else size for axis, size in enumerate(shape))


def _not_scalar(site: Site, position: int) -> Shape:
    axes = [*site.get("axes", ()), site.get("axis", 0)]
    least = max(axis + 1 if axis >= 0 else -axis for axis in axes)
    return site.shape if position else site.with_rank(site.target, max(site.rank, least))


def _unrelated(site: Site, position: int) -> Shape:
    return site.pick("source", (site.target, site.any_shape("source")))


def _attention(site: Site, position: int) -> Shape:
    if position == 3:
        return site.shape[2], site.shape[2]
    return site.shape if position else site.with_rank(site.target, 4)


_POOLS = "MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool Resize LRN"
OPERANDS: dict[str, Callable[[Site, int], Shape]] = by_names(
    {
        "MatMul MatMulInteger": _matmul,
        "Gemm": _gemm,
        "Conv ConvTranspose ConvInteger": _convolution,
        _POOLS: lambda site, _: _image(site),
        "DepthToSpace SpaceToDepth": lambda site, _: (site.size("batch"), 4, 2, 4),
        "BatchNormalization InstanceNormalization GroupNormalization": _per_channel,
        "LayerNormalization RMSNormalization": _per_row,
        "QuantizeLinear DequantizeLinear": _quantized,
        "Concat": _concat,
        "Transpose": _transpose,
        "Squeeze": _with_ones,
        "Reshape Shape Size": _unrelated,
        "Expand": lambda site, _: broadcastable(site, site.target, "source"),
        "Unsqueeze": lambda site, _: site.target[site.pick("source", (0, 1)) :],
        "Attention": _attention,
    }
)


def operand_shape(site: Site, position: int, has_axis: bool) -> Shape:
    return OPERANDS.get(site.op_type, _not_scalar if has_axis else _elementwise)(site, position)
