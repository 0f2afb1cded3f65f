import json
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import passlab
from passlab.experiments import comparison
from tests.experiments import samples

ROOT = Path(__file__).parents[2]
SHAPES = [{"x": (n, 8)} for n in range(1, 7)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def sweep(models=None, pipelines=samples.cancel_negations, **options):
    models = models or {"m": samples.model()}
    return passlab.sweep(models, pipelines, **{"devices": "cpu", "seconds": 0, **options})


def notebook_rule():
    """A rule of `__main__` that no other process could import."""
    scope = {"__name__": "__main__", "rule": passlab.rule, "op": passlab.op, "var": passlab.var}
    exec("@rule(op.Neg(op.Neg(var.x)))\ndef from_a_cell(x): return op.Identity(x)", scope)
    return scope["from_a_cell"]


def test_every_cell_is_a_row_and_failures_are_rows_too():
    models = {"m": samples.model(), "lost": "no such file.onnx"}
    pipelines = {"right": samples.cancel_negations, "wrong": samples.drop_relu}
    found = sweep(models, pipelines, shapes=[{"x": (2, 8)}, {"x": (2, 9)}])
    table = found.frame
    assert list(table.shapes[:2]) == ["x [2, 8]", "x [2, 9]"]
    assert list(table.agrees) == [True, *[False] * 7]
    assert list(table.verdict[1:]) == ["failed", "disagrees", *["failed"] * 5]
    assert "[n, 8]" in table.failure[1]
    assert "no such file.onnx" in table.failure[4]
    assert len(found.summary) == len(found.bars().labels) == 8


def test_a_killed_sweep_resumes_with_no_row_lost_or_doubled(tmp_path):
    path = tmp_path / "rows.jsonl"
    script = f"""
import os, passlab
from passlab.experiments import journal
from tests.experiments import samples
add = journal.Journal.add
def add_or_die(self, row):
    if len(self.rows) == 3:
        os.write(self._file.fileno(), b'{{"key": "half a li')
        os.kill(os.getpid(), {int(signal.SIGKILL)})
    add(self, row)
journal.Journal.add = add_or_die
passlab.sweep({{"m": samples.model()}}, samples.cancel_negations, shapes={SHAPES},
              devices="cpu", seconds=0, path={str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    survivors = [json.loads(line) for line in path.read_text().splitlines()[1:4]]
    found = sweep(shapes=SHAPES, path=path)
    assert "3 were resumed" in found.caption
    assert list(found.frame.median_ms[:3]) == [row["median_ms"] for row in survivors]
    written = [json.loads(line)["shapes"] for line in path.read_text().splitlines()[1:]]
    assert written == list(found.frame.shapes) == [f"x [{n}, 8]" for n in range(1, 7)]


def test_a_changed_pipeline_is_measured_again(tmp_path):
    path = tmp_path / "rows.jsonl"
    assert sweep(None, {"p": samples.cancel_negations}, path=path).frame.nodes[0] == 3
    assert sweep(None, {"p": "remove_identity"}, path=path).frame.nodes[0] == 4


def test_a_failed_cell_runs_again_only_on_request(tmp_path, monkeypatch):
    path = tmp_path / "rows.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(comparison, "compare", lambda *_, **__: 1 / 0)
        sweep(path=path)
    assert sweep(path=path).frame.failure[0] == "ZeroDivisionError: division by zero"
    assert list(sweep(path=path, retry=True).frame.failure) == [""]


def test_another_kind_of_file_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("precious")
    with pytest.raises(passlab.PasslabError, match="not a sweep"):
        sweep(path=path)
    assert path.read_text() == "precious"


def test_timed_jobs_never_share_a_device(monkeypatch):
    busy, real = threading.Lock(), comparison.compare

    def alone(*arguments, **options):
        assert busy.acquire(blocking=False)
        try:
            return real(*arguments, **options)
        finally:
            busy.release()

    monkeypatch.setattr(comparison, "compare", alone)
    with ThreadPoolExecutor(4) as pool:
        assert set(sweep(shapes=SHAPES, executor=pool).frame.failure) == {""}


def test_a_notebook_rule_reaches_other_processes():
    pipelines = {"mine": notebook_rule(), "default": passlab.pipelines.default()}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        table = sweep(None, pipelines, executor=pool).frame
    assert list(table.failure) == ["", ""]
    assert list(table.graph_hash) == list(sweep(None, pipelines).frame.graph_hash)


def test_it_scales_out_on_dask():
    distributed = pytest.importorskip("distributed")
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        table = sweep(None, notebook_rule(), shapes=SHAPES, executor=client).frame
    assert list(table.failure) == [""] * 6
    assert set(table.nodes) == {4}
