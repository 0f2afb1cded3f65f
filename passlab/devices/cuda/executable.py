"""A plan on the GPU. All memory is allocated first, and then the launches are captured."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from passlab.core.errors import DeviceError
from passlab.devices.cuda.binding import Binder, Toolbox, in_turn, microseconds
from passlab.devices.cuda.driver import Action
from passlab.devices.cuda.memory import PlanMemory, Port
from passlab.devices.cuda.tuning import Tuner
from passlab.devices.device import Arrays, Executable, Stored, bad_index
from passlab.kernels import registry
from passlab.kernels.memory import Buffer, View
from passlab.kernels.registry import ArrayLaunch
from passlab.kernels.steps import Step, Unsupported
from passlab.ops import dtypes
from passlab.ops.facts import Array
from passlab.planner.plan import Plan

_BACKGROUND = ThreadPoolExecutor(1, "passlab-compile")
# Kernels are compiled this many at a time, and what has not started can be cancelled.
_BATCH = 8


def _is_eager(step: Step) -> bool:
    return isinstance(step.launches[0], ArrayLaunch)


class CudaExecutable(Executable):
    def __init__(
        self,
        plan: Plan,
        tools: Toolbox,
        weight: Callable[[Buffer], Stored],
        distrusted: dict[str, str],
    ) -> None:
        super().__init__(plan)
        driver = self._driver = tools.driver
        self.memory = PlanMemory(plan, driver, weight)
        self._binder = Binder(tools, self.memory, plan.target.precision)
        self._tuner = functools.partial(
            Tuner, self._binder, distrusted, autotune=plan.target.autotune
        )
        self._inputs = {name: Port(view, self.memory, driver) for name, view in plan.inputs.items()}
        self._outputs = {name: Port(v, self.memory, driver) for name, v in plan.outputs.items()}
        self._actions: dict[Step, Action] = {}
        self._stand_ins: dict[Step, Action] = {}
        self._compiling: list[Future[None]] = []
        self._flags: Port | None = None
        self._replay: Action | None = None
        self._is_one_graph = False

    def build(self, examine: bool = False) -> None:
        """Gives every step its action, but for those that have a stand-in for now."""
        plan = self.plan
        steps = [s for s in plan.steps if s not in self._actions and s not in self._stand_ins]
        self._actions.update(zip(steps, self._tuner(examine).settle(steps), strict=True))
        launches = (launch for step in plan.steps for launch in step.launches)
        if any(
            v.buffer is plan.faults for each in launches for v in getattr(each, "arguments", ())
        ):
            flags = View(plan.faults, dtypes.INT32, (len(plan.steps),), (1,))
            self._flags = Port(flags, self.memory, self._driver)
            self._clear_flags()

    def build_in_background(self) -> None:
        """Steps whose kernels are new run in CuPy's general array code until those are ready."""
        tools = self._binder.tools
        waiting: dict[str, object] = {}
        for step in self.plan.steps:
            if step.implementation == "generated" and tools.missing(step.launches):
                with contextlib.suppress(Unsupported):
                    self._stand_ins[step] = self._binder.candidates(registry.cupy_code(step), 0)[
                        0
                    ]()
                    waiting.update((each.name, each) for each in step.launches)
        self.build()
        launches = list(waiting.values())
        batches = (launches[start : start + _BATCH] for start in range(0, len(launches), _BATCH))
        self._compiling = [_BACKGROUND.submit(tools.compile, batch) for batch in batches]

    def finish_building(self) -> None:
        if self._stand_ins:
            self.close()
            wait([future for future in self._compiling if not future.cancelled()])
            self._stand_ins.clear()
            with self._driver.active():
                self.build()

    def close(self) -> None:
        for future in self._compiling:
            future.cancel()

    def _side_by_side(self, steps: Sequence[Step]) -> list[Action]:
        """One phase. Its other streams start after stream 0 and end before that goes on."""
        others = sorted({step.stream for step in steps} - {0})
        forks = [functools.partial(self._driver.wait, stream, 0) for stream in others]
        joins = [functools.partial(self._driver.wait, 0, stream) for stream in others]
        return [*forks, *(self._stand_ins.get(s) or self._actions[s] for s in steps), *joins]

    def _stretches(self) -> list[tuple[bool, Action]]:
        """The work in order, with whether each stretch of it is in array code."""
        stretches = []
        for eager, steps in itertools.groupby(self.plan.steps, _is_eager):
            phases = (list(each) for _, each in itertools.groupby(steps, lambda step: step.phase))
            stretches.append((eager, in_turn(a for p in phases for a in self._side_by_side(p))))
        return stretches

    def replay(self) -> None:
        if self._replay is not None:
            self._replay()
            return
        if all(future.done() for future in self._compiling):
            self.finish_building()
        stretches = self._stretches()
        try:
            # The first run loads kernels and starts libraries, which a capture does not allow.
            in_turn(work for _, work in stretches)()
        except DeviceError:
            if not self._stand_ins:
                raise
            self.finish_building()  # CuPy lacks something that the kernels do not need.
            self.replay()
            return
        if not self._stand_ins:
            capture = self._driver.capture
            self._replay = in_turn([work if eager else capture(work) for eager, work in stretches])
            self._is_one_graph = not any(eager for eager, _ in stretches)

    def run(self, inputs: Mapping[str, Array], on_device: bool) -> Arrays:
        if on_device:
            return self._run_on_device(inputs)
        with self._driver.selected() if self._is_one_graph else self._driver.active():
            for name, port in self._inputs.items():
                port.send(inputs[name])
            self.replay()
            for port in self._outputs.values():
                port.request()
            self._wait_and_check()
            return {name: port.receive() for name, port in self._outputs.items()}

    def _run_on_device(self, inputs: Mapping[str, Array]) -> Arrays:
        driver, array = self._driver, self.memory.array
        with driver.selected():  # From the pool of the caller's stream, where they will be used.
            results = {n: driver.xp.empty(v.shape, v.dtype) for n, v in self.plan.outputs.items()}
        with driver.active():
            for name, port in self._inputs.items():
                if driver.is_on_device(inputs[name]):
                    array(port.view)[...] = inputs[name]
                else:
                    port.send(inputs[name])
            self.replay()
            for name, port in self._outputs.items():
                results[name][...] = array(port.view)
            self._wait_and_check()
        return results

    def _wait_and_check(self) -> None:
        if self._flags is not None:
            self._flags.request()
        self._driver.synchronize()
        if self._flags is not None and 1 in (flags := self._flags.receive()).tobytes():
            self._clear_flags()
            owners = {step.fault_flag.offset: step for step in self.plan.steps if step.fault_flag}
            raise bad_index(owners[int(flags.argmax())].describe())

    def _clear_flags(self) -> None:
        self._driver.fill(self.memory.start(self.plan.faults), 0, self.plan.faults.nbytes)

    def step_microseconds(self) -> list[float]:
        self.finish_building()
        with self._driver.active():
            return [
                microseconds(self._driver, in_turn(self._side_by_side([s])), not _is_eager(s))
                for s in self.plan.steps
            ]
