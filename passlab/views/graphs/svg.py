"""A diagram as SVG. Ink is `currentColor` and tints are translucent, so any theme suits it."""

from __future__ import annotations

import math

from markupsafe import Markup

from passlab.views.graphs.diagram import GAP, Box, Diagram, Frame
from passlab.views.graphs.layout import Point, Rectangle, all_frames, place
from passlab.views.markup import asset, shortened, tag

_MARGIN = 8
_THEMES = (
    "svg:root{color:#1f2430;background:#fff}"
    "@media(prefers-color-scheme:dark){svg:root{color:#e4e6eb;background:#111}}"
)


def draw(diagram: Diagram) -> Markup:
    """An element for a page that has picture.css."""
    layout = place(diagram)
    width, height = (math.ceil(side) + 2 * _MARGIN for side in layout[:2])
    return tag(
        "svg",
        map(_frame, all_frames(diagram.frames), layout.frames),
        tag("path", d="".join(map(_curve, layout.arrows)), class_="pl-lines"),
        tag("path", d="".join(map(_arrowhead, layout.arrows)), class_="pl-heads"),
        map(_box, diagram.boxes, layout.centres),
        xmlns="http://www.w3.org/2000/svg",
        class_="pl-graph",
        viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
        width=width,
        height=height,
        aria_label=diagram.description,
    )


def standalone(svg: str) -> str:
    """A graph or chart as a file of its own, in the colour scheme of whatever shows it."""
    opening, _, rest = str(svg).partition(">")
    styles = asset("picture.css") if "pl-graph" in opening else ""
    return f"{opening}><style>{_THEMES}{styles}</style>{rest}"


def _points(points: list[Point]) -> str:
    return " ".join(f"{round(x, 1):g},{round(y, 1):g}" for x, y in points)


def _curve(arrow: list[Point]) -> str:
    return f"M{_points(arrow[:1])}C{_points(arrow[1:-1])}"


def _arrowhead(arrow: list[Point]) -> str:
    (x, y), (tip_x, tip_y) = arrow[-2:]
    across_x, across_y = (tip_y - y) * 0.45, (x - tip_x) * 0.45
    return f"M{_points([(x + across_x, y + across_y), arrow[-1], (x - across_x, y - across_y)])}z"


def _frame(frame: Frame, where: Rectangle) -> Markup:
    left, top, width, height = map(round, where)
    return tag(
        "g",
        tag("rect", width=width, height=height, rx=8),
        tag("text", shortened(frame.title, 80), x=8, y=14),
        class_=f"pl-frame {frame.style}".strip(),
        transform=f"translate({left},{top})",
        data_key=frame.key or None,
    )


def _box(box: Box, centre: Point) -> Markup:
    width, height = box.size
    left, top = -width // 2, -height // 2
    styles = box.style.split()
    radius = 12 if "tensor" in styles else 5
    note = box.note and tag("tspan", box.note, dx=GAP, class_="pl-small")
    return tag(
        "g",
        box.tip and tag("title", shortened(box.tip, 200)),
        "stack" in styles
        and tag("path", d=f"M{left + 5},{top + height + 3}h{width - 10}m-5,3h{20 - width}"),
        tag("rect", x=left, y=top, width=width, height=height, rx=radius),
        tag("text", box.title, note, y=top + 16),
        box.detail and tag("text", box.detail, y=top + 29, class_="pl-small"),
        box.badge and tag("text", box.badge, y=top + height - 7, class_="pl-badge"),
        class_=" ".join(f"pl-{name}" for name in ("box", *styles)),
        transform=f"translate({round(centre[0])},{round(centre[1])})",
        data_key=box.key or None,
    )
