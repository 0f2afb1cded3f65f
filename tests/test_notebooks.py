import json
import re
import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


@NOTEBOOKS
def test_runs(path, monkeypatch, tmp_path):
    pytest.importorskip("nbclient")
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(FOLDER.parent))
    monkeypatch.setenv("PASSLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    executed = runpy.run_path(str(FOLDER / "execute.py"))["executed"]
    shown = outputs(executed(nbformat.read(path, as_version=4)))
    assert "<svg" in json.dumps(shown)
    assert not [each for each in shown if each.get("name") == "stderr"]


@NOTEBOOKS
def test_is_committed_small_with_its_pictures_and_no_local_paths(path):
    text = path.read_text(encoding="utf-8")
    assert len(text) < 600_000
    assert "<svg" in json.dumps(outputs(json.loads(text)))
    assert not re.findall(r"(?<![\w.])/(?:home|root|tmp|work|Users)/\S*", text)
