"""Random operators. A seed fixes the sequence of a node's draws, not each draw."""

from __future__ import annotations

from typing import Any

import numpy as np

from passlab.ops import dtypes
from passlab.ops.base import Operator
from passlab.ops.facts import Array, Fact


class Drawing(Operator, abstract=True):
    is_random = True
    needs_ranks = False
    dtype: int | None = None
    seed: float | None = None
    shape: tuple[int, ...] = ()

    def infer(self, like: Any = None) -> Fact:
        dtype = dtypes.from_onnx(self.dtype) if self.dtype else like.dtype
        return Fact(dtype, self.shape if like is None else like.shape)

    def draw(self, xp: Any, distribution: str, shape: tuple[int, ...]) -> Array:
        if "generator" not in vars(self):
            seed = None if self.seed is None else int(np.float32(self.seed).view(np.uint32))
            self.generator = xp.random.default_rng(seed)
        return getattr(self.generator, distribution)(shape)


class RandomNormal(Drawing):
    mean: float
    scale: float

    def array(self, xp: Any, like: Array = None) -> Array:
        shape = self.shape if like is None else like.shape
        return self.draw(xp, "standard_normal", shape) * self.scale + self.mean


class RandomNormalLike(RandomNormal):
    pass


class RandomUniform(Drawing):
    low: float
    high: float

    def array(self, xp: Any, like: Array = None) -> Array:
        shape = self.shape if like is None else like.shape
        return self.draw(xp, "random", shape) * (self.high - self.low) + self.low


class RandomUniformLike(RandomUniform):
    pass


class Bernoulli(Drawing):
    def array(self, xp: Any, chances: Array) -> Array:
        return self.draw(xp, "random", chances.shape) < chances


class Multinomial(Drawing):
    needs_ranks = True
    sample_size: int

    def infer(self, like: Any = None) -> Fact:
        return Fact(super().infer(like).dtype, (like.shape[0], self.sample_size))

    def array(self, xp: Any, scores: Array) -> Array:
        edges = xp.cumsum(xp.exp(scores - scores.max(1, keepdims=True)), 1, dtypes.FLOAT64)
        draws = self.draw(xp, "random", (len(scores), self.sample_size)) * edges[:, -1:]
        return (edges[:, None, :-1] <= draws[:, :, None]).sum(2)
