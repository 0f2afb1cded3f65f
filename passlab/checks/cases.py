"""Chooses the inputs on which two models are compared: those that the first one can run."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import psutil

from passlab.checks.agreement import is_float
from passlab.checks.inputs import InputMaker, Inputs, Recipe
from passlab.checks.oracle import Oracle, runtimes_for
from passlab.core.errors import DeviceError, InputError
from passlab.graph.model import Model
from passlab.graph.shapes import Facts
from passlab.graph.structure import describe, is_op
from passlab.ops import Fact

# Each row gives one case, from the first recipe that works. Sizes of 1 hide wrong broadcasts, but
# are where shapes go wrong. Some models need positive numbers, or images of the usual size.
_RECIPES = (
    (
        Recipe((2, 13, 64)),
        Recipe((2, 13, 64), sign=1),
        Recipe((1, 128, 224)),
        Recipe((1, 4096, 640)),
    ),
    (Recipe((1, 1, 32), 1, sign=1), Recipe((1, 5, 96), 1, sign=1), Recipe((1, 16000, 256), 1)),
    (Recipe((3, 6, 32), 2, scale=3, distinct=True), Recipe((3, 6, 32), 2), Recipe((3, 32, 224), 2)),
    (Recipe((1, 8, 32), 3, sign=-1),),
)
# How many more recipes are tried while an If has taken only one of its branches.
_SEARCH = 24
# The larger recipes are meant for sound and images. Attention over as many tokens would fill any
# memory, so they may exceed an accepted case, and fill the model's tensors, only this much.
_SMALL_SIZE, _MOST_GROWTH, _MOST_BYTES = 64, 64, 4 << 30


class Case(NamedTuple):
    inputs: Inputs
    outputs: Inputs


class Cases(list[Case]):
    """Inputs for a model, with its outputs on `runtime`. `notes` says what they leave untested."""

    def __init__(
        self, model: Model, facts: Facts, given: list[Inputs] | None, runtime: str
    ) -> None:
        self.runtime, self._model, self._facts = runtime, model, facts
        self.notes: list[str] = []
        branching = (node for node in model.ir.graph if is_op(node, "If"))
        self._conditions = {str(n.inputs[0].name): n for n in branching if n.inputs[0]}
        self._taken: set[tuple[str, bool]] = set()
        self._names = list(model.outputs)
        self._oracle = Oracle(model, runtime, exposed=self._conditions)
        if given is None:
            self._make_up(InputMaker(model, facts))
        else:
            for inputs in given:
                self._add(inputs, self._oracle(inputs))
        del self._oracle, self._facts
        for name, outcome in self._untaken():
            branch, node = "then" if outcome else "else", self._conditions[name]
            self.notes.append(f"No input took the {branch} branch of If {node.name or name!r}.")

    def _outcomes(self, tensors: Inputs) -> set[tuple[str, bool]]:
        return {(name, bool(tensors[name].all())) for name in self._conditions if name in tensors}

    def _untaken(self) -> list[tuple[str, bool]]:
        opposites = {(name, not outcome) for name, outcome in self._taken}
        return sorted(opposites - self._taken)

    def _add(self, inputs: Inputs, results: Inputs) -> None:
        self._taken |= self._outcomes({**inputs, **results})
        self.append(Case(inputs, {name: results[name] for name in self._names}))

    def _accepted(self, candidates: Iterator[Inputs]) -> Iterator[tuple[Inputs, Inputs]]:
        for inputs in candidates:
            try:
                yield inputs, self._oracle(inputs)
            except DeviceError as error:
                self._refusal = error

    def _make_up(self, maker: InputMaker) -> None:
        maker.check(_RECIPES[0][0])
        for recipes in _RECIPES:
            tried = []
            for inputs, results in self._accepted(self._affordable(maker, recipes)):
                tried.append((inputs, results))
                if not _has_nans(results) or len(tried) == 2:
                    break
            for pair in tried:
                self._add(*pair)
        if not self:
            raise InputError(
                f"The model refuses all made-up inputs. Pass `inputs`. {self._refusal}"
            ) from self._refusal
        for pair in self._accepted(maker.overriding(self[0].inputs)):
            self._add(*pair)
        more = itertools.takewhile(lambda _: self._untaken(), _other_recipes())
        for inputs, results in self._accepted(self._affordable(maker, more)):
            if self._outcomes({**inputs, **results}) - self._taken:
                self._add(inputs, results)
        if all(_has_nans(case.outputs) for case in self):
            self.notes.append("The outputs hold NaNs on every made-up input. Pass `inputs`.")

    def _affordable(self, maker: InputMaker, recipes: Iterable[Recipe]) -> Iterator[Inputs]:
        for recipe in recipes:
            with contextlib.suppress(InputError):
                inputs = maker.make(recipe)
                if max(recipe.sizes) <= _SMALL_SIZE or self._has_room(inputs):
                    yield inputs

    def _has_room(self, inputs: Inputs) -> bool:
        if self and _elements(inputs) > _MOST_GROWTH * _elements(self[0].inputs):
            return False
        given = {n: Fact(x.dtype, x.shape) for n, x in inputs.items() if isinstance(x, np.ndarray)}
        sized = Facts(self._model.ir, given)
        made = [sized[x] for x, fact in self._facts.items() if not fact.is_static]
        made += [_scores(node, sized) for node in self._model.ir.graph if is_op(node, "Attention")]
        return sum(fact.nbytes for fact in made if fact.is_static) <= _MOST_BYTES


def _elements(inputs: Inputs) -> int:
    return sum(np.size(x) for x in inputs.values())


def _scores(attention: ir.Node, facts: Facts) -> Fact:
    """The largest tensor of an Attention node is none of its results."""
    q, k = facts.of_inputs(attention)[:2]
    if not (q and k and q.shape and k.shape and k.rank > 1):
        return Fact()
    heads = attention.attributes.get_int("q_num_heads", 1) if q.rank == 3 else 1
    return Fact(q.dtype, (heads, *q.shape[:-1], k.shape[-2]))


def _other_recipes() -> Iterator[Recipe]:
    for seed in range(4, 4 + _SEARCH):
        sizes = (1 + seed % 3, (1, 2, 9, 40)[seed % 4], 32)
        yield Recipe(sizes, seed, sign=seed % 3 - 1, scale=(1, 0.01, 100, 0)[seed // 3 % 4])


def _has_nans(results: Inputs) -> bool:
    floats = (x for x in results.values() if is_float(x))
    return any(np.isnan(x).any() for x in floats)


def _check_fits(model: Model, facts: Facts) -> None:
    """A runtime would fill the memory on its way to such a tensor, and have the process killed."""
    memory = psutil.virtual_memory().total
    for node in model.ir.graph:
        for fact in (facts[value] for value in node.outputs):
            if fact.is_static and fact.nbytes > memory:
                raise DeviceError(
                    f"Cannot run {model.name!r}: {describe(node)} gives {fact}, "
                    "which is larger than this machine's memory."
                )


def cases_for(model: Model, facts: Facts, given: list[Inputs] | None) -> Cases:
    """The cases on the first runtime that can run the model."""
    _check_fits(model, facts)
    failures = []
    for runtime in runtimes_for(model):
        try:
            return Cases(model, facts, given, runtime)
        except (DeviceError, InputError) as error:
            failures.append(error)
            if "Non-zero status code" in str(error):
                break  # The inputs are at fault, and a laxer runtime would only hide that.
    raise failures[0]
