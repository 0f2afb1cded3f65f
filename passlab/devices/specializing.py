"""Runs a graph at whatever shapes arrive, keeping the plans for the most recent ones."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.core.errors import PasslabError
from passlab.devices.control_flow import CONTROL_FLOW, Control
from passlab.devices.cpu.device import CpuDevice
from passlab.devices.device import Arrays, Device, Executable, naming
from passlab.graph.interface import check_can_make_up
from passlab.graph.structure import describe, is_op, read_values
from passlab.ops import Fact, dtypes
from passlab.ops.evaluation import evaluate
from passlab.ops.namespace import NUMPY
from passlab.planner.plan import Plan, Segment, Target
from passlab.planner.segments import cut, extract
from passlab.planner.stages import make_plan, prepare
from passlab.rewrite.passes import Pass

MAX_PLANS = 8
# On made-up inputs a loop may never end, and two rounds show all that its body does.
_REHEARSED_ROUNDS = 2


def _is_tensor(item: Any) -> bool:
    return hasattr(item, "dtype")


def _ones(name: str, fact: Fact) -> Any:
    check_can_make_up(name, fact)
    return np.ones(fact.shape, fact.dtype)


class _Call(NamedTuple):
    """What all the parts of one call share. `used` collects their plans, each once."""

    device: Device
    used: dict[Specialization, None]
    max_rounds: int | None = None

    def namespace(self, items: Sequence[Any]) -> Any:
        arrays = (x for item in items for x in (item if isinstance(item, list) else [item]))
        is_there = any(_is_tensor(x) and self.device.is_on_device(x) for x in arrays)
        return self.device.xp if is_there else NUMPY

    def delivered(self, item: Any, on_device: bool) -> Any:
        """A result where the caller wants it. The elements of a sequence are copies."""
        if isinstance(item, list):
            return [self.delivered(each, on_device).copy() for each in item]
        return item if on_device or not _is_tensor(item) else self.device.to_host(item)


class Specialization:
    """One plan, and what follows it. It takes device memory only when it first runs."""

    def __init__(self, plan: Plan, owner: Specializer) -> None:
        self.plan, self._owner = plan, owner
        self.executable: Executable | None = None
        self.rest = plan.rest and Specializer(plan.rest, owner.stages, owner.target)
        self._bodies: dict[ir.Graph, Specializer] = {}
        self._can_stay = all(view.dtype in dtypes.ORDINARY for view in plan.outputs.values())

    def run(self, call: _Call, values: Arrays, on_device: bool) -> None:
        assert self.executable is not None
        call.used[self] = None
        values.update(self.plan.constants)
        if self.plan.outputs:
            stays = on_device or bool(self.plan.eager or self.rest)
            values.update(self.executable.run(values, stays and self._can_stay))
        for node in self.plan.eager:
            with naming(functools.partial(describe, node)):
                results = self._run_eagerly(node, call, values)
            values.update(zip((str(value.name) for value in node.outputs), results, strict=False))
        if self.rest:
            self.rest.fill(call, values, on_device)

    def _run_eagerly(self, node: ir.Node, call: _Call, values: Arrays) -> list[Any]:
        if not is_op(node, *CONTROL_FLOW):
            given = {value: values[str(value.name)] for value in read_values(node)}
            return evaluate(node, self.plan.opsets, given, call.namespace(list(given.values())))

        def run_body(attribute: str, inputs: Sequence[Any]) -> list[Any]:
            graph = node.attributes[attribute].as_graph()
            body = self._body(graph)
            local = {name: values[name] for name in body.input_names[len(graph.inputs) :]}
            local.update(zip(body.input_names[: len(graph.inputs)], inputs, strict=True))
            body.fill(call, local, on_device=True)
            return [local[name] for name in body.output_names]

        version = node.version or self.plan.opsets[""]
        control = Control(node, version, run_body, call.namespace, call.max_rounds)
        inputs = (value and values[str(value.name)] for value in node.inputs)
        return CONTROL_FLOW[node.op_type](control, *inputs)

    def _body(self, graph: ir.Graph) -> Specializer:
        """A body is planned when it first runs: a branch that is not taken may not even fit."""
        if graph not in self._bodies:
            owner = self._owner
            model = extract(owner.segment.model, graph, graph.outputs, graph.inputs)[0]
            for value in model.graph.inputs:
                value.shape = None  # It may change from round to round.
            segment = prepare(model, owner.stages, owner.target)
            self._bodies[graph] = Specializer(segment, owner.stages, owner.target)
        return self._bodies[graph]

    def family(self) -> Iterator[Specialization]:
        """This plan, and those that exist only for its sake."""
        yield self
        for inner in (self.rest, *self._bodies.values()):
            if inner is not None:
                yield from inner.specializations()

    def close(self) -> None:
        if self.executable is not None:
            self.executable.close()


class _Part:
    """A stretch of a graph whose shapes follow from those of its inputs, with its recent plans."""

    def __init__(self, segment: Segment, owner: Specializer) -> None:
        self._segment, self._owner = segment, owner
        self._input_names = [str(value.name) for value in segment.model.graph.inputs]
        self.recent: OrderedDict[Hashable, Specialization] = OrderedDict()

    def specialize(self, values: Mapping[str, Any]) -> Specialization:
        by_value, owner = self._segment.by_value, self._owner
        tensors = {name: values[name] for name in self._input_names if _is_tensor(values[name])}
        tensors.update((name, NUMPY.on_host(tensors[name])) for name in by_value & tensors.keys())
        key = tuple(
            [(n, x.dtype, x.shape, n in by_value and x.tobytes()) for n, x in tensors.items()]
        )
        if key not in self.recent:
            facts = {
                name: Fact.of(np.array(x)) if name in by_value else Fact(x.dtype, x.shape)
                for name, x in tensors.items()
            }
            plan = make_plan(self._segment, owner.stages, owner.target, facts)
            self.recent[key] = Specialization(plan, owner)
        self.recent.move_to_end(key)
        return self.recent[key]

    def loaded(self, call: _Call, values: Arrays) -> Specialization:
        chosen = self.specialize(values)
        try:
            chosen.executable = chosen.executable or call.device.load(chosen.plan)
        finally:  # Only now, so that the weights always have a plan that holds them.
            while len(self.recent) > MAX_PLANS:
                for evicted in self.recent.popitem(last=False)[1].family():
                    evicted.close()
                    call.used.pop(evicted, None)
        return chosen


class Specializer:
    def __init__(self, segment: Segment, stages: Pass, target: Target) -> None:
        self.segment, self.stages, self.target = segment, stages, target
        self.input_names = [str(value.name) for value in segment.model.graph.inputs]
        self.output_names = [str(value.name) for value in segment.model.graph.outputs]
        self._parts = [_Part(each, self) for each in cut(segment)]
        self._latest: list[Specialization] = []

    def specialize(self, inputs: Mapping[str, Any]) -> Specialization:
        """The first plan for these inputs, for which Facts would do as well as arrays."""
        self._latest = [self._parts[0].specialize(inputs)]
        return self._latest[0]

    def rehearse(self, inputs: Mapping[str, Fact | None]) -> None:
        """Also makes the plans that depend on data, by running on the host with inputs of ones.

        It gets as far as such inputs are valid.
        """
        self.specialize(inputs)
        if not self.is_whole and all(fact and fact.is_static for fact in inputs.values()):
            call = _Call(CpuDevice(), dict.fromkeys(self._latest), _REHEARSED_ROUNDS)
            with contextlib.suppress(PasslabError):
                ones = {name: _ones(name, fact) for name, fact in inputs.items() if fact}
                self.fill(call, ones, on_device=False)
            self._latest = list(call.used)
            for each in self._latest:
                each.executable = None

    def latest(self) -> list[Specialization]:
        """The plans of the most recent run, those of bodies included, in order of first use."""
        return self._latest

    @property
    def is_whole(self) -> bool:
        """Whether the latest plan is all that there is to a run."""
        first = self._latest[0]
        return len(self._parts) == 1 and first.rest is None and not first.plan.eager

    def fill(self, call: _Call, values: Arrays, on_device: bool) -> None:
        """Adds the results to `values`. What one part gives the next stays on the device."""
        for part in self._parts:
            stays = on_device or part is not self._parts[-1]
            part.loaded(call, values).run(call, values, stays)

    def run(self, device: Device, inputs: Arrays, on_device: bool) -> Arrays:
        call, values = _Call(device, {}), dict(inputs)
        try:
            self.fill(call, values, on_device)
        finally:
            self._latest = list(call.used) or self._latest
        return {name: call.delivered(values[name], on_device) for name in self.output_names}

    def specializations(self) -> Iterator[Specialization]:
        for part in self._parts:
            for each in part.recent.values():
                yield from each.family()

    def close(self) -> None:
        """Cancels whatever is still being compiled in the background."""
        for each in self.specializations():
            each.close()
