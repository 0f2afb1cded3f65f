"""Writing models. Weights go from their arrays straight to the file, and a save is atomic."""

from __future__ import annotations

import io
import os
import secrets
from pathlib import Path
from typing import Any

import onnx
import onnx.printer
import onnx_ir as ir

from passlab.core.copying import contiguous
from passlab.core.errors import ModelError, PasslabError
from passlab.core.files import replacing
from passlab.graph import adapting, payloads, weights, wire
from passlab.graph.loading import TEXT_SUFFIXES, root_cause
from passlab.graph.weights import Weight

# protobuf cannot parse more.
MAX_FILE_BYTES = 2**31 - 1
# Such as the sizes of a Split, which ONNX's shape inference cannot read from external data.
_LONGEST_SETTING = 1 << 16


class _Payload:
    def __init__(self, weight: Weight) -> None:
        self.weight = weight

    def __len__(self) -> int:
        return self.weight.nbytes


def to_proto(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise PasslabError(f"Cannot serialize the model: {root_cause(error)}.") from error
    _drop_weight_annotations(proto.graph)
    for kind in adapting.value_types(proto.graph):
        adapting.restored(kind)
    for opset in proto.opset_import:
        if not opset.domain:
            opset.ClearField("domain")
    return proto


def _drop_weight_annotations(graph: onnx.GraphProto) -> None:
    """onnx-ir annotates every initializer, which only repeats the tensor's own type and shape."""
    names = {tensor.name for tensor in graph.initializer}
    kept = [v for v in graph.value_info if v.name not in names or v.metadata_props or v.doc_string]
    if len(kept) < len(graph.value_info):
        graph.ClearField("value_info")
        graph.value_info.extend(kept)


class _Skeleton:
    """A serialized model in which a numbered token stands in for each large weight."""

    def __init__(self, model: ir.Model) -> None:
        self._mark = secrets.token_bytes(16)
        self._weights: list[Weight] = []
        token = weights.stand_in.set(self._token)
        try:
            self._bytes = to_proto(model).SerializeToString()
        finally:
            weights.stand_in.reset(token)
        self.size = len(self._bytes) + sum(weight.nbytes for weight in self._weights)

    def _token(self, weight: Weight) -> bytes | None:
        if weight.raw.nbytes < wire.LARGE:
            return None
        self._weights.append(weight)
        return (self._mark + b"%d" % (len(self._weights) - 1)).ljust(wire.LARGE)

    def _payload(self, offset: int, size: int) -> _Payload | bytes:
        data = self._bytes[offset : offset + size]
        if data.startswith(self._mark):
            return _Payload(self._weights[int(data[len(self._mark) :])])
        return data

    def _chunks(self, visit: wire.Visitor) -> wire.Chunks:
        return wire.replace_tensors(io.BytesIO(self._bytes), len(self._bytes), visit)

    def whole(self) -> wire.Chunks:
        return self._chunks(lambda tensor, *at: wire.with_payload(tensor, self._payload(*at)))

    def split(self, location: str) -> tuple[wire.Chunks, wire.Chunks]:
        """The model's file, and the data file that it calls `location`."""
        data: wire.Chunks = []
        end = 0

        def move_out(tensor: onnx.TensorProto, offset: int, size: int) -> wire.Chunks:
            nonlocal end
            payload, padding = self._payload(offset, size), bytes(-end % payloads.ALIGNMENT)
            if tensor.data_type == onnx.TensorProto.INT64 and len(payload) <= _LONGEST_SETTING:
                return wire.with_payload(tensor, payload)
            data.extend((padding, payload))
            end += len(padding) + len(payload)
            return [wire.pointing_at(tensor, location, end - len(payload), len(payload))]

        return self._chunks(move_out), data


def _contents(chunk: bytes | _Payload) -> Any:
    if isinstance(chunk, bytes):
        return chunk
    if chunk.weight.dtype.bitwidth < 8:
        return chunk.weight.tobytes()
    return contiguous(chunk.weight.raw).reshape(-1).view("u1")


def _write(path: Path, chunks: wire.Chunks) -> None:
    with replacing(path) as scratch:
        payloads.write(scratch, chunks, _contents)


def save(model: ir.Model, path: Path, external_data: bool | None) -> None:
    if path.suffix.lower() in TEXT_SUFFIXES:
        _write(path, [onnx.printer.to_text(to_proto(model)).encode()])
        return
    skeleton = _Skeleton(model)
    too_large = skeleton.size > MAX_FILE_BYTES
    if too_large and external_data is False:
        raise PasslabError(f"Cannot write {path}: a model over 2 GB needs external data.")
    if not (external_data or too_large):
        _write(path, skeleton.whole())
        return
    # Two files cannot be replaced at once. The new data take a name that the old model does not
    # use, so whichever model is at `path` at any moment has its own data beside it.
    names = [path.with_name(f"{path.name}{infix}.data") for infix in ("", ".1")]
    fresh, stale = names[::-1] if _mentions(path, names[0].name) else names
    obsolete = _mentions(path, stale.name)
    graph, data = skeleton.split(fresh.name)
    _write(fresh, data)
    try:
        _write(path, graph)
    except BaseException:
        if not _mentions(path, fresh.name):
            fresh.unlink()
        raise
    if obsolete:
        stale.unlink(missing_ok=True)


def _mentions(path: Path, location: str) -> bool:
    """Whether the model at `path` keeps weights in the file `location`."""
    if not (path.is_file() and path.with_name(location).exists()):
        return False
    entry = onnx.StringStringEntryProto(key="location", value=location).SerializeToString()
    with path.open("rb") as stream:
        try:
            chunks = wire.replace_tensors(stream, os.fstat(stream.fileno()).st_size, lambda *_: [])
        except ModelError:
            return False
    return any(entry in chunk for chunk in chunks)
