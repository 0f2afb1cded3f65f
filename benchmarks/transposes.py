"""The Transposes that the optimizer leaves, and how its time grows with the graph.

python benchmarks/transposes.py [MODEL ...], each a file or a name from the catalog.
"""

import sys
import time
from pathlib import Path

import onnx
from onnx import helper

import passlab

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def with_layout_transposes(model):
    """The model with its activations and additions in channels-last, as converters leave them."""
    proto, nodes = passlab.load(model).to_onnx(), []
    for node in proto.graph.node:
        if node.op_type not in ("Relu", "Add"):
            nodes.append(node)
            continue
        result = node.output[0]
        inputs = [f"{result}_in{position}" for position in range(len(node.input))]
        for outer, inner in zip(node.input, inputs, strict=True):
            nodes.append(helper.make_node("Transpose", [outer], [inner], perm=TO_LAST))
        nodes.append(helper.make_node(node.op_type, inputs, [f"{result}_out"]))
        nodes.append(helper.make_node("Transpose", [f"{result}_out"], [result], perm=TO_FIRST))
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return proto


def residual_chain(blocks):
    nodes = []
    for i in range(blocks):
        nodes.append(helper.make_node("MaxPool", [f"x{i}"], [f"p{i}"], kernel_shape=[1, 1]))
        nodes.append(helper.make_node("Add", [f"x{i}", f"p{i}"], [f"x{i + 1}"]))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3, 8, 8])]
        for name in ("x0", f"x{blocks}")
    ]
    graph = helper.make_graph(nodes, "chain", *ends)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def count(model):
    return sum(node.op_type == "Transpose" for node in passlab.load(model).ir.graph.all_nodes())


def main(names):
    alone = passlab.passes.optimize_transposes
    for name in names:
        model = passlab.load(name) if Path(name).exists() else passlab.datasets.load(name)
        run = passlab.optimize(model)
        print(f"{model.name}: {count(model)} -> {count(run)} Transposes")
        if not count(model):
            model = with_layout_transposes(run)
            print(f"  in channels-last: {count(model)} -> {count(alone.run(model))} Transposes")
    for blocks in (2_000, 20_000):
        model = passlab.load(with_layout_transposes(residual_chain(blocks)))
        start = time.process_time()
        run = alone.run(model)
        seconds = time.process_time() - start
        print(f"{model.node_count:,} nodes: {count(run)} Transposes left, {seconds:.2f} s of CPU")


if __name__ == "__main__":
    main(sys.argv[1:])
