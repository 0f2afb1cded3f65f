"""The errors that passlab raises."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

from passlab.core import hooks


class PasslabError(Exception):
    """Base of every error that passlab raises."""


class ModelError(PasslabError):
    """A file or graph is not a valid model."""


class InputError(PasslabError):
    """The given arrays, shapes or output names do not fit the model."""


class OutputError(PasslabError):
    """A file or folder cannot be written."""


class DeviceError(PasslabError):
    """A device is missing, or cannot run a node."""


class PassError(PasslabError):
    """A pass raised an exception or did not come to an end."""

    def __init__(self, message: str, pass_name: str | None = None) -> None:
        super().__init__(message)
        self.pass_name = pass_name


class VerificationError(PassError, hooks.Displayable):
    """A pass made the model wrong. `pass_name` names it.

    Where they are known, `rewrite` is the single rewrite at fault, `verdict` is the comparison
    that exposed it, and `model` is a small model on which the pass goes wrong for `inputs`.
    """

    rewrite: Any = None
    verdict: Any = None
    model: Any = None
    inputs: Any = None

    def _render_traceback_(self) -> list[str]:
        """IPython calls this for an uncaught error, which lets it draw the guilty rewrite."""
        return hooks.call("traceback", self)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A message for a name that is not among `known`, with the likeliest correction."""
    names = sorted(known)
    message = f"There is no {kind} {name!r}."
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"{message} Did you mean {close[0]!r}?"
    return f"{message} Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else message


def in_brief(error: BaseException) -> str:
    """The gist of another library's error."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional dependency, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PasslabError(
            f"{purpose} needs {error.name or module}, which is not installed. "
            f'Install the `{extra}` extra: pip install ".[{extra}]" in a passlab checkout.'
        ) from error
