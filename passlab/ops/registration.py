"""What is worked out for an operator that a user defines, and what is checked as it is defined."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.core.errors import PasslabError
from passlab.ops.facts import Fact
from passlab.ops.schema import Signature

# The domain of a user's operator that names none.
CUSTOM = "custom"

_ATTRIBUTE_TYPES = {
    bool: ir.AttributeType.INT,
    int: ir.AttributeType.INT,
    float: ir.AttributeType.FLOAT,
    str: ir.AttributeType.STRING,
    tuple[int, ...]: ir.AttributeType.INTS,
    tuple[float, ...]: ir.AttributeType.FLOATS,
}


def _operands(cls: Any) -> list[inspect.Parameter]:
    """The parameters of `array` that follow `self` and `xp`."""
    return list(inspect.signature(cls.array).parameters.values())[2:]


def _attribute_type(cls: Any, name: str, hint: Any) -> ir.AttributeType:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    choices = set(typing.get_args(hint)) - {type(None)} if is_union else {hint}
    if len(choices) != 1 or not choices <= _ATTRIBUTE_TYPES.keys():
        raise PasslabError(
            f"The attribute {cls.name}.{name} is annotated as {hint}. Use int, float, str, "
            "tuple[int, ...] or tuple[float, ...]."
        )
    return _ATTRIBUTE_TYPES[choices.pop()]


def own_signature(cls: Any, fields: Iterable[str]) -> Signature:
    """The signature of an operator that ONNX has no schema for."""
    hints, names = typing.get_type_hints(cls), sorted(set(fields) - set(cls.inputs))
    defaults = {name: getattr(cls, name) for name in names if hasattr(cls, name)}
    operands = _operands(cls)
    return Signature(
        cls.inputs,
        {name: _attribute_type(cls, name, hints[name]) for name in names},
        {name: value for name, value in defaults.items() if value is not None},
        required=frozenset(names) - set(defaults),
        min_inputs=sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in operands),
        variadic=any(p.kind == p.VAR_POSITIONAL and (p.name,) == cls.inputs[-1:] for p in operands),
    )


def _tidying(infer: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a shape rule give types and shapes in any of NumPy's spellings."""

    def tidied(name: str, fact: Any) -> Fact:
        if not isinstance(fact, Fact):
            raise PasslabError(f"{name}.infer must give a passlab.Fact for each result.")
        shape = fact.shape and [int(n) if isinstance(n, np.integer) else n for n in fact.shape]
        dtype = None if fact.dtype is None else np.dtype(fact.dtype)
        # An operand's own Fact may be returned, and its contents are not the result's.
        return Fact(dtype, None if shape is None else tuple(shape))

    @functools.wraps(infer)
    def tidy(self: Any, *operands: Any) -> Any:
        found = infer(self, *operands)
        if isinstance(found, list | tuple):
            return [tidied(self.name, fact) for fact in found]
        return tidied(self.name, found)

    return tidy


def complete(cls: Any, base: Any, fields: Iterable[str]) -> None:
    """Gives a user's class its domain and the names of its inputs, or says what it lacks."""
    if "domain" not in vars(cls) and not cls.domain:
        if onnx.defs.has(cls.name):
            raise PasslabError(
                f"ONNX has an operator {cls.name}, and op.{cls.name} means that one. Choose "
                f'another name, or set domain = "mine" and write op["mine"].{cls.name}.'
            )
        cls.domain = CUSTOM
    if cls.array is base.array:
        raise PasslabError(f"{cls.name} needs a method array(self, xp, ...) that computes it.")
    if "infer" in vars(cls):
        cls.infer = _tidying(cls.infer)
    if onnx.defs.has(cls.name, cls.domain) and not cls.cuda:
        return
    if "inputs" not in vars(cls) and ("array" in vars(cls) or not cls.inputs):
        cls.inputs = tuple(parameter.name for parameter in _operands(cls))
    if not cls.inputs or isinstance(cls.inputs, str):
        raise PasslabError(f"{cls.name} needs a tuple of inputs, as in array(self, xp, x).")
    if own_signature(cls, fields).variadic and cls.cuda:
        raise PasslabError(f"{cls.name} has CUDA source, so each of its inputs needs a name.")
