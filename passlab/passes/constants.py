"""Computing ahead of time what does not depend on the inputs, and storing it once."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir

from passlab.graph.editor import NodeRecord, is_stored
from passlab.graph.shapes import Facts
from passlab.graph.structure import all_graphs, is_op, use_count
from passlab.ops.creation import constant_array
from passlab.ops.evaluation import evaluate, is_quick
from passlab.ops.facts import Array
from passlab.passes.cleanup import is_pure
from passlab.rewrite.comparing import same_array
from passlab.rewrite.passes import Pass, graph_pass
from passlab.rewrite.rewriter import Rewriter

# Folding may add this much to the file: about what a few nodes take.
_GROWTH_BYTES = 512
# Beyond that, it may fill the room that removed nodes have left. This is what each run has used.
_spent: weakref.WeakKeyDictionary[Rewriter, int] = weakref.WeakKeyDictionary()


def _is_subgraph_output(value: ir.Value, graph: Rewriter) -> bool:
    return value.is_graph_output() and value.graph is not graph.ir.graph


def _store(graph: Rewriter, node: ir.Node, arrays: Sequence[Array]) -> None:
    with graph.rewrite(node):
        for value, array in zip(node.outputs, arrays, strict=True):
            if use_count(value):
                graph.make_constant(value, array)
        graph.prune(node.outputs)


@graph_pass(uses_editor_only=True)
def lift_constants(graph: Rewriter) -> None:
    """Turns Constant nodes into initializers."""
    found = [
        (node, array)
        for node in graph.find("Constant")
        if not _is_subgraph_output(node.outputs[0], graph)
        and (array := constant_array(node)) is not None
        and graph.allows(node)
    ]
    if found:
        with graph.rewrite():
            for node, array in found:
                _store(graph, node, [array])


def fold_known_values(graph: Rewriter) -> None:
    """Folds what shape inference has already worked out. From the end, whole chains go at once."""
    graph.refresh_facts()
    facts = graph.facts
    for node in reversed(graph.nodes):
        if node.graph is not None and facts[node.outputs[0]].constant is not None:
            arrays = [facts[value].constant for value in node.outputs]
            if not is_op(node, "Identity", "Constant") and graph.allows(node):
                _store(graph, node, arrays)


def _reads_constants(node: ir.Node, facts: Facts) -> bool:
    for value in node.inputs:
        if value is not None and facts[value].constant is None:
            return False
    return any(node.inputs)


def _folded_bytes(node: ir.Node, graph: Rewriter) -> int | None:
    """The size of a node's results, if it could be evaluated once its inputs are known."""
    results = [graph.facts[value] for value in node.outputs]
    is_plain = all(fact.is_static and fact.dtype.kind != "O" for fact in results)
    if is_plain and is_pure(node, graph) and is_quick(node, graph.operator(node)):
        return sum(fact.nbytes for fact in results)
    return None


def fold_where(graph: Rewriter, is_worthwhile: Callable[[ir.Node, int], bool]) -> None:
    """Evaluates each node of constant inputs for which `is_worthwhile(node, result bytes)`."""
    facts = graph.facts
    for node in graph.find():
        if facts[node.outputs[0]].constant is not None or not _reads_constants(node, facts):
            continue
        facts.infer(node)
        size = _folded_bytes(node, graph)
        if size is not None and is_worthwhile(node, size) and graph.allows(node):
            values = {value: facts[value].constant for value in node.inputs if value is not None}
            try:
                arrays = evaluate(node, graph.ir.opset_imports, values)
            except Exception:  # It fails at run time too, unless its branch is never taken.
                continue
            pairs = zip(arrays, [facts[value] for value in node.outputs], strict=True)
            if all(x is None or (x.shape, x.dtype) == (f.shape, f.dtype) for x, f in pairs):
                _store(graph, node, arrays)
    fold_known_values(graph)


def _room_made(graph: Rewriter) -> int:
    """A cautious count of the bytes by which removing nodes has shrunk the file in this run."""

    def size(records: Sequence[NodeRecord]) -> int:
        return sum(
            len(each.name) + len(each.op_type) + sum(map(len, each.inputs)) for each in records
        )

    return sum(size(each.removed) - size(each.added) for each in graph.execution.rewrites) // 2


def _freed(nodes: Collection[ir.Node]) -> set[ir.Value]:
    """The stored values that only these nodes read."""
    reads = Counter(x for node in nodes for x in node.inputs if x is not None and is_stored(x))
    return {value for value, count in reads.items() if use_count(value) == count}


