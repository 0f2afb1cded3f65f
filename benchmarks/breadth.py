"""Times every public feature once on each model, to show where the worst gap is.

    python benchmarks/breadth.py [MODEL ...]

A model is a file or a name from the catalog. Each feature first runs untimed on a tiny model, so
imports are counted only in the rows for commands. Timing budgets are set to their minimum.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import passlab
from passlab.checks.inputs import example_inputs
from passlab.graph.interface import fitting_sizes

MODELS = ["tiny_encoder", "minilm", "smollm2_ts"]
IMPORT = "import onnx_ir, time; t = time.time(); import passlab; print(time.time() - t)"


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def features(path, commands):
    """Yields after each feature, with its name."""
    model = passlab.load(path)
    yield "load"
    run = passlab.optimize(model)
    yield "optimize"
    run.save("out.onnx")
    yield "save"
    _ = run.stats, run.rewrites, model.nodes
    yield "stats, rewrites and nodes"
    inputs = example_inputs(model, fitting_sizes(model.ir, (1, 32, 224)))
    yield None
    passlab.verify(model, run)
    yield "verify"
    passlab.passes.fuse_gelu.why_not(model)
    yield "why_not"
    passlab.passes.merge_transposes.check()
    yield "check"
    run.save_rewrites("saved.json")
    yield "save_rewrites"
    passlab.replay(model, "saved.json")
    yield "replay"
    passlab.cost(model)
    yield "cost"
    program = passlab.compile(run, device="cpu")
    program(inputs)
    yield "compile and first call"
    program(inputs)
    yield "call"
    plan = passlab.compile(run, dry_run=True, precision="fp16")
    _ = plan.kernels
    yield "compile for CUDA"
    comparison = passlab.compare({"a": model, "b": run}, inputs=inputs, device="cpu", seconds=0)
    yield "compare"
    subjects = {"model": model, "run": run, "program": plan, "comparison": comparison}
    subjects |= {"rule": passlab.passes.fuse_gelu, "manager": passlab.pipelines.default()}
    for name, subject in subjects.items():
        passlab.view(subject)
        yield f"view of a {name}"
    passlab.view(passlab.diff(model, run))
    yield "view of a diff"
    passlab.report(model, "report", device="cpu", seconds=0)
    yield "report"
    for command in commands:
        python("-m", "passlab", *command.format(path).split("|"))
        yield f"passlab {command.split('|')[0]}"


def timed(path, commands=()):
    times = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        start = time.perf_counter()
        for feature in features(path, commands):
            times[feature], start = time.perf_counter() - start, time.perf_counter()
    return {feature: seconds for feature, seconds in times.items() if feature}


def best_ms(*arguments):
    def once():
        start = time.perf_counter()
        python(*arguments)
        return time.perf_counter() - start

    return min(once() for _ in range(5)) * 1e3


def main(names):
    added = min(float(python("-c", IMPORT)) for _ in range(5)) * 1e3
    print(f"import passlab adds {added:.0f} ms to onnx-ir")
    print(f"passlab --help takes {best_ms('-m', 'passlab', '--help'):.0f} ms\n")
    timed(passlab.datasets.path("tiny_cnn"))
    commands = ["optimize|{}|-o|out.onnx", "inspect|{}", "verify|{}|out.onnx"]
    commands += ["compare|{}|out.onnx", "report|{}|-o|again"]
    paths = [Path(n).resolve() if Path(n).exists() else passlab.datasets.path(n) for n in names]
    columns = [timed(path, commands) for path in paths]
    print(f"| Seconds | {' | '.join(Path(name).stem for name in names)} |")
    print("|---" * (len(names) + 1) + "|")
    for feature in columns[0]:
        print(f"| {feature} | {' | '.join(f'{column[feature]:.3f}' for column in columns)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
