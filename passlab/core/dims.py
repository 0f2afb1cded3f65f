"""Symbolic dimensions: integer polynomials over sizes that are known only at run time.

Expressions are kept in a normal form, so two that compare equal are equal for every input. Two
that compare unequal may still be. Every atom is at least zero. `None` stands for a number about
which nothing is known, and spreads through the functions here.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeAlias


class Atom(str):
    """A named size, or a function of sizes that a polynomial cannot express."""

    function = ""
    args: tuple[Dim, ...] = ()


Terms: TypeAlias = dict[tuple[Atom, ...], int]


class Sym:
    """A dimension that is not a plain integer."""

    __slots__ = ("_hash", "_named", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self._named = not any("?" in atom for atoms in terms for atom in atoms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) == 1:
            ((atoms, factor),) = self.terms.items()
            if factor == 1 and len(atoms) == 1:
                return atoms[0]
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Sym, (self.terms,)  # String hashes differ between processes.

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            atoms = tuple(sorted(left + right))
            terms[atoms] = terms.get(atoms, 0) + a * b
        if len(terms) > _MOST_TERMS or any(map(_is_unwieldy, terms.items())):
            # Each squaring could square the size of the expression. The difference may be anything.
            return fresh() if nonnegative(self) and nonnegative(other) else fresh() - fresh()
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        parts = []
        for atoms, factor in sorted(self.terms.items(), key=lambda term: (not term[0], term[0])):
            number = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
            parts.append(("-" if factor < 0 else "+") + "*".join([*number, *atoms]))
        return "".join(parts).removeprefix("+")


Dim: TypeAlias = int | Sym
MaybeDim: TypeAlias = Dim | None
Shape: TypeAlias = tuple[Dim, ...]

_unnamed = itertools.count(1)
_INTEGER = frozenset({int})
_MOST_TERMS, _HIGHEST_DEGREE = 64, 16


def _is_unwieldy(term: tuple[tuple[Atom, ...], int]) -> bool:
    atoms, factor = term
    return len(atoms) > _HIGHEST_DEGREE or factor.bit_length() > 128


def named(name: str) -> Sym:
    # Quoting keeps a dimension that is called "a+b" apart from the sum of a and b.
    return Sym({(Atom(name if name.isidentifier() else repr(name)),): 1})


def fresh() -> Sym:
    """A size that equals no other."""
    return Sym({(Atom(f"?{next(_unnamed)}"),): 1})


def is_named(dim: MaybeDim) -> bool:
    """Whether a dimension follows from the named dimensions of the model's inputs alone."""
    return dim._named if isinstance(dim, Sym) else dim is not None


def is_static(shape: Iterable[MaybeDim] | None) -> bool:
    return shape is not None and _INTEGER.issuperset(map(type, shape))


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)}


def _from_terms(terms: Terms) -> Dim:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    return Sym(terms) if any(terms) else terms.get((), 0)


def _apply(function: str, args: Iterable[Dim]) -> Sym:
    args = tuple(args)
    text = f"{function}({','.join(map(repr, args))})"
    if len(text) > 200:  # Each nesting could double the text.
        return fresh()
    atom = Atom(text)
    atom.function, atom.args = function, args
    return Sym({(atom,): 1})


