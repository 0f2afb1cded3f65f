"""Charts, as matplotlib figures. Notebooks and widgets show the same figures as SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from passlab.core.errors import PasslabError, unknown_name
from passlab.devices.program import Program
from passlab.experiments.results import Bars, Result
from passlab.graph.model import Model
from passlab.graph.structure import all_nodes
from passlab.rewrite.run import Run
from passlab.views import program_charts
from passlab.views.differences import Diff
from passlab.views.figures import BLUE, GREY, WIDTH, Chart, bar_chart, label_rows, new_chart
from passlab.views.graphs.diagram import text_width
from passlab.views.markup import duration, shortened

_MAX_OPERATORS = 16


def operator_counts(model: Model) -> Counter[str]:
    return Counter(node.op_type for node in all_nodes(model.ir.graph))


def operators(model: Model) -> Chart:
    counts = operator_counts(model).most_common(_MAX_OPERATORS)
    return bar_chart([(name, n, f"{n:,}") for name, n in counts], "nodes")


def operators_compared(before: Model, after: Model) -> Chart:
    """The operators whose counts changed most."""
    old, new = operator_counts(before), operator_counts(after)
    names = sorted(old | new, key=lambda name: (-abs(old[name] - new[name]), -old[name]))
    names = names[:_MAX_OPERATORS]
    chart, axes = new_chart(0.95 + 0.24 * len(names))
    rows = range(len(names))
    axes.barh(rows, [old[name] for name in names], 0.76, color=GREY, alpha=0.4, label="before")
    axes.barh(rows, [new[name] for name in names], 0.36, color=BLUE, label="after")
    notes = [f"{old[n]:,} → {new[n]:,}" if old[n] != new[n] else f"{old[n]:,}" for n in names]
    label_rows(axes, names, [max(old[name], new[name]) for name in names], notes)
    axes.set_xlabel("nodes")
    if names:
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderpad=0)
    return chart.inked()


def nodes_removed(run: Run) -> Chart:
    spans = [span for span in run.totals() if span.changed]
    changes = [(span.name, span.nodes_before - span.nodes_after) for span in spans]
    return bar_chart([(name, n, f"{n:,}") for name, n in changes], "nodes removed")


def flame(run: Run) -> Chart:
    """Each execution of a pass, below the manager that ran it."""
    whole = run.spans[0]
    spans = [span for span in run.spans if span.seconds > whole.seconds / 2000]
    depth = max((len(span.path) for span in spans), default=1)
    chart, axes = new_chart(1.1 + 0.32 * depth)
    for number, span in enumerate(spans):
        left, width, row = (span.start - whole.start) * 1e3, span.seconds * 1e3, len(span.path)
        gid, fill = f"span{number}", (BLUE, 0.3) if span.changed else "none"
        axes.barh(row, width, 0.86, left, gid=gid, facecolor=fill, edgecolor=GREY, linewidth=0.5)
        chart.tips[gid] = f"{span.name}: {duration(span.seconds)}, {span.rewrites:,} rewrites"
        room = span.seconds / whole.seconds * WIDTH * 70 - 4
        fitting = (n for n in range(len(span.name), 3, -1) if text_width(span.name[:n], 8.6) < room)
        if length := next(fitting, 0):
            name = shortened(span.name, length)
            axes.text(left + width / 2, row, name, ha="center", va="center", parse_math=False)
    axes.set(ylim=(depth + 0.6, 0.4), yticks=[], xlim=(0, whole.seconds * 1e3 or 1))
    axes.set_xlabel("milliseconds (a pass in an empty box changed nothing)")
    axes.spines["left"].set_visible(False)
    return chart.inked()


def intervals(bars: Bars) -> Chart:
    rows = list(zip(bars.labels, bars.values, bars.notes, strict=True))
    whiskers = list(zip(bars.low, bars.high, strict=True))
    return bar_chart(rows, bars.axis, whiskers, bars.reference)


def _result(result: Result) -> Chart:
    if (bars := result.bars()) is None:
        raise PasslabError(f"This {type(result).__name__} has no chart. Its data is in `.frame`.")
    return intervals(bars)


# The first chart of each type is its default.
CHARTS: dict[type, dict[str, Callable[..., Chart]]] = {
    Model: {"operators": operators},
    Run: {
        "nodes": nodes_removed,
        "flame": flame,
        "operators": lambda run: operators_compared(run.source, run.model),
    },
    Diff: {"operators": lambda diff: operators_compared(diff.before, diff.after)},
    Program: program_charts.CHARTS,
    Result: {"bars": _result},
}


def plot(subject: Any, kind: str | None = None, **options: Any) -> Chart:
    charts = next((each for owner, each in CHARTS.items() if isinstance(subject, owner)), None)
    if charts is None:
        raise PasslabError(f"A {type(subject).__name__} has no chart.")
    if kind is not None and kind not in charts:
        raise PasslabError(unknown_name("chart", kind, charts))
    return charts[kind or next(iter(charts))](subject, **options)
