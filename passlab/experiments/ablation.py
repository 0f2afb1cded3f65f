"""`ablate`: what each pass or build stage is worth."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from passlab.core.errors import PasslabError
from passlab.core.frames import DataFrame, frame
from passlab.devices.compiling import compile
from passlab.devices.device import Arrays
from passlab.experiments import comparison
from passlab.experiments.contestants import Settings
from passlab.experiments.fingerprints import graph_hash
from passlab.experiments.results import Bars, Result, number, progress, speedup_bars, speedup_text
from passlab.experiments.subjects import as_manager
from passlab.graph.interface import Shapes
from passlab.graph.model import ModelLike, load
from passlab.passes import pipelines
from passlab.planner.lowering import build_steps
from passlab.planner.stages import stages as default_stages
from passlab.rewrite.manager import Manager, walk
from passlab.rewrite.passes import Pass
from passlab.rewrite.run import Run

_SAVINGS = ["nodes", "launches", "arena_bytes"]
_COLUMNS = ["pass_name", "method", *comparison.SPEED_COLUMNS, "error"]
_COLUMNS += [*(f"{name}_saved" for name in _SAVINGS), "device", "note"]


class Ablation(Result):
    """Each row compares a pipeline that has one pass with the same pipeline without it.

    With the `method` "left out", all the other passes run. With "added", only the earlier ones do.
    """

    @property
    def _telling(self) -> DataFrame:
        return self.frame[self.frame.verdict != "no effect"]

    @property
    def summary(self) -> DataFrame:
        rows = (
            (
                row.pass_name,
                row.method,
                speedup_text(row),
                row.note or row.verdict,
                number(row.nodes_saved),
                number(row.launches_saved),
                number(row.arena_bytes_saved / 1e3),
            )
            for row in self._telling.itertuples()
        )
        saved = ["nodes saved", "launches saved", "arena kB saved"]
        return frame(rows, ["pass", "method", "speedup", "verdict", *saved])

    def bars(self) -> Bars:
        table = self._telling
        labels = table.pass_name + " (" + table.method + ")"
        return speedup_bars(labels, table, "speedup with the pass")


class _Build(NamedTuple):
    variant: Any
    identity: Hashable  # Builds with equal identities need no timing to be told apart.
    idle: frozenset[str] = frozenset()  # Passes that could be disabled with no effect.


_Outcome = _Build | PasslabError


def fired(run: Run) -> set[str]:
    return {span.name for span in run.spans if span.changed}


def enabled_passes(manager: Manager) -> list[Pass]:
    """The passes and rules that would run, at any depth, each once and in order."""
    found = {item.name: item for item, _, on in walk(manager) if on and not item.is_group}
    return list(found.values())


def without(manager: Manager, names: Iterable[str]) -> Manager:
    copy = manager.snapshot()
    copy.config.disable(*names)
    return copy


def ablate(
    model: ModelLike,
    passes: Any = None,
    *,
    stages: Pass | bool = False,
    inputs: Arrays | None = None,
    shapes: Shapes | None = None,
    device: str = "auto",
    optimize: str = "none",
    seconds: float = 0.5,
) -> Ablation:
    """Measures each pass of a manager or list, by leaving it out and by adding passes in order.

    The default is the default pipeline. With `stages=True`, or a manager of stages, it measures
    the stages of `compile` instead. `seconds` is for each comparison.
    """
    source, settings = load(model), Settings(device, optimize)
    comparison.check_seconds(seconds)
    given = comparison.inputs_for([source], inputs, shapes)
    if stages and (passes is not None or device == "onnxruntime"):
        raise PasslabError("Stages are measured apart from passes, and on passlab's own devices.")
    if stages:
        manager = default_stages() if stages is True else as_manager(stages)
    else:
        manager = pipelines.default() if passes is None else as_manager(passes)

    names = [item.name for item in enabled_passes(manager) if item is not build_steps]

    def build(disabled: list[str]) -> _Build:
        chosen = without(manager, disabled)
        if stages:
            program = compile(source, device=device, optimize="kernels", stages=chosen)
            program(given)
            return _Build(program, (program.steps.to_csv(), program.memory))
        run = chosen.run(source)
        return _Build(run.model, graph_hash(run), frozenset(names) - fired(run))

    def lacking(name: str, others: list[str], having: _Outcome) -> _Outcome:
        if isinstance(having, _Build) and name in having.idle:
            return having
        try:
            return build([name, *others])
        except PasslabError as error:  # That later passes need this one is a finding too.
            return error

    def contrast(before: _Build, after: _Build) -> dict[str, Any]:
        if before.identity == after.identity:
            return {"verdict": "no effect", **{f"{name}_saved": 0 for name in _SAVINGS}}
        pair = {"without": before.variant, "with": after.variant}
        table = comparison.compare(pair, inputs=given, seconds=seconds, **vars(settings)).frame
        saved = {f"{name}_saved": table[name][0] - table[name][1] for name in _SAVINGS}
        return {**table.iloc[1], **saved}

    whole = build([])
    left_out, added = [], []
    # Going backwards, each build tells whether the next would be any different.
    having: _Outcome = whole
    for i, name in progress(list(enumerate(names))[::-1], "Ablating"):
        left_out.append(_row(name, "left out", contrast, lacking(name, [], whole), whole))
        before = lacking(name, names[i + 1 :], having)
        added.append(_row(name, "added", contrast, before, having))
        having = before
    table = frame([*reversed(left_out), *reversed(added)], _COLUMNS)
    idle = len(names) - table.pass_name[table.verdict != "no effect"].nunique()
    level = "" if stages else f" at optimize={optimize!r}"
    return Ablation(
        table,
        f"Each pass's speedup, with 95% intervals, on {comparison.devices_text(table)}{level}. "
        f"{idle} of {len(names)} passes changed nothing. "
        f"Inputs: {comparison.shapes_text(comparison.shapes_of(given))}.",
    )


def _row(
    name: str, method: str, contrast: Callable[..., dict[str, Any]], *pair: _Outcome
) -> dict[str, Any]:
    row = {**dict.fromkeys(_COLUMNS, math.nan), "device": "", "note": ""}
    row.update(pass_name=name, method=method)
    try:
        for each in pair:
            if isinstance(each, PasslabError):
                raise each
        return row | contrast(*pair)
    except PasslabError as error:
        return row | {"verdict": "failed", "note": str(error)}
