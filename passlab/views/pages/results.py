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


class TablePage(Page):
    """For anything else: its `caption` or its text, and its `frame` if it has one."""

    is_interactive = False

    def __init__(self, subject: Any) -> None:
        self._subject, self.title = subject, type(subject).__name__

    def summary(self, picture: Markup | None) -> Markup:
        text = getattr(self._subject, "caption", None) or repr(self._subject)
        frame = getattr(self._subject, "frame", ())
        return join(tag("pre", text), frame_table(frame) if len(frame) else None)
