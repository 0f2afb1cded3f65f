"""A program: its graph by kernel, each kernel's source, and its charts."""

from __future__ import annotations

import importlib
import numbers
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from markupsafe import Markup
from pygments.lexers.c_like import CudaLexer
from pygments.token import Comment, Keyword, Number

from passlab.core.errors import PasslabError
from passlab.devices.program import Program
from passlab.kernels.generation import KernelLaunch
from passlab.kernels.steps import Step
from passlab.views.graphs.diagram import Box
from passlab.views.graphs.survey import Survey
from passlab.views.markup import button, duration, join, muted, plural, size, table, tag
from passlab.views.pages.model import ModelPage
from passlab.views.pages.page import (
    Page,
    Panes,
    Request,
    TextPage,
    checked,
    meter,
    open_page,
    section,
    sheet,
    tabs,
)

_HEAT_STEPS = (0.05, 0.2, 0.5)  # Fractions of the slowest step's time.
_TABS = ("Graph", "Kernels", "Time", "Memory", "Streams", "Roofline")
_CAPTIONS = {
    "Memory": "Each rectangle is a tensor: its place in the arena, and how long it is needed.",
    "Streams": "The steps of one phase do not depend on each other, and its streams run together.",
    "Roofline": "A launch under the slope is limited by memory, and under the flat by arithmetic.",
}
_COLOURINGS = ("By kernel", "By time")
_MAX_SOURCE_NODES = 30
_SYNTAX = {Comment: "pl-muted", Keyword: "pl-keyword", Number: "pl-literal"}


def _charts() -> Any:
    """It imports matplotlib, which the first picture of a model should not wait for."""
    return importlib.import_module("passlab.views.program_charts")


class _PlanPage(ModelPage):
    """The graph that the plans run, with a frame around the nodes of each fused step."""

    def __init__(self, program: Program, microseconds: dict[Step, float]) -> None:
        plans, self._microseconds, self.colouring = program.plans, microseconds, _COLOURINGS[0]
        steps = [step for plan in plans for step in plan.steps]
        self.steps = {each.node: step for step in steps for each in step.operations}
        self._numbers = {step: number for number, step in enumerate(steps)}
        self._slowest = max(microseconds.values(), default=0) or 1
        nodes = [each.node for plan in plans for each in plan.operations]
        facts = {
            v: fact for plan in plans for step in plan.steps[:1] for v, fact in step.facts.items()
        }
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value)
        inputs = [value for value in read if any(value.name in plan.inputs for plan in plans)]
        results = [value for plan in plans for value in plan.results]
        super().__init__(program.model, Survey(nodes, inputs, results, facts))

    def path(self, node: ir.Node) -> tuple[str, ...]:
        step = self.steps.get(node)
        if step is None or len(step.operations) == 1:
            return self.survey.path(node)
        outer = self.survey.path(step.operations[-1].node)
        return (*outer, f"{step.implementation} #{self._numbers[step]}")

    def mark(self, box: Box, nodes: list[ir.Node]) -> None:
        steps = {self.steps[node] for node in nodes if node in self.steps}
        is_module = "module" in box.style
        if not steps:
            box.style, box.badge = f"{box.style} faint", "no launch"
        elif self.colouring == "By time":
            if is_module or nodes[0] is next(iter(steps)).operations[-1].node:
                box.badge = duration(sum(self._microseconds[step] for step in steps) / 1e6)
            slowest = max(self._microseconds[step] for step in steps)
            box.style += f" heat{sum(slowest >= limit * self._slowest for limit in _HEAT_STEPS)}"
        elif is_module:
            box.badge = plural(len(steps), "step")
        else:
            (step,) = steps
            is_generated = any(isinstance(each, KernelLaunch) for each in step.launches)
            box.style = "elementwise" if is_generated else "product"
            box.badge = step.implementation if len(step.operations) == 1 else ""


def _highlighted(source: str) -> Iterator[Any]:
    for token, text in CudaLexer().get_tokens(source):
        style = next((style for kind, style in _SYNTAX.items() if token in kind), None)
        yield tag("span", text, class_=style) if style else text


