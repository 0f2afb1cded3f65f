"""Finds the large tensors in a serialized model without reading their bytes.

protobuf copies every byte that it parses or writes, and refuses more than 2 GB. Loading and saving
therefore hand it the graph alone, and move the weights themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import onnx

# Smaller tensors go through protobuf with the graph.
LARGE = 1024
MAX_NESTING = 96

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

Chunks = list[Any]  # Bytes, or anything else with a length.
# Receives a tensor without its payload, and the payload's offset and size in the stream.
Visitor = Callable[[onnx.TensorProto, int, int], Chunks]


class WireError(Exception):
    """The bytes are not a protobuf message."""


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise WireError("a number in it is cut short")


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


def _large_fields(stream: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields the number of each large field, and where it, its contents and the next one start."""
    position = stream.seek(start)
    while position < end:
        field, kind = divmod(_read_varint(stream), 8)
        if not field or kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise WireError("it is not in ONNX's binary format")
        size = 8 if kind == _FIXED64 else 4 if kind == _FIXED32 else _read_varint(stream)
        contents = stream.tell()
        following = contents if kind == _VARINT else contents + size
        if following > end:
            raise WireError(f"it is cut short by at least {following - end:,} bytes")
        if kind == _SIZED and size >= LARGE:
            yield field, position, contents, following
        position = stream.seek(following)


def read_at(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def replace_tensors(stream: BinaryIO, size: int, visit: Visitor) -> Chunks:
    """The model in `stream`, with each tensor that has a large payload replaced by `visit`."""

    def tensor(start: int, end: int) -> Chunks:
        payloads = [found for found in _large_fields(stream, start, end) if found[0] == _RAW_DATA]
        if len(payloads) != 1:
            return [read_at(stream, start, end)]
        _, tag, contents, following = payloads[0]
        rest = read_at(stream, start, tag) + read_at(stream, following, end)
        return visit(onnx.TensorProto.FromString(rest), contents, following - contents)

    def message(kind: str, start: int, end: int, depth: int) -> Chunks:
        if kind == "tensor":
            return tensor(start, end)
        if depth > MAX_NESTING:
            raise WireError(f"its subgraphs nest more than {MAX_NESTING // 3} deep")
        chunks, copied = [], start
        for field, tag, contents, following in _large_fields(stream, start, end):
            if inner := _PATHS[kind].get(field):
                chunks.append(read_at(stream, copied, tag))
                chunks += _sized(field, message(inner, contents, following, depth + 1))
                copied = following
        return [*chunks, read_at(stream, copied, end)]

    return message("model", 0, size, 0)
