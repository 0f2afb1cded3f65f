"""Managers: named sequences of passes that share a config."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from passlab.core import hooks
from passlab.core.collector import collector_paused, holds
from passlab.core.errors import PasslabError, VerificationError
from passlab.graph.model import Model, ModelLike, load_for_editing
from passlab.graph.structure import sort_and_check
from passlab.rewrite.config import PassConfig, is_enabled
from passlab.rewrite.driver import endless
from passlab.rewrite.execution import Execution, LimitReached
from passlab.rewrite.observers import Observer, Switch, standard_observers
from passlab.rewrite.passes import Pass, as_pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.run import Run


class Manager(Pass, hooks.Displayable):
    """Runs passes in order. A manager is itself a pass, so managers nest.

    With `repeat`, it starts over until a round changes nothing, and fails after `max_rounds`.
    """

    uses_editor_only = True
    is_group = True

    def __init__(
        self,
        name: str,
        passes: Iterable[Any] = (),
        *,
        config: PassConfig | None = None,
        repeat: bool = False,
        max_rounds: int = 50,
    ) -> None:
        if not isinstance(name, str):
            raise PasslabError('A manager takes its name first: Manager("mine", [passes]).')
        if max_rounds < 1:
            raise PasslabError(f"A manager needs at least one round, and not {max_rounds}.")
        self._take_name(name)
        self.repeat, self.max_rounds = repeat, max_rounds
        self.config = config or PassConfig()
        self._members: list[tuple[Pass, bool]] = []
        for item in [passes] if isinstance(passes, Pass | str) else passes:
            self.add(item)

    @property
    def config(self) -> PassConfig:
        """The settings for this manager and all inside it. One that is assigned is copied."""
        return self._config

    @config.setter
    def config(self, config: PassConfig) -> None:
        self._config = config.copy()
        self._config.placements = self._placements

    def add(self, item: Any, enabled: bool = True) -> Manager:
        """Appends a pass. With `enabled=False` it runs only if a config enables it."""
        item = as_pass(item)
        if item is self or any(inner is self for inner, _, _ in walk(item)):
            raise PasslabError(f"Manager {self.name!r} cannot contain itself.")
        self._members.append((item, enabled))
        return self

    @property
    def passes(self) -> list[Pass]:
        return [item for item, _ in self._members]

    def members(self) -> Iterator[tuple[Pass, bool]]:
        return iter(self._members)

    def _placements(self, name: str) -> list[bool]:
        return [not enabled for item, _, enabled in walk(self) if item.name == name]

    def snapshot(self) -> Manager:
        twin = copy.copy(self)
        twin.config = self.config
        twin._members = [(item.snapshot(), enabled) for item, enabled in self._members]
        return twin

    def apply(self, graph: Rewriter) -> None:
        execution = graph.execution
        execution.configs.append(self.config)
        try:
            if self.repeat:
                self._repeat(graph)
            else:
                for position, (item, enabled) in enumerate(self._members):
                    execution.run(item, graph, enabled, position)
        finally:
            execution.configs.pop()

    def _repeat(self, graph: Rewriter) -> None:
        execution, idle, start = graph.execution, 0, 0
        for rounds in range(1, self.max_rounds + 1):
            start = len(execution.rewrites)
            for position, (item, enabled) in enumerate(self._members):
                changed = execution.run(item, graph, enabled, position)
                # A manager that repeats has just seen for itself that it has nothing left to do.
                idle = int(isinstance(item, Manager) and item.repeat) if changed else idle + 1
                if idle == len(self._members):
                    break
            if idle == len(self._members):
                execution.span.status = f"nothing changed in round {rounds}"
                return
        raise endless(self.name, execution.rewrites[start:] or execution.rewrites[-1:])

    def run(  # type: ignore[override]
        self,
        model: ModelLike,
        *,
        verify: bool = False,
        inputs: Any = None,
        tolerance: float | None = None,
        validate: bool = True,
        observers: Sequence[Observer] = (),
        profile: Switch = None,
        dump_svg: Switch = None,
        dump_onnx: Switch = None,
    ) -> Run:
        """Runs the passes on a copy of a model.

        `verify` compares the result with the source, and names the rewrite at fault; `inputs` and
        `tolerance` are as for `passlab.verify`. `validate` checks structure, types and opset as the
        passes go. The last three take the place of PASSLAB_PROFILE, PASSLAB_DUMP_SVG and
        PASSLAB_DUMP_ONNX.
        """
        frozen = self.snapshot()

        def rerun(limit: int) -> tuple[Model, Execution]:
            again = Execution(validate=False, limit=limit)
            with collector_paused():
                return frozen.execute(source.ir.clone(), source.name, again), again

        watching = [*observers, *standard_observers(profile, dump_svg, dump_onnx)]
        execution = Execution(watching, validate)
        try:
            with collector_paused():
                source, editable = load_for_editing(model)
                result = frozen.execute(editable, source.name, execution)
        except VerificationError as error:
            if verify:
                log = execution.rewrites
                last = rerun(len(log))[0] if log else source
                so_far = Run(source, last, frozen, execution.spans, log, rerun)
                hooks.call("blame", so_far, inputs, tolerance, (error, execution.failed_at))
            raise
        run = Run(source, result, frozen, execution.spans, execution.rewrites, rerun)
        if verify:
            run.verdict = hooks.call("blame", run, inputs, tolerance)
        return run

    def execute(self, model: ir.Model, name: str, execution: Execution) -> Model:
        """Runs the passes on the given graph itself."""
        graph = Rewriter(model, execution)
        try:
            execution.run(self, graph)
        except LimitReached:
            sort_and_check(graph.ir.graph)  # The pass that was cut short may have left this to us.
        result, stored = Model(graph.ir, name), graph.stored_bytes
        holds(result, lambda: stored)
        return result

    def __repr__(self) -> str:
        lines = (
            f"{'  ' * depth}{item.name}{'' if enabled else ' (disabled)'}"
            for item, depth, enabled in walk(self)
        )
        return "\n".join([f"Manager {self.name!r}", *lines])


def walk(
    group: Pass, configs: Sequence[PassConfig] = (), depth: int = 1, on: bool = True
) -> Iterator[tuple[Pass, int, bool]]:
    """Every pass inside `group`, with its depth and whether it would run."""
    if isinstance(group, Manager):
        configs = (*configs, group.config)
    for item, enabled in group.members():
        enabled = on and is_enabled(configs, item.name, enabled and item.enabled_by_default)
        yield item, depth, enabled
        yield from walk(item, configs, depth + 1, enabled)
