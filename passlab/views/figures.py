"""The look that all charts share, and their SVG."""

from __future__ import annotations

import io
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from passlab.views.graphs.svg import standalone
from passlab.views.markup import image, shortened, tag

WIDTH = 7.2  # Inches.
INK = "#1f2430"  # In SVG it becomes `currentColor`, and so follows the theme.
BLUE, ORANGE, GREY = "#3b82f6", "#ee6723", "#8590a5"
_FONT_SIZE = 8.5
_FONTS = "font-family: Helvetica, Arial, sans-serif"


class Chart(Figure):
    """A figure that shows itself without pyplot. `tips` has a tooltip for artists, by their gid."""

    def __init__(self, height: float) -> None:
        super().__init__(figsize=(WIDTH, height), layout="constrained")
        self.tips: dict[str, str] = {}

    def inked(self) -> Chart:
        for text in self.findobj(Text):
            text.set(color=INK, fontsize=_FONT_SIZE)
        return self

    def svg(self) -> Markup:
        """An element with no background, whose ink is the colour of the text around it."""
        buffer = io.StringIO()
        settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "passlab"}
        with matplotlib.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The browser picks the fonts.
            self.savefig(buffer, format="svg", transparent=True)
        text = buffer.getvalue()
        text = text[text.index("<svg") :]
        # matplotlib's style sheet would apply to the whole page around the element.
        text = re.sub(r"<(metadata|style)\b.*?</\1>", "", text, flags=re.DOTALL)
        return Markup(re.sub(r">\s+<", "><", re.sub("<[^>]+>", self._themed, text)))

    def _themed(self, element: re.Match[str]) -> str:
        text = re.sub(r'font-family: [^;"]+', _FONTS, element[0].replace(INK, "currentColor"))
        text = re.sub(r"\s+", " ", text)
        group = re.fullmatch(r'<g id="(\w+)">', text)
        if group is None:
            return text
        return f"<g>{tag('title', self.tips[group[1]])}" if group[1] in self.tips else "<g>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        picture = standalone(self.svg())
        return {"text/html": str(image(picture, "A chart")), "image/svg+xml": picture}


def new_chart(height: float) -> tuple[Chart, Axes]:
    chart = Chart(height)
    axes = chart.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=_FONT_SIZE)
    return chart, axes


def label_rows(
    axes: Axes, labels: Sequence[str], ends: Sequence[float], notes: Sequence[str]
) -> None:
    """Names the rows of a bar chart from the top down, and writes a note where each ends."""
    axes.set_yticks(range(len(labels)), [shortened(each, 44) for each in labels], parse_math=False)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    axes.margins(x=0.16)
    beside: Any = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
    for row, (end, note) in enumerate(zip(ends, notes, strict=True)):
        axes.annotate(shortened(note, 40), (end, row), parse_math=False, **beside)


def bar_chart(
    rows: Sequence[tuple[str, float, str]],
    axis: str,
    whiskers: Sequence[tuple[float, float]] = (),
    reference: float | None = None,
) -> Chart:
    """A row is a label, a value and a note. Bars start from `reference`, and NaN draws none."""
    chart, axes = new_chart(0.7 + 0.26 * max(len(rows), 1))
    start = reference or 0
    values = [value if math.isfinite(value) else start for _, value, _ in rows]
    colours = [BLUE if value >= start else ORANGE for value in values]
    axes.barh(range(len(rows)), [value - start for value in values], 0.66, start, color=colours)
    ends = [max(value, start) for value in values]
    for row, (low, high) in enumerate(whiskers):
        if math.isfinite(high) and low < high:
            axes.plot([low, high], [row, row], color=INK, linewidth=1, marker="|", markersize=5)
            ends[row] = max(ends[row], high)
    if reference is not None:
        axes.axvline(reference, color=GREY, linewidth=1)
        axes.use_sticky_edges = False
        axes.spines["left"].set_visible(False)
    label_rows(axes, [row[0] for row in rows], ends, [row[2] for row in rows])
    axes.set_xlabel(shortened(axis, 110), parse_math=False)
    return chart.inked()
