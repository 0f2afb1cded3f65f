"""report.html: one file, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from passlab.core.frames import DataFrame, frame
from passlab.experiments.comparison import Comparison
from passlab.experiments.descriptions import user_code
from passlab.graph.model import Model
from passlab.reports.manifests import Manifest
from passlab.rewrite.run import Run
from passlab.views.markup import size

_KINDS_SHOWN = 3


class Section(NamedTuple):
    """All that the page says about a model. It keeps no weights alive."""

    name: str
    about: str
    summary: DataFrame
    caption: str
    chart: str
    passes: dict[str, DataFrame]


def section(name: str, source: Model, found: Comparison, runs: Mapping[str, Run]) -> Section:
    weights = size(source.weight_bytes)
    about = f"{source.node_count:,} nodes, opset {source.opset}, {weights} of weights"
    passes = {label: _passes(run) for label, run in runs.items()}
    return Section(name, about, found.summary, found.caption, found.plot().svg(), passes)


def _passes(run: Run) -> DataFrame:
    def commonest(name: str) -> str:
        kinds = Counter(rewrite.summary for rewrite in run.log if rewrite.pass_name == name)
        return "; ".join(f"{kind} ({n}x)" for kind, n in kinds.most_common(_KINDS_SHOWN))

    rows = (
        (span.name, span.rewrites, span.nodes_before - span.nodes_after, commonest(span.name))
        for span in run.totals()
        if span.changed
    )
    return frame(rows, ["pass", "rewrites", "nodes removed", "most often"])


def page(manifest: Manifest, sections: Sequence[Section]) -> str:
    text = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True}
    code = (part for each in manifest["pipelines"].values() for part in user_code(each))
    sources = dict.fromkeys(part["source"] for part in code)
    return jinja2.Template(text, autoescape=True, **options).render(
        manifest, sections=sections, sources=sources
    )