def _arguments(dim: Dim, function: str) -> tuple[Dim, ...]:
    """The arguments of `dim` if it is a call of `function`, or else `dim` itself."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.args if atom is not None and atom.function == function else (dim,)


def nonnegative(dim: MaybeDim) -> bool:
    """Whether `dim` is provably at least zero."""
    if not isinstance(dim, Sym):
        return dim is not None and dim >= 0
    for atoms, factor in dim.terms.items():
        if factor < 0:
            if len(atoms) != 1 or atoms[0].function != "min":
                return False
            rest = dim - Sym({atoms: factor})
            return any(nonnegative(rest + factor * bound) for bound in atoms[0].args)
    return True


def less(a: MaybeDim, b: MaybeDim) -> bool | None:
    """Whether a < b, or None if that depends on the input."""
    if a is None or b is None:
        return None
    return True if nonnegative(b - a - 1) else False if nonnegative(a - b) else None


def equal(a: MaybeDim, b: MaybeDim) -> bool | None:
    """Whether a == b, or None if that depends on the input."""
    if a is not None and a == b:
        return True
    return False if less(a, b) or less(b, a) else None


def minimum(a: MaybeDim, b: MaybeDim) -> MaybeDim:
    if a is None or b is None:
        return None
    if nonnegative(b - a):
        return a
    if nonnegative(a - b):
        return b
    if not (nonnegative(a) and nonnegative(b)):
        return None
    return _apply("min", sorted({*_arguments(a, "min"), *_arguments(b, "min")}, key=repr))


def maximum(a: MaybeDim, b: MaybeDim) -> MaybeDim:
    if a is None or b is None:
        return None
    if nonnegative(a - b):
        return a
    if nonnegative(b - a):
        return b
    if not (nonnegative(a) or nonnegative(b)):
        return None
    return _apply("max", sorted({*_arguments(a, "max"), *_arguments(b, "max")}, key=repr))


def exact_quotient(a: Dim, b: Dim) -> MaybeDim:
    """a / b where that is a polynomial."""
    if b == 0:
        return None
    (lead, lead_factor), *others = sorted(_terms(b).items(), key=lambda term: -len(term[0]))
    quotient: Terms = {}
    for atoms, factor in _terms(a).items():
        if Counter(lead) <= Counter(atoms) and factor % lead_factor == 0:
            rest = tuple(sorted((Counter(atoms) - Counter(lead)).elements()))
            quotient[rest] = factor // lead_factor
        elif not others:
            return None
    result = _from_terms(quotient)
    return result if not others or result * b == a else None


def floor_divide(a: MaybeDim, b: MaybeDim) -> MaybeDim:
    if a is None or b is None or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int) and b > 0:
        whole = _from_terms({atoms: factor // b for atoms, factor in _terms(a).items()})
        rest = a - whole * b
        return whole + (_apply("floordiv", (rest, b)) if isinstance(rest, Sym) else 0)
    return _apply("floordiv", (a, b)) if nonnegative(a) and nonnegative(b) else None


def ceil_divide(a: MaybeDim, b: int) -> MaybeDim:
    return None if a is None else floor_divide(a + (b - 1), b)


def product(dims: Iterable[MaybeDim]) -> MaybeDim:
    result: Dim = 1
    for dim in dims:
        if dim is None:
            return None
        result = result * dim
    return result


def broadcast(a: MaybeDim, b: MaybeDim) -> MaybeDim:
    """The size that two dimensions broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    if a is None or b is None:
        return None
    sizes = {*_arguments(a, "broadcast"), *_arguments(b, "broadcast")}
    kept = sorted((size for size in sizes if not _is_capped(size, sizes)), key=repr)
    return kept[0] if len(kept) == 1 else _apply("broadcast", kept)


def _is_capped(size: Dim, others: set[Dim]) -> bool:
    """min(n, 512) adds nothing to a broadcast with n: they are equal, or it is an error."""
    bounds = _arguments(size, "min")
    return len(bounds) == 2 and any(
        full in others and isinstance(cap, int) and cap > 1 for full, cap in (bounds, bounds[::-1])
    )


def broadcast_shapes(*shapes: tuple[MaybeDim, ...]) -> tuple[MaybeDim, ...]:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(itertools.starmap(broadcast, pairs))[::-1]
    return result


def text(shape: Iterable[MaybeDim] | None) -> str:
    """A shape as people write it."""
    if shape is None:
        return "[...]"
    return f"[{', '.join(str(dim) if is_named(dim) else '?' for dim in shape)}]"
