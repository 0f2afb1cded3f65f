"""`view` and `diff`, and what each object shows as the last line of a notebook cell."""

from __future__ import annotations

import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from passlab.core.collector import collector_paused
from passlab.core.errors import PasslabError, VerificationError
from passlab.core.hooks import Displayable
from passlab.devices.program import Program
from passlab.graph.model import Model, ModelLike, load
from passlab.rewrite.passes import Pass
from passlab.views.differences import Diff
from passlab.views.markup import asset, tag
from passlab.views.pages.page import Page, open_page

if TYPE_CHECKING:
    from passlab.views.widget import View

_drawn_errors: weakref.WeakSet[VerificationError] = weakref.WeakSet()


def view(subject: Any, model: ModelLike = None, *, inputs: Any = None) -> View:
    """The widget for a model, run, diff, rule, manager, program or result.

    A rule with a `model` shows its matches and near misses there, and a manager runs on it at
    every toggle. A program with `inputs` shows measured times in place of estimates.
    """
    from passlab.views.widget import View

    if not isinstance(subject, Displayable | Pass):
        subject = load(subject)
    if model is not None and not isinstance(subject, Pass):
        raise PasslabError("Only a rule or a manager is viewed on a model. To compare, use `diff`.")
    if inputs is not None and not isinstance(subject, Program):
        raise PasslabError("Only a program is viewed with `inputs`.")
    model = None if model is None else load(model)
    return View(subject, lambda: page_for(subject, model, inputs))


@collector_paused()
def diff(before: ModelLike, after: ModelLike) -> Diff:
    """How two models differ, grouped like the rewrites of a run."""
    return Diff(load(before), load(after))


@collector_paused()
def page_for(subject: Any, model: Model | None = None, inputs: Any = None) -> Page:
    """`model` and `inputs` reach only those pages that `view` allows them for."""
    options = {"model": model, "inputs": inputs}
    return open_page(subject, **{name: x for name, x in options.items() if x is not None})


def still_bundle(subject: Any, page: Page, name: str = "", styles: str = "") -> dict[str, str]:
    """The forms that need no kernel and no scripts. `name` is a class for `styles` to refer to."""
    body, picture = page.still()
    classes = f"passlab pl-still tex2jax_ignore mathjax_ignore {name}".strip()
    html = tag("div", tag("style", Markup(asset("still.css") + styles)), body, class_=classes)
    bundle = {"text/plain": repr(subject), "text/html": str(html)}
    return {**bundle, "image/svg+xml": picture} if picture else bundle


def mime_bundle(subject: Any) -> dict[str, str]:
    if _is_terminal():
        return {"text/plain": repr(subject)}
    return still_bundle(subject, page_for(subject))


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _is_terminal() -> bool:
    return type(_shell()).__name__ == "TerminalInteractiveShell"


def wants_widgets() -> bool:
    is_off = os.environ.get("PASSLAB_WIDGETS", "").lower() in ("0", "false", "off")
    return hasattr(_shell(), "kernel") and not is_off


def show(subject: Any) -> None:
    """Displays the picture at once, and then the widget that takes its place."""
    from IPython.display import display

    page = page_for(subject)
    if not (page.is_interactive and wants_widgets()):
        display(still_bundle(subject, page), raw=True)
        return
    from passlab.views.widget import View

    display(View(subject, lambda: page_for(subject), page))


def traceback_with_picture(error: VerificationError) -> list[str]:
    """Draws the guilty rewrite, and returns the traceback that IPython would have shown."""
    shell = _shell()
    # IPython asks a second time, for its history.
    if error.rewrite is not None and error not in _drawn_errors and not _is_terminal():
        _drawn_errors.add(error)
        show(error)
    lines: list[str] = shell.InteractiveTB.structured_traceback(
        type(error), error, error.__traceback__
    )
    return lines
