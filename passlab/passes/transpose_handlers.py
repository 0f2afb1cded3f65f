"""How each operator runs on tensors whose axes are in another order. A row for each family.

A permutation `perm` says where each axis goes: axis `i` of the old tensor is axis `perm[i]` of the
new one. The old tensor is thus `Transpose(new, perm)`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.ops import Kind, lookup
from passlab.ops.base import axes_of, axis_of
from passlab.passes.settings import Site
from passlab.passes.shape_arithmetic import constant_target
from passlab.rewrite.terms import Call, Tensor, op, require

Perm = tuple[int, ...]
Groups = list[tuple[Sequence[int], Sequence[int]]]


class Layout(NamedTuple):
    """How one node follows a change in the order of its operands' axes.

    `settings` maps the permutations of the operands and of the results to the attributes and
    inputs that change, by name; it may decline. `groups` is for an operator that changes the rank:
    each pairs operand axes with the result axes that they become. `finish` is for results that have
    no layout: it turns the new node and the operands' permutation into the old result.
    """

    settings: Callable[[Perm, Perm], dict[str, Any]] = lambda perm, result: {}
    operands: Sequence[int] = (0,)
    groups: Groups | None = None
    finish: Callable[[Call, Perm], Any] | None = None


Handler = Callable[[Site], Layout]
HANDLERS: dict[tuple[str, str], Handler] = {}


def handler(op_types: str, domain: str = "") -> Callable[[Handler], Handler]:
    """Registers a function that gives the Layout of a node of these operators, or declines."""

    def register(function: Handler) -> Handler:
        HANDLERS.update({(domain, op_type): function for op_type in op_types.split()})
        return function

    return register


def handler_of(node: ir.Node) -> Handler | None:
    found = HANDLERS.get((node.domain, node.op_type))
    described = None if found else lookup(node.domain, node.op_type)
    is_custom_formula = node.domain and described and described.kind is Kind.ELEMENTWISE
    return _broadcasting if is_custom_formula else found


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def reordered(items: Sequence[Any], perm: Perm) -> list[Any]:
    """What there is for each old axis, in the order of the new axes."""
    return [items[axis] for axis in inverse(perm)]


def _moved(axes: Sequence[int], perm: Perm) -> list[int]:
    return [perm[axis] for axis in axes_of(axes, len(perm))]


def _per_axis(given: Tensor | list[Any], perm: Perm, times: int = 1) -> Any:
    """Reorders a setting that lists something for every axis, `times` over."""
    order = [axis + turn * len(perm) for turn in range(times) for axis in inverse(perm)]
    if isinstance(given, list):
        return [given[index] for index in order]
    require(given.shape == (len(order),), "it does not list every axis")
    return op.Gather(given, order) if given.constant is None else given.constant[order]


def _without(axes: Sequence[int], rank: int) -> Groups:
    dropped = axes_of(axes, rank)
    kept = (axis for axis in range(rank) if axis not in dropped)
    return [((axis,), (position,)) for position, axis in enumerate(kept)]


@handler(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu
    Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish
    Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish
    Tan Tanh ThresholdedRelu"""
)
def _unary(site: Site) -> Layout:
    return Layout()


