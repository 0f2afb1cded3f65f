"""Folding scales and shifts into the weights before them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.ops.base import along
from passlab.ops.facts import Array
from passlab.passes.rounding import rounds_differently
from passlab.rewrite.rules import rule
from passlab.rewrite.terms import Tensor, const, op, optional, require, var


@rule(
    op.BatchNormalization(
        op.Conv(var.x, const.w, optional(const.b), **var.settings),
        const.scale,
        const.shift,
        const.mean,
        const.variance,
        epsilon=var.epsilon,
        momentum=var.momentum,
    )
)
@rounds_differently
def fold_batchnorm(
    x: Tensor,
    w: Array,
    b: Array,
    settings: dict[str, Any],
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    epsilon: float,
    node: ir.Node,
) -> Any:
    """BatchNormalization(Conv(x, w, b)) = Conv(x, w', b')"""
    require(len(node.outputs) == 1, "it is in training mode")
    with np.errstate(all="ignore"):
        factor = scale.astype(np.float64) / np.sqrt(variance.astype(np.float64) + epsilon)
        bias = ((0 if b is None else b.astype(np.float64)) - mean) * factor + shift
        weights = w * factor.astype(w.dtype).reshape(along(0, w.ndim))
    require(np.isfinite(weights.sum(dtype=np.float32)), "the folded weights overflow")
    return op.Conv(x, weights, bias, **settings)
