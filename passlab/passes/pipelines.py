"""The built-in pipelines. Each call returns a new manager, which is yours to change."""

from __future__ import annotations

from collections.abc import Sequence

from passlab.core.errors import PasslabError
from passlab.graph import interface
from passlab.graph.model import ModelLike
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.run import Run


def preparation() -> Manager:
    """Brings a model into the form that the other passes expect."""
    return Manager("prepare", ["inline_functions", "lift_constants", "remove_dead_code"])


def cleanup() -> Manager:
    """Removes nodes, and adds no operator that the model did not use."""
    simplifications = [
        "remove_identity",
        "remove_dropout",
        "remove_cast",
        "resolve_cast_like",
        "remove_reshape",
        "remove_slice",
        "remove_neutral_operand",
        "remove_transpose",
        "merge_transposes",
        "merge_reshapes",
        "freeze_reshape_target",
    ]
    until_stable = [
        RuleSet("simplify", simplifications),
        "fold_constants",
        "share_shape_values",
        "deduplicate_constants",
        "merge_duplicate_nodes",
    ]
    return Manager("cleanup", [preparation(), Manager("until_stable", until_stable, repeat=True)])


def fusion() -> RuleSet:
    """Replaces several nodes by one operator, where the opset has it."""
    return RuleSet(
        "fusion",
        [
            "fold_batchnorm",
            "fuse_layer_norm",
            "fuse_rms_norm",
            "fold_norm_scale",
            "fold_norm_shift",
            "fuse_gelu",
            "fuse_gelu_tanh",
        ],
    )


def default() -> Manager:
    """What `optimize` runs."""
    return Manager("default", [cleanup(), fusion()])


class SetInterface(Pass):
    """Pins the shapes of inputs, and trims the model to the named outputs."""

    uses_editor_only = True

    def __init__(self, shapes: interface.Shapes | None, outputs: Sequence[str] | None) -> None:
        self.shapes, self.outputs = shapes, outputs

    def apply(self, graph: Rewriter) -> None:
        with graph.rewrite():
            if self.shapes:
                interface.pin_shapes(graph.ir, self.shapes)
                graph.resynchronize()
            if self.outputs is not None:
                interface.keep_outputs(graph, self.outputs)


def optimize(
    model: ModelLike,
    *,
    opset: int | None = None,
    shapes: interface.Shapes | None = None,
    outputs: Sequence[str] | None = None,
    verify: bool = False,
) -> Run:
    """Runs the default pipeline. The opset, the interface and dynamic dimensions stay, unless
    `opset`, `outputs` or `shapes` say otherwise."""
    if opset is not None:
        raise PasslabError("Changing the opset is not supported yet.")
    first = [SetInterface(shapes, outputs)] if shapes or outputs is not None else []
    return Manager("default", [*first, *default().passes]).run(model, verify=verify)
