"""Recognizing attention, and then moving what surrounds it into the operator.

`compile` takes any mask that broadcasts. For a file, a mask is given the form that ONNX Runtime
insists on.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from passlab.core import dims
from passlab.graph.structure import use_count
from passlab.ops import dtypes
from passlab.passes import masks
from passlab.passes.rounding import FUSABLE, rounds_differently
from passlab.passes.sizes import shape_of, size_of
from passlab.passes.sources import first_with_size
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, Term, any_of, const, op, optional, require, var

_HEADS_FIRST = [0, 2, 1, 3]
# No score comes near this, so a key that is given it has no weight beside any other key.
_NEGLIGIBLE = -1e8


_QKV = "(float[2,2,3,4] q, float[2,2,3,4] k, float[2,2,3,4] v) => (y) "


def _scaled(x: Term, name: str) -> Term:
    factor, divisor = (getattr(const, f"{name}_{role}").scalar for role in ("times", "over"))
    return any_of(x * factor, x / divisor, x)


def _factor(captures: dict[str, Any], names: str) -> float:
    """The product of all that `_scaled` has captured under these one-letter names."""
    times, over = (
        math.prod(float(x) for name in names if (x := captures[f"{name}_{role}"]) is not None)
        for role in ("times", "over")
    )
    require(over != 0 and 1e-30 < times / over < 1e30, "the scale is not a positive number")
    return times / over


def _weights() -> Term:
    q, keys = (each.where(dtype=FUSABLE, rank=(3, 4)) for each in (var.q, var.keys))
    scores = _scaled((_scaled(q, "q") @ _scaled(keys, "k")).named("product"), "s")
    fill = const.fill.scalar
    filled = any_of(op.Where(var.keep, scores, fill), op.Where(var.drop, fill, scores), scores)
    masked = any_of(filled + var.mask, filled + var.mask + var.bias, filled)
    widened = any_of(op.Cast(masked, to=dtypes.FLOAT32), masked)
    softmax = op.Softmax(widened, axis=var.axis).named("weights")
    narrowed = any_of(op.Cast(softmax, to=var.to), softmax)
    # PyTorch's guard for rows without any key, which Attention has built in.
    return any_of(op.Where(op.IsNaN(narrowed), 0, narrowed), narrowed)


def _marks(mask: Tensor | None, side: str, lengths: Any, graph: Rewriter) -> bool:
    return bool(mask and mask.shape[-2:] == lengths and masks.marked_side(mask, graph) == side)


def _overwriting(found: Any) -> Term:
    """The addend that has the effect of overwriting scores with a very low number."""
    fill = found.fill
    if found.mask is None:
        require(float(fill) <= _NEGLIGIBLE, "masked scores still count")
        fill = fill if np.isinf(fill) else np.array(10 * masks.ABSORBING, fill.dtype)
    require(float(fill) <= masks.ABSORBING, "masked scores still count")
    zero = np.zeros((), fill.dtype)
    if found.keep is None:
        return op.Where(found.drop, fill, zero)
    return op.Where(found.keep, zero, fill)


def _masking(found: Any, graph: Rewriter) -> dict[str, Any]:
    """Attention's arguments for all that is done to the scores."""
    given = [each for each in (found.mask, found.bias, found.keep, found.drop) if each]
    if not given:
        return {}
    addends = [each for each in (found.mask, found.bias) if each]
    if found.fill is not None:
        addends.insert(0, _overwriting(found))
    lengths = found.product.shape[-2:]
    side = masks.PAST if found.keep else masks.FUTURE
    if len(given) == 1 and _marks(given[0], side, lengths, graph):
        return {"is_causal": 1}
    total, shape = sum(addends[1:], addends[0]), dims.broadcast_shapes(*(x.shape for x in given))
    if not graph.any_opset:
        if found.mask:
            total = masks.above_lowest(total, found.q.dtype, graph)
        if shape[-2:] != lengths:
            total = op.Expand(
                total,
                shape_of(*(size_of(*first_with_size(x, -2, graph)) for x in (found.q, found.v))),
            )
    return {
        "attn_mask": op.Unsqueeze(total, axes=[1]) if found.q.rank == len(shape) == 3 else total
    }


