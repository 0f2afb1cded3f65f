"""Plausible axes, targets and other parameters, for building graphs from patterns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.checks.operands import kernel_shape
from passlab.checks.sites import TYPES, Site, by_names

_END = 2**63 - 1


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
PARAMETERS: dict[str, Callable[[Site], Any]] = by_names(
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
        "kernel_shape": kernel_shape,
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


def parameter_maker(op_type: str, name: str) -> Callable[[Site], Any] | None:
    return PARAMETERS.get(f"{op_type}.{name}") or PARAMETERS.get(name)
