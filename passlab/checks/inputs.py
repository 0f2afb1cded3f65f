"""Seeded inputs that a model accepts: valid token ids, and masks with padding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.core import dims
from passlab.core.errors import InputError, unknown_name
from passlab.graph.interface import SMALL_SIZES, bind_sizes, check_can_make_up, example_shapes
from passlab.graph.model import Model, ModelLike, load
from passlab.graph.shapes import Facts, declared
from passlab.graph.structure import is_op
from passlab.ops import Fact, dtypes
from passlab.ops.facts import Array
from passlab.ops.inference import fact_of_type

Inputs = dict[str, Array]

_KEEPS_VALUES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")
_PICKS_VALUES = ("Slice", "Expand", "Tile", "Gather", "Concat")


class Recipe(NamedTuple):
    """How to make up one set of inputs."""

    sizes: Sequence[int]  # For dynamic batches, lengths and image sides.
    seed: int = 0
    sign: int = 0  # Of all floats, or 0 for both signs.
    scale: float = 1.0
    distinct: bool = False  # Whether dimensions with different names get different sizes.


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The readers of a value's numbers, also where those have been moved around."""
    pending, seen = [value], {value}
    while pending:
        for node, position in pending.pop().uses():
            yield node, position
            is_moved = position == 0 and is_op(node, *_KEEPS_VALUES, *_PICKS_VALUES)
            if is_moved and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def _table_sizes(value: ir.Value, facts: Facts) -> Iterator[int]:
    """The lengths of the tables that this value is used to index."""
    for node, position in _uses(value):
        if position == 1 and is_op(node, "Gather", "GatherElements") and node.inputs[0]:
            shape = facts[node.inputs[0]].shape
            if shape and isinstance(size := shape[node.attributes.get_int("axis", 0)], int):
                yield size


def _expected_numbers(value: ir.Value, facts: Facts) -> list[int]:
    """What a value is tested for, such as a sampling rate. Chance would never hit it."""
    others = (node.inputs[1 - at] for node, at in _uses(value) if is_op(node, "Equal"))
    arrays = (facts[other].constant for other in others if other is not None)
    return sorted({int(array.item()) for array in arrays if array is not None and array.size == 1})


