"""Runs models on a runtime that is not ours, repeatably, and with any tensor as an output."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passlab.checks.inputs import Inputs
from passlab.core.errors import DeviceError, in_brief
from passlab.devices.onnxruntime import OnnxRuntime
from passlab.graph.model import Model
from passlab.graph.shapes import Facts
from passlab.graph.structure import all_nodes, is_op, needed_nodes
from passlab.ops import dtypes, lookup
from passlab.ops.evaluation import RANDOM, evaluate
from passlab.passes.opsets import runnable

ONNX_RUNTIME, REFERENCE = "ONNX Runtime", "onnx.reference"


@functools.cache
def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def runtimes_for(model: Model) -> list[str]:
    """The runtimes that may be able to run a model, the more independent one first."""
    if any(True for _ in _registered_nodes(model.ir)):
        return [REFERENCE]
    return [ONNX_RUNTIME, REFERENCE] if has_onnxruntime() else [REFERENCE]


def _registered_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes whose operators exist only as passlab's own descriptions."""
    for node in all_nodes(model.graph):
        domain = node.domain
        if domain not in ("", "com.microsoft") and lookup(domain, node.op_type) is not None:
            yield node


def _is_draw(node: ir.Node) -> bool:
    return is_op(node, *RANDOM) or (is_op(node, "Dropout") and len(node.inputs) > 2)


def _draws(model: ir.Model) -> list[ir.Node]:
    """The nodes that may draw random numbers for an output."""
    if not any(map(_is_draw, all_nodes(model.graph))):
        return []
    return [node for node in needed_nodes(model.graph) if _is_draw(node)]


def _inlined(model: Model) -> Model:
    """Each call of a function draws numbers of its own, so each needs a seed of its own."""
    bodies = (function.graph for function in model.ir.functions.values())
    if not any(_is_draw(node) for body in bodies for node in all_nodes(body)):
        return model
    from onnx_ir.passes.common import InlinePass

    return Model(InlinePass()(model.ir.clone()).model, model.name)


def _seeds(draws: Sequence[ir.Node], originals: Sequence[ir.Node]) -> dict[ir.Node, int]:
    """Gives each draw the seed of the original that it stands for: by name, or else by order."""
    seeds: dict[ir.Node, int] = {}
    free = dict(enumerate(originals, 1))
    keys: list[Callable[[ir.Node], Any]] = [lambda n: n.outputs[0].name, lambda n: n.name, bool]
    for key in keys:
        for node in draws:
            alike = (seed for seed, other in free.items() if key(node) and key(other) == key(node))
            if node not in seeds and (seed := next(alike, None)):
                seeds[node] = seed
                del free[seed]
    return {node: seeds.get(node, len(originals) + at) for at, node in enumerate(draws, 1)}


class Oracle:
    """A model on one runtime. It draws the same random numbers as `original` does, on each call.

    The tensors in `exposed` become outputs too. The readers of each tensor in `overridden` read
    the input that `stand_in` names in its place.
    """

    def __init__(
        self,
        model: Model,
        runtime: str,
        original: Model | None = None,
        exposed: Iterable[str] = (),
        overridden: Collection[str] = (),
    ) -> None:
        model, exposed = runnable(_inlined(model)), {*exposed, *overridden}
        self._runtime, self._is_random = runtime, bool(_draws(model.ir))
        if exposed or self._is_random:
            original = _inlined(original or model)
            model = Model(model.ir.clone(), model.name)
            _set_seeds(model.ir, original.ir)
            _open_up(model.ir, exposed, overridden)
        self._model = model
        self._input_names = {value.name for value in model.ir.graph.inputs}
        self._session: Callable[[Inputs], Inputs] | None = self._open()

    def _open(self) -> Callable[[Inputs], Inputs]:
        if self._runtime == ONNX_RUNTIME:
            return OnnxRuntime(self._model, brief=True)
        return _Reference(self._model)

    def __call__(self, inputs: Inputs) -> Inputs:
        session = self._session or self._open()
        if self._is_random:  # A session's generators go on from where its last call left them.
            self._session = None
        return session({name: x for name, x in inputs.items() if name in self._input_names})


def stand_in(name: str) -> str:
    return f"{name}.passlab_given"


def _set_seeds(model: ir.Model, original: ir.Model) -> None:
    for node, seed in _seeds(_draws(model), _draws(original)).items():
        if "seed" not in node.attributes:
            is_whole = node.op_type == "Dropout"
            node.attributes.add(
                ir.AttrInt64("seed", seed) if is_whole else ir.AttrFloat32("seed", float(seed))
            )


def _open_up(model: ir.Model, exposed: Collection[str], overridden: Collection[str]) -> None:
    graph = model.graph
    facts = Facts(model) if overridden else {}
    for value in [value for node in graph for value in node.outputs if value.name in exposed]:
        if value.name in overridden:
            kind = ir.TensorType(dtypes.to_onnx(facts[value].dtype or dtypes.FLOAT32))
            given = ir.Value(name=stand_in(str(value.name)), type=kind)
            graph.inputs.append(given)
            for node, position in value.uses():
                node.replace_input_with(position, given)
        if not value.is_graph_output():
            value.shape = None  # It may be left over from another batch size.
            graph.outputs.append(value)


class _Reference:
    """onnx.reference, which also gets the operators that were registered with passlab."""

    def __init__(self, model: Model) -> None:
        from onnx.reference import ReferenceEvaluator

        self._name, opsets = model.name, dict(model.ir.opset_imports)
        registered = {(node.domain, node.op_type) for node in _registered_nodes(model.ir)}
        extra = [_reference_operator(*each, opsets) for each in registered]
        try:
            self._evaluator = ReferenceEvaluator(model.to_onnx(), new_ops=extra)
        except Exception as error:
            raise DeviceError(
                f"{REFERENCE} cannot load {self._name!r}: {in_brief(error)}"
            ) from error

    def __call__(self, inputs: Inputs) -> Inputs:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                results: Any = self._evaluator.run(None, inputs)
        except Exception as error:
            raise DeviceError(
                f"{REFERENCE} cannot run {self._name!r}: {in_brief(error)}"
            ) from error
        arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in results)
        return dict(zip(self._evaluator.output_names, arrays, strict=True))


def _reference_operator(domain: str, op_type: str, opsets: dict[str, int]) -> Any:
    from onnx.reference.op_run import OpRun

    def run(self: Any, *arrays: Any, **_: Any) -> tuple[Any, ...]:
        proto: onnx.NodeProto = self.onnx_node
        values = [ir.Value(name=name) if name else None for name in proto.input]
        attributes = [ir.serde.deserialize_attribute(each) for each in proto.attribute]
        node = ir.Node(domain, op_type, values, attributes, num_outputs=len(proto.output))
        given = {value: x for value, x in zip(values, arrays, strict=True) if value is not None}
        return tuple(evaluate(node, opsets, given))

    return type(op_type, (OpRun,), {"op_domain": domain, "_run": run})