def _regions(graph: Rewriter, starts: Sequence[ir.Node]) -> Iterator[dict[ir.Node, int]]:
    """The connected groups of nodes that could fold if `starts` did, with their results' bytes."""
    sizes: dict[ir.Node, int] = {}
    pending = list(starts)
    while pending:
        node = pending.pop()
        read = (x for x in node.inputs if x is not None and x.producer() not in sizes)
        if node in sizes or any(graph.constant(x) is None for x in read):
            continue
        size = None if is_op(node, "DequantizeLinear") else _folded_bytes(node, graph)
        if size is not None:
            sizes[node] = size
            pending += node.successors()
    for start in starts:
        region, pending = {}, [start]
        while pending:
            if (node := pending.pop()) in sizes:
                region[node] = sizes.pop(node)
                pending += [*node.predecessors(), *node.successors()]
        if len(region) > 1:
            yield region


def _shrinks(region: Mapping[ir.Node, int], facts: Facts) -> bool:
    """Whether neither what is left of a region, nor any step to it, outgrows what it frees."""
    made = (value for node in region for value in node.outputs)
    left = (x for x in made if x.is_graph_output() or not region.keys() >= set(x.consumers()))
    needed = max(sum(facts[value].nbytes for value in left), *region.values())
    return needed <= sum(facts[value].nbytes for value in _freed(region)) + _GROWTH_BYTES


@graph_pass(uses_editor_only=True)
def fold_constants(graph: Rewriter) -> None:
    """Replaces nodes whose inputs are constant by their results.

    It leaves what would enlarge the file, untie shared weights, undo quantization or freeze
    randomness, and initializers that a caller may override.
    """
    facts, room = graph.facts, functools.cache(lambda: _room_made(graph))
    growing: list[ir.Node] = []

    def is_worthwhile(node: ir.Node, size: int) -> bool:
        if is_op(node, "DequantizeLinear"):
            return False
        freed = _freed([node])
        growth = size - sum(facts[value].nbytes for value in freed)
        if growth <= _GROWTH_BYTES:
            return True
        kept = (x for x in node.inputs if x is not None and is_stored(x) and x not in freed)
        unties = any(facts[value].nbytes > _GROWTH_BYTES for value in kept)
        if unties or _spent.get(graph, 0) + growth > room():
            growing.append(node)
            return False
        _spent[graph] = _spent.get(graph, 0) + growth
        return True

    fold_where(graph, is_worthwhile)
    # A step may grow although the whole does not, as in W + B @ A or (W - mean(W)) / std(W).
    regions = _regions(graph, [node for node in growing if node.graph is not None])
    chosen = (each for each in regions if _shrinks(each, facts) and all(map(graph.allows, each)))
    if together := {node for region in chosen for node in region}:
        fold_where(graph, lambda node, _: node in together)


def _sample(array: Array) -> Hashable:
    """A key that equal tensors share, and that reads only a few elements of a large one."""
    step = max(array.size // 61, 1)
    return array.dtype, array.shape, (array.flat[::step] if step > 1 else array).tobytes()


class DeduplicateConstants(Pass):
    """Stores constants of equal type, shape and bytes once, up to `max_bytes` each."""

    uses_editor_only = True

    def __init__(self, max_bytes: int | None = None) -> None:
        self.max_bytes = max_bytes

    def apply(self, graph: Rewriter) -> None:
        originals: dict[Hashable, list[ir.Value]] = {}
        stored = [v for each in all_graphs(graph.ir.graph) for v in each.initializers.values()]
        stored += [node.outputs[0] for node in graph.find("Constant")]
        for value in stored:
            array = graph.constant(value)
            if array is None or array.dtype.kind == "O" or value.is_graph_output():
                continue
            if not use_count(value) or array.nbytes > (self.max_bytes or array.nbytes):
                continue
            alike = originals.setdefault(_sample(array), [])
            original = next((v for v in alike if same_array(graph.constant(v), array)), None)
            if original is None:
                alike.append(value)
            elif graph.allows(value.producer() or value.consumers()[0]):
                self._merge(graph, value, alike, alike.index(original))
                graph.execution.span.bytes_saved += array.nbytes

    def _merge(self, graph: Rewriter, value: ir.Value, alike: list[ir.Value], at: int) -> None:
        with graph.rewrite(value.producer()):
            original = alike[at]
            if not (original.is_initializer() and original.graph is graph.ir.graph):
                # Only the main graph's initializers are visible everywhere.
                alike[at] = graph.add_constant(graph.constant(original), original.name or "")
                graph.replace_value(original, alike[at])
                graph.prune([original])
            if value is not alike[at]:
                graph.replace_value(value, alike[at])
                graph.prune([value])


deduplicate_constants = DeduplicateConstants()
