import hashlib
import re

import huggingface_hub
import onnx
import pytest

import passlab
from passlab import datasets
from passlab.checks.inputs import example_inputs
from passlab.datasets import sources
from tests.support import assert_runs, op_counts

BUNDLED = {
    "tiny_cnn": {"Conv", "BatchNormalization"},
    "tiny_encoder": {"Softmax", "Erf"},
    "tiny_decoder": {"Softmax", "Sigmoid"},
    "tiny_channels_last": {"Conv", "Transpose"},
    "tiny_quantized": {"QuantizeLinear", "DequantizeLinear"},
    "tiny_control_flow": {"Loop", "If"},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the hub's client. Each download gives the next item of the returned list."""
    answers, file = [], tmp_path / "model.onnx"

    def download(*_, **__):
        answer = answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        file.write_bytes(answer)
        return str(file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setitem(sources._entries()["minilm"], "sha256", hashlib.sha256(b"good").hexdigest())
    return answers


def test_the_catalog_gives_source_revision_licence_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSLAB_CACHE", str(tmp_path))
    table = datasets.catalog().set_index("name")
    assert set(table.index[table.source == "bundled"]) == set(BUNDLED)
    assert all(re.fullmatch("[0-9a-f]{40}", r) for r in table.revision.drop(list(BUNDLED)))
    assert all(table.licence) and (table.megabytes > 0).all()
    assert table.ready["tiny_cnn"] and not table.ready["bert_ts"]


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_model_is_what_its_name_says_and_runs(name):
    model = datasets.load(name)
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    assert BUNDLED[name] <= op_counts(model).keys()
    assert_runs(model, example_inputs(model), "cpu", 0.05 if name == "tiny_quantized" else 1e-4)


def test_a_damaged_download_is_fetched_once_more(hub):
    hub += [b"damaged", b"good"]
    assert datasets.path("minilm").read_bytes() == b"good"


def test_a_wrong_checksum_is_refused(hub):
    hub += [b"other", b"other"]
    with pytest.raises(passlab.PasslabError, match="checksum"):
        datasets.load("minilm")


def test_being_offline_gets_a_clear_message(hub):
    hub += [ConnectionError("no route")]
    with pytest.raises(passlab.PasslabError, match=r"'minilm'.*offline\?.*tiny_.*no route"):
        datasets.load("minilm")


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(passlab.PasslabError, match="Did you mean 'tiny_cnn'"):
        datasets.load("tinycnn")


@pytest.mark.real_models
@pytest.mark.parametrize("name", ["minilm", "minilm_q8", "piper", "resnet50_ts"])
def test_a_real_model_has_the_size_that_the_catalog_gives(name):
    size = datasets.catalog().set_index("name").megabytes[name]
    assert datasets.path(name).stat().st_size / 1e6 == pytest.approx(size, rel=0.03)
