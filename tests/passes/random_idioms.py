"""Steps for random models that spell out what fusions look for, or narrowly miss it."""

import math

import numpy as np
from onnx import helper

from tests.passes.random_builder import ONE, Value, fixed, need, replaced, step


def nearly(b, number):
    return b.scalar(number if b.chance(0.85) else number + b.choice([0.25, -0.5]))


def either_way(b, op_type, x, y):
    return b.op(op_type, *b.sample([x, y], 2))


def limited(b, x, low, high):
    if b.opset < 11:
        return b.op("Clip", x, min=float(low), max=float(high))
    return b.op("Clip", x, nearly(b, low), nearly(b, high))


@step(4)
def activation(b, x):
    def gelu():
        gate = either_way(
            b, "Add", b.op("Erf", b.op("Div", x, nearly(b, math.sqrt(2)))), nearly(b, 1)
        )
        return either_way(b, "Mul", either_way(b, "Mul", x, gate), nearly(b, 0.5))

    def swish():
        return either_way(b, "Mul", x, b.op("Sigmoid", b.op("Mul", x, nearly(b, 1))))

    def hard():
        gate = limited(b, b.op("Add", x, nearly(b, 3)), 0, 6)
        return b.op("Div", either_way(b, "Mul", x, gate) if b.chance() else gate, nearly(b, 6))

    def mish():
        soft = b.op("Log", either_way(b, "Add", b.op("Exp", limited(b, x, -9, 9)), nearly(b, 1)))
        return b.op("Mul", x, b.op("Tanh", soft))

    def leaky():
        sides = b.sample([x, b.op("Mul", x, b.scalar(b.choice([0.1, 2, -1])))], 2)
        return b.op("Where", b.op(b.choice(["Greater", "Less"]), x, b.scalar(0)), *sides)

    def bounded():
        name = x
        for _ in range(2):
            name = b.op(b.choice(["Max", "Min"]), name, b.scalar(b.uniform(-1, 1)))
        return name

    return x._replace(name=b.choice([gelu, swish, hard, mish, leaky, bounded])())


@step(3)
def affine_chain(b, x):
    for _ in range(b.randint(1, 4)):
        axis = b.randint(0, x.rank)
        tail = x.shape[axis:] if b.chance(0.7) else ()
        shape = [size[0] if i == 0 and fixed(size) else 1 for i, size in enumerate(tail)]
        kind = b.choice(["Add", "Sub", "Mul", "Div"])
        operands = [x, b.weight(*shape, positive=kind == "Div")]
        x = x._replace(name=b.op(kind, *(operands if kind == "Div" else b.sample(operands, 2))))
        if b.chance(0.1):
            b.values.append(x)
    return x


@step()
def spelled_softmax(b, x):
    axis, other = b.axis(x), b.axis(x)
    powers = b.op("Exp", b.op("Sub", x, b.op("ReduceMax", x, axes=[axis])))
    total = b.op("ReduceSum", powers, axes=[axis if b.chance(0.8) else other])
    return x._replace(
        name=b.op("Div", powers, b.op("Max", total, b.scalar(1e-9)) if b.chance(0.2) else total)
    )


@step()
def l2_normalize(b, x):
    norm = b.op("Sqrt", b.op("ReduceSum", b.op("Mul", x, x), axes=[b.axis(x)]))
    return x._replace(name=b.op("Div", x, b.op("Max", norm, b.scalar(b.choice([1e-3, 0.5])))))


@step()
def group_norm(b, x):
    need(x.rank >= 3 and fixed(x.shape[1]) and x.shape[1][0] % 2 == 0)
    grouped = b.op("Reshape", x, b.constant([0, 2, -1]))
    units = [b.constant([n, n if b.chance(0.8) else 3], np.float32) for n in (1, 0)]
    y = b.op(
        "Reshape", b.op("InstanceNormalization", grouped, *units, epsilon=0.1), b.op("Shape", x)
    )
    shape = x.shape[1][0], *[1] * (x.rank - 2)
    return x._replace(name=b.op("Add", b.op("Mul", y, b.weight(*shape)), b.weight(*shape)))


def rotated(b, x):
    half = x.shape[-1][0] // 2
    first, second = (b.op("Slice", x, starts=[i], ends=[i + half], axes=[3]) for i in (0, half))
    turned = [b.op("Neg", second), first] if b.chance(0.8) else [second, b.op("Neg", first)]
    angles = b.input([b.choice([ONE, x.shape[0]]), x.shape[2], (half, half)])
    angles = b.op("Concat", angles, angles if b.chance(0.8) else b.op("Neg", angles), axis=2)
    cos, sin = (b.op("Unsqueeze", b.op(kind, angles), axes=[1]) for kind in ("Cos", "Sin"))
    turned = b.op("Mul", b.op("Concat", *turned, axis=3), sin)
    return x._replace(name=b.op("Add", b.op("Mul", x, cos), turned))


