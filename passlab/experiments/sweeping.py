"""`sweep`: every model with every pipeline, at every shape, on every device."""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import math
import os
import pickle
import platform
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import filelock

from passlab.core.errors import PasslabError
from passlab.core.files import PathLike, cache_folder
from passlab.core.frames import DataFrame, frame
from passlab.datasets.sources import is_named, resolved
from passlab.devices.compiling import open_device
from passlab.experiments import comparison, journal
from passlab.experiments.contestants import Settings
from passlab.experiments.descriptions import describe
from passlab.experiments.fingerprints import graph_hash
from passlab.experiments.journal import Row
from passlab.experiments.results import Bars, Result, number, progress, speedup_bars, speedup_text
from passlab.experiments.subjects import named_models, named_pipelines
from passlab.graph.interface import Shapes
from passlab.graph.model import Model, ModelLike, load
from passlab.passes import catalog
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass, as_pass

_AXES = ["model", "pipeline", "shapes", "target"]
_COLUMNS = [*_AXES, "baseline_ms", *comparison.COLUMNS, "graph_hash", "failure"]


class Sweep(Result):
    """A row for each cell, which compares a pipeline's result with its source.

    `target` is the device that was asked for, and `device` the one that ran. A cell that failed
    has its error in `failure`.
    """

    @property
    def summary(self) -> DataFrame:
        rows = (
            (*row[:4], number(row.median_ms, ".3g"), speedup_text(row), row.failure or row.verdict)
            for row in self.frame.itertuples(index=False)
        )
        return frame(rows, [*_AXES, "ms", "speedup", "verdict"])

    def bars(self) -> Bars:
        varying = [axis for axis in _AXES if self.frame[axis].nunique() > 1] or _AXES[:1]
        labels = map(", ".join, self.frame[varying].itertuples(index=False))
        return speedup_bars(labels, self.frame, "speedup over the source")


@dataclass
class _Cell:
    model: ModelLike
    pipeline: Manager
    shapes: Shapes | None
    settings: Settings
    seconds: float

    def __call__(self) -> Row:
        # The lock covers the building too, which would take cores from a job that is being timed.
        with _device_lock(self.settings.device):
            source = load(resolved(self.model))
            result = self.pipeline.run(source).model
            pair = {"source": source, "result": result}
            options = {"shapes": self.shapes, "seconds": self.seconds, **vars(self.settings)}
            first, row = comparison.compare(pair, **options).frame.to_dict("records")
        return {**row, "baseline_ms": first["median_ms"], "graph_hash": graph_hash(result)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle cannot send a rule that was defined in a notebook."""
        fields = dict(vars(self))
        if isinstance(self.model, Model):
            fields["model"] = self.model.to_onnx().SerializeToString()
        packed = io.BytesIO()
        _Packer(packed).dump(fields)
        return _unpacked, (packed.getvalue(),)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        """Built-in passes go by name. A copy would drag along the state of their modules."""
        if isinstance(item, Pass) and item is catalog().get(item.name):
            return as_pass, (item.name,)
        return super().reducer_override(item)


def _unpacked(payload: bytes) -> _Cell:
    return _Cell(**pickle.loads(payload))


def _device_lock(device: str) -> filelock.BaseFileLock:
    """One lock for a machine's cores, and one for each of its GPUs, among all processes."""
    on_gpu = device != "onnxruntime" and open_device(device).kind == "cuda"
    name = f"gpu {os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}" if on_gpu else "cpu"
    return filelock.FileLock(cache_folder("locks") / _digest([platform.node(), name]))


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, default=str).encode()).hexdigest()[:24]


def _identity(source: ModelLike) -> str:
    """Changes when the model does. A file that cannot be read fails in its own cells."""
    if is_named(source):
        return source
    try:
        return graph_hash(source)
    except PasslabError:
        return "unreadable"


def _portable(source: ModelLike) -> ModelLike:
    if isinstance(source, str | os.PathLike):
        return source if is_named(source) else Path(source).expanduser().absolute()
    return load(source)


def sweep(
    models: Any,
    pipelines: Any = None,
    *,
    shapes: Sequence[Shapes | None] | Shapes | None = None,
    devices: Sequence[str] | str = "auto",
    optimize: str = "none",
    seconds: float = 1.0,
    path: PathLike | None = None,
    retry: bool = False,
    executor: Any = None,
) -> Sweep:
    """Measures each pipeline against the source, on each model, set of shapes and device.

    Rows are appended to `path` as they come, and the same call resumes from there. A cell runs
    again if its model or pipeline has changed, and a failed one if `retry`. `executor` is any
    `concurrent.futures.Executor`, or a Dask client.
    """
    comparison.check_seconds(seconds)
    sources = {name: _portable(each) for name, each in named_models(models).items()}
    managers = named_pipelines(pipelines)
    identities = {name: _identity(each) for name, each in sources.items()}
    recipes = {name: _digest(describe(each)) for name, each in managers.items()}
    sizes = [shapes] if shapes is None or isinstance(shapes, Mapping) else shapes
    names = [devices] if isinstance(devices, str) else devices
    targets = [Settings(name, optimize) for name in names]
    cells, labels = {}, {}
    for model, pipeline, size, target in itertools.product(sources, managers, sizes, targets):
        label = model, pipeline, comparison.shapes_text(size) if size else "default", target.device
        key = _digest([label, identities[model], recipes[pipeline], optimize])
        cells[key] = _Cell(sources[model], managers[pipeline], size, target, seconds)
        labels[key] = dict(zip(_AXES, label, strict=True))

    with journal.opened(path) as written:
        done = {key for key, row in written.rows.items() if not (retry and row["failure"])}
        pending = {key: cell for key, cell in cells.items() if key not in done}
        for key, row in progress(_outcomes(pending, executor), "Sweeping", len(pending)):
            written.add({"key": key, **labels[key], **row})
    table = frame((written.rows[key] for key in cells), _COLUMNS)
    return Sweep(
        table,
        f"Speedups with 95% intervals, on {comparison.devices_text(table)} at "
        f"optimize={optimize!r}. {len(cells)} cells, of which {len(cells) - len(pending)} "
        f"were resumed and {sum(table.failure != '')} failed.",
    )


def _attempt(cell: _Cell) -> Row:
    try:
        return {**cell(), "failure": ""}
    except Exception as error:  # Whatever a user's pass or a runtime raises is this cell's result.
        return _failed(error)


def _failed(error: BaseException) -> Row:
    kind = "" if isinstance(error, PasslabError) else f"{type(error).__name__}: "
    blanks = {"agrees": False, "device": "", "speedup": math.nan}
    return {**blanks, "verdict": "failed", "failure": f"{kind}{error}"}


def _outcomes(cells: dict[str, _Cell], executor: Any) -> Iterator[tuple[str, Row]]:
    if executor is None:
        yield from ((key, _attempt(cell)) for key, cell in cells.items())
        return
    pool = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    jobs = {pool.submit(_attempt, cell): key for key, cell in cells.items()}
    try:
        for job in futures.as_completed(jobs):
            error = job.exception()
            if isinstance(error, futures.BrokenExecutor):  # It says nothing about this cell.
                raise PasslabError(f"The executor broke down: {error}") from error
            yield jobs[job], _failed(error) if error else job.result()
    finally:
        for job in jobs:
            job.cancel()
