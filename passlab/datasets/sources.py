"""Finds a catalog model's file, downloading or exporting it the first time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tomllib
from pathlib import Path
from typing import Any

from passlab.core.errors import PasslabError, import_extra, unknown_name
from passlab.core.files import cache_folder, replacing, write_text
from passlab.core.frames import DataFrame, frame
from passlab.graph.model import Model, ModelLike
from passlab.graph.model import load as load_model

DATASET = "dataset:"

_HERE = Path(__file__).parent


@functools.cache
def _entries() -> dict[str, dict[str, Any]]:
    return tomllib.loads((_HERE / "catalog.toml").read_text(encoding="utf-8"))


def names() -> list[str]:
    return list(_entries())


def catalog() -> DataFrame:
    """A row for each model. `ready` says whether it can be loaded with no download or export."""
    rows = (
        (
            name,
            entry["description"],
            entry.get("repository", "bundled"),
            entry.get("revision", ""),
            entry.get("licence", "as passlab"),
            entry.get("megabytes") or round(path(name).stat().st_size / 1e6, 2),
            is_ready(name),
        )
        for name, entry in _entries().items()
    )
    columns = "name description source revision licence megabytes ready"
    return frame(rows, columns.split())


def _bundled(name: str) -> Path:
    return _HERE / "bundled" / f"{name}.onnx"


def _file(name: str) -> Path | None:
    """The model's file, if it is on this machine."""
    entry = _entries()[name]
    if "repository" not in entry:
        return _bundled(name)
    if "file" not in entry:
        return target if (target := _export_path(name)).exists() else None
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(entry["repository"], entry["file"], revision=entry["revision"])
    return Path(found) if isinstance(found, str) else None


def is_ready(name: str) -> bool:
    """Whether `load(name)` would work with no download or export."""
    return name in _entries() and _file(name) is not None


def path(name: str) -> Path:
    """The model's file. Exporting one needs the `export` extra."""
    if name not in _entries():
        raise PasslabError(unknown_name("model", name, _entries()))
    entry = _entries()[name]
    try:
        if "file" in entry:
            return _downloaded(name, entry)
        return _exported(name, entry) if "task" in entry else _bundled(name)
    except PasslabError:
        raise
    except Exception as error:  # The hub's errors, and those of its HTTP client, share no base.
        cause = str(error).partition("\n")[0]
        raise PasslabError(
            f"Cannot fetch {name!r} from huggingface.co/{entry['repository']}. Is this machine "
            f"offline? The models named tiny_* need no network. The cause: {cause}"
        ) from error


def load(name: str) -> Model:
    """A model of the catalog."""
    model = load_model(path(name))
    model.name = name
    return model


def is_named(source: ModelLike) -> bool:
    return isinstance(source, str) and source.startswith(DATASET)


def resolved(source: ModelLike) -> ModelLike:
    """The model for "dataset:NAME", and any other source as it is."""
    return load(source.removeprefix(DATASET)) if is_named(source) else source


def _downloaded(name: str, entry: dict[str, Any]) -> Path:
    """The hub's client moves a file into its cache only once it is whole."""
    from huggingface_hub import hf_hub_download

    def fetch(again: bool) -> Path:
        place = entry["repository"], entry["file"]
        return Path(hf_hub_download(*place, revision=entry["revision"], force_download=again))

    file = _file(name) or fetch(again=False)
    if _sha256(file) != entry["sha256"] and _sha256(file := fetch(again=True)) != entry["sha256"]:
        raise PasslabError(
            f"The download of {name!r} does not have the checksum that the catalog records. "
            "Something between here and huggingface.co may be changing it."
        )
    return file


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _export_path(name: str) -> Path:
    return cache_folder("models", create=False) / f"{name}.onnx"


def _is_whole(file: Path) -> bool:
    """Whether an exported file has the checksum that was recorded beside it."""
    with contextlib.suppress(OSError):
        return file.with_suffix(".sha256").read_bytes() == _sha256(file).encode()
    return False


def _exported(name: str, entry: dict[str, Any]) -> Path:
    import filelock

    if not _is_whole(file := _export_path(name)):
        with filelock.FileLock(cache_folder("models") / f"{name}.lock"):
            if not _is_whole(file):  # Another process may have built it meanwhile.
                _export(name, entry, file)
                write_text(file.with_suffix(".sha256"), _sha256(file))
    return file


def _export(name: str, entry: dict[str, Any], file: Path) -> None:
    from tqdm.auto import tqdm

    recipes = import_extra("passlab.datasets.export", "export", f"Building {name!r}")
    with tqdm(total=2, desc=f"Fetching {name}", unit="step", leave=False) as progress:
        module = recipes.pretrained(entry["repository"], entry["revision"], entry["task"])
        progress.update()
        progress.set_description(f"Exporting {name}")
        try:
            with replacing(file) as scratch:
                recipes.export(module, entry["exporter"], scratch)
        except RuntimeError as error:
            raise PasslabError(f"PyTorch cannot export {name!r}: {error}") from error
