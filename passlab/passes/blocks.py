"""Recognizing the reshuffles that trade space for channels, or for the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passlab.core import dims
from passlab.graph.structure import is_op, use_count
from passlab.ops import dtypes
from passlab.passes.settings import Site, attributes
from passlab.passes.transpose_handlers import Perm, inverse
from passlab.passes.transpose_regions import perm_of, transposed
from passlab.rewrite.passes import graph_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Declined, Tensor, op, require, var

# By mode: how the six axes of the blocks move. Each is the inverse of the other.
TO_SPACE: dict[str, Perm] = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}
TO_DEPTH = {mode: inverse(perm) for mode, perm in TO_SPACE.items()}

# Runtimes have these two operators for few types.
_IMAGE = var.x.where(rank=4, dtype=dtypes.FLOAT32)
_BLOCKS = op.Reshape(_IMAGE, var.first, **var.inner).named("blocks")
_SHUFFLE = op.Reshape(op.Transpose(_BLOCKS, perm=var.perm), var.second, **var.outer).named("y")


def _splits(size: dims.Dim, count: dims.Dim, block: int) -> bool:
    # A Reshape keeps the number of elements, so a quotient that it accepts has no remainder.
    return size == count * block or count == dims.floor_divide(size, block)


def _shuffle_settings(mode: str, deep: Any, spread: Any, wide: Any) -> dict[str, Any]:
    """Checks the shapes on the deep side, between the sides and on the wide side."""
    batch, depth, height, block, width, other = spread
    require(isinstance(block, int) and block == other and block > 1, "the blocks are not square")
    same = (deep[0], wide[:2], deep[2:]) == (batch, (batch, depth), (height, width))
    whole = _splits(wide[2], height, block) and _splits(wide[3], width, block)
    require(same and whole, "the sizes are not those of blocks")
    return {"blocksize": block, "mode": None if mode == "DCR" else mode}


def _mode(perms: dict[str, Perm], perm: Perm) -> str:
    modes = [mode for mode, each in perms.items() if each == perm]
    require(modes, "the axes move in another way")
    return modes[0]


def _example(shape: str, first: str, perm: str, second: str) -> str:
    return f"""(float[n,{shape}] x) => (y) <int64[6] a = {{0,{first}}}, int64[4] b = {{0,{second}}}>
    {{ r = Reshape(x, a)  t = Transpose<perm = [{perm}]>(r)  y = Reshape(t, b) }}"""


@rule(_SHUFFLE, examples=[_example("8,2,3", "2,2,2,2,3", "0,3,4,1,5,2", "2,4,6")])
def fuse_depth_to_space(x: Tensor, blocks: Tensor, y: Tensor, perm: Perm) -> Any:
    """Reshape(Transpose(Reshape(x))) = DepthToSpace(x), where that spreads channels over blocks"""
    mode, spread = _mode(TO_SPACE, perm), [blocks.shape[axis] for axis in perm]
    require(y.rank == 4, "the result is not an image")
    return op.DepthToSpace(x, **_shuffle_settings(mode, x.shape, spread, y.shape))


@rule(_SHUFFLE, examples=[_example("2,4,6", "2,2,2,3,2", "0,3,5,1,2,4", "8,2,3")])
def fuse_space_to_depth(x: Tensor, blocks: Tensor, y: Tensor, perm: Perm) -> Any:
    """Reshape(Transpose(Reshape(x))) = SpaceToDepth(x), where that gathers blocks into channels"""
    mode = _mode(TO_DEPTH, perm)
    require(y.rank == 4, "the result is not an image")
    return op.SpaceToDepth(x, **_shuffle_settings(mode, y.shape, blocks.shape, x.shape))


class _Digit(NamedTuple):
    """A part of an index along one of a Conv's axes: index // stride % size."""

    axis: int
    stride: dims.Dim
    size: dims.Dim


# For each axis of a tensor, the digits of its index, the most significant first.
_Axes = list[list[_Digit]]
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def _reshaped(axes: _Axes, shape: Sequence[Any]) -> _Axes:
    digits, result = [digit for axis in axes for digit in axis], []
    for size in reversed(shape):
        axis: list[_Digit] = []
        while size != 1:
            require(digits)
            digit = digits.pop()
            rest = dims.exact_quotient(size, digit.size)
            if rest is None and digits and digits[-1].size == dims.floor_divide(size, digit.size):
                rest = None if isinstance(size, int) else digits[-1].size
            if rest is None:
                upper = dims.exact_quotient(digit.size, size)
                if upper is None:
                    raise Declined("a Reshape cuts across the axes")
                digits.append(_Digit(digit.axis, digit.stride * size, upper))
                digit, rest = digit._replace(size=size), 1
            axis.insert(0, digit)
            size = rest
        result.append(axis)
    require(not digits)
    return result[::-1]


