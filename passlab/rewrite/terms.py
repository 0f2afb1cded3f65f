"""The one notation for patterns and replacements: `op`, `var`, `const` and Python's operators."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.core.errors import PasslabError, unknown_name
from passlab.ops import Fact
from passlab.ops.base import OPERATORS
from passlab.ops.dtypes import DType
from passlab.ops.facts import Array
from passlab.ops.schema import standard_names

# The keyword under which `**var.name` arrives.
OTHER_ATTRIBUTES = "**"


class Declined(PasslabError):
    """A rule does not apply here. The driver catches this, and keeps the reason."""


def require(condition: Any, reason: str = "a condition of the rule does not hold") -> None:
    """Inside a rule: declines the match unless `condition` holds. `why_not` shows the reason."""
    if not condition:
        raise Declined(reason)


def _binary(op_type: str, swapped: bool = False) -> Callable[[Any, Any], Call]:
    return lambda a, b: Call("", op_type, (b, a) if swapped else (a, b), {})


def _comparison(op_type: str) -> Callable[[Any, Any], Call]:
    return lambda a, b: Comparison("", op_type, (a, b), {})


class Term:
    """Something that stands for a tensor."""

    __array_ufunc__ = None  # Makes `array * term` a Mul, and not an array of terms.

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", True)
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    __lt__, __le__ = _comparison("Less"), _comparison("LessOrEqual")
    __gt__, __ge__ = _comparison("Greater"), _comparison("GreaterOrEqual")

    def __neg__(self) -> Call:
        return Call("", "Neg", (self,), {})

    def __invert__(self) -> Call:
        return Call("", "Not", (self,), {})

    def named(self, name: str) -> Named:
        """In a pattern: also passes the matched value to the rule, under this name."""
        return Named(self, Capture(name, constant=False))


class Call(Term):
    """An operator applied to terms, numbers and arrays."""

    def __init__(
        self, domain: str, op_type: str, inputs: tuple[Any, ...], attributes: dict[str, Any]
    ) -> None:
        self.domain, self.op_type = domain, op_type
        self.inputs, self.attributes = inputs, attributes
        self.output_count = 1

    def __getitem__(self, index: int) -> Output:
        """One output of an operator that has several."""
        self.output_count = max(self.output_count, index + 1)
        return Output(self, index)

    def outputs(self, count: int) -> list[Output]:
        """All outputs of an operator that has `count` of them."""
        return [self[index] for index in range(count)]

    def __iter__(self) -> Iterator[Output]:
        raise PasslabError(f"Say how many outputs {self.op_type} has: `.outputs(count)`.")

    def __repr__(self) -> str:
        keywords = (
            f"**{value}" if name == OTHER_ATTRIBUTES else f"{name}={value!r}"
            for name, value in self.attributes.items()
        )
        return f"{self.op_type}({', '.join([*map(repr, self.inputs), *keywords])})"


class Comparison(Call):
    def __bool__(self) -> bool:
        raise PasslabError(
            f"{self} is a node of the graph, and neither true nor false. "
            "To test a number, capture it with `const`, or look at the tensor's `.constant`."
        )


class Output(Term):
    def __init__(self, call: Call, index: int) -> None:
        self.call, self.index = call, index

    def __repr__(self) -> str:
        return f"{self.call}[{self.index}]"


class Capture(Term):
    """`var.name` or `const.name`. `*var.name` takes many inputs, and `**var.name` attributes."""

    def __init__(self, name: str, constant: bool) -> None:
        self.name, self.constant = name, constant
        self.dtypes: tuple[DType, ...] = ()
        self.ranks: tuple[int, ...] = ()
        self.test: Callable[[Any], Any] | None = None
        self.is_scalar = False

    def where(
        self, test: Callable[[Any], Any] | None = None, *, dtype: Any = (), rank: Any = ()
    ) -> Capture:
        """Matches only these element types and ranks, and only what passes `test`."""

        def several(items: Any) -> tuple[Any, ...]:
            return tuple(items) if isinstance(items, tuple | list | set | frozenset) else (items,)

        narrowed = copy.copy(self)
        narrowed.dtypes = tuple(map(np.dtype, several(dtype))) or self.dtypes
        narrowed.ranks = several(rank) or self.ranks
        narrowed.test = test or self.test
        return narrowed

    def renamed(self, name: str) -> Capture:
        twin = copy.copy(self)
        twin.name = name
        return twin

    @property
    def scalar(self) -> Capture:
        """Matches only a single number that enlarges nothing, and passes it with rank 0."""
        narrowed = copy.copy(self)
        narrowed.constant = narrowed.is_scalar = True
        return narrowed

    def __iter__(self) -> Iterator[Rest]:
        yield Rest(self)

    def keys(self) -> list[str]:
        return [OTHER_ATTRIBUTES]

    def __getitem__(self, key: str) -> Capture:
        if key != OTHER_ATTRIBUTES:
            raise PasslabError(f"Indexing {self.name} is no pattern. Use op.Gather or op.Slice.")
        return self

    def __repr__(self) -> str:
        return self.name


class Rest:
    """Any number of inputs, passed to the rule as a list."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture

    def __repr__(self) -> str:
        return f"*{self.capture}"


