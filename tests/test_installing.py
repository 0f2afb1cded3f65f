"""The package as users get it: built from a git URL, and run outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["onnxruntime", "cupy", "torch", "distributed"]))
import passlab, passlab.backend, passlab.pipelines, passlab.testing
assert pathlib.Path(passlab.__file__).is_relative_to(sys.prefix), passlab.__file__
model = passlab.datasets.load("tiny_decoder")
run = passlab.optimize(model)
print(passlab.compare({"exported": model, "optimized": run}, seconds=0.01))
print(*passlab.compile(run, dry_run=True).kernels, type(passlab.view(model)).__name__)
for attempt in (
    lambda: passlab.compile(model, device="cuda"),
    lambda: passlab.compare({"exported": model}, device="onnxruntime"),
    lambda: passlab.datasets.load("bert_ts"),
):
    try:
        attempt()
    except passlab.PasslabError as error:
        print(error)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git")
def test_a_wheel_built_from_a_git_url_works_on_its_own(tmp_path):
    pytest.importorskip("hatchling")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index"]
    run(*pip, "wheel", *offline, "--no-build-isolation", "-w", tmp_path, f"git+{ROOT.as_uri()}")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(*pip, "--python", python, "install", *offline, *tmp_path.glob("passlab-*.whl"))
    # The dependencies are borrowed, which spares the network. The checkout is not on the path.
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", "passlab", cwd=ROOT).split()
    assert "passlab/py.typed" in tracked and all((packages / name).exists() for name in tracked)

    environment = os.environ | {"PYTHONPATH": "", "PASSLAB_CACHE": str(tmp_path / "cache")}
    printed = run(python, "-c", MAIN_JOB, cwd=tmp_path, env=environment)
    for expected in ("optimized", "attention_", "[cuda13]", "[lab]", "[export]"):
        assert expected in printed
    command = [python.with_name("passlab"), "optimize", "dataset:tiny_cnn", "-o", "out.onnx"]
    run(*command, cwd=tmp_path, env=environment)
    assert (tmp_path / "out.onnx").stat().st_size
