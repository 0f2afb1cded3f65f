"""Finds the single rewrite that made a run's result wrong."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

from passlab.checks.inputs import given_inputs
from passlab.checks.reduction import reduce
from passlab.checks.verification import Baseline, Verdict, allowed_loss, restricted
from passlab.core.errors import PasslabError, VerificationError
from passlab.rewrite.records import Rewrite
from passlab.rewrite.run import Run


def verify_run(run: Run, inputs: Any = None, tolerance: float | None = None) -> Verdict:
    """Compares a run's result with its source. Raises VerificationError if they disagree."""
    cases = None if inputs is None else given_inputs(run.source, inputs)
    verdicts = []
    for start, end in _stretches(run):
        before, after = run.model_after(start), run.model_after(end)
        baseline = Baseline(before, restricted(cases, before), tolerance)
        if tolerance is None:
            baseline.tolerance = max(baseline.tolerance, allowed_loss(run))
        verdicts.append(baseline.judge(after))
        if not verdicts[-1]:
            raise _accusation(run, baseline, verdicts[-1], start, end)
    return max(verdicts, key=lambda verdict: verdict.error)


def _stretches(run: Run) -> Iterator[tuple[int, int]]:
    """The ranges of rewrites between the passes that are meant to change the interface."""
    start = 0
    for span in run.spans:
        if span.changed and span.item and span.item.changes_interface:
            if start < span.first_rewrite:
                yield start, span.first_rewrite
            start = max(start, span.last_rewrite)
    yield start, len(run.log)


def _bisect(run: Run, baseline: Baseline, verdict: Verdict, start: int, end: int) -> int:
    """The number of a rewrite before which the model is right, and after which it is wrong."""
    failing = [case for case in baseline.cases if case.inputs is verdict.inputs]

    def narrow(good: int, bad: int, stops: Sequence[int]) -> tuple[int, int]:
        def is_wrong(number: int) -> bool:
            return not baseline.judge(run.model_after(number), failing)

        at = bisect.bisect_left(stops, True, key=is_wrong)
        return stops[at - 1] if at else good, stops[at] if at < len(stops) else bad

    # Between its own edits a sound pass may leave the model wrong, so the pass is found first.
    ends = sorted({span.last_rewrite for span in run.spans if start < span.last_rewrite < end})
    good, bad = narrow(start, end, ends)
    return narrow(good, bad, range(good + 1, bad))[1]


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
    try:
        rewrite = run.log[_bisect(run, baseline, verdict, start, end) - 1]
        before, after = run.model_after(rewrite.number - 1), run.model_after(rewrite.number)
        failing = [case for case in baseline.cases if case.inputs is verdict.inputs]
        verdict = baseline.explain(after, baseline.judge(after, failing))
        doubt = ""
    except PasslabError:
        before, verdict = baseline.model, baseline.explain(run.model_after(end), verdict)
        rewrite = _last_to_touch(run, verdict)
        doubt = " The passes act differently each time they run, so this is the likeliest rewrite."
    turn = (rewrite.manager, rewrite.pass_name)
    culprit = next(s.item for s in run.spans if s.item and (s.manager, s.name) == turn)
    suspects = {rewrite.node, *(node.name for node in rewrite.removed)}
    example = reduce(before, culprit, suspects, verdict)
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
