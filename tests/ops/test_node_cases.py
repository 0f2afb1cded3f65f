import functools
import math
import os
import shutil
from collections import defaultdict

import pytest

import passlab
from passlab.ops import Kind, evaluation, lookup
from tests.emulator import nvrtc
from tests.node_cases import all_cases, cases
from tests.ops import operator_table
from tests.ops.batches import opset_of, side_by_side, with_parameters_frozen

# ONNX and ONNX Runtime give different results for it.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


def has_kernel(case):
    node, *others = case.model.graph.node
    described = lookup(node.domain, node.op_type)
    if others or described is None or case.name in DISPUTED or node.op_type == "Dropout":
        return False
    is_text = any(x.dtype.kind == "O" for x in (*case.inputs.values(), *case.outputs.values()))
    return not is_text and (described.kind is not Kind.GENERAL or described.traced)


def sampled(chosen, count):
    alike = defaultdict(list)
    for case in chosen:
        alike[case.model.graph.node[0].op_type].append(case)
    return [case for group in alike.values() for case in group[:: -math.ceil(len(group) / count)]]


@functools.cache
def kernel_batches(per_operator):
    """The cases of operators that have kernels, as one model for each opset.

    Compiling them all takes minutes, so without PASSLAB_ALL_CASES=1 each has only a few.
    """
    chosen = [case for case in cases() if has_kernel(case) and "e8m0" not in case.name.lower()]
    if not os.environ.get("PASSLAB_ALL_CASES"):
        chosen = sampled(chosen, per_operator)
    groups = defaultdict(list)
    for case in chosen:
        groups[opset_of(case.model)].append(case)
    frozen = ((g, [with_parameters_frozen(c.model, c.inputs) for c in g]) for g in groups.values())
    return [(group, *side_by_side(*zip(*pairs, strict=True))) for group, pairs in frozen]


def test_every_case_passes_on_the_cpu_or_is_refused(monkeypatch):
    asked, ask = [], evaluation._ask_reference
    monkeypatch.setattr(evaluation, "_ask_reference", lambda *a: asked.append(a) or ask(*a))
    refused, delegated = set(), set()
    for case in all_cases():
        asked.clear()
        try:
            case.check(passlab.compile(case.model, device="cpu", optimize="none")(case.inputs))
        except passlab.PasslabError:
            refused.add(case.name)
        if asked and case.has_only_tensors and has_kernel(case):
            delegated.add(case.name)
    assert refused == DISPUTED
    assert not delegated


def test_cases_pass_as_kernels_and_library_calls(cuda):
    for group, model, inputs, split in kernel_batches(4):
        program = passlab.compile(model, device=cuda, optimize="none")
        for _ in range(2):
            for case, results in zip(group, split(program(inputs)), strict=True):
                case.check(results)
        steps = program.steps
        assert not steps.implementation.isin(["host", "array"]).any(), steps.note.unique()


@functools.cache
def sources():
    programs = (passlab.compile(b[1], optimize="none", dry_run=True) for b in kernel_batches(1))
    return {name: text for program in programs for name, text in program.kernels.items()}


def test_a_kernel_of_each_operator_compiles_with_nvrtc():
    nvrtc.assert_compiles_without_spills(sources())


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernel_of_each_operator_compiles_with_nvcc(tmp_path):
    nvrtc.assert_compiles_with_nvcc(sources(), tmp_path)


def test_the_table_of_operators_is_current():
    current = operator_table.PAGE.read_text()
    assert current == operator_table.page(), "run: python -m tests.ops.operator_table"
