"""Random chains of operators, fused into kernels, against the same nodes run one by one."""

import numpy as np
import onnx
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import passlab
from tests.ops.batches import side_by_side
from tests.support import assert_close, normal, parse

SHAPES = [(3, 5, 7), (2, 33, 4), (1, 129, 1), (4, 8, 16), (2, 1, 5003), (1100, 3, 2), (2, 0, 3)]


class Chain:
    """Each method adds a node and gives the shape after it."""

    def __init__(self, rng, shape):
        self.rng, self.shape, self.last = rng, shape, "x"
        self.model = parse(f"(float[{','.join(map(str, shape))}] x) => () {{}}", 19)
        self.inputs, self.earlier = {"x": normal(*shape)}, {shape: "x"}

    def add(self, op_type, *others, **attributes):
        graph, names = self.model.graph, [self.last]
        for other in others:
            names.append(other if isinstance(other, str) else f"c{len(graph.initializer)}")
            if not isinstance(other, str):
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(other), names[-1]))
        self.last = f"t{len(graph.node)}"
        graph.node.append(onnx.helper.make_node(op_type, names, [self.last], **attributes))

    def resized(self, axis, size):
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def activate(self, axis):
        self.add(str(self.rng.choice(["Tanh", "Neg", "LeakyRelu", "Erf"])))
        return self.shape

    def broadcast(self, axis):
        self.add("Mul", normal(*self.resized(axis, 1)))
        return self.shape

    def rejoin(self, axis):
        self.add("Add", self.earlier[self.shape])
        return self.shape

    def normalize(self, axis):
        self.add("Softmax", axis=axis)
        return self.shape

    def reduce(self, axis):
        self.add("ReduceL1", [axis])
        return self.resized(axis, 1)

    def transpose(self, axis):
        perm = self.rng.permutation(3).tolist()
        self.add("Transpose", perm=perm)
        return tuple(self.shape[i] for i in perm)

    def reshape(self, axis):
        shape = tuple(self.rng.permutation(self.shape).tolist())
        self.add("Reshape", shape, allowzero=1)
        return shape

    def slice(self, axis):
        step = int(self.rng.choice([-2, -1, 1, 3]))
        start, end = (-1, -(2**40)) if step < 0 else (self.shape[axis] // 3, 2**40)
        self.add("Slice", [start], [end], [axis], [step])
        return self.resized(axis, len(range(self.shape[axis])[start:end:step]))

    def pad(self, axis):
        self.add("Pad", [1, 2], np.float32(0.5), [axis])
        return self.resized(axis, self.shape[axis] + 3)

    def concatenate(self, axis):
        self.add("Concat", self.earlier[self.shape], axis=axis)
        return self.resized(axis, self.shape[axis] * 2)

    def gather(self, axis):
        size = self.shape[axis]
        self.add("Gather", self.rng.integers(-size, size, 5 * bool(size)), axis=axis)
        return self.resized(axis, 5 * bool(size))

    STEPS = (
        *(activate, broadcast, rejoin, normalize, reduce, transpose),
        *(reshape, slice, pad, concatenate, gather),
    )

    def grown(self, length):
        for _ in range(length):
            self.shape = self.rng.choice(self.STEPS)(self, int(self.rng.integers(3)))
            self.earlier.setdefault(self.shape, self.last)
        self.model.graph.output.append(onnx.ValueInfoProto(name=self.last))
        return self


@settings(
    max_examples=4,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(seed=st.integers(0, 2**32))
def test_fused_chains_compute_what_their_nodes_do(cuda, seed):
    rng = np.random.default_rng(seed)
    chains = [Chain(rng, shape).grown(rng.integers(2, 8)) for shape in SHAPES * 3]
    model, inputs, _ = side_by_side([c.model for c in chains], [c.inputs for c in chains])
    want = passlab.compile(model, device="cpu", optimize="none")(inputs)
    program = passlab.compile(model, device=cuda, optimize="kernels")
    for _ in range(2):
        assert_close(program(inputs), want, 2e-5)
    assert set(program.steps.implementation) == {"generated"}
