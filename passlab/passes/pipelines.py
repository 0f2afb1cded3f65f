"""The built-in pipelines. Each call returns a new manager, which is yours to change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from passlab.graph import interface
from passlab.graph.model import ModelLike
from passlab.passes.opsets import ConvertOpset
from passlab.passes.siblings import MergeSiblingMatmuls
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.run import Run


def preparation() -> Manager:
    """Brings a model into the form that the other passes expect."""
    return Manager("prepare", ["inline_functions", "lift_constants", "remove_dead_code"])


_RESHAPES = [
    "remove_reshape",
    "remove_transpose",
    "merge_transposes",
    "merge_reshapes",
    "freeze_reshape_target",
    "unflatten_transpose",
]
_SIMPLIFICATIONS = [
    "remove_identity",
    "remove_dropout",
    "remove_cast",
    "resolve_cast_like",
    "remove_slice",
    "remove_pad",
    "merge_pads",
    "remove_neutral_operand",
    *_RESHAPES,
]
_OPERATORS = [
    "fuse_layer_norm",
    "fuse_rms_norm",
    "fold_norm_scale",
    "fold_norm_shift",
    "fuse_gelu",
    "fuse_gelu_tanh",
    "fuse_swish",
    "fuse_hard_sigmoid",
    "fuse_hard_gate",
    "fuse_hard_swish",
    "fuse_softplus",
    "fuse_mish",
    "fuse_sigmoid",
    "fuse_leaky_relu",
    "fuse_softmax",
    "fuse_rotary_embedding",
    "fuse_rotary_halves",
    "fuse_attention",
    "fold_attention_scale",
    "share_attention_heads",
    "mark_causal_attention",
]


def _tidying() -> list[Pass | str]:
    return [
        RuleSet("simplify", _SIMPLIFICATIONS),
        "unpack_sequences",
        "fold_constants",
        "share_shape_values",
        "deduplicate_constants",
        "merge_duplicate_nodes",
    ]


def cleanup() -> Manager:
    """Removes what is needless or can be computed ahead of time."""
    return Manager("cleanup", [preparation(), Manager("until_stable", _tidying(), repeat=True)])


def fusion() -> Manager:
    """Replaces several nodes by one operator, where the opset has it."""
    rules = [
        "fold_batchnorm",
        "fold_pad_into_conv",
        "fold_pad_into_pool",
        "unflatten_product",
        *_OPERATORS,
        "absorb_attention_transposes",
    ]
    return Manager(
        "fusion",
        [
            RuleSet("fuse_operators", [*rules, *_RESHAPES]),
            "merge_sibling_matmuls",
            "hoist_above_split",
            "merge_sibling_slices",
        ],
    )


def compiler_fusion() -> Manager:
    """The fusions for `compile`, where any operator may be used and a Split costs nothing."""
    rules = ["unflatten_product", *_OPERATORS, *_RESHAPES]
    return Manager(
        "compiler_fusion",
        [
            "unpack_sequences",
            RuleSet("fuse_operators", rules),
            MergeSiblingMatmuls(pairs=True),
            "hoist_above_split",
            "merge_duplicate_nodes",
        ],
    )


def decomposition() -> RuleSet:
    """Spells out operators that a back end lacks. Each rule is off until a config enables it."""
    operators = "gelu hard_swish softplus reduce_l1 reduce_l2 layer_norm rms_norm trilu"
    operators += " depth_to_space space_to_depth bidirectional pad matmul"
    return RuleSet("decompose", [f"decompose_{name}" for name in operators.split()])


def default() -> Manager:
    """What `optimize` runs."""
    return Manager(
        "default",
        [cleanup(), Manager("refine", [fusion(), decomposition(), *_tidying()], repeat=True)],
    )


class SetInterface(Pass):
    """Pins the shapes of inputs, and trims the model to the named outputs."""

    uses_editor_only = True
    changes_interface = True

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
    inputs: Any = None,
) -> Run:
    """Runs the default pipeline. The opset, the interface and dynamic dimensions stay, unless
    `opset`, `outputs` or `shapes` say otherwise."""
    first: list[Pass] = [SetInterface(shapes, outputs)] if shapes or outputs is not None else []
    if opset is not None:
        first += [preparation(), ConvertOpset(opset)]
    manager = Manager("default", [*first, *default().passes])
    return manager.run(model, verify=verify, inputs=inputs)
