"""Runs the named notebooks, or all of them, and saves each in place with its pictures.

python notebooks/execute.py [NOTEBOOK ...]
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
WIDGET = "application/vnd.jupyter.widget-view+json"


def executed(notebook):
    """Runs a notebook in an empty folder, and keeps only the outputs that need no kernel."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False, "timeout": 900}
        NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if WIDGET not in each.get("data", {})]
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
        nbformat.write(executed(nbformat.read(path, as_version=4)), path)
        print(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB")
