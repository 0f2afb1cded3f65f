"""Places a diagram. Graphviz is given only numbers, so no name from a model can reach it."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from passlab.core.errors import PasslabError
from passlab.views.graphs import graphviz
from passlab.views.graphs.diagram import SMALL_SIZE, Diagram, Frame, text_width

TIME_LIMIT_SECONDS = 4.0
# Up to this many boxes and arrows take milliseconds. More go to a process that can be stopped.
QUICK_SIZE = 200
_POINTS_PER_INCH = 72

Point = tuple[float, float]
Rectangle = tuple[float, float, float, float]  # Left, top, width and height.


class LayoutError(PasslabError):
    """Graphviz failed, or took too long."""


class Layout(NamedTuple):
    """An arrow is the control points of cubic curves, followed by its tip."""

    width: float
    height: float
    centres: list[Point]
    frames: list[Rectangle]
    arrows: list[list[Point]]


def all_frames(frames: list[Frame]) -> Iterator[Frame]:
    """Each frame before those inside it, which is the order of `Layout.frames`."""
    for frame in frames:
        yield frame
        yield from all_frames([each for each in frame.members if isinstance(each, Frame)])


def place(diagram: Diagram) -> Layout:
    is_quick = len(diagram.boxes) + len(diagram.arrows) <= QUICK_SIZE
    return _placed(_dot(diagram), is_quick)


def _dot(diagram: Diagram) -> str:
    numbers = {id(frame): i for i, frame in enumerate(all_frames(diagram.frames))}

    def member(item: int | Frame) -> str:
        if isinstance(item, int):
            return f"{item};"
        width = round(text_width(item.title, SMALL_SIZE * 1.08)) + 8
        room = f'<table border="0" cellspacing="0"><tr><td width="{width}" height="8"></td></tr>'
        inside = "".join(map(member, item.members))
        return f"subgraph cluster{numbers[id(item)]} {{label=<{room}</table>>; margin=8; {inside}}}"

    sizes = ([side / _POINTS_PER_INCH for side in box.size] for box in diagram.boxes)
    lines = [
        "digraph {ranksep=0.26; nodesep=0.2; labeljust=l; nslimit=8; mclimit=0.7;",
        "ordering=in;" if diagram.ordered else "",
        'node [shape=box, fixedsize=true, label=""]; edge [arrowsize=0.5];',
        *(f"{i} [width={w:.3f}, height={h:.3f}];" for i, (w, h) in enumerate(sizes)),
        *map(member, diagram.frames),
        *(f"{source} -> {target};" for source, target in diagram.arrows),
    ]
    return "\n".join([*lines, "}"])


@functools.lru_cache(maxsize=256)
def _placed(dot: str, is_quick: bool) -> Layout:
    result = json.loads(graphviz.lay_out(dot) if is_quick else _in_own_process(dot))
    _, _, width, height = map(float, result["bb"].split(","))

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), height - float(y)

    centres, frames, arrows = {}, {}, []
    for item in result.get("objects", ()):
        if item["name"].startswith("cluster"):
            left, bottom, right, top = map(float, item["bb"].split(","))
            number = int(item["name"].removeprefix("cluster"))
            frames[number] = left, height - top, right - left, top - bottom
        else:
            centres[int(item["name"])] = point(item["pos"])
    for edge in result.get("edges", ()):
        if "pos" in edge:
            tip, *curve = map(point, edge["pos"].split())
            arrows.append([*curve, tip])
    in_order = [centres[i] for i in sorted(centres)], [frames[i] for i in sorted(frames)]
    return Layout(width, height, *in_order, arrows)


def _in_own_process(dot: str) -> str:
    command = [sys.executable, "-P", graphviz.__file__]
    try:
        done = subprocess.run(
            command, input=dot.encode(), capture_output=True, timeout=TIME_LIMIT_SECONDS, check=True
        )
    except (subprocess.SubprocessError, OSError) as error:
        raise LayoutError(f"Graphviz could not lay this graph out: {error}") from error
    return done.stdout.decode()
