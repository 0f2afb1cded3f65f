"""The built-in pipelines. Each call returns a new manager, which is yours to change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from passlab.graph import interface
from passlab.graph.model import ModelLike
from passlab.graph.shapes import annotate
from passlab.passes.opsets import ConvertOpset
from passlab.passes.siblings import MergeSiblingMatmuls
from passlab.passes.transposes import transposes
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
    "unflatten_batch",
]
# These are exact, and leave the patterns of the fusions whole.
_SIMPLIFICATIONS = [
    "remove_identity",
    "remove_dropout",
    "remove_single_operand",
    "remove_neutral_operand",
    "remove_unit_pool",
    "remove_zero_bias",
    "remove_cast",
    "resolve_cast_like",
    "merge_casts",
    "remove_pad",
    "merge_pads",
    *_RESHAPES,
    "fold_reduction_reshape",
    "remove_slice",
    "merge_slices",
    "gather_single_slice",
    "simplify_concat",
    "cancel_concat_slice",
    "cancel_concat_split",
    "remove_gather",
    "remove_flat_gather",
    "remove_grid_gather",
    "resolve_position_sign",
    "remove_broadcast",
    "delay_expand",
    "freeze_expand_target",
    "merge_expands",
    "cancel_negations",
    "remove_repetition",
    "swap_where",
    "resolve_where",
    "remove_requantization",
    "move_quantized",
]
_OPERATORS = [
    "fuse_mean",
    "fuse_l2_norm",
    "fuse_l2_normalization",
    "fuse_group_norm",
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


# These come after the operators, whose arithmetic they would otherwise rearrange.
_ARITHMETIC = [
    "fold_batchnorm",
    "fold_output_scale",
    "fold_output_shift",
    "fold_input_scale",
    "fold_input_shift",
    "fold_pad_into_conv",
    "fold_pad_into_pool",
    "fuse_gemm",
    "merge_shifts",
    "merge_scales",
    "merge_affine_chain",
    "merge_clips",
    "absorb_negation",
    "divide_directly",
    "approximate_gelu",
    "absorb_attention_transposes",
    "narrow_shape",
]


def _tidying() -> list[Pass | str]:
    return [
        "fold_constants",
        "share_shape_values",
        RuleSet("simplify", _SIMPLIFICATIONS),
        "unpack_sequences",
        "inline_branches",
        "remove_dead_outputs",
        "merge_duplicate_nodes",
    ]


def cleanup() -> Manager:
    """Removes what is needless or can be computed ahead of time."""
    until_stable = Manager("until_stable", [*_tidying(), "deduplicate_constants"], repeat=True)
    return Manager("cleanup", [preparation(), until_stable])


def fusion() -> Manager:
    """Replaces several nodes by one operator, where the opset has it, and folds into weights."""
    blocks = ["fuse_depth_to_space", "fuse_space_to_depth", "fold_crop_into_conv"]
    return Manager(
        "fusion",
        [
            "fuse_dilated_conv",
            RuleSet("fuse_operators", ["unflatten_product", *_OPERATORS, *blocks, *_RESHAPES]),
            RuleSet("fuse_arithmetic", [*_ARITHMETIC, "remove_reshape", "merge_reshapes"]),
            "fold_distant_scale",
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
    operators += " depth_to_space space_to_depth bidirectional pad einsum matmul"
    return RuleSet("decompose", [f"decompose_{name}" for name in operators.split()])


def default() -> Manager:
    """What `optimize` runs."""
    # Moving Transposes comes after the fusions, whose patterns it would break up.
    rounds = [fusion(), transposes(), decomposition(), *_tidying(), "deduplicate_constants"]
    refine = Manager("refine", rounds, repeat=True)
    layouts = ["to_channels_last", "to_channels_first"]
    precisions = ["to_int32", "to_float16", "to_bfloat16"]
    return Manager("default", [*layouts, cleanup(), refine, "correct_annotations", *precisions])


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
                for value in graph.ir.graph.outputs:
                    if graph.facts[value].is_static:
                        annotate(value, graph.facts[value])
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
