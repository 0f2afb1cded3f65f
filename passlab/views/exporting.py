"""A page as one HTML file, which holds the answer to each click in advance."""

from __future__ import annotations

import base64
import gzip
import json
from typing import Any

from markupsafe import Markup
from tqdm import tqdm

from passlab.views.markup import asset, tag
from passlab.views.pages.page import Page, Panes

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"


def script() -> str:
    return asset("canvas.js") + asset("search.js") + asset("shell.js")


def styles() -> str:
    return asset("picture.css") + asset("still.css") + asset("shell.css")


def to_html(page: Page) -> str:
    """Uses the page up: it is left in whatever state the last click put it in."""
    pool: dict[str, int] = {}  # Most answers share most of their panes.
    known: dict[int, tuple[Any, int]] = {}

    def pooled(panes: Panes) -> dict[str, int]:
        for pane in panes.values():
            if id(pane) not in known:
                known[id(pane)] = pane, pool.setdefault(json.dumps(pane), len(pool))
        return {name: known[id(pane)][1] for name, pane in panes.items()}

    still, _ = page.still()
    answers = {"open:": pooled(page.panes())}
    for request, panes in tqdm(page.answers(), "Exporting", unit=" views", delay=2, leave=False):
        answers[":".join(request)] = pooled(panes)
    data = f'{{"answers": {json.dumps(answers)}, "pool": [{",".join(pool)}]}}'
    packed = base64.b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode()
    head = (
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup('<meta http-equiv="Content-Security-Policy" content="{}">').format(_POLICY),
        Markup('<link rel="icon" href="data:,">'),
        tag("title", page.title),
        tag("style", Markup(styles())),
    )
    body = (
        tag("noscript", tag("div", still, class_="passlab pl-still")),
        tag("script", packed, type="text/plain", id="answers"),
        tag("script", Markup(script() + asset("file.js")), type="module"),
    )
    document = tag("html", tag("head", head), tag("body", body, class_="pl-file"), lang="en")
    return f"<!doctype html>{document}"
