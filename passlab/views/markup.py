"""HTML and SVG in which text stays text, and the wording of numbers."""

from __future__ import annotations

import base64
import functools
import importlib.resources
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup, escape

from passlab.core.frames import DataFrame

# XML forbids most of these, and the rest reorder the text around them.
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff\ufffe\uffff]")
_UNSTABLE = re.compile(f"[\t\n\ufffd]|{_UNPRINTABLE.pattern}")
_VOID = ("img", "input")
MAX_ROWS = 40


@functools.cache
def asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "static" / name).read_text("utf-8")


def printable(text: object) -> str:
    return _UNPRINTABLE.sub("\ufffd", str(text))


def as_key(text: object) -> str:
    """Text that comes back unchanged from an HTML attribute, and that no other text gives."""
    return _UNSTABLE.sub(lambda found: f"\ufffd{ord(found[0]):04x}", str(text))


def shortened(text: object, length: int) -> str:
    whole = " ".join(printable(text).split())
    return whole if len(whole) <= length else f"{whole[: length - 1]}…"


def join(*children: Any) -> Markup:
    """Escapes all but Markup, flattens lists and generators, and leaves out None and False."""
    return Markup("".join(map(_piece, children)))


def _piece(child: Any) -> str:
    if isinstance(child, Markup):
        return child
    if child is None or child is False:
        return ""
    if isinstance(child, Iterable) and not isinstance(child, str):
        return "".join(map(_piece, child))
    return escape(printable(child))


def tag(element: str, /, *children: Any, **attributes: Any) -> Markup:
    """`tag("a", "text", class_="x", data_key=1)`. None and False leave an attribute out."""
    opening = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{"" if value is True else _piece(value)}"'
        for name, value in attributes.items()
        if value is not None and value is not False
    )
    if element in _VOID:
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{_piece(children)}</{element}>")


def button(action: str, argument: object, *children: Any, **attributes: Any) -> Markup:
    """A button that has the page's method `on_<action>` called with `argument`."""
    return tag("button", *children, data_do=action, data_with=str(argument), **attributes)


def muted(*children: Any) -> Markup:
    return tag("span", *children, class_="pl-muted")


def image(svg: str, description: str) -> Markup:
    """Viewers strip inline SVG from notebooks that they do not trust, but keep images."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return tag("img", src=source, alt=description)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], limit: int = MAX_ROWS) -> Markup:
    """Columns of numbers are aligned to the right."""
    everything = list(rows)
    shown = everything[:limit]
    kinds = [
        "pl-number" if any(_is_number(row[column]) for row in shown) else None
        for column in range(len(header))
    ]

    def line(element: str, cells: Iterable[Any]) -> Markup:
        pairs = zip(cells, kinds, strict=True)
        return tag("tr", (tag(element, _cell(cell), class_=kind) for cell, kind in pairs))

    more = len(everything) - len(shown)
    return tag(
        "table",
        tag("thead", line("th", header)),
        tag("tbody", (line("td", row) for row in shown)),
        tag("caption", f"and {plural(more, 'more row')}") if more else None,
    )


def frame_table(frame: DataFrame) -> Markup:
    return table(list(map(str, frame.columns)), frame.itertuples(index=False))


def _is_number(cell: Any) -> bool:
    return isinstance(cell, numbers.Real) and not isinstance(cell, bool)


def _cell(cell: Any) -> Any:
    if isinstance(cell, Markup):
        return cell
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, tuple | list):
        cell = ", ".join(map(str, cell))
    return number(cell) if _is_number(cell) else shortened("" if cell is None else cell, 160)


def number(value: Any) -> str:
    if math.isnan(value):
        return ""
    whole = isinstance(value, numbers.Integral) or 1000 <= abs(value) < 1e15
    return f"{value:,.0f}" if whole else f"{value:.3g}"


def plural(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def times(count: int) -> str:
    return "once" if count == 1 else plural(count, "time")


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{number(value)} {units[-1]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))
