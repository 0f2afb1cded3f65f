"""Gets each kind of variant ready to be timed: models, programs, sessions and plain callables."""

from __future__ import annotations

import inspect
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from passlab.core.errors import PasslabError
from passlab.devices.compiling import LEVELS, check_choice, compile
from passlab.devices.device import Arrays
from passlab.devices.onnxruntime import OnnxRuntime
from passlab.devices.program import Program
from passlab.experiments.timing import Stopwatch, wall_clock
from passlab.graph.model import Model, load
from passlab.planner.plan import PRECISIONS

DEVICES = ("auto", "cpu", "cuda", "onnxruntime")


@dataclass(frozen=True)
class Settings:
    """How models are built. On ONNX Runtime, any level but "none" turns its optimizer on."""

    device: str = "auto"
    optimize: str = "none"
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("device", self.device, DEVICES)
        check_choice("optimize level", self.optimize, LEVELS)
        check_choice("precision", self.precision, list(PRECISIONS))
        if self.device == "onnxruntime" and self.precision != "fp32":
            raise PasslabError("ONNX Runtime runs a model in its own types. Leave `precision` out.")

    def build(self, model: Model) -> Program | OnnxRuntime:
        if self.device == "onnxruntime":
            return OnnxRuntime(model, optimizer=self.optimize != "none")
        return compile(model, device=self.device, optimize=self.optimize, precision=self.precision)


@dataclass
class Contestant:
    outputs: Arrays
    stopwatch: Stopwatch
    device: str
    precision: str = ""
    optimize: str = ""
    model: Model | None = None
    launches: float = math.nan
    arena_bytes: float = math.nan
    weight_bytes: float = math.nan
    build_seconds: float = math.nan


def loaded(variant: Any) -> Any:
    """A Model, unless the variant is something that already runs."""
    is_exported = type(variant).__name__ == "ONNXProgram"  # Callable, but it stands for its model.
    return variant if callable(variant) and not is_exported else load(variant)


def model_of(variant: Any) -> Model | None:
    if isinstance(variant, Program | OnnxRuntime):
        return variant.model
    return variant if isinstance(variant, Model) else None


def enter(variant: Any, inputs: Arrays, names: Sequence[str], settings: Settings) -> Contestant:
    """Builds a loaded variant and runs it once. `names` are for outputs that have none."""
    if isinstance(variant, Model):
        start = time.perf_counter()
        contestant = enter(settings.build(variant), inputs, names, settings)
        contestant.build_seconds = time.perf_counter() - start
        return contestant
    if isinstance(variant, Program):
        stopwatch, memory = variant.stopwatch(inputs), variant.memory
        return Contestant(
            _named(variant(inputs), names),
            stopwatch,
            variant.device_name,
            variant.precision,
            variant.optimize,
            variant.model,
            launches=len(variant.steps),
            arena_bytes=memory.arena_bytes,
            weight_bytes=memory.weight_bytes,
        )
    if isinstance(variant, OnnxRuntime):
        level = "full" if variant.optimizer else "none"
        clock = wall_clock(lambda: variant(inputs))
        return Contestant(variant(inputs), clock, variant.name, "fp32", level, variant.model)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(variant, torch.nn.Module):
        return _torch_module(torch, variant, inputs, names)
    own = {name: _on_host(array) for name, array in inputs.items()}  # It may write to them.
    outputs = _first_outputs(lambda: variant(own), names, "a dict of arrays")
    return Contestant(outputs, wall_clock(lambda: variant(own)), "a Python callable")


def _torch_module(torch: Any, module: Any, inputs: Arrays, names: Sequence[str]) -> Contestant:
    place = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    tensors = {name: torch.tensor(_on_host(x), device=place) for name, x in inputs.items()}
    by_name = tensors.keys() <= inspect.signature(module.forward).parameters.keys()

    def call() -> Any:
        with torch.no_grad():
            results = module(**tensors) if by_name else module(*tensors.values())
        if place.type == "cuda":
            torch.cuda.synchronize(place)
        return results

    outputs = _first_outputs(call, names, "a tensor for each input")
    return Contestant(outputs, wall_clock(call), f"PyTorch {torch.__version__} ({place})")


def _first_outputs(call: Callable[[], Any], names: Sequence[str], arguments: str) -> Arrays:
    try:
        results = call()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PasslabError(f"Called with {arguments}, it raised {cause}") from error
    if isinstance(results, Mapping) and not (names and results.keys() >= set(names)):
        results = list(results.values()) if names else results
    elif isinstance(results, Mapping):
        results = {name: results[name] for name in names}
    return _named(results, names)


def _named(results: Any, names: Sequence[str]) -> Arrays:
    if not isinstance(results, Mapping):
        listed = results if isinstance(results, list | tuple) else [results]
        fitting = names if len(names) == len(listed) else map(str, range(len(listed)))
        results = dict(zip(fitting, listed, strict=True))
    return {name: _on_host(result) for name, result in results.items()}


def _on_host(result: Any) -> Any:
    if hasattr(result, "detach"):
        result = result.detach().cpu()
    elif hasattr(result, "__cuda_array_interface__"):
        result = result.get()
    return result if isinstance(result, list | dict | None) else np.asarray(result).copy()