def _padded_mask(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Ones and then zeros in each row. A mask of all ones would hide a rule that drops it."""
    *outer, length = shape or (1,)
    kept = rng.integers(max(length // 2, 1), max(length, 2), (*outer, 1))
    return (np.arange(length) < kept).reshape(shape)


class InputMaker:
    """Makes up inputs for one model."""

    def __init__(self, model: Model, facts: Facts | None = None) -> None:
        self._model, self._facts = model, facts
        self._values = {str(value.name): value for value in model.ir.graph.inputs}
        self._declared = {name: self._element(name, fact) for name, fact in model.inputs.items()}

    @staticmethod
    def _element(name: str, fact: Fact) -> Fact:
        """The fact of a tensor, or of the tensors in a sequence or optional."""
        if fact.container is not None and not fact.container.HasField("map_type"):
            inside = getattr(fact.container, str(fact.container.WhichOneof("value"))).elem_type
            fact = fact_of_type(inside, {})
        if fact.dtype is None:
            raise InputError(f"Cannot make up a value for input {name!r}. Pass `inputs`.")
        return fact

    def check(self, recipe: Recipe) -> None:
        """Raises InputError if an input would be too large."""
        for name, shape in self._shapes(recipe).items():
            check_can_make_up(name, Fact(self._declared[name].dtype, shape))

    def make(self, recipe: Recipe) -> Inputs:
        self.check(recipe)
        rng, shapes, inputs = np.random.default_rng(recipe.seed), self._shapes(recipe), {}
        for name, fact in self._declared.items():
            array = np.asarray(self._contents(name, shapes[name], recipe, rng)).astype(fact.dtype)
            is_sequence = isinstance(self._values[name].type, ir.SequenceType)
            inputs[name] = (
                [array, array[::-1].copy() if array.ndim else array] if is_sequence else array
            )
        return inputs

    def _shapes(self, recipe: Recipe) -> dict[str, tuple[int, ...]]:
        shapes = example_shapes(self._declared, recipe.sizes)
        sizes = bind_sizes(self._declared, shapes)
        if recipe.distinct:
            for dim, size in list(sizes.items()):
                while list(sizes.values()).count(size) > 1:
                    sizes[dim] = size = size + 1
        # A decoder with a cache wants a mask over the cached positions and the new ones.
        cached = [shape[2] for name, shape in shapes.items() if "past" in name and len(shape) == 4]
        new = [f.shape[1] for n, f in self._declared.items() if "ids" in n and len(shapes[n]) == 2]
        for name, fact in self._declared.items():
            total = fact.shape[-1] if fact.shape else None
            if cached and new and "mask" in name and total in sizes and total != new[0]:
                sizes[total] = cached[0] + sizes.get(new[0], new[0] or recipe.sizes[1])
        return {
            name: tuple(map(sizes.get, self._declared[name].shape or (), shape))
            for name, shape in shapes.items()
        }

    def _contents(
        self, name: str, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator
    ) -> Any:
        dtype, words = self._declared[name].dtype, name.lower()
        if dtype.kind == "O":
            return rng.choice(["a", "model", "of", "words"], shape)
        if dtype == dtypes.BOOL and dims.product(shape) == 1:
            # Flags count in binary from one seed to the next, and so go through all settings.
            flags = [each for each, fact in self._declared.items() if fact.dtype == dtypes.BOOL]
            return np.full(shape, ~recipe.seed >> flags.index(name) % 5 & 1)
        if "mask" in words:
            return _padded_mask(rng, shape)
        if dtype == dtypes.BOOL:
            return rng.integers(0, 2, shape)
        if dtype in dtypes.INTEGERS:
            if "len" in words and len(shape) < 2:  # The first is full, and the others are padded.
                length = recipe.sizes[1]
                return np.maximum(length - np.arange(np.prod(shape, dtype=int)), 1).reshape(shape)
            return rng.integers(*self._integer_range(name, dtype, recipe), shape)
        if "scale" in words:
            return rng.uniform(0.5, 1.0, shape)
        numbers = rng.normal(scale=recipe.scale, size=shape)
        return recipe.sign * np.abs(numbers) if recipe.sign else numbers

    def _integer_range(self, name: str, dtype: dtypes.DType, recipe: Recipe) -> tuple[int, int]:
        lowest, highest = dtypes.limits(dtype)
        value, facts = self._values[name], self._facts or Facts(self._model.ir)
        self._facts = facts
        if tables := list(_table_sizes(value, facts)):
            return 0, min(*tables, highest)
        expected = (
            _expected_numbers(value, facts) if self._declared[name].shape in ((), (1,)) else []
        )
        if (turn := recipe.seed % (len(expected) + 1)) < len(expected):
            return expected[turn], expected[turn] + 1
        if dtype.itemsize == 1:
            return lowest, highest + 1
        # Nothing says what is valid. Most recipes play safe, and one tries both signs.
        return (1, 4) if recipe.sign > 0 else (max(lowest, -9), 10) if recipe.sign else (0, 2)

    def overriding(self, inputs: Inputs) -> Iterator[Inputs]:
        """The same inputs, with other values for the initializers that a caller may override."""
        rng, changed = np.random.default_rng(0), {}
        for name, value in self._values.items() if self._model.ir.ir_version >= 4 else ():
            default = None if value.const_value is None else value.const_value.numpy()
            if default is not None and default.dtype in dtypes.FLOATS:
                other = default * rng.uniform(0.5, 0.9, default.shape) + 0.1 * (default == 0)
                changed[name] = np.asarray(other).astype(default.dtype)
            elif default is not None and default.dtype == dtypes.BOOL:
                changed[name] = np.asarray(~default)
        if changed:
            yield {**inputs, **changed}


def example_inputs(model: ModelLike, sizes: Sequence[int] = SMALL_SIZES, seed: int = 0) -> Inputs:
    """`sizes` are for dynamic batches, lengths and image sides."""
    return InputMaker(load(model)).make(Recipe(sizes, seed))


def given_inputs(model: Model, inputs: Any) -> list[Inputs]:
    """Checks a user's inputs, a dict or a list of dicts, and gives them the model's types."""
    cases = [inputs] if isinstance(inputs, Mapping) else inputs
    if not (isinstance(cases, Sequence) and cases and all(isinstance(c, Mapping) for c in cases)):
        raise InputError("`inputs` is a dict of arrays by input name, or a list of such dicts.")
    facts = {str(value.name): declared(value) for value in model.ir.graph.inputs}

    def typed(name: str, value: Any) -> Any:
        if name not in facts:
            raise InputError(unknown_name("input", name, facts))
        if facts[name].dtype is None:
            return value
        array = np.asarray(value)
        bind_sizes(facts, {name: array.shape})
        return array.astype(facts[name].dtype, copy=False)

    checked = [{name: typed(name, value) for name, value in case.items()} for case in cases]
    for case in checked:
        if missing := [name for name in model.inputs if name not in case]:
            raise InputError(f"Input {missing[0]!r} is missing from `inputs`.")
    return checked
