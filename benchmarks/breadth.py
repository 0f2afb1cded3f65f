"""Times every public feature once on each model, to show where the worst gap is.

    python benchmarks/breadth.py [MODEL ...]

A model is a file, a name from the catalog, or one of UNSEEN, which needs the `export` extra.
`MODEL*10` is ten copies side by side, with different weights. Each feature first runs untimed on a
tiny model, so imports are counted only in the rows for commands. Timing budgets are at their least.
"""

import compileall
import contextlib
import gc
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import onnx.compose
import onnx_ir as ir

import passlab
from passlab.checks.inputs import example_inputs
from passlab.graph.interface import fitting_sizes

# No pass was written with these in view.
UNSEEN = {
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "encoder", "torchscript"),
    "gpt2": ("openai-community/gpt2", "decoder", "dynamo"),
}
MODELS = ["tiny_encoder", *UNSEEN, "minilm*10", "tiny_encoder*100"]
IMPORT = "import onnx_ir, time; t = time.time(); import passlab; print(time.time() - t)"
COMMANDS = ["optimize|{}|-o|out.onnx", "inspect|{}", "verify|{}|out.onnx"]
COMMANDS += ["compare|{}|out.onnx|--seconds|0", "report|{}|-o|again|--seconds|0"]


def side_by_side(model, count):
    graphs = []
    for number in range(count):
        graph = ir.from_proto(onnx.compose.add_prefix(model, f"copy{number}/")).graph
        for value in graph.initializers.values():
            if value.dtype == ir.DataType.FLOAT:  # Or else they would be stored once.
                value.const_value = ir.tensor(value.const_value.numpy() * (1 + number / 1024))
        graphs.append(ir.to_proto(graph))
    for field in ("node", "initializer", "input", "output", "value_info"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(x for graph in graphs for x in getattr(graph, field))
    return model


def file_of(name, folder):
    base, _, count = name.partition("*")
    path = folder / f"{Path(base).stem}{count}.onnx"
    if count:
        passlab.save(side_by_side(passlab.load(file_of(base, folder)).to_onnx(), int(count)), path)
    elif name in UNSEEN:
        from passlab.datasets import export

        repository, task, exporter = UNSEEN[name]
        export.export(export.pretrained(repository, "main", task), exporter, path)
    else:
        return Path(name).resolve() if Path(name).exists() else passlab.datasets.path(name)
    return path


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
    gc.collect()  # Whatever the last model left.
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
    compileall.compile_dir(Path(passlab.__file__).parent, quiet=2)  # As pip would have.
    added = min(float(python("-c", IMPORT)) for _ in range(5)) * 1e3
    print(f"import passlab adds {added:.0f} ms to onnx-ir")
    print(f"passlab --help takes {best_ms('-m', 'passlab', '--help'):.0f} ms\n")
    timed(passlab.datasets.path("tiny_cnn"))
    # Exporting has a process of its own, so that PyTorch's objects do not slow the collector.
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            paths = list(pool.map(file_of, names, [Path(folder)] * len(names)))
        for name, path in zip(names, paths, strict=True):
            print(f"{name}: {repr(passlab.load(path)).splitlines()[0]}")
        columns = [timed(path, COMMANDS) for path in paths]
    print(f"| Seconds | {' | '.join(Path(name).name for name in names)} |")
    print("|---" * (len(names) + 1) + "|")
    for feature in columns[0]:
        print(f"| {feature} | {' | '.join(f'{column[feature]:.3f}' for column in columns)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
