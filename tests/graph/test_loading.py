import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import passlab
from passlab import PasslabError
from tests.support import normal, op_types, parse

WEIGHT = normal(64, 64)


def model():
    return parse("(float[N,64] x) => (float[N,64] y) { h = MatMul(x, w)\n y = Relu(h) }", w=WEIGHT)


def weight_of(loaded):
    return loaded.ir.graph.initializers["w"].const_value.numpy()


def with_external_data(folder, **options):
    onnx.save(model(), folder / "m.onnx", save_as_external_data=True, **options)
    return folder / "m.onnx"


def test_every_source_gives_the_same_model(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model(), path)
    ours = passlab.load(model()), passlab.optimize(model())
    for source in (path, str(path), path.read_bytes(), model(), ir.from_proto(model()), *ours):
        loaded = passlab.load(source)
        assert op_types(loaded) == ["MatMul", "Relu"]
        np.testing.assert_array_equal(weight_of(loaded), WEIGHT)
        assert list(loaded.nodes.type) == ["float32[N, 64]"] * 2


def test_a_loaded_model_does_not_follow_later_changes_to_its_source():
    array, source = WEIGHT.copy(), ir.from_proto(model())
    source.graph.initializers["w"].const_value = ir.tensor(array, name="w")
    loaded = passlab.load(source)
    array[...] = 0
    source.graph[1].op_type = "Neg"
    assert op_types(loaded) == ["MatMul", "Relu"]
    np.testing.assert_array_equal(weight_of(loaded), WEIGHT)
    assert not weight_of(loaded).flags.writeable


@pytest.mark.parametrize("external", [False, True])
def test_overwriting_the_file_leaves_the_loaded_weights_alone(external, tmp_path):
    onnx.save(model(), tmp_path / "m.onnx", save_as_external_data=external, location="w.bin")
    loaded = passlab.load(tmp_path / "m.onnx")
    for file in tmp_path.iterdir():
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
            stream.truncate(10)
    np.testing.assert_array_equal(weight_of(loaded), WEIGHT)


@pytest.mark.parametrize("place", ["initializer", "constant", "subgraph"])
def test_weights_are_read_once_and_streamed_out(place, tmp_path):
    big = onnx.numpy_helper.from_array(np.ones((2048, 1024), np.float32), "w")
    branch = "g () => (float[?,?] r) { r = Neg(w) }"
    choice = f"y = If<then_branch={branch}, else_branch={branch}>(c)"
    proto = parse(f"(bool c) => (float[?,?] y) {{ {choice} }}")
    if place == "constant":
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=big))
    elif place == "initializer":
        proto.graph.initializer.append(big)
    else:
        for attribute in proto.graph.node[0].attribute:
            attribute.g.initializer.append(big)
    onnx.save(proto, tmp_path / "m.onnx")
    size, load = (tmp_path / "m.onnx").stat().st_size, passlab.load
    tracemalloc.start()
    load(tmp_path / "m.onnx").save(tmp_path / "again.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.99 * size <= peak < 1.2 * size
    assert (tmp_path / "again.onnx").read_bytes().count(big.raw_data) == 1 + (place == "subgraph")


@pytest.mark.parametrize(
    "dtype",
    [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.bool_, np.uint64, object],
)
@pytest.mark.parametrize("external", [False, True])
def test_every_element_type_survives_a_round_trip(dtype, external, tmp_path):
    numbers = np.arange(5001) % 7
    array = numbers.astype(str).astype(object) if dtype is object else numbers.astype(dtype)
    source = parse("() => (int64 n) { n = Size(w) }", 21, w=array)
    passlab.save(source, tmp_path / "m.onnx", external_data=external)
    passlab.load(tmp_path / "m.onnx").save(tmp_path / "again.onnx")
    (tensor,) = onnx.load(tmp_path / "again.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), array)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(one_file, tmp_path):
    path = with_external_data(tmp_path, all_tensors_to_one_file=one_file)
    np.testing.assert_array_equal(weight_of(passlab.load(path)), WEIGHT)


def test_external_data_behind_the_links_of_a_download_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    with_external_data(tmp_path / "blobs", location="w.bin")
    for number, name in enumerate(("m.onnx", "w.bin")):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number))
        (tmp_path / "snapshot" / name).symlink_to(blob)
    np.testing.assert_array_equal(weight_of(passlab.load(tmp_path / "snapshot/m.onnx")), WEIGHT)


