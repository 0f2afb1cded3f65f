"""Builds a graph that has the form of a pattern, with every open question left to `Choices`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passlab.checks import operands, samples
from passlab.checks.choices import Choices
from passlab.checks.inputs import Inputs
from passlab.checks.parameters import parameter_maker
from passlab.checks.sites import TYPES, Shape, Site
from passlab.core import dims
from passlab.graph.editor import Editor
from passlab.graph.model import Model
from passlab.graph.shapes import annotate
from passlab.ops import Fact, dtypes
from passlab.ops.base import signature
from passlab.ops.facts import Array
from passlab.ops.schema import Signature, first_opset
from passlab.rewrite import vetting
from passlab.rewrite.arguments import Keyword, arrange
from passlab.rewrite.comparing import plain
from passlab.rewrite.drafting import Draft
from passlab.rewrite.terms import (
    OTHER_ATTRIBUTES,
    AnyOf,
    Call,
    Capture,
    Declined,
    Named,
    Output,
    Rest,
    Term,
    parts,
    root_calls,
)

OPSETS = (23, 17, 13, 11, 20, 24)
_TYPES = (dtypes.FLOAT32,) * 2 + TYPES[1:5]
_ANY_ROOT = ("Relu", "Neg", "Identity", "Exp", "Transpose", "Softmax")
_MOST_ELEMENTS = 20_000


class Instance(NamedTuple):
    model: Model
    cases: list[Inputs]


class _Wish(NamedTuple):
    """What an operator would like one of its operands to be."""

    shape: Shape
    dtype: Any
    is_positive: bool = False


class _Builder:
    def __init__(
        self, choices: Choices, opset: int, hints: Mapping[str, Any], numbers: Sequence[float]
    ) -> None:
        self._choices, self._hints, self._opset = choices, hints, opset
        self._samplers = samples.constant_samplers(numbers)
        self._graph = ir.Graph([], [], nodes=[], name="example", opset_imports={"": opset})
        self._editor = Editor(ir.Model(self._graph, ir_version=10))
        self._facts, self._draft = self._editor.facts, Draft(self._editor, any_opset=False)
        self._bound: dict[Any, Any] = {}
        self._earlier: dict[str, Any] = {}
        self._fixed_inputs: Inputs = {}
        self._dtype = choices.pick("dtype", _TYPES)

    def _site(self, key: Any, op_type: str = "", target: Shape = ()) -> Site:
        return Site(self._choices, key, op_type, target, self._earlier)

    def _chosen(self, pattern: Any, key: Any) -> Any:
        """A pattern with the alternatives and names at its top resolved."""
        while isinstance(pattern, AnyOf | Named):
            key = (key, "or")
            if isinstance(pattern, Named):
                pattern = pattern.pattern
            else:  # No choice is more usual than another.
                options = pattern.choices
                usual = self._choices.pick((key, "usual"), range(len(options)), len(options) // 2)
                pattern = self._choices.pick(key, options, usual)
        return pattern

    def root(self, pattern: Any, key: int) -> ir.Value:
        wish = _Wish(self._site("result").any_shape(), self._dtype)
        if None in root_calls(pattern):
            pattern = Call("", self._choices.pick("root", _ANY_ROOT), (Capture("x", False),), {})
        return self._draft.value(self._value(self._chosen(pattern, key), wish, key))

    def _value(self, pattern: Any, wish: _Wish, key: Any) -> Any:
        if isinstance(pattern, Output):
            return self._node(pattern.call, wish, key).outputs[pattern.index]
        if isinstance(pattern, Call):
            return self._node(pattern, wish, key).outputs[0]
        if isinstance(pattern, Capture):
            if pattern.name not in self._bound:
                self._bound[pattern.name] = self._tensor(pattern, wish)
            return self._bound[pattern.name]
        return pattern

    def _tensor(self, capture: Capture, wish: _Wish) -> ir.Value:
        name, site, hint = capture.name, self._site(capture.name), self._hints.get(capture.name)
        shape, dtype = hint if isinstance(hint, tuple) else wish.shape, wish.dtype
        if capture.is_scalar and hint is None:
            shape = site.pick("scalar", ((), (), (1,)))
        elif capture.ranks and len(shape) not in capture.ranks:
            shape = site.with_rank(shape, site.pick("rank", capture.ranks))
        if capture.dtypes and dtype not in capture.dtypes:
            dtype = site.pick("dtype", _simplest_first(capture.dtypes))
        if hint is not None and not isinstance(hint, tuple):
            array = hint if isinstance(hint, np.ndarray | np.generic) else np.array(hint, dtype)
            return self._editor.add_constant(np.asarray(array), name)
        if not capture.constant and not site.pick("constant", (False,) * 7 + (True,)):
            return self._input(name, dtype, shape)
        first = site.pick("numbers", range(len(self._samplers)), samples.USUAL_CONSTANT)
        for sampler in (*self._samplers[first:], *self._samplers[:first]):
            array = samples.sample(sampler, name, shape, dtype)
            if wish.is_positive and not (array > 0).all():
                continue
            with contextlib.suppress(Declined):
                if not (capture.constant and capture.test) or capture.test(array):
                    break
        return self._editor.add_constant(array, name)

    def _input(self, name: str, dtype: Any, shape: Shape) -> ir.Value:
        value = ir.Value(name=name)
        annotate(value, Fact(dtype, shape))
        self._graph.inputs.append(value)
        self._facts[value] = Fact(dtype, shape)
        return value

    def _node(self, call: Call, wish: _Wish, key: Any) -> ir.Node:
        if call in self._bound:
            return self._bound[call]
        key = (key, call.op_type)
        found = signature(call.domain, call.op_type, 1 if call.domain else self._opset)
        if found is None:
            raise Declined(f"passlab does not know the operator {call.op_type}")
        site = self._site(key, call.op_type, wish.shape)
        site.outputs = max(call.output_count, found.schema.min_output if found.schema else 1)
        if call.op_type == "Split":
            site.outputs = max(site.outputs, site.pick("outputs", (2, 3, 1)))
        patterns, attributes = self._arguments(call, found, site)
        names = [found.inputs[min(at, len(found.inputs) - 1)] for at in range(len(patterns))]
        parameters = {
            name: pattern
            for name, pattern in zip(names, patterns, strict=True)
            if not isinstance(pattern, Call | Output)
            and (isinstance(pattern, Keyword) or parameter_maker(call.op_type, name))
        }
        settings = {n: p.argument if isinstance(p, Keyword) else p for n, p in parameters.items()}
        settings = dict(sorted({**attributes, **settings}.items(), key=_settled_first))
        settings = {name: self._chosen(each, (key, name)) for name, each in settings.items()}
        for name, setting in settings.items():
            self._take_known(site, name, setting)
        inputs: list[Any] = [None] * len(patterns)
        types = {_output_variable(found): wish.dtype}
        tensors = [at for at, name in enumerate(names) if name not in parameters]
        for at in tensors[:1]:
            inputs[at] = self._operand(site, found, at, patterns[at], types)
        for name, setting in settings.items():
            self._make_up(
                site, name, setting, name in found.required or name in names[: found.min_inputs]
            )
        for at in tensors[1:]:
            inputs[at] = self._operand(site, found, at, patterns[at], types)
        for at, name in enumerate(names):
            if name in parameters:
                inputs[at] = self._parameter(site, name, parameters[name])
        built = Call(
            call.domain, call.op_type, tuple(inputs), {n: site.given[n] for n in attributes}
        )
        built.output_count = site.outputs
        node = self._bound[call] = self._draft.node(built)
        vetting.check_node(node, self._facts)
        return node

    def _arguments(
        self, call: Call, found: Signature, site: Site
    ) -> tuple[list[Any], dict[str, Any]]:
        """The pattern for each input and attribute, with `*rest` and `**others` spelled out."""
        given, attributes = arrange(call, found)
        patterns: list[Any] = []
        for at, each in enumerate(given):
            if isinstance(each, Rest):
                least = max(found.min_inputs - len(given) + 1, 0)
                most = 3 if found.variadic else len(found.inputs) - len(given) + 1
                count = site.pick("rest", range(least, max(most, least) + 1), 1)
                patterns += [each.capture.renamed(f"{each.capture}{i}") for i in range(count)]
            else:
                patterns.append(self._chosen(each, (site.key, at)))
        if attributes.pop(OTHER_ATTRIBUTES, None) is not None:
            for name in found.attributes:
                if name not in attributes and (
                    name in found.required or site.pick(name + "?", (False, True))
                ):
                    attributes[name] = Capture(f"{site.key}.{name}", constant=False)
        return patterns, attributes

    def _take_known(self, site: Site, name: str, setting: Any) -> None:
        if not isinstance(setting, Capture):
            site.given[name] = plain(setting)
        elif setting.name in self._hints:
            site.given[name] = plain(self._hints[setting.name])
        elif setting.name in self._bound and not isinstance(self._bound[setting.name], ir.Value):
            site.given[name] = self._bound[setting.name]

    def _make_up(self, site: Site, name: str, setting: Any, is_required: bool) -> None:
        if name in site.given:
            return
        maker = parameter_maker(site.op_type, name)
        how = site.pick((name, "how"), ("new",) * 5 + ("again", "again", "absent"))
        if how == "again" and name in self._earlier:
            value = self._earlier[name]
        else:
            value = maker(site) if maker and (is_required or how != "absent") else None
        site.given[name] = value
        self._bound.setdefault(setting.name, value)
        if value is not None:
            self._earlier[name] = value

    def _parameter(self, site: Site, name: str, pattern: Any) -> Any:
        """A parameter that this opset takes as an input. Under `var`, it need not be constant."""
        value = site.given[name]
        if value is None or isinstance(value, float | bool):
            return value
        array = np.asarray(value, None if np.size(value) else np.int64)
        if not isinstance(pattern, Capture) or pattern.constant or array.dtype != np.int64:
            return value if array.dtype.kind == "f" else array
        if pattern.name in self._bound and isinstance(self._bound[pattern.name], ir.Value):
            return self._bound[pattern.name]
        source = site.pick((name, "source"), ("constant",) * 5 + ("shape", "input"))
        if source == "constant":
            return array
        if source == "shape" and array.ndim == 1 and ((array > 0) & (array < 300)).all():
            like = self._input(f"{pattern}_like", dtypes.FLOAT32, tuple(array.tolist()))
            made = self._draft.value(Call("", "Shape", (like,), {}))
        else:
            made = self._input(pattern.name, array.dtype, array.shape)
            self._fixed_inputs[pattern.name] = array
        self._facts[made] = Fact.of(array)  # The nodes after it need their shapes.
        self._bound[pattern.name] = made
        return made

    def _operand(
        self, site: Site, found: Signature, at: int, pattern: Any, types: dict[Any, Any]
    ) -> Any:
        variable = found.type_variable(at)
        allowed = _simplest_first(found.allowed_types.get(variable or "", ()))
        dtype = types.get(variable, self._dtype)
        if allowed and (
            dtype not in allowed or (variable not in types and site.op_type.startswith("Cast"))
        ):
            dtype = site.pick((variable, "dtype"), allowed)
        has_axis = not {"axis", "axes"}.isdisjoint({*found.attributes, *found.inputs})
        shape = operands.operand_shape(site, at, has_axis)
        name = found.inputs[min(at, len(found.inputs) - 1)]
        divides = at == 1 and site.op_type in ("Div", "Mod") and dtype.kind == "u"
        wish = _Wish(shape, dtype, divides or name in operands.POSITIVE)
        if name in ("shape", "indices", "starts", "ends") and isinstance(pattern, Call):
            wish = _Wish((site.rank,), dtypes.INT64, is_positive=True)
        value = self._value(pattern, wish, (site.key, at))
        if isinstance(value, ir.Value):
            fact = self._facts[value]
            types[variable] = fact.dtype
            site.shapes.append(fact.shape if dims.is_static(fact.shape) else shape)
        elif value is not None:
            site.shapes.append(np.shape(value))
        return value

    def finish(self, roots: Sequence[ir.Value]) -> Instance:
        graph, nodes, facts = self._graph, self._draft.nodes, self._facts
        inner = [value for node in nodes for value in node.outputs if value not in roots]
        is_shared = bool(inner) and self._choices.pick("shared", (False,) * 6 + (True,))
        shared = [self._choices.pick("which", inner)] if is_shared else []
        unread = [v for v in inner if not v.uses() and self._choices.pick("unread", (False, True))]
        for number, value in enumerate(inner):
            value.name = f"t{number}"
        for number, value in enumerate(roots):
            value.name = f"result{number or ''}"
        graph.extend(nodes)
        graph.opset_imports.update({node.domain: 1 for node in nodes if node.domain})
        graph.outputs.extend(dict.fromkeys([*roots, *unread, *shared]))
        for value in (*graph.inputs, *inner, *roots):
            if facts[value].is_static and facts[value].nbytes > 8 * _MOST_ELEMENTS:
                raise Declined("it is too large")
        cases = [self._case(sampler) for sampler in samples.INPUTS]
        hiding = self._choices.pick("dynamic", ("", "", "", "first", "all", "unnamed"))
        for value in graph.outputs:
            shape = facts[value].shape
            annotate(
                value,
                Fact(
                    facts[value].dtype,
                    shape and (None,) * len(shape) if hiding or self._fixed_inputs else shape,
                ),
            )
        for value in graph.inputs if hiding else ():
            if value.name not in self._fixed_inputs:
                value.shape = _hidden(facts[value].shape, hiding)
        return Instance(Model(self._editor.ir), cases)

    def _case(self, sampler: samples.Sampler) -> Inputs:
        given = ((str(value.name), self._facts[value]) for value in self._graph.inputs)
        made = {name: samples.sample(sampler, name, fact.shape, fact.dtype) for name, fact in given}
        return {**made, **self._fixed_inputs}


def _hidden(shape: Shape, how: str) -> ir.Shape:
    """Makes sizes dynamic. Equal sizes get one name."""
    sizes: list[Any] = [None if how == "unnamed" else f"n{size}" for size in shape]
    return ir.Shape([*sizes[:1], *shape[1:]] if how == "first" else sizes)


def _simplest_first(types: Any) -> list[Array]:
    return [dtype for dtype in TYPES if dtype in types] or sorted(types, key=str)


def _settled_first(setting: tuple[str, Any]) -> int:
    """Other parameters depend on these."""
    return {"axis": 0, "axes": 0, "split": 1}.get(setting[0], 2)


def _output_variable(found: Signature) -> str | None:
    return found.schema.outputs[0].type_str if found.schema else None


def instantiate(
    patterns: Sequence[Term], choices: Choices, hints: Mapping[str, Any], numbers: Sequence[float]
) -> Instance:
    """Raises Declined if the choices lead to no valid graph."""
    opset = choices.pick("opset", OPSETS)
    calls = [part for each in patterns for part in parts(each) if isinstance(part, Call)]
    needed = (first_opset(call.op_type, OPSETS[0]) or 0 for call in calls if not call.domain)
    if (newest := max(needed, default=0)) > OPSETS[0] == opset:
        opset = newest
    builder = _Builder(choices, opset, hints, numbers)
    try:
        return builder.finish([builder.root(each, key) for key, each in enumerate(patterns)])
    except (vetting.Invalid, ArithmeticError, LookupError, ValueError, TypeError) as error:
        raise Declined(f"the operands do not fit together: {error}") from None
