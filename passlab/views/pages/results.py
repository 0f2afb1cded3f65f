"""Results that are a table, and perhaps a chart."""

from __future__ import annotations

from typing import Any

from markupsafe import Markup

from passlab.experiments.results import Result
from passlab.views.markup import frame_table, join, muted, tag
from passlab.views.pages.page import Page


class ResultPage(Page):
    is_interactive = False

    def __init__(self, result: Result) -> None:
        self._result, self.title = result, type(result).__name__

    def picture(self) -> Markup | None:
        return None if self._result.bars() is None else self._result.plot().svg()

    def summary(self, picture: Markup | None) -> Markup:
        result = self._result
        return join(frame_table(result.summary), picture, tag("div", muted(result.caption)))


class TextPage(Page):
    """For what cannot be drawn: its text, and the reason."""

    is_interactive = False

    def __init__(self, subject: Any, reason: str = "") -> None:
        self._text, self._reason, self.title = repr(subject), reason, type(subject).__name__

    def summary(self, picture: Markup | None) -> Markup:
        return join(tag("pre", self._text), muted(self._reason))
