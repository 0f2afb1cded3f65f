"""Changing what a model takes and gives: pinning input shapes and choosing outputs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from passlab.core import dims
from passlab.core.errors import InputError, unknown_name
from passlab.graph.editor import Editor
from passlab.graph.shapes import Facts, declared
from passlab.graph.structure import defined_values, use_count
from passlab.ops import Fact

Shapes = Mapping[str, Sequence[int]]

MAX_MADE_UP_BYTES = 1 << 30
# Sizes are for dynamic batches, lengths and image sides. Convolutions over sound need the last.
SMALL_SIZES = (1, 16, 32)
_LARGER_SIZES = ((1, 128, 224), (1, 16_000, 640))


def bind_sizes(inputs: Mapping[str, Fact], shapes: Shapes) -> dict[dims.Dim, int]:
    """Checks shapes against the declared inputs. Returns the size of each named dimension."""
    sizes: dict[dims.Dim, int] = {}
    first_seen: dict[dims.Dim, str] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(unknown_name("input", name, inputs))
        wanted = inputs[name].shape
        if wanted is None:
            continue
        pairs = list(zip(wanted, shape, strict=False))
        fits = all(got >= 0 and (got == want or not isinstance(want, int)) for want, got in pairs)
        if len(wanted) != len(shape) or not fits:
            raise InputError(
                f"Input {name!r} has shape {list(shape)}, but the model takes {dims.text(wanted)}."
            )
        for want, got in pairs:
            if isinstance(want, dims.Sym) and sizes.setdefault(want, got) != got:
                raise InputError(
                    f"Dimension {want} is {got} in input {name!r}, "
                    f"but {sizes[want]} in {first_seen[want]!r}."
                )
            first_seen.setdefault(want, name)
    return sizes


def pin_shapes(model: ir.Model, shapes: Shapes) -> None:
    """Fixes the shapes of inputs, and their named dimensions wherever else those stand."""
    graph = model.graph
    try:
        shapes = {name: tuple(map(operator.index, shape)) for name, shape in shapes.items()}
    except (TypeError, AttributeError) as error:
        raise InputError("`shapes` maps input names to tuples of integers.") from error
    sizes = bind_sizes({str(value.name): declared(value) for value in graph.inputs}, shapes)
    for value in defined_values(graph):
        if value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
        elif value.shape is not None and value.const_value is None:
            pairs = zip(declared(value).shape or (), value.shape, strict=False)
            value.shape = ir.Shape([sizes.get(size, old) for size, old in pairs] or value.shape)


def keep_outputs(editor: Editor, names: Sequence[str] | str) -> None:
    """Trims a model to the named tensors, and to the inputs that they need."""
    graph = editor.ir.graph
    values = {value.name: value for value in defined_values(graph) if value.name}
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not names:
        raise InputError("`outputs` must name at least one tensor.")
    for name in names:
        if name not in values:
            raise InputError(unknown_name("tensor", name, values))
    editor.set_outputs([values[name] for name in names])
    editor.prune([value for node in graph for value in node.outputs])
    unread = [value for value in graph.inputs if not use_count(value)]
    graph.inputs[:] = [value for value in graph.inputs if use_count(value)]
    editor.prune(unread)


def example_shapes(
    inputs: Mapping[str, Fact], sizes: Sequence[int] = SMALL_SIZES
) -> dict[str, tuple[int, ...]]:
    """A shape for each tensor input. `sizes` are for batches, for lengths and for image sides."""
    batch, length, side = sizes
    # A recurrent state has the batch on its second axis.
    leading = (fact.shape[0] for fact in inputs.values() if len(fact.shape or ()) > 1)
    chosen: dict[dims.MaybeDim, int] = dict.fromkeys(leading, batch)

    def size_of(dim: dims.MaybeDim, axis: int, rank: int) -> int:
        if isinstance(dim, int):
            return dim
        guess = batch if axis == 0 and rank > 1 else length
        if rank == 4 and axis:
            guess = 3 if "channel" in repr(dim).lower() else side
        return guess if dim is None else chosen.setdefault(dim, guess)

    # Inputs of higher rank go first, since they tell better what a shared dimension is.
    tensors = [(name, fact.shape or ()) for name, fact in inputs.items() if fact.container is None]
    return {
        name: tuple(size_of(dim, axis, len(shape)) for axis, dim in enumerate(shape))
        for name, shape in sorted(tensors, key=lambda item: -len(item[1]))
    }


def fitting_sizes(model: ir.Model, sizes: Sequence[int] = SMALL_SIZES) -> Sequence[int]:
    """`sizes`, or larger ones if only those leave room for every window and stride."""
    inputs = {str(v.name): declared(v) for v in model.graph.inputs if v.const_value is None}
    if all(fact.is_static or fact.container for fact in inputs.values()):
        return sizes
    misfits = {}
    for tried in (tuple(sizes), *_LARGER_SIZES):
        shapes = example_shapes(inputs, tried)
        given = {name: Fact(inputs[name].dtype, shape) for name, shape in shapes.items()}
        misfits[tried] = len(Facts(model, given).errors)
        if not misfits[tried]:
            break
    # Some nodes may never fit, such as those of a branch that these shapes do not take.
    return min(misfits, key=misfits.__getitem__)


def check_can_make_up(name: str, fact: Fact) -> None:
    if fact.nbytes > MAX_MADE_UP_BYTES:
        raise InputError(f"Input {name!r} would be {fact}. Made-up inputs stop at 1 GiB each.")
