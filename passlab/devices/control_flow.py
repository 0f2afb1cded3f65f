"""If, Loop, Scan and SequenceMap. Each body is a program of its own, driven from the host."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.graph.shapes import declared
from passlab.graph.structure import is_op
from passlab.ops import dtypes
from passlab.ops.base import axis_of
from passlab.ops.containers import CONTAINER_OPERATORS
from passlab.ops.facts import Array


class Control(NamedTuple):
    """One run of a node. `call` runs the body that an attribute holds, on a list of inputs."""

    node: ir.Node
    version: int
    call: Callable[[str, Sequence[Any]], list[Any]]
    namespace: Callable[[Sequence[Any]], Any]  # The `xp` that suits some values.
    max_rounds: int | None

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def stacked(self, rounds: Sequence[Array], value: ir.Value, axis: int = 0) -> Array:
        """What the rounds gave for an output of the body. With none, its annotation must do."""
        if rounds:
            xp = self.namespace(rounds)
            return xp.stack([xp.asarray(each) for each in rounds], axis)
        fact = declared(value)
        shape = [size if isinstance(size, int) else 0 for size in fact.shape or ()]
        shape.insert(axis_of(axis, len(shape) + 1), 0)
        return np.empty(shape, fact.dtype or dtypes.FLOAT32)


def _branch(control: Control, condition: Array) -> list[Any]:
    return control.call("then_branch" if condition.item() else "else_branch", [])


def _loop(control: Control, limit: Array = None, condition: Array = None, *state: Any) -> list[Any]:
    body, carried = control.attribute("body"), len(state)
    counter_shape, flag_shape = ((1,) * len(value.shape or ()) for value in body.inputs[:2])
    going = condition is None or bool(condition.item())
    collected: list[list[Array]] = [[] for _ in body.outputs[1 + carried :]]
    numbers = itertools.count() if limit is None else range(limit.item())
    for number in itertools.islice(numbers, control.max_rounds if going else 0):
        counter, flag = np.full(counter_shape, number, np.int64), np.full(flag_shape, True)
        condition, *results = control.call("body", [counter, flag, *state])
        state = tuple(results[:carried])
        for rounds, result in zip(collected, results[carried:], strict=True):
            rounds.append(result)
        if not condition.item():
            break
    return [*state, *map(control.stacked, collected, body.outputs[1 + carried :])]


def _scan_once(control: Control, *inputs: Array) -> list[Any]:
    body, carried = control.attribute("body"), len(inputs) - control.attribute("num_scan_inputs")
    state, emitted = list(inputs[:carried]), body.outputs[carried:]

    def setting(name: str, position: int) -> int:
        return (control.attribute(name) or [0] * (position + 1))[position]

    lines = []
    for position, x in enumerate(inputs[carried:]):
        axis = axis_of(setting("scan_input_axes", position), x.ndim)
        line = x.transpose((axis, *range(axis), *range(axis + 1, x.ndim)))
        backwards = setting("scan_input_directions", position) or setting("directions", position)
        lines.append(line[::-1] if backwards else line)
    if len({len(line) for line in lines}) > 1:
        raise ValueError(f"the scanned inputs have the lengths {[len(line) for line in lines]}")
    collected: list[list[Array]] = [[] for _ in emitted]
    for number in range(len(lines[0])):
        results = control.call("body", [*state, *(line[number, ...] for line in lines)])
        state = results[:carried]
        for rounds, result in zip(collected, results[carried:], strict=True):
            rounds.append(result)
    for position, (rounds, value) in enumerate(zip(collected, emitted, strict=True)):
        ordered = rounds[::-1] if setting("scan_output_directions", position) else rounds
        state.append(control.stacked(ordered, value, setting("scan_output_axes", position)))
    return state


def _scan(control: Control, *inputs: Array) -> list[Any]:
    if control.version > 8:
        return _scan_once(control, *inputs)
    lengths, *batched = inputs  # In opset 8, everything has a batch axis.
    if lengths is not None and set(lengths.tolist()) - {batched[-1].shape[1]}:
        raise ValueError("sequences of unequal lengths are not supported in opset 8")
    rows = [_scan_once(control, *(x[i, ...] for x in batched)) for i in range(len(batched[0]))]
    return [
        control.stacked([row[position] for row in rows], value)
        for position, value in enumerate(control.attribute("body").outputs)
    ]


def _map(control: Control, items: list[Array], *others: Any) -> list[Any]:
    columns = [each if isinstance(each, list) else [each] * len(items) for each in others]
    rows = [control.call("body", row) for row in zip(items, *columns, strict=True)]
    return [[row[position] for row in rows] for position in range(len(control.node.outputs))]


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "If": _branch,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _map,
}


def eager_implementation(node: ir.Node, device: str) -> str:
    """How a node that runs between plans is run, in the words of `Program.steps`."""
    if is_op(node, *CONTROL_FLOW):
        return "inner program"
    if is_op(node, "NonZero", "Slice", "Identity", *CONTAINER_OPERATORS):
        return "numpy" if device == "cpu" else "array"
    if device != "cpu":
        return "host"
    return "numpy" if is_op(node, "NonMaxSuppression") else "reference"
