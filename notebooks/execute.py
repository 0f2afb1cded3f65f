"""Runs the named notebooks, or all of them, and saves each in place with its pictures.

python notebooks/execute.py [NOTEBOOK ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent


def executed(notebook):
    """Runs a notebook in an empty folder, with still pictures in place of widgets."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False, "timeout": 900}
        client = NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options)
        client.execute(env={**os.environ, "PASSLAB_WIDGETS": "0", "TQDM_DISABLE": "1"})
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "text/html" in output.get("data", ()):
                output.data.pop("image/svg+xml", None)  # The HTML has the same picture.
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
        nbformat.write(executed(nbformat.read(path, as_version=4)), path)
        print(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB")
