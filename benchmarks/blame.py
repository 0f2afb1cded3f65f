"""Plants each wrong rule in the default pipeline and sees whether verify=True names it.

Then it verifies the pipeline alone on each model, where any alarm is a false one.

    python benchmarks/blame.py [faults | alarms] [NAME ...]
"""

import sys
import time

from planted import FAULTS, planted

import passlab


def blame(names):
    chosen = [fault for fault in FAULTS if not names or fault.rule.name in names]
    named = 0
    for kind, rule, model, _ in chosen:
        start = time.perf_counter()
        try:
            run = planted(rule).run(passlab.datasets.load(model), verify=True)
            fired = sum(rewrite.pass_name == rule.name for rewrite in run.log)
            outcome = f"MISSED after {fired} rewrites, error {run.verdict.error:.1e}"
        except passlab.VerificationError as error:
            named += error.pass_name == rule.name
            outcome = "blamed" if error.pass_name == rule.name else f"BLAMED {error.pass_name}"
            if error.rewrite is not None:
                outcome += f", error {error.verdict.error:.1e}, {error.model.node_count} nodes"
        seconds = time.perf_counter() - start
        print(f"{kind:17}{rule.name:31}{model:15}{seconds:4.0f} s  {outcome}", flush=True)
    print(f"{named} of {len(chosen)} blamed by name")
    return named == len(chosen)


def alarms(names):
    names = names or [name for name in passlab.datasets.names() if not name.startswith("tiny_")]
    raised = 0
    for name in names:
        try:
            outcome = passlab.optimize(passlab.datasets.load(name), verify=True).verdict
        except passlab.VerificationError as error:
            outcome, raised = f"ALARM: {error}", raised + 1
        print(f"{name:15}{outcome}", flush=True)
    print(f"{raised} alarms on {len(names)} models")
    return not raised


if __name__ == "__main__":
    parts = {"faults": blame, "alarms": alarms}
    chosen = [parts[sys.argv[1]]] if sys.argv[1:] else parts.values()
    outcomes = [part(sys.argv[2:]) for part in chosen]
    sys.exit(not all(outcomes))
