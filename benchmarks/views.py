"""How long a view takes to appear and to answer, and what it adds to a notebook.

    python benchmarks/views.py [MODEL ...]

Each model is displayed in a new Jupyter kernel, so the first picture pays for its imports. The
times are the kernel's, and leave out the browser's painting.
"""

import argparse
import json
import time

import nbformat
import pandas as pd
from nbclient import NotebookClient

import passlab

MODELS = ["bert_ts", "bert_dyn", "resnet50_ts", "smollm2_ts", "piper"]
SCRUB_STEPS = 200


def in_a_notebook(name):
    sources = [
        f"import time, passlab\nfrom IPython.display import display\n"
        f"model = passlab.datasets.load({name!r})",
        "start = time.perf_counter()\ndisplay(model)\nseconds = time.perf_counter() - start",
        "print(seconds)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, kernel_name="python3").execute()
    saved = json.dumps([notebook.cells[1].outputs, notebook.metadata.get("widgets")])
    return float(notebook.cells[2].outputs[0].text), len(saved) / 1000


def timeline_steps(model):
    """Seconds for a step to the first rewrite of each kind, and to others all along the run."""
    run = passlab.optimize(model)
    view = passlab.view(run)
    firsts = run.rewrites.drop_duplicates(["pass_name", "summary"]).number
    spread = range(1, len(run.log) + 1, max(len(run.log) // SCRUB_STEPS, 1))
    seconds = []
    for number in dict.fromkeys([*firsts, *spread]):
        start = time.perf_counter()
        view.selection = number
        seconds.append(time.perf_counter() - start)
    return pd.Series(seconds)


def measure(name):
    model = passlab.datasets.load(name)
    first_seconds, kilobytes = in_a_notebook(name)
    steps = timeline_steps(model) * 1000
    return {
        "model": name,
        "nodes": model.node_count,
        "first picture, s": round(first_seconds, 2),
        "median step, ms": round(steps.median(), 1),
        "slowest step, ms": round(steps.max(), 1),
        "in the notebook, kB": round(kilobytes),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="names from the catalog")
    print(pd.DataFrame(map(measure, parser.parse_args().models)).to_string(index=False))
