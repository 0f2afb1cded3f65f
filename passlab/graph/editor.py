"""The primitive edits. Each keeps order, names, facts and the model's interface right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passlab.graph import provenance
from passlab.graph.shapes import Facts, annotate
from passlab.graph.structure import (
    all_graphs,
    all_nodes,
    defined_values,
    is_op,
    rewire,
    sort_and_check,
    unlink,
    use_count,
    with_inner,
)
from passlab.graph.weights import tensor_of
from passlab.ops import Fact, Operator, bind
from passlab.ops.facts import SMALL, Array


class NodeRecord(NamedTuple):
    """A node as it stood at one moment. It keeps no weights alive."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, node: ir.Node) -> NodeRecord:
        inputs = tuple([value.name or "" for value in node.inputs if value is not None])
        outputs = tuple([value.name or "" for value in node.outputs])
        return cls(node.name or "", node.op_type, inputs, outputs)


class Names(set[str]):
    """The names in use, across all subgraphs."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self._next: Counter[str] = Counter()

    def claim(self, wish: str) -> str:
        name = wish
        while name in self:
            self._next[wish] += 1
            name = f"{wish}_{self._next[wish]}"
        self.add(name)
        return name


def _made_unique(items: Sequence[ir.Node] | Sequence[ir.Value]) -> Names:
    names, seen = Names(item.name for item in items if item.name), set()
    for item in items:
        if item.name and item.name in seen:
            item.name = names.claim(item.name)
        seen.add(item.name)
    return names


class Editor:
    """Edits an `onnx_ir.Model` in place, and logs the nodes that come and go."""

    def __init__(self, model: ir.Model, inputs: Mapping[str, Fact] | None = None) -> None:
        self.added: list[ir.Node] = []
        self.removed: list[tuple[ir.Node, NodeRecord]] = []
        self.rewired: list[ir.Node] = []
        self.stored_bytes = 0  # Of all initializers added so far.
        self.given_inputs: Mapping[Any, Fact] = inputs or {}
        if model.ir_version < 4:  # Initializers had to be listed as inputs, but were not.
            model.ir_version = 4
            for graph in all_graphs(model.graph):
                graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
        self._take(model)

    def _take(self, model: ir.Model) -> None:
        self.ir = model
        self._facts: Facts | None = None
        self._nodes: list[ir.Node] | None = None
        self._interned: dict[object, ir.Value] = {}
        self.node_count = len(self.nodes)
        values = [value for graph in all_graphs(model.graph) for value in defined_values(graph)]
        for value in values:  # A clone shares its types, and setting `dtype` changes them in place.
            if isinstance(kind := value.type, ir.TensorType):
                value.type = ir.TensorType(kind.dtype, denotation=kind.denotation)
        self._value_names, self._node_names = _made_unique(values), _made_unique(self.nodes)
        for node in self.nodes:
            node.name = node.name or self._node_names.claim(node.op_type)

    def resynchronize(self, model: ir.Model | None = None) -> None:
        """Catches up after the IR was changed by other means, or replaced by `model`."""
        model = self.ir if model is None else model
        sort_and_check(model.graph)
        self._take(model)

    @property
    def opset(self) -> int:
        return self.ir.opset_imports.get("", 0)

    @property
    def nodes(self) -> list[ir.Node]:
        """Every node in order of execution. The list is a snapshot, so edit as you iterate."""
        if self._nodes is None:
            self._nodes = all_nodes(self.ir.graph)
        return self._nodes

    @property
    def facts(self) -> Facts:
        if self._facts is None:
            self._facts = Facts(self.ir, self.given_inputs)
        return self._facts

    @facts.setter
    def facts(self, facts: Facts) -> None:
        self._facts = facts

    def refresh_facts(self) -> None:
        if self._facts is not None:
            self._facts.refresh(self.nodes)

    def operator(self, node: ir.Node) -> Operator | None:
        return bind(node, self.facts.version(node), self.facts.of_inputs(node))

    def constant(self, value: ir.Value | None) -> Array:
        """The contents of a value, or None if they can vary."""
        return None if value is None else self.facts[value].constant

    def add_constant(self, array: Array, name: str = "constant") -> ir.Value:
        """An initializer with these contents. Small ones are shared."""
        shared = array.size <= SMALL and array.dtype.kind != "O"
        key = (array.dtype, array.shape, array.tobytes()) if shared else None
        value = self._interned.get(key)
        if value is None or not value.is_initializer() or value.is_graph_output():
            value = self._new_initializer(array, self._value_names.claim(name))
            if shared:
                self._interned[key] = value
        return value

    def _new_initializer(self, array: Array, name: str) -> ir.Value:
        tensor = tensor_of(array)
        kind = ir.TensorType(tensor.dtype)
        value = ir.Value(name=name, type=kind, shape=tensor.shape, const_value=tensor)
        self.ir.graph.initializers.add(value)
        self.stored_bytes += array.nbytes
        return value

    def insert(self, node: ir.Node, before: ir.Node) -> None:
        """Adds a new node, in the module of the node `before`."""
        assert before.graph is not None
        module, slash, _ = (before.name or "").rpartition("/")
        node.name = self._node_names.claim(f"{module}{slash}{node.op_type}")
        for value in node.outputs:
            value.name = self._value_names.claim(f"{node.name}_out")
        if scopes := before.metadata_props.get(provenance.MODULE_KEY):
            node.metadata_props[provenance.MODULE_KEY] = scopes
        self.ir.opset_imports.setdefault(node.domain, 1)
        before.prepend(node)
        self.added.append(node)
        self.node_count += 1
        self._nodes = None
        if self._facts is not None and node.outputs and node.outputs[0] not in self._facts:
            self._facts.infer(node)

    def hoist(self, graph: ir.Graph, before: ir.Node) -> list[ir.Value]:
        """Moves a subgraph's contents in front of its owner. Returns what were its outputs."""
        outputs, nodes = list(graph.outputs), list(graph)
        graph.outputs.clear()
        for name in list(graph.initializers):
            self.ir.graph.initializers.add(graph.initializers.pop(name))
        graph.remove(nodes)
        before.prepend(nodes)
        self._nodes = None
        return outputs

    def set_input(self, node: ir.Node, position: int, value: ir.Value | None) -> None:
        old = node.inputs[position]
        node.replace_input_with(position, value)
        self.rewired.append(node)
        if old is not None:
            self.prune([old])

    def can_stand_for(self, new: ir.Value, old: ir.Value) -> bool:
        """Whether `new` can replace `old` with no Identity to carry an output's name."""
        if not old.is_graph_output():
            return True
        return new.graph is old.graph and not (new.is_graph_output() or new.is_graph_input())

    def replace_value(
        self, old: ir.Value, new: ir.Value, fresh: Collection[ir.Node] | None = None
    ) -> None:
        """Points the readers of `old` at `new`, but for the `fresh` nodes that lead to `new`.

        Those are all that were just added, unless given. A fresh value takes over the old name.
        """
        fresh = self.added if fresh is None else fresh
        if self._facts is not None:
            self._facts.note_replacement(old, new)
        unread = not use_count(new)
        for node, position in old.uses():
            if node not in fresh:
                rewire(node, position, new)
                self.rewired.append(node)
        if old.is_graph_output():
            self._replace_output(old, new)
        elif unread and (new.producer() in fresh or _is_large_constant(new)):
            self._pass_name(old, new)

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        graph = old.graph
        assert graph is not None
        if not self.can_stand_for(new, old):
            alias = ir.Node("", "Identity", [new])
            self.insert(alias, old.producer() or graph[0])
            new = alias.outputs[0]
        while old is not new and old.is_graph_output():
            graph.outputs[graph.outputs.index(old)] = new
        self._pass_name(old, new)

    def _pass_name(self, old: ir.Value, new: ir.Value) -> None:
        if old.is_graph_input() or new.is_graph_input():
            return
        name = old.name or ""
        if _stays(old):
            self.set_name(old, self._value_names.claim(f"{name}_old"))
        self.set_name(new, name)
        if new.is_graph_output():
            new.metadata_props.update(old.metadata_props)
        if new.is_graph_output() or (old.type is not None and not new.is_initializer()):
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string

    def set_name(self, item: ir.Node | ir.Value, name: str) -> None:
        if isinstance(item, ir.Value) and item.const_value is not None:
            # Renaming a value renames its tensor, which other copies of the model share.
            item.const_value = tensor_of(item.const_value.numpy())
        (self._node_names if isinstance(item, ir.Node) else self._value_names).add(name)
        item.name = name

    def make_constant(self, value: ir.Value, array: Array) -> None:
        """Replaces a node's output by an initializer."""
        if value.is_graph_output() or array.size > SMALL or array.dtype.kind == "O":
            new = self._new_initializer(array, self._value_names.claim("folded"))
        else:
            new = self.add_constant(array)
        self.replace_value(value, new)

    def set_outputs(self, values: Sequence[ir.Value]) -> None:
        old = list(self.ir.graph.outputs)
        for value in values:
            if not value.is_graph_output() and not value.is_graph_input():
                annotate(value, self.facts[value])
        self.ir.graph.outputs[:] = values
        self.prune(old)

    def prune(self, values: Iterable[ir.Value]) -> None:
        """Removes whatever exists only to compute these values, if nothing reads them."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if use_count(value):
                continue
            node = value.producer()
            if node is None:
                self._drop_initializer(value)
            elif node.graph is not None and not any(map(use_count, node.outputs)):
                pending += self._remove(node)

    def _drop_initializer(self, value: ir.Value) -> None:
        if value.is_initializer() and not value.is_graph_input():
            assert value.graph is not None
            del value.graph.initializers[value.name or ""]
            if self._facts is not None:
                self._facts.pop(value, None)

    def _remove(self, node: ir.Node) -> list[ir.Value]:
        """Removes a node and all inside it. Returns the values that lost a reader."""
        released = []
        for each in with_inner(node):
            self.node_count -= 1
            self.removed.append((each, NodeRecord.of(each)))
            released += [value for value in each.inputs if value is not None]
            unlink(each)
            if self._facts is not None:
                self._facts.forget(each)
        self._nodes = None
        return released


def _is_large_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > SMALL


def _stays(value: ir.Value) -> bool:
    """Whether a replaced value remains in the graph, and so needs another name."""
    node = value.producer()
    return node is None or any(map(use_count, node.outputs))


def is_stored(value: ir.Value) -> bool:
    """Whether the model's file holds this value's contents."""
    if value.is_initializer():
        return not value.is_graph_input()
    return is_op(value.producer(), "Constant")