def attention_mask(b, batch, length):
    if b.opset < 11 or b.chance():
        return b.input(
            [b.choice([batch, ONE]), ONE, b.choice([length, ONE]), b.choice([length, length, ONE])]
        )
    size = b.op("Squeeze", b.size(length), axes=[0])
    positions = b.op("Range", b.constant(0), size, b.constant(1))
    rows = b.op("Add", b.op("Unsqueeze", positions, axes=[1]), b.constant(b.choice([0, 0, 0, 1])))
    hidden = b.op(b.choice(["Greater", "Greater", "Less"]), positions, rows)
    return b.op("Where", hidden, b.scalar(b.choice([-3e38, -1e9, -2])), b.scalar(0))


@step(5)
def attention(b, x):
    need(x.rank == 3 and fixed(x.shape[2]) and all(map(b.can_be_input, x.shape)))
    batch, length, (width, _) = x.shape
    x, groups, rotates = b.op("Tanh", x), b.choice([4, 4, 2, 1]), b.chance(0.4)

    def project(heads, rotates):
        y = b.op("MatMul", x, b.weight(width, heads * 4))
        y = Value(
            b.op("Add", y, b.weight(heads * 4)) if has_bias else y,
            (batch, length, (heads * 4,) * 2),
        )
        y = b.transpose(b.reshape(y, (batch, length, (heads, heads), (4, 4))), [0, 2, 1, 3])
        y = rotated(b, y) if rotates else y
        if heads == 4:
            return y
        axis, copies = b.choice([2, 2, 2, 1]), (4 // heads,) * 2
        shape = (*y.shape[:axis], copies, *y.shape[axis:])
        y = Value(b.op("Expand", b.op("Unsqueeze", y, axes=[axis]), b.shape(shape)), shape)
        return b.reshape(y, (batch, (4, 4), length, (4, 4)))

    has_bias = b.chance()
    q, k, v = project(4, rotates), project(groups, rotates), project(groups, False)
    q = b.op("Mul", q, b.scalar(b.choice([0.5, -0.5]))) if b.chance(0.3) else q
    scores = b.op("MatMul", q, b.transpose(k, [0, 1, 3, 2]))
    scores = b.op(b.choice(["Div", "Mul"]), scores, nearly(b, 2)) if b.chance(0.8) else scores
    scores = (
        either_way(b, "Add", scores, attention_mask(b, batch, length)) if b.chance(0.7) else scores
    )
    weights = b.op("Softmax", scores, axis=b.choice([3, 3, 3, 3, 2]))
    y = b.transpose(v._replace(name=b.op("MatMul", weights, v)), [0, 2, 1, 3])
    return b.reshape(y, (batch, length, (16, 16)))


@step(2)
def siblings(b, x):
    need(x.rank >= 2 and fixed(x.shape[-1]))
    kind, shape = b.choice(["Add", "Mul", "Sub", "Div"]), (*x.shape[:-1], (2, 2))
    for _ in range(b.randint(2, 3)):
        y = b.op("MatMul", x, b.weight(x.shape[-1][0], 2))
        b.values.append(Value(b.op(kind, y, b.weight(*[2] * b.chance(0.8), positive=True)), shape))
    return b.values.pop()


@step()
def transposed_conv(b, x):
    need(x.rank in (3, 4) and fixed(x.shape[1]))
    groups = 2 if x.shape[1][0] % 2 == 0 and b.chance() else 1
    w = b.weight(x.shape[1][0], 2, *[2] * (x.rank - 2))
    name = b.op("ConvTranspose", x, w, *[b.weight(2 * groups)] * b.chance(), group=groups)
    return Value(name, (x.shape[0], (2 * groups,) * 2, *((i + 1, j + 1) for i, j in x.shape[2:])))


@step()
def unbind(b, x):
    axis = b.axis(x)
    need(b.opset >= 11)
    keep = b.randrange(2)
    parts = b.op("SplitToSequence", x, axis=b.spelled(axis, x.rank), keepdims=keep)
    name = b.op("SequenceAt", parts, b.constant(b.choice([0, -1])))
    return Value(name, replaced(x.shape, axis, *[ONE] * keep))


@step()
def gather_positions(b, x):
    axis = b.axis(x)
    need(b.opset >= 11)
    start, size = b.choice([0, 0, 1]), b.choice([x.shape[axis], x.shape[axis], (2, 2)])
    need(all(start < n <= full for n, full in zip(size, x.shape[axis], strict=True)))
    positions = b.op(
        "Range", b.constant(start), b.op("Squeeze", b.size(size), axes=[0]), b.constant(1)
    )
    name = b.op("Gather", x, positions, axis=axis)
    return Value(name, replaced(x.shape, axis, (size[0] - start, size[1] - start)))


@step()
def loop(b, x):
    need(x.rank)
    turn, going, state = b.name(), b.name(), b.name()
    outer, b.nodes = b.nodes, []
    result = b.op("Add", b.op("Mul", state, b.scalar(b.choice([1, 0.5]))), b.op("Identity", x))
    again = b.op("Identity", going)
    nodes, b.nodes = b.nodes, outer
    info = helper.make_tensor_value_info
    inputs = [info(turn, 7, []), info(going, 9, []), info(state, 1, [None] * x.rank)]
    body = helper.make_graph(nodes, result, inputs, [info(again, 9, []), info(result, 1, None)])
    return x._replace(name=b.op("Loop", b.constant(2), b.constant(True, bool), x, body=body))
