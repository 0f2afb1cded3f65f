"""The Python source of a user's pass, with the imports, helpers and values that it refers to."""

from __future__ import annotations

import ast
import builtins
import inspect
import os
import symtable
import sys
import textwrap
from typing import Any

import numpy as np

from passlab.rewrite.passes import Pass
from passlab.rewrite.rules import Rule

_MAX_LITERAL_SIZE = 1000


class _NoSource(Exception):
    """Something that the code refers to cannot be written down."""


def standalone_source(item: Any) -> tuple[str, str] | None:
    """Code that defines a function, a class or a pass made of one, and the name that it binds."""
    lines: dict[str, str] = {}
    try:
        name = _define(item, lines)
    except _NoSource:
        return None
    return "\n".join(lines.values()), name


def own_source(item: Any) -> str:
    """The text of the definition alone, where Python still has it."""
    code = getattr(item, "function", item)
    try:
        text = _class_source(code) if inspect.isclass(code) else inspect.getsource(code)
    except (OSError, TypeError, ValueError, SyntaxError, StopIteration):
        return ""
    return textwrap.dedent(text)


def _first_method(cls: type) -> Any:
    return next(filter(inspect.isfunction, vars(cls).values()))


def _class_source(cls: type) -> str:
    """`inspect` cannot find a class that was defined in a notebook, but it finds its methods."""
    lines, at = inspect.findsource(_first_method(cls))
    classes = (n for n in ast.walk(ast.parse("".join(lines))) if isinstance(n, ast.ClassDef))
    earlier = (each for each in classes if each.name == cls.__name__ and each.lineno <= at)
    found = max(earlier, key=lambda each: each.lineno)
    start = found.decorator_list[0].lineno if found.decorator_list else found.lineno
    return "".join(lines[start - 1 : found.end_lineno])


def _define(item: Any, lines: dict[str, str]) -> str:
    code, text = getattr(item, "function", item), own_source(item)
    name = getattr(code, "__name__", "")
    has_lost_pattern = isinstance(item, Rule) and not text.startswith("@")
    if not text or text[0].isspace() or not name.isidentifier() or has_lost_pattern:
        raise _NoSource
    lines[name] = ""  # Ends recursion. The definition itself goes after all that it needs.
    scope = _scope(code)
    for each in _free_names(text):
        if each in scope and each not in lines:
            _bind(each, scope[each], lines)
        elif each not in lines and not hasattr(builtins, each):
            raise _NoSource
    del lines[name]
    lines[name] = f"\n{text}"
    return name


def _free_names(text: str) -> list[str]:
    """The names that a definition takes from around it, in its decorators too."""
    table = symtable.symtable(text, "<pass>", "exec")
    names, pending = set(), [table]
    while pending:
        table = pending.pop()
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
        pending += table.get_children()
    return sorted(names)


def _scope(code: Any) -> dict[str, Any]:
    code = _first_method(code) if inspect.isclass(code) else code
    cells = (cell.cell_contents for cell in code.__closure__ or ())
    return {**code.__globals__, **dict(zip(code.__code__.co_freevars, cells, strict=True))}


def _bind(name: str, value: Any, lines: dict[str, str]) -> None:
    if inspect.ismodule(value):
        lines[name] = f"import {value.__name__} as {name}".removesuffix(f" as {value.__name__}")
    elif name in dir(package := sys.modules["passlab"]) and getattr(package, name) is value:
        lines[name] = f"from passlab import {name}"
    elif home := _library_of(value):
        lines[name] = f"from {home} import {value.__name__} as {name}"
    elif inspect.isfunction(value) or inspect.isclass(value) or isinstance(value, Pass):
        if (defined := _define(value, lines)) != name:
            lines[name] = f"{name} = {defined}"
    elif isinstance(value, np.ndarray | np.generic) and value.size <= _MAX_LITERAL_SIZE:
        array = f"numpy.array({_literal(value.tolist())}, {str(value.dtype)!r})"
        lines[name] = f"import numpy\n{name} = {array}{'[()]' * isinstance(value, np.generic)}"
    else:
        lines[name] = f"{name} = {_literal(value)}"


def _library_of(value: Any) -> str | None:
    """The module that a function or class can be imported from on another machine."""
    home = getattr(value, "__module__", None) or ""
    module, top = sys.modules.get(home), home.partition(".")[0]
    if getattr(module, getattr(value, "__name__", ""), None) is not value or module is None:
        return None
    installed = "site-packages" in (getattr(module, "__file__", None) or "")
    return (
        home if installed or top in {*sys.stdlib_module_names, "passlab"} - {"__main__"} else None
    )


def _literal(value: Any) -> str:
    text = repr(value)
    try:
        is_faithful = ast.literal_eval(text) == value
    except (ValueError, SyntaxError):
        raise _NoSource from None
    # A string that came from the environment may be a secret.
    is_private = any(len(each) > 7 and repr(each) in text for each in os.environ.values())
    if not is_faithful or is_private or len(text) > 20 * _MAX_LITERAL_SIZE:
        raise _NoSource
    return text
