"""The built-in passes. Each is an attribute of this package, under its own name."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from passlab.rewrite.passes import Pass


@functools.cache
def catalog() -> dict[str, Pass]:
    """Every built-in pass, by name."""
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    members = (item for module in modules for item in vars(module).values())
    return {item.name: item for item in members if isinstance(item, Pass)}


def __getattr__(name: str) -> Pass:
    is_module = any(module.name == name for module in pkgutil.iter_modules(__path__))
    if name.startswith("_") or is_module or name not in catalog():
        raise AttributeError(f"There is no built-in pass {name!r}.")
    return catalog()[name]


def __dir__() -> list[str]:
    return ["catalog", *catalog()]
