"""Writes the table of docs/operators.md from the plans for ONNX's node cases.

python -m tests.ops.operator_table
"""

import functools
from collections import Counter, defaultdict
from pathlib import Path

import passlab
from passlab.devices.control_flow import eager_implementation
from passlab.ops import Kind, lookup
from passlab.ops.containers import CONTAINER_OPERATORS
from passlab.ops.schema import standard_names
from tests.node_cases import all_cases
from tests.ops.batches import with_parameters_frozen

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
HEADING = "## The table\n"
_WORDS = {"cublaslt": "cuBLASLt", "cudnn": "cuDNN", "array": "CuPy"}


def _word(implementation):
    plain = implementation in ("host", "inner program")
    return _WORDS.get(implementation.split("+")[0], implementation if plain else "kernel")


@functools.cache
def routes():
    """For each standard operator, the ways in which its cases are planned for CUDA, counted."""
    found = defaultdict(Counter)
    seen = set()
    for case in all_cases():
        node, *others = case.model.graph.node
        values = (*case.inputs.values(), *case.outputs.values())
        kind = node.op_type, *(getattr(x, "dtype", None) for x in values)
        if others or node.domain or "expanded" in case.name or kind in seen:
            continue
        seen.add(kind)
        model = with_parameters_frozen(case.model, case.inputs)[0]
        plan = passlab.compile(model, optimize="none", dry_run=True).plans[0]
        ways = {_word(step.implementation) for step in plan.steps if step.operations}
        ways |= {_word(eager_implementation(each, "cuda")) for each in plan.eager}
        found[node.op_type].update(ways)
    return found


def _row(name):
    described, ways = lookup("", name), routes()[name]
    order = sorted(ways, key=lambda way: (-ways[way], way))
    if described is not None and described.kind in (Kind.RESHAPE, Kind.VIEW):
        order = ["view", *(way for way in order if way == "host")]
    elif not order:
        order = ["constant" if name in ("Constant", "Shape", "Size") else _untested(described)]
    fuses = described is not None and described.kind is not Kind.GENERAL
    own = described is not None or not {"host"} >= set(order)
    return f"| {name} | {', '.join(order)} | {'yes' * fuses} | {'own' if own else 'reference'} |\n"


def _untested(described):
    """For an operator that has no case by itself, or only cases that are worked out in advance."""
    if described is None:
        return "host"
    return "kernel" if described.kind is not Kind.GENERAL or described.traced else "CuPy"


def table():
    rows = (
        f"| {name} | CuPy |  | own |\n" if name in CONTAINER_OPERATORS else _row(name)
        for name in sorted(standard_names(), key=str.lower)
    )
    return "\n| Operator | On CUDA | Fuses | On the CPU |\n|---|---|---|---|\n" + "".join(rows)


def page():
    return PAGE.read_text().partition(HEADING)[0] + HEADING + table()


if __name__ == "__main__":
    PAGE.write_text(page())
