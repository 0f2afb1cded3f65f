"""Cuts out of a model the few nodes on which a pass goes wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.checks.inputs import Inputs
from passlab.checks.oracle import Oracle
from passlab.checks.verification import Baseline, Verdict
from passlab.core.errors import PasslabError, VerificationError
from passlab.graph.editor import Editor
from passlab.graph.model import Model
from passlab.graph.shapes import Facts, annotate
from passlab.graph.structure import read_values, with_inner
from passlab.graph.weights import tensor_of
from passlab.ops import Fact
from passlab.rewrite.passes import UNOBSERVED, Pass

# Nodes are taken out one by one only from a region of at most this many.
_SMALL_REGION = 40
_GROWTH = (1, 1, 1, 2, 4, 8, 16, 64)


class Example(NamedTuple):
    model: Model
    inputs: Inputs


class _Reducer:
    def __init__(self, model: Model, culprit: Pass, verdict: Verdict, is_invalid: bool) -> None:
        self._is_invalid = is_invalid
        self._model, self._culprit, self._tolerance = model, culprit, verdict.tolerance
        self._facts = Facts(model.ir)
        self._order = {node: position for position, node in enumerate(model.ir.graph)}
        names = [value.name for node in self._order for value in node.outputs if value.name]
        inputs = verdict.inputs or {}
        self._arrays = {**inputs, **Oracle(model, verdict.oracle, exposed=names)(inputs)}

    def cut(self, region: Collection[ir.Node], dynamic: bool) -> Example | None:
        """The region as a model that takes what flowed into it. None if that is not all tensors."""
        nodes = sorted(region, key=self._order.__getitem__)
        made = [value for node in nodes for value in node.outputs if value.name]
        read = dict.fromkeys(v for node in nodes for v in read_values(node) if v not in set(made))
        inside = {each for node in nodes for each in with_inner(node)}
        results = [v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]
        view = ir.GraphView(list(read), results, nodes=nodes, name="minimal")
        graph, inputs = view.clone(), {}
        graph.opset_imports.update(self._model.ir.opset_imports)
        for old, new in zip([*read, *results], [*graph.inputs, *graph.outputs], strict=True):
            fact, array = self._facts[old], self._arrays.get(str(old.name))
            if old in read and (fact.constant is not None or old.const_value is not None):
                new.const_value = old.const_value or tensor_of(fact.constant)
                graph.initializers.add(new)
                if not old.is_graph_input():
                    graph.inputs.remove(new)
                if array is None or not old.is_graph_input():
                    continue
            if not isinstance(array, np.ndarray):
                return None
            annotate(new, Fact(array.dtype, fact.shape if dynamic and fact.shape else array.shape))
            if old in read:
                inputs[str(old.name)] = array
        whole = self._model.ir
        functions = [function.clone() for function in whole.functions.values()]
        small = ir.Model(graph, ir_version=max(whole.ir_version, 4), functions=functions)
        return Example(Model(small, "minimal"), inputs)

    def showing_fault(self, region: Collection[ir.Node]) -> Example | None:
        """The region as a model, if the pass goes wrong on it. Some faults need dynamic shapes."""
        for dynamic in (False, True):
            if region and (example := self.cut(region, dynamic)):
                with contextlib.suppress(PasslabError):
                    if self._goes_wrong(example):
                        return example
        return None

    def _goes_wrong(self, example: Example) -> bool:
        try:
            run = self._culprit.run(example.model, **UNOBSERVED)
        except VerificationError:
            return self._is_invalid
        if self._is_invalid or not run.log:
            return False
        return not Baseline(example.model, [example.inputs], self._tolerance).judge(run.model)

    def regions(self, suspects: set[ir.Node], diverging: set[ir.Node]) -> Iterator[set[ir.Node]]:
        """Ever larger regions, each of which reaches further towards the inputs."""
        if suspects and len(suspects) <= _SMALL_REGION:
            yield suspects
            region = suspects | diverging
        else:
            region = diverging or suspects
        yield region
        for levels in _GROWTH:
            size = len(region)
            for _ in range(levels):
                read = (value for node in region for value in read_values(node))
                varying = (value for value in read if self._facts[value].constant is None)
                region = region | {node for value in varying if (node := value.producer())}
            if len(region) > size:
                yield region

    def shrink(self, region: set[ir.Node], example: Example) -> Example:
        nodes = sorted(region, key=self._order.__getitem__)
        for node in (*nodes, *nodes[::-1]) if len(nodes) <= _SMALL_REGION else ():
            if node in region and (smaller := self.showing_fault(region - {node})):
                region, example = region - {node}, smaller
        return example


def reduce(
    model: Model,
    culprit: Pass,
    suspects: Collection[str],
    verdict: Verdict,
    is_invalid: bool = False,
) -> Example:
    """A small part of `model` on which `culprit` goes wrong, or else the whole of it.

    The search starts from the nodes named `suspects`, and from the first tensor that diverges.
    With `is_invalid`, going wrong means failing validation, and else giving wrong results.
    """
    model = Model(Editor(model.ir.clone()).ir, model.name)  # Its nodes get the names in the log.
    graph = model.ir.graph
    named = {node for node in graph if any(each.name in suspects for each in with_inner(node))}
    diverging = {node for node in graph if verdict.tensor in (v.name for v in node.outputs)}
    with contextlib.suppress(PasslabError):
        reducer = _Reducer(model, culprit, verdict, is_invalid)
        for region in reducer.regions(named, diverging):
            if example := reducer.showing_fault(region):
                return reducer.shrink(region, example)
    return Example(model, verdict.inputs or {})