@handler(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"""
)
def _broadcasting(site: Site) -> Layout:
    require("broadcast" not in site.node.attributes, "it broadcasts as before opset 7")
    return Layout(operands=range(len(site.node.inputs)))


@handler("Split ArgMax ArgMin TopK CumSum CumProd LpNormalization")
def _along_an_axis(site: Site) -> Layout:
    axis = int(np.ravel(site["axis"] or 0)[0])
    groups = _without([axis], site.input().rank) if site["keepdims"] == 0 else None
    return Layout(lambda perm, _: {"axis": _moved([axis], perm)[0]}, groups=groups)


@handler("Concat")
def _concat(site: Site) -> Layout:
    return _along_an_axis(site)._replace(operands=range(len(site.node.inputs)))


@handler("GatherElements")
def _gather_elements(site: Site) -> Layout:
    return _along_an_axis(site)._replace(operands=(0, 1))


@handler("Softmax LogSoftmax Hardmax")
def _softmax(site: Site) -> Layout:
    if site.graph.facts.version(site.node) >= 13:
        return _along_an_axis(site)

    def settings(perm: Perm, _: Perm) -> dict[str, Any]:
        # A row is all axes from `axis` on. Hardmax breaks ties by their order.
        axis = axis_of(site["axis"], len(perm))
        row = perm[axis:] if site.node.op_type == "Hardmax" else sorted(perm[axis:])
        require(list(row) == list(range(axis, len(perm))), "the axes of a row would change")
        return {}

    return Layout(settings)


@handler("QuantizeLinear DequantizeLinear")
def _quantization(site: Site) -> Layout:
    require(not site["block_size"], "it quantizes in blocks")
    return Layout() if set(site.input(1).shape) <= {1} else _along_an_axis(site)


@handler("DynamicQuantizeLinear")
def _dynamic_quantization(site: Site) -> Layout:
    require(site.output(1).rank == site.output(2).rank == 0)
    return Layout()


@handler(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
def _reduction(site: Site) -> Layout:
    axes = site["axes"]
    if not axes:
        return Layout(groups=None if site["keepdims"] or site["noop_with_empty_axes"] else [])
    groups = None if site["keepdims"] else _without(axes, site.input().rank)
    return Layout(lambda perm, _: {"axes": sorted(_moved(axes, perm))}, groups=groups)


@handler("Squeeze")
def _squeeze(site: Site) -> Layout:
    axes = site["axes"]
    require(axes, "it does not name its axes")
    groups = _without(axes, site.input().rank)
    return Layout(lambda perm, _: {"axes": sorted(_moved(axes, perm))}, groups=groups)


@handler("Unsqueeze")
def _unsqueeze(site: Site) -> Layout:
    axes = np.ravel(site["axes"]).tolist()
    groups = [(new, old) for old, new in _without(axes, site.input().rank + len(axes))]
    return Layout(lambda _, result: {"axes": sorted(_moved(axes, result))}, groups=groups)


@handler("Gather")
def _gather(site: Site) -> Layout:
    x, added = site.input(), site.input(1).rank
    require(x.constant is None, "a table is read fastest as it is stored")
    axis = axis_of(site["axis"], x.rank)
    groups: Groups = [((i,), (i if i < axis else i + added - 1,)) for i in range(x.rank)]
    groups[axis : axis + 1] = [((axis,), range(axis, axis + added))] if added else []
    return Layout(lambda perm, _: {"axis": perm[axis]}, groups=groups)


@handler("Slice")
def _slice(site: Site) -> Layout:
    axes = site["axes"]
    if axes is None:
        count = site.input(1).shape[0] if site.input(1) else len(site["starts"])
        require(isinstance(count, int), "the number of axes is not known")
        axes = list(range(count))
    return Layout(lambda perm, _: {"axes": _moved(axes, perm)})


@handler("Pad")
def _pad(site: Site) -> Layout:
    if (axes := site["axes"]) is not None:
        return Layout(lambda perm, _: {"axes": _moved(axes, perm)})
    return Layout(lambda perm, _: {"pads": _per_axis(site.input(1) or site["pads"], perm, 2)})


@handler("Tile Expand")
def _repeating(site: Site) -> Layout:
    require(site.input().rank, "it repeats a scalar")
    name = "repeats" if site.node.op_type == "Tile" else "shape"
    return Layout(lambda perm, _: {name: _per_axis(site.input(1), perm)})


def _resized_axes(site: Site) -> list[int]:
    before, after = site.input().shape, site.output().shape
    axes = site["axes"] or range(len(before))
    if scales := site["scales"]:
        return [axis for axis, scale in zip(axes, scales, strict=False) if scale != 1]
    return [axis for axis in axes if before[axis] != after[axis]]


@handler("Resize")
def _resize(site: Site) -> Layout:
    names = ["scales"] if len(site.node.inputs) == 2 else ["roi", "scales", "sizes"]
    given = {name: site.input(position) for position, name in enumerate(names, 1)}
    lists = {name: x for name, x in given.items() if x is not None and x.shape != (0,)}

    def settings(perm: Perm, _: Perm) -> dict[str, Any]:
        if site["mode"] != "nearest":
            # Runtimes interpolate the last axes, and linearly the middle two of an image as well.
            resized = set(_moved(_resized_axes(site), perm))
            middle = site["mode"] == "linear" and not site["antialias"] and resized <= {1, 2}
            require(len(perm) == 4 and (resized <= {2, 3} or middle), "runtimes lack that layout")
        if site["axes"]:
            return {"axes": _moved(site["axes"], perm)}
        return {name: _per_axis(x, perm, 1 + (name == "roi")) for name, x in lists.items()}

    return Layout(settings)


@handler("Reshape")
def _reshape(site: Site) -> Layout:
    before, after = site.input().shape, site.output().shape

    def settings(perm: Perm, result: Perm) -> dict[str, Any]:
        target = constant_target(reordered(before, perm), reordered(after, result))
        return {"shape": target, "allowzero": None}

    return Layout(settings, groups=_regrouping(before, after))


def _regrouping(before: Sequence[dims.Dim], after: Sequence[dims.Dim]) -> Groups:
    """The shortest runs of axes that hold the same elements. Axes of size 1 are in none."""
    require(0 not in before, "it is empty")
    ends: dict[dims.MaybeDim, int] = {dims.product(after[:n]): n for n in range(len(after) + 1)}
    groups: Groups = []
    start, result_start = 0, 0
    for end in range(1, len(before) + 1):
        result_end = ends.get(dims.product(before[:end]))
        if before[end - 1] != 1 and result_end is not None:
            axes = [axis for axis in range(start, end) if before[axis] != 1]
            groups.append((axes, [i for i in range(result_start, result_end) if after[i] != 1]))
            start, result_start = end, result_end
    require({*before[start:], *after[result_start:]} <= {1}, "its sizes cannot be matched up")
    return groups


@handler("Shape")
def _shape(site: Site) -> Layout:
    wanted = slice(site["start"], site["end"])
    return Layout(
        lambda *_: {"start": None, "end": None},
        finish=lambda shape, perm: op.Gather(shape, np.array(perm[wanted], np.int64)),
    )


@handler("Size")
def _size(site: Site) -> Layout:
    return Layout(groups=[])
