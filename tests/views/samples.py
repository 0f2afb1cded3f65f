"""Small models to draw, and ways to read a picture."""

import xml.etree.ElementTree as ET

import numpy as np
import onnx
from onnx import helper

import passlab
from passlab import op, var
from tests.support import normal, parse

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = "\"'></text></title></style></script><img src=x onerror=alert(1)>\\N{}$\\frac$&\x01]]>"


@passlab.rule(op.Relu(op.Relu(var.x)))
def merge_relus(x):
    """Relu(Relu(x)) = Relu(x)"""
    return op.Relu(x)


@passlab.rule(op.Neg(op.Neg(var.x)))
def cancel_negations(x):
    return x


@passlab.rule(op.Tanh(var.x))
def tanh_is_sigmoid(x):
    return op.Sigmoid(x)


def chain(*steps, weights=()):
    """A model of (name, operator) steps, in which each reads the one before, or `x`."""
    nodes, latest, stored = [], "x", dict(weights)
    for position, (name, op_type) in enumerate(steps):
        extra = []
        if op_type == "MatMul":
            extra = [f"w{position}"]
            stored.setdefault(extra[0], normal(4, 4, seed=position))
        output = "y" if position == len(steps) - 1 else f"t{position}"
        nodes.append(helper.make_node(op_type, [latest, *extra], [output], name))
        latest = output
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", 4]) for n in "xy")
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    opsets = [helper.make_opsetid("", 17)]
    return passlab.load(helper.make_model(graph, opset_imports=opsets, ir_version=10))


def layers(count=12):
    operators = ["MatMul", "Relu", "Relu", "Neg", "Neg", "Tanh"]
    steps = [(f"/layer.{n}/{o}_{i}", o) for n in range(count) for i, o in enumerate(operators)]
    return chain(*steps)


def hostile():
    """Every name and text in this model tries to be markup."""
    proto = parse(
        """(float[n, 4] x) => (float[n, 4] y) {
            a = Relu(x)
            b = Relu(a)
            c = com.example.Mystery<text = "t">(b, w)
            y = Tanh(c)
        }""",
        w=np.ones(4, np.float32),
    )
    graph = proto.graph
    graph.name = graph.input[0].name = graph.node[0].input[0] = HOSTILE
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    graph.node[2].op_type, graph.node[2].attribute[0].s = HOSTILE, HOSTILE.encode()
    for position, node in enumerate(graph.node):
        node.name, node.doc_string = f"{HOSTILE}{position // 2}/{position}", HOSTILE
    return passlab.load(proto)


def _groups(svg, kind):
    groups = ET.fromstring(str(svg)).iter(f"{SVG}g")
    return [group for group in groups if kind in group.get("class", "").split()]


def boxes(svg):
    """The lines of each box, by its key or else its position."""

    def lines(group):
        return [" ".join(text.itertext()) for text in group.iter(f"{SVG}text")]

    return {g.get("data-key", i): lines(g) for i, g in enumerate(_groups(svg, "pl-box"))}


def titles(svg):
    return [group.find(f"{SVG}text").text for group in _groups(svg, "pl-box")]


def frames(svg):
    return [group.find(f"{SVG}text").text for group in _groups(svg, "pl-frame")]


def texts(svg):
    return [text.text for text in ET.fromstring(str(svg)).iter(f"{SVG}text")]
