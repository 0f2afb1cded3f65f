import errno
import pathlib

import numpy as np
import onnx
import pytest

import passlab
from passlab import PasslabError
from passlab.graph import saving
from passlab.graph.weights import Weight
from tests.support import normal, parse


def model(seed=0):
    text = "(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"
    return parse(text, w=normal(64, 64, seed=seed))


def saved_weight(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["tiny_cnn", "tiny_encoder", "tiny_decoder"])
def test_a_saved_file_is_what_protobuf_would_write(name, tmp_path):
    loaded = passlab.datasets.load(name)
    loaded.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == loaded.to_onnx()
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert (tmp_path / "m.onnx").stat().st_size <= passlab.datasets.path(name).stat().st_size


def test_metadata_survives(tmp_path):
    source = model()
    source.doc_string, source.producer_name = "naïve", "an exporter"
    onnx.helper.set_model_props(source, {"labels": "a,b"})
    passlab.optimize(source).save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert (saved.doc_string, saved.producer_name) == ("naïve", "an exporter")
    assert saved.metadata_props == source.metadata_props


def test_text_format(tmp_path):
    passlab.save(model(), tmp_path / "m.onnxtxt")
    loaded = passlab.load(tmp_path / "m.onnxtxt").ir.graph.initializers["w"].const_value.numpy()
    np.testing.assert_array_equal(loaded, normal(64, 64))


@pytest.mark.parametrize("external", [False, True])
def test_saving_over_the_source(external, tmp_path):
    path = tmp_path / "m.onnx"
    for seed in range(3):
        passlab.save(model(seed), path, external_data=external)
        passlab.load(path).save(path, external_data=external)
        np.testing.assert_array_equal(saved_weight(path), normal(64, 64, seed=seed))
        assert len(files(tmp_path)) == 1 + external


def test_a_model_that_is_too_large_for_one_file_gets_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 10_000)
    passlab.save(model(), tmp_path / "m.onnx")
    assert set(files(tmp_path)) == {"m.onnx", "m.onnx.data"}
    np.testing.assert_array_equal(saved_weight(tmp_path / "m.onnx"), normal(64, 64))
    with pytest.raises(PasslabError, match="needs external data"):
        passlab.save(model(), tmp_path / "m.onnx", external_data=False)
    with pytest.raises(PasslabError, match="over 2 GB"):
        passlab.load(model()).to_onnx()


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("accident", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_an_accident_leaves_the_old_files_whole(external, accident, tmp_path, monkeypatch):
    passlab.save(model(), tmp_path / "m.onnx", external_data=external)
    before, replace = files(tmp_path), pathlib.Path.replace

    def failing(scratch, target):
        if target.name == "m.onnx":
            raise accident
        return replace(scratch, target)

    monkeypatch.setattr(pathlib.Path, "replace", failing)
    with pytest.raises((PasslabError, KeyboardInterrupt)):
        passlab.save(model(1), tmp_path / "m.onnx", external_data=external)
    assert files(tmp_path) == before


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(PasslabError, match=r"Cannot write .*nowhere.*No such file"):
        passlab.save(model(), tmp_path / "nowhere" / "m.onnx")


@pytest.mark.real_models
def test_a_model_over_2_gb_is_optimized_saved_and_run(tmp_path):
    rows = 2**29 // 64 + 1000
    table = np.zeros((rows, 64), np.float32)
    table[-1] = 7
    text = "(int64[N] i) => (float[N,64] y) { g = Gather(w, i) y = Identity(g) }"
    source = passlab.load(parse(text, w=table[:1]))
    source.ir.graph.initializers["w"].const_value = Weight(table)
    source.save(tmp_path / "m.onnx")
    passlab.optimize(tmp_path / "m.onnx").save(tmp_path / "m.onnx")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < table.nbytes + 1000
    program = passlab.compile(tmp_path / "m.onnx", device="cpu")
    np.testing.assert_array_equal(program({"i": [0, rows - 1]})["y"], table[[0, -1]])
