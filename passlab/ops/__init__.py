"""What is known about each operator: its shape rule, its array code and how it uses memory."""

from passlab.ops import (
    attention,
    convolution,
    creation,
    elementwise,
    indexing,
    normalization,
    products,
    quantization,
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
    "attention",
    "bind",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "lookup",
    "normalization",
    "products",
    "quantization",
    "reduction",
    "views",
]
