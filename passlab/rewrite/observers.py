"""Observers watch a run without being part of it. Profiles and dumps are observers."""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from passlab.core import hooks
from passlab.core.errors import OutputError
from passlab.core.files import write_text
from passlab.graph.model import Model
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.records import Rewrite, Span
from passlab.rewrite.rewriter import Rewriter

# True, False, or the text that the environment variable would hold. None reads that variable.
Switch = bool | str | os.PathLike[str] | Sequence[str] | None

PROFILE_VERSION = 1
_PATIENCE_SECONDS = 2.0
_ON, _OFF = ("1", "true", "on"), ("", "0", "false", "off")


class Observer:
    """Subclass this, and pass an instance to `run(observers=[...])`. It must not edit the graph."""

    def before_pass(self, span: Span, graph: Rewriter) -> None:
        """Called for managers too. `span.path` shows the nesting."""

    def after_pass(self, span: Span, graph: Rewriter) -> None:
        """`span` now has the time, attempts, rewrites and node counts."""

    def after_rewrite(self, rewrite: Rewrite, graph: Rewriter) -> None:
        """Called as soon as the graph has changed."""


def span_row(span: Span) -> dict[str, Any]:
    names = "seconds changed attempts rewrites nodes_before nodes_after bytes_saved status"
    fields = {name: getattr(span, name) for name in names.split()}
    return {"pass_name": span.name, "manager": span.manager, **fields}


def profile_tree(spans: Sequence[Span]) -> str:
    labels = ["  " * (len(span.path) - 1) + span.name for span in spans]
    width = max(map(len, labels))
    return "\n".join(
        f"{label:<{width}} {span.seconds * 1e3:9.2f} ms {span.rewrites:6} rewrites "
        f"{span.nodes_before:7} -> {span.nodes_after} nodes"
        + ("" if span.status == "ran" else f"  ({span.status})")
        for label, span in zip(labels, spans, strict=True)
    )


class Profiler(Observer):
    """At the end of a run, prints a tree or appends a line of JSON for each pass to a file."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    def after_pass(self, span: Span, graph: Rewriter) -> None:
        if len(span.path) > 1:
            return
        spans = graph.execution.spans
        if self.path is None:
            print(profile_tree(spans), file=sys.stdout)
            return
        lines = (json.dumps({"version": PROFILE_VERSION, **span_row(each)}) for each in spans)
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("".join(f"{line}\n" for line in lines))
        except OSError as error:
            raise OutputError(f"Cannot write the profile {self.path}: {error.strerror}.") from error


class Progress(Observer):
    """Once a run has taken a while, shows the running pass and the nodes left."""

    def __init__(self) -> None:
        self._bar: Any = None

    def before_pass(self, span: Span, graph: Rewriter) -> None:
        if self._bar is None and graph.execution.now() > _PATIENCE_SECONDS:
            from tqdm import tqdm

            self._bar = tqdm(leave=False, bar_format="{desc} [{elapsed}]")
        if self._bar is not None:
            self._bar.set_description_str(f"{span.name}: {graph.node_count:,} nodes", refresh=False)
            self._bar.update()

    def after_pass(self, span: Span, graph: Rewriter) -> None:
        if self._bar is not None and len(span.path) == 1:
            self._bar.close()


class Dumper(Observer):
    """Writes a numbered file after each pass whose name contains one of `filters`.

    Each run gets a folder of its own under PASSLAB_DUMP_DIR, or else under `passlab-dumps`.
    """

    def __init__(self, writers: dict[str, tuple[Callable[[Model, Path], None], Sequence[str]]]):
        self._writers = writers
        self._folder: Path | None = None
        self._numbers = itertools.count(1)

    def after_pass(self, span: Span, graph: Rewriter) -> None:
        spans = graph.execution.spans
        if span.is_group and len(span.path) == 1:
            return
        # The rules of a set take turns, so a filter that names one dumps after the whole set.
        inside = itertools.takewhile(lambda each: each is not span, reversed(spans))
        rules = [each.name for each in inside] if isinstance(span.item, RuleSet) else []
        number = next(self._numbers)
        for suffix, (write, filters) in self._writers.items():
            if any(part in name for part in filters for name in (span.name, *rules)):
                name = f"{number:03}-{_file_name(span.name)}{suffix}"
                write(Model(graph.ir, span.name), self._run_folder(span.path[0]) / name)

    def _run_folder(self, manager: str) -> Path:
        root = Path(os.environ.get("PASSLAB_DUMP_DIR") or "passlab-dumps")
        numbers = itertools.count(1)
        while self._folder is None:
            folder = root / f"{next(numbers):03}-{_file_name(manager)}"
            try:
                folder.mkdir(parents=True)
                self._folder = folder
            except OSError as error:
                if not folder.exists():
                    raise OutputError(f"Cannot create {folder}: {error.strerror}.") from error
        return self._folder


def _file_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)[:80]


def _write_svg(model: Model, path: Path) -> None:
    write_text(path, hooks.call("svg", model))


def _setting(given: Switch, variable: str) -> bool | str:
    value = os.environ.get(variable, "") if given is None else given
    if isinstance(value, bool | int):
        return bool(value)
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ",".join(value)
    word = text.strip().lower()
    return True if word in _ON else False if word in _OFF else text


def standard_observers(
    profile: Switch = None, dump_svg: Switch = None, dump_onnx: Switch = None
) -> list[Observer]:
    """The observers that the keywords, or else the environment, switch on."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    observers: list[Observer] = [Progress()] if is_watched else []
    if target := _setting(profile, "PASSLAB_PROFILE"):
        observers.append(Profiler(Path(target).expanduser() if isinstance(target, str) else None))
    writers: dict[str, Any] = {}
    for suffix, write, given in ((".svg", _write_svg, dump_svg), (".onnx", Model.save, dump_onnx)):
        if chosen := _setting(given, f"PASSLAB_DUMP_{suffix[1:].upper()}"):
            filters = [""] if chosen is True else re.findall(r"[^,\s]+", str(chosen))
            writers[suffix] = write, filters
    return [*observers, Dumper(writers)] if writers else observers
