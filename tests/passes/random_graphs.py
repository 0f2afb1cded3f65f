"""Seeded random models, rich in shape arithmetic, Transposes and broadcasts."""

import numpy as np
import onnx
from onnx import helper

from tests.passes import random_idioms  # noqa: F401  It adds steps.
from tests.passes.random_builder import (
    DYNAMIC,
    ONE,
    Builder,
    Value,
    both,
    fixed,
    need,
    product,
    replaced,
    step,
)


@step(4)
def transpose(b, x):
    need(x.rank >= 2)
    return b.transpose(x, b.sample(range(x.rank), x.rank))


@step(4)
def between_transposes(b, x):
    need(x.rank >= 2)
    perm = b.sample(range(x.rank), x.rank)
    b.values.append(b.transpose(x, perm))
    y = b.values[-1]
    for _ in range(b.choice([1, 1, 2, 3])):
        y = b.grow(y)
    return b.transpose(y, np.argsort(perm).tolist()) if y.rank == x.rank else transpose(b, y)


@step(3)
def unary(b, x):
    kinds = ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Identity", "Erf", "LeakyRelu", "Softplus"]
    kinds += ["Dropout", "HardSwish"] * (b.opset >= 14) + ["Gelu"] * (b.opset >= 20)
    return x._replace(name=b.op(b.choice(kinds), x))


@step(5)
def binary(b, x):
    if b.chance(0.15):
        return x._replace(name=b.op("Div", x, b.weight(positive=True)))
    operands = b.sample([x, b.partner(x)], 2)
    return x._replace(name=b.op(b.choice(["Add", "Add", "Mul", "Mul", "Sub", "Max"]), *operands))


@step()
def select(b, x):
    mask = b.constant(
        b.numbers.random([size[0] if fixed(size) else 1 for size in x.shape]) < 0.5, bool
    )
    mask = b.op("Not", mask) if b.chance() else mask
    return x._replace(name=b.op("Where", mask, *b.sample([x, b.partner(x)], 2)))


@step()
def clip(b, x):
    low, high = sorted(b.uniform(-2, 2) for _ in range(2))
    if b.opset < 11:
        return x._replace(name=b.op("Clip", x, min=low, max=high))
    return x._replace(name=b.op("Clip", x, b.scalar(low) if b.chance(0.8) else "", b.scalar(high)))


@step()
def cast(b, x):
    return x._replace(name=b.op("Cast", b.op("Cast", x, to=b.choice([1, 11])), to=1))


@step(2)
def softmax(b, x):
    kind = b.choice(["Softmax", "LogSoftmax"])
    return x._replace(name=b.op(kind, x, axis=b.spelled(b.axis(x), x.rank)))


@step(2)
def reduce(b, x):
    axes, keep = sorted({b.axis(x), b.axis(x)}), b.randrange(2)
    kind = b.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ReduceL1"])
    name = b.op(kind, x, axes=[b.spelled(axis, x.rank) for axis in axes], keepdims=keep)
    kept = [(i, size) for i, size in enumerate(x.shape) if keep or i not in axes]
    return Value(name, tuple(ONE if i in axes else size for i, size in kept))


@step()
def normalize(b, x):
    axis = x.rank - 1 if x.rank and b.chance(0.7) else b.axis(x)
    need(min(x.shape[axis]) > 2)
    if b.chance():
        x = x._replace(name=b.op("Sub", x, b.op("ReduceMean", x, axes=[axis])))
    variance = b.op("ReduceMean", b.op("Pow", x, b.scalar(2)), axes=[axis])
    return x._replace(name=b.op("Div", x, b.op("Sqrt", b.op("Add", variance, b.scalar(0.1)))))


@step(2)
def concat(b, x):
    axis = b.axis(x)
    rest = replaced(x.shape, axis)
    alike = [y for y in b.values if y.rank == x.rank and replaced(y.shape, axis) == rest]
    parts = [x, *b.choices(alike or [x], k=b.randrange(3))]
    total = both(lambda *sizes: sum(sizes), *(y.shape[axis] for y in parts))
    name = b.op("Concat", *parts, axis=b.spelled(axis, x.rank))
    return Value(name, replaced(x.shape, axis, total))


@step()
def split(b, x):
    axis = b.axis(x)
    total = x.shape[axis][0]
    need(fixed(x.shape[axis]) and total > 1)
    sizes = [first := b.randrange(1, total), total - first]
    if b.chance():
        names = b.op("Split", x, count=2, split=sizes, axis=b.spelled(axis, x.rank))
    else:
        bounds = ((0, first), (first, total))
        names = [b.op("Slice", x, starts=[i], ends=[j], axes=[axis]) for i, j in bounds]
    parts = [Value(y, replaced(x.shape, axis, (n, n))) for y, n in zip(names, sizes, strict=True)]
    b.values.append(parts[0])
    return parts[1]