class Named(Term):
    def __init__(self, pattern: Any, capture: Capture) -> None:
        self.pattern, self.capture = pattern, capture

    def __repr__(self) -> str:
        return f"({self.capture} := {self.pattern})"


class AnyOf(Term):
    def __init__(self, *choices: Any) -> None:
        self.choices = choices

    def __repr__(self) -> str:
        return f"any_of({', '.join(map(repr, self.choices))})"


def any_of(*choices: Any) -> AnyOf:
    """Matches the first choice that fits. Captures of the other choices are None."""
    return AnyOf(*choices)


def optional(pattern: Any) -> AnyOf:
    """`optional(var.b)` is an input that may be absent. `optional(op.F(x))` matches F(x) or x."""
    return AnyOf(pattern, pattern.inputs[0] if isinstance(pattern, Call) else None)


class Tensor(Term):
    """A value of the graph, as a rule receives it.

    Asking for a rank or type that is not known declines the match.
    """

    __slots__ = ("fact", "ir")

    def __init__(self, value: ir.Value, fact: Fact) -> None:
        self.ir, self.fact = value, fact

    @property
    def name(self) -> str:
        return self.ir.name or ""

    @property
    def op_type(self) -> str:
        """The operator that produces this value, or "" for an input or initializer."""
        node = self.ir.producer()
        return node.op_type if node else ""

    @property
    def shape(self) -> tuple[Any, ...]:
        """Integers and symbols. Symbols that compare equal are equal on every input."""
        if self.fact.shape is None:
            raise Declined(f"the rank of {self.name!r} is not known")
        return tuple(self.fact.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        if self.fact.dtype is None:
            raise Declined(f"the element type of {self.name!r} is not known")
        return np.dtype(self.fact.dtype)

    @property
    def constant(self) -> Array:
        """The contents, or None if they can vary."""
        return self.fact.constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.ir is other.ir

    def __hash__(self) -> int:
        return hash(self.ir)

    def __repr__(self) -> str:
        return f"{self.name}: {self.fact}"


class Operators:
    """`op.Relu(x)` is a standard or registered operator; `op["com.x"].F(x)` is one of a domain."""

    def __init__(self, domain: str = "") -> None:
        self._domain = domain

    def __getitem__(self, domain: str) -> Operators:
        return Operators(domain)

    def __getattr__(self, op_type: str) -> Callable[..., Call]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        domain = self._domain
        if not domain and not onnx.defs.has(op_type):
            registered = {name: where for where, name in OPERATORS}
            if op_type not in registered:
                raise PasslabError(unknown_name("operator", op_type, dir(self)))
            domain = registered[op_type]
        return lambda *inputs, **attributes: Call(domain, op_type, inputs, attributes)

    def __dir__(self) -> list[str]:
        return sorted({*standard_names(), *(name for _, name in OPERATORS)})


class Captures:
    def __init__(self, constant: bool) -> None:
        self._capture = functools.partial(Capture, constant=constant)

    def __getattr__(self, name: str) -> Capture:
        if name.startswith(("__", "_repr_", "_ipython_")):
            raise AttributeError(name)
        return self._capture(name)


op = Operators()
var = Captures(constant=False)
const = Captures(constant=True)


def parts(term: Any) -> Iterator[Any]:
    """A term and everything inside it. A part that stands in several places comes once."""
    seen, pending = set(), [term]
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += reversed(_inside(part))


def _inside(term: Any) -> tuple[Any, ...]:
    inside: tuple[Any, ...] = ()
    if isinstance(term, Call):
        inside = (*term.inputs, *term.attributes.values())
    elif isinstance(term, Output):
        inside = (term.call,)
    elif isinstance(term, Named):
        inside = (term.pattern, term.capture)
    elif isinstance(term, AnyOf):
        inside = term.choices
    elif isinstance(term, Rest):
        inside = (term.capture,)
    return inside


def root_types(pattern: Any) -> set[str | None]:
    """The names of the operators at which a pattern can be rooted. None means any."""
    return {None if call is None else call.op_type for call in root_calls(pattern)}


def root_calls(pattern: Any) -> list[Call | None]:
    """The operators at which a pattern can be rooted. None means any."""
    if isinstance(pattern, Call):
        return [pattern]
    if isinstance(pattern, Output):
        return [pattern.call]
    if isinstance(pattern, Named):
        return root_calls(pattern.pattern)
    if isinstance(pattern, AnyOf):
        return [call for choice in pattern.choices for call in root_calls(choice)]
    return [None]
