"""The package as users get it: installed into an empty environment, outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import importlib, importlib.util, pathlib, pkgutil, sys
import passlab
assert not any(map(importlib.util.find_spec, ["onnxruntime", "cupy", "torch", "pytest"]))
for module in pkgutil.walk_packages(passlab.__path__, "passlab."):
    if module.name not in ("passlab.__main__", "passlab.datasets.export"):
        importlib.import_module(module.name)
assert pathlib.Path(passlab.__file__).is_relative_to(sys.prefix), passlab.__file__
model = passlab.datasets.load("tiny_decoder")
run = passlab.optimize(model, verify=True)
passlab.view(run).save("run.html")
passlab.report(run, "report", seconds=0)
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


def link_dependencies(packages):
    """Links in the packages that passlab's metadata lead to, and no others. This needs no index."""
    (installed,) = importlib.metadata.distributions(name="passlab", path=[str(packages)])
    pending, linked = [(installed, "")], set()
    while pending:
        needing, extra = pending.pop()
        for need in map(Requirement, needing.requires or ()):
            if need.marker and not need.marker.evaluate({"extra": extra}):
                continue
            found = importlib.metadata.distribution(need.name)
            assert need.specifier.contains(found.version, prereleases=True), need
            wanted = {(found.name, each) for each in ("", *need.extras)} - linked
            linked |= wanted
            pending += [(found, each) for _, each in wanted]
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(found.locate_file(top))


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("source", [ROOT, f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
@pytest.mark.parametrize("online", [False, pytest.param(True, marks=pytest.mark.real_models)])
def test_it_works_with_only_what_it_declares(source, online, tmp_path):
    pytest.importorskip("hatchling")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = [] if online else ["--no-deps", "--no-index"]
    if source == ROOT or not online:
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
        (source,) = tmp_path.glob("passlab-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(*pip, "--python", python, "install", *offline, source)
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    if not online:
        link_dependencies(packages)
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", "passlab", cwd=ROOT).split()
    assert "passlab/py.typed" in tracked and all((packages / name).exists() for name in tracked)

    environment = os.environ | {"PYTHONPATH": "", "PASSLAB_CACHE": str(tmp_path / "cache")}
    printed = run(python, "-c", MAIN_JOB, cwd=tmp_path, env=environment)
    for expected in ("optimized", "attention_", "[cuda13]", "[lab]", "[export]"):
        assert expected in printed
    command = [python.with_name("passlab"), "optimize", "dataset:tiny_cnn", "-o", "out.onnx"]
    run(*command, cwd=tmp_path, env=environment)
    assert (tmp_path / "out.onnx").stat().st_size
