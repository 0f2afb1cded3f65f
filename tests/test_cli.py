import subprocess
import sys
from pathlib import Path

import pytest

import passlab
from passlab.cli import main
from tests.support import op_types, parse

RELU = "(float[n, 4] x) => (float[n, 4] y) { a = Identity(x)\n y = Relu(a) }"
COMMANDS = [
    "optimize -o out.onnx",
    "compare",
    "report -o out",
    "inspect -o out.svg",
    "verify relu.onnx",
]
BAD_FILES = {
    "empty": b"",
    "text": b"not a model at all",
    "web page": b"<!DOCTYPE html><html></html>",
    "cut short": parse(RELU).SerializeToString()[:40],
    "missing": None,
}


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    passlab.save(parse(RELU), "relu.onnx")


def test_optimize_saves_the_result(capsys):
    assert main(["optimize", "relu.onnx", "-o", "out.onnx", "--shape", "x=3,4"]) == 0
    assert op_types("out.onnx") == ["Relu"]
    assert passlab.load("out.onnx").inputs["x"].shape == (3, 4)
    assert "2 -> 1 nodes" in capsys.readouterr().out


def test_one_model_is_compared_with_its_optimized_and_compiled_forms(capsys):
    assert main(["compare", "relu.onnx", "--device", "cpu", "--seconds", "0"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("exported", "optimized", "compiled", "CPU"))


@pytest.mark.parametrize("kind", BAD_FILES)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_file_gets_a_message_and_nothing_is_written(kind, command, capsys, tmp_path):
    if BAD_FILES[kind] is not None:
        Path("bad.onnx").write_bytes(BAD_FILES[kind])
    before = set(tmp_path.iterdir())
    assert main([*command.split(), "bad.onnx"]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("passlab: Cannot load bad.onnx")
    assert set(tmp_path.iterdir()) == before


def test_a_failure_leaves_an_earlier_output_as_it_was(capsys):
    Path("out.onnx").write_text("earlier")
    assert main(["optimize", "relu.onnx", "-o", "out.onnx", "--shape", "x=3,5"]) == 1
    assert "[n, 4]" in capsys.readouterr().err
    assert Path("out.onnx").read_text() == "earlier"


def test_an_operator_that_cannot_run_is_named(capsys):
    passlab.save(parse("(float[2] x) => (float[2] y) { y = com.example.Odd(x) }"), "odd.onnx")
    assert main(["compare", "odd.onnx", "--device", "cpu"]) == 1
    assert "com.example.Odd" in capsys.readouterr().err


def test_verify_and_compare_exit_with_1_on_a_difference(capsys):
    passlab.save(parse(RELU.replace("Relu", "Abs")), "abs.onnx")
    assert main(["verify", "relu.onnx", "relu.onnx"]) == 0
    assert main(["verify", "relu.onnx", "abs.onnx"]) == 1
    assert "The models disagree" in capsys.readouterr().out
    assert main(["compare", "relu.onnx", "abs.onnx", "--seconds", "0"]) == 1
    assert "disagrees" in capsys.readouterr().out


def test_inspect_describes_and_draws(capsys):
    assert main(["inspect", "relu.onnx", "--shape", "x=500,4", "-o", "relu.svg"]) == 0
    assert "FLOPs: 2,000\nOperators: 1 Identity, 1 Relu" in capsys.readouterr().out
    assert "Relu" in Path("relu.svg").read_text(encoding="utf-8")


def test_a_report_reruns_from_another_folder(capsys, monkeypatch):
    assert main(["report", "relu.onnx", "-o", "out", "--seconds", "0"]) == 0
    monkeypatch.chdir("out")
    assert {file.name for file in Path().iterdir()} == {
        "report.html",
        "results.csv",
        "manifest.json",
    }
    assert main(["report", "--rerun", "manifest.json"]) == 0
    assert "3 identical" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "passlab", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "optimize" in done.stdout
    assert "passlab.cli" in imported
    assert not imported & {"numpy", "onnx", "pandas", "matplotlib"}
