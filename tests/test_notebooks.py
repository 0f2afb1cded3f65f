import json
import re
import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


def has_picture(notebook):
    return re.search("<svg|image/svg|image/png", json.dumps(outputs(notebook)))


@NOTEBOOKS
def test_runs_and_its_exercises_are_open_until_solved(path, monkeypatch, tmp_path):
    pytest.importorskip("nbclient")
    from nbformat import read, v4

    monkeypatch.setenv("PYTHONPATH", str(FOLDER.parent))
    monkeypatch.setenv("PASSLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = read(path, as_version=4)
    checks = [cell for cell in notebook.cells if "check" in cell.metadata.get("tags", ())]
    text = (FOLDER / "solutions" / f"{path.stem}.md").read_text(encoding="utf-8")
    solutions = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert solutions
    again = []
    for solution, check in zip(solutions, checks, strict=True):
        again.append(v4.new_code_cell(check.source))
        notebook.cells += [v4.new_code_cell(solution), again[-1]]

    runpy.run_path(str(FOLDER / "execute.py"))["executed"](notebook)
    assert all(cell.outputs[0].text.startswith("Not yet") for cell in checks)
    assert all(cell.outputs[0].text.startswith("Solved") for cell in again), again
    assert has_picture(notebook)
    assert not [each for each in outputs(notebook) if each.get("name") == "stderr"]


@NOTEBOOKS
def test_is_committed_small_with_its_pictures_and_no_local_paths(path):
    text = path.read_text(encoding="utf-8")
    assert len(text) < 600_000
    assert has_picture(json.loads(text))
    assert not re.findall(r"(?<![\w.])/(?:home|root|tmp|work|Users)/\S*", text)
