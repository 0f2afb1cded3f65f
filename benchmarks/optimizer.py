"""passlab's optimizer beside its peers: size of the result, time, memory, error and latency.

    python benchmarks/optimizer.py [MODEL ...] [--peers NAME ...] [--opset N] [--latency SECONDS]
    python benchmarks/optimizer.py --scaling 10000 100000

A model is a file or a name from the catalog; the default is the twelve full-size ones. Each tool
works from file to file in a fresh process, and each row is printed as soon as it is known.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import passlab
from passlab.checks.agreement import worst_error
from passlab.checks.inputs import example_inputs
from passlab.devices.onnxruntime import OnnxRuntime

WORKER = Path(__file__).with_name("optimizer_worker.py")
PEERS = ["onnxruntime", "onnxsim", "onnxscript", "onnxslim"]
MODELS = ["minilm", "minilm_q8", "smollm2_ts", "piper"] + [
    f"{name}_{exporter}"
    for name in ("resnet50", "bert", "distilgpt2", "vit")
    for exporter in ("ts", "dyn")
]
# Dynamic batches, lengths and image sides: two sets to compare results at, and one to time.
CHECKED_SIZES, TIMED_SIZES = [(1, 16, 64), (2, 23, 96)], (1, 128, 224)
TOLERANCE = 1e-4
COLUMNS = {
    "model": "<24",
    "tool": "<12",
    "nodes": ">7",
    "transposes": ">11",
    "mb": ">8.2f",
    "seconds": ">8.2f",
    "imports": ">8.2f",
    "peak_mb": ">8.0f",
    "error": ">8.0e",
    "speedup_on": ">18",
    "speedup_off": ">18",
}


def show(row):
    cells = (
        format(row[name], style) if name in row else format("", style.split(".")[0])
        for name, style in COLUMNS.items()
    )
    print(*cells, row.get("failure", ""), flush=True)


def describe(path):
    model = passlab.load(path)
    counts = Counter(node.op_type for node in model.ir.graph.all_nodes())
    nodes = counts.total() - counts["Constant"]
    size = max(path.stat().st_size, model.weight_bytes)  # They may lie in a second file.
    return {"nodes": nodes, "transposes": counts["Transpose"], "mb": size / 2**20}


def in_one_file(source, folder):
    """ONNX Runtime would leave external data where they are, and so write no whole model."""
    model = passlab.load(source)
    if model.weight_bytes <= source.stat().st_size:
        return source
    model.save(folder / "source.onnx")
    return folder / "source.onnx"


def run_tool(tool, source, target, options):
    """The fastest of the repeats, or else why the tool failed."""
    command = [sys.executable, WORKER, tool, source, target, str(options.opset or "")]
    results = []
    for _ in range(options.repeats):
        target.unlink(missing_ok=True)
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=options.timeout, check=False
            )
        except subprocess.TimeoutExpired:
            return {"failure": f"took over {options.timeout} s"}
        if done.returncode:
            return {"failure": (done.stderr.strip().splitlines() or ["crashed"])[-1][:120]}
        results.append(json.loads(done.stdout.splitlines()[-1]))
    return min(results, key=lambda result: result["seconds"])


def inputs_at(model, sizes):
    inputs = example_inputs(model, sizes)
    if "scales" in inputs:  # A Piper voice draws noise, unless it is told to scale it by zero.
        inputs["scales"] = np.array([0, 1, 0], np.float32)
    return inputs


def results_of(path, cases):
    session = OnnxRuntime(path)
    return [session(inputs) for inputs in cases]


def speedups(source, target, seconds):
    """Over the source on ONNX Runtime, with its own optimizer on and off, and a 95% interval."""
    inputs, found = inputs_at(source, TIMED_SIZES), {}
    for column, level in (("speedup_on", "full"), ("speedup_off", "none")):
        variants = {"source": source, "result": target}
        row = passlab.compare(
            variants, inputs=inputs, device="onnxruntime", optimize=level, seconds=seconds
        ).frame.iloc[1]
        found[column] = f"{row.speedup:.2f} ({row.speedup_low:.2f}-{row.speedup_high:.2f})"
    return found


def measure(name, options, folder):
    source = Path(name) if Path(name).is_file() else passlab.datasets.path(name)
    source, label = in_one_file(source, folder), {"model": Path(name).stem[:24]}
    yield {**label, "tool": "source", **describe(source)}
    cases = [inputs_at(source, sizes) for sizes in CHECKED_SIZES] if options.check else []
    wanted = results_of(source, cases) if cases else []
    for tool in ("passlab", *options.peers):
        target = folder / "result.onnx"
        row = {**label, "tool": tool, **run_tool(tool, source, target, options)}
        try:
            row |= {} if "failure" in row else describe(target)
            if cases and "failure" not in row:
                row["error"] = max(map(worst_error, results_of(target, cases), wanted))
            if options.latency and tool == "passlab" and "failure" not in row:
                row |= speedups(source, target, options.latency)
        except passlab.PasslabError as error:
            row["failure"] = str(error)[:120]
        yield row


def summarize(rows):
    """Geometric means over the models. Only a right result that did not grow sets a node count."""
    by_model, ratios = defaultdict(dict), defaultdict(list)
    for row in rows:
        if "failure" not in row:
            by_model[row["model"]][row["tool"]] = row
    for tools in by_model.values():
        source, ours = tools.pop("source"), tools.pop("passlab", None)
        if ours is None:
            continue
        sound = [
            row["nodes"]
            for row in tools.values()
            if row.get("error", 0) <= TOLERANCE and row["mb"] <= 1.01 * source["mb"]
        ]
        if sound:
            ratios["nodes, as a share of the best peer's"].append(ours["nodes"] / min(sound))
        for tool, row in tools.items():
            ratios[f"speed, as a multiple of {tool}'s"].append(row["seconds"] / ours["seconds"])
    for title, values in ratios.items():
        print(f"{title}: {statistics.geometric_mean(values):.2f} over {len(values)} models")


def chain(length):
    """A chain in which seven nodes of ten can go."""
    swap, nodes = {"perm": [1, 0]}, []
    block = [("Identity", [], {}), ("Transpose", [], swap), ("Transpose", [], swap)]
    block += [("Sigmoid", [], {}), ("Mul", ["one"], {}), ("Cast", [], {"to": 1}), ("Tanh", [], {})]
    block += [("Neg", [], {}), ("Neg", [], {}), ("Add", ["v0"], {})]
    for i in range(length):
        op_type, others, settings = block[i % len(block)]
        nodes.append(helper.make_node(op_type, [f"v{i}", *others], [f"v{i + 1}"], **settings))
    ends = [[helper.make_tensor_value_info(f"v{i}", 1, ["n", 8])] for i in (0, length)]
    graph = helper.make_graph(nodes, "chain", *ends, [helper.make_tensor("one", 1, [], [1])])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--opset", type=int, help="the opset that passlab converts to")
    parser.add_argument("--latency", type=float, default=5, help="seconds for each; 0 skips it")
    parser.add_argument("--no-check", dest="check", action="store_false", help="skip the error")
    parser.add_argument("--repeats", type=int, default=1, help="runs, of which the fastest counts")
    parser.add_argument("--timeout", type=int, default=300, help="seconds that a tool may take")
    parser.add_argument("--scaling", type=int, nargs="+", default=[], metavar="NODES")
    parser.add_argument("--out", type=Path, help="a file to append the rows to, as JSON lines")
    return parser.parse_args(arguments)


def main(arguments=None):
    options, rows = parse(arguments), []
    # pip has done this for the peers, but not for a checkout.
    compileall.compile_dir(Path(passlab.__file__).parent, quiet=2)
    print(*(format(name, style.split(".")[0]) for name, style in COLUMNS.items()))
    with tempfile.TemporaryDirectory() as scratch:
        chains = [Path(scratch, f"chain_{length}.onnx") for length in options.scaling]
        for length, path in zip(options.scaling, chains, strict=True):
            onnx.save(chain(length), path)
        for name in [*options.models, *chains] or MODELS:
            for row in measure(name, options, Path(scratch)):
                show(row)
                rows.append(row)
                if options.out:
                    with options.out.open("a", encoding="utf-8") as file:
                        print(json.dumps(row), file=file)
    summarize(rows)
    return rows


if __name__ == "__main__":
    main()
