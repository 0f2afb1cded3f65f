"""What each object shows as the last line of a notebook cell."""

from __future__ import annotations

import html
import io
from typing import Any

from passlab.devices.program import Program
from passlab.experiments.comparison import Comparison
from passlab.graph.model import Model
from passlab.rewrite.run import Run
from passlab.views.drawing import model_svg


def _chart(subject: Run | Comparison) -> str:
    buffer = io.StringIO()
    subject.plot().savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def mime_bundle(subject: Any) -> dict[str, str]:
    title = repr(subject)
    if isinstance(subject, Model):
        body = f'<div style="max-height:30em;overflow:auto">{model_svg(subject)}</div>'
    elif isinstance(subject, Run):
        body = _chart(subject)
    elif isinstance(subject, Comparison):
        title, body = subject.caption, subject.frame.to_html(index=False) + _chart(subject)
    elif isinstance(subject, Program):
        body = subject.steps.to_html(max_rows=20)
    else:
        return {"text/plain": title}
    return {"text/plain": repr(subject), "text/html": f"<pre>{html.escape(title)}</pre>{body}"}
