"""The Program: a compiled model that is called with arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from passlab.core import hooks
from passlab.core.errors import DeviceError, InputError, unknown_name
from passlab.core.frames import DataFrame, frame
from passlab.devices.device import Arrays, Device
from passlab.devices.specializing import Specializer
from passlab.graph.interface import bind_sizes, example_shapes
from passlab.graph.model import Model
from passlab.graph.provenance import history
from passlab.graph.shapes import declared
from passlab.kernels.generation import KernelLaunch
from passlab.kernels.steps import Step
from passlab.ops import Fact
from passlab.planner.plan import Memory, Plan, Target

_COLUMNS = "implementation operators kernel output layout nodes bytes flops note"


class Program(hooks.Displayable):
    """Call it with a dict of arrays. It plans each new set of shapes once.

    `steps`, `kernels` and `memory` describe the latest call. Before the first, they describe
    small example shapes.
    """

    def __init__(
        self,
        model: Model,
        build: Callable[[frozenset[str]], Specializer],
        target: Target,
        device: Device | None,
        optimize: str,
    ) -> None:
        self.model, self.optimize, self.precision = model, optimize, target.precision
        self.device = target.device
        self.device_name = device.name if device else "CUDA (dry run)"
        self._device, self._build = device, build
        self._declared = {str(value.name): declared(value) for value in model.ir.graph.inputs}
        self._required, self._outputs = set(model.inputs), list(model.outputs)
        # Initializers that a call does not override are constants, so each choice has a graph.
        self._latest = build(frozenset())
        self._graphs: dict[frozenset[str], Specializer] = {frozenset(): self._latest}
        self._lock = threading.RLock()

    @property
    def _runner(self) -> Device:
        if self._device is None:
            raise DeviceError("This program is a dry run. Compile without dry_run to call it.")
        return self._device

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        """Results are new arrays. They are on the GPU if any input is."""
        device = self._runner
        arrays = self._checked(inputs, device)
        on_device = any(map(device.is_on_device, arrays.values()))
        overridden = frozenset(arrays.keys() - self._required)
        with self._lock:
            if overridden not in self._graphs:
                self._graphs[overridden] = self._build(overridden)
            self._latest = self._graphs[overridden]
            values = self._latest.run(device, arrays, on_device)
            own = {name for plan in self.plans for name in plan.outputs}
        results = {name: values[name] for name in self._outputs}
        for name, result in results.items():
            if name not in own and hasattr(result, "dtype"):  # An input or a constant, perhaps.
                movable = on_device and result.dtype.kind != "O"
                results[name] = (device.to_device(result) if movable else result).copy()
        return results

    def _checked(self, inputs: Mapping[str, Any], device: Device) -> Arrays:
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"Give a dict of arrays for {', '.join(map(repr, self.model.inputs))}."
            )
        arrays, shapes = {}, {}
        for name, given in inputs.items():
            if name not in self._declared:
                raise InputError(unknown_name("input", name, self._declared))
            wanted = self._declared[name]
            if wanted.container is not None:
                arrays[name] = given
                continue
            array = device.accept(given)
            if array.dtype.kind == "U" or (wanted.dtype and not hasattr(given, "dtype")):
                array = _from_python(array, wanted)
            if wanted.dtype is not None and array.dtype != wanted.dtype:
                raise InputError(
                    f"Input {name!r} is {array.dtype}, but the model takes {wanted.dtype}."
                )
            arrays[name], shapes[name] = array, array.shape
        if missing := self._required - arrays.keys():
            raise InputError(f"Missing input: {', '.join(map(repr, sorted(missing)))}.")
        bind_sizes(self._declared, shapes)
        return arrays

    def stopwatch(self, inputs: Mapping[str, Any]) -> Callable[[int], float]:
        """Returns a function that runs the program `n` times, and gives milliseconds per run.

        The inputs stay on the device, and a GPU is timed with CUDA events. Where shapes depend on
        data, the host's part between segments is included.
        """
        device = self._runner
        self(inputs)
        chosen = self._latest.latest()[0]
        is_whole = chosen.rest is None and not chosen.plan.eager

        def measure(count: int) -> float:
            def work() -> None:
                for _ in range(count):
                    chosen.executable.replay() if is_whole and chosen.executable else self(inputs)

            with self._lock:
                return device.milliseconds(work) / count

        return measure

    @property
    def plans(self) -> list[Plan]:
        """The plan, followed by more where shapes depend on data."""
        with self._lock:
            if not self._latest.latest():
                inputs = self.model.inputs
                shapes = example_shapes(inputs)
                facts = {n: Fact(inputs[n].dtype, shape) for n, shape in shapes.items()}
                self._latest.specialize({**dict.fromkeys(inputs), **facts})
            return [each.plan for each in self._latest.latest()]

    @property
    def steps(self) -> DataFrame:
        """A row for each launch, library calls included."""
        rows: list[tuple[Any, ...]] = []
        for plan in self.plans:
            rows += [_row(step, launch) for step in plan.steps for launch in step.launches]
            note = "its shapes depend on the data"
            rows += [("host", n.op_type, "", "", "", history(n)[0], 0, 0, note) for n in plan.eager]
        return frame(rows, _COLUMNS.split())

    @property
    def kernels(self) -> dict[str, str]:
        """The CUDA source of each generated kernel, by name. The CPU device has none."""
        launches = (each for plan in self.plans for step in plan.steps for each in step.launches)
        return {each.name: each.source for each in launches if isinstance(each, KernelLaunch)}

    @property
    def memory(self) -> Memory:
        return Memory(*map(sum, zip(*(plan.memory for plan in self.plans), strict=True)))

    def __repr__(self) -> str:
        return (
            f"Program {self.model.name!r} on {self.device_name}, {self.precision}, "
            f"optimize={self.optimize!r}"
        )


def _from_python(array: Any, wanted: Fact) -> Any:
    """Lists and numbers have no type of their own, and take the model's unless that loses data."""
    fits = wanted.dtype.kind == "O" or np.can_cast(array.dtype, wanted.dtype, "same_kind")
    return array.astype(wanted.dtype) if fits else array


def _row(step: Step, launch: Any) -> tuple[Any, ...]:
    out = next(iter(step.outputs.values()))
    return (
        step.implementation,
        " + ".join(step.op_types),
        getattr(launch, "name", ""),
        repr(Fact(out.dtype, out.shape)),
        "plain" if out.is_dense() else f"axes {list(out.order)}",
        tuple(dict.fromkeys(n for each in step.operations for n in history(each.node)[0])),
        sum(view.touched_bytes for view in step.views),
        step.flops if launch is step.launches[0] else 0,
        "; ".join(f"not {name}: {reason}" for name, reason in step.passed_over.items()),
    )
