"""Tries a rule on graphs that are built from its own pattern."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx.printer

from passlab.checks.agreement import is_float, relative_error
from passlab.checks.cases import Case
from passlab.checks.choices import Choices
from passlab.checks.inputs import Inputs
from passlab.checks.instances import OPSETS, instantiate
from passlab.checks.oracle import REFERENCE, Oracle
from passlab.checks.sensitivity import NOISE_MARGIN, nudged, shaken
from passlab.checks.text import as_model, is_text
from passlab.checks.verification import Baseline, Verdict
from passlab.core.errors import (
    DeviceError,
    InputError,
    ModelError,
    PassError,
    PasslabError,
    unknown_name,
)
from passlab.graph.model import Model
from passlab.ops import dtypes
from passlab.rewrite.explaining import nearest_misses
from passlab.rewrite.passes import UNOBSERVED
from passlab.rewrite.rules import Rule
from passlab.rewrite.terms import Declined

# How many graphs are built for each case that is asked for, and at least, before giving up.
_TRIES_PER_CASE, _LEAST_TRIES = 10, 1500
_SHOWN_ELEMENTS = 24


@dataclasses.dataclass
class RuleCheck:
    """What `rule.check()` found. It is truthy if the rule fired, and held every time.

    `held` counts the graphs on which it fired and held, out of `tried`. `counterexample` is a
    small model on which it goes wrong for `inputs`, and `result` is what it makes of that model.
    """

    rule: str
    held: int = 0
    tried: int = 0
    reason: str = ""
    counterexample: Model | None = None
    inputs: Inputs | None = None
    result: Model | None = None

    def __bool__(self) -> bool:
        return self.held > 0 and self.counterexample is None

    def __repr__(self) -> str:
        if self:
            return f"{self.rule!r} fired and held on {self.held} of {self.tried} generated graphs."
        if self.counterexample is None:
            return (
                f"{self.rule!r} is unchecked: it fired on none of {self.tried} generated graphs "
                f"that could be run. {self.reason}\nShow it one that fits, with `examples=[...]`."
            )
        lines = [f"{self.rule!r} is wrong. {self.reason}", _as_text(self.counterexample)]
        small = {n: x for n, x in (self.inputs or {}).items() if np.size(x) <= _SHOWN_ELEMENTS}
        lines += [f"with {name} = {np.asarray(x).tolist()}" for name, x in small.items()]
        return "\n".join([*lines, *(["becomes", _as_text(self.result)] if self.result else [])])


def _as_text(model: Model) -> str:
    if model.weight_bytes > 1000 or model.node_count > 40:
        return repr(model)
    return f"opset {model.opset}: {onnx.printer.to_text(model.to_onnx().graph).strip()}"


def _complaint(model: Model) -> str | None:
    """What ONNX's own checker has against a model."""
    try:
        onnx.checker.check_model(model.to_onnx(), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error).strip()
    return None


class _Checker:
    def __init__(self, rule: Rule, examples: Sequence[Any], tolerance: float) -> None:
        self.rule, self.report, self._tolerance = rule, RuleCheck(rule.name), tolerance
        self.obstacles: Counter[str] = Counter()
        self._hints = [example for example in examples if isinstance(example, Mapping)]
        for name in {name for hint in self._hints for name in hint} - set(rule.capture_names):
            raise PasslabError(unknown_name("capture", name, rule.capture_names))
        mentioned = getattr(getattr(rule.function, "__code__", None), "co_consts", ())
        self._numbers = [number for number in mentioned if type(number) in (int, float)]

    def trial(self, model: Model, cases: list[Inputs] | None) -> RuleCheck | None:
        """The outcome on one model, or None if the rule did not fire or the model does not run."""
        outcome = RuleCheck(self.rule.name, counterexample=model)
        try:
            run = self.rule.run(model, **UNOBSERVED)
            if not run.log:
                if not self.report.held and self.report.tried % 10 == 0:
                    self.obstacles.update(m.reason for m, _ in nearest_misses(self.rule, model)[:1])
                return None
            outcome.result = run.model
        except PassError as error:
            outcome.reason = str(error)
        if cases and _complaint(model):
            return None
        try:
            baseline = Baseline(model, cases)
        except (DeviceError, InputError) as error:
            self.obstacles[str(error)] += 1
            return None
        if outcome.result is None:
            outcome.inputs = baseline.cases[0].inputs
            return outcome
        if cases and (complaint := _complaint(outcome.result)):
            outcome.reason = f"The result is not valid ONNX: {complaint}"
            return outcome
        baseline.tolerance = max(baseline.tolerance, self._tolerance)
        remaining = list(baseline.cases)
        while remaining and not (verdict := baseline.judge(outcome.result, remaining)):
            if "NOT_IMPLEMENTED" in verdict.reason:  # The result is valid, but lacks a kernel.
                return None
            at = next(i for i, case in enumerate(remaining) if case.inputs is verdict.inputs)
            if not _is_ill_conditioned(model, outcome.result, remaining[at], verdict):
                outcome.reason, outcome.inputs = verdict.reason, verdict.inputs
                return outcome
            remaining = remaining[at + 1 :]
        return RuleCheck(self.rule.name, held=1)

    def generated_trial(self, choices: Choices) -> RuleCheck | None:
        hints = choices.pick("example", [*self._hints, {}])
        try:
            instance = instantiate(self.rule.patterns, choices, hints, self._numbers)
        except Declined as declined:
            self.obstacles[str(declined)] += not self.report.held and self.report.tried % 20 == 0
            return None
        return self.trial(*instance)

    def search(self, cases: int, rng: random.Random) -> RuleCheck | None:
        """Varies the graphs on which the rule fired, since faults lie at the edge of those."""
        fired: list[Choices] = []
        tried: Counter[Any] = Counter()
        seen = set()
        for _ in range(max(0 if self.report.held else _LEAST_TRIES, _TRIES_PER_CASE * cases)):
            if len(fired) == cases:
                break
            vary = fired and rng.random() < 0.75
            choices = rng.choice(fired).varied(rng, tried) if vary else Choices({}, rng)
            outcome = self.generated_trial(choices)
            if (key := frozenset(choices.made.items())) in seen:
                continue
            seen.add(key)
            self.report.tried += 1
            if outcome:
                fired.append(choices)
                self.report.held += 1
            elif outcome is not None:
                return self._shrunk(choices, outcome)
        return None

    def _shrunk(self, choices: Choices, failure: RuleCheck) -> RuleCheck:
        for _ in range(3):
            start = choices
            for key in start.made:
                for simpler in choices.simpler(key):
                    outcome = self.generated_trial(simpler)
                    if outcome is not None and not outcome:
                        choices, failure = simpler, outcome
                        break
            if choices is start:
                break
        return failure


