"""What is known about each operator: its shape rule, its array code and how it uses memory."""

from passlab.ops import (
    attention,
    convolution,
    creation,
    deconvolution,
    detection,
    elementwise,
    indexing,
    normalization,
    ordering,
    products,
    quantization,
    randomness,
    recurrence,
    reduction,
    resizing,
    scattering,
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
    "deconvolution",
    "detection",
    "elementwise",
    "indexing",
    "lookup",
    "normalization",
    "ordering",
    "products",
    "quantization",
    "randomness",
    "recurrence",
    "reduction",
    "resizing",
    "scattering",
    "views",
]
