"""Finds a catalog model's file, downloading or exporting it the first time."""

from __future__ import annotations

import functools
import tomllib
from pathlib import Path
from typing import Any

from passlab.core.errors import PasslabError, import_extra, unknown_name
from passlab.core.files import cache_folder, replacing
from passlab.core.frames import DataFrame, frame
from passlab.graph.loading import read_file
from passlab.graph.model import Model

_HERE = Path(__file__).parent


@functools.cache
def _entries() -> dict[str, dict[str, Any]]:
    return tomllib.loads((_HERE / "catalog.toml").read_text(encoding="utf-8"))


def names() -> list[str]:
    return list(_entries())


def catalog() -> DataFrame:
    """A row for each model."""
    rows = (
        (name, entry["description"], entry.get("repository", "bundled"), entry.get("revision", ""))
        for name, entry in _entries().items()
    )
    return frame(rows, ["name", "description", "source", "revision"])


def path(name: str) -> Path:
    """The model's file. Exporting one needs the `export` extra."""
    if name not in _entries():
        raise PasslabError(unknown_name("model", name, _entries()))
    entry = _entries()[name]
    if "repository" not in entry:
        return _HERE / "bundled" / f"{name}.onnx"
    try:
        return _downloaded(entry) if "file" in entry else _exported(name, entry)
    except OSError as error:  # The hub's errors for no network and for a missing file are these.
        raise PasslabError(
            f"Cannot fetch {name!r} from huggingface.co/{entry['repository']}. The models named "
            f"tiny_* need no network. The cause: {error}"
        ) from error


def load(name: str) -> Model:
    """A model of the catalog."""
    return Model(read_file(path(name)), name)


def _downloaded(entry: dict[str, Any]) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(entry["repository"], entry["file"], revision=entry["revision"]))


def _exported(name: str, entry: dict[str, Any]) -> Path:
    target = cache_folder("models") / f"{name}.onnx"
    if not target.exists():
        from tqdm.auto import tqdm

        recipes = import_extra("passlab.datasets.export", "export", f"Building {name!r}")
        with tqdm(total=2, desc=f"Fetching {name}", unit="step", leave=False) as progress:
            module = recipes.pretrained(entry["repository"], entry["revision"], entry["task"])
            progress.update()
            progress.set_description(f"Exporting {name}")
            with replacing(target) as scratch:
                recipes.export(module, entry["exporter"], scratch)
    return target
