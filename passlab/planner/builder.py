"""Stages are passes. They receive a Builder: the graph, together with its plan so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from passlab.core.errors import PasslabError
from passlab.ops import Fact
from passlab.planner.plan import Plan, Target
from passlab.planner.segments import first_plan
from passlab.rewrite.execution import Execution
from passlab.rewrite.passes import Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import require


class Builder(Rewriter):
    """Without `inputs`, shapes are still symbolic, and only the stages that edit the graph run.

    The graph is never saved, so rules may use operators of any opset.
    """

    def __init__(
        self,
        model: ir.Model,
        execution: Execution,
        target: Target,
        inputs: Mapping[str, Fact] | None,
    ) -> None:
        super().__init__(model, execution, inputs, any_opset=True)
        self.target = target
        self.is_specialized = inputs is not None
        self._plan: Plan | None = None
        self._planned_at = 0

    def prepare(self, olds: Sequence[ir.Value], *arguments: Any) -> Any:
        require(olds[0].graph is self.ir.graph, "subgraphs are left as they are")
        return super().prepare(olds, *arguments)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = first_plan(self, self.target)
            self._planned_at = len(self.execution.rewrites)
        if late := self.execution.rewrites[self._planned_at :]:
            raise PasslabError(
                f"{late[0].pass_name!r} changed the graph after planning had begun. "
                "Put it before the stages that work on the plan."
            )
        return self._plan


class Stage(Pass):
    """A pass that makes decisions about the plan, once for each set of input shapes."""

    uses_editor_only = True

    def __init__(self, function: Callable[[Plan, Builder], None]) -> None:
        self.function = function
        self.__doc__ = function.__doc__
        self._take_name(function.__name__)

    def apply(self, graph: Rewriter) -> None:
        if isinstance(graph, Builder) and graph.is_specialized:
            self.function(graph.plan, graph)
        else:
            graph.execution.span.status = "skipped: it runs when `compile` knows the shapes"
