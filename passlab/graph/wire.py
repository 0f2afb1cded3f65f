"""Finds the large tensors in a serialized model without reading their bytes.

protobuf copies every byte that it parses or writes, and refuses more than 2 GB. Loading and saving
therefore hand it the graph alone, and move the weights themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import onnx

from passlab.core.errors import ModelError
from passlab.graph.validation import MAX_NESTING, TOO_DEEP

# Smaller tensors go through protobuf with the graph.
LARGE = 1024

_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
# For each message, the fields through which a tensor can be reached.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
# The fields that hold plain numbers or strings. There may be millions, and no payload beside them.
_LISTS = {"attribute": (7, 8, 9), "tensor": (4, 5, 6, 7, 10, 11)}
# A field's tag and size take 20 bytes at most.
_HEADER, _WINDOW = 20, 1 << 13

Chunks = list[Any]  # Bytes, or anything else with a length.
# Receives a tensor without its payload, and the payload's offset and size in the stream.
Visitor = Callable[[onnx.TensorProto, int, int], Chunks]


def _decoded(data: bytes, at: int) -> tuple[int, int]:
    """The varint at a position, and the position after it."""
    number = shift = 0
    for byte in data[at : at + 10]:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return number, at + shift // 7
    raise ModelError("a number in it is cut short")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(encoded) + bytes([number])


def _sized(field: int, chunks: Chunks) -> Chunks:
    return [_varint(field << 3 | _SIZED) + _varint(sum(map(len, chunks))), *chunks]


def with_payload(tensor: onnx.TensorProto, payload: Any) -> Chunks:
    return [tensor.SerializeToString(), *_sized(_RAW_DATA, [payload])]


def pointing_at(tensor: onnx.TensorProto, location: str, offset: int, size: int) -> bytes:
    """Serializes a tensor whose payload is elsewhere."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", size)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _large_fields(
    stream: BinaryIO, message: str, position: int, end: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yields the number of each large field, and where it, its contents and the next one start."""
    window, start, lists = b"", position, _LISTS.get(message, ())
    while position < end:
        if position + _HEADER > start + len(window):
            window, start = read_at(stream, position, position + _WINDOW), position
        tag, at = _decoded(window, position - start)
        field, kind = tag >> 3, tag & 7
        if not field or kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise ModelError("it is not in ONNX's binary format")
        if field in lists:
            return
        size, at = (
            (8, at) if kind == _FIXED64 else (4, at) if kind == _FIXED32 else _decoded(window, at)
        )
        following = start + at + (0 if kind == _VARINT else size)
        if following > end:
            raise ModelError(f"it is cut short by at least {following - end:,} bytes")
        if kind == _SIZED and size >= LARGE:
            yield field, position, start + at, following
        position = following


def read_at(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def replace_tensors(stream: BinaryIO, size: int, visit: Visitor) -> Chunks:
    """The model in `stream`, with each tensor that has a large payload replaced by `visit`."""

    def tensor(start: int, end: int) -> Chunks:
        fields = _large_fields(stream, "tensor", start, end)
        payloads = [found for found in fields if found[0] == _RAW_DATA]
        if len(payloads) != 1:
            return [read_at(stream, start, end)]
        _, tag, contents, following = payloads[0]
        rest = read_at(stream, start, tag) + read_at(stream, following, end)
        return visit(onnx.TensorProto.FromString(rest), contents, following - contents)

    def message(kind: str, start: int, end: int, depth: int) -> Chunks:
        if kind == "tensor":
            return tensor(start, end)
        if depth > 3 * (MAX_NESTING + 1):  # A graph, a node and an attribute for each level.
            raise ModelError(TOO_DEEP)
        chunks, copied = [], start
        for field, tag, contents, following in _large_fields(stream, kind, start, end):
            if inner := _PATHS[kind].get(field):
                chunks.append(read_at(stream, copied, tag))
                chunks += _sized(field, message(inner, contents, following, depth + 1))
                copied = following
        return [*chunks, read_at(stream, copied, end)]

    return message("model", 0, size, 0)