@rule(
    _weights() @ var.v,
    examples=[
        _QKV
        + """{ t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) w = Softmax<axis=-1>(s)
        y = MatMul(w, v) }"""
    ],
    needs_opset=23,
)
@rounds_differently
def fuse_attention(graph: Rewriter, **captures: Any) -> Any:
    """Softmax(scale * q @ k' + mask) @ v = Attention(q, k, v, mask)"""
    found = SimpleNamespace(**captures)
    q, keys, v, rank = found.q, found.keys, found.v, found.q.rank
    require(keys.rank == v.rank == found.weights.rank == rank, "the ranks differ")
    require(found.axis % rank == rank - 1, "the Softmax is not over the keys")
    require(v.dtype == q.dtype, "the values have another type")
    rows = {found.weights.shape[:-1], found.product.shape[:-1], q.shape[:-1]}
    require(len(rows) == 1, "the queries are broadcast")
    paired = (*keys.shape[:-2], keys.shape[-1]) == v.shape[:-1] and v.shape[0] == q.shape[0]
    require(paired, "the keys and values are broadcast")
    require(rank == 3 or v.shape[1] in (1, q.shape[1]), "the heads are broadcast")
    scale = _factor(captures, "qks")
    k = op.Transpose(keys, perm=[*range(rank - 2), rank - 1, rank - 2])
    heads = {"q_num_heads": 1, "kv_num_heads": 1} if rank == 3 else {}
    return op.Attention(q, k, v, scale=scale, **heads, **_masking(found, graph))


_MASK = optional(var.mask)


@rule(
    op.Attention(_scaled(var.q, "q"), _scaled(var.k, "k"), var.v, _MASK, **var.settings),
    examples=[_QKV + "<float c = {0.7}> { t = Mul(q, c) y = Attention(t, k, v) }"],
)
@rounds_differently
def fold_attention_scale(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: dict[str, Any], **factors: Any
) -> Any:
    """Attention(a * q, b * k, v, scale=s) = Attention(q, k, v, scale=a * b * s)"""
    factor = _factor(factors, "qk")
    require(factor != 1, "there is no factor to fold")
    require(settings.get("scale") or isinstance(q.shape[-1], int), "the head size is not fixed")
    heads = settings.get("q_num_heads", 1) if q.rank == 3 else 1
    scale = settings.get("scale") or math.sqrt(heads / q.shape[-1])
    return op.Attention(q, k, v, mask, **{**settings, "scale": scale * factor})


def _repeated(name: str) -> Term:
    once, times = getattr(var, name).where(rank=5), getattr(var, f"{name}_times")
    copies = any_of(op.Expand(once, times), op.Tile(once, times)).named(f"{name}_copies")
    shape, how = getattr(var, f"{name}_shape"), getattr(var, f"{name}_how")
    return op.Reshape(copies, shape, **how).named(f"{name}_full")


_SWAPPED = [0, 1, 3, 2]
_KEYS = any_of(_repeated("k"), op.Transpose(_repeated("k"), perm=_SWAPPED).named("turned"))


