"""Twenty rules that look plausible and are wrong, each with a model on which it fires."""

import math
from typing import NamedTuple

import numpy as np

import passlab
from passlab import any_of, const, op, optional, require, rule, var

X, Y = var.x, var.y
MEAN = op.ReduceMean(X, **var.settings)
NORM = op.BatchNormalization(
    op.Conv(X, const.w, **var.settings),
    const.scale,
    const.shift,
    const.mean,
    const.variance,
    **var.others,
)
MASKED = op.Softmax(
    any_of((var.q @ var.k) / const.c, (var.q @ var.k) * const.c).named("scores") + var.mask,
    axis=var.axis,
)


class Fault(NamedTuple):
    kind: str
    rule: passlab.Rule
    model: str
    small_model: str | None  # A bundled model on which it fires too.


FAULTS = []


def fault(kind, pattern, model, small_model=None):
    return lambda function: FAULTS.append(Fault(kind, rule(pattern)(function), model, small_model))


def planted(wrong):
    """The default pipeline, with one more rule after its cleanup."""
    passes = passlab.pipelines.default().passes
    at = [item.name for item in passes].index("cleanup") + 1
    return passlab.Manager("default", [*passes[:at], wrong, *passes[at:]])


@fault("axis", op.Softmax(X, **var.settings), "vit_dyn", "tiny_decoder")
def softmax_over_queries(x):
    return op.Softmax(x, axis=-2)


@fault("axis", X - MEAN, "minilm")
def center_over_tokens(x):
    return x - op.ReduceMean(x, axes=[1])


@fault("axis", NORM, "resnet50_ts", "tiny_cnn")
def fold_norm_into_input_channels(x, w, scale, shift, mean, variance, settings):
    require(w.shape[0] == w.shape[1])
    factor = scale / np.sqrt(variance + 1e-5)
    return op.Conv(x, w * factor[:, None, None], shift - mean * factor, **settings)


@fault("axis", op.MaxPool(X, pads=var.pads, **var.settings), "resnet50_dyn")
def pad_at_the_end(x, pads, settings):
    return op.MaxPool(x, pads=[0, 0, pads[0] + pads[2], pads[1] + pads[3]], **settings)


@fault("constant", op.Erf(X / math.sqrt(2)), "minilm", "tiny_encoder")
def round_the_root(x):
    return op.Erf(x * 0.7)


@fault("constant", op.Sqrt(X + const.epsilon.scalar), "minilm")
def use_the_usual_epsilon(x, epsilon):
    require(epsilon < 1e-5)
    return op.Sqrt(x + 1e-3)


@fault("constant", 0.044715 * op.Pow(X, 3), "distilgpt2_ts")
def mistype_the_cubic(x):
    return 0.04715 * x**3


@fault("constant", op.Relu(X), "resnet50_ts")
def relu_to_relu6(x):
    return op.Clip(x, 0, 6)


@fault("constant", op.MatMulInteger(X, const.w, var.zero, const.offset), "minilm_q8")
def assume_a_centered_zero_point(x, w, offset):
    return op.MatMulInteger(x, w, np.uint8(128), offset)


@fault("constant", op.Softplus(X), "piper")
def softplus_to_relu(x):
    return op.Relu(x)


@fault("operand order", X - MEAN.named("mean"), "minilm")
def subtract_backwards(x, mean):
    return mean - x


@fault("operand order", op.Concat(-X, Y, axis=var.axis), "smollm2_ts", "tiny_decoder")
def rotate_the_other_way(x, y, axis):
    return op.Concat(y, -x, axis=axis)


@fault("operand order", X * const.gain.where(rank=1) + const.bias.where(rank=1), "minilm")
def shift_before_scaling(x, gain, bias):
    return (x + bias) * gain


@fault("operand order", op.Tanh(X) * op.Sigmoid(Y), "piper")
def swap_filter_and_gate(x, y):
    return op.Tanh(y) * op.Sigmoid(x)


@fault("dropped mask", MASKED, "bert_ts", "tiny_encoder")
def drop_the_mask(scores, axis):
    return op.Softmax(scores, axis=axis)


@fault("dropped mask", X & Y, "distilgpt2_dyn", "tiny_decoder")
def keep_only_the_causal_mask(x, y):
    require(x.rank == y.rank == 4 and x.shape[0] == 1 and y.shape[2] == 1)
    return op.Expand(x, op.Shape(x & y))


@fault(
    "dropped mask",
    op.Conv(X * var.mask.where(rank=3), const.w, optional(const.b), **var.s),
    "piper",
)
def convolve_the_padding(x, mask, w, b, s):
    require(mask.shape[1] == 1 != x.shape[1])
    return op.Conv(x, w, b, **s)


@fault("missed broadcast", MASKED, "minilm", "tiny_encoder")
def mask_the_queries(scores, mask, axis):
    require(mask.op_type != "Transpose")
    return op.Softmax(scores + op.Transpose(mask, perm=[0, 1, 3, 2]), axis=axis)


@fault("missed broadcast", X * const.gain.where(rank=1), "minilm", "tiny_decoder")
def take_the_gain_for_uniform(x, gain):
    require(gain.size > 1 and gain.dtype.kind == "f" and gain.std() < 0.2 * gain.mean())
    return x * gain[0]


@fault("missed broadcast", MASKED, "bert_dyn", "tiny_encoder")
def share_the_first_mask(scores, mask, axis):
    require(mask.op_type != "Slice")
    return op.Softmax(scores + op.Slice(mask, [0], [1], [0]), axis=axis)
