"""Seeded random models, rich in what optimizers get wrong.

Every tensor is tracked by its shape at two sizes of the dynamic dimensions, so a model is valid at
both.
"""

import math
from random import Random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = (9, 11, 12, 13, 14, 17, 18, 20, 21, 23)
# A size is a pair: what it is in each of the two runs.
DYNAMIC = {"n": (2, 5), "m": (3, 1), "k": (4, 6)}
ONE = (1, 1)
# The opset in which each setting became an input.
AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "Split": 13, "ReduceSum": 13, "Slice": 10, "Pad": 11}
STEPS = []


class Value(NamedTuple):
    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)


class Unfit(Exception):
    """This step does not apply to this tensor."""


def need(condition):
    if not condition:
        raise Unfit


def fixed(size):
    return size[0] == size[1]


def both(function, *sizes):
    return tuple(function(*(size[run] for size in sizes)) for run in (0, 1))


def product(sizes):
    return both(lambda *numbers: math.prod(numbers), *sizes)


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def step(weight=1):
    return lambda function: STEPS.extend([function] * weight) or function


class Builder(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.choice(OPSETS)
        self.nodes, self.weights, self.inputs, self.values = [], [], [], []
        self.count = 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def chance(self, probability=0.5):
        return self.random() < probability

    def input(self, shape):
        self.inputs.append(Value(self.name(), tuple(shape)))
        return self.inputs[-1]

    def constant(self, contents, dtype=np.int64):
        tensor = numpy_helper.from_array(np.asarray(contents, dtype), self.name())
        if self.chance(0.3):
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self.weights.append(tensor)
        return tensor.name

    def weight(self, *shape, positive=False):
        array = self.numbers.normal(size=shape)
        return self.constant(abs(array) + 0.5 if positive else array, np.float32)

    def scalar(self, number):
        return self.constant(number, np.float32)

    def op(self, op_type, *inputs, count=1, **attributes):
        names = [x.name if isinstance(x, Value) else x for x in inputs]
        if self.opset >= AS_INPUT.get(op_type, 18 if op_type.startswith("Reduce") else 99):
            lists = ("starts", "ends", "axes", "steps", "split", "pads")
            names += [self.constant(attributes.pop(key)) for key in lists if key in attributes]
            if "value" in attributes:
                names.append(self.scalar(attributes.pop("value")))
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def axis(self, x):
        need(x.rank)
        return self.randrange(x.rank)

    def spelled(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance() else axis

    def size(self, size):
        """A tensor of shape [1] that holds a size, read from some tensor that has it."""
        holders = [(x, i) for x in self.values for i, each in enumerate(x.shape) if each == size]
        if fixed(size) and (not holders or self.chance(0.7)):
            return self.constant([size[0]])
        need(holders)
        x, axis = self.choice(holders)
        if self.opset >= 15 and self.chance(0.3):
            return self.op("Shape", x, start=axis, end=axis + 1)
        shape = self.op("Shape", x)
        if self.chance(0.3):
            return self.op("Slice", shape, starts=[axis], ends=[axis + 1])
        item = self.op("Gather", shape, self.constant(self.spelled(axis, x.rank)))
        if self.chance(0.2):
            item = self.op("Cast", self.op("Cast", item, to=6), to=7)
        return self.op("Unsqueeze", item, axes=[0])

    def shape(self, sizes):
        need(sizes)
        return self.op("Concat", *map(self.size, sizes), axis=0)

    def reshape(self, x, shape):
        need(shape)
        free, parts = self.randrange(len(shape) + 1), []
        for axis, size in enumerate(shape):
            copies = x.shape[axis : axis + 1] == (size,) and self.chance()
            parts.append(
                self.constant([-1 if axis == free else 0])
                if axis == free or copies
                else self.size(size)
            )
        return Value(self.op("Reshape", x, self.op("Concat", *parts, axis=0)), tuple(shape))

    def transpose(self, x, perm):
        return Value(self.op("Transpose", x, perm=perm), tuple(x.shape[axis] for axis in perm))

    def partner(self, x):
        """Something that broadcasts to x."""
        fitting = [
            y
            for y in self.values
            if y.rank <= x.rank
            and all(b in (a, ONE) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        shape = [size if self.chance() else ONE for size in x.shape[self.randint(0, x.rank) :]]
        if self.chance():
            return self.choice(fitting or [x])
        if self.chance(0.2) and all(fixed(size) or size in DYNAMIC.values() for size in shape):
            return self.input(shape)
        sizes = [size[0] if fixed(size) else 1 for size in shape]
        if self.chance(0.3):
            return self.constant(np.full(sizes, self.choice([0, 1, 1, -1, 2])), np.float32)
        return self.weight(*sizes)

    def grow(self, x):
        """Applies a step that fits."""
        while True:
            marks = [len(items) for items in (self.nodes, self.weights, self.inputs, self.values)]
            try:
                y = self.choice(STEPS)(self, x)
                need(y.rank <= 6 and max(product(y.shape)) <= 20_000)
            except Unfit:
                del self.nodes[marks[0] :], self.weights[marks[1] :]
                del self.inputs[marks[2] :], self.values[marks[3] :]
            else:
                self.values.append(y)
                return y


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
    for _ in range(b.randint(2, 14)):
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
