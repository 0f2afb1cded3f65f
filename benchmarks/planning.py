"""What the planner makes of real models for a GPU, and how long it takes. It needs no GPU.

python benchmarks/planning.py [MODEL ...]
"""

import sys
import time

import passlab
from passlab.checks.inputs import example_inputs

MODELS = [name for name in passlab.datasets.names() if not name.startswith("tiny")]


def seconds_to_plan(model, device):
    """The median over new shapes, once the work that all shapes share is done."""
    program = passlab.compile(model, device=device, dry_run=True)
    times = []
    for batch in range(2, 7):
        inputs = example_inputs(model, (batch, 128, 224))
        start = time.perf_counter()
        program._latest.specialize(inputs)
        times.append(time.perf_counter() - start)
    return sorted(times)[2]


def main(names):
    print("| Model | Launches | On the host | Arena over peak | New shape: CPU, ms | CUDA, ms |")
    print("|---|---|---|---|---|---|")
    for name in names:
        model = passlab.datasets.load(name)
        shapes = {key: x.shape for key, x in example_inputs(model, (1, 128, 224)).items()}
        program = passlab.compile(model, dry_run=True, precision="fp16", shapes=shapes)
        steps, memory = program.steps, program.memory
        ratio = memory.arena_bytes / memory.lower_bound_bytes
        on_host = (steps.implementation == "host").sum()
        times = " | ".join(f"{seconds_to_plan(model, d) * 1e3:.0f}" for d in ("cpu", "cuda"))
        print(f"| {name} | {len(steps)} | {on_host} | {ratio:.2f} | {times} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
