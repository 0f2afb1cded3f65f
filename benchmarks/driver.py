"""Applies the same twenty rules with passlab's driver and with onnxscript's rewriter.

Then it measures what stats, provenance and validation cost, by taking their code out.

    python benchmarks/driver.py [MODEL]
"""

import contextlib
import gc
import inspect
import sys
import time
import types
from unittest import mock

from onnxscript.rewriter import pattern as onnxscript

import passlab
from passlab.graph import editor
from passlab.rewrite import driver, rewriter, vetting

FLOAT, INT64 = 1, 7
ROUNDS = 21

# Both libraries call an operator as `op.Name(...)`, so one table serves both.
RULES = [
    (lambda op, x: op.Identity(x), lambda op, x: x),
    (lambda op, x: op.Neg(op.Neg(x)), lambda op, x: x),
    (lambda op, x: op.Not(op.Not(x)), lambda op, x: x),
    (lambda op, x: op.Relu(op.Relu(x)), lambda op, x: op.Relu(x)),
    (lambda op, x: op.Pow(x, 2.0), lambda op, x: op.Mul(x, x)),
    (lambda op, x: op.Div(x, 1.0), lambda op, x: x),
    (lambda op, x: op.Sub(x, 0.0), lambda op, x: x),
    (lambda op, x: op.Div(1.0, op.Sqrt(x)), lambda op, x: op.Reciprocal(op.Sqrt(x))),
    (lambda op, x: op.Sqrt(op.Mul(x, x)), lambda op, x: op.Abs(x)),
    (lambda op, x, y: op.Add(x, op.Neg(y)), lambda op, x, y: op.Sub(x, y)),
    (lambda op, x, y: op.Mul(op.Exp(x), op.Exp(y)), lambda op, x, y: op.Exp(op.Add(x, y))),
    (lambda op, x, y: op.Mul(x, op.Reciprocal(y)), lambda op, x, y: op.Div(x, y)),
    (lambda op, c, x, y: op.Where(op.Not(c), x, y), lambda op, c, x, y: op.Where(c, y, x)),
    (lambda op, x: op.Shape(op.Cast(x, to=FLOAT)), lambda op, x: op.Shape(x)),
    (lambda op, x: op.Cast(op.Shape(x), to=INT64), lambda op, x: op.Shape(x)),
    (lambda op, x: op.Cast(op.Cast(x, to=FLOAT), to=FLOAT), lambda op, x: op.Cast(x, to=FLOAT)),
    (lambda op, x: op.Cast(op.Cast(x, to=INT64), to=INT64), lambda op, x: op.Cast(x, to=INT64)),
    (lambda op, x, a: op.Squeeze(op.Unsqueeze(x, a), a), lambda op, x, a: x),
    (lambda op, x: op.Log(op.Softmax(x)), lambda op, x: op.LogSoftmax(x)),
    (
        lambda op, x: op.Transpose(op.Transpose(x, perm=[0, 2, 1, 3]), perm=[0, 1, 3, 2]),
        lambda op, x: op.Transpose(x, perm=[0, 2, 3, 1]),
    ),
]


def our_rule(number, pattern, result):
    names = list(inspect.signature(pattern).parameters)[1:]

    def replace(**captures):
        return result(passlab.op, **captures)

    replace.__name__ = f"rule_{number}"
    captures = (getattr(passlab.var, name) for name in names)
    return passlab.rule(pattern(passlab.op, *captures))(replace)


@contextlib.contextmanager
def no_bookkeeping():
    def nothing(*_):
        return None

    with (
        mock.patch.object(rewriter.Rewriter, "_commit", nothing),
        mock.patch.object(editor.NodeRecord, "of", nothing),
        mock.patch.object(vetting, "check_node", nothing),
        mock.patch.object(vetting, "check_same_type", nothing),
        mock.patch.object(driver, "time", types.SimpleNamespace(perf_counter=float)),
    ):
        yield


class TraversalClock(passlab.Observer):
    """Times the driver alone. A whole run also copies the model and infers all its shapes."""

    def before_pass(self, span, graph):
        if span.name == "twenty":
            graph.facts  # noqa: B018
            self.start = time.process_time()

    def after_pass(self, span, graph):
        if span.name == "twenty":
            self.seconds = time.process_time() - self.start


def timed(function, *arguments):
    gc.collect()
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def main(name="smollm2_ts"):
    model = passlab.datasets.load(name)
    ours = passlab.RuleSet("twenty", [our_rule(at, *pair) for at, pair in enumerate(RULES)])
    theirs = onnxscript.RewriteRuleSet([onnxscript.RewriteRule(*pair) for pair in RULES])
    clock = TraversalClock()
    times = {name: [] for name in ("theirs", "traversal", "whole", "bare traversal", "bare whole")}
    for _ in range(ROUNDS):
        seconds, their_rewrites = timed(theirs.apply_to_model, model.ir.clone())
        times["theirs"].append(seconds)
        for prefix, context in (("bare ", no_bookkeeping), ("", contextlib.nullcontext)):
            with context():
                seconds, run = timed(lambda: ours.run(model, observers=[clock]))
            times[f"{prefix}whole"].append(seconds)
            times[f"{prefix}traversal"].append(clock.seconds)
    least = {name: min(each) for name, each in times.items()}
    print(f"{name}: {model.node_count} nodes, {len(RULES)} rules; least CPU time of {ROUNDS}")
    print(f"onnxscript, in place {least['theirs']:7.3f} s, {their_rewrites} rewrites")
    for part in ("traversal", "whole"):
        print(
            f"passlab, {part:11} {least[part]:7.3f} s, {len(run.log)} rewrites, "
            f"{least['theirs'] / least[part]:.1f}x as fast; stats, provenance and validation "
            f"add {least[part] / least[f'bare {part}'] - 1:.1%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
