"""What each operator wants of its operands and parameters, for building graphs from patterns.

These are guesses that are mostly right. A graph that turns out invalid is dropped.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from passlab.checks.choices import Choices

T = TypeVar("T")
Shape = tuple[int, ...]

_SIZES = (1, 2, 3, 4, 6)
_END = 2**63 - 1
TYPES = tuple(map(np.dtype, ("f4", "i8", "f2", "f8", "i4", "?", "u1", "i1")))


class Site:
    """One operator of a pattern, while its node is being made up.

    `target` is the shape that its reader would like, `shapes` are those of the operands so far,
    and `given` has the parameters so far. `earlier` has the last value of each parameter.
    """

    def __init__(
        self, choices: Choices, key: Any, op_type: str, target: Shape, earlier: dict[str, Any]
    ) -> None:
        self.choices, self.key, self.op_type = choices, key, op_type
        self.target, self.earlier = target, earlier
        self.shapes: list[Shape] = []
        self.given: dict[str, Any] = {}
        self.outputs = 1

    def pick(self, label: Any, options: Sequence[T], usual: int = 0) -> T:
        return self.choices.pick((self.key, label), options, usual)

    def size(self, label: Any) -> int:
        """Sizes are often equal, which lets a wrong axis get as far as wrong numbers."""
        common = self.choices.pick("size", _SIZES, 2)
        return self.pick(label, _SIZES, _SIZES.index(common))

    def with_rank(self, shape: Shape, rank: int) -> Shape:
        added = (self.size(("size", axis)) for axis in range(len(shape), rank))
        return (*added, *shape)[-rank:] if rank else ()

    def any_shape(self, label: str = "") -> Shape:
        rank = self.pick(f"{label}rank", (0, 1, 2, 3, 4, 2, 4, 5), 3)
        return tuple(self.size((label, axis)) for axis in range(rank))

    def each(self, label: str, count: int, options: Sequence[T], usual: int = 0) -> list[T]:
        return [self.pick((label, i), options, usual) for i in range(count)]

    def get(self, name: str, default: Any) -> Any:
        return default if self.given.get(name) is None else self.given[name]

    @property
    def shape(self) -> Shape:
        return self.shapes[0] if self.shapes else self.target

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spatial(self) -> int:
        return self.rank - 2


def broadcastable(site: Site, shape: Shape, label: Any) -> Shape:
    """A shape that broadcasts with `shape`, and may enlarge it."""
    axis = site.pick((label, "axis"), range(len(shape) or 1), 1)
    along = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    flat = tuple(1 if i == axis else size for i, size in enumerate(shape))
    larger = (site.size((label, "outer")), *shape)
    options = [(), shape, shape[-1:], along[axis:], along, flat, (1,), (1,) * (len(shape) + 1)]
    return site.pick((label, "broadcast"), [*options, larger], int(not site.shapes))


def _elementwise(site: Site, position: int) -> Shape:
    if site.op_type in ("Clip", "Dropout") and position:
        return ()
    try:
        shape = np.broadcast_shapes(site.target, *site.shapes)
    except ValueError:
        shape = site.shapes[-1]
    if position == 0 and site.pick("whole", (True, True, True, False)):
        return shape
    return broadcastable(site, shape, position)


def _matmul(site: Site, position: int) -> Shape:
    target = site.with_rank(site.target, max(len(site.target), 2))
    if position == 0:
        return (*target[:-1], site.size("inner"))[site.pick("vector", (0,) * 7 + (-1,)) :]
    if position > 1:
        return ()
    inner, matrix = site.shape[-1], (site.shape[-1], target[-1])
    return site.pick("batch", (matrix, (*site.shape[:-2], *matrix), (inner,), (2, *matrix)))


def _gemm(site: Site, position: int) -> Shape:
    rows, columns = site.with_rank(site.target, 2)
    if position == 0:
        return rows, site.size("inner")
    rows, inner = site.shape[:: -1 if site.get("transA", 0) else 1]
    if position == 1:
        return (columns, inner) if site.get("transB", 0) else (inner, columns)
    return site.pick("bias", ((columns,), (), (rows, columns), (rows, 1), (1, columns)))


def _image(site: Site) -> Shape:
    lists = (site.get(name, ()) for name in ("kernel_shape", "strides", "dilations"))
    spatial = max(map(len, lists)) or len(site.get("pads", ())) // 2
    spatial = spatial or site.pick("spatial", (1, 2), 1)
    if len(site.target) == spatial + 2 and min(site.target[2:]) > 2:
        return site.target
    channels = site.size("channels") * site.get("group", 1)
    return (site.pick("batch", (1, 2)), channels, *site.each("side", spatial, (3, 4, 6), 1))


def _kernel(site: Site) -> list[int]:
    return site.get("kernel_shape", None) or site.each("kernel", site.spatial, (1, 2, 3))


def _convolution(site: Site, position: int) -> Shape:
    if position == 0:
        return _image(site)
    group, channels, each = site.get("group", 1), site.shape[1], site.size("filters")
    if position > 1:
        return (group * each,) if site.op_type != "ConvInteger" else ()
    if site.op_type == "ConvTranspose":
        return (channels, each, *_kernel(site))
    return (group * each, channels // group, *_kernel(site))


def _per_channel(site: Site, position: int) -> Shape:
    rank = 2 + (site.op_type != "BatchNormalization")
    return site.shape[1:2] if position else site.with_rank(site.target, max(site.rank, rank))


def _per_row(site: Site, position: int) -> Shape:
    return site.shape[site.get("axis", -1) :] if position else _not_scalar(site, 0)


def _quantized(site: Site, position: int) -> Shape:
    if position == 0:
        return site.target
    return site.pick("per axis", ((), site.shape[site.get("axis", 1) :][:1]))


def _concat(site: Site, position: int) -> Shape:
    if position == 0:
        return _not_scalar(site, 0)
    shape = list(site.shape)
    shape[site.get("axis", 0)] = site.size(position)
    return tuple(shape)


def _transpose(site: Site, position: int) -> Shape:
    perm = site.get("perm", None)
    if perm is None:
        return site.target
    target = site.with_rank(site.target, len(perm))
    return tuple(target[axis] for axis in np.argsort(perm))


def _with_ones(site: Site, position: int) -> Shape:
    shape = _not_scalar(site, 0)
    ones = {axis % len(shape) for axis in site.get("axes", ())}
    ones = ones or {site.pick("one", range(len(shape))), site.pick("two", range(len(shape)))}
    return tuple(1 if axis in ones else size for axis, size in enumerate(shape))


def _not_scalar(site: Site, position: int) -> Shape:
    axes = [*site.get("axes", ()), site.get("axis", 0)]
    least = max(axis + 1 if axis >= 0 else -axis for axis in axes)
    return site.shape if position else site.with_rank(site.target, max(site.rank, least))


def _unrelated(site: Site, position: int) -> Shape:
    return site.pick("source", (site.target, site.any_shape("source")))


def _attention(site: Site, position: int) -> Shape:
    if position == 3:
        return site.shape[2], site.shape[2]
    return site.shape if position else site.with_rank(site.target, 4)


def _by_names(table: dict[str, T]) -> dict[str, T]:
    return {name: item for names, item in table.items() for name in names.split()}


_POOLS = "MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool Resize LRN"
OPERANDS: dict[str, Callable[[Site, int], Shape]] = _by_names(
    {
        "MatMul MatMulInteger": _matmul,
        "Gemm": _gemm,
        "Conv ConvTranspose ConvInteger": _convolution,
        _POOLS: lambda site, _: _image(site),
        "DepthToSpace SpaceToDepth": lambda site, _: (site.size("batch"), 4, 2, 4),
        "BatchNormalization InstanceNormalization GroupNormalization": _per_channel,
        "LayerNormalization RMSNormalization": _per_row,
        "QuantizeLinear DequantizeLinear": _quantized,
        "Concat": _concat,
        "Transpose": _transpose,
        "Squeeze": _with_ones,
        "Reshape Shape Size": _unrelated,
        "Expand": lambda site, _: broadcastable(site, site.target, "source"),
        "Unsqueeze": lambda site, _: site.target[site.pick("source", (0, 1)) :],
        "Attention": _attention,
    }
)


def operand_shape(site: Site, position: int, has_axis: bool) -> Shape:
    return OPERANDS.get(site.op_type, _not_scalar if has_axis else _elementwise)(site, position)


def _axis(site: Site) -> int:
    rank = site.rank + (site.op_type == "OneHot")
    return site.pick("axis", [-1, *range(rank), *range(-rank, -1)])


def _axes(site: Site) -> list[int]:
    count = site.pick("count", (1, 2, 3))
    rank = site.rank + count * (site.op_type == "Unsqueeze")
    free = [a for a in range(rank) if site.op_type != "Squeeze" or site.shape[a] == 1]
    count = len(site.get("starts", ())) or min(count, len(free))
    axes = [free.pop(site.pick(("axes", i), range(-1, len(free) - 1))) for i in range(count)]
    axes = site.pick("order", (sorted(axes), axes))
    return [axis - rank for axis in axes] if site.pick("negative", (False, True)) else axes


def _perm(site: Site) -> list[int]:
    axes = list(range(site.rank))
    before = site.earlier.get("perm", ())
    inverse = np.argsort(before).tolist() if len(before) == site.rank else None
    options = [[*axes[:-2], *axes[-2:][::-1]], axes, axes[::-1]]
    if site.rank > 2:
        options += [[0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]], [0, 2, 1, *axes[3:]]]
    if inverse is not None:
        options += [inverse] * 3
    shuffled = list(site.pick("shuffle", list(itertools.permutations(axes[:6]))))
    return site.pick("perm", [*options, shuffled, shuffled], len(options))


def _reshaped(site: Site) -> list[int]:
    shape, total = list(site.shape), math.prod(site.shape)
    factor = next((n for n in (2, 3) if shape and shape[-1] % n == 0), 1)
    split = [*shape[:-1], factor, math.prod(shape[-1:]) // factor]
    merged = [math.prod(shape[:-1]), *shape[-1:]]
    options = [[total], shape, merged, split, shape[::-1], [1, *shape], [*shape, 1]]
    if math.prod(site.target) == total:
        options.insert(0, list(site.target))
    if math.prod(before := site.earlier.get("reshaped", ())) == total:
        options += [list(before)] * 2
    site.earlier["reshaped"] = shape
    result = site.pick("result", options)
    spelling = site.pick("spelling", ("", "", "copy", "rest", "copy rest"))
    if "copy" in spelling and shape:
        result = [0, *result[1:]] if result[:1] == shape[:1] else [0, total // shape[0]]
    return [*result[:-1], -1] if "rest" in spelling and result else result


def _bounds(label: str, options: Sequence[int]) -> Callable[[Site], list[int]]:
    def make(site: Site) -> list[int]:
        known = (site.get(name, ()) for name in ("axes", "starts", "ends", "steps"))
        count = max(map(len, known)) or min(site.pick("count", (1, 2)), site.rank)
        backwards = {"starts": -1, "ends": -_END, "steps": -1}[label]
        if site.pick("backwards", (False,) * 5 + (True,)):
            return [backwards] * count
        return site.each(label, count, options)

    return make


def _padding(site: Site) -> list[int]:
    count = len(site.get("axes", ())) or site.rank
    outer = site.pick("outer", (2, 0)) * (count > 2)
    halves = ([0] * outer + site.each(end, count - outer, (0, 1, 2, -1), 1) for end in "ab")
    return [amount for half in halves for amount in half]


def _indices(site: Site) -> Any:
    size = site.shape[site.get("axis", 0)]
    shape = site.pick("indices", ((), (1,), (2,), (size,), (2, 2)))
    shape = site.shape if site.op_type.endswith("Elements") else shape
    first, step = site.pick("first", range(size)), site.pick("step", (1, 0, -1))
    indices = (first + step * np.arange(math.prod(shape))).reshape(shape) % size
    return np.asarray(indices - size * site.pick("negative", (0, 0, 1)))


def _split(site: Site) -> list[int]:
    size = site.shape[site.get("axis", 0)]
    part = site.pick("part", (size // site.outputs, 1))
    return [part] * (site.outputs - 1) + [size - part * (site.outputs - 1)]


def _expanded(site: Site) -> list[int]:
    grown = [site.size(("grown", i)) if n == 1 else n for i, n in enumerate(site.shape)]
    return site.pick("shape", (list(site.shape), grown, [2, *grown], [1], list(site.target)), 1)


def _one_of(*options: Any) -> Callable[[Site], Any]:
    return lambda site: site.pick(("option", len(site.given)), options)


def _per_side(*options: int, ends: int = 1) -> Callable[[Site], list[int]]:
    return lambda site: site.each(f"side {len(site.given)}", ends * site.spatial, options)


_FLAGS = "keepdims transA transB allowzero count_include_pad ceil_mode noop_with_empty_axes"
# By "Operator.parameter", or else by "parameter". None leaves it out.
PARAMETERS: dict[str, Callable[[Site], Any]] = _by_names(
    {
        "axis": _axis,
        "axes": _axes,
        "perm": _perm,
        "Reshape.shape": _reshaped,
        "Expand.shape": _expanded,
        "ConstantOfShape.input": lambda site: list(site.target),
        "ConstantOfShape.value": _one_of(*(np.array([n], "f4") for n in (1, 0, 2)), np.array([1])),
        "repeats": lambda site: site.each("repeats", site.rank, (1, 2)),
        "starts": _bounds("starts", (0, 1, -1, -2)),
        "ends": _bounds("ends", (_END, 1, 2, 3, -1)),
        "steps": _bounds("steps", (1, 1, 2)),
        "Shape.start Shape.end": _one_of(None, 0, 1, -1, 2),
        "Pad.pads": _padding,
        "Pad.mode": _one_of("constant", "edge", "reflect"),
        "Pad.constant_value Pad.value": _one_of(0.0, 1.0, -1.0),
        "pads": _per_side(0, 1, ends=2),
        "strides dilations": _per_side(1, 2),
        "kernel_shape": _kernel,
        "auto_pad": _one_of(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"),
        "group num_groups": lambda site: site.pick("group", (1, site.shape[1])),
        "indices": _indices,
        "split": _split,
        "num_outputs": lambda site: None if site.get("split", None) else site.outputs,
        "to": _one_of(*(int(ir.DataType.from_numpy(dtype)) for dtype in TYPES)),
        "scales": lambda site: [1.0, 1.0, *site.each("scales", site.spatial, (1.0, 2.0))],
        "Resize.mode": _one_of("nearest", "linear"),
        "DepthToSpace.mode": _one_of("DCR", "CRD"),
        "blocksize": _one_of(2),
        "TopK.K": _one_of([1], [2]),
        "Trilu.k": _one_of(0, 1, -1),
        "approximate": _one_of("none", "tanh"),
        "epsilon": _one_of(1e-5, 1e-12, 0.1),
        "ratio": _one_of(0.5, 0.0),
        "Dropout.training_mode": _one_of(False, False, True),
        "alpha beta gamma": _one_of(1.0, 0.5, 2.0, 0.0, -1.0, 1 / 6),
        "equation": _one_of("ij,jk->ik", "...ij,...jk->...ik", "...ij,...kj->...ik", "ij->ji"),
        f"{_FLAGS} upper largest fmod exclusive reverse is_causal": _one_of(1, 0),
        "roi sizes": _one_of(None),
    }
)
# Operands that make sense only above zero.
POSITIVE = frozenset({"input_var", "var", "x_scale", "y_scale"})


def parameter_maker(op_type: str, name: str) -> Callable[[Site], Any] | None:
    return PARAMETERS.get(f"{op_type}.{name}") or PARAMETERS.get(name)
