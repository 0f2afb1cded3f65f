"""Files as each released format wrote them. They never change, and must always open whole."""

import json
from pathlib import Path

import pytest

import passlab

HERE = Path(__file__).parent


@pytest.fixture(params=[path.parent.name for path in sorted(HERE.glob("*/manifest.json"))])
def version(request):
    return request.param


@pytest.fixture(params=["as written", "after an editor on Windows"])
def folder(request, version, tmp_path):
    for path in (HERE / version).iterdir():
        data = path.read_bytes()
        edited = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")
        (tmp_path / path.name).write_bytes(data if request.param == "as written" else edited)
    return tmp_path


def test_saved_rewrites_replay(folder):
    saved = folder / "rewrites.json"
    run = passlab.replay(passlab.datasets.load("tiny_encoder"), saved, verify=True)
    assert run.skipped.empty and len(run.log) == len(json.loads(saved.read_bytes())["rewrites"])
    assert "Attention" in set(run.model.nodes.op_type)


def test_a_report_reruns(folder):
    table = passlab.rerun(folder).frame.set_index("variant")
    assert len(table) == len(json.loads((folder / "manifest.json").read_bytes())["results"])
    assert set(table.graph[["exported", "tidy"]]) == {"identical"}


def test_a_sweep_resumes(folder):
    path = folder / "sweep.jsonl"
    stored = json.loads(path.read_bytes().splitlines()[-1])
    tidy = passlab.Manager("tidy", ["remove_identity", "fold_batchnorm"])
    found = passlab.sweep("dataset:tiny_cnn", tidy, devices="cpu", seconds=0, path=path)
    assert list(found.frame.median_ms) == [stored["median_ms"]]
