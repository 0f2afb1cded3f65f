"""Runs one optimizer from file to file, for optimizer.py: TOOL SOURCE TARGET OPSET.

Importing the tool's package is timed apart. Whatever it imports later counts as part of its work.
"""

import importlib
import json
import resource
import sys
import time
from pathlib import Path


def passlab(source, target, opset):
    import passlab

    passlab.optimize(source, opset=opset).save(target)


def onnxruntime(source, target, opset):
    import onnxruntime as ort

    options = ort.SessionOptions()
    # The highest level whose result is standard ONNX.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = target
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def onnxsim(source, target, opset):
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], target)


def onnxscript(source, target, opset):
    import onnx
    import onnxscript.optimizer

    onnx.save(onnxscript.optimizer.optimize(onnx.load(source)), target)


def onnxslim(source, target, opset):
    import onnx
    import onnxslim

    onnx.save(onnxslim.slim(source), target)


TOOLS = {
    "passlab": (passlab, "passlab"),
    "onnxruntime": (onnxruntime, "onnxruntime"),
    "onnxsim": (onnxsim, "onnxsim"),
    "onnxscript": (onnxscript, "onnxscript.optimizer"),
    "onnxslim": (onnxslim, "onnxslim"),
}


def peak_mb():
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage starts from the peak of the parent process.
        return int(status.read_text(encoding="utf-8").split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(tool, source, target, opset):
    work, library = TOOLS[tool]
    begun = time.perf_counter()
    importlib.import_module(library)
    ready = time.perf_counter()
    work(source, target, int(opset) if opset else None)
    seconds = time.perf_counter() - ready
    print(json.dumps({"seconds": seconds, "imports": ready - begun, "peak_mb": peak_mb()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
