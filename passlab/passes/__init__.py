"""The built-in passes. Each is an attribute of this package, under its own name."""

from __future__ import annotations

import functools
import importlib
import itertools
import pkgutil
from collections.abc import Iterator
from typing import Any

from passlab.rewrite.passes import Pass


def _members() -> Iterator[Any]:
    for module in pkgutil.iter_modules(__path__):
        yield from list(vars(importlib.import_module(f"{__name__}.{module.name}")).values())


@functools.cache
def catalog() -> dict[str, Pass]:
    """Every built-in pass, by name."""
    return {item.name: item for item in _members() if isinstance(item, Pass)}


def find(name: str, home: str) -> Pass | type[Pass] | None:
    """A built-in pass, or a class of them. It is looked for first in the module `home`, which
    spares importing the others, though it may have moved since a file named that module."""
    is_module = any(module.name == home for module in pkgutil.iter_modules(__path__))
    nearby = vars(importlib.import_module(f"{__name__}.{home}")).values() if is_module else ()
    for item in itertools.chain(list(nearby), _members()):
        if isinstance(item, Pass) and item.name == name:
            return item
        is_class = isinstance(item, type) and issubclass(item, Pass)
        if is_class and item.__name__ == name and item.__module__.startswith(f"{__name__}."):
            return item
    return None


def __getattr__(name: str) -> Pass:
    is_module = any(module.name == name for module in pkgutil.iter_modules(__path__))
    if name.startswith("_") or is_module or name not in catalog():
        raise AttributeError(f"There is no built-in pass {name!r}.")
    return catalog()[name]


def __dir__() -> list[str]:
    return ["catalog", *catalog()]
