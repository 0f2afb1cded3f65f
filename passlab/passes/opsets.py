"""Moving a model to another opset, in place and without touching its weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.core.errors import InputError
from passlab.graph.model import Model
from passlab.graph.structure import describe, use_count
from passlab.ops import dtypes
from passlab.ops.base import signature
from passlab.ops.schema import LATEST_OPSET, Signature
from passlab.passes import decompositions
from passlab.passes.batching import Batch, batch
from passlab.passes.opset_changes import LOWERING, NEW_VALUES, RAISING
from passlab.passes.settings import EditableSite, attributes
from passlab.rewrite import vetting
from passlab.rewrite.matching import Matcher
from passlab.rewrite.passes import UNOBSERVED, Pass
from passlab.rewrite.rewriter import Rewriter
from passlab.rewrite.terms import Declined, require

OLDEST_SOURCE, OLDEST_TARGET = 6, 9

# These give fewer nodes than ONNX's own definitions, or have none there.
_DECOMPOSITIONS = {
    "Gelu": decompositions.decompose_gelu,
    "LayerNormalization": decompositions.decompose_layer_norm,
    "RMSNormalization": decompositions.decompose_rms_norm,
    "Trilu": decompositions.decompose_trilu,
    "DepthToSpace": decompositions.decompose_depth_to_space,
    "SpaceToDepth": decompositions.decompose_space_to_depth,
}


class ConvertOpset(Pass):
    """Raises the model's opset, or lowers it by spelling out the operators that it would lack."""

    uses_editor_only = True

    def __init__(self, opset: int) -> None:
        is_integer = isinstance(opset, int | np.integer) and not isinstance(opset, bool)
        if not is_integer or not OLDEST_TARGET <= opset <= LATEST_OPSET:
            raise InputError(
                f"`opset` must be an integer from {OLDEST_TARGET} to {LATEST_OPSET}, not {opset!r}."
            )
        self.opset = int(opset)

    def apply(self, graph: Rewriter) -> None:
        if graph.opset != self.opset and graph.ir.functions:
            graph.run("inline_functions")
        source, model = graph.opset, graph.ir
        if source == self.opset:
            return
        if 0 < source < OLDEST_SOURCE:
            raise InputError(
                f"The model has opset {source}. "
                f"Only opsets {OLDEST_SOURCE} to {LATEST_OPSET} can be converted."
            )
        if any("" in function.opset_imports for function in model.functions.values()):
            raise InputError("The opset cannot change unless the model's functions are inlined.")
        graph.refresh_facts()
        # Halfway there is no valid model, so all of it is one rewrite.
        with batch(graph) as edits:
            _Conversion(edits).convert_all(self.opset)
            needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
            model.ir_version = max(needed, model.ir_version if self.opset > source else 4)


def runnable(model: Model) -> Model:
    """Opset 6 lines operands up in ways that no runtime knows any more, so it is raised."""
    if model.opset != OLDEST_SOURCE:
        return model
    return ConvertOpset(OLDEST_TARGET).run(model, **UNOBSERVED).model


@functools.cache
def _is_unchanged(op_type: str, source: int, target: int) -> bool:
    old, new = signature("", op_type, source), signature("", op_type, target)
    if old is None or old.schema is None:  # Runtimes take some operators before their opset.
        return new is None or source < target
    return bool(new and new.schema and new.schema.since_version == old.schema.since_version)


class _Conversion:
    """Until a node is converted, its `version` says in which opset it is to be read."""

    def __init__(self, edits: Batch) -> None:
        self._graph, self._facts, self._settle = edits.graph, edits.graph.facts, edits.settle

    def convert_all(self, target: int) -> None:
        graph = self._graph
        nodes = [node for node in graph.nodes if not node.domain]
        for node in nodes:
            node.version = self._facts.version(node)
        graph.ir.opset_imports[""] = target
        for node in nodes:
            try:
                self._convert(node)
            except Declined as declined:
                raise InputError(
                    f"Opset {target} cannot express {describe(node)}: {declined}."
                ) from None

    def _convert(self, node: ir.Node) -> None:
        graph, source = self._graph, self._facts.version(node)
        if node.graph is not None and not _is_unchanged(node.op_type, source, graph.opset):
            graph.focus, old = node, EditableSite(node, graph)
            try:
                self._adapt(old, source, graph.opset)
            except Declined:
                old.restore()
                node.version = source
                if not self._decompose(node, source):
                    raise
            old.release()
            self._settle()
        node.version = None

    def _adapt(self, old: EditableSite, source: int, target: int) -> None:
        graph, node = self._graph, old.node
        for version, change in (RAISING if source < target else LOWERING).get(node.op_type, ()):
            crossed = min(source, target) < version <= max(source, target)
            if crossed and (replacement := change(old)) is not None:
                graph.substitute(*graph.prepare(node.outputs, replacement))
                return
        before, after = signature("", node.op_type, source), signature("", node.op_type, target)
        if before is None or after is None or after.deprecated:
            raise Declined("it has no such operator")
        _move_settings(old, before, after)
        node.version, was_malformed = None, node in self._facts.errors
        try:
            vetting.check_node(node, self._facts)
        except vetting.Invalid as invalid:
            require(was_malformed, str(invalid))
        _check_outputs(node, after, graph)

    def _decompose(self, node: ir.Node, source: int) -> bool:
        graph, rule = self._graph, _DECOMPOSITIONS.get(node.op_type)
        if rule is not None and (proposal := rule.propose(node, graph, Matcher(self._facts))):
            graph.substitute(*proposal)
            return True
        definition = _definition(node, source, graph)
        if definition is None:
            return False
        made = self._inline(definition, node)
        self._settle()
        for each in made:
            try:
                self._convert(each)
            except Declined as declined:
                raise Declined(f"its definition uses {each.op_type}, and {declined}") from None
        return True

    def _inline(self, definition: onnx.FunctionProto, node: ir.Node) -> list[ir.Node]:
        graph = self._graph
        version = next(each.version for each in definition.opset_import if not each.domain)
        values = dict(zip(definition.input, node.inputs, strict=False))
        made, constants = [], []
        for proto in definition.node:
            inputs = [values.get(name) for name in proto.input]
            settings = _bound_attributes(proto.attribute, node, graph)
            new = ir.Node("", proto.op_type, inputs, settings, num_outputs=len(proto.output))
            new.version = version
            graph.insert(new, node)
            made.append(new)
            for name, value in zip(proto.output, new.outputs, strict=True):
                array = graph.constant(value)
                values[name] = value if array is None else graph.add_constant(array)
                constants.append(values[name])
        for value, name in zip(node.outputs, definition.output, strict=False):
            if use_count(value):
                result = values[name]
                assert result is not None
                graph.replace_value(value, result)
        results = [value for each in (*made, node) for value in each.outputs]
        graph.prune([*filter(None, constants), *results])
        return made