def _followed(axes: _Axes, site: Site, forwards: bool) -> _Axes:
    """The axes on the other side of a node that only moves elements."""
    node, shape = site.node, (site.output() if forwards else site.input()).shape
    if is_op(node, *_RESHAPES):
        return _reshaped(axes, shape)
    if (perm := perm_of(node, site.graph)) is not None:
        return [axes[axis] for axis in (perm if forwards else inverse(perm))]
    require(is_op(node, "DepthToSpace", "SpaceToDepth"))
    widens, block = node.op_type == "DepthToSpace", site["blocksize"]
    deep, wide = (site.input(), site.output())[:: 1 if widens else -1]
    spread = [*wide.shape[:2], deep.shape[2], block, deep.shape[3], block]
    to_depth = TO_DEPTH[site["mode"] or "DCR"]
    if widens == forwards:
        parts, order = _reshaped(axes, [spread[axis] for axis in to_depth]), inverse(to_depth)
    else:
        parts, order = _reshaped(axes, spread), to_depth
    return _reshaped([parts[axis] for axis in order], shape)


class _Image(NamedTuple):
    """A tensor that a Conv sees with its pixels dealt out over the batch."""

    value: ir.Value
    roles: list[int]  # For each of its axes, that of the Conv.
    phases: dict[int, _Digit]  # For each spatial axis, the part of the batch that it supplies.


def _as_image(value: ir.Value, axes: _Axes, shape: Sequence[Any]) -> _Image | None:
    roles: list[Any] = []
    phases = {}
    for axis in axes:
        role = axis[0].axis if axis else None
        if role and role > 1 and len(axis) == 2 and axis[1].axis == 0:
            phases[role] = axis[1]
        elif len(axis) > 1:
            return None
        roles.append(role)
    missing = [role for role in range(len(shape)) if role not in roles]
    roles = [missing.pop(0) if role is None and missing else role for role in roles]
    if None in roles or len(set(roles)) < len(roles) or not phases:
        return None
    return _Image(value, roles, phases) if dims.is_static(d.size for d in phases.values()) else None


def _images(value: ir.Value, graph: Rewriter, forwards: bool) -> Iterator[_Image]:
    """Walks away from a Conv for as long as elements only move, and nothing else reads them."""
    shape, scope = graph.facts[value].shape or (), value.graph
    axes = [[] if size == 1 else [_Digit(axis, 1, size)] for axis, size in enumerate(shape)]
    while shape and 0 not in shape and not value.is_graph_output() and use_count(value) < 8:
        readers = [each for each in value.consumers() if not is_op(each, "Shape")]
        node = readers[0] if forwards and readers else value.producer()
        if len(readers) != 1 or node is None or node.graph is not scope or not node.inputs:
            return
        if forwards and node.inputs[0] is not value:
            return
        try:
            axes = _followed(axes, Site(node, graph), forwards)
        except Declined:
            return
        value = node.outputs[0] if forwards else Site(node, graph).input().ir
        if image := _as_image(value, axes, shape):
            yield image


@graph_pass(uses_editor_only=True)
def fuse_dilated_conv(graph: Rewriter) -> None:
    """Space-to-batch, Conv and batch-to-space, as TensorFlow writes them, are a dilated Conv."""
    for conv in graph.find("Conv"):
        site = Site(conv, graph)
        if set(site["strides"] or ()) - {1} or site["auto_pad"] not in ("NOTSET", "VALID"):
            continue
        source = next(_images(site.input().ir, graph, forwards=False), None)
        result = source and next(_images(conv.outputs[0], graph, forwards=True), None)
        if source and result and source.phases == result.phases and graph.allows(conv):
            graph.replace(result.value, _dilated(site, source, result))


def _dilated(site: Site, source: _Image, result: _Image) -> Any:
    rank = site.input().rank
    rates: list[Any] = [source.phases[i].size if i in source.phases else 1 for i in range(2, rank)]
    settings = attributes(site.node)
    dilations = settings.get("dilations") or [1] * len(rates)
    settings["dilations"] = [a * b for a, b in zip(dilations, rates, strict=True)]
    if pads := settings.get("pads"):
        settings["pads"] = [a * b for a, b in zip(pads, rates * 2, strict=True)]
    x = transposed(source.value, inverse(source.roles))
    if absent := [axis for axis in range(rank) if axis not in source.roles]:
        x = op.Unsqueeze(x, axes=absent)
    y = op.Conv(x, *site.node.inputs[1:], **settings)
    if absent := [axis for axis in range(rank) if axis not in result.roles]:
        y = op.Squeeze(y, axes=absent)
    ranked = sorted(result.roles)  # The axes that are left are numbered anew.
    return transposed(y, [ranked.index(role) for role in result.roles])
