"""Finds the single rewrite that made a run's result wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from passlab.checks.inputs import given_inputs
from passlab.checks.reduction import reduce
from passlab.checks.verification import Baseline, Verdict, allowed_loss, restricted
from passlab.core.errors import PasslabError, VerificationError
from passlab.passes import catalog
from passlab.rewrite.passes import Pass
from passlab.rewrite.records import Rewrite
from passlab.rewrite.run import Run


def verify_run(
    run: Run,
    inputs: Any = None,
    tolerance: float | None = None,
    refusal: tuple[VerificationError, str] | None = None,
) -> Verdict:
    """Compares a run's result with its source. Raises VerificationError if they disagree.

    `refusal` is the error with which validation ended the run, and the node that it is about. An
    earlier rewrite may be its cause. If none is, that error gets a small model.
    """
    cases = None if inputs is None else given_inputs(run.source, inputs)
    verdicts = []
    for start, end in _stretches(run):
        before, after = run.model_after(start), run.model_after(end)
        try:
            baseline = Baseline(before, restricted(cases, before), tolerance)
        except PasslabError:
            if refusal is None:
                raise
            raise refusal[0] from None
        if tolerance is None:
            baseline.tolerance = max(baseline.tolerance, allowed_loss(run))
        verdicts.append(baseline.judge(after))
        if not verdicts[-1]:
            raise _accusation(run, baseline, verdicts[-1], start, end) from None
    if refusal is not None:
        error, node = refusal
        culprit = _latest_pass(run, str(error.pass_name), len(run.log) + 1)
        verdict = dataclasses.replace(verdicts[-1], inputs=baseline.cases[0].inputs)
        error.model, error.inputs = reduce(run.model, culprit, {node}, verdict, is_invalid=True)
    return max(verdicts, key=lambda verdict: verdict.error)


def _latest_pass(run: Run, name: str, rewrite: int) -> Pass:
    """The pass of this name that was the last to start before a rewrite."""
    started = (span for span in reversed(run.spans) if span.first_rewrite < rewrite)
    return next(span.item for span in started if span.item and span.name == name)


def _stretches(run: Run) -> Iterator[tuple[int, int]]:
    """The ranges of rewrites between the passes that are meant to change the interface."""
    start = 0
    for span in run.spans:
        if span.changed and span.item and span.item.changes_interface:
            if start < span.first_rewrite:
                yield start, span.first_rewrite
            start = max(start, span.last_rewrite)
    yield start, len(run.log)


class _Bisection:
    """Closes in on one rewrite: the model is right after `good`, and wrong after `bad`."""

    def __init__(self, run: Run, baseline: Baseline, verdict: Verdict, start: int, end: int):
        self._run, self._baseline = run, baseline
        self._failing = [case for case in baseline.cases if case.inputs is verdict.inputs]
        self.good, self.before = start, baseline.model
        self.bad, self.after, self.verdict = end, run.model_after(end), verdict

    def _probe(self, number: int) -> None:
        if self.good < number < self.bad:
            model = self._run.model_after(number)
            if verdict := self._baseline.judge(model, self._failing):
                self.good, self.before = number, model
            else:
                self.bad, self.after, self.verdict = number, model, verdict

    def _halve(self, stops: Iterable[int]) -> None:
        while stops := [number for number in stops if self.good < number < self.bad]:
            self._probe(stops[len(stops) // 2])

    def finish(self) -> None:
        # A probe takes a run and a load of the model, so the likeliest places go first: around
        # the first pass that is the user's own, and then a pass's first rewrite.
        ours = list(catalog().values())
        changed = [span for span in self._run.spans if span.changed]
        for span in [span for span in changed if not span.is_group and span.item not in ours][:1]:
            self._probe(span.first_rewrite)
            self._probe(span.last_rewrite)
        # Between its own edits a sound pass may leave the model wrong, so the pass is found first.
        self._halve(sorted({span.last_rewrite for span in changed}))
        self._probe(self.good + 1)
        self._halve(range(self.good, self.bad))


def _last_to_touch(run: Run, verdict: Verdict) -> Rewrite:
    """Goes by the log alone, for a run that cannot be repeated."""
    nodes = run.source.ir.graph
    near = {verdict.tensor}
    for node in nodes:
        if any(value.name == verdict.tensor for value in node.outputs):
            near.update(value.name for value in node.inputs if value)
    for names in ({verdict.tensor}, near):
        for rewrite in reversed(run.log):
            if any(names.intersection(node.outputs) for node in rewrite.removed):
                return rewrite
    return run.log[-1]


def _accusation(
    run: Run, baseline: Baseline, verdict: Verdict, start: int, end: int
) -> VerificationError:
    search, doubt = _Bisection(run, baseline, verdict, start, end), ""
    try:
        search.finish()
    except PasslabError:
        doubt = " The passes act differently each time they run, so this is the likeliest rewrite."
    verdict = baseline.explain(search.after, search.verdict)
    rewrite = _last_to_touch(run, verdict) if doubt else run.log[search.bad - 1]
    culprit = _latest_pass(run, rewrite.pass_name, rewrite.number)
    suspects = {rewrite.node, *(node.name for node in rewrite.removed)}
    example = reduce(search.before, culprit, suspects, verdict)
    count = example.model.node_count
    error = VerificationError(
        f"Pass {rewrite.pass_name!r} made the model wrong in rewrite {rewrite.number} of "
        f"{len(run.log)}{f', at {rewrite.node!r}' if rewrite.node else ''}: {rewrite.summary}."
        f"{doubt}\n{verdict.reason}\nThis error's `model` ({count} node{'s' * (count != 1)}) and "
        "`inputs` show the fault.",
        rewrite.pass_name,
    )
    error.rewrite, error.verdict, error.model, error.inputs = rewrite, verdict, *example
    return error
