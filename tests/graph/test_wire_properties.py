"""Our reader of the wire format against onnx's own, on damaged files."""

import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import passlab
from tests.support import normal, parse

BRANCH = "g () => (float[16,16] r) { r = Add(x, w) }"
SOURCE = parse(
    f"""(float[16,16] x, bool c) => (float[16,16] y) {{
        y = If<then_branch={BRANCH}, else_branch={BRANCH}>(c) }}""",
    w=normal(16, 16),
    small=normal(2),
).SerializeToString()
PLACES = st.one_of(st.integers(0, 200), st.integers(len(SOURCE) - 130, len(SOURCE) - 1))


@settings(max_examples=600)
@given(st.lists(st.tuples(PLACES, st.integers(0, 255)), max_size=2), st.none() | PLACES)
def test_a_damaged_file_is_refused_or_read_as_onnx_reads_it(edits, length):
    data = bytearray(SOURCE)
    for position, byte in edits:
        data[position] = byte
    data = bytes(data[:length])
    try:
        theirs = passlab.load(onnx.load_from_string(data)).to_onnx()
    except (DecodeError, passlab.PasslabError):
        with pytest.raises(passlab.PasslabError):
            passlab.load(data).to_onnx()
    else:
        assert passlab.load(data).to_onnx() == theirs