@step(2)
def take_slice(b, x):
    axis, stride = b.axis(x), b.choice([1, 1, 1, 2, -1]) if b.opset >= 10 else 1
    start, end = b.choice([0, 0, 1, -1, -2, 9]), b.choice([2**63 - 1, 2**63 - 1, 1, 2, 3, -1, -99])
    need(stride > 0 or (end < 99 and start >= -1))
    size = both(lambda n: len(range(n)[start:end:stride]), x.shape[axis])
    need(min(size))
    steps = {"steps": [stride]} if b.opset >= 10 and (stride != 1 or b.chance()) else {}
    name = b.op("Slice", x, starts=[start], ends=[end], axes=[b.spelled(axis, x.rank)], **steps)
    return Value(name, replaced(x.shape, axis, size))


@step()
def slice_to_size(b, x):
    axis, end = b.axis(x), b.choice(list(DYNAMIC.values()))
    need(b.opset >= 10)
    name = b.op("Slice", x, b.constant([0]), b.size(end), b.constant([axis]))
    return Value(name, replaced(x.shape, axis, both(min, end, x.shape[axis])))


@step(2)
def gather(b, x):
    axis, shape = b.axis(x), b.choice([(), (), (1,), (3,), (2, 2)])
    size = min(x.shape[axis])
    indices = b.constant(b.numbers.integers(-size if b.opset >= 11 else 0, size, shape))
    name = b.op("Gather", x, indices, axis=b.spelled(axis, x.rank))
    return Value(name, replaced(x.shape, axis, *((n, n) for n in shape)))


@step(2)
def pad(b, x):
    need(x.rank)
    first = 2 if b.chance() else 0
    pads = [b.choice([0, 1, 1]) * (i % x.rank >= first) for i in range(2 * x.rank)]
    mode = b.choice(["constant", "constant", "edge", "reflect"])
    need(mode != "reflect" or min(map(min, x.shape)) > 1)
    fill = {"value": b.choice([0.0, 0.0, 1.5])} if b.chance() else {}
    shape = [tuple(n + pads[i] + pads[i + x.rank] for n in size) for i, size in enumerate(x.shape)]
    return Value(b.op("Pad", x, pads=pads, mode=mode, **fill), tuple(shape))


@step(2)
def unsqueeze(b, x):
    axis = b.randint(0, x.rank)
    name = b.op("Unsqueeze", x, axes=[b.spelled(axis, x.rank + 1)])
    return Value(name, (*x.shape[:axis], ONE, *x.shape[axis:]))


@step(2)
def squeeze(b, x):
    need(ONE in x.shape)
    axis = b.choice([i for i, size in enumerate(x.shape) if size == ONE])
    return Value(b.op("Squeeze", x, axes=[b.spelled(axis, x.rank)]), replaced(x.shape, axis))


