"""Matrix products."""

from __future__ import annotations

from typing import Any

from passlab.core import dims
from passlab.ops.base import PRIVATE, Kind, Operator
from passlab.ops.elementwise import gelu
from passlab.ops.facts import Array, Fact

_ANY_RANK_GEMM = 29


def product_shape(a: Any, b: Any) -> Any:
    if not a or not b:
        raise ValueError("a matrix product takes no scalars")
    if dims.equal(a[-1], b[-2 if len(b) > 1 else 0]) is False:
        raise ValueError(f"cannot multiply {dims.text(a)} by {dims.text(b)}")
    return dims.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def matmul(xp: Any, a: Array, b: Array, multiply: Any = None) -> Array:
    multiply = multiply or xp.matmul
    if a.ndim > 2 and b.ndim == 2 and a.size:  # One large product beats many small ones.
        return multiply(a.reshape((-1, a.shape[-1])), b).reshape((*a.shape[:-1], b.shape[1]))
    return multiply(a, b)


def finish(xp: Any, y: Array, bias: Array, residual: Array, activation: str) -> Array:
    """The epilogue of a product or convolution."""
    for addend in (bias, residual):
        if addend is not None:
            y = y + addend
    if activation == "gelu_tanh":
        return gelu(xp, y, approximate="tanh")
    return xp.maximum(y, 0) if activation == "relu" else y


class MatMul(Operator):
    kind = Kind.PRODUCT

    def infer(self, a: Fact, b: Fact, *epilogue: Any) -> Fact:
        return Fact(a.dtype, product_shape(a.shape, b.shape))

    def array(self, xp: Any, a: Array, b: Array) -> Array:
        return matmul(xp, a, b)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((2, operands[0][-1], *results[0]))


class Gemm(Operator):
    kind = Kind.PRODUCT
    alpha: float
    beta: float
    transA: int
    transB: int

    def oriented(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Both operands, as arrays or views, with the transpositions applied."""
        rank = len(a.shape)
        if self.transA and rank > 1:
            a = a.transpose((*range(rank - 2), rank - 1, rank - 2))
        return a, b.transpose((1, 0)) if self.transB else b

    def infer(self, a: Fact, b: Fact, c: Any = None) -> Fact:
        if b.rank != 2 or (a.rank != 2 and self.version < _ANY_RANK_GEMM):
            raise ValueError(f"Gemm takes matrices, not {a} and {b}")
        left = a.shape[:-2] + a.shape[-2:][::-1] if self.transA else a.shape
        return Fact(a.dtype, product_shape(left, b.shape[:: -1 if self.transB else 1]))

    def array(self, xp: Any, a: Array, b: Array, c: Array = None) -> Array:
        y = matmul(xp, *self.oriented(a, b))
        y = y if self.alpha == 1 else y * self.alpha
        return y if c is None or self.beta == 0 else y + (c if self.beta == 1 else c * self.beta)

    def flops(self, operands: Any, results: Any) -> Any:
        return dims.product((2, operands[1][self.transB], *results[0]))


class Linear(MatMul):
    """activation(alpha * a @ b + bias + residual): what one cuBLASLt call computes."""

    domain = PRIVATE
    inputs = ("a", "b", "bias", "residual")
    alpha: float = 1.0
    activation: str = ""

    def array(
        self, xp: Any, a: Array, b: Array, bias: Array = None, residual: Array = None
    ) -> Array:
        y = matmul(xp, a, b)
        return finish(xp, y if self.alpha == 1 else y * self.alpha, bias, residual, self.activation)


class Einsum(Operator):
    equation: str

    def labels(self, *ranks: int) -> tuple[list[list[str]], list[str]]:
        """A label for each axis of each operand, and of the result. An ellipsis becomes digits."""
        given, arrow, wanted = self.equation.replace(" ", "").partition("->")
        terms = given.split(",")
        spare = [rank - len(t.replace("...", "")) for t, rank in zip(terms, ranks, strict=True)]
        if any(n < 0 or (n and "..." not in t) for t, n in zip(terms, spare, strict=True)):
            raise ValueError(f"{given!r} does not fit operands of ranks {list(ranks)}")

        def spelled(term: str, elided: int) -> list[str]:
            head, dots, tail = term.partition("...")
            return [*head, *map(str, reversed(range(elided if dots else 0))), *tail]

        if not arrow:
            wanted = "..." + "".join(
                sorted(x for x in given if x.isalpha() and given.count(x) == 1)
            )
        return list(map(spelled, terms, spare)), spelled(wanted, max(spare))

    def infer(self, *operands: Fact) -> Fact:
        terms, wanted = self.labels(*(operand.rank for operand in operands))
        sizes: dict[str, Any] = {}
        for term, operand in zip(terms, operands, strict=True):
            for label, size in zip(term, operand.shape, strict=True):
                sizes[label] = dims.broadcast(sizes.get(label, 1), size)
        if not sizes.keys() >= set(wanted):
            raise ValueError(f"the result of {self.equation!r} has an axis that no operand has")
        return Fact(operands[0].dtype, tuple(sizes[label] for label in wanted))

    def array(self, xp: Any, *operands: Array) -> Array:
        return xp.einsum(self.equation.replace(" ", ""), *operands, optimize=True)
