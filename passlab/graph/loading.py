"""Reading models. Each weight is read once, into memory of its own.

Nothing refers to the file afterwards, so it may be overwritten while the model is in use.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf.message import DecodeError

from passlab.core.errors import ModelError
from passlab.graph import wire
from passlab.graph.structure import all_graphs, all_nodes, defined_values, sort_and_check
from passlab.graph.weights import Weight, convert_tensors

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
MAX_DENSIFIED_BYTES = 1 << 30
_READERS = 4

# What people most often have in place of a model, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` to fetch the model",
    b"<!doctype": "it is a web page, probably from a failed download",
    b"<html": "it is a web page, probably from a failed download",
    b"pk\x03\x04": "it is a zip archive, such as a PyTorch checkpoint. Export it with torch.onnx",
    b"\x80\x02": "it is a pickle, such as a PyTorch checkpoint. Export it with torch.onnx",
    b"<": "it looks like ONNX's text format, which needs the suffix .onnxtxt",
}
# The location that marks a payload which is still in the model's own file.
_IN_MODEL_FILE = "<model>"


@contextlib.contextmanager
def _explaining(source: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        about = "" if error.filename in (None, str(source)) else f" ({error.filename})"
        raise ModelError(f"Cannot load {source}: {error.strerror}{about}.") from error
    except DecodeError as error:
        raise ModelError(f"Cannot load {source}: it is damaged, or not an ONNX model.") from error
    except (
        ModelError,
        wire.WireError,
        ValueError,
        IndexError,
        TypeError,
        ir.serde.SerdeError,
    ) as error:
        raise ModelError(f"Cannot load {source}: {root_cause(error)}.") from error


def root_cause(error: BaseException) -> str:
    """onnx-ir wraps an error once for each level of the model."""
    while isinstance(error, ir.serde.SerdeError) and error.__cause__:
        error = error.__cause__
    return str(error).rstrip(".")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    def stamp() -> tuple[int, int]:
        status = os.fstat(stream.fileno())
        return status.st_size, status.st_mtime_ns

    with path.open("rb") as stream:
        before = stamp()
        yield stream
        if stamp() != before:
            raise ModelError(f"{path.name} changed while it was being read")


def read_file(path: Path) -> ir.Model:
    with _explaining(path), _opened(path) as stream:
        if path.suffix.lower() in TEXT_SUFFIXES:
            return _from_proto(_parse_text(path), None, path)
        return _from_proto(_parse_binary(stream), stream, path)


def read_bytes(data: bytes) -> ir.Model:
    stream = io.BytesIO(data)
    with _explaining("the given bytes"):
        return _from_proto(_parse_binary(stream), stream, None)


def read_proto(proto: onnx.ModelProto) -> ir.Model:
    with _explaining("the given ModelProto"):
        return _from_proto(proto, None, None)


def read_ir(model: ir.Model) -> ir.Model:
    """A copy that shares nothing which the caller could still change."""

    def own(tensor: Any) -> Weight:
        array = tensor.numpy()
        return Weight(array if isinstance(tensor, Weight) else array.copy(), tensor)

    with _explaining("the given onnx_ir.Model"):
        try:
            copy = model.clone()
        except RuntimeError:  # Cloning needs sorted nodes, and the caller's are not ours to sort.
            return _from_proto(ir.to_proto(model), None, None)
        convert_tensors(copy, own)
        for node in all_nodes(copy.graph):
            node.version = None
    return copy


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ModelError("it is not UTF-8 text") from error
    except onnx.parser.ParseError as error:
        (detail,) = error.args
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
        raise ModelError(f"it is not in ONNX's text format. {' '.join(detail.split())}") from error


def _parse_binary(stream: BinaryIO) -> onnx.ModelProto:
    def leave_in_file(tensor: onnx.TensorProto, offset: int, size: int) -> wire.Chunks:
        return [pointing_at(tensor, _IN_MODEL_FILE, offset, size)]

    start = stream.read(64).lstrip().lower()
    size = stream.seek(0, os.SEEK_END)
    if not size:
        raise ModelError("it is empty")
    try:
        chunks = wire.replace_tensors(stream, size, leave_in_file)
        return onnx.ModelProto.FromString(b"".join(chunks))
    except (wire.WireError, DecodeError) as error:
        for prefix, explanation in _LOOKALIKES.items():
            if start.startswith(prefix):
                raise ModelError(explanation) from error
        raise


def pointing_at(tensor: onnx.TensorProto, location: str, offset: int, size: int) -> bytes:
    """Serializes a tensor whose payload is elsewhere."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", size)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _from_proto(proto: onnx.ModelProto, stream: BinaryIO | None, path: Path | None) -> ir.Model:
    if not proto.HasField("graph"):
        raise ModelError("it has no graph, so it is not an ONNX model")
    if not proto.opset_import:
        raise ModelError("it names no opset, so it is cut short or older than ONNX 1.0")
    if proto.graph.sparse_initializer:
        proto = _with_dense_initializers(proto)
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _check_names(model)
    sort_and_check(model.graph)

    pending: list[tuple[int, Any]] = []

    def read(tensor: Any) -> Weight:
        if not isinstance(tensor, ir.ExternalTensor):
            return Weight(_inline_array(tensor), tensor)
        if tensor.location == _IN_MODEL_FILE and stream is not None:
            return Weight(_read_array(stream, tensor, pending if path else None), tensor)
        with _opened(_data_file(path, str(tensor.location))) as data:
            return Weight(_read_array(data, tensor), tensor)

    convert_tensors(model, read)
    if path and stream and pending:
        _fill(pending, path, stream)
    return model


