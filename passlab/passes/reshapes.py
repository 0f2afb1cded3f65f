"""Merging chains of Reshape, Flatten, Squeeze and Unsqueeze, and the work that they enclose."""

from __future__ import annotations

import contextlib
from typing import Any

import onnx_ir as ir

from passlab.core import dims
from passlab.passes.rounding import rounds_differently
from passlab.passes.shape_arithmetic import constant_target
from passlab.passes.sources import RESHAPES, made_by, only_reader, operand, own_constant
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Declined, Tensor, Term, any_of, op, optional, require, var


def reshaping(x: Any, name: str) -> Term:
    """A pattern for any operator that only gives `x` another shape. The result is `name`."""
    shape, how = getattr(var, f"{name}_shape"), getattr(var, f"{name}_how")
    return any_of(
        op.Reshape(x, shape, **how),
        op.Flatten(x, **how),
        op.Squeeze(x, optional(shape), **how),
        op.Unsqueeze(x, optional(shape), **how),
    ).named(name)


def _added_axes(short: dims.Shape, long: dims.Shape) -> list[int] | None:
    """The axes of size 1 that `long` has beyond `short`, if that is all the difference."""
    added: list[int] = []
    for axis, size in enumerate(long):
        kept = axis - len(added)
        if short[kept : kept + 1] != (size,):
            added.append(axis)
    fits = len(added) == len(long) - len(short) and all(long[axis] == 1 for axis in added)
    return added if fits else None


def with_shape(x: Term, before: dims.Shape | None, after: dims.Shape) -> Term:
    """`x` in another shape, by at most one node with constant arguments. Declines otherwise."""
    if before == after:
        return x
    if before is not None:
        if axes := _added_axes(before, after):
            return op.Unsqueeze(x, axes=axes)
        if axes := _added_axes(after, before):
            return op.Squeeze(x, axes=axes)
    return op.Reshape(x, constant_target(before or (), after))


def reshaped(x: Tensor, shape: dims.Shape, graph: Rewriter) -> Term:
    """`x` in another shape. Where that needs more than one node, its own source may do better."""
    if node := made_by(x, *RESHAPES):
        source = operand(node, 0, graph)
        with contextlib.suppress(Declined):
            return with_shape(source, source.fact.shape, shape)
    return with_shape(x, x.fact.shape, shape)


def _target_of(node: ir.Node, graph: Rewriter) -> Any:
    how = graph.operator(node) if node.op_type == "Reshape" else None
    require(how, "no constant gives the shape")
    return how


def _retargeted(x: Tensor, target: Any, how: Any) -> Term:
    """A Reshape of `x` to the sizes that another Reshape computes for its own input."""
    stands_alone = how.allowzero or all(size != 0 and dims.is_named(size) for size in how.shape)
    require(stands_alone, "the target may copy a size of the tensor in between")
    return op.Reshape(x, target, allowzero=how.allowzero)


@rule(reshaping(reshaping(var.x, "inner"), "y"))
def merge_reshapes(x: Tensor, y: Tensor, node: ir.Node, graph: Rewriter) -> Any:
    """Of two reshapings in a row, only the second counts"""
    with contextlib.suppress(Declined):
        return with_shape(x, x.fact.shape, y.shape)
    how = _target_of(node, graph)
    with contextlib.suppress(Declined):
        return op.Reshape(x, constant_target(x.fact.shape or (), y.shape, how.shape))
    return _retargeted(x, node.inputs[1], how)


@rule(reshaping(op.Transpose(reshaping(var.x, "flat"), perm=var.perm), "y"))
def unflatten_transpose(
    x: Tensor, flat: Tensor, perm: tuple[int, ...], y: Tensor, node: ir.Node, graph: Rewriter
) -> Any:
    """A Transpose of the last axes needs no Reshapes to merge and restore the axes before them"""
    fixed = next((axis for axis, source in enumerate(perm) if axis != source), len(perm))
    moved = flat.shape[fixed:]
    outer = y.shape[: y.rank - len(moved)]
    arrived = tuple(flat.shape[axis] for axis in perm[fixed:])
    require(moved and y.shape == (*outer, *arrived), "the moved axes are reshaped")
    wide = [*range(len(outer)), *(axis - fixed + len(outer) for axis in perm[fixed:])]
    with contextlib.suppress(Declined):
        return op.Transpose(with_shape(x, x.shape, (*outer, *moved)), perm=wide)
    how = _target_of(node, graph)
    target = op.Gather(node.inputs[1], [wide.index(axis) for axis in range(y.rank)])
    return op.Transpose(_retargeted(x, target, how), perm=wide)


def _stacked(name: str) -> Term:
    flat = reshaping(getattr(var, name), f"{name}_flat")
    finished = any_of(op.Transpose(flat, perm=[0, 2, 1]), op.Softmax(flat, axis=2), flat)
    return finished.named(f"{name}_stack")


def _unstacked(x: Tensor, flat: Tensor, stack: Tensor, outer: dims.Shape) -> Term:
    require(flat.rank == 3 and flat.shape[0] == dims.product(outer), "the matrices are broadcast")
    wide, last = with_shape(x, x.shape, (*outer, *flat.shape[1:])), len(outer) + 1
    if stack == flat:
        return wide
    require(only_reader(stack.ir), "an operand is needed elsewhere too")
    if stack.op_type == "Softmax":
        return op.Softmax(wide, axis=last)
    return op.Transpose(wide, perm=[*range(last - 1), last, last - 1])


@rule(
    reshaping((_stacked("a") @ _stacked("b")).named("product"), "y"),
    examples=[
        """(float[2,3,4,4] x) => (y) <int64[3] flat = {6, 4, 4}, int64[4] wide = {2, 3, 4, 4}> {
        r = Reshape(x, flat) t = Transpose<perm=[0,2,1]>(r) p = MatMul(r, t)
        y = Reshape(p, wide) }"""
    ],
)
def unflatten_batch(product: Tensor, y: Tensor, **found: Tensor) -> Any:
    """MatMul takes any number of batch axes, so heads need not be folded into the batch"""
    require(y.rank > 3 and y.shape[-2:] == product.shape[1:], "the matrices are reshaped")
    require(only_reader(product.ir), "the product is needed elsewhere too")
    a, b = (
        _unstacked(found[name], found[f"{name}_flat"], found[f"{name}_stack"], y.shape[:-2])
        for name in "ab"
    )
    return a @ b


_ROWS = reshaping(var.x, "rows")
_W = var.w.where(rank=2)


@rule(reshaping(any_of(op.Gemm(_ROWS, _W, optional(var.b), transB=var.t), _ROWS @ _W), "y"))
@rounds_differently
def unflatten_product(
    x: Tensor, rows: Tensor, w: Tensor, b: Tensor | None, t: int, y: Tensor, graph: Rewriter
) -> Any:
    """Reshape(Gemm(Reshape(x), w, b)) = MatMul(x, w) + b"""
    require(rows.rank == 2 and (b is None or b.rank < 2), "it is not a product of rows")
    require(not t or own_constant(w.ir, graph) is not None, "the weights would need a Transpose")
    depth, columns = rows.shape[1], w.shape[0 if t else 1]
    # The rows keep the arrangement that one side gives them, and are reshaped for the other.
    outer = x.shape[:-1] if x.shape[-1:] == (depth,) else y.shape[:-1]
    before, after = (*outer, depth), (*outer, columns)
    require(len(outer) > 1 and (x.shape == before or y.shape == after), "both sides cut rows")
    product = with_shape(x, x.shape, before) @ (w.constant.T if t else w)
    return with_shape(product if b is None else product + b, after, y.shape)
