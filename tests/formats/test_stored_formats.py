"""Files as each released format wrote them. They never change, and must always open whole."""

import json
import shutil
from pathlib import Path

import pytest

import passlab

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/manifest.json"))
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"version {folder.name}")


def test_saved_rewrites_replay(folder):
    saved = folder / "rewrites.json"
    run = passlab.replay(passlab.datasets.load("tiny_encoder"), saved, verify=True)
    assert run.skipped.empty and len(run.log) == len(json.loads(saved.read_bytes())["rewrites"])
    assert "Attention" in set(run.model.nodes.op_type)


def test_a_report_reruns(folder):
    table = passlab.rerun(folder).frame.set_index("variant")
    assert len(table) == len(json.loads((folder / "manifest.json").read_bytes())["results"])
    assert set(table.graph[["exported", "tidy"]]) == {"identical"}


def test_a_sweep_resumes(folder, tmp_path):
    path = Path(shutil.copy(folder / "sweep.jsonl", tmp_path))
    stored = json.loads(path.read_bytes().splitlines()[-1])
    tidy = passlab.Manager("tidy", ["remove_identity", "fold_batchnorm"])
    found = passlab.sweep("dataset:tiny_cnn", tidy, devices="cpu", seconds=0, path=path)
    assert list(found.frame.median_ms) == [stored["median_ms"]]
