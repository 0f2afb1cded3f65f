"""A generated kernel as a whole: its source, its arguments and the shape of its launch."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from passlab.kernels import dialect
from passlab.kernels.memory import View
from passlab.kernels.writer import WARP, Writer

BLOCK = 256
# Below this, sums of two indices still fit into 32 bits.
_WIDE_FROM = 2**30


@dataclass(frozen=True)
class KernelLaunch:
    """`source` compiles alone. The kernel takes a pointer to the start of each view."""

    name: str
    source: str
    grid: int
    block: int
    arguments: tuple[View, ...]


def kernel_name(label: str, text: str) -> str:
    """An identifier that is the same for the same text, whatever characters the label has."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    return f"{re.sub('[^a-z0-9]+', '_', label.lower()).lstrip('0123456789')[:48]}_{digest}"


def prelude_for(body: str) -> str:
    pieces = dict.fromkeys(text for mention, text in dialect.PRELUDE.items() if mention in body)
    return "".join(f"{text.lstrip()}\n\n" for text in pieces)


def finished(label: str, writer: Writer, rows: int, counted: Iterable[int] = ()) -> KernelLaunch:
    """The launch of what `writer` holds. `counted` are further sizes that its indices reach."""
    threads, views = writer.threads, tuple(view for _, view in writer.parameters.values())
    block = threads if threads > WARP else min(BLOCK, -(-rows * threads // WARP) * WARP)
    stored = (view.buffer.nbytes // view.dtype.itemsize for view in views)
    wide = max(rows * threads, writer.largest_index, *stored, *counted) >= _WIDE_FROM
    parameters = ",\n    ".join(
        f"{'const ' * name.startswith('in')}{dialect.stored_type(view.dtype)}* __restrict__ {name}"
        for name, view in writer.parameters.values()
    )
    lines = [f"typedef unsigned {'long long' if wide else 'int'} index_t;", *writer.root.lines()]
    body = f"(\n    {parameters}) {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
    name = kernel_name(label, f"{block}{body}")
    source = (
        f'{prelude_for(body)}extern "C" __global__ void __launch_bounds__({block}) {name}{body}'
    )
    return KernelLaunch(name, source, -(-rows * threads // block), block, views)
