"""What is known about each operator: its shape rule, its array code and how it uses memory."""

from passlab.ops import (
    convolution,
    creation,
    elementwise,
    indexing,
    normalization,
    products,
    reduction,
    views,
)
from passlab.ops.base import PRIVATE, Kind, Operator, bind, lookup
from passlab.ops.facts import Fact

__all__ = [
    "PRIVATE",
    "Fact",
    "Kind",
    "Operator",
    "bind",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "lookup",
    "normalization",
    "products",
    "reduction",
    "views",
]
