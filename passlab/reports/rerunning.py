"""`rerun`: repeats a report from its manifest, and says what came out the same."""

from __future__ import annotations

import math
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from passlab.core.errors import PasslabError
from passlab.core.files import PathLike
from passlab.core.frames import DataFrame, frame
from passlab.datasets.sources import is_named
from passlab.devices.compiling import check_choice
from passlab.devices.device import Arrays
from passlab.experiments import comparison
from passlab.experiments.contestants import Settings
from passlab.experiments.descriptions import rebuild
from passlab.experiments.results import Bars, Result, number, progress, speedup_bars, speedup_text
from passlab.experiments.subjects import as_manager, named_models
from passlab.reports import manifests
from passlab.reports.environment import anonymous, environment
from passlab.reports.reporting import Study, checked_folder

_NOW = ["speedup", "speedup_low", "speedup_high", "verdict", "median_ms", "graph_hash", "device"]
_THEN = ["speedup", "speedup_low", "speedup_high", "median_ms", "graph_hash"]
_COLUMNS = ["model", "variant", "graph", "speed", *_NOW, *(f"reported_{c}" for c in _THEN)]


class Rerun(Result):
    """`graph` is "identical" or "differs", by hash. `speed` is "within noise" where the two
    intervals of the speedup overlap, and else "differs". `changes` is about the machine."""

    def __init__(self, table: DataFrame, changes: dict[str, tuple[Any, Any]]) -> None:
        self.changes = changes
        graphs, speeds = Counter(table.graph), Counter(table.speed)
        changed = "; ".join(f"{name} {old} -> {new}" for name, (old, new) in changes.items())
        super().__init__(
            table,
            f"Rerun on {comparison.devices_text(table)}. Graphs: {graphs['identical']} identical, "
            f"{graphs['differs']} different. Speedups: {speeds['within noise']} within noise, "
            f"{speeds['differs']} different. Changes in the environment: {changed or 'none'}.",
        )

    def __bool__(self) -> bool:
        """Whether all graphs are identical. Speedups may well differ on another machine."""
        return bool((self.frame.graph == "identical").all())

    @property
    def summary(self) -> DataFrame:
        rows = (
            (*row[:3], number(row.reported_speedup, ".2f"), speedup_text(row), row.speed)
            for row in self.frame.itertuples(index=False)
        )
        return frame(rows, ["model", "variant", "graph", "reported speedup", "now", "speed"])

    def bars(self) -> Bars:
        table = self.frame[self.frame.verdict != "baseline"]
        return speedup_bars(table.model + ", " + table.variant, table, "speedup in the rerun")


def rerun(
    manifest: PathLike,
    output: PathLike | None = None,
    *,
    allow_code: bool = False,
    models: Any = None,
    pipelines: Mapping[str, Any] | None = None,
    device: str | None = None,
) -> Rerun:
    """Repeats a report, given its manifest or its folder. With `output`, it writes a new one.

    The author's own passes run only with `allow_code`. `models` and `pipelines` take the place of
    those of the same names, and `device` that of the recorded one.
    """
    path = Path(manifest).expanduser()
    path = path / manifests.FILE if path.is_dir() else path
    recorded, folder = (
        manifests.read(path),
        path.parent if output is None else checked_folder(output),
    )
    given = {} if models is None else named_models(models)
    for kind, names in (("model", given), ("pipeline", pipelines or {})):
        for name in names:
            check_choice(kind, name, list(recorded[f"{kind}s"]))
    try:
        study = _study(recorded, path.parent, allow_code, pipelines or {}, device)
        subjects = {
            name: (given.get(name) or _located(name, entry, path.parent), entry["shapes"])
            for name, entry in recorded["models"].items()
        }
        reported = {(r["model"], r["variant"]): _reported(r) for r in recorded["results"]}
    except (KeyError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        raise PasslabError(f"{path} is damaged: {error!r}.") from error
    for name, (source, shapes) in progress(subjects.items(), "Rerunning"):
        study.measure(name, source, None if study.inputs else shapes, folder)
    if output is not None:
        study.write(folder)
    pairs = ((row, reported.get((row["model"], row["variant"]))) for row in study.rows)
    table = frame((_judged(*pair) for pair in pairs if pair[1]), _COLUMNS)
    if table.empty:
        raise PasslabError(f"{path} is damaged: it has no results for its models.")
    then, now = recorded["environment"], anonymous(environment())
    versions = {name: (then.get(name), now.get(name)) for name in then | now}
    return Rerun(table, {name: pair for name, pair in versions.items() if pair[0] != pair[1]})


def _study(
    recorded: manifests.Manifest,
    folder: Path,
    allow_code: bool,
    pipelines: Mapping[str, Any],
    device: str | None,
) -> Study:
    options = recorded["settings"]
    managers = {
        name: as_manager(pipelines[name] if name in pipelines else rebuild(each, allow_code))
        for name, each in recorded["pipelines"].items()
    }
    settings = Settings(device or options["device"], options["optimize"], options["precision"])
    inputs = _inputs(folder / Path(options["inputs"]).name) if options["inputs"] else None
    return Study(managers, settings, options["seconds"], int(options["seed"]), inputs)


def _inputs(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {str(name): arrays[f"arr_{i}"] for i, name in enumerate(arrays["names"])}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise PasslabError(f"Cannot read the report's inputs from {path}: {error}") from error


def _located(name: str, entry: dict[str, Any], folder: Path) -> Path | str:
    source = entry["source"]
    if is_named(source):
        return source
    for place in (folder / source, folder / Path(source).name, Path(Path(source).name)):
        if place.is_file():
            return place
    raise PasslabError(
        f"Cannot find {source!r}, the file of model {name!r}. Put it beside the manifest, or "
        "name it: passlab report MODEL --rerun MANIFEST (`models` in Python)."
    )


def _reported(row: dict[str, Any]) -> dict[str, Any]:
    numbers = {name: math.nan if row[name] is None else float(row[name]) for name in _THEN[:-1]}
    return {**numbers, "graph_hash": str(row["graph_hash"])}


def _judged(now: dict[str, Any], then: Any) -> dict[str, Any]:
    lows, highs = ([now[end], then[end]] for end in ("speedup_low", "speedup_high"))
    is_alike = np.max(lows) <= np.min(highs) or np.isnan(lows).all()
    return {
        **now,
        **{f"reported_{name}": value for name, value in then.items()},
        "graph": "identical" if now["graph_hash"] == then["graph_hash"] else "differs",
        "speed": "" if now["verdict"] == "baseline" else "within noise" if is_alike else "differs",
    }