@rule(
    op.Attention(var.q.where(rank=4), _KEYS, _repeated("v"), _MASK, **var.settings),
    examples=[
        """(float[1,4,3,2] q, float[1,2,1,3,2] x) => (y)
        <int64[3] times = {2, 1, 1}, int64[4] shape = {1, 4, 3, 2}>
        { e = Expand(x, times) r = Reshape(e, shape) y = Attention(q, r, r) }"""
    ],
)
def share_attention_heads(
    q: Tensor,
    k: Tensor,
    k_copies: Tensor,
    k_full: Tensor,
    turned: Tensor | None,
    v: Tensor,
    v_copies: Tensor,
    v_full: Tensor,
    mask: Tensor | None,
    settings: dict[str, Any],
) -> Any:
    """Grouped-query attention reads each head of keys and values in place, not copies of it"""
    require(k.shape[1] == v.shape[1], "keys and values have different numbers of heads")
    for once, copies, full in ((k, k_copies, k_full), (v, v_copies, v_full)):
        batch, heads, times, *rest = copies.shape
        require(once.shape == (batch, heads, 1, *rest), "it is not the heads that are repeated")
        require(full.shape == (batch, heads * times, *rest), "the copies do not become heads")
    settings = {name: value for name, value in settings.items() if "num_heads" not in name}
    keys, values = (op.Squeeze(x, axes=[2]) for x in (k, v))
    keys = op.Transpose(keys, perm=_SWAPPED) if turned else keys
    return op.Attention(q, keys, values, mask, **settings)


@rule(
    op.Attention(var.q, var.k, var.v, var.mask, **var.settings),
    examples=[_QKV + "<bool[3,3] m = {1,0,0, 1,1,0, 1,1,1}> { y = Attention(q, k, v, m) }"],
)
def mark_causal_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, settings: dict[str, Any], graph: Rewriter
) -> Any:
    """Attention(q, k, v, triangle) = Attention(q, k, v, is_causal=1)"""
    side = masks.PAST if mask.dtype == dtypes.BOOL else masks.FUTURE
    is_causal = _marks(mask, side, (q.shape[-2], k.shape[-2]), graph)
    require(is_causal, "the mask is not known to be causal")
    return op.Attention(q, k, v, **{**settings, "is_causal": 1})


def _split_into_heads(name: str) -> Term:
    heads = op.Transpose(getattr(var, name), perm=_HEADS_FIRST)
    tables = (getattr(var, f"{name}_{table}") for table in ("cos", "sin"))
    return any_of(heads, op.RotaryEmbedding(heads, *tables, **getattr(var, f"{name}_how")))


def _joined(x: Tensor, cos: Tensor | None = None, sin: Any = None, how: Any = None) -> Term:
    """The heads of each position side by side, rotated if there are tables."""
    require(dims.is_static(x.shape[2:]), "the heads are not of fixed number and size")
    flat = op.Reshape(x, [0, 0, x.shape[2] * x.shape[3]])
    if cos is None:
        return flat
    return op.RotaryEmbedding(flat, cos, sin, **{**how, "num_heads": x.shape[2]})


@rule(
    op.Transpose(
        op.Attention(
            _split_into_heads("q"),
            _split_into_heads("k"),
            op.Transpose(var.v, perm=_HEADS_FIRST),
            _MASK,
            **var.settings,
        ).named("y"),
        perm=_HEADS_FIRST,
    ),
    examples=[
        _QKV
        + """{ t = Transpose<perm=[0,2,1,3]>(q) a = Attention(t, t, t)
        y = Transpose<perm=[0,2,1,3]>(a) }"""
    ],
)
def absorb_attention_transposes(
    q: Tensor,
    q_cos: Tensor | None,
    q_sin: Tensor | None,
    q_how: Any,
    k: Tensor,
    k_cos: Tensor | None,
    k_sin: Tensor | None,
    k_how: Any,
    v: Tensor,
    mask: Tensor | None,
    y: Tensor,
    settings: dict[str, Any],
) -> Any:
    """Attention of rank 3 splits its operands into heads, and joins them again, by itself"""
    node = y.ir.producer()
    require(node and not any(map(use_count, node.outputs[1:])), "its other results are needed")
    operands = _joined(q, q_cos, q_sin, q_how), _joined(k, k_cos, k_sin, k_how), _joined(v)
    heads = {"q_num_heads": q.shape[2], "kv_num_heads": k.shape[2]}
    joined = op.Attention(*operands, mask, **{**settings, **heads})
    return op.Reshape(joined, [0, 0, q.shape[2], v.shape[3]])
