"""Results that are a table, and perhaps a chart."""

from __future__ import annotations

from markupsafe import Markup

from passlab.experiments.results import Result
from passlab.views.markup import frame_table, join, muted, tag
from passlab.views.pages.page import Page, open_page


@open_page.register(Result)
class ResultPage(Page):
    is_interactive = False

    def __init__(self, result: Result) -> None:
        self._result, self.title = result, type(result).__name__

    def picture(self) -> Markup | None:
        return None if self._result.bars() is None else self._result.plot().svg()

    def summary(self, picture: Markup | None) -> Markup:
        result = self._result
        return join(frame_table(result.summary), picture, tag("div", muted(result.caption)))
