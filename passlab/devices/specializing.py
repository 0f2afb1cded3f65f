"""Runs a graph at whatever shapes arrive, keeping the plans for the most recent ones."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from passlab.devices.device import Arrays, Device, Executable, naming
from passlab.graph.structure import describe, read_values
from passlab.ops import Fact
from passlab.ops.evaluation import evaluate
from passlab.planner.plan import Plan, Segment, Target
from passlab.planner.stages import make_plan
from passlab.rewrite.passes import Pass

MAX_PLANS = 8


def _is_tensor(item: Any) -> bool:
    return hasattr(item, "dtype")


class Specialization:
    """One plan. It takes device memory only when it first runs."""

    def __init__(self, plan: Plan, owner: Specializer) -> None:
        self.plan = plan
        self.executable: Executable | None = None
        self.rest = plan.rest and Specializer(plan.rest, owner.stages, owner.target)


class Specializer:
    def __init__(self, segment: Segment, stages: Pass, target: Target) -> None:
        self.segment, self.stages, self.target = segment, stages, target
        self.input_names = [str(value.name) for value in segment.model.graph.inputs]
        self._recent: OrderedDict[Hashable, Specialization] = OrderedDict()

    def specialize(self, values: Mapping[str, Any]) -> Specialization:
        """The plan for these inputs. Of those not taken by value, a Fact would do as well."""
        by_value = self.segment.by_value
        tensors = {name: values[name] for name in self.input_names if _is_tensor(values[name])}
        key = tuple(
            [
                (name, x.dtype, x.shape, name in by_value and x.tobytes())
                for name, x in tensors.items()
            ]
        )
        if key not in self._recent:
            facts = {
                name: Fact.of(x.copy()) if name in by_value else Fact(x.dtype, x.shape)
                for name, x in tensors.items()
            }
            plan = make_plan(self.segment, self.stages, self.target, facts)
            self._recent[key] = Specialization(plan, self)
        self._recent.move_to_end(key)
        return self._recent[key]

    def latest(self) -> list[Specialization]:
        """The plans of the most recent run, in order."""
        chain: list[Specialization] = []
        current: Specializer | None = self
        while current is not None and current._recent:
            chain.append(next(reversed(current._recent.values())))
            current = chain[-1].rest
        return chain

    def run(self, device: Device, inputs: Arrays, on_device: bool) -> Arrays:
        """Returns the inputs, the results, and all that passed from one segment to the next."""
        values = dict(inputs)
        current: Specializer | None = self
        while current is not None:
            values.update((name, device.to_host(values[name])) for name in current.segment.by_value)
            chosen = current.specialize(values)
            if chosen.executable is None:
                chosen.executable = device.load(chosen.plan)
            # Only now, so that the weights always have a plan that holds them.
            while len(current._recent) > MAX_PLANS:
                current._recent.popitem(last=False)
            values.update(chosen.plan.constants)
            values.update(chosen.executable.run(values, on_device))
            _run_eagerly(chosen.plan, device, values)
            current = chosen.rest
        return values


def _run_eagerly(plan: Plan, device: Device, values: Arrays) -> None:
    for node in plan.eager:
        given = {value: device.to_host(values[str(value.name)]) for value in read_values(node)}
        with naming(lambda: describe(node)):  # noqa: B023
            results = evaluate(node, plan.opsets, given)
        for value, result in zip(node.outputs, results, strict=False):
            is_text = isinstance(result, np.ndarray) and result.dtype.kind == "U"
            values[str(value.name)] = result.astype(object) if is_text else result
