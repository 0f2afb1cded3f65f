"""Wraps the CUDA source that comes with a user's operator into a kernel.

The source sees every tensor dense, in the plain order, and 16-bit floats as float. Where the plan
stores one otherwise, a generated kernel converts it before or after.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passlab.core.errors import PasslabError
from passlab.kernels import dialect
from passlab.kernels.launches import BLOCK, KernelLaunch, kernel_name, prelude_for
from passlab.kernels.memory import View, plain_order
from passlab.kernels.phases import put_in_scratch
from passlab.kernels.steps import Step
from passlab.ops import Fact, Operator, dtypes
from passlab.ops.base import fields_of

_MAX_BLOCK = 1024
_MAX_GRID = 2**31 - 1


def _constant(name: str, value: Any) -> str:
    numbers = value if isinstance(value, tuple) else (value,)
    dtype = dtypes.FLOAT32 if any(isinstance(n, float) for n in numbers) else dtypes.INT64
    text = ", ".join(dialect.literal(number, dtype) for number in numbers or (0,))
    declared = f"{name}[] = {{{text}}}" if isinstance(value, tuple) else f"{name} = {text}"
    return f"[[maybe_unused]] const {dialect.stored_type(dtype)} {declared};"


def _constants(operator: Operator, tensors: dict[str, View]) -> Iterator[str]:
    for name, view in tensors.items():
        yield _constant(f"{name}_size", view.size)
        yield _constant(f"{name}_shape", view.shape)
    for name in sorted(fields_of(type(operator))):
        value = getattr(operator, name, None)
        if isinstance(value, int | float | tuple):  # Text from a model never becomes source.
            yield _constant(name, value)


def _launch(
    operator: Operator, operands: dict[str, View | None], results: dict[str, View], facts: list[Any]
) -> KernelLaunch:
    given = {name: view for name, view in operands.items() if view is not None}
    tensors, first = given | results, results["out"]
    lines = [
        f"using T [[maybe_unused]] = {dialect.stored_type(first.dtype)};",
        *(f"const T* const {name} = nullptr;" for name in operands if name not in given),
        *_constants(operator, tensors),
        "[[maybe_unused]] const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;",
    ]
    shape = operator.launch(*facts)
    if shape is None:
        lines.append("if (i >= out_size) return;")
    grid, block = map(int, shape or (max(-(-first.size // BLOCK), 1), BLOCK))
    if not (0 < grid <= _MAX_GRID and 0 < block <= _MAX_BLOCK):
        raise PasslabError(
            f"{operator.name}.launch gives {grid} blocks of {block} threads. There must be at "
            f"least one block, of 1 to {_MAX_BLOCK} threads."
        )
    parameters = ",\n    ".join(
        f"{'const ' * (name in given)}{dialect.stored_type(view.dtype)}* __restrict__ {name}"
        for name, view in tensors.items()
    )
    own = textwrap.indent(textwrap.dedent(operator.cuda).strip(), "  ")
    statements = textwrap.indent("\n".join([*lines, "{", own, "}"]), "  ")
    body = f"(\n    {parameters}) {{\n{statements}\n}}\n"
    name = kernel_name(operator.name, body)
    source = f'{prelude_for(body)}extern "C" __global__ void {name}{body}'
    return KernelLaunch(name, source, grid, block, tuple(tensors.values()))


def own_kernels(
    operator: Operator, step: Step, copy: Callable[[View, View], KernelLaunch]
) -> list[KernelLaunch]:
    """`copy` gives the kernel that converts its first view to its second."""
    (operation,) = step.operations
    scratch: list[View] = []

    def plain(value: ir.Value, view: View | None) -> View:
        fact = step.facts[value]
        dtype, order = dtypes.widened(fact.dtype), plain_order(fact.rank)
        if view is not None and view.dtype == dtype and view.is_dense():
            return view
        if fact.constant is not None and value in operation.operands:
            return View.of_constant("constant", np.asarray(fact.constant), dtype, order)
        scratch.append(View.new("scratch", dtype, fact.shape, order))
        return scratch[-1]

    read = {v: plain(v, step.inputs.get(v)) for v in operation.operands if v is not None}
    written = {value: plain(value, step.outputs.get(value)) for value in operation.node.outputs}
    put_in_scratch(scratch)
    pairs = zip(operator.operands, operation.operands, strict=True)
    operands = {name: None for name in operator.inputs if name not in fields_of(type(operator))} | {
        operator.inputs[position]: None if value is None else read[value]
        for position, value in pairs
    }
    results = {f"out{number or ''}": view for number, view in enumerate(written.values())}
    facts = [value and Fact(read[value].dtype, read[value].shape) for value in operation.operands]
    return [
        *(copy(step.inputs[v], view) for v, view in read.items() if view in scratch and view.size),
        _launch(operator, operands, results, facts),
        *(
            copy(written[v], out)
            for v, out in step.outputs.items()
            if written[v] != out and out.size
        ),
    ]
