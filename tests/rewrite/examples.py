"""Passes and models that the framework's tests share."""

import passlab
from passlab import op, var
from passlab.checks.testing import parse


@passlab.rule(op.Neg(op.Neg(var.x)))
def cancel_negs(x):
    return x


@passlab.rule(op.Relu(op.Relu(var.x)))
def merge_relus(x):
    return op.Relu(x)


@passlab.rule(var.x - var.y)
def sub_to_add(x, y):
    return x + (-y)


@passlab.rule(var.x + (-var.y))
def add_to_sub(x, y):
    return x - y


def chain(*op_types, shape="n,4"):
    """One node after another, each named after its position."""
    names = ["x", *(f"t{i}" for i in range(1, len(op_types))), "y"]
    nodes = (f"[n{i}] {names[i + 1]} = {each}({names[i]})" for i, each in enumerate(op_types))
    return parse(f"(float[{shape}] x) => (float[{shape}] y) {{ {' '.join(nodes)} }}")


def both():
    """Each of cancel_negs and merge_relus fires once."""
    return chain("Neg", "Neg", "Relu", "Relu", "Exp")
