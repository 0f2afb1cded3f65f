"""Many small models as one, so that their kernels are compiled together."""

import numpy as np
import onnx
import onnx.compose

from passlab.ops.base import lookup, parameter_positions
from tests.support import parse


def opset_of(model):
    return next((each.version for each in model.opset_import if not each.domain), 1)


def with_parameters_frozen(model, inputs):
    """The model with inputs such as axes and sizes as constants, and the inputs that are left."""
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    graph, names = frozen.graph, set()
    for node in graph.node:
        if lookup(node.domain, node.op_type):
            positions = parameter_positions(node, opset_of(model))
            names.update(name for i, name in enumerate(node.input) if i in positions)
    for value in [value for value in graph.input if value.name in names]:
        graph.input.remove(value)
        graph.initializer.append(onnx.numpy_helper.from_array(inputs[value.name], value.name))
    return frozen, {name: x for name, x in inputs.items() if name not in names}


def side_by_side(models, inputs):
    """One model and its inputs, and a function that splits its results up again."""
    whole, given = parse("() => () {}", opset_of(models[0])), {}
    for number, (model, own) in enumerate(zip(models, inputs, strict=True)):
        part = onnx.compose.add_prefix(model, f"{number}/").graph
        for field in ("node", "input", "output", "initializer"):
            getattr(whole.graph, field).extend(getattr(part, field))
        given.update((f"{number}/{name}", x) for name, x in own.items())

    def split(results):
        return [
            {value.name: results[f"{number}/{value.name}"] for value in model.graph.output}
            for number, model in enumerate(models)
        ]

    return whole, given, split


def single(op_type, inputs, opset=19, outputs=1, constants=(), **attributes):
    """A model of one node and its inputs. Those at the positions `constants` are initializers."""
    arrays = {f"in{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    stored = {name: arrays.pop(name) for name in map("in{}".format, constants) if name in arrays}
    model, helper = parse("() => () {}", opset, **stored), onnx.helper
    names = [f"out{i}" for i in range(outputs)]
    read = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    model.graph.node.append(helper.make_node(op_type, read, names, **attributes))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    )
    return model, arrays
