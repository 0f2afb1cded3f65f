"""Seeded inputs that a model accepts: valid token ids, and masks with padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from passlab.core.errors import InputError
from passlab.graph.interface import example_shapes
from passlab.graph.model import ModelLike, load
from passlab.graph.shapes import Facts
from passlab.graph.structure import is_op
from passlab.ops import dtypes
from passlab.ops.facts import Array

_KEEPS_VALUES = (
    "Cast",
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Transpose",
    "Slice",
    "Expand",
    "Tile",
)


def _table_sizes(value: ir.Value, facts: Facts) -> list[int]:
    """The lengths of the tables that this value is used to index."""
    sizes, pending = [], [value]
    while pending:
        for node, position in pending.pop().uses():
            table = node.inputs[0]
            if position == 1 and table is not None and is_op(node, "Gather", "GatherElements"):
                shape = facts[table].shape
                sizes.append(shape and shape[node.attributes.get_int("axis", 0)])
            elif position == 0 and is_op(node, *_KEEPS_VALUES):
                pending.append(node.outputs[0])
    return [size for size in sizes if isinstance(size, int)]


def _padded_mask(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Ones and then zeros in each row. A mask of all ones would hide a rule that drops it."""
    *outer, length = shape or (1,)
    kept = rng.integers(max(length // 2, 1), max(length, 2), (*outer, 1))
    return (np.arange(length) < kept).reshape(shape)


def example_inputs(
    model: ModelLike, sizes: Sequence[int] = (1, 16, 32), seed: int = 0
) -> dict[str, Array]:
    """`sizes` are for dynamic batches, lengths and image sides."""
    source, rng = load(model), np.random.default_rng(seed)
    declared, facts = source.inputs, Facts(source.ir)
    shapes, inputs = example_shapes(declared, sizes), {}
    for value in source.ir.graph.inputs:
        name = str(value.name)
        if name not in declared:
            continue
        dtype, shape = declared[name].dtype, shapes.get(name, ())
        if dtype is None or dtype.kind == "O":
            raise InputError(f"Cannot make up a value for input {name!r}. Pass `inputs`.")
        if "mask" in name.lower():
            array = _padded_mask(rng, shape)
        elif dtype in dtypes.INTEGERS and "length" in name.lower():
            array = np.full(shape, sizes[1])
        elif dtype in dtypes.INTEGERS or dtype == dtypes.BOOL:
            array = rng.integers(0, min(_table_sizes(value, facts), default=2), shape)
        else:
            array = rng.normal(size=shape)
        inputs[name] = np.asarray(array).astype(dtype)
    return inputs
