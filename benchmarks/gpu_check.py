"""The whole check of the CUDA path on real hardware, in under 10 minutes.

    python benchmarks/gpu_check.py [--sanitize]

The most basic things come first, and a failure does not stop what follows. Results go to
datasets/results/gpu.jsonl, from which `benchmarks/gpu.py --table` makes the table for the docs.
With --sanitize, the small models run under compute-sanitizer in place of the benchmark.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time

import gpu

SECONDS = 570
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu"]
FIRST = ["test_program.py", "test_cuda_libraries.py", "test_models.py"]


def check(title, command, seconds):
    start = time.time()
    try:
        done = subprocess.run(
            command, cwd=gpu.ROOT, capture_output=True, text=True, timeout=seconds
        )
        passed, output = done.returncode == 0, done.stdout + done.stderr
    except (subprocess.TimeoutExpired, OSError) as error:
        passed, output = False, str(error)
    if not passed:
        print(output[-4000:], flush=True)
    summary = output.strip().splitlines()[-1][-200:] if output.strip() else ""
    result = {"check": title, "passed": passed, "seconds": time.time() - start, "summary": summary}
    gpu.record(gpu.RESULTS, kind="checks", **result)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sanitize", action="store_true")
    sanitize, deadline = parser.parse_args().sanitize, time.time() + SECONDS
    gpu.RESULTS.parent.mkdir(parents=True, exist_ok=True)
    gpu.RESULTS.unlink(missing_ok=True)
    workers = ["-n", str(min(os.cpu_count(), 8))] if importlib.util.find_spec("xdist") else []
    files = [f"tests/devices/{name}" for name in FIRST]
    passed = [check(file, [*PYTEST, *workers, file], 45) for file in files]
    others = [f"--ignore={file}" for file in files]
    passed.append(check("all other tests", [*PYTEST, *workers, *others], 90))
    if sanitize:
        command = ["compute-sanitizer", "--error-exitcode=1", *PYTEST, files[-1]]
        passed.append(check("compute-sanitizer", command, deadline - time.time()))
    else:
        minutes = str((deadline - time.time()) / 60)
        passed.append(gpu.main(["--results", str(gpu.RESULTS), "--minutes", minutes]) == 0)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
