"""Attention, and the rotation that gives its queries and keys their positions."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from passlab.core import dims
from passlab.ops import dtypes
from passlab.ops.base import Kind, Operator, along
from passlab.ops.facts import Array, Fact
from passlab.ops.reduction import largest, total

_SWAP_HEADS_AND_LENGTH = (0, 2, 1, 3)


def _shape_by_head(shape: Any, heads: int | None) -> Any:
    if len(shape) == 4:
        return shape
    if len(shape) != 3 or not heads or (isinstance(shape[2], int) and shape[2] % heads):
        raise ValueError(f"{dims.text(shape)} cannot be split into {heads or 'unnumbered'} heads")
    return shape[0], heads, shape[1], dims.floor_divide(shape[2], heads)


def _by_head(x: Any, heads: int | None) -> Any:
    """An array or a view as [batch, heads, length, size]. It is never copied."""
    if len(x.shape) == 4:
        return x
    batch, count, length, size = _shape_by_head(x.shape, heads)
    return x.reshape((batch, length, count, size)).transpose(_SWAP_HEADS_AND_LENGTH)


def _heads_joined(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.transpose(_SWAP_HEADS_AND_LENGTH).reshape((batch, length, heads * size))


def _grouped_product(xp: Any, a: Array, b: Array) -> Array:
    """a @ b for each head, where neighbouring heads of `a` may share one of `b`."""
    (batch, heads, rows, inner), groups = a.shape, b.shape[1]
    y = xp.matmul(a.reshape((batch, groups, heads // groups * rows, inner)), b)
    return y.reshape((batch, heads, rows, b.shape[3]))


class Attention(Operator):
    """The operands are Q, K, V, mask, past keys, past values and the lengths without padding."""

    since = 23
    traced = True
    is_causal: int
    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    scale: float | None = None
    softcap: float
    softmax_precision: int | None = None
    qk_matmul_output_mode: int
    left_window_size: int = -1
    right_window_size: int = -1

    def query_heads(self, x: Any) -> Any:
        """Q or the result, an array or a view, as [batch, heads, length, size]."""
        return _by_head(x, self.q_num_heads)

    def key_heads(self, x: Any) -> Any:
        """K or V likewise. Query head h reads head h // (query heads // key heads) of these."""
        return _by_head(x, self.kv_num_heads)

    def scaling(self, q: Any) -> float:
        """What the product of queries and keys is multiplied by."""
        size = _shape_by_head(q.shape, self.q_num_heads)[3]
        return 1 / math.sqrt(max(size, 1)) if self.scale is None else float(self.scale)

    @property
    def has_window(self) -> bool:
        return self.left_window_size >= 0 or self.right_window_size >= 0

    def pads_mask(self, mask_shape: Any, keys: int) -> bool:
        """Whether a mask is too short, and hides the last keys. Opset 23 broadcasts a size of 1."""
        return (
            bool(mask_shape) and mask_shape[-1] < keys and (mask_shape[-1], self.version) != (1, 23)
        )

    def infer(self, q: Fact, k: Fact, v: Fact, *optional: Any) -> list[Fact]:
        batch, heads, length, size = _shape_by_head(q.shape, self.q_num_heads)
        _, groups, keys, key_size = _shape_by_head(k.shape, self.kv_num_heads)
        value_shape = _shape_by_head(v.shape, self.kv_num_heads)
        pairs = [(size, key_size), (groups, value_shape[1]), (keys, value_shape[2])]
        uneven = dims.is_static((heads, groups)) and heads % groups
        if uneven or any(dims.equal(a, b) is False for a, b in pairs):
            raise ValueError(f"queries {q}, keys {k} and values {v} do not fit together")
        mask, past_key, past_value = (*optional, None, None, None)[:3]
        if (past_key is None) != (past_value is None):
            raise ValueError("past keys and past values must be given together")
        if past_key is not None:
            keys += past_key.shape[2]
        scores, width = (batch, heads, length, keys), value_shape[3]
        if mask is not None and mask.rank:
            spread = dims.broadcast_shapes(mask.shape[:-1], scores[:-1])
            grows = any(map(dims.less, scores, (*spread, mask.shape[-1])))
            if len(spread) > 3 or (grows and dims.is_static(scores) and math.prod(scores)):
                raise ValueError(f"a mask of {mask} does not fit scores of {dims.text(scores)}")
        shape = (batch, heads, length, width) if q.rank == 4 else (batch, length, heads * width)
        return [
            Fact(q.dtype, shape),
            Fact(k.dtype, (batch, groups, keys, key_size)),
            Fact(v.dtype, (batch, groups, keys, width)),
            Fact(q.dtype, scores),
        ]

    def _masked(self, xp: Any, scores: Array, mask: Array, earlier: int, lengths: Array) -> Array:
        """The scores, with -inf for each key that a query may not see."""
        queries, keys = scores.shape[2:]
        seen = []
        if mask is not None:
            is_choice = mask.dtype == dtypes.BOOL
            if self.pads_mask(mask.shape, keys):
                widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
                mask = xp.padded(mask, widths, False if is_choice else -np.inf)
            if is_choice:
                seen.append(mask)
            else:
                scores = scores + mask.astype(scores.dtype, copy=False)
        key, own = xp.arange(keys), xp.arange(queries).reshape((queries, 1))
        if lengths is not None:
            lengths = lengths.reshape(along(0, 4))
            seen.append(key < lengths)
        own = own + (earlier if lengths is None else lengths - queries)
        if self.is_causal:
            seen.append(key <= own)
        if self.left_window_size >= 0:
            seen.append(own - key <= self.left_window_size)
        if self.right_window_size >= 0:
            seen.append(key - own <= self.right_window_size)
        return xp.where(functools.reduce(operator.and_, seen), scores, -np.inf) if seen else scores

    def array(
        self,
        xp: Any,
        q: Array,
        k: Array,
        v: Array,
        mask: Array = None,
        past_key: Array = None,
        past_value: Array = None,
        lengths: Array = None,
    ) -> list[Array]:
        k, v, earlier = self.key_heads(k), self.key_heads(v), 0
        if past_key is not None:
            earlier = past_key.shape[2]
            k, v = xp.concatenate([past_key, k], 2), xp.concatenate([past_value, v], 2)
        scaled = self.query_heads(q) * self.scaling(q)
        raw = xp.stored(_grouped_product(xp, scaled, k.transpose((0, 1, 3, 2))))
        capped = xp.tanh(raw / self.softcap) * self.softcap if self.softcap > 0 else raw
        scores = masked = self._masked(xp, capped, mask, earlier, lengths)
        if self.softmax_precision and dtypes.from_onnx(self.softmax_precision) == dtypes.FLOAT64:
            scores = scores.astype(dtypes.FLOAT64)
        # A query that sees no key at all gets zeros.
        peak = largest(xp, scores, (3,))
        weights = xp.exp(scores - xp.where(peak == -np.inf, 0, peak))
        weights = weights * (1 / xp.maximum(total(xp, weights, (3,)), 1))
        weights = xp.stored(weights.astype(q.dtype, copy=False))
        y = _grouped_product(xp, weights, v)
        exposed = (raw, capped, masked, weights)[self.qk_matmul_output_mode]
        return [y if q.ndim == 4 else _heads_joined(y), k, v, exposed]

    def flops(self, operands: Any, results: Any) -> Any:
        keys = _shape_by_head(operands[1], self.kv_num_heads)[2]
        if len(operands) > 4 and operands[4]:
            keys += operands[4][2]
        return 2 * keys * (math.prod(operands[0]) + math.prod(results[0]))


