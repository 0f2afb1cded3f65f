import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import passlab
from passlab.passes.reference import reference
from tests.support import op_counts, parse

ROOT = Path(__file__).parents[2]
BUNDLED = ["tiny_cnn", "tiny_encoder", "tiny_decoder", "tiny_channels_last", "tiny_quantized"]
BUNDLED += ["tiny_control_flow"]


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_model_shrinks_stays_right_and_is_finished(name):
    model = passlab.datasets.load(name)
    run = passlab.optimize(model, verify=True)
    onnx.checker.check_model(run.to_onnx(), full_check=True)
    assert op_counts(run).total() <= op_counts(model).total()
    assert run.to_onnx().ByteSize() <= model.to_onnx().ByteSize()
    assert not passlab.optimize(run).log


@pytest.mark.real_models
@pytest.mark.parametrize(
    ("name", "best_peer"), [("minilm", 323), ("minilm_q8", 458), ("resnet50_dyn", 122)]
)
def test_a_real_model_has_no_more_nodes_than_any_peer_leaves(name, best_peer):
    run = passlab.optimize(passlab.datasets.load(name), verify=True)
    assert op_counts(run).total() <= best_peer


def test_another_process_writes_the_same_bytes(tmp_path):
    code = "import passlab, sys; passlab.optimize(sys.argv[1], opset=23).save(sys.argv[2])"
    source = passlab.datasets.path("tiny_decoder")
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    subprocess.run(
        [sys.executable, "-c", code, source, tmp_path / "a"], check=True, env=environment
    )
    passlab.optimize(source, opset=23).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_unknown_operators_and_metadata_pass_through():
    body = "a = Identity(x) b = com.example.Relu<k=2>(a) c = com.example.Relu<k=2>(b) y = Neg(c)"
    source = parse(f"(float[n] x) => (float[n] y) {{ {body} }}")
    onnx.helper.set_model_props(source, {"author": "someone"})
    result = passlab.optimize(source).to_onnx()
    assert [(n.domain, n.attribute) for n in result.graph.node] == [
        (n.domain, n.attribute) for n in source.graph.node[1:]
    ]
    assert result.metadata_props == source.metadata_props


def test_the_list_of_passes_is_current():
    written = (ROOT / "docs" / "passes.md").read_text(encoding="utf-8")
    assert written == reference(), "Run: python -m passlab.passes.reference > docs/passes.md"


def test_every_pass_is_described():
    assert [name for name, item in passlab.passes.catalog().items() if not item.summary] == []


def test_the_benchmark_runs(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    spec = importlib.util.spec_from_file_location("benchmark", ROOT / "benchmarks" / "optimizer.py")
    benchmark = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(benchmark)
    out = tmp_path / "rows.jsonl"
    benchmark.main(
        ["tiny_encoder", "--peers", "onnxruntime", "--latency", "0.1", "--out", str(out)]
    )
    source, ours, peer = map(json.loads, out.read_text(encoding="utf-8").splitlines())
    assert ours["nodes"] < peer["nodes"] < source["nodes"]
    assert ours["error"] < 1e-4
    assert "speedup_on" in ours
    assert "share of the best peer's" in capsys.readouterr().out


def test_a_rule_that_needs_a_newer_opset_is_skipped_and_says_so():
    model = passlab.datasets.load("tiny_encoder")
    status = passlab.optimize(model).stats.set_index("pass_name").status
    assert status["fuse_gelu"] == "skipped: it needs opset 20"
    assert "needs opset 20" in passlab.passes.fuse_gelu.why_not(model).reason[0]