@step(2)
def join_axes(b, x):
    axis = b.axis(x)
    if b.chance(0.2):
        shape = product(x.shape[:axis]), product(x.shape[axis:])
        return Value(b.op("Flatten", x, axis=axis), shape)
    return b.reshape(x, (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


@step(2)
def split_axis(b, x):
    axis, factor = b.axis(x), b.choice([ONE, (2, 2), (2, 2), (3, 3), *DYNAMIC.values()])
    need(both(int.__mod__, x.shape[axis], factor) == (0, 0))
    parts = b.sample([factor, both(int.__floordiv__, x.shape[axis], factor)], 2)
    return b.reshape(x, replaced(x.shape, axis, *parts))


@step()
def shuffle_sizes(b, x):
    return b.reshape(x, b.sample(x.shape, x.rank))


@step()
def expand(b, x):
    sizes = [ONE, (2, 2), *DYNAMIC.values()]
    shape = [b.choice(sizes) if size == ONE else size for size in (ONE,) * b.chance(0.3) + x.shape]
    own = [size for size in x.shape if size != ONE]
    target = b.shape(
        [
            ONE if size in own and old != ONE and b.chance() else size
            for size, old in zip(shape, (ONE, *x.shape)[-len(shape) :], strict=False)
        ]
    )
    if b.chance():  # As PyTorch spells out a size of -1.
        ones = b.op(
            "ConstantOfShape", b.op("Shape", target), value=helper.make_tensor("", 7, [1], [1])
        )
        target = b.op(
            "Where", b.op("Equal", target, b.op("Mul", ones, b.constant(-1))), ones, target
        )
    return Value(b.op("Expand", x, target), tuple(shape))


@step()
def tile(b, x):
    need(x.rank)
    repeats = [b.choice([1, 1, 2]) for _ in x.shape]
    shape = tuple(product([size, (n, n)]) for size, n in zip(x.shape, repeats, strict=True))
    return Value(b.op("Tile", x, b.constant(repeats)), shape)


@step(2)
def add_size_arithmetic(b, x):
    sizes = [size for y in b.values for size in y.shape] or [ONE]
    need(x.rank)
    number = b.size(b.choice(sizes))
    for _ in range(b.randint(1, 3)):
        kind = b.choice(
            ["Add", "Sub", "Sub", "Mul", "Div", *["Mod", "Min", "Max"] * (b.opset >= 12)]
        )
        other = b.size(b.choice(sizes)) if b.chance() else b.constant([b.choice([1, 2, 3, -2])])
        number = b.op(kind, number, other)
    return x._replace(
        name=b.op("Add", x, b.op("Tanh", b.op("Div", b.op("Cast", number, to=1), b.scalar(9))))
    )


@step()
def add_positions(b, x):
    need(x.rank and b.opset >= 11)
    length = b.op("Squeeze", b.size(x.shape[-1]), axes=[0])
    positions = b.op("Range", b.constant(0), length, b.constant(1))
    return x._replace(name=b.op("Add", x, b.op("Cast", positions, to=1)))


@step(3)
def multiply(b, x):
    need(x.rank >= 2)
    if b.chance(0.3):
        y = b.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return Value(b.op("MatMul", b.op("Tanh", x), y), (*x.shape[:-1], x.shape[-2]))
    need(fixed(x.shape[-1]))
    depth, width = x.shape[-1][0], b.choice([1, 2, 4])
    if x.rank == 2 and b.chance():
        name = b.op(
            "Gemm", x, b.weight(width, depth), b.weight(width), transB=1, alpha=0.5, beta=2.0
        )
    else:
        w = b.op("Transpose", b.weight(width, depth)) if b.chance() else b.weight(depth, width)
        name = b.op("MatMul", x, w)
    return Value(name, (*x.shape[:-1], (width, width)))


@step(3)
def window(b, x):
    need(x.rank in (3, 4) and fixed(x.shape[1]))
    spatial, kernel, channels = x.rank - 2, b.choice([1, 2, 3]), x.shape[1][0]
    pads = [b.randrange(kernel) for _ in range(2 * spatial)] if b.chance() else [0] * 2 * spatial
    sizes = [
        tuple(n + pads[i] + pads[i + spatial] - kernel + 1 for n in size)
        for i, size in enumerate(x.shape[2:])
    ]
    need(min(map(min, sizes)) > 0)
    settings = {"pads": pads, "kernel_shape": [kernel] * spatial}
    if b.chance(0.6):
        w = b.weight(width := b.choice([2, 4]), channels, *[kernel] * spatial)
        name, channels = b.op("Conv", x, w, *[b.weight(width)] * b.chance(), **settings), width
    elif b.chance():
        name = b.op("MaxPool", x, **settings)
    else:
        name = b.op("AveragePool", x, count_include_pad=b.randrange(2), **settings)
    return Value(name, (x.shape[0], (channels, channels), *sizes))


@step()
def batch_norm(b, x):
    need(x.rank >= 2 and fixed(x.shape[1]))
    statistics = [b.weight(x.shape[1][0], positive=i == 3) for i in range(4)]
    return x._replace(name=b.op("BatchNormalization", x, *statistics))


@step()
def resize(b, x):
    need(x.rank == 4)
    scales, mode = [1, 1, 2, b.choice([1, 3])], b.choice(["nearest", "linear"])
    roi = [] if b.opset < 11 else [b.constant([], np.float32) if b.opset < 13 else ""]
    name = b.op(
        "Upsample" if b.opset < 10 else "Resize", x, *roi, b.constant(scales, np.float32), mode=mode
    )
    return Value(
        name, tuple(product([size, (n, n)]) for size, n in zip(x.shape, scales, strict=True))
    )


@step()
def branch(b, x):
    need(x.rank)

    def body():
        outer, b.nodes = b.nodes, []
        name = b.op("Add", b.op(b.choice(["Relu", "Identity"]), x), b.partner(x))
        nodes, b.nodes = b.nodes, outer
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, 1, None)])

    condition = b.op("Greater", b.size(b.choice(x.shape)), b.constant([2]))
    return x._replace(name=b.op("If", condition, then_branch=body(), else_branch=body()))


def random_model(seed):
    """A model, and two sets of inputs that differ in every dynamic dimension."""
    b = Builder(seed)
    sizes = [ONE, (2, 2), (3, 3), (4, 4), (4, 4), (6, 6), *list(DYNAMIC.values()) * b.randrange(2)]
    x = b.input(b.choices(sizes, k=b.choice([2, 3, 3, 4, 4])))
    b.values.append(x)
    for _ in range(b.randint(2, 12)):
        x = b.grow(x if b.chance(0.75) else b.choice(b.values))
    read = {name for node in b.nodes for name in node.input}
    outputs = [y for y in b.values[1:] if b.chance(0.05 if y.name in read else 0.8) or y is x]
    names = {size: name for name, size in DYNAMIC.items()}

    def info(value, shape):
        return helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape)

    inputs = [
        info(y, [b.choice([names[n]] * 5 + [None]) if n in names else n[0] for n in y.shape])
        for y in b.inputs
    ]
    outputs = [info(y, [None] * y.rank) for y in dict.fromkeys(outputs)]
    graph = helper.make_graph(b.nodes, f"seed_{seed}", inputs, outputs, b.weights)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", b.opset)], ir_version=10
    )
    feeds = [
        {
            y.name: np.asarray(b.numbers.normal(size=[n[run] for n in y.shape]), np.float32)
            for y in b.inputs
        }
        for run in (0, 1)
    ]
    return model, feeds
