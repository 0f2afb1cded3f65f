"""The file of a run's rewrites. It is JSON, and names passes and nodes: it holds no code."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab import passes as library
from passlab.core.collector import collector_paused
from passlab.core.errors import PasslabError
from passlab.core.files import PathLike, write_text
from passlab.passes.saved_facts import describe_facts
from passlab.rewrite.execution import Execution
from passlab.rewrite.manager import Manager
from passlab.rewrite.observers import Observer
from passlab.rewrite.passes import Pass
from passlab.rewrite.records import Rewrite, Span
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.run import Run

FORMAT, VERSION = "passlab rewrites", 1


class Record(NamedTuple):
    """One rewrite. Nodes are named as they were in the saved run."""

    item: int  # The pass, as an index.
    turn: int  # Rewrites with one number were made in one go, with no fresh look at the shapes.
    node: str  # Where it took place. Empty for a change to the model as a whole.
    nearby: list[str]  # What a pass that is no rule has to see to make it again.
    added: list[str]


def anchor(rewrite: Rewrite, graph: Rewriter) -> str:
    """The node by which the latest rewrite is known."""
    others = [*(node.name for node in rewrite.removed[:1]), *(n.name for n in graph.rewired[:1])]
    return rewrite.node or next(filter(None, others), "")


class _Recorder(Observer):
    def __init__(self) -> None:
        self.items: dict[Any, int] = {}
        self.records: list[Record] = []
        self._turn = 0

    def before_pass(self, span: Span, graph: Rewriter) -> None:
        self._turn += 1

    after_pass = before_pass

    def after_rewrite(self, rewrite: Rewrite, graph: Rewriter) -> None:
        item = graph.execution.span.item
        nearby = [] if hasattr(item, "propose") else _nearby(rewrite, graph)
        index = self.items.setdefault(item, len(self.items))
        added = [node.name for node in rewrite.added]
        self.records.append(Record(index, self._turn, anchor(rewrite, graph), nearby, added))


def _nearby(rewrite: Rewrite, graph: Rewriter) -> list[str]:
    touched = [*graph.added, *graph.rewired]
    read = {value: None for node in touched for value in node.inputs if value is not None}
    results = [value for value in graph.ir.graph.outputs if value.name in _outputs(rewrite)]
    nodes: list[ir.Node | None] = [*graph.rewired, *(v.producer() for v in (*read, *results))]
    for value in dict.fromkeys(value for node in graph.added for value in node.inputs):
        if value is not None and value.const_value is None:
            nodes += value.consumers()
    names = [*(node.name for node in rewrite.removed), *(str(n.name) for n in nodes if n)]
    return list(dict.fromkeys(names))


def _outputs(rewrite: Rewrite) -> tuple[str, ...]:
    return rewrite.removed[0].outputs if rewrite.removed else ()


def _described(item: Pass) -> dict[str, Any]:
    """A built-in pass is known by its module, and by its class and options if it has any."""
    prefix = f"{library.__name__}."
    home = getattr(item, "function", type(item)).__module__
    if not home.startswith(prefix):
        return {"name": item.name}
    entry: dict[str, Any] = {"name": item.name, "module": home.removeprefix(prefix)}
    if not any(each is item for each in vars(sys.modules[home]).values()):
        options = inspect.signature(type(item)).parameters
        if hasattr(item, "function") or not all(hasattr(item, name) for name in options):
            return {"name": item.name}
        entry |= {"class": type(item).__name__, "options": {n: getattr(item, n) for n in options}}
    return entry


def _plain(item: Any) -> Any:
    if isinstance(item, np.generic | np.ndarray):
        return item.tolist()
    if isinstance(item, Mapping):
        return dict(item)
    return sorted(item) if isinstance(item, set | frozenset) else list(item)


def write(run: Run, path: PathLike) -> None:
    recorder = _Recorder()
    execution = Execution([recorder], validate=False)
    assert isinstance(run.manager, Manager)
    with collector_paused():
        run.manager.execute(run.source.ir.clone(), run.source.name, execution)
        facts = describe_facts(Rewriter(run.source.ir.clone(), Execution()).ir)
    if execution.rewrites != run.log:
        raise PasslabError("The passes did something else when they ran again to be recorded.")
    passes = list(map(_described, recorder.items))
    contents = {"passes": passes, "rewrites": recorder.records, "facts": facts}
    text = json.dumps(
        {"format": FORMAT, "version": VERSION, **contents}, separators=(",", ":"), default=_plain
    )
    write_text(path, text)


def _found(entry: dict[str, Any], given: Mapping[str, Pass]) -> Pass:
    name = entry["name"]
    if name in given:
        return given[name]
    if "module" in entry and (found := library.find(entry.get("class", name), entry["module"])):
        return found if isinstance(found, Pass) else found(**entry["options"])
    raise PasslabError(f"The rewrites need the pass {name!r}. Give it in `passes=[...]`.")


def _checked(row: list[Any], pass_count: int) -> Record:
    record = Record(*row)
    names = (record.node, *record.nearby, *record.added)
    if record.item not in range(pass_count) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{row} is no rewrite")
    return record


DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


def damaged(path: PathLike, error: Exception) -> PasslabError:
    return PasslabError(f"{path} is not a sound file of rewrites: {type(error).__name__}: {error}")


def read(path: PathLike, given: Iterable[Pass]) -> tuple[list[Pass], list[Record], dict[str, Any]]:
    """The passes, the records and the facts."""
    try:
        contents = json.loads(Path(path).expanduser().read_bytes())
        if contents["format"] != FORMAT:
            raise ValueError("it has another format")
        if contents["version"] != VERSION:
            raise PasslabError(
                f"{path} has version {contents['version']!r} of the format, "
                f"and this passlab reads version {VERSION}. Save the rewrites again."
            )
        by_name = {item.name: item for item in given}
        passes = [_found(entry, by_name) for entry in contents["passes"]]
        return (
            passes,
            [_checked(row, len(passes)) for row in contents["rewrites"]],
            contents["facts"],
        )
    except OSError as error:
        raise PasslabError(f"Cannot read {path}: {error.strerror or error}.") from error
    except DAMAGE as error:
        raise damaged(path, error) from None
