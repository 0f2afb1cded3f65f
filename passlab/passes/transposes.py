"""The transpose optimizer as a whole, and the change of layout that leads into it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from passlab.core.errors import InputError, unknown_name
from passlab.graph.shapes import declared
from passlab.passes.batching import Batch, batch
from passlab.passes.identities import merge_transposes, remove_transpose
from passlab.passes.transpose_folding import (
    fold_transpose,
    fold_transpose_after_gemm,
    fold_transpose_into_gemm,
    merge_reshape_into_transpose,
    transpose_to_reshape,
)
from passlab.passes.transpose_handlers import Perm, inverse
from passlab.passes.transpose_pushing import push_transposes
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import op


def transposes() -> Manager:
    """The transpose optimizer: joins, pushes and absorbs Transposes until nothing changes."""
    local = [remove_transpose, merge_transposes, fold_transpose, merge_reshape_into_transpose]
    # Last, since a Transpose that has become something else can no longer cancel.
    final = [fold_transpose_into_gemm, fold_transpose_after_gemm, transpose_to_reshape]
    moving = Manager(
        "move_transposes", [RuleSet("join_transposes", local), push_transposes], repeat=True
    )
    manager = Manager(
        "optimize_transposes", [moving, RuleSet("absorb_transposes", final)], repeat=True
    )
    manager.__doc__ = transposes.__doc__
    return manager


optimize_transposes = transposes()


class ConvertLayout(Pass):
    """Moves the channel axis of a model's inputs and outputs, then optimizes the Transposes.

    `to` is "channels_last" or "channels_first". Without `names`, it converts those of rank 4 and 5.
    """

    enabled_by_default = False
    changes_interface = True
    uses_editor_only = True

    def __init__(self, to: str, names: Sequence[str] | None = None) -> None:
        if to not in ("channels_last", "channels_first"):
            raise InputError(unknown_name("layout", to, ["channels_last", "channels_first"]))
        self._take_name(f"to_{to}")
        self.__doc__ = f"Makes a model take and give its images {to.replace('_', '-')}."
        self.to, self.names = to, [names] if isinstance(names, str) else names

    def apply(self, graph: Rewriter) -> None:
        main = graph.ir.graph
        required = [value for value in main.inputs if value.const_value is None]
        ranks = {
            value: len(graph.facts[value].shape or declared(value).shape or ())
            for value in (*required, *main.outputs)
        }
        chosen = self._chosen(ranks)
        if not chosen:
            return
        with batch(graph) as edits:
            for value in chosen:
                last = (0, *range(2, ranks[value]), 1)
                perm = last if self.to == "channels_last" else inverse(last)
                _convert_interface(edits, value, perm)
            graph.resynchronize()
        graph.run(optimize_transposes)

    def _chosen(self, ranks: dict[ir.Value, int]) -> list[ir.Value]:
        if self.names is None:
            return [value for value, rank in ranks.items() if rank in (4, 5)]
        by_name = {str(value.name): value for value in ranks}
        for name in self.names:
            if name not in by_name:
                raise InputError(unknown_name("input or output", name, by_name))
            if ranks[by_name[name]] < 3:
                raise InputError(f"{name!r} needs a known rank of 3 or more to have a layout.")
        return [by_name[name] for name in dict.fromkeys(self.names)]


def _convert_interface(edits: Batch, value: ir.Value, perm: Perm) -> None:
    graph, shape, main = edits.graph, value.shape, edits.graph.ir.graph
    if not value.is_graph_input():
        outer = edits.derive(op.Transpose(value, perm=perm), value, main)
        main.outputs[:] = [outer if each is value else each for each in main.outputs]
        name, inner_name = str(value.name), str(outer.name)
        graph.set_name(value, inner_name)
        graph.set_name(outer, name)
        outer.type, outer.doc_string = value.type, value.doc_string
        outer.metadata_props.update(value.metadata_props)
    else:
        outer = value
        if uses := value.uses():
            inner = edits.derive(op.Transpose(value, perm=inverse(perm)), value, main)
            for reader, position in uses:
                graph.set_input(reader, position, inner)
    if shape is not None:
        outer.shape = ir.Shape([shape[axis] for axis in perm])


to_channels_last = ConvertLayout("channels_last")
to_channels_first = ConvertLayout("channels_first")
