"""Reductions that can take in the node before or after them."""

from __future__ import annotations

from typing import Any

from passlab.core import dims
from passlab.ops.facts import Array
from passlab.ops.reduction import REDUCTIONS
from passlab.passes.reshapes import reshaping
from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.passes.sources import made_by, only_reader
from passlab.rewrite.comparing import matches_literal
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, require, var

_X = var.x.where(dtype=FUSABLE)


def _reduced(op_type: str, x: Any) -> Term:
    return getattr(op, op_type)(x, axes=var.axes, keepdims=var.keep, **var.settings).named("r")


def _axes(x: Tensor, r: Tensor, graph: Rewriter) -> list[int]:
    how = (node := made_by(r, r.op_type)) and graph.operator(node)
    axes = list(how.reduced_axes(x.rank)) if how else []
    require(axes and only_reader(r.ir), "it reduces nothing, or is needed elsewhere too")
    return axes


@rule(
    reshaping(any_of(*(_reduced(name, var.x) for name in REDUCTIONS)), "y"),
    examples=["(float[2,3] x) => (y) <int64[1] a = {1}> { t = ReduceSum(x, a) y = Squeeze(t, a) }"],
)
def fold_reduction_reshape(x: Tensor, r: Tensor, y: Tensor, graph: Rewriter) -> Any:
    """A reduction keeps or drops its axes by itself, without a Squeeze or Unsqueeze"""
    axes = _axes(x, r, graph)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dropped = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    require(y.shape in (kept, dropped), "other axes are reshaped")
    return getattr(op, r.op_type)(x, axes=axes, keepdims=int(y.shape == kept))


_SUM = _reduced("ReduceSum", _X)


@rule(
    any_of(_SUM / const.count.scalar, _SUM * const.share.scalar),
    examples=[{"x": (2, 4), "axes": [1], "count": 4.0, "share": 0.25}],
)
@rounds_differently
def fuse_mean(x: Tensor, r: Tensor, keep: int, count: Array, share: Array, graph: Rewriter) -> Any:
    """ReduceSum(x) / n = ReduceMean(x)"""
    axes = _axes(x, r, graph)
    size = dims.product(x.shape[axis] for axis in axes)
    require(isinstance(size, int) and size, "the number of elements is not fixed")
    assert isinstance(size, int)
    is_mean = count == size if share is None else matches_literal(share, 1 / size)
    require(is_mean, "the divisor is not the number of elements")
    return op.ReduceMean(x, axes=axes, keepdims=keep)


@rule(
    op.Sqrt(any_of(_reduced("ReduceSum", any_of(_X * _X, _X**2)), _reduced("ReduceSumSquare", _X)))
)
@rounds_differently
def fuse_l2_norm(x: Tensor, r: Tensor, keep: int, graph: Rewriter) -> Any:
    """sqrt(sum(x * x)) = ReduceL2(x)"""
    return op.ReduceL2(x, axes=_axes(x, r, graph), keepdims=keep)
