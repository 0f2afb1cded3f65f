"""The graph as a pass sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from passlab.core.errors import PasslabError
from passlab.graph.editor import Editor, NodeRecord
from passlab.graph.provenance import Origin
from passlab.graph.structure import all_graphs, defined_values, is_op, use_count
from passlab.ops import Fact
from passlab.rewrite import placement, vetting
from passlab.rewrite.drafting import Draft
from passlab.rewrite.terms import Call, Declined, Tensor

if TYPE_CHECKING:
    from passlab.rewrite.execution import Execution

Target = ir.Node | ir.Value | Tensor


class Rewriter(Editor):
    """What a whole-graph pass receives.

    Each edit is one numbered rewrite. It returns False, and does nothing, if the config vetoes it
    or the driver declines it; `declined` then says why.
    """

    def __init__(
        self,
        model: ir.Model,
        execution: Execution,
        inputs: Mapping[str, Fact] | None = None,
        any_opset: bool = False,
    ) -> None:
        super().__init__(model, inputs)
        self.execution = execution
        self.any_opset = any_opset
        self.declined = ""
        self.focus: ir.Node | None = None  # Named in the error if the pass fails.
        self.unwanted: set[str] = set()  # Decomposed operators, which no rewrite may bring back.
        self.only: Callable[[ir.Node], bool] | None = None  # In a replay: what `find` may give.
        self.positions = placement.Positions()
        self.made_from: dict[Any, Any] = {}  # For the driver: what a rule made a node of.
        self._editing = self._edit_was_declined = False

    def find(self, *op_types: str) -> Iterator[ir.Node]:
        """The nodes of these standard operators, or all nodes, skipping any removed meanwhile."""
        for node in self.nodes:
            is_wanted = (not op_types or is_op(node, *op_types)) and node.graph is not None
            if is_wanted and (self.only is None or self.only(node)):
                self.focus = node
                yield node

    def tensor(self, value: ir.Value) -> Tensor:
        """A value with its shape and type, ready for use in a term."""
        return Tensor(value, self.facts[value])

    def run(self, item: Any) -> bool:
        """Runs another pass under the same config. Returns whether it changed the graph."""
        from passlab.rewrite.passes import as_pass

        if self.only is not None:  # A replay has records of its own for the inner passes.
            return False
        for watch in self.execution.watches[-1:]:  # The other pass must see direct edits too.
            watch.catch_up()
        return self.execution.run(as_pass(item), self)

    def allows(self, node: ir.Node) -> bool:
        """Whether the config lets the running pass touch this node."""
        self.focus = node
        self.execution.span.attempts += 1
        veto = self.execution.veto
        return veto is None or not veto(node) or self._decline("the config's skip_if vetoes it")

    @contextlib.contextmanager
    def rewrite(self, node: ir.Node | None = None) -> Iterator[None]:
        """Makes all edits in the block one rewrite, rooted at `node`."""
        if self._editing:
            yield
            return
        self.added, self.removed, self.rewired = [], [], []
        name = (node and node.name) or ""
        self._editing, self._edit_was_declined = True, False
        try:
            yield
        finally:
            self._editing = False
        if self.added or self.removed or self.rewired or not self._edit_was_declined:
            self._commit(name, node)

    def origin(self, replaced: Sequence[ir.Node]) -> Origin:
        """The origin of the nodes that the rewrite in progress makes out of these."""
        return Origin(len(self.execution.rewrites) + 1, self.execution.span.name, replaced)

    def _commit(self, name: str, root: ir.Node | None) -> None:
        execution = self.execution
        self.added = [node for node in self.added if node.graph is not None]
        if self.added:
            replaced = [node for node, _ in reversed(self.removed) if node.op_type != "Constant"]
            origin = self.origin(replaced or ([root] if root else []))
            for node in self.added:
                origin.give_to(node)
        removed = tuple([record for _, record in self.removed])
        execution.record(name, removed, tuple(map(NodeRecord.of, self.added)), self)

    def replace(self, target: Target, replacement: Any) -> bool:
        """Replaces a value, or a node's outputs, by terms, values or arrays."""
        olds = list(target.outputs) if isinstance(target, ir.Node) else [_value(target)]
        return self._attempt(olds, replacement, ())

    def fuse(self, nodes: Sequence[ir.Node], replacement: Any) -> bool:
        """Replaces those results of `nodes` that are read elsewhere, in the order given."""
        inside = set(nodes)
        olds = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        return self._attempt(olds, replacement, nodes)

    def bypass(self, node: ir.Node, position: int = 0) -> bool:
        """Removes a node; its readers read one of its inputs instead."""
        if position >= len(node.inputs) or node.inputs[position] is None:
            raise PasslabError(f"Node {node.name!r} has no input {position}.")
        return self.replace(node, node.inputs[position])

    def _attempt(self, olds: list[ir.Value], replacement: Any, matched: Sequence[ir.Node]) -> bool:
        root = olds[0].producer() if olds else None
        if root is None:
            raise PasslabError("Only the outputs of nodes can be replaced.")
        if not self.allows(root):
            return False
        try:
            self.substitute(*self.prepare(olds, replacement, matched))
        except Declined as declined:
            return self._decline(str(declined))
        return True

    def _decline(self, reason: str) -> bool:
        self.declined, self._edit_was_declined = reason, True
        return False

    def prepare(
        self,
        olds: Sequence[ir.Value],
        replacement: Any,
        matched: Sequence[ir.Node] = (),
        constants: Sequence[ir.Value] = (),
    ) -> tuple[list[tuple[ir.Value, ir.Value]], Draft, ir.Node]:
        """Builds and vets a replacement without changing the graph. Raises Declined."""
        terms = _one_for_each(olds, replacement)
        roots = list(dict.fromkeys(node for value in olds if (node := value.producer())))
        draft, facts = Draft(self, self.any_opset, constants), self.facts
        try:
            pairs = [
                (old, draft.value(term, facts[old].dtype))
                for old, term in zip(olds, terms, strict=False)
                if term is not None
            ]
            self._vet_nodes(draft)
            if back := self.unwanted and self.unwanted & {node.op_type for node in draft.nodes}:
                for op_type in back - {node.op_type for node in (*roots, *matched)}:
                    raise Declined(f"{op_type} was decomposed on purpose")
            for old, new in pairs if self.execution.validate else ():
                vetting.check_same_type(old.name, facts[old], facts[new])
            pairs = [pair for pair in pairs if not vetting.changes_nothing(*pair, draft, self)]
            if not pairs:
                raise Declined("the result is what the graph already has")
            if matched:
                vetting.check_no_waste(roots, matched, constants, draft, facts)
            first, draft.late = self._place(roots, [new for _, new in pairs], draft, matched)
            if draft.late:
                placement.check_no_cycle([old for old, _ in pairs], first, draft.late)
            return pairs, draft, first
        except BaseException:
            draft.discard()
            raise

    def _vet_nodes(self, draft: Draft) -> None:
        for node in draft.nodes:
            try:
                vetting.check_node(node, self.facts)
            except vetting.Invalid:
                if self.execution.validate:
                    raise

    def _place(
        self,
        roots: Sequence[ir.Node],
        results: Sequence[ir.Value],
        draft: Draft,
        matched: Sequence[ir.Node],
    ) -> tuple[ir.Node, list[ir.Node]]:
        """The first root, and the nodes from there on that the replacement reads, in order."""
        graph = roots[0].graph
        read = {*results, *(value for node in draft.nodes for value in node.inputs if value)}
        sources = {node for value in read if (node := value.producer()) and node.graph is graph}
        if len(roots) == 1 and roots[0] not in sources:
            earlier = (value for node in (*roots, *matched) for value in node.inputs if value)
            if sources <= {value.producer() for value in earlier}:
                return roots[0], []
        order = self.positions.sorted([*roots, *sources])
        first = next(at for at, node in enumerate(order) if node in roots)
        return order[first], [node for node in order[first:] if node in sources]

    def substitute(
        self, pairs: Sequence[tuple[ir.Value, ir.Value]], draft: Draft, before: ir.Node
    ) -> None:
        """Carries out what `prepare` returned."""
        root = pairs[0][0].producer()
        with self.rewrite(root):
            for node in draft.nodes:
                self.insert(node, before)
            for old, new in pairs:
                made = new.producer()
                if made is not None and root is not None and made in draft.nodes:
                    self.facts.adopt(new, old)
                    made.metadata_props.update(root.metadata_props)
                    made.doc_string = root.doc_string
                self.replace_value(old, new, draft.nodes)
            self._restore_order(draft, before)
            unused = [value for node in draft.nodes for value in node.outputs]
            self.prune([*draft.constants, *unused, *(old for old, _ in pairs)])

    def _restore_order(self, draft: Draft, before: ir.Node) -> None:
        if draft.late:
            added = (node for node in self.added if node.graph is before.graph)
            stretch = self.positions.sorted([*added, before, draft.late[-1]])
            placement.restore_order(stretch[0], stretch[-1], self.positions)
            self._nodes = None

    def insert(self, node: ir.Node, before: ir.Node) -> None:
        super().insert(node, before)
        self.positions.note_inserted(node, before)

    def hoist(self, graph: ir.Graph, before: ir.Node) -> list[ir.Value]:
        self.positions.forget()
        return super().hoist(graph, before)

    def resynchronize(self, model: ir.Model | None = None) -> None:
        super().resynchronize(model)
        self.positions.forget()

    def insert_between(self, source: ir.Value | Tensor, reader: ir.Node, replacement: Any) -> bool:
        """Makes one node read `replacement`, usually a term over `source`, in place of `source`."""
        source = _value(source)
        if source not in reader.inputs:
            raise PasslabError(f"Node {reader.name!r} does not read {source.name!r}.")
        if not self.allows(reader):
            return False
        draft = Draft(self, self.any_opset)
        try:
            new = draft.value(replacement, self.facts[source].dtype)
            self._vet_nodes(draft)
            _, draft.late = self._place([reader], [new], draft, ())
            if reader in draft.late:
                raise Declined(f"it would make a cycle through {reader.name!r}")
            if draft.late:
                placement.check_no_cycle(reader.outputs, reader, draft.late)
        except Declined as declined:
            draft.discard()
            return self._decline(str(declined))
        with self.rewrite(reader):
            for node in draft.nodes:
                self.insert(node, reader)
            self.facts.note_replacement(source, new)
            for position in [i for i, value in enumerate(reader.inputs) if value is source]:
                self.set_input(reader, position, new)
            self._restore_order(draft, reader)
        return True

    def move(self, node: ir.Node, *, before: ir.Node) -> bool:
        """Moves a node. Forwards its readers go along, and backwards what it reads."""
        graph = node.graph
        if graph is None or before.graph is not graph:
            raise PasslabError("A node can only move within its own graph.")
        if not self.allows(node):
            return False
        if node is before:
            return self._decline("it is there already")
        first, last = self.positions.sorted([node, before])
        try:
            if last is node:
                placement.check_no_cycle(before.outputs, before, [node])
        except Declined:
            return self._decline(f"it needs the result of {before.name!r}")
        with self.rewrite(node):
            placement.move(node, before, first)
            self.positions.forget()
            self._nodes = None
        return True

    def rename(self, target: Target, name: str) -> bool:
        """Renames a node or a value. Only this edit can change the name of an input or output."""
        item = target if isinstance(target, ir.Node) else _value(target)
        node = item if isinstance(item, ir.Node) else item.producer()
        if node is not None and not self.allows(node):
            return False
        if name == item.name:
            return self._decline("it has that name already")
        if name in (self._node_names if item is node else self._value_names):  # Now, or earlier.
            values = (v for each in all_graphs(self.ir.graph) for v in defined_values(each))
            if any(other.name == name for other in (self.nodes if item is node else values)):
                raise PasslabError(f"The name {name!r} is taken.")
        with self.rewrite(node):
            if node is not None and item is node:
                self.origin([node]).give_to(node)
            self.set_name(item, name)
        return True

    def remove(self, node: ir.Node) -> bool:
        """Removes a node that nothing reads, with all that only it needed."""
        if any(map(use_count, node.outputs)):
            raise PasslabError(f"Node {node.name!r} is still read. Replace or bypass it instead.")
        if not self.allows(node):
            return False
        with self.rewrite(node):
            self.prune(node.outputs)
        return True


def _value(target: ir.Value | Tensor) -> ir.Value:
    return target.ir if isinstance(target, Tensor) else target


def _one_for_each(olds: Sequence[ir.Value], replacement: Any) -> Sequence[Any]:
    several = isinstance(replacement, tuple | list) and not all(
        isinstance(item, int | float) for item in replacement
    )
    terms = replacement if several else [replacement]
    if len(terms) > len(olds):
        raise PasslabError(f"Got {len(terms)} results for {len(olds)} outputs.")
    if isinstance(replacement, Call) and len(olds) > 1:
        node = olds[0].producer()
        if node is not None and node.op_type == replacement.op_type:
            return replacement.outputs(len(olds))
    for value in olds[len(terms) :]:
        if use_count(value):
            raise Declined(f"the output {value.name!r} is needed too")
    return terms
