"""The manifest: all that it takes to repeat a report, as JSON."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from passlab import datasets
from passlab.core.errors import PasslabError
from passlab.datasets.sources import DATASET, is_named
from passlab.experiments.fingerprints import graph_hash
from passlab.graph.model import ModelLike
from passlab.reports.environment import anonymous

FORMAT, VERSION, FILE = "passlab report", 1, "manifest.json"
_SECTIONS = {
    "settings": dict,
    "environment": dict,
    "pipelines": dict,
    "models": dict,
    "results": list,
}
Manifest = dict[str, Any]


def to_text(manifest: Manifest) -> str:
    def strict(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: strict(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(strict, data))
        return None if isinstance(data, float) and not math.isfinite(data) else data

    return json.dumps(strict(manifest), indent=1, allow_nan=False) + "\n"


def read(path: Path) -> Manifest:
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise PasslabError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise PasslabError(f"Cannot read {path}: it is not JSON.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise PasslabError(f"{path} is not the manifest of a passlab report.")
    if manifest.get("version") != VERSION:
        raise PasslabError(
            f"{path} has version {manifest.get('version')!r}, and this passlab reads {VERSION}."
        )
    for name, kind in _SECTIONS.items():
        if not isinstance(manifest.get(name), kind):
            raise PasslabError(f"{path} is damaged: it has no {name}.")
    return manifest


def source_of(given: ModelLike, name: str, digest: str, folder: Path) -> str | None:
    """Where a rerun finds a model: in the catalog, or relative to the report. None if nowhere."""
    if is_named(given):
        return given
    if isinstance(given, str | os.PathLike):
        file = Path(given).expanduser().absolute()
        try:
            relative = Path(os.path.relpath(file, folder.resolve())).as_posix()
        except ValueError:  # They are on different drives.
            return file.name
        inside = "/" + relative.replace("../", "")
        is_near = relative.count("../") <= 2 and anonymous(inside) == inside
        return relative if is_near else file.name
    if datasets.is_ready(name) and graph_hash(datasets.path(name)) == digest:
        return DATASET + name
    return None
