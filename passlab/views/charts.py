"""Charts, as matplotlib figures."""

from __future__ import annotations

from matplotlib.figure import Figure

from passlab.experiments.comparison import Comparison
from passlab.rewrite.run import Run


def _bars(labels: list[str], lengths: list[float], notes: list[str], axis: str) -> Figure:
    figure = Figure(figsize=(6.4, 0.8 + 0.35 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(labels)), lengths), notes, padding=4)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel=axis)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot(subject: Run | Comparison) -> Figure:
    if isinstance(subject, Run):
        spans = [span for span in subject.totals() if span.changed]
        removed = [span.nodes_before - span.nodes_after for span in spans]
        return _bars([s.name for s in spans], [*removed], list(map(str, removed)), "nodes removed")
    table = subject.frame
    notes = [f"{row.speedup:.2f}x" if row.agrees else "disagrees" for row in table.itertuples()]
    return _bars(list(map(str, table.variant)), list(table.median_ms), notes, "median time (ms)")
