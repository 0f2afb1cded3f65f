"""Convolutions as cuDNN graphs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from passlab.kernels.gemm import LIBRARY_TYPES
from passlab.kernels.generation import KernelLaunch, generate
from passlab.kernels.memory import View, channels_last, dense_strides, plain_order
from passlab.kernels.steps import Step, Unsupported
from passlab.kernels.tracing import Traced, Tracer
from passlab.ops import dtypes
from passlab.ops.base import along
from passlab.ops.convolution import Conv, Sweep
from passlab.ops.products import finish


@dataclass(frozen=True)
class ConvLaunch:
    """out = activation(conv(x, w) + residual + bias), with every tensor in one layout."""

    x: View
    w: View
    out: View
    sweeps: tuple[Sweep, ...]
    bias: View | None = None
    residual: View | None = None
    activation: str = ""


def _as_image(view: View, is_channels_last: bool) -> View:
    """cuDNN wants two or three spatial axes, and telling strides even on axes of size 1."""
    order = channels_last if is_channels_last else plain_order
    if not (view.is_dense(order(len(view.shape))) and view.is_aligned):
        raise Unsupported("the operands are not all aligned and in one layout")
    shape = view.shape if len(view.shape) > 3 else (*view.shape[:2], 1, view.shape[2])
    return view.with_layout(shape, dense_strides(shape, order(len(shape))))


def cudnn_graphs(step: Step) -> list[ConvLaunch]:
    operator = step.sole_operator(Conv)
    (out,) = step.outputs.values()
    x, w, bias, residual = step.operand_views(4)
    if out.dtype not in LIBRARY_TYPES or len(x.shape) > 5 or not x.size:
        raise Unsupported(f"it has no kernels for {step.facts[next(iter(step.inputs))]}")
    sweeps = operator.sweeps(x.shape, w.shape[2:])
    if len(sweeps) == 1:
        sweeps.insert(0, Sweep(1, 1, 1, 0, 0, 1))
    last = all(view.is_dense(channels_last(len(x.shape))) for view in (x, w, out))
    bias = bias and bias.reshape(along(1, len(x.shape)))
    x, w, out, bias, residual = (v and _as_image(v, last) for v in (x, w, out, bias, residual))
    return [ConvLaunch(x, w, out, tuple(sweeps), bias, residual, operator.activation)]


def cudnn_then_epilogue(step: Step) -> list[ConvLaunch | KernelLaunch]:
    """For when cuDNN has an engine for the convolution, but none with the epilogue."""
    (whole,) = cudnn_graphs(step)
    bare = dataclasses.replace(whole, bias=None, residual=None, activation="")
    if bare == whole:
        raise Unsupported
    operands = whole.out, whole.bias, whole.residual

    def epilogue(xp: Tracer) -> Traced:
        y, bias, residual = (
            v if v is None else xp.load(v).astype(dtypes.FLOAT32) for v in operands
        )
        return xp.narrow(finish(xp, y, bias, residual, whole.activation), whole.out.dtype)

    return [bare, generate("epilogue", epilogue, whole.out, [v for v in operands if v])]
