"""How often `compare` claims a difference that is not there, and finds one of 10% that is.

python benchmarks/compare_statistics.py [--device cpu] [--trials 20]

The first compares a model with itself. The second compares a stack of 20 equal layers with a stack
of 22, whose last two have zero weights: they do the same work, and change no output.
"""

import argparse
from collections import Counter

import numpy as np
import onnx
import onnx.parser

import passlab

WIDTH, LAYERS = 128, 20


def stack(layers):
    nodes = "\n".join(
        f"p{i} = MatMul(x{i}, w{i})\n r{i} = Relu(p{i})\n x{i + 1} = Add(x{i}, r{i})"
        for i in range(layers)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17]> stack (float[64, {WIDTH}] x0) '
        f"=> (float[64, {WIDTH}] y) {{ {nodes}\n y = Identity(x{layers}) }}"
    )
    rng = np.random.default_rng(0)
    for i in range(layers):
        weight = rng.normal(0, 0.01 if i < LAYERS else 0, (WIDTH, WIDTH)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    return passlab.load(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    encoder = passlab.datasets.load("tiny_encoder")
    cases = {
        "tiny_encoder against itself": {"a": encoder, "b": encoder},
        "10% more layers": {"a": stack(LAYERS), "b": stack(LAYERS * 11 // 10)},
    }
    for name, variants in cases.items():
        trials = range(options.trials)
        rows = [passlab.compare(variants, device=options.device).frame.iloc[1] for _ in trials]
        verdicts = dict(Counter(row.verdict for row in rows))
        speedup = np.median([row.speedup for row in rows])
        print(f"{name} on {rows[0].device}: {verdicts}, median speedup {speedup:.3f}")
