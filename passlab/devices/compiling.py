"""`compile`, and the choice of a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from passlab.core.errors import DeviceError, PasslabError, unknown_name
from passlab.devices.cpu.device import CpuDevice
from passlab.devices.device import Device
from passlab.devices.program import Program
from passlab.devices.specializing import Specializer
from passlab.graph.interface import Shapes
from passlab.graph.model import Model, ModelLike, load
from passlab.graph.structure import all_nodes, describe
from passlab.kernels.registry import IMPLEMENTATIONS
from passlab.ops.base import signature
from passlab.ops.schema import standard_names
from passlab.passes import pipelines
from passlab.passes.opsets import runnable
from passlab.planner import stages as planner
from passlab.planner.plan import PRECISIONS, Target
from passlab.rewrite.passes import Pass, as_pass
from passlab.rewrite.run import Run

LEVELS = ("none", "kernels", "full")


def check_choice(kind: str, given: object, choices: Sequence[str]) -> None:
    if given not in choices:
        raise PasslabError(unknown_name(kind, given, choices))


def open_device(name: str) -> Device:
    """The device "cpu" or "cuda". "auto" is the GPU if there is one."""
    if name == "cpu":
        return CpuDevice()
    from passlab.devices.cuda import driver
    from passlab.devices.cuda.device import CudaDevice

    try:
        return CudaDevice(driver.open_driver())
    except DeviceError:
        if name != "auto":
            raise
        return CpuDevice()


def compile(
    model: ModelLike,
    *,
    device: str = "auto",
    precision: str = "fp32",
    optimize: str | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    force: Mapping[str, str] | None = None,
    stages: Pass | None = None,
    dry_run: bool = False,
    stop_after: str | None = None,
    autotune: bool = True,
) -> Program:
    """Builds a program for a model.

    `optimize` is "none" for a kernel per node as written, "kernels" to add the planner's stages,
    or "full" to run the default pipeline first. It is "full" by default, but "kernels" for a Run.
    `force` maps node names or operators to implementations. `stages` takes the place of
    `passlab.stages()`. `stop_after` leaves out the stages after one. `dry_run` makes the CUDA
    plan without a GPU. Without `autotune`, each library's first choice is checked but not timed.
    """
    level = optimize or ("kernels" if isinstance(model, Run) else "full")
    check_choice("device", device, ("auto", *IMPLEMENTATIONS))
    check_choice("precision", precision, list(PRECISIONS))
    check_choice("optimize level", level, LEVELS)
    planned_only = dry_run and device != "cpu"
    runner = None if planned_only else open_device(device)
    target = Target(runner.kind if runner else "cuda", precision, dict(force or {}), autotune)
    source = load(model)
    if shapes or outputs is not None:
        source = pipelines.SetInterface(shapes, outputs).run(source).model
    _check_forced(target, source)
    default = planner.plain_stages if level == "none" else planner.stages
    chosen = as_pass(stages).snapshot() if stages else default()
    chosen = planner.up_to(chosen, stop_after) if stop_after else chosen

    def build(overridden: frozenset[str], last: str | None) -> Specializer:
        graph = runnable(_with_defaults_frozen(source, overridden))
        if level == "full":
            graph = pipelines.default().run(graph).model
        used = planner.up_to(chosen, last) if last else chosen
        segment = planner.prepare(graph.ir, used, target)
        _check_operators(segment.model)
        return Specializer(segment, used, target)

    program = Program(source, build, target, runner, level, planner.stage_names(chosen))
    if all(fact.is_static for fact in source.inputs.values()):
        program.plans  # noqa: B018  Planning now reports a model that cannot run now.
    return program


def _with_defaults_frozen(model: Model, overridden: frozenset[str]) -> Model:
    def stays(value: ir.Value) -> bool:
        return value.const_value is None or value.name in overridden

    if all(value.const_value is None for value in model.ir.graph.inputs):
        return model
    copy = model.ir.clone()
    copy.graph.inputs[:] = list(filter(stays, copy.graph.inputs))
    for name in overridden:
        copy.graph.initializers.pop(name).const_value = None
    return Model(copy, model.name)


def _check_forced(target: Target, model: Model) -> None:
    if target.force:
        nodes = all_nodes(model.ir.graph)
        known = {*standard_names(), *(str(name) for n in nodes for name in (n.name, n.op_type))}
        choices = [implementation.name for implementation in IMPLEMENTATIONS[target.device]]
        for name, implementation in target.force.items():
            check_choice("node or operator", name, list(known))
            check_choice(f"{target.device} implementation", implementation, choices)


def _check_operators(model: ir.Model) -> None:
    for node in all_nodes(model.graph):
        version = node.version or model.opset_imports.get(node.domain, 1)
        if signature(node.domain, node.op_type, version) is None:
            raise DeviceError(
                f"Cannot run {describe(node)}: passlab knows no such operator in version "
                f"{version} of the domain {node.domain or 'ai.onnx'!r}."
            )
