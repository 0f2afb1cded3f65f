"""A small model, and rules that are right and wrong for it."""

import numpy as np

import passlab
from passlab import op, var
from tests.support import normal, parse


def model():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        a = Identity(x)
        b = MatMul(a, w)
        c = Neg(b)
        d = Neg(c)
        y = Relu(d)
    }"""
    return passlab.load(parse(text, w=normal(8, 8)))


def forward(inputs):
    return np.maximum(inputs["x"] @ normal(8, 8), 0)


@passlab.rule(op.Neg(op.Neg(var.x)))
def cancel_negations(x):
    return x


@passlab.rule(op.Relu(var.x))
def drop_relu(x):
    return x


@passlab.rule(op.Tanh(op.Tanh(var.x)))
def never_fires(x):
    return x
