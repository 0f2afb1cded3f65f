"""`report`: measures pipelines on models, and writes down all that it takes to do so again."""

from __future__ import annotations

import csv
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from passlab.core.errors import PasslabError
from passlab.core.files import PathLike, make_folder, replacing, write_text
from passlab.core.frames import DataFrame, frame
from passlab.datasets.sources import resolved
from passlab.devices.compiling import compile
from passlab.devices.device import Arrays
from passlab.experiments import comparison
from passlab.experiments.contestants import Settings
from passlab.experiments.descriptions import describe
from passlab.experiments.fingerprints import graph_hash
from passlab.experiments.results import Bars, Result, number, progress, speedup_bars, speedup_text
from passlab.experiments.subjects import named_models, named_pipelines
from passlab.graph.interface import Shapes
from passlab.graph.model import Model, load
from passlab.reports import manifests
from passlab.reports.environment import anonymous, environment
from passlab.reports.page import Section, page, section
from passlab.rewrite.manager import Manager
from passlab.rewrite.run import Run

COLUMNS = ["model", "variant", *comparison.COLUMNS, "graph_hash"]
_SOURCE, _INPUTS = "exported", "inputs.npz"


class Report(Result):
    """`frame` is what results.csv holds. `path` is report.html, and `manifest` is beside it."""

    def __init__(self, table: DataFrame, folder: Path) -> None:
        self.path, self.manifest = folder / "report.html", folder / manifests.FILE
        devices = comparison.devices_text(table)
        super().__init__(table, f"Speedups with 95% intervals, on {devices}. See {self.path}.")

    @property
    def summary(self) -> DataFrame:
        rows = (
            (*r[:2], number(r.median_ms, ".4g"), speedup_text(r), r.verdict, number(r.nodes))
            for r in self.frame.itertuples(index=False)
        )
        return frame(rows, ["model", "variant", "ms", "speedup", "verdict", "nodes"])

    def bars(self) -> Bars:
        table = self.frame[self.frame.variant != _SOURCE]
        return speedup_bars(table.model + ", " + table.variant, table, "speedup over the export")


@dataclass
class Study:
    """An experiment, and once it has run, its findings."""

    pipelines: dict[str, Manager]
    settings: Settings
    seconds: float
    seed: int
    inputs: Arrays | None

    def __post_init__(self) -> None:
        comparison.check_seconds(self.seconds)
        if _SOURCE in self.pipelines:
            raise PasslabError(f"{_SOURCE!r} names the baseline. Give the pipeline another name.")
        self.rows: list[dict[str, Any]] = []
        self._sections: list[Section] = []
        self._models: dict[str, dict[str, Any]] = {}
        self._copies: dict[str, Model] = {}

    def measure(self, name: str, given: Any, shapes: Shapes | None, folder: Path) -> None:
        source = load(resolved(given))
        runs = {label: manager.run(source) for label, manager in self.pipelines.items()}
        variants: dict[str, Any] = {_SOURCE: source, **{k: run.model for k, run in runs.items()}}
        hashes = {label: graph_hash(model) for label, model in variants.items()}
        device, precision = self.settings.device, self.settings.precision
        for label, run in runs.items() if device != "onnxruntime" else ():
            variants[f"{label}, compiled"] = compile(run, device=device, precision=precision)
            hashes[f"{label}, compiled"] = hashes[label]
        found = comparison.compare(
            variants,
            inputs=self.inputs,
            shapes=shapes,
            seconds=self.seconds,
            seed=self.seed,
            **vars(self.settings),
        )
        for row in found.frame.to_dict("records"):
            self.rows.append({"model": name, **row, "graph_hash": hashes[row["variant"]]})
        self._sections.append(section(name, source, found, runs))
        digest = hashes[_SOURCE]
        where = manifests.source_of(given, source.name, digest, folder)
        if where is None:
            self._copies[where := f"model-{digest[:12]}.onnx"] = source
        self._models[name] = {"source": where, "graph_hash": digest, "shapes": found.shapes}

    def write(self, folder: Path) -> Report:
        options = {"seconds": self.seconds, "seed": self.seed, "inputs": self.inputs and _INPUTS}
        manifest = anonymous(
            {
                "format": manifests.FORMAT,
                "version": manifests.VERSION,
                "settings": vars(self.settings) | options,
                "environment": environment(),
                "models": self._models,
                "pipelines": {name: describe(each) for name, each in self.pipelines.items()},
                "results": self.rows,
            }
        )
        texts = {
            "results.csv": _csv(manifest["results"]),
            "report.html": anonymous(page(manifest, self._sections)),
            manifests.FILE: manifests.to_text(manifest),
        }
        make_folder(folder)
        for name, model in self._copies.items():
            model.save(folder / name)
        if self.inputs:
            with replacing(folder / _INPUTS) as scratch, scratch.open("wb") as file:
                np.savez(file, *self.inputs.values(), names=list(self.inputs))
        for name, text in texts.items():
            write_text(folder / name, text)
        return Report(frame(self.rows, COLUMNS), folder)


def _csv(rows: list[dict[str, Any]]) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would take such text for a formula."""
        if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
            return f"'{cell}"
        return "" if cell != cell else cell

    text = io.StringIO()
    csv.writer(text).writerows([COLUMNS, *([inert(row[c]) for c in COLUMNS] for row in rows)])
    return text.getvalue()


def checked_folder(output: PathLike) -> Path:
    folder = Path(output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise PasslabError(f"A report goes into a folder, and {folder} is a file.")
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    if not os.access(nearest, os.W_OK | os.X_OK):  # Better to learn that before measuring.
        raise PasslabError(f"Cannot write the report: {nearest} is not a writable folder.")
    return folder


def report(
    models: Any,
    output: PathLike = "report",
    *,
    pipelines: Any = None,
    device: str = "auto",
    optimize: str = "none",
    precision: str = "fp32",
    shapes: Shapes | None = None,
    inputs: Arrays | None = None,
    seconds: float = 2.0,
    seed: int = 0,
) -> Report:
    """Writes report.html, results.csv and manifest.json into the folder `output`.

    Each model is compared with the result of each pipeline, and with that result compiled. Both
    may be one, a list or a dict. A Run stands for its source and its pipeline. A model that has
    no file and is not in the catalog is saved into the folder, and so are `inputs`.
    """
    folder = checked_folder(output)
    if isinstance(models, Run) and pipelines is None:
        models, pipelines = models.source, models.manager
    settings = Settings(device, optimize, precision)
    study = Study(named_pipelines(pipelines), settings, seconds, seed, inputs)
    for name, given in progress(named_models(models).items(), "Measuring"):
        study.measure(name, given, shapes, folder)
    return study.write(folder)
