"""Many edits that make sense only together, logged as one rewrite."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import onnx_ir as ir

from passlab.rewrite.rewriter import Rewriter


@contextlib.contextmanager
def batch(graph: Rewriter, root: ir.Node | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call between the steps, so that each may edit what earlier ones added.

    The editor never rewires the nodes in `graph.added`, since a replacement may read what it
    replaces.
    """
    added: list[ir.Node] = []

    def settle() -> None:
        added.extend(graph.added)
        graph.added = []

    with graph.rewrite(root):
        yield settle
        settle()
        graph.added = added
