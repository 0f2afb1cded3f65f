"""The Model, and `load`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir

from passlab.core import hooks
from passlab.core.collector import collector_paused, holds
from passlab.core.errors import PasslabError
from passlab.core.files import PathLike
from passlab.core.frames import DataFrame, frame
from passlab.graph import loading, provenance, saving
from passlab.graph.shapes import Facts, declared
from passlab.graph.structure import all_graphs, all_nodes, is_op
from passlab.ops import Fact

ModelLike = Any  # Whatever `load` takes.


class Model(hooks.Displayable):
    """An ONNX model. passlab never changes one: every pass works on a copy that shares weights."""

    def __init__(self, ir: onnx_ir.Model, name: str | None = None) -> None:
        self.ir = ir
        self.name = name or ir.graph.name or "model"

    @property
    def opset(self) -> int:
        return self.ir.opset_imports.get("", 0)

    @property
    def inputs(self) -> dict[str, Fact]:
        """The type and shape of each input that a caller must give."""
        required = (value for value in self.ir.graph.inputs if value.const_value is None)
        return {str(value.name): declared(value) for value in required}

    @property
    def outputs(self) -> dict[str, Fact]:
        return {str(value.name): declared(value) for value in self.ir.graph.outputs}

    @property
    def node_count(self) -> int:
        return len(all_nodes(self.ir.graph))

    @property
    def weight_bytes(self) -> int:
        """Those of initializers, and of the Constant nodes in which some exporters keep weights."""
        values = (v for graph in all_graphs(self.ir.graph) for v in graph.initializers.values())
        constants = (node for node in all_nodes(self.ir.graph) if is_op(node, "Constant"))
        tensors = [value.const_value for value in values]
        tensors += [a.value for node in constants if (a := node.attributes.get("value"))]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    @collector_paused()
    def nodes(self) -> DataFrame:
        """A row for each node, those of subgraphs included."""
        facts = Facts(self.ir)
        rows = (
            (
                node.name,
                node.op_type,
                node.domain,
                tuple(value.name if value else "" for value in node.inputs),
                tuple(value.name for value in node.outputs),
                ", ".join(repr(facts[value]) for value in node.outputs),
                "/".join(provenance.module_path(node)),
                *provenance.history(node),
            )
            for node in all_nodes(self.ir.graph)
        )
        columns = "name op_type domain inputs outputs type module sources passes"
        return frame(rows, columns.split())

    def plot(self) -> Any:
        """A matplotlib figure of how often each operator occurs."""
        return hooks.call("plot", self)

    def to_onnx(self) -> onnx.ModelProto:
        if self.weight_bytes > saving.MAX_FILE_BYTES:
            raise PasslabError(f"{self.name!r} is over 2 GB, too much for a ModelProto. Save it.")
        return saving.to_proto(self.ir)

    @collector_paused()
    def save(self, path: PathLike, *, external_data: bool | None = None) -> None:
        """Writes `.onnx` or `.onnxtxt`. Weights go to a second file if they exceed 2 GB."""
        saving.save(self.ir, Path(path).expanduser(), external_data)

    def __repr__(self) -> str:
        def listed(facts: dict[str, Fact]) -> str:
            return ", ".join(f"{name}: {fact}" for name, fact in facts.items())

        return (
            f"Model {self.name!r}: {self.node_count:,} nodes, opset {self.opset}, "
            f"{self.weight_bytes / 1e6:,.1f} MB of weights\n"
            f"  ({listed(self.inputs)}) -> ({listed(self.outputs)})"
        )


@collector_paused()
def load(source: ModelLike) -> Model:
    """Loads a model from a path, bytes, `onnx.ModelProto`, `onnx_ir.Model` or `Run`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return _owning(loading.read_file(path)[0], path.stem)
    if isinstance(source, bytes | bytearray | memoryview):
        return _owning(loading.read_bytes(bytes(source)))
    if isinstance(source, onnx.ModelProto):
        return _owning(loading.read_proto(source))
    if isinstance(source, onnx_ir.Model):
        return _owning(loading.read_ir(source))
    if isinstance(inner := getattr(source, "model", None), Model | onnx_ir.Model):
        return load(inner)
    raise PasslabError(
        f"Cannot load a {type(source).__name__}. "
        "Give a path, bytes, an onnx.ModelProto, an onnx_ir.Model or a Run."
    )


def _owning(ir: onnx_ir.Model, name: str | None = None) -> Model:
    model = Model(ir, name)
    holds(model, lambda: Model(ir).weight_bytes)
    return model


class _Deferred(Model):
    """A model whose graph is built when it is first asked for."""

    def __init__(self, build: Callable[[], onnx_ir.Model], name: str) -> None:
        self._build, self.name = build, name

    @functools.cached_property
    def ir(self) -> onnx_ir.Model:  # type: ignore[override]
        return self._build()


def load_for_editing(source: ModelLike) -> tuple[Model, onnx_ir.Model]:
    """A model, and a copy of its graph. The graph just read from a file can be that copy."""
    if not isinstance(source, str | os.PathLike):
        return (model := load(source)), model.ir.clone()
    path = Path(source).expanduser()
    copy, rebuild = loading.read_file(path)
    holds(model := _Deferred(rebuild, path.stem), lambda: Model(copy).weight_bytes)
    return model, copy


def save(model: ModelLike, path: PathLike, *, external_data: bool | None = None) -> None:
    """Saves anything that `load` takes."""
    load(model).save(path, external_data=external_data)
