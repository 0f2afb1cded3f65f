"""Reading models. Each weight is read once, into memory.

Nothing refers to the file afterwards, so it may be overwritten while the model is in use.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf.message import DecodeError

from passlab.core.errors import ModelError
from passlab.graph import payloads, wire
from passlab.graph.adapting import adapted
from passlab.graph.structure import all_nodes
from passlab.graph.validation import TOO_DEEP, validate
from passlab.graph.weights import Strings, Weight, convert_tensors, tensor_of
from passlab.ops.facts import Array

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")

# What people most often have in place of a model, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` to fetch the model",
    b"<!doctype": "it is a web page, probably from a failed download",
    b"<html": "it is a web page, probably from a failed download",
    b"pk\x03\x04": "it is a zip archive, such as a PyTorch checkpoint. Export it with torch.onnx",
    b"\x80\x02": "it is a pickle, such as a PyTorch checkpoint. Export it with torch.onnx",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"<": "it looks like ONNX's text format, which needs the suffix .onnxtxt",
}
# The location that marks a payload which was in the model's own file.
_IN_MODEL_FILE = "<model>"
_NUMBER_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


@contextlib.contextmanager
def explaining(source: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        about = "" if error.filename in (None, str(source)) else f" ({error.filename})"
        raise ModelError(f"Cannot load {source}: {error.strerror}{about}.") from error
    except MemoryError as error:
        raise ModelError(f"Cannot load {source}: there is not enough memory.") from error
    except (DecodeError, RecursionError) as error:
        is_deep = "depth" in str(error).lower()
        cause = TOO_DEEP if is_deep else "it is damaged, or not an ONNX model"
        raise ModelError(f"Cannot load {source}: {cause}.") from error
    except (ModelError, ValueError, LookupError, TypeError, ir.serde.SerdeError) as error:
        raise ModelError(f"Cannot load {source}: {root_cause(error)}.") from error


def root_cause(error: BaseException) -> str:
    """onnx-ir wraps an error once for each level of the model."""
    while isinstance(error, ir.serde.SerdeError) and error.__cause__:
        error = error.__cause__
    return TOO_DEEP if isinstance(error, RecursionError) else str(error).rstrip(".")


def read_file(path: Path) -> tuple[ir.Model, Callable[[], ir.Model]]:
    """The model, and a function that builds it once more, on the same weights."""
    with explaining(path), payloads.reading() as reader:
        source, loader = reader.watch(path), _Loader(reader, path)
        if not path.is_file():
            raise ModelError(f"it is a {'directory' if path.is_dir() else 'pipe or device'}")
        if not path.stat().st_size:
            raise ModelError("it is empty")
        is_text = path.suffix.lower() in TEXT_SUFFIXES
        proto = _read_text(path) if is_text else loader.parse(source)
        return loader.model(proto), functools.partial(_rebuilt, proto, loader.tensors)


def read_bytes(data: bytes) -> ir.Model:
    with explaining("the given bytes"), payloads.reading() as reader:
        loader = _Loader(reader)
        return loader.model(loader.parse(lambda: io.BytesIO(data)))


def read_proto(proto: onnx.ModelProto) -> ir.Model:
    with explaining("the given ModelProto"), payloads.reading() as reader:
        return _Loader(reader).model(proto)


def read_ir(model: ir.Model) -> ir.Model:
    """A copy that shares nothing which the caller could still change."""

    def own(tensor: Any) -> Any:
        array = tensor.numpy()
        return tensor_of(array if isinstance(tensor, Weight) else array.copy(), tensor)

    with explaining("the given onnx_ir.Model"):
        try:
            copy = model.clone()
        except RuntimeError:  # Cloning needs sorted nodes, and the caller's are not ours to sort.
            copy = ir.from_proto(ir.to_proto(model))
        validate(copy)
        convert_tensors(copy, own)
        for node in all_nodes(copy.graph):
            node.version = None
    return copy


def parse_text(text: str) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(text)
    except onnx.parser.ParseError as error:
        (detail,) = error.args
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
        lines = " ".join(textwrap.shorten(line[:300], 120) for line in detail.splitlines())
        raise ModelError(f"it is not in ONNX's text format. {lines}") from None


def _read_text(path: Path) -> onnx.ModelProto:
    try:
        return parse_text(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ModelError("it is not UTF-8 text") from error


def _built(proto: onnx.ModelProto, convert: Callable[[Any], Any]) -> ir.Model:
    model = ir.serde.deserialize_model(adapted(proto))
    convert_tensors(model, convert)
    validate(model)
    return model


def _rebuilt(proto: onnx.ModelProto, tensors: list[Any]) -> ir.Model:
    in_turn = iter(tensors)
    return _built(proto, lambda _: next(in_turn))


class _Loader:
    """Builds one model. Its weights have their contents once the reader is done."""

    def __init__(self, reader: payloads.Reader, path: Path | None = None) -> None:
        self._reader, self._path = reader, path
        self.tensors: list[Any] = []
        self._set_aside: dict[int, Array] = {}  # The payloads of the model's own file, by offset.
        self._data_files: dict[str, tuple[payloads.Opener, int]] = {}

    def parse(self, source: payloads.Opener) -> onnx.ModelProto:
        def set_aside(tensor: onnx.TensorProto, offset: int, size: int) -> wire.Chunks:
            self._set_aside[offset] = self._reader.read(source, offset, size, file_size)
            return [wire.pointing_at(tensor, _IN_MODEL_FILE, offset, size)]

        with source() as stream:
            start = stream.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
            file_size = stream.seek(0, os.SEEK_END)
            try:
                chunks = wire.replace_tensors(stream, file_size, set_aside)
                return onnx.ModelProto.FromString(b"".join(chunks))
            except (ModelError, DecodeError) as error:
                for prefix, explanation in _LOOKALIKES.items():
                    if start.startswith(prefix):
                        raise ModelError(explanation) from error
                raise

    def model(self, proto: onnx.ModelProto) -> ir.Model:
        if not proto.HasField("graph"):
            raise ModelError("it has no graph, so it is not an ONNX model")
        if not proto.opset_import:
            raise ModelError("it names no opset, so it is cut short or older than ONNX 1.0")
        return _built(proto, self._kept)

    def _kept(self, tensor: Any) -> Any:
        self.tensors.append(self._weight(tensor))
        return self.tensors[-1]

    def _weight(self, tensor: Any) -> Any:
        if not isinstance(tensor, ir.ExternalTensor):
            return _inline(tensor)
        payload, shape = self._payload(tensor), tensor.shape.numpy()
        if tensor.dtype.bitwidth >= 8:
            return Weight(payload.view(tensor.dtype.numpy()).reshape(shape), tensor)
        self._reader.wait()
        packed = onnx.TensorProto(dims=shape, data_type=int(tensor.dtype), raw_data=bytes(payload))
        return Weight(ir.serde.TensorProtoTensor(packed).numpy(), tensor)

    def _payload(self, tensor: ir.ExternalTensor) -> Array:
        location, offset, size = str(tensor.location), tensor.offset or 0, tensor.nbytes
        if location == _IN_MODEL_FILE and offset in self._set_aside:
            available = len(self._set_aside[offset])
            if available == size:
                return self._set_aside[offset]
        else:
            source, file_size = self._data_file(location)
            available = min(max(file_size - offset, 0), tensor.length or file_size)
            if 0 <= size <= available:
                return self._reader.read(source, offset, size, file_size)
        where = "" if location == _IN_MODEL_FILE else f" in {location!r}"
        raise ModelError(
            f"tensor {tensor.name!r} needs {size:,} bytes but has {available:,}{where}"
        )

    def _data_file(self, location: str) -> tuple[payloads.Opener, int]:
        if self._path is None:
            raise ModelError(f"its weights are in {location!r}. Load it by its path")
        if location not in self._data_files:
            data = (self._path.parent / location).resolve()
            # In the Hugging Face cache both files are links into one folder of blobs.
            folders = self._path.parent.resolve(), self._path.resolve().parent
            if not any(data.is_relative_to(folder) for folder in folders):
                raise ModelError(f"its external data {location!r} lie outside the model's folder")
            if not data.is_file():
                raise ModelError(f"its external data file {location!r} is missing")
            self._data_files[location] = self._reader.watch(data), data.stat().st_size
        return self._data_files[location]


def _inline(tensor: Any) -> Any:
    """A tensor whose data protobuf has parsed."""
    proto = tensor.raw
    with contextlib.suppress(ValueError, AssertionError):
        if isinstance(tensor, ir.StringTensor):
            if len(proto) == tensor.size:
                return Strings(proto, tensor.shape.numpy(), tensor)
        # onnx-ir would fill a tensor that has no data with zeros, and solve for a size of -1.
        elif (smallest := min(proto.dims, default=1)) >= 0 and (
            proto.HasField("raw_data")
            or not smallest
            or any(getattr(proto, f) for f in _NUMBER_FIELDS)
        ):
            return Weight(tensor.numpy(), tensor)
    raise ModelError(f"the data of tensor {tensor.name!r} do not fit its shape {tensor.shape}")
