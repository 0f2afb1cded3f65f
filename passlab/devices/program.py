"""The Program: a compiled model that is called with arrays."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from passlab.core import hooks
from passlab.core.collector import holds
from passlab.core.errors import DeviceError, InputError, unknown_name
from passlab.core.files import PathLike
from passlab.core.frames import DataFrame
from passlab.devices import tables
from passlab.devices.device import Arrays, Device, Executable
from passlab.devices.specializing import Specializer
from passlab.graph.interface import bind_sizes, example_shapes, fitting_sizes
from passlab.graph.model import Model
from passlab.graph.shapes import declared
from passlab.kernels.generation import KernelLaunch
from passlab.ops import Fact
from passlab.planner.floors import PEAKS, Peaks
from passlab.planner.plan import Memory, Plan, Target

# Builds the graph for the initializers that a call overrides, and up to a stage if one is named.
Build = Callable[[frozenset[str], str | None], Specializer]


class _Shortcut(NamedTuple):
    """The latest call, if one plan made all its results. One like it needs no checks."""

    signature: list[Any]
    executable: Executable
    on_device: bool


def _signature(inputs: Mapping[str, Any]) -> list[Any]:
    try:
        return [(name, type(x), x.dtype, x.shape) for name, x in inputs.items()]
    except AttributeError:
        return []


def _loaded_bytes(graphs: Mapping[Any, Specializer]) -> int:
    plans = (each for graph in graphs.values() for each in graph.specializations())
    return sum(each.plan.memory.arena_bytes + each.plan.memory.weight_bytes for each in plans)


class Program(hooks.Displayable):
    """Call it with a dict of arrays. It plans each new set of shapes once.

    `steps`, `kernels` and `memory` describe the latest call. Before the first, they describe
    small example shapes.
    """

    def __init__(
        self,
        model: Model,
        build: Build,
        target: Target,
        device: Device | None,
        optimize: str,
        stages: list[str],
    ) -> None:
        self.model, self.optimize, self.precision = model, optimize, target.precision
        self.device, self.stages = target.device, stages
        self.device_name = device.name if device else "CUDA (dry run)"
        self._device, self._build = device, build
        self._declared = {str(value.name): declared(value) for value in model.ir.graph.inputs}
        self._required, self._outputs = set(model.inputs), list(model.outputs)
        # Initializers that a call does not override are constants, so each choice has a graph.
        self._latest = build(frozenset(), None)
        self._graphs: dict[frozenset[str], Specializer] = {frozenset(): self._latest}
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._shortcut: _Shortcut | None = None
        self._lock = threading.RLock()
        holds(self, functools.partial(_loaded_bytes, self._graphs))

    @property
    def _runner(self) -> Device:
        if self._device is None:
            raise DeviceError("This program is a dry run. Compile without dry_run to call it.")
        return self._device

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        """Results are new arrays. They are on the GPU if any input is."""
        with self._lock:
            shortcut = self._shortcut
            if shortcut is None or shortcut.signature != _signature(inputs):
                return self._call(inputs)
            results = shortcut.executable.run(inputs, shortcut.on_device)
        return {name: results[name] for name in self._outputs}

    def _call(self, inputs: Mapping[str, Any]) -> Arrays:
        device = self._runner
        arrays = self._checked(inputs, device)
        on_device = any(map(device.is_on_device, arrays.values()))
        overridden = frozenset(arrays.keys() - self._required)
        if overridden not in self._graphs:
            self._graphs[overridden] = self._build(overridden, None)
        self._latest, self._shortcut = self._graphs[overridden], None
        values = self._latest.run(device, arrays, on_device)
        tensors = (name for name in self._required if self._declared[name].container is None)
        self._shapes = {name: arrays[name].shape for name in tensors}
        own = {name for plan in self.plans for name in plan.outputs}
        results = {name: values[name] for name in self._outputs}
        for name, result in results.items():
            if name not in own and hasattr(result, "dtype"):  # An input or a constant, perhaps.
                movable = on_device and result.dtype.kind != "O"
                results[name] = (device.to_device(result) if movable else result).copy()
        executable, signature = self._only_executable(), _signature(inputs)
        is_direct = all(arrays[name] is inputs[name] for name in inputs) and own >= results.keys()
        if executable and signature and is_direct:
            self._shortcut = _Shortcut(signature, executable, on_device)
        return results

    def _only_executable(self) -> Executable | None:
        """What ran the latest call, if that was one plan which does not depend on the data."""
        return self._latest.latest()[0].executable if self._latest.is_whole else None

    def _checked(self, inputs: Mapping[str, Any], device: Device) -> Arrays:
        if not isinstance(inputs, Mapping):
            names = ", ".join(map(repr, self.model.inputs))
            raise InputError(f"Give a dict of arrays for {names}.")
        arrays, shapes = {}, {}
        for name, given in inputs.items():
            if name not in self._declared:
                raise InputError(unknown_name("input", name, self._declared))
            wanted = self._declared[name]
            if wanted.container is not None:
                arrays[name] = given
                continue
            try:
                array = device.accept(given)
            except (ValueError, TypeError, BufferError, RuntimeError) as error:
                raise InputError(
                    f"Input {name!r} is no array for {device.name}: {error}"
                ) from error
            is_untyped = array.dtype.kind == "U" or not hasattr(given, "dtype")
            if wanted.dtype is not None and is_untyped:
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

    def _executables(self) -> list[Executable]:
        return [each.executable for each in self._latest.latest() if each.executable]

    def wait(self) -> None:
        """Waits for the kernels of the latest shapes, which may be compiling in the background."""
        with self._lock:
            for executable in self._executables():
                executable.finish_building()

    def close(self) -> None:
        """Cancels whatever is still compiling in the background."""
        with self._lock:
            for graph in self._graphs.values():
                graph.close()

    def stopwatch(self, inputs: Mapping[str, Any]) -> Callable[[int], float]:
        """Returns a function that runs the program `n` times, and gives milliseconds per run.

        The inputs stay on the device, and a GPU is timed with CUDA events. Where shapes depend on
        data, the host's part between segments is included. Warm it up with a run or two.
        """
        with self._lock:
            self(inputs)
            self.wait()
            executable = self._only_executable()

        def measure(count: int) -> float:
            def work() -> None:
                for _ in range(count):
                    executable.replay() if executable else self(inputs)

            with self._lock:
                return self._runner.milliseconds(work) / count

        return measure

    def _plans_of(self, graph: Specializer) -> list[Plan]:
        if not graph.latest():
            inputs = self.model.inputs
            if self._shapes is None:
                self._shapes = example_shapes(inputs, fitting_sizes(graph.segment.model))
            facts = {name: Fact(inputs[name].dtype, shape) for name, shape in self._shapes.items()}
            plan = graph.specialize if self._device else graph.rehearse
            plan({**dict.fromkeys(inputs), **facts})
        return [each.plan for each in graph.latest()]

    @property
    def plans(self) -> list[Plan]:
        """The plan, followed by more where shapes depend on data."""
        with self._lock:
            return self._plans_of(self._latest)

    @property
    def steps(self) -> DataFrame:
        """A row for each launch, library calls included."""
        return tables.steps_table(self.plans)

    def steps_after(self, stage: str) -> DataFrame:
        """`steps` as it would be if the build stopped after one of `stages`."""
        return tables.steps_table(self._plans_of(self._build(frozenset(), stage)))

    def dump(self, folder: PathLike) -> None:
        """Writes a folder for each stage, with the graph, nodes and steps after it."""
        for number, stage in enumerate(self.stages, 1):
            plans = self._plans_of(self._build(frozenset(), stage))
            name = f"{number:02}-{re.sub('[^A-Za-z0-9_]+', '_', stage)}"
            tables.dump(Path(folder).expanduser() / name, self.model, plans, plans[0].graph)

    @property
    def kernels(self) -> dict[str, str]:
        """The CUDA source of each generated kernel, by name. The CPU device has none."""
        launches = (each for plan in self.plans for step in plan.steps for each in step.launches)
        return {each.name: each.source for each in launches if isinstance(each, KernelLaunch)}

    @property
    def memory(self) -> Memory:
        return Memory(*map(sum, zip(*(plan.memory for plan in self.plans), strict=True)))

    def profile(
        self, inputs: Mapping[str, Any] | None = None, *, peaks: Peaks | None = None
    ) -> DataFrame:
        """`steps`, with `floor_us`: an estimate of the least time that bytes and FLOPs allow.

        Given inputs, it also has `time_us`, which is measured for each step alone.
        """
        peaks = peaks or PEAKS[self.device]
        with self._lock:
            if inputs is not None:
                self(inputs)
                self.wait()
            plans, table = self.plans, self.steps
            floors = [[peaks.floor_us(step, self.precision) for step in p.steps] for p in plans]
            table["floor_us"] = tables.for_each_launch(plans, floors)
            if inputs is not None:
                times = [executable.step_microseconds() for executable in self._executables()]
                table["time_us"] = tables.for_each_launch(plans, times)
        table.attrs.update(
            floor_us=f"an estimate for {peaks.name}, not a measurement",
            bytes_per_us=peaks.bytes_per_us,
            flops_per_us=peaks.matrix_flops_per_us(self.precision),
        )
        return table

    def plot(self, kind: str = "time", **options: Any) -> Any:
        """A matplotlib figure: "time", "memory", "streams" or "roofline". `inputs=` measures."""
        return hooks.call("plot", self, kind, **options)

    def __repr__(self) -> str:
        return (
            f"Program {self.model.name!r} on {self.device_name}, {self.precision}, "
            f"optimize={self.optimize!r}"
        )


def _from_python(array: Any, wanted: Fact) -> Any:
    """Lists and numbers have no type of their own, and take the model's unless that loses data."""
    fits = wanted.dtype.kind == "O" or np.can_cast(array.dtype, wanted.dtype, "same_kind")
    return array.astype(wanted.dtype) if fits else array
