"""Which passes run, and which nodes they leave alone."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from passlab.core import hooks
from passlab.core.errors import PasslabError, unknown_name

Predicate = Callable[[ir.Node], Any]

# A pass may call passes that no manager lists, so a name is known once any pass has had it.
KNOWN_NAMES: set[str] = set()


def name_of(item: Any) -> str:
    """The name of a pass, or of the pass that a function or foreign object would become."""
    name = getattr(item, "name", None) or getattr(item, "__name__", None) or type(item).__name__
    return item if isinstance(item, str) else str(name)


def _known_name(item: Any) -> str:
    if isinstance(item, list | tuple | set | None):
        raise PasslabError(f"Give passes one by one, by name or object, and not as {item!r}.")
    name = name_of(item)
    if isinstance(item, str) and name not in KNOWN_NAMES:
        hooks.call("builtin_passes")
        if name not in KNOWN_NAMES:
            raise PasslabError(unknown_name("pass", name, KNOWN_NAMES))
    return name


class PassConfig:
    """Settings for a manager and everything inside it. Passes are given by name or object."""

    def __init__(self) -> None:
        self._enabled: dict[str, bool] = {}
        self._predicates: dict[str | None, Predicate] = {}
        # Set by the manager that owns this config: whether each place that a pass has is off.
        self.placements: Callable[[str], Iterable[bool]] = lambda name: ()

    def copy(self) -> PassConfig:
        duplicate = PassConfig()
        duplicate._enabled = copy.copy(self._enabled)
        duplicate._predicates = copy.copy(self._predicates)
        return duplicate

    def disable(self, *passes: Any) -> None:
        self._enabled.update(dict.fromkeys(map(_known_name, passes), False))

    def enable(self, *passes: Any) -> None:
        """Also turns on passes that are disabled by default."""
        self._enabled.update(dict.fromkeys(map(_known_name, passes), True))

    def is_disabled(self, item: Any) -> bool:
        name = _known_name(item)
        if placements := list(self.placements(name)):
            return all(placements)
        described = hooks.call("builtin_passes").get(item) if isinstance(item, str) else item
        return not is_enabled([self], name, getattr(described, "enabled_by_default", True))

    def skip_if(self, predicate: Predicate, *passes: Any) -> None:
        """Leaves alone each match whose root node satisfies `predicate`.

        With no passes named, it applies to all that have no predicate of their own.
        """
        if not callable(predicate):
            raise PasslabError("skip_if takes a function of a node, and then the passes.")
        names: list[str | None] = [*map(_known_name, passes)]
        self._predicates.update(dict.fromkeys(names or [None], predicate))

    def __repr__(self) -> str:
        listed = {on: [n for n, state in self._enabled.items() if state == on] for on in (0, 1)}
        vetoed = [name or "all passes" for name in self._predicates]
        return f"PassConfig(disabled={listed[0]}, enabled={listed[1]}, skip_if={vetoed})"


def is_enabled(configs: Sequence[PassConfig], name: str, default: bool) -> bool:
    """`configs` go from the outermost manager inwards, and the first explicit setting wins."""
    for config in configs:
        if name in config._enabled:
            return config._enabled[name]
    return default


def predicate_for(configs: Sequence[PassConfig], path: Sequence[str]) -> Predicate | None:
    """A pass's own predicate, or else that of the nearest pass around it, or the global one."""
    for name in (*reversed(path), None):
        for config in configs:
            if name in config._predicates:
                return config._predicates[name]
    return None
