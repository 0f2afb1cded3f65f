"""Where a node came from: its module, its source nodes and the rewrites in between."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

import onnx_ir as ir

_ORIGIN = "passlab.origin"
MODULE_KEY = "pkg.torch.onnx.name_scopes"
_NO_MODULE = ("", "_empty_nn_module_stack_from_metadata_hook")


class Origin:
    """A rewrite, linked to the origins or source names of the nodes that it replaced."""

    __slots__ = ("parents", "pass_name", "rewrite", "serial")
    _serials = itertools.count()  # Rewrites are numbered anew in each run.

    def __init__(self, rewrite: int, pass_name: str, replaced: Iterable[ir.Node]) -> None:
        self.rewrite, self.pass_name, self.serial = rewrite, pass_name, next(self._serials)
        self.parents = [node.meta.get(_ORIGIN) or node.name for node in replaced]

    def give_to(self, node: ir.Node) -> None:
        node.meta[_ORIGIN] = self


def history(node: ir.Node) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a node's source nodes, and of the passes that led from them to it."""
    sources: dict[str, None] = {}
    origins: dict[Origin, None] = {}
    pending = [node.meta.get(_ORIGIN) or node.name]
    while pending:
        item = pending.pop()
        if not isinstance(item, Origin):
            sources[str(item)] = None
        elif item not in origins:
            origins[item] = None
            pending += reversed(item.parents)
    in_order = sorted(origins, key=lambda origin: origin.serial)
    return tuple(sources), tuple(dict.fromkeys(origin.pass_name for origin in in_order))


def module_path(node: ir.Node) -> tuple[str, ...]:
    """The nested modules that hold a node, such as ("encoder", "layer.0", "attention")."""
    scopes = node.metadata_props.get(MODULE_KEY)
    if scopes is None:
        return tuple(filter(None, (node.name or "").split("/")[:-1]))
    # Each scope repeats the one before it, and the last is the node itself.
    names = [name for name in re.findall(r"'([^']*)'", scopes)[:-1] if name not in _NO_MODULE]
    return tuple(
        name.removeprefix(f"{outer}.") for outer, name in zip(["", *names], names, strict=False)
    )