def test_text_with_a_byte_order_mark_and_windows_line_ends(tmp_path):
    text = onnx.printer.to_text(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"))
    (tmp_path / "模型.onnxtxt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert op_types(tmp_path / "模型.onnxtxt") == ["Relu"]


def test_unsorted_nodes_are_sorted():
    source = parse("(float[2] x) => (float[2] y) { y = Neg(h)\n h = Relu(x) }")
    assert op_types(source) == op_types(ir.from_proto(source)) == ["Relu", "Neg"]


def test_sparse_initializers_become_dense():
    source = parse("(float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    places = onnx.numpy_helper.from_array(np.int64([[0, 1], [1, 2]]))
    source.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    np.testing.assert_array_equal(weight_of(passlab.load(source)), [[0, 5, 0], [0, 0, 7]])
    source.graph.sparse_initializer[0].dims[:] = [10**6, 10**6]
    with pytest.raises(PasslabError, match="sparse tensor 'w' would take"):
        passlab.load(source)


def _claiming(dims, **data):
    proto = model()
    proto.graph.initializer[0].CopyFrom(onnx.TensorProto(name="w", data_type=1, dims=dims, **data))
    return proto.SerializeToString()


def _graph(nodes):
    return parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}").SerializeToString()


BAD_FILES = {
    "empty": (b"", "is empty"),
    "truncated": (model().SerializeToString()[:5000], "cut short"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
    "html": (b"\n<!DOCTYPE html><html><body>Not found</body></html>", "web page"),
    "checkpoint": (b"PK\x03\x04" + bytes(100), "PyTorch checkpoint"),
    "pickle": (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
    "prose": (b"hello, world", "not .*ONNX"),
    "tensor": (onnx.numpy_helper.from_array(WEIGHT).SerializeToString(), "not an ONNX model"),
    "cycle": (_graph("a = Add(x, y)\n y = Relu(a)"), "cycle"),
    "dangling": (_graph("y = Add(x, ghost)"), "'ghost', which nothing produces"),
    "no output": (_graph("z = Relu(x)"), "'y', which nothing produces"),
    "defined twice": (_graph("y = Relu(x)\n y = Neg(x)"), "'y'"),
    "claims more": (_claiming([10**6, 10**6], raw_data=bytes(4096)), "'w' needs"),
    "claims less": (_claiming([2, 2], raw_data=bytes(4096)), "'w' needs"),
    "claims a little more": (_claiming([64, 64], raw_data=bytes(8)), "'w' do not fit"),
    "has no data": (_claiming([10**6, 10**6]), "'w' do not fit"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(name, tmp_path):
    contents, cause = BAD_FILES[name]
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(PasslabError, match=rf"(?s)bad\.onnx: .*{cause}"):
        passlab.load(tmp_path / "bad.onnx")


def test_other_bad_sources(tmp_path):
    (tmp_path / "bad.onnxtxt").write_text("agraph (float x")
    cases = {
        tmp_path / "absent.onnx": "No such file",
        tmp_path: "directory",
        tmp_path / "bad.onnxtxt": "line: 1",
        17: "Cannot load a int",
    }
    for source, cause in cases.items():
        with pytest.raises(PasslabError, match=cause):
            passlab.load(source)


def test_bad_external_data(tmp_path):
    (tmp_path / "inner").mkdir()
    path = with_external_data(tmp_path / "inner", location="w.bin")
    graph_only = onnx.load(path, load_external_data=False)
    with pytest.raises(PasslabError, match="Load it by its path"):
        passlab.load(graph_only)
    os.truncate(tmp_path / "inner/w.bin", 100)
    with pytest.raises(PasslabError, match="needs 16,384 bytes but has 100"):
        passlab.load(path)
    (tmp_path / "inner/w.bin").rename(tmp_path / "other")
    with pytest.raises(PasslabError, match="is missing"):
        passlab.load(path)
    for location in ("../other", str(tmp_path / "other")):
        graph_only.graph.initializer[0].external_data[0].value = location
        path.write_bytes(graph_only.SerializeToString())
        with pytest.raises(PasslabError, match="outside the model's folder"):
            passlab.load(path)