class RotaryEmbedding(Operator):
    since = 23
    kind = Kind.MOVE
    interleaved: int
    num_heads: int | None = None
    rotary_embedding_dim: int

    def infer(self, x: Fact, cosines: Fact, sines: Fact, positions: Any = None) -> Fact:
        size = _shape_by_head(x.shape, self.num_heads)[3]
        turned = self.rotary_embedding_dim or size
        fitting = [dims.equal(table.shape[-1] * 2, turned) for table in (cosines, sines)]
        if False in fitting or dims.less(size, turned):
            raise ValueError(f"tables of {cosines} cannot turn {turned} of {size} elements")
        return Fact(x.dtype, x.shape)

    def array(
        self, xp: Any, x: Array, cosines: Array, sines: Array, positions: Array = None
    ) -> Array:
        wide = dtypes.widened(x.dtype)

        def angles(table: Array) -> Array:
            rows = table if positions is None else xp.take(table, positions, 0)
            return rows.reshape((*rows.shape[:-2], 1, *rows.shape[-2:])).astype(wide, copy=False)

        heads = _by_head(x.astype(wide, copy=False), self.num_heads)
        cos, sin, half = angles(cosines), angles(sines), cosines.shape[-1]
        turned, kept = heads[..., : 2 * half], heads[..., 2 * half :]
        if self.interleaved:
            real, imaginary = turned[..., 0::2], turned[..., 1::2]
        else:
            real, imaginary = turned[..., :half], turned[..., half:]
        parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
        if self.interleaved:
            pairs = xp.concatenate([part.reshape((*part.shape, 1)) for part in parts], 4)
            parts = [pairs.reshape(turned.shape)]
        y = xp.concatenate([*parts, kept], 3)
        return y if x.ndim == 4 else _heads_joined(y)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((3, *results[0]))