class ProgramPage(Page):
    """The selection is a row of `program.steps`. Given inputs, times are measured."""

    def __init__(self, program: Program, inputs: Any = None) -> None:
        # Both are kept, since a later call with other shapes gives the program other plans.
        self._profile, self._plans = program.profile(inputs), program.plans
        self._times, self._origin = _charts().launch_times(self._profile)
        estimate = self._profile.attrs["floor_us"]
        self._about_times = f"Times are {estimate if self._origin == 'estimated' else 'measured'}."
        # As in `program.steps`: a row for each launch, and then one for each node run by the host.
        self._steps: list[Step | None] = []
        for plan in program.plans:
            self._steps += [step for step in plan.steps for _ in step.launches]
            self._steps += [None] * len(plan.eager)
        microseconds = {step: 0.0 for plan in program.plans for step in plan.steps}
        for step, time in zip(self._steps, self._times, strict=True):
            if step is not None:
                microseconds[step] += time
        self._graph = _PlanPage(program, microseconds)
        self._kernels = program.kernels
        self._rows = list(self._profile.itertuples(index=False))
        self._tab, self._row = _TABS[0], 0 if self._rows else None
        self._sheets: dict[str, Markup] = {}
        self.title = f"{program.model.name} on {program.device_name}"
        launches = plural(len(self._rows), "launch")
        memory = f"{size(program.memory.arena_bytes)} arena"
        self.subtitle = " · ".join([program.precision, launches, memory])

    @property
    def selection(self) -> Any:
        return self._row

    def select(self, selection: Any) -> None:
        if not isinstance(selection, numbers.Integral) or not 0 <= int(selection) < len(self._rows):
            raise PasslabError(f"There are steps 0 to {len(self._rows) - 1}, not {selection!r}.")
        self._row, self._tab = int(selection), "Kernels"

    def act(self, action: str, argument: str) -> None:
        if action == "tab":
            self._tab = checked("tab", argument, _TABS)
        elif action == "launch":
            self.select(int(argument))
        elif action == "colour":
            self._graph.colouring = checked("colouring", argument, _COLOURINGS)
            self._graph.redraw()
        else:
            self._graph.act(action, argument)
            if (row := self._row_of(next(iter(self._graph.keys), ""))) is not None:
                self._row = row

    def _row_of(self, key: str) -> int | None:
        """The first launch of the one step that a box stands for."""
        steps = {self._graph.steps.get(node) for node in self._graph.nodes_at(key)}
        step = steps.pop() if len(steps) == 1 else None
        return self._steps.index(step) if step is not None and step.launches else None

    def _launch(self, position: int) -> Markup:
        row = self._rows[position]
        time = f"{duration(self._times.iloc[position] / 1e6)} {self._origin}"
        names = [tag("div", tag("code", name)) for name in row.nodes[:_MAX_SOURCE_NODES]]
        return join(
            tag("h3", row.operators),
            tag("p", f"{row.implementation} → {row.output}"),
            tag("p", muted(f"{time} · {size(row.bytes)} · {row.flops:,} FLOPs")),
            row.note and tag("p", muted(row.note)),
            section("From the nodes", names),
        )

    def _source(self, position: int) -> Markup:
        source = self._kernels.get(self._rows[position].kernel)
        if source is None:
            return muted(f"This step is a call of {self._rows[position].implementation}.")
        return tag("pre", _highlighted(source), class_="pl-source")

    def _with_launch(self, key: str, panes: Panes) -> Panes:
        if (row := self._row_of(key)) is None:
            return panes
        opener = button("launch", row, "Show the kernel", class_="pl-action")
        return {**panes, "right": join(self._launch(row), tag("p", opener))}

    def _listing(self) -> Markup:
        slowest = self._times.max() or 1
        return join(
            button(
                "launch",
                position,
                tag("b", row.operators),
                tag("span", f"#{position}"),
                meter(time / slowest),
                muted(f"{row.implementation} · {duration(time / 1e6)}"),
                class_="pl-pass",
                data_key=f"launch{position}",
            )
            for position, (row, time) in enumerate(zip(self._rows, self._times, strict=True))
        )

    def _chart(self) -> Markup:
        timed = {"Time": _charts().time, "Roofline": _charts().roofline}
        planned = {"Memory": _charts().memory, "Streams": _charts().streams}
        tab = self._tab
        chart = timed[tab](self._profile) if tab in timed else planned[tab](self._plans)
        caption = _CAPTIONS.get(tab, ""), " ", self._about_times if tab in timed else ""
        return sheet(chart.svg(), tag("p", muted(caption)))

    def panes(self) -> Panes:
        bar, graph = self.bar(tabs(_TABS, self._tab)), self._graph
        if self._tab == "Graph":
            note = muted(self._about_times) if graph.colouring == "By time" else None
            top = join(tabs(_COLOURINGS, graph.colouring, "colour"), graph.tools(), note)
            panes = {**graph.panes(), "bar": bar, "top": top}
            return self._with_launch(next(iter(graph.keys), ""), panes)
        if self._tab not in self._sheets:
            is_list = self._tab == "Kernels"
            self._sheets[self._tab] = self._listing() if is_list else self._chart()
        if self._tab != "Kernels" or self._row is None:
            return {"bar": bar, "main": self._sheets[self._tab]}
        return {
            "bar": bar,
            "left": self._sheets[self._tab],
            "main": sheet(self._launch(self._row), self._source(self._row)),
            "foot": muted(self._about_times),
            "selected": [f"launch{self._row}"],
        }

    def picture(self) -> Markup:
        return self._graph.picture()

    def summary(self, picture: Markup | None) -> Markup:
        timed = self._profile.assign(us=self._times).groupby(["implementation", "operators"])
        kinds = timed.us.agg(["count", "sum"]).sort_values("sum", ascending=False)
        total = self._times.sum() or 1
        rows = ((*kind, n, us, meter(us / total)) for kind, n, us in kinds.itertuples())
        header = ["implementation", "operators", "launches", f"{self._origin} µs", ""]
        return join(table(header, rows, 10), muted(self._about_times), picture)

    def answers(self) -> Iterator[tuple[Request, Panes]]:
        yield from (self.answer("launch", str(position)) for position in range(len(self._rows)))
        yield from (self.answer("tab", name) for name in reversed(_TABS))
        yield from (self.answer("colour", name) for name in reversed(_COLOURINGS))
        frame = {name: self.panes()[name] for name in ("bar", "top")}
        for request, panes in self._graph.answers():
            yield (
                request,
                {**panes, **frame} if "bar" in panes else self._with_launch(request[1], panes),
            )


@open_page.register(Program)
def _program_page(program: Program, inputs: Any = None) -> Page:
    try:
        return ProgramPage(program, inputs)
    except PasslabError as error:
        if inputs is not None:
            raise
        return TextPage(program, f"Call it first: example shapes gave no plan. {error}")
