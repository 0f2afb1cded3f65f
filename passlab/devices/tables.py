"""A program's plans as tables and files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from passlab.core.files import make_folder, write_text
from passlab.core.frames import DataFrame, frame
from passlab.devices.control_flow import eager_implementation
from passlab.graph.model import Model
from passlab.graph.provenance import history
from passlab.graph.structure import all_nodes
from passlab.kernels.memory import View, channels_last
from passlab.kernels.steps import Step
from passlab.ops import Fact, dtypes
from passlab.planner.plan import Plan

DUMP_VERSION = 1
_COLUMNS = "implementation operators kernel output precision layout stream nodes bytes flops note"
_PRECISIONS = {dtypes.FLOAT32: "fp32", dtypes.FLOAT16: "fp16", dtypes.BFLOAT16: "bf16"}


def _layout(view: View) -> str:
    if view.is_dense():
        return "plain"
    if len(view.shape) > 2 and view.is_dense(channels_last(len(view.shape))):
        return "channels-last"
    return f"axes {list(view.order)}" + ("" if view.is_dense(view.order) else ", in a Concat")


def _precision(step: Step, plan: Plan) -> str:
    floats = (view.dtype for view in step.views if view.dtype in dtypes.FLOATS)
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=next(iter(step.views)).dtype)
    is_library = step.implementation.startswith(("cublaslt", "cudnn"))
    if dtype == dtypes.FLOAT32 and plan.target.precision == "tf32" and is_library:
        return "tf32"
    return _PRECISIONS.get(dtype, dtype.name)


def _rows(plan: Plan) -> Iterator[tuple[Any, ...]]:
    for step in plan.steps:
        out = next(iter(step.outputs.values()))
        sources = (name for each in step.operations for name in history(each.node)[0])
        about = repr(Fact(out.dtype, out.shape)), _precision(step, plan), _layout(out), step.stream
        about += (tuple(dict.fromkeys(sources)),)  # type: ignore[assignment]
        note = "; ".join(f"not {name}: {reason}" for name, reason in step.passed_over.items())
        for number, launch in enumerate(step.launches):
            work = (0, 0) if number else (step.nbytes, step.flops)
            what = step.implementation, " + ".join(step.op_types), getattr(launch, "name", "")
            yield *what, *about, *work, note
    for node in plan.eager:
        note = "its shapes depend on the data"
        how = eager_implementation(node, plan.target.device)
        yield how, node.op_type, "", "", "", "", 0, history(node)[0], 0, 0, note


def steps_table(plans: Sequence[Plan]) -> DataFrame:
    """A step with several launches has its bytes and FLOPs in the row of the first."""
    return frame((row for plan in plans for row in _rows(plan)), _COLUMNS.split())


def for_each_launch(plans: Sequence[Plan], numbers: Sequence[Sequence[float]]) -> list[float]:
    """A column for `steps_table`, given a number for each step of each plan."""
    column: list[float] = []
    for plan, given in zip(plans, numbers, strict=True):
        for step, number in zip(plan.steps, given, strict=True):
            column += [number, *[0.0] * (len(step.launches) - 1)]
        column += [float("nan")] * len(plan.eager)
    return column


def dump(folder: Path, source: Model, plans: Sequence[Plan], graph: ir.Model) -> None:
    """Writes the graph, its nodes, the steps in order, and the source's nodes that are gone."""
    nodes = Model(graph).nodes
    left = {name for sources in nodes.sources for name in sources}
    contents = {
        "nodes": nodes.to_dict("records"),
        "steps": steps_table(plans).to_dict("records"),
        "optimized_out": [n.name for n in all_nodes(source.ir.graph) if n.name not in left],
    }
    write_text(make_folder(folder) / "graph.txt", str(graph.graph))
    for name, items in contents.items():
        text = json.dumps({"version": DUMP_VERSION, name: items}, indent=1)
        write_text(folder / f"{name}.json", text)
