"""Whether two models compute the same, and where they first part if they do not."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.checks.agreement import (
    TensorSet,
    difference,
    relative_error,
    tolerance_for,
)
from passlab.checks.cases import Case, cases_for
from passlab.checks.inputs import Inputs, given_inputs
from passlab.checks.oracle import REFERENCE, Oracle, runtimes_for
from passlab.checks.sensitivity import Discrepancy, computed
from passlab.core import dims
from passlab.core.errors import DeviceError, InputError
from passlab.graph import interface
from passlab.graph.editor import Editor
from passlab.graph.model import Model, ModelLike, load
from passlab.graph.shapes import Facts
from passlab.graph.structure import all_nodes, describe, read_values
from passlab.ops.base import signature
from passlab.rewrite.run import Run


@dataclasses.dataclass
class Verdict:
    """The outcome of a comparison. It is truthy if the models agree.

    `error` is the worst relative L2 error of an output. If they disagree, `reason` says how,
    `inputs` shows it, `output` is the output that is furthest off, and `tensor` is the first
    tensor on the way to it that diverges, which the second model's `node` computes.
    """

    agree: bool
    error: float
    tolerance: float
    cases: int
    oracle: str
    reason: str = ""
    inputs: Inputs | None = None
    output: str | None = None
    tensor: str | None = None
    node: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return self.agree

    def __repr__(self) -> str:
        if self.agree:
            head = (
                f"The models agree on {self.cases} input{'s' * (self.cases != 1)}: relative error "
                f"{self.error:.2g}, tolerance {self.tolerance:.2g}, on {self.oracle}."
            )
        else:
            head = f"The models disagree. {self.reason}"
        return "\n".join([head, *self.notes])


class Baseline:
    """A model and its results, against which any number of others can be judged."""

    def __init__(
        self, model: Model, inputs: list[Inputs] | None = None, tolerance: float | None = None
    ) -> None:
        if tolerance is not None and not tolerance >= 0:
            raise InputError(f"A tolerance is a relative error of 0 or more, not {tolerance}.")
        facts = Facts(model.ir)
        self.model, self.cases = model, cases_for(model, facts, inputs)
        self.tolerance = tolerance_for(model, facts) if tolerance is None else tolerance

    def judge(self, other: Model, cases: Sequence[Case] | None = None) -> Verdict:
        """Compares the outputs, on all cases or on some."""
        runtime = self.cases.runtime if self.cases.runtime in runtimes_for(other) else REFERENCE
        cases = self.cases if cases is None else cases
        verdict = Verdict(True, 0.0, self.tolerance, len(cases), runtime, notes=[*self.cases.notes])
        other = _named_like(other, self.model)
        inputs = cases[0].inputs
        try:
            if problem := _interface_problem(self.model, other) or self._opset_problem(other):
                return _failed(verdict, problem, inputs)
            oracle = Oracle(other, runtime, self.model)
            own = None if runtime == self.cases.runtime else Oracle(self.model, runtime)
            for inputs, want in cases:
                self._compare(verdict, other, inputs, oracle(inputs), own(inputs) if own else want)
                if not verdict:
                    break
        except DeviceError as error:
            return _failed(verdict, f"The second does not run. {error}", inputs)
        return verdict

    def _compare(
        self, verdict: Verdict, other: Model, inputs: Inputs, got: Inputs, want: Inputs
    ) -> None:
        errors = {name: relative_error(got[name], want[name]) for name in want}
        verdict.error = max([verdict.error, *errors.values()])
        wrong = {name: error for name, error in errors.items() if error > self.tolerance}
        if not wrong:
            return
        with contextlib.suppress(DeviceError):
            found = Discrepancy(self.model, other, verdict.oracle, inputs, want, self.tolerance)
            if note := found.excuse(wrong):
                verdict.notes = list(dict.fromkeys([*verdict.notes, note]))
                return
        name = verdict.output = max(wrong, key=wrong.__getitem__)
        verdict.agree, verdict.inputs = False, inputs
        verdict.reason = f"Output {name!r} {difference(got[name], want[name])}{_given(inputs)}."

    def _opset_problem(self, other: Model) -> str | None:
        """ONNX Runtime runs some operators in opsets that do not have them."""
        strays = _outside_opset(other)
        for op_type in strays.keys() - (strays and _outside_opset(self.model)).keys():
            return f"The second has {describe(strays[op_type])}, which opset {other.opset} lacks."
        return None

    def explain(self, other: Model, verdict: Verdict) -> Verdict:
        """Adds the first tensor that diverges to a verdict."""
        if verdict.output is None or verdict.inputs is None:
            return verdict
        other = _named_like(other, self.model)
        ours, theirs = computed(self.model), computed(other)
        try:
            want = Oracle(self.model, verdict.oracle, exposed=ours)(verdict.inputs)
            got = Oracle(other, verdict.oracle, self.model, exposed=theirs)(verdict.inputs)
        except DeviceError:  # Some types cannot leave the runtime.
            return verdict
        # The search goes back from the output. A sound pass may change what a name stands for, say
        # by moving a factor up, so it also stops at contents that the first model has elsewhere,
        # unless both models read that name in the same place.
        suspects, read_by_both = {verdict.output}, {verdict.output}
        known = TensorSet(want.values(), self.tolerance)
        for name, node in reversed(theirs.items()):
            if name not in suspects:
                continue
            if name in want and relative_error(got[name], want[name]) <= self.tolerance:
                continue
            if name in read_by_both or got[name] not in known:
                suspects |= _names_read(node)
                if name in ours:
                    read_by_both |= _names_read(node) & _names_read(ours[name])
                    verdict.tensor, verdict.node, source = name, node.name, node
        if (first := verdict.tensor) and first != verdict.output:
            verdict.reason += (
                f" The first tensor to diverge is {first!r}, from {describe(source)}: "
                f"it {difference(got[first], want[first])}."
            )
        return verdict


def _failed(verdict: Verdict, reason: str, inputs: Inputs) -> Verdict:
    return dataclasses.replace(verdict, agree=False, error=math.inf, reason=reason, inputs=inputs)


def _given(inputs: Inputs) -> str:
    shapes = [f"{name}{list(x.shape)}" for name, x in inputs.items() if isinstance(x, np.ndarray)]
    return f", given {', '.join(shapes[:4])}{', ...' * (len(shapes) > 4)}" if shapes else ""


def _names_read(node: ir.Node) -> set[str]:
    return {str(value.name) for value in read_values(node)}


def _outside_opset(model: Model) -> dict[str, ir.Node]:
    standard = (node for node in all_nodes(model.ir.graph) if not node.domain)
    return {n.op_type: n for n in standard if signature("", n.op_type, model.opset) is None}


def _named_like(model: Model, like: Model) -> Model:
    """Undoes the renaming of inputs and outputs, going by their positions."""
    names = {
        new: old
        for ours, theirs in ((model.inputs, like.inputs), (model.outputs, like.outputs))
        for new, old in zip(ours, theirs, strict=False)
        if len(ours) == len(theirs) and new not in theirs and old not in ours
    }
    if not names:
        return model
    copy = model.ir.clone()
    for value in {*copy.graph.inputs, *(v for node in copy.graph for v in node.outputs)}:
        if value.name in names.values() and value.const_value is None:
            value.name = f"{value.name}.passlab_inner"
        elif value.name in names:
            value.name = names[value.name]
    return Model(copy, model.name)


def _interface_problem(a: Model, b: Model) -> str | None:
    if lost := [name for name in a.outputs if name not in b.outputs]:
        return f"The second lacks the output {lost[0]!r}."
    if extra := [name for name in b.outputs if name not in a.outputs]:
        return f"The first lacks the output {extra[0]!r}."
    return None


def _narrowed(model: Model, like: Model) -> Model:
    """A model with the outputs and the fixed input shapes of another."""
    editor = Editor(model.ir.clone())
    pinned = {name: fact.shape for name, fact in like.inputs.items() if dims.is_static(fact.shape)}
    interface.pin_shapes(editor.ir, pinned)
    interface.keep_outputs(editor, list(like.outputs))
    return Model(editor.ir, model.name)


def allowed_loss(run: Run) -> float:
    """The error that the lossy passes of a run may have caused."""
    return max((span.item.tolerance for span in run.spans if span.item and span.changed), default=0)


def restricted(cases: list[Inputs] | None, model: Model) -> list[Inputs] | None:
    """The cases without the inputs that a trimmed model no longer takes."""
    names = {value.name for value in model.ir.graph.inputs}
    return cases and [{name: x for name, x in case.items() if name in names} for case in cases]


def verify(
    a: ModelLike, b: ModelLike, inputs: Any = None, *, tolerance: float | None = None
) -> Verdict:
    """Checks that `b` computes what `a` does, on ONNX Runtime or else on onnx.reference.

    `inputs` is a dict of arrays, or a list of such dicts. By default, several are made up.
    `tolerance` is the relative L2 error allowed in floats. By default, it follows their type.
    """
    first, second = load(a), load(b)
    cases = None if inputs is None else given_inputs(first, inputs)
    is_run = isinstance(b, Run)
    if is_run and any(s.item.changes_interface for s in b.spans if s.item and s.changed):
        first = _narrowed(first, second)
    baseline = Baseline(first, restricted(cases, first), tolerance)
    if is_run and tolerance is None:
        baseline.tolerance = max(baseline.tolerance, allowed_loss(b))
    return baseline.explain(second, baseline.judge(second))