def _is_ill_conditioned(model: Model, result: Model, case: Case, verdict: Verdict) -> bool:
    """Whether a difference comes from overflow, cancellation or a runtime's own arithmetic."""
    name, inputs = verdict.output, case.inputs
    if name is None:
        return False
    got, want = Oracle(result, verdict.oracle, model)(inputs)[name], case.outputs[name]
    if np.shape(got) != np.shape(want) or not is_float(want):
        return False
    names = [str(value.name) for node in model.ir.graph for value in node.outputs]
    tensors = Oracle(model, verdict.oracle, exposed=names)(inputs).values()
    floats = [x for x in tensors if is_float(x)]
    if any(np.isinf(x).any() for x in floats):
        return True
    info = np.finfo(np.float16 if want.dtype in dtypes.HALVES else np.float32)
    largest = max(float(np.abs(x).max(initial=0)) for x in floats)
    floor = NOISE_MARGIN * (float(info.eps) * largest + float(info.smallest_normal))
    if (np.abs(got.astype(np.float64) - want) <= floor).all():
        return True
    near = Oracle(shaken(model), verdict.oracle)({**inputs, **nudged(inputs)})[name]
    error, noise = relative_error(got, want), relative_error(near, want)
    if error <= NOISE_MARGIN * noise and (error < math.inf or noise == math.inf):
        return True
    with contextlib.suppress(DeviceError):
        second = (Oracle(each, REFERENCE, model)(inputs)[name] for each in (model, result))
        return all(relative_error(x, want) <= verdict.tolerance for x in second)
    return False


def _in_each_opset(text: str) -> list[Model]:
    """The graph in each opset whose operators take the arguments that it gives them."""
    models = []
    for opset in OPSETS:
        with contextlib.suppress(ModelError):
            models.append(as_model(text, opset))
    return models or [as_model(text, OPSETS[0])]


def _example_models(examples: Sequence[Any]) -> Iterator[Model]:
    for example in examples:
        if is_text(example) and not example.lstrip().startswith("<"):
            yield from _in_each_opset(example)
        elif not isinstance(example, Mapping):
            yield as_model(example)


def check_rule(
    rule: Rule,
    cases: int = 200,
    seed: int = 0,
    examples: Sequence[Any] = (),
    tolerance: float | None = None,
) -> RuleCheck:
    """Looks for a counterexample, until the rule has held on `cases` generated graphs."""
    if cases < 1:
        raise InputError(f"A check needs at least one case, not {cases}.")
    examples = [*rule.examples, *(examples if isinstance(examples, list | tuple) else [examples])]
    checker = _Checker(rule, examples, rule.tolerance if tolerance is None else tolerance)
    report = checker.report
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        failure = None
        for model in _example_models(examples):
            outcome = checker.trial(model, None)
            report.tried, report.held = report.tried + 1, report.held + bool(outcome)
            if outcome is not None and not outcome:
                failure = outcome
                break
        # A generated counterexample is smaller than an example.
        if (generated := checker.search(cases, random.Random(seed))) is not None:
            failure = generated
    if failure is not None:
        return dataclasses.replace(failure, held=report.held, tried=report.tried)
    if not report.held and checker.obstacles:
        report.reason = f"Most often, {checker.obstacles.most_common(1)[0][0].rstrip('.')}."
    return report
