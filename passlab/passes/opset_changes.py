"""The changes between opsets that cannot be read from the schemas, as two tables.

A row is called for a node that crosses the opset in which its operator changed. It edits the node
in place and returns None, or returns a replacement in the new opset, or declines.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from passlab.core import dims
from passlab.graph.structure import use_count
from passlab.graph.weights import tensor_of
from passlab.ops import dtypes
from passlab.ops.base import axis_of
from passlab.ops.creation import constant_array
from passlab.passes.padding import Padding
from passlab.passes.settings import EditableSite, attributes
from passlab.passes.sizes import divided, shape_of, size_of
from passlab.rewrite.terms import Declined, Tensor, op, require

Change = Callable[[EditableSite], Any]
Table = dict[str, list[tuple[int, Change]]]
RAISING: Table = {}
LOWERING: Table = {}

_SOFTMAXES = "Softmax LogSoftmax Hardmax"
_REDUCTIONS = " ".join(
    f"Reduce{name}"
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _at(table: Table, version: int, op_types: str) -> Callable[[Change], Change]:
    def register(change: Change) -> Change:
        for op_type in op_types.split():
            rows = [*table.get(op_type, ()), (version, change)]
            table[op_type] = sorted(rows, key=lambda row: row[0], reverse=table is LOWERING)
        return change

    return register


@_at(RAISING, 7, "Add Sub Mul Div Pow And Or Xor Equal Greater Less Gemm")
def _broadcast_from_the_end(old: EditableSite) -> Any:
    axis = old["axis"] if old["broadcast"] else None
    old.drop("broadcast", "axis")
    a, b = old.input(0), old.input(1)
    if axis is None or not (missing := a.rank - axis_of(axis, a.rank) - b.rank):
        return None
    aligned = op.Unsqueeze(b, axes=list(range(b.rank, b.rank + missing)))
    return getattr(op, old.node.op_type)(a, aligned)


@_at(RAISING, 7, "PRelu")
def _slope_for_each_channel(old: EditableSite) -> Any:
    x, slope = old.input(0), old.input(1)
    if slope.rank != 1 or x.rank < 3 or slope.shape == (1,):
        return None
    return op.PRelu(x, op.Unsqueeze(slope, axes=list(range(1, x.rank - 1))))


@_at(RAISING, 7, "BatchNormalization Dropout")
def _drop_is_test(old: EditableSite) -> None:
    old.drop("is_test")


@_at(RAISING, 9, "Scan")
def _refuse_batched_scan(old: EditableSite) -> None:
    raise Declined("Scan had a batch axis before opset 9")


@_at(RAISING, 10, "Dropout")
@_at(LOWERING, 10, "Dropout")
@_at(RAISING, 14, "BatchNormalization")
def _only_the_first_output(old: EditableSite) -> None:
    require(not any(map(use_count, old.node.outputs[1:])), "its further outputs have changed")
    old.node.resize_outputs(1)


@_at(RAISING, 10, "TopK")
def _k_as_input(old: EditableSite) -> None:
    old.set_input(1, np.array([old["k"]], np.int64))
    old.drop("k")


@_at(LOWERING, 10, "TopK")
def _k_as_attribute(old: EditableSite) -> None:
    old["k"] = old["K"][0]
    old.set_input(1, None)


@_at(LOWERING, 10, "Slice")
def _drop_steps(old: EditableSite) -> None:
    require(set(old["steps"] or ()) <= {1}, "steps need opset 10")
    old.set_input(4, None)


def _resize(old: EditableSite, x: Any, scales: Any, rounding: str) -> Any:
    mode = old["mode"]
    if old.graph.opset == 10:
        return op.Resize(x, scales, mode=mode)
    roi = np.zeros(0, np.float32) if old.graph.opset < 13 else None
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return op.Resize(x, roi, scales, mode=mode, **settings)


@_at(RAISING, 10, "Upsample")
def _upsample_as_resize(old: EditableSite) -> Any:
    return _resize(old, old.input(), old.input(1) or np.float32(old["scales"]), "floor")


@_at(RAISING, 11, "Resize")
def _state_coordinates(old: EditableSite) -> Any:
    """Runtimes round the nearest position down when enlarging, and up when shrinking."""
    x, scales = old.input(0), old.input(1)
    if old["mode"] != "nearest" or (scales.constant is not None and scales.constant.min() >= 1):
        return _resize(old, x, scales, "floor")
    if scales.constant is not None and scales.constant.max() <= 1:
        return _resize(old, x, scales, "ceil")
    return _resize(old, _resize(old, x, op.Min(scales, 1), "ceil"), op.Max(scales, 1), "floor")


@_at(LOWERING, 11, "Resize")
def _imply_coordinates(old: EditableSite) -> Any:
    x, scales, mode = old.input(0), old.input(2), old["mode"]
    require(old.input(3) is None, "sizes need opset 11")
    fits = mode == "linear" or (mode == "nearest" and old["nearest_mode"] == "floor")
    fits &= old["coordinate_transformation_mode"] == "asymmetric" and min(old["scales"]) >= 1
    require(fits, "its kind of interpolation needs opset 11")
    return (op.Resize if old.graph.opset == 10 else op.Upsample)(x, scales, mode=mode)


@_at(RAISING, 13, "Resize")
def _drop_placeholders(old: EditableSite) -> None:
    retired = old["coordinate_transformation_mode"] == "tf_half_pixel_for_nn"
    require(not retired, "tf_half_pixel_for_nn was removed in opset 13")
    if old.input(3) is not None:
        old.set_input(2, None)


@_at(LOWERING, 13, "Resize")
def _add_placeholders(old: EditableSite) -> None:
    for position in (1, 2):
        if old.input(position) is None:
            old.set_input(position, np.zeros(0, np.float32))


@_at(RAISING, 11, "Scatter")
@_at(LOWERING, 11, "ScatterElements")
def _rename_scatter(old: EditableSite) -> Any:
    require(old["reduction"] in (None, "none"), "a reduction needs opset 16")
    scatter = op.Scatter if old.graph.opset < 11 else op.ScatterElements
    x = old.input()
    return scatter(x, old.input(1), old.input(2), axis=axis_of(old["axis"], x.rank))


@_at(RAISING, 11, "Pad")
def _fill_as_input(old: EditableSite) -> None:
    if old["value"]:
        old.set_input(2, np.asarray(old["value"], old.input().dtype))
    old.drop("value")


@_at(LOWERING, 11, "Pad")
def _fill_as_attribute(old: EditableSite) -> None:
    old["value"] = float(Padding.of(old.node, old.graph).fill)
    old.set_input(2, None)


@_at(LOWERING, 18, "Pad")
def _pad_every_axis(old: EditableSite) -> None:
    if old.input(3) is not None:
        old.set_input(1, np.array(Padding.of(old.node, old.graph).pads, np.int64))
        old.set_input(3, None)


@_at(LOWERING, 11, "Gemm")
def _add_bias(old: EditableSite) -> None:
    if old.input(2) is None:
        old.set_input(2, np.zeros(1, old.input().dtype))


@_at(LOWERING, 29, "Gemm")
def _multiply_matrices_only(old: EditableSite) -> Any:
    a, b, c = map(old.input, range(3))
    if a.rank == 2:
        return None
    if old["transA"] and a.rank > 1:
        a = op.Transpose(a, perm=[*range(a.rank - 2), a.rank - 1, a.rank - 2])
    product = a @ (op.Transpose(b, perm=[1, 0]) if old["transB"] else b) * old["alpha"]
    return product if c is None or not old["beta"] else product + c * old["beta"]


@_at(LOWERING, 11, f"{_SOFTMAXES} {_REDUCTIONS} ReduceSum ArgMax ArgMin TopK Compress OneHot")
@_at(LOWERING, 11, "Concat Split Slice Gather Flatten Squeeze Unsqueeze")
def _count_axes_from_the_front(old: EditableSite) -> None:
    kind = old.node.op_type
    for name in ("axis", "axes"):
        given = old[name]
        if given is not None and np.min(given, initial=0) < 0:
            added = len(given) if kind == "Unsqueeze" else int(kind == "OneHot")
            old[name] = (np.asarray(given) % (old.input().rank + added)).tolist()
    if kind == "Gather" and old.input(1).constant is not None:
        indices = old.input(1).constant
        if (indices < 0).any():
            size = old.input().shape[old["axis"]]
            require(isinstance(size, int), "negative indices need opset 11")
            old.set_input(1, indices % size)


@_at(LOWERING, 12, "Constant")
def _constant_as_tensor(old: EditableSite) -> None:
    if (array := constant_array(old.node)) is not None:
        old.drop(*old.node.attributes)
        old["value"] = tensor_of(array)


@_at(LOWERING, 12, "Dropout")
def _drop_training_mode(old: EditableSite) -> None:
    require(not old["training_mode"], "training mode needs opset 12")
    old.drop("seed")
    old.set_input(2, None)
    old.set_input(1, None)


@_at(LOWERING, 12, "Pow")
def _cast_exponent(old: EditableSite) -> Any:
    x, y = old.input(0), old.input(1)
    return None if x.dtype == y.dtype else x ** op.Cast(y, to=x.dtype)


@_at(LOWERING, 12, "Max Min")
def _select_integers(old: EditableSite) -> Any:
    result, *others = map(old.input, range(len(old.node.inputs)))
    if result.fact.dtype not in dtypes.INTEGERS:
        return None
    for x in others:
        result = op.Where(x > result if old.node.op_type == "Max" else x < result, x, result)
    return result


@_at(RAISING, 13, _SOFTMAXES)
def _flatten_explicitly(old: EditableSite) -> Any:
    """Before opset 13 these work on all axes from `axis` on, taken together."""
    x, axis = old.input(), old["axis"]
    if axis == -1 or (x.fact.shape is not None and set(x.shape[axis:][1:]) <= {1}):
        old["axis"] = axis
        return None
    rows = getattr(op, old.node.op_type)(op.Flatten(x, axis=axis), axis=-1)
    return op.Reshape(rows, op.Shape(x), allowzero=int(old.graph.opset >= 14))


@_at(LOWERING, 13, _SOFTMAXES)
def _move_axis_last(old: EditableSite) -> Any:
    x, axis = old.input(), old["axis"]
    if axis == -1 or set(x.shape[axis:][1:]) <= {1}:
        old["axis"] = axis
        return None
    swap = list(range(x.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    rows = getattr(op, old.node.op_type)(op.Transpose(x, perm=swap), axis=x.rank - 1)
    return op.Transpose(rows, perm=swap)


@_at(LOWERING, 13, "QuantizeLinear DequantizeLinear")
def _quantize_per_tensor(old: EditableSite) -> None:
    require(set(old.input(1).shape) <= {1}, "a scale for each channel needs opset 13")
    old.drop("axis")


@_at(LOWERING, 13, "ReduceSum")
@_at(LOWERING, 18, _REDUCTIONS)
def _drop_empty_axes(old: EditableSite) -> Any:
    if not old["axes"] and old["noop_with_empty_axes"]:
        x, kind = old.input(), old.node.op_type.removeprefix("Reduce")
        alone = {"L1": op.Abs(x), "L2": op.Abs(x), "LogSum": op.Log(x), "SumSquare": x * x}
        return alone.get(kind, x)
    old.drop("noop_with_empty_axes")
    return None


@_at(LOWERING, 14, "Reshape")
def _drop_allowzero(old: EditableSite) -> None:
    if old["allowzero"]:
        target = old.input(1).fact
        sizes = target.contents().tolist() if target.is_small else [None]
        require(all(size != 0 and dims.is_named(size) for size in sizes), "a size may be zero")
        old.drop("allowzero")


@_at(LOWERING, 15, "Shape")
def _slice_shape(old: EditableSite) -> Any:
    start, end = old["start"], old["end"]
    if not start and end is None:
        return None
    end = np.iinfo(np.int64).max if end is None else end
    return op.Slice(op.Shape(old.input()), starts=[start], ends=[end])


@_at(RAISING, 16, "RoiAlign")
def _state_roi_coordinates(old: EditableSite) -> None:
    old["coordinate_transformation_mode"] = "output_half_pixel"


@_at(LOWERING, 16, "RoiAlign")
def _imply_roi_coordinates(old: EditableSite) -> None:
    name = "coordinate_transformation_mode"
    require(old[name] == "output_half_pixel", "half_pixel needs opset 16")
    old.drop(name)


@_at(LOWERING, 18, "OptionalHasElement OptionalGetElement")
def _take_optionals_only(old: EditableSite) -> None:
    require(old.input() and old.input().fact.container, "a plain tensor or none needs opset 18")


@_at(RAISING, 18, "Split")
def _count_outputs(old: EditableSite) -> None:
    if old.input(1) is None and not old["split"]:
        old["num_outputs"] = len(old.node.outputs)


@_at(LOWERING, 18, "Split")
def _state_uneven_parts(old: EditableSite) -> Any:
    x, axis, count = old.input(), old["axis"], old["num_outputs"]
    old.drop("num_outputs")
    if not count or dims.exact_quotient(x.shape[axis], count) is not None:
        return None
    size = size_of(x, axis)
    part = divided(size + (count - 1), count)
    parts = shape_of(*[part] * (count - 1), size - part * (count - 1))
    return op.Split(x, split=parts, axis=axis_of(axis, x.rank)).outputs(count)


@_at(RAISING, 20, "DFT")
@_at(LOWERING, 20, "DFT")
def _state_dft_axis(old: EditableSite) -> None:
    old["axis"] = -2 if old["axis"] is None else old["axis"]


@_at(RAISING, 20, "GridSample")
def _rename_grid_mode(old: EditableSite) -> None:
    old["mode"] = _GRID_MODES.get(old["mode"], old["mode"])


@_at(LOWERING, 20, "GridSample")
def _sample_images_only(old: EditableSite) -> None:
    require(old.input().rank == 4, "ranks other than 4 need opset 20")
    old["mode"] = {new: name for name, new in _GRID_MODES.items()}.get(old["mode"], old["mode"])


@_at(RAISING, 21, "GroupNormalization")
def _scale_each_channel(old: EditableSite) -> Any:
    """Opset 18 has a scale and a bias for each group."""
    x = old.input()
    repeats = shape_of(1, divided(size_of(x, 1), old["num_groups"]))

    def repeated(vector: Tensor) -> Any:
        return op.Reshape(op.Expand(op.Reshape(vector, [-1, 1]), repeats), [-1])

    scale, bias = repeated(old.input(1)), repeated(old.input(2))
    return op.GroupNormalization(x, scale, bias, **attributes(old.node))


@_at(LOWERING, 28, "Mod")
def _floor_integers_only(old: EditableSite) -> None:
    require(old["fmod"] or old.input().dtype in dtypes.INTEGERS, "floats need fmod=1 or opset 28")


@_at(RAISING, 29, "HammingWindow")
def _state_coefficients(old: EditableSite) -> None:
    old["alpha"], old["beta"] = 25 / 46, 21 / 46


@_at(LOWERING, 29, "HammingWindow")
def _imply_coefficients(old: EditableSite) -> None:
    same = np.allclose([old["alpha"], old["beta"]], [25 / 46, 21 / 46], rtol=1e-6)
    require(same, "its coefficients need opset 29")
    old.drop("alpha", "beta")


# For attributes that have gained values: the opset in which each became valid.
NEW_VALUES: dict[tuple[str, str], dict[str, int]] = {
    ("Pad", "mode"): {"wrap": 19},
    ("Resize", "coordinate_transformation_mode"): {"half_pixel_symmetric": 19},
    ("ScatterElements", "reduction"): {"max": 18, "min": 18, "mean": 29},
    ("ScatterND", "reduction"): {"max": 18, "min": 18, "mean": 29},
}
