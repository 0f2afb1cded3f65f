"""The Page: a state, the HTML that shows it, and the clicks that change it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from markupsafe import Markup

from passlab.core.errors import PasslabError, unknown_name
from passlab.views.graphs.svg import standalone
from passlab.views.markup import button, image, join, muted, tag

# HTML for "bar", "left", "top", "main" and "right". Beside those, "selected" lists the keys of the
# boxes to outline, "index" is what the search box looks through, and "position" moves the slider.
Panes = dict[str, Any]
Request = tuple[str, str]


class Page:
    """A request ("tab", "Memory") calls `on_tab("Memory")`."""

    title = ""
    subtitle = ""
    is_interactive = True

    @property
    def selection(self) -> Any:
        return None

    def select(self, selection: Any) -> None:
        raise PasslabError("There is nothing to select in this view.")

    def picture(self) -> Markup | None:
        """The one SVG element that best stands for the page."""
        return None

    def still_picture(self) -> Markup | None:
        return self.picture()

    def summary(self, picture: Markup | None) -> Markup:
        """The page for a reader with no kernel and no scripts."""
        return join(picture)

    def panes(self) -> Panes:
        return {"bar": self.bar(), "main": sheet(self.summary(self.picture()))}

    def act(self, action: str, argument: str) -> None:
        getattr(self, f"on_{action}")(argument)

    def catch_up(self) -> bool:
        """Called after each cell. Returns whether the subject had changed."""
        return False

    def answers(self) -> Iterator[tuple[Request, Panes]]:
        """What a file must hold to answer clicks with no kernel."""
        return iter(())

    def answer(self, *request: str) -> tuple[Any, Panes]:
        self.act(*request)
        return request, self.panes()

    def heading(self) -> Markup:
        return tag("div", tag("b", self.title), " ", muted(self.subtitle), class_="pl-heading")

    def bar(self, *controls: Any) -> Markup:
        return join(self.heading(), controls)

    def still(self) -> tuple[Markup, str | None]:
        """The summary under its heading, and the picture as an SVG file."""
        picture = self.still_picture()
        file = picture and standalone(picture)
        shown = tag("div", image(file, self.title), class_="pl-picture") if file else None
        return join(self.heading(), self.summary(shown)), file


class TextPage(Page):
    """For what cannot be drawn: its text, and the reason."""

    is_interactive = False

    def __init__(self, subject: Any, reason: str = "") -> None:
        self._text, self._reason, self.title = repr(subject), reason, type(subject).__name__

    def summary(self, picture: Markup | None) -> Markup:
        return join(tag("pre", self._text), muted(self._reason))


@functools.singledispatch
def open_page(subject: Any, **options: Any) -> Page:
    """The page for an object. Put `@open_page.register(Type)` on a Page, or what returns one."""
    return TextPage(subject)


def sheet(*children: Any) -> Markup:
    """Content that scrolls, where a graph would pan."""
    return tag("div", children, class_="pl-sheet", tabindex=0)


def tabs(names: Iterable[str], chosen: str, action: str = "tab") -> Markup:
    buttons = (
        button(action, name, name, aria_pressed=str(name == chosen).lower()) for name in names
    )
    return tag("div", buttons, class_="pl-tabs", role="group")


def stepper(action: str, alike: list[int], chosen: int, title: str) -> Markup:
    """Arrows that go round things of one kind, and where among them the chosen one is."""
    at = alike.index(chosen)
    arrows = (
        button(
            action, alike[(at + offset) % len(alike)], arrow, class_="pl-action", aria_label=name
        )
        for offset, arrow, name in ((-1, "←", "Previous"), (1, "→", "Next"))
    )
    return join(arrows, tag("b", title), muted(f"{at + 1:,} of {len(alike):,}"))


def checked(kind: str, name: str, known: Iterable[str]) -> str:
    if name not in known:
        raise PasslabError(unknown_name(kind, name, known))
    return name


def meter(fraction: float) -> Markup:
    filled = tag("span", style=f"width:{100 * min(max(fraction, 0), 1):.0f}%")
    return tag("span", filled, class_="pl-meter")


def facts_list(rows: Iterable[tuple[Any, Any]]) -> Markup:
    return tag("dl", (join(tag("dt", name), tag("dd", value)) for name, value in rows))


def section(title: str, *children: Any) -> Markup:
    content = join(*children)
    return join(tag("h4", title), content) if content else Markup()