def _fill(pending: list[tuple[int, Any]], path: Path, stream: BinaryIO) -> None:
    """Most of a read is spent on touching new memory, which several threads do faster."""

    def fill(share: list[tuple[int, Any]]) -> None:
        with _opened(path) as own:
            if not os.path.sameopenfile(own.fileno(), stream.fileno()):
                raise ModelError(f"{path.name} changed while it was being read")
            for offset, payload in share:
                own.seek(offset)
                own.readinto(payload)  # type: ignore[attr-defined]

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(fill, [pending[start::_READERS] for start in range(_READERS)]))


def _check_names(model: ir.Model) -> None:
    """protobuf gives bytes for a string that is not UTF-8."""
    for graph in all_graphs(model.graph):
        names: list[object] = [value.name for value in defined_values(graph)]
        names += [text for node in graph for text in (node.name, node.op_type, node.domain)]
        if bytes in set(map(type, names)):
            name = next(name for name in names if isinstance(name, bytes))
            raise ModelError(f"the name {name!r} is not UTF-8, so the file is damaged")


def _with_dense_initializers(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-ir has no sparse tensors."""
    dense = onnx.ModelProto()
    dense.CopyFrom(proto)
    dense.graph.ClearField("sparse_initializer")
    room = MAX_DENSIFIED_BYTES
    for sparse in proto.graph.sparse_initializer:
        name, shape = sparse.values.name, tuple(sparse.dims)
        values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        room -= (size := math.prod(shape) * values.itemsize)
        if room < 0:
            raise ModelError(f"the sparse tensor {name!r} would take {size:,} bytes when dense")
        array = np.zeros(shape, values.dtype)
        array.flat[np.ravel_multi_index(places.T, shape) if places.ndim == 2 else places] = values
        dense.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return dense


def _inline_array(tensor: Any) -> Any:
    proto = tensor.raw
    stored = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
    try:
        # onnx-ir would fill a tensor that has no data with zeros.
        if proto.HasField("raw_data") or 0 in proto.dims or any(getattr(proto, f) for f in stored):
            return tensor.numpy()
    except (ValueError, AssertionError):
        pass
    raise ModelError(f"the data of tensor {tensor.name!r} do not fit its shape {tensor.shape}")


def _data_file(model_path: Path | None, location: str) -> Path:
    if model_path is None:
        raise ModelError(f"its weights are in {location!r}. Load it by its path")
    data = (model_path.parent / location).resolve()
    # In the Hugging Face cache both files are links into one folder of blobs.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(data.is_relative_to(folder) for folder in folders):
        raise ModelError(f"its external data {location!r} lie outside the model's folder")
    if not data.is_file():
        raise ModelError(f"its external data file {location!r} is missing")
    return data


def _read_array(
    stream: BinaryIO, tensor: ir.ExternalTensor, pending: list[tuple[int, Any]] | None = None
) -> Any:
    """With `pending`, the bytes may be left for the caller to read."""
    offset, size = tensor.offset or 0, tensor.nbytes
    available = max(stream.seek(0, os.SEEK_END) - offset, 0)
    available = min(available, tensor.length or available)
    if size < 0 or available < size or (tensor.location == _IN_MODEL_FILE and available > size):
        raise ModelError(f"tensor {tensor.name!r} needs {size:,} bytes but has {available:,}")
    payload = np.empty(size, np.uint8)
    if pending is not None and tensor.dtype.bitwidth >= 8:
        pending.append((offset, payload))
    else:
        stream.seek(offset)
        stream.readinto(payload)  # type: ignore[attr-defined]
    if tensor.dtype.bitwidth < 8:
        packed = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=int(tensor.dtype))
        packed.raw_data = payload.tobytes()
        return ir.serde.TensorProtoTensor(packed).numpy()
    return payload.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
