"""The widget. Its page stays in the kernel, so a saved notebook holds only the still picture."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display

from passlab.core.errors import PasslabError
from passlab.core.files import PathLike, replacing
from passlab.views import exporting
from passlab.views.display import still_bundle, wants_widgets
from passlab.views.graphs.svg import standalone
from passlab.views.markup import asset
from passlab.views.pages.page import Page, Panes

# With no kernel, JupyterLab puts an error where the widget was. The picture above it is enough.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(.{}) + .jp-OutputArea-child:not(:has(.pl-live)) {{ display: none; }}"
)


class View(anywidget.AnyWidget):
    """What `passlab.view` returns. `selection` can be read, set, observed and linked."""

    _esm = exporting.script() + asset("widget.js")
    _css = exporting.styles()
    _shell: Any = None
    selection = traitlets.Any()

    def __init__(
        self, subject: Any, new_page: Callable[[], Page], page: Page | None = None
    ) -> None:
        self._subject, self._new_page, self._page = subject, new_page, page or new_page()
        self._still_name = f"pl-still-{secrets.token_hex(6)}"
        self._sent: Panes = {}
        self._lock = threading.RLock()  # JupyterLab delivers clicks on a thread of their own.
        super().__init__(selection=self._page.selection)
        self.on_msg(self._receive)
        self._shell = get_ipython()
        if self._shell is not None:
            self._shell.events.register("post_run_cell", self._catch_up)

    def close(self) -> None:
        if self._shell is not None:
            self._shell.events.unregister("post_run_cell", self._catch_up)
            self._shell = None
        super().close()

    def _catch_up(self, _: Any = None) -> None:
        # A view that is busy with a click must not hold up the cell.
        if self._lock.acquire(blocking=False):
            try:
                if self._page.catch_up():
                    self.selection = self._page.selection
                    self._send_panes()
            finally:
                self._lock.release()

    @property
    def run(self) -> Any:
        """For a manager on a model: the run with the passes as they are now checked."""
        return getattr(self._page, "run", None)

    @traitlets.validate("selection")
    def _select(self, proposal: Any) -> Any:
        with self._lock:
            wanted, current = proposal["value"], self._page.selection
            if type(wanted) is not type(current) or wanted != current:
                self._page.select(wanted)
                self._send_panes()
            return self._page.selection

    def _receive(self, _: Any, message: dict[str, str], buffers: Any) -> None:
        """Always answers, so that an error or an interrupt does not leave the view waiting."""
        with self._lock:
            problem = ""
            try:
                if message["action"] == "open":
                    self._sent = {}
                else:
                    self._page.act(message["action"], message["argument"])
            except (PasslabError, KeyboardInterrupt) as error:
                problem = str(error) or "Interrupted."
            finally:
                try:  # Whoever sees the new panes must find the new selection too.
                    self.selection = self._page.selection
                finally:
                    self._send_panes(problem)

    def _send_panes(self, problem: str = "") -> None:
        changed: Panes = {}
        try:
            panes = self._page.panes()
            names = {**self._sent, **panes}
            changed = {n: panes.get(n) for n in names if panes.get(n) != self._sent.get(n)}
            self._sent = panes
        finally:
            self.send({"panes": changed, "problem": problem, "still": self._still_name})

    def to_svg(self) -> str:
        """The picture as it now stands."""
        if (picture := self._page.picture()) is None:
            raise PasslabError("This view has no picture. Save it as .html instead.")
        return standalone(picture)

    def to_html(self) -> str:
        """A page that works with no kernel and no network."""
        return exporting.to_html(self._new_page())

    def save(self, path: PathLike) -> None:
        """Writes `.svg` or `.html`."""
        writers = {".svg": self.to_svg, ".html": self.to_html}
        if (write := writers.get(Path(path).suffix.lower())) is None:
            raise PasslabError(f"Cannot write {path}: a view is saved as .svg or .html.")
        with replacing(path) as scratch:
            scratch.touch()  # A path that cannot be written fails before the long work.
            scratch.write_text(write(), encoding="utf-8")

    def _ipython_display_(self) -> None:
        if not wants_widgets():
            display(still_bundle(self._subject, self._page), raw=True)
            return
        styles = _HIDE_DEAD_WIDGET.format(self._still_name)
        display(still_bundle(self._subject, self._page, self._still_name, styles), raw=True)
        reference = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        display({"application/vnd.jupyter.widget-view+json": reference, "text/plain": ""}, raw=True)

    def __repr__(self) -> str:
        return f"View of {self._page.title}: {self._page.subtitle}".removesuffix(": ")
