"""What random models are built with.

Every tensor is tracked by its shape at two sizes of the dynamic dimensions, so a model is valid at
both.
"""

import math
from random import Random
from typing import NamedTuple

import numpy as np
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

    def can_be_input(self, size):
        return fixed(size) or size in DYNAMIC.values()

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
        if self.chance(0.2) and all(map(self.can_be_input, shape)):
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
