"""When a literal in a pattern, or an attribute, counts as equal to what a node has."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.graph.shapes import Facts
from passlab.ops import dtypes
from passlab.ops.base import lookup
from passlab.ops.facts import Array
from passlab.ops.schema import Signature


def plain(value: Any) -> Any:
    """Sequences as tuples, NumPy numbers as Python's, and element types as ONNX's codes."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(plain, value))
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return int(dtypes.to_onnx(np.dtype(value)))
    return value


def matches_literal(array: Array, literal: Any) -> bool:
    """Whole numbers must be exact. Others may be off by the rounding of the array's type."""
    wanted = np.asarray(literal)
    if array.dtype not in dtypes.FLOATS or (wanted == np.round(wanted)).all():
        return bool((array == wanted).all())
    slack = dtypes.epsilon(array.dtype) * (1 if array.dtype in dtypes.HALVES else 2)
    return bool((np.abs(array.astype(np.float64) - wanted) <= slack * np.abs(wanted)).all())


def same_array(a: Array, b: Array) -> bool:
    """Equal in type, shape and every bit, so 0.0 is not -0.0."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a is b or a.dtype.kind == "O":
        return a is b or bool((a == b).all())
    left, right = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (a, b))
    block = 1 << 20  # Unequal weights differ early, and no temporary of their size is made.
    starts = range(0, left.size, block)
    return all((left[at : at + block] == right[at : at + block]).all() for at in starts)


def same_attribute(name: str, actual: Any, wanted: Any, node: ir.Node, facts: Facts) -> bool:
    actual, wanted = plain(actual), plain(wanted)
    if actual == wanted:
        return True
    if actual is None or wanted is None or np.shape(actual) != np.shape(wanted):
        return False
    if isinstance(actual[0] if isinstance(actual, tuple) else actual, float):
        return matches_literal(np.array(actual, np.float32), wanted)
    if name in ("axis", "axes") and node.op_type not in ("Unsqueeze", "Flatten", "OneHot"):
        first = node.inputs[0]
        shape = first is not None and facts[first].shape
        return bool(shape and (np.mod(actual, len(shape)) == np.mod(wanted, len(shape))).all())
    return False


def default_attribute(name: str, node: ir.Node, found: Signature | None, facts: Facts) -> Any:
    """What an absent attribute stands for. Raises LookupError if that needs an unknown rank."""
    if found is not None and name in found.defaults:
        return found.defaults[name]
    described = lookup(node.domain, node.op_type)
    try:
        return described and described.implied(name, facts.of_inputs(node))
    except TypeError as error:
        raise LookupError(name) from error


def shown(value: Any) -> str:
    """A number or short array, for a message."""
    if np.size(value) > 8:
        return f"an array of shape {list(np.shape(value))}"
    value = plain(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else "absent" if value is None else str(value)
