"""Attention as one launch that reads its operands by their strides: cuDNN's, or our own kernel."""

from __future__ import annotations

import functools
import string
from dataclasses import dataclass
from pathlib import Path

from passlab.kernels import dialect
from passlab.kernels.gemm import LIBRARY_TYPES
from passlab.kernels.launches import KernelLaunch, kernel_name, prelude_for
from passlab.kernels.memory import View
from passlab.kernels.steps import Step, Unsupported
from passlab.ops import dtypes
from passlab.ops.attention import Attention

_MAX_HEAD_SIZE = 256
_SHARED_BYTES = 48 << 10
_WARPS, _TILE = 4, 32
# With fewer blocks than this, a large GPU has idle multiprocessors.
_ENOUGH_BLOCKS = 264


@dataclass(frozen=True)
class AttentionLaunch:
    """Each view is [batch, heads, length, size]. The mask is broadcast to the scores' shape."""

    q: View
    k: View
    v: View
    out: View
    mask: View | None
    scale: float
    causal: bool


def _described(step: Step) -> AttentionLaunch:
    operator = step.sole_operator(Attention)
    q, k, v, mask, *cache = step.operand_views(7)
    result = step.operations[0].node.outputs[0]
    if any(cache) or list(step.outputs) != [result] or operator.softcap or operator.has_window:
        raise Unsupported("it has a cache, a cap, a window or more than one result")
    out = step.outputs[result]
    scale = operator.scaling(q)
    q, out = operator.query_heads(q), operator.query_heads(out)
    k, v = operator.key_heads(k), operator.key_heads(v)
    if {q.dtype, k.dtype, v.dtype} != {out.dtype} or out.dtype not in LIBRARY_TYPES or not k.size:
        raise Unsupported(f"it has no kernel for {q.dtype} queries and {v.dtype} values")
    if max(q.shape[3], v.shape[3]) > _MAX_HEAD_SIZE:
        raise Unsupported(f"its heads are larger than {_MAX_HEAD_SIZE}")
    if mask is not None:
        if operator.pads_mask(mask.shape, k.shape[2]):
            raise Unsupported("its mask is shorter than its keys")
        mask = mask.broadcast((*q.shape[:3], k.shape[2]))
    return AttentionLaunch(q, k, v, out, mask, scale, bool(operator.is_causal))


def _with_telling_strides(view: View) -> View:
    """Axes of size 1 get the stride that a dense tensor would have, since cuDNN checks them all."""
    pairs = list(zip(view.shape, view.strides, strict=True))
    beyond = max(size * stride for size, stride in pairs if size > 1) if view.size > 1 else 1
    strides = [stride if size > 1 else beyond for size, stride in pairs[:3]]
    return view.with_layout(view.shape, [*strides, 1 if view.shape[3] == 1 else view.strides[3]])


def cudnn_attention(step: Step) -> list[AttentionLaunch]:
    launch = _described(step)
    if launch.out.dtype not in dtypes.HALVES:
        raise Unsupported  # No fallback: our own kernel is the first choice in float32.
    q, k, v, out = map(_with_telling_strides, (launch.q, launch.k, launch.v, launch.out))
    for view in (q, k, v, out):
        numbers = view.shape[3], view.offset, *view.strides[:3]
        if view.strides[3] != 1 or min(view.strides) <= 0 or any(n % 8 for n in numbers):
            raise Unsupported
    mask = launch.mask
    if mask is not None:
        sizes = [n if step else 1 for n, step in zip(mask.shape, mask.strides, strict=True)]
        mask = _with_telling_strides(mask.with_layout(sizes, mask.strides))
        if mask.dtype != out.dtype or sizes[3] != k.shape[2] or not mask.is_dense() or mask.offset:
            raise Unsupported
    return [AttentionLaunch(q, k, v, out, mask, launch.scale, launch.causal)]


@functools.cache
def _template() -> string.Template:
    return string.Template(Path(__file__).with_suffix(".cu").read_text(encoding="utf-8"))


def _parameter(name: str, view: View) -> str:
    qualifier = "" if name == "out" else "const "
    return f"\n    {qualifier}{dialect.stored_type(view.dtype)}* __restrict__ {name}"


def _element(pointer: str, view: View, *at: str) -> str:
    terms = (
        f"{name} * {step}"
        for name, n, step in zip(at, view.shape, view.strides, strict=True)
        if n > 1 and step
    )
    return f"{pointer}[{' + '.join(terms) or 0}]"


def _loaded(pointer: str, view: View, *at: str) -> str:
    return f"{dialect.TO_FLOAT.get(view.dtype, '(float)')}({_element(pointer, view, *at)})"


def _rows_per_warp(launch: AttentionLaunch) -> int:
    """More rows reuse each key more often, but leave fewer blocks and take more shared memory."""
    (batch, heads, queries, size), width = launch.q.shape, launch.v.shape[3]
    for rows in (8, 4):
        shared = 4 * (_WARPS * rows * (size + _TILE) + _TILE * (max(size, width) | 1))
        blocks = batch * heads * queries // (_WARPS * rows)
        if (
            shared <= _SHARED_BYTES
            and rows * width <= 1024
            and blocks >= _ENOUGH_BLOCKS // (8 // rows) ** 2
        ):
            return rows
    return 2


def own_attention(step: Step) -> list[KernelLaunch]:
    launch = _described(step)
    q, k, v, out, mask = launch.q, launch.k, launch.v, launch.out, launch.mask
    views = {"out": out, "q": q, "k": k, "v": v} | ({"mask": mask} if mask else {})
    score = "scores[r]"
    if mask is not None and mask.dtype == dtypes.BOOL:
        score = f"({_element('mask', mask, 'batch', 'head', 'query', 'key')} ? {score} : HIDDEN)"
    elif mask is not None:
        score += f" + {_loaded('mask', mask, 'batch', 'head', 'query', 'key')}"
    (batch, heads, queries, size), rows = q.shape, _rows_per_warp(launch)
    is_wide = max(view.buffer.nbytes for view in views.values()) >= 2**31
    body = _template().substitute(
        name="NAME",
        parameters=",".join(_parameter(name, view) for name, view in views.items()),
        index_type="long long" if is_wide else "int",
        rows=rows,
        heads=heads,
        sharing=heads // k.shape[1],
        queries=queries,
        keys=k.shape[2],
        size=size,
        width=v.shape[3],
        causal=dialect.literal(launch.causal, dtypes.BOOL),
        scale=dialect.literal(launch.scale, dtypes.FLOAT32),
        load_query=_loaded("q", q, "batch", "head", "query", "d"),
        load_key=_loaded("k", k, "batch", "group", "key", "d"),
        load_value=_loaded("v", v, "batch", "group", "key", "d"),
        masked_score=score,
        result=_element("out", out, "batch", "head", "query", "d"),
        narrowed=f"{dialect.FROM_FLOAT.get(out.dtype, '')}(sums[r][c] * factor)",
    )
    name = kernel_name("attention", body)
    source = prelude_for(body) + body.replace("NAME", name)
    grid = batch * heads * -(-queries // (_WARPS * rows))
    return [KernelLaunch(name, source, grid, _WARPS * 32, tuple(views.values()))]
