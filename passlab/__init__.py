"""Write graph optimization passes for ONNX models, check them, run the result and compare speeds.

Importing passlab loads the graph and the pass framework. All else is imported on first use.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from passlab import backend as backend
    from passlab import datasets as datasets
    from passlab import passes as passes
    from passlab import pipelines as pipelines
    from passlab import testing as testing
    from passlab.checks.verification import Verdict as Verdict
    from passlab.checks.verification import verify as verify
    from passlab.core.errors import PasslabError as PasslabError
    from passlab.core.errors import VerificationError as VerificationError
    from passlab.devices.compiling import compile as compile
    from passlab.devices.program import Program as Program
    from passlab.experiments.ablation import ablate as ablate
    from passlab.experiments.comparison import Comparison as Comparison
    from passlab.experiments.comparison import compare as compare
    from passlab.experiments.fingerprints import graph_hash as graph_hash
    from passlab.experiments.searching import search as search
    from passlab.experiments.sweeping import sweep as sweep
    from passlab.graph.model import Model as Model
    from passlab.graph.model import load as load
    from passlab.graph.model import save as save
    from passlab.ops.base import Kind as Kind
    from passlab.ops.base import Operator as Operator
    from passlab.ops.facts import Fact as Fact
    from passlab.passes.pipelines import optimize as optimize
    from passlab.passes.replaying import replay as replay
    from passlab.planner.builder import Stage as Stage
    from passlab.planner.costs import cost as cost
    from passlab.planner.stages import stages as stages
    from passlab.reports.reporting import report as report
    from passlab.reports.rerunning import rerun as rerun
    from passlab.rewrite.config import PassConfig as PassConfig
    from passlab.rewrite.driver import RuleSet as RuleSet
    from passlab.rewrite.manager import Manager as Manager
    from passlab.rewrite.observers import Observer as Observer
    from passlab.rewrite.passes import Pass as Pass
    from passlab.rewrite.passes import graph_pass as graph_pass
    from passlab.rewrite.rules import Rule as Rule
    from passlab.rewrite.rules import rule as rule
    from passlab.rewrite.run import Run as Run
    from passlab.rewrite.terms import any_of as any_of
    from passlab.rewrite.terms import const as const
    from passlab.rewrite.terms import op as op
    from passlab.rewrite.terms import optional as optional
    from passlab.rewrite.terms import require as require
    from passlab.rewrite.terms import var as var
    from passlab.views.display import diff as diff
    from passlab.views.display import view as view

_MODULES = ["backend", "datasets", "passes", "pipelines", "testing"]
_NAMES = {
    "checks.verification": ["Verdict", "verify"],
    "core.errors": ["PasslabError", "VerificationError"],
    "devices.compiling": ["compile"],
    "devices.program": ["Program"],
    "experiments.ablation": ["ablate"],
    "experiments.comparison": ["Comparison", "compare"],
    "experiments.fingerprints": ["graph_hash"],
    "experiments.searching": ["search"],
    "experiments.sweeping": ["sweep"],
    "graph.model": ["Model", "load", "save"],
    "ops.base": ["Kind", "Operator"],
    "ops.facts": ["Fact"],
    "passes.pipelines": ["optimize"],
    "passes.replaying": ["replay"],
    "planner.builder": ["Stage"],
    "planner.costs": ["cost"],
    "planner.stages": ["stages"],
    "reports.rerunning": ["rerun"],
    "reports.reporting": ["report"],
    "rewrite.config": ["PassConfig"],
    "rewrite.driver": ["RuleSet"],
    "rewrite.manager": ["Manager"],
    "rewrite.observers": ["Observer"],
    "rewrite.passes": ["Pass", "graph_pass"],
    "rewrite.rules": ["Rule", "rule"],
    "rewrite.run": ["Run"],
    "rewrite.terms": ["any_of", "const", "op", "optional", "require", "var"],
    "views.display": ["diff", "view"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'passlab' has no attribute {name!r}")
    module = importlib.import_module(f"passlab.{_HOMES.get(name, name)}")
    value = globals()[name] = module if name in _MODULES else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__


# The command parses its arguments first, so that `passlab --help` does not wait for onnx.
if os.path.basename(sys.argv[0] if sys.argv else "") not in ("passlab", "passlab.exe", "-m"):
    importlib.import_module("passlab.rewrite.manager")
