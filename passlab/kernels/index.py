"""Index arithmetic that simplifies as it goes, using the range of every variable.

Reshapes and transposes become divisions and remainders here. Most of them cancel, and what is left
shows whether neighbouring threads read neighbouring memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Factor(NamedTuple):
    """A variable, or the digit `base // divisor % modulus`, with values from 0 to `high`."""

    text: str
    high: int
    scope: Any  # The innermost loop on which it depends.
    base: Index | None = None
    divisor: int = 1
    modulus: int | None = None


class Index:
    """A constant plus multiples of factors. Only indices that are at least 0 may be divided."""

    __slots__ = ("constant", "high", "low", "terms", "text")

    def __init__(self, terms: Iterable[tuple[Factor, int]] = (), constant: int = 0) -> None:
        merged: dict[str, tuple[Factor, int]] = {}
        for factor, weight in terms:
            merged[factor.text] = factor, weight + merged.get(factor.text, (factor, 0))[1]
        self.terms = sorted((t for t in merged.values() if t[1]), key=lambda t: (-t[1], t[0].text))
        self.constant = constant
        self.low = constant + sum(factor.high * w for factor, w in self.terms if w < 0)
        self.high = constant + sum(factor.high * w for factor, w in self.terms if w > 0)
        parts = [(w, f.text if abs(w) == 1 else f"{f.text} * {abs(w)}") for f, w in self.terms]
        if constant or not parts:
            parts.append((constant, str(abs(constant))))
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        self.text = text.removeprefix("+ ")

    @classmethod
    def variable(cls, name: str, extent: int, scope: Any) -> Index:
        return cls([(Factor(name, extent - 1, scope), 1)]) if extent > 1 else ZERO

    @property
    def scope(self) -> Any:
        """None for a constant."""
        return max((factor.scope for factor, _ in self.terms), default=None)

    @property
    def grouped(self) -> str:
        return f"({self.text})" if " " in self.text else self.text

    def variables(self) -> set[str]:
        return {
            name
            for factor, _ in self.terms
            for name in ({factor.text} if factor.base is None else factor.base.variables())
        }

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return Index([*self.terms, *other.terms], self.constant + other.constant)

    def __mul__(self, number: int) -> Index:
        if number == 1:
            return self
        return Index([(f, weight * number) for f, weight in self.terms], self.constant * number)

    def _split(self, n: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that self == whole * n + rest and rest >= 0."""
        rest = Index([term for term in self.terms if term[1] % n], self.constant)
        carried = rest.low // n
        whole = Index([(f, w // n) for f, w in self.terms if w % n == 0], carried)
        return whole, rest + -carried * n

    def _common_step(self, n: int) -> tuple[int, Index, Index] | None:
        """The largest g that divides n, with self == high * g + low and 0 <= low < g."""
        for step in sorted({math.gcd(weight, n) for _, weight in self.terms} - {1}, reverse=True):
            high, low = self._split(step)
            if low.high < step:
                return step, high, low
        return None

    def _as_digit(self) -> Factor | None:
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant:
            factor = self.terms[0][0]
            return factor if factor.base is not None else None
        return None

    def __floordiv__(self, n: int) -> Index:
        if n == 1:
            return self
        whole, rest = self._split(n)
        if rest.high < n:
            return whole
        if common := rest._common_step(n):
            return whole + common[1] // (n // common[0])
        inner = rest._as_digit()
        if inner and inner.base and (inner.modulus or n) % n == 0:
            modulus = inner.modulus and inner.modulus // n
            return whole + _digit(inner.base, inner.divisor * n, modulus)
        return whole + _digit(rest, n, None)

    def __mod__(self, n: int) -> Index:
        if self.low >= 0 and self.high < n:
            return self
        rest = self._split(n)[1]
        if rest.high < n:
            return rest
        if common := rest._common_step(n):
            step, high, low = common
            return high % (n // step) * step + low
        inner = rest._as_digit()
        if inner and inner.base and (inner.modulus or n) % n == 0:
            return _digit(inner.base, inner.divisor, n)
        return _digit(rest, 1, n)

    def __repr__(self) -> str:
        return self.text


ZERO = Index()


def _digit(base: Index, divisor: int, modulus: int | None) -> Index:
    high = base.high // divisor
    if modulus is not None and high < modulus:
        modulus = None
    if divisor == 1 and modulus is None:
        return base
    if modulus == 1 or high == 0:
        return ZERO
    text = base.grouped + f" / {divisor}" * (divisor > 1) + f" % {modulus}" * bool(modulus)
    high = high if modulus is None else modulus - 1
    return Index([(Factor(f"({text})", high, base.scope, base, divisor, modulus), 1)])


def _joined(index: Index) -> Index | None:
    """Joins one pair of neighbouring digits, as in x / 4 * 4 + x % 4 = x."""
    digits = {(f.base.text, f.divisor, w): (f, w) for f, w in index.terms if f.base is not None}
    for low, weight in digits.values():
        if low.base is not None and low.modulus is not None:
            found = digits.get((low.base.text, low.divisor * low.modulus, weight * low.modulus))
            if found is not None:
                high = found[0]
                both = _digit(low.base, low.divisor, high.modulus and high.modulus * low.modulus)
                others = [t for t in index.terms if t[0] is not low and t[0] is not high]
                return Index(others, index.constant) + both * weight
    return None


def address(at: Sequence[Index], strides: Sequence[int]) -> Index:
    pairs = list(zip(at, strides, strict=True))
    index = Index(
        [(factor, weight * stride) for each, stride in pairs for factor, weight in each.terms],
        sum(each.constant * stride for each, stride in pairs),
    )
    while joined := _joined(index):
        index = joined
    return index


def unflatten(index: Index, shape: Sequence[int]) -> list[Index]:
    """The position of element number `index` in a tensor of this shape."""
    at, step = [], 1
    for size in reversed(shape):
        at.append(ZERO if size <= 1 else index // step % size)
        step *= max(size, 1)
    return at[::-1]
