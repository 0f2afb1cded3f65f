"""The CPU device against ONNX Runtime with its optimizer off: python benchmarks/cpu_device.py

Both use all cores, on one input of 128 tokens or one image. They take turns, and each turn starts
after a pause, because the idle threads of BLAS spin for a while and would slow the other down.
With OPENBLAS_NUM_THREADS=1 both use one thread, and processor time is measured, which other work
on the machine disturbs less.
"""

import os
import statistics
import sys
import time

import numpy as np
import onnxruntime

import passlab

MODELS = ("minilm", "bert_ts", "resnet50_ts")
TOKENS, TURNS, CALLS, PAUSE_SECONDS = 128, 5, 3, 0.2
ONE_THREAD = os.environ.get("OPENBLAS_NUM_THREADS") == "1"
clock = time.process_time if ONE_THREAD else time.perf_counter


def on_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = int(ONE_THREAD)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString(), options)
    return lambda inputs: dict(zip(model.outputs, session.run(None, inputs), strict=True))


def inputs_for(model):
    rng = np.random.default_rng(0)
    if "pixel_values" in model.inputs:
        shape = (1, *model.inputs["pixel_values"].shape[1:])
        return {"pixel_values": rng.normal(size=shape).astype(np.float32)}
    ids = rng.integers(1, 1000, (1, TOKENS))
    text = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    return {name: text[name] for name in model.inputs}


def turn(runner, inputs):
    time.sleep(PAUSE_SECONDS)
    for _ in range(CALLS):
        start = clock()
        runner(inputs)
        yield (clock() - start) * 1e3


def row(name):
    model = passlab.datasets.load(name)
    inputs, runners = (
        inputs_for(model),
        (on_onnx_runtime(model), passlab.compile(model, device="cpu")),
    )
    want, got = (runner(inputs) for runner in runners)
    error = max(np.linalg.norm(got[key] - x) / np.linalg.norm(x) for key, x in want.items())
    times = [], []
    for _ in range(TURNS):
        for runner, own in zip(runners, times, strict=True):
            own.extend(turn(runner, inputs))
    theirs, ours = map(statistics.median, times)
    return f"| {name} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} | {error:.0e} |"


if __name__ == "__main__":
    print("| Model | ONNX Runtime, ms | passlab, ms | Ratio | Relative L2 error |")
    print("|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        print(row(name), flush=True)