def _move_settings(old: EditableSite, before: Signature, after: Signature) -> None:
    """Turns attributes into the inputs of the same name, or the other way round."""
    node = old.node
    for position in reversed(range(len(after.inputs), 0 if after.variadic else len(node.inputs))):
        name = before.inputs[position]
        if old.input(position) is not None:
            require(name in after.attributes, f"it has no input {name!r}")
            if (value := old[name]) != []:
                kind = after.attributes[name]
                value = value if kind == ir.AttributeType.INTS else np.ravel(value).tolist()[0]
                node.attributes[name] = ir.Attr(name, kind, value)
        old.set_input(position, None)
    for name, value in attributes(node).items():
        if name in after.attributes:
            since = NEW_VALUES.get((node.op_type, name))
            needed = since.get(value, 0) if since else 0
            require(needed <= old.graph.opset, f"{name}={value!r} needs opset {needed}")
            continue
        if name in after.inputs:
            position = after.inputs.index(name)
            shares_type = after.type_variable(position) == after.type_variable(0)
            is_float = np.asarray(value).dtype.kind == "f"
            dtype = old.input().dtype if shares_type else np.float32 if is_float else np.int64
            with np.errstate(over="ignore"):
                old.set_input(position, np.asarray(value, dtype) if np.size(value) else None)
        else:
            is_default = value == before.defaults.get(name)
            is_default |= name == "dilations" and set(value) == {1}
            require(is_default, f"it has no attribute {name!r}")
        old.drop(name)


def _check_outputs(node: ir.Node, found: Signature, graph: Rewriter) -> None:
    schema = found.schema
    assert schema is not None
    if len(node.outputs) > schema.max_output:
        extra = node.outputs[schema.max_output :]
        require(not any(map(use_count, extra)), f"it has at most {schema.max_output} outputs")
        node.resize_outputs(schema.max_output)
    for position, value in enumerate(node.outputs):
        dtype = graph.facts[value].dtype
        require(dtype is None or dtype in found.result(position)[1], f"it cannot give {dtype}")


def _definition(node: ir.Node, version: int, graph: Rewriter) -> onnx.FunctionProto | None:
    """ONNX's definition of a node in simpler operators, unless it has none or needs subgraphs."""
    found = signature("", node.op_type, version)
    schema: Any = found and found.schema
    if schema is None:
        return None
    if schema.has_function:
        serialized = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        types = [_type_proto(value, graph).SerializeToString() for value in node.inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            ir.serde.serialize_node(node).SerializeToString(),
            types,
        )
    else:
        return None
    definition = onnx.FunctionProto.FromString(serialized)
    nested = any(each.HasField("g") for proto in definition.node for each in proto.attribute)
    return definition if definition.node and not nested else None


def _type_proto(value: ir.Value | None, graph: Rewriter) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    x = graph.tensor(value)
    shape = x.fact.shape and [size if isinstance(size, int) else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(dtypes.to_onnx(x.dtype), shape)


def _bound_attributes(
    protos: Sequence[onnx.AttributeProto], caller: ir.Node, graph: Rewriter
) -> list[ir.Attr]:
    """The attributes of a node in a definition, some of which refer to those of the caller."""
    found = signature("", caller.op_type, graph.facts.version(caller))
    given = {**(found.defaults if found else {}), **attributes(caller)}
    return [
        ir.Attr(proto.name, ir.AttributeType(proto.type), given[proto.ref_attr_name])
        if proto.ref_attr_name
        else ir.serde.deserialize_attribute(proto)
        for proto in protos
        if not proto.ref_attr_name or proto.ref_attr_name in given
    ]
