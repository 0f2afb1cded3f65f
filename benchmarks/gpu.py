"""passlab on a GPU, beside PyTorch eager and torch.compile(mode="reduce-overhead").

    python benchmarks/gpu.py [--models NAME ...] [--precisions NAME ...] [--results FILE]
    python benchmarks/gpu.py --smoke      # the same steps on the CPU, with small models
    python benchmarks/gpu.py --table      # the results file as Markdown

Models are built from their configurations with seeded weights, so it needs no network. For each
precision, all models are built side by side, each in its own process with empty caches. Then they
are timed one at a time. Each result is appended to the file as soon as it is known, and whatever
has not finished after `--minutes` is stopped.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # passlab need not be installed.

RESULTS = ROOT / "datasets" / "results" / "gpu.jsonl"
RESULTS_VERSION = 1
MODELS = ["bert", "vit", "distilgpt2", "smollm2", "resnet50"]
CACHES = ["PASSLAB_CACHE", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]


def record(path, **fields):
    line = json.dumps({"version": RESULTS_VERSION, **fields})
    with path.open("a", encoding="utf-8") as file:
        print(line, file=file)
    print(line, flush=True)


def _worker(job, name, precision, options, built, turn):
    """Jobs are generators: they build, yield None, and then yield what they measure."""
    about = {"job": name, "precision": precision}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({variable: os.path.join(folder, variable) for variable in CACHES})
        try:
            import gpu_jobs

            steps = getattr(gpu_jobs, job)(name, precision, options.smoke, Path(folder))
            try:
                next(steps)
            finally:
                built.release()
            with turn:
                for result in steps:
                    record(options.results, **about, device=gpu_jobs.device_name(), **result)
        except Exception as error:
            record(options.results, **about, kind="failure", error=repr(error)[:500])
            raise


def _wave(jobs, precision, options, deadline):
    """Nothing is timed until all the jobs have been built, or have died."""
    context = multiprocessing.get_context("spawn")
    built, turn = context.Semaphore(0), context.Lock()
    workers = [
        context.Process(target=_worker, args=(job, name, precision, options, built, turn))
        for job, name in jobs
    ]
    with turn:
        for worker in workers:
            worker.start()
        ready = 0
        while ready < sum(w.exitcode in (None, 0, 1) for w in workers) and time.time() < deadline:
            if not any(worker.is_alive() for worker in workers):
                break
            ready += built.acquire(timeout=1)
    for worker, (_, name) in zip(workers, jobs, strict=True):
        worker.join(max(deadline - time.time(), 0))
        if worker.is_alive():
            worker.kill()
            record(options.results, job=name, precision=precision, kind="failure", error="no time")
    return all(worker.exitcode == 0 for worker in workers)


def table(path):
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    lines = [f"Measured on {', '.join(sorted({r['device'] for r in rows if 'device' in r}))}."]
    by_kind = defaultdict(list)
    for row in rows:
        hidden = ("version", "kind", "device")
        by_kind[row["kind"]].append({key: row[key] for key in row if key not in hidden})
    groups = defaultdict(list)
    for row in by_kind.get("speed", ()):
        groups[row["precision"], row["batch"]].append(row)
    for (precision, batch), group in groups.items():
        ratios = [
            key for key in group[0] if key.startswith("over_") and all(key in r for r in group)
        ]
        means = {key: statistics.geometric_mean(r[key] for r in group) for key in ratios}
        summary = {"precision": precision, "batch": batch, "models": len(group)}
        by_kind["geometric means"].append(summary | means)
    for kind, found in by_kind.items():
        columns = list(dict.fromkeys(key for row in found for key in row))
        cells = [[row.get(key, "") for key in columns] for row in found]
        shown = [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in row] for row in cells]
        lines += ["", f"### {kind.capitalize()}", ""]
        lines += [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *shown)]
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=["fp16", "bf16", "tf32", "fp32"])
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--table", action="store_true")
    options = parser.parse_args(arguments)
    scratch = Path(tempfile.gettempdir(), "passlab-gpu-smoke.jsonl")
    if options.results is None:
        options.results = scratch if options.smoke else RESULTS
        if not options.table:
            options.results.unlink(missing_ok=True)
    passed = True
    if not options.table:
        options.results.parent.mkdir(parents=True, exist_ok=True)
        deadline = time.time() + 60 * options.minutes
        precisions = options.precisions or (["fp32"] if options.smoke else ["fp16", "tf32", "fp32"])
        for precision in precisions:
            jobs = [("model", name) for name in options.models]
            jobs += [("kernels", "kernels")] * (precision == precisions[0])
            passed &= _wave(jobs, precision, options, deadline)
    if not options.results.exists():
        parser.error(f"there are no results in {options.results}")
    print(table(options.results))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
